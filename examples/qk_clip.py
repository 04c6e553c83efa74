"""Keep attention logits near a threshold while Muon trains a small attention model."""

import torch
from matplotlib.figure import Figure
from torch import nn

import gradtx as gx

TOKENS, LENGTH, WIDTH, HEADS, THRESHOLD = 32, 16, 32, 4, 20.0


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        logits = q @ k.mT / q.shape[-1] ** 0.5
        self.max_logits = logits.detach().amax((0, 2, 3))  # One number for each head.
        return self.out((logits.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.attention, self.head = Attention(), nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens):
        x = self.embed(tokens) + self.position.weight
        return self.head(x + self.attention(x))


def train(threshold):
    torch.manual_seed(0)
    model, largest = Model(), []
    hidden = {"attention.*": gx.muon(0.03, weight_decay=0.0)}
    tx = gx.chain(gx.partition(hidden, default=gx.adamw(3e-3)), gx.qk_clip(threshold))
    opt, attention = gx.Optimizer(model.named_parameters(), tx), model.attention
    for _ in range(300):
        tokens = torch.randint(TOKENS, (32, LENGTH))
        loss = nn.functional.cross_entropy(model(tokens).mT, tokens.flip(1))  # The task is to reverse the sequence.
        opt.zero_grad()
        loss.backward()
        opt.step(max_logits={attention.query.weight: attention.max_logits, attention.key.weight: attention.max_logits})
        largest.append(attention.max_logits.max().item())
    return largest, loss.item()


figure = Figure(figsize=(6, 3.5), layout="constrained")
axes = figure.subplots()
for name, threshold in (("Muon", torch.inf), ("Muon with qk_clip", THRESHOLD)):
    largest, loss = train(threshold)
    late = sum(largest[-100:]) / 100
    verdict = "near" if late < 1.25 * THRESHOLD else "over twice" if late > 2 * THRESHOLD else "above"
    print(f"{name}: the largest logit ends {verdict} the threshold, and the task is {'not ' * (loss > 0.1)}solved.")
    axes.plot(largest, label=name)
axes.axhline(THRESHOLD, color="gray", linestyle=":", label="threshold")
axes.set(xlabel="step", ylabel="largest attention logit")
axes.legend()
figure.savefig("qk-clip.png")
