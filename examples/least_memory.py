"""Fine-tune a pretrained language model with Hugging Face Trainer, in as little memory as possible."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import gradtx as gx
from gradtx_adapters.transformers import attach

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, help="a UTF-8 text file (default: Python's language reference)")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--output", default="least-memory-output")
parser.add_argument("--full", action="store_true", help="train all weights, without LoRA")
args = parser.parse_args()
set_seed(0)

text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
data = [{"input_ids": row, "labels": row} for row in tokens.split(64) if len(row) == 64]
if len(data) < 4:
    parser.error(f"the text has {len(tokens)} tokens, and at least 256 are needed")

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
model.gradient_checkpointing_enable({"use_reentrant": False})  # Recomputes activations instead of keeping them.
if not args.full:
    lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(model, lora, autocast_adapter_dtype=False)  # Keeps the adapters in bf16 too.
trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

tx = gx.chain(
    # The step runs inside backward, before the global norm is known. So watch the loss, and clip each tensor alone.
    gx.skip_on_spike(window=32, holdout=16, watch=["loss"]),
    gx.stable_adamw(5e-5 if args.full else 1e-3, weight_decay=0.0, state_dtype=torch.int8),
    gx.stochastic_round(),  # Small updates then count in bf16 weights, with no extra state.
)
opt = gx.Optimizer(trained.items(), tx, in_backward=True)

settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=1,
    max_grad_norm=0,
    logging_steps=max(1, args.steps // 6),
    report_to=[],
)
trainer = Trainer(model, settings, train_dataset=data[2:], eval_dataset=data[:2], optimizers=(opt, None))
attach(trainer)

before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
trainer.save_model()

count = sum(p.numel() for p in trained.values())
size = sum(p.nbytes + sum(entry.nbytes for entry in opt.state[p].values()) for p in trained.values())
print(f"Validation loss: {before:.2f} before, {after:.2f} after")
print(f"Weights and optimizer state: {size / count:.2f} bytes for each of {count:,} trained parameters")
