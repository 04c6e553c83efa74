"""Reads the param groups of torch's own optimizers."""

from gradtx.core.hyperparameters import PlacedHyperparameter
from gradtx_adapters.optim.groups import Group
from gradtx_adapters.optim.refusing import refusal

_FLAGS = ("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay")


def group(saved: Group, own: list[PlacedHyperparameter]) -> Group:
    """In this chain's keys."""
    if not saved["params"]:
        return {}
    if not {"betas", "amsgrad"} <= saved.keys():
        raise refusal("it comes neither from gradtx nor from torch.optim.AdamW")
    if saved.get("weight_decay") and not saved.get("decoupled_weight_decay", True):
        raise refusal("it comes from an Adam with coupled weight decay, which no stage continues")
    values = {key: value for key, value in saved.items() if key not in _FLAGS}
    if any(each.key == "maximize" for each in own):
        return values | {"maximize": saved.get("maximize", False)}
    if saved.get("maximize"):
        raise refusal("it was saved with maximize=True, which this chain does not take")
    return values
