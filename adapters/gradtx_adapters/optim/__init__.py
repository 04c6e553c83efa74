"""The contract of torch.optim: param groups, state, checkpoints and ranks."""
