"""Fine-tune a pretrained language model with Hugging Face Trainer and LoRA."""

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
parser.add_argument("--output", default="lora-output")
parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in the output folder")
args = parser.parse_args()
set_seed(0)

text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
data = [{"input_ids": row, "labels": row} for row in tokens.split(64) if len(row) == 64]
if len(data) < 12:
    parser.error(f"the text has {len(tokens)} tokens, and at least 768 are needed")

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))

tx = gx.chain(
    gx.skip_on_spike(window=32, holdout=16),
    gx.clip_by_global_norm(1.0),
    gx.adamw(1e-3, weight_decay=0.0),
)
opt = gx.Optimizer([(name, p) for name, p in model.named_parameters() if p.requires_grad], tx)

settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=4,
    max_grad_norm=0,  # The chain clips, after its guard has seen the true gradient norm.
    logging_steps=max(1, args.steps // 6),
    report_to=[],
)
trainer = Trainer(model, settings, train_dataset=data[8:], eval_dataset=data[:8], optimizers=(opt, None))
attach(trainer)  # Passes each step's loss to the guard, and logs the chain's metrics.

before = trainer.evaluate()["eval_loss"]
trainer.train(resume_from_checkpoint=args.resume)
after = trainer.evaluate()["eval_loss"]
trainer.save_model()
print(f"Validation loss: {before:.2f} before, {after:.2f} after. Skipped steps: {len(opt.skips())}")
