"""Muon for a model's hidden matrices, and AdamW for the rest."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from gradtx.core import Hyperparameter, Transform, factory
from gradtx.core.messages import brief
from gradtx.core.rules import names
from gradtx.transforms.adam import Betas, adamw
from gradtx.transforms.matrix.muon import muon
from gradtx.transforms.matrix.views import Split
from gradtx.transforms.partition import partition

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_HEAD = re.compile(r"(\w+_)?head|classifier|fc|score|output|unembed(ding)?|qa_outputs")
# What DDP, torch.compile and activation checkpointing add to a parameter's name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")
_SHOWN = 3
# They hold a layer's parameters for it, as in PEFT's adapters and `torch.nn.utils.parametrize`.
_CONTAINERS = (nn.ParameterDict, nn.ParameterList, nn.ModuleDict, nn.ModuleList)
_GAINS = {"original0": "original1", "weight_g": "weight_v"}  # Of a weight norm, each beside its direction.


def muon_with_adamw(
    model: nn.Module,
    lr: Hyperparameter = 1e-3,
    weight_decay: Hyperparameter = 0.1,
    *,
    adamw_lr: Hyperparameter | None = None,
    betas: Betas = (0.9, 0.95),
    split: Mapping[str, Split] | None = None,
    adamw_for: Sequence[str] = (),
    verbose: bool = True,
    **muon_options: Any,
) -> Transform:
    """Muon for hidden matrices, convolutions and stacked experts; AdamW for embeddings, the head, norms and biases.

    A weight that is tied to one of the latter gets AdamW too. The optimizer needs `model.named_parameters()`.

    Args:
        model: Only its modules' types and its parameters' names and shapes are read.
        lr: The learning rate of both optimizers. Unless `adjust_lr_fn` is given, Muon's update is scaled to the size of
            AdamW's.
        weight_decay: Applies to all parameters but norms and biases.
        adamw_lr: A rate of its own for AdamW.
        betas: The betas of AdamW.
        split: Treat the weights that match a pattern as several matrices, stacked by rows, such as `{"*qkv*": 3}`.
        adamw_for: Patterns for more weights that get AdamW, such as a router.
        verbose: Print which optimizer each parameter gets, on the first rank.
        **muon_options: For `muon`. `state_dtype` and `maximize` go to AdamW too.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    >>> opt = gx.Optimizer(model.named_parameters(), gx.muon_with_adamw(model, verbose=False))
    >>> [group["branch"] for group in opt.param_groups]
    [('muon',), ('adamw_no_decay',), ('adamw',)]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_with_adamw needs the model itself, to tell its layers apart, but got {type(model)}.")
    roles = _roles(model)
    for pattern in names(adamw_for):
        roles |= dict.fromkeys(_matching(pattern, roles, "adamw_for"), "chosen")
    labels = {name: _LABELS[role] for name, role in roles.items()}
    views = {"muon": None, "muon_flatten": "flatten", "muon_batch": "batch"}
    options = {"lr": lr, "weight_decay": weight_decay, "adjust_lr_fn": "match_rms_adamw"} | muon_options
    branches = {label: muon(**options, view=view) for label, view in views.items()}  # type: ignore[arg-type]
    for number, (pattern, blocks) in enumerate((split or {}).items(), 1):
        hidden = {name: label for name, label in labels.items() if label in views}
        for name in _matching(pattern, hidden, "split"):
            labels[name] += f"_split{number}"
            branches[labels[name]] = muon(**options, view=views[hidden[name]], split=blocks)  # type: ignore[arg-type]
    rate = lr if adamw_lr is None else adamw_lr
    for_both = {key: value for key, value in muon_options.items() if key in ("state_dtype", "maximize")}
    for label, decay in (("adamw", weight_decay), ("adamw_no_decay", 0.0)):
        branches[label] = adamw(rate, betas, weight_decay=decay, **for_both)
    if verbose and not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
        print(_summary(model, roles, labels))
    used = set(labels.values())
    return _by_name({label: branch for label, branch in branches.items() if label in used}, labels)


vars(muon_with_adamw)["passes_keywords_to"] = muon  # So that configs can check and read them.

_LABELS = {
    "hidden matrices": "muon",
    "convolutions": "muon_flatten",
    "stacked experts": "muon_batch",
    "embeddings": "adamw",
    "head": "adamw",
    "chosen": "adamw",
    "other tensors": "adamw",
    "norms and biases": "adamw_no_decay",
}


@factory
def _by_name(branches: dict[str, Transform], labels: dict[str, str]) -> Transform:
    """It pickles with the names, and without the model."""

    def label(name: str, param: Tensor) -> str:
        if (bare := _WRAPPERS.sub("", name)) not in labels:
            raise ValueError(f"The model of muon_with_adamw has no parameter {name!r}. Pass its named_parameters().")
        return labels[bare]

    return partition(branches, by=label)


def _roles(model: nn.Module) -> dict[str, str]:
    """For every name, those of tied weights too."""
    heads, found = _heads(model), {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            found[_WRAPPERS.sub("", name)] = id(param), _role(model, name, param, module in heads)
    tied = {param: role for param, role in reversed(found.values()) if _LABELS[role].startswith("adamw")}
    return {name: tied.get(param, role) for name, (param, role) in found.items()}


def _role(model: nn.Module, name: str, param: Tensor, is_head: bool) -> str:
    path, _, own_name = name.rpartition(".")
    module, (layer, name_in_layer) = model.get_submodule(path), _layer_of(model, name)
    if param.ndim < 2 or "bias" in own_name or "norm" in type(module).__name__.lower():
        return "norms and biases"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) or re.search(r"emb|pos|token", name_in_layer):
        return "embeddings"
    if is_head:
        return "head"
    is_convolution = isinstance(module, _CONVOLUTIONS)
    if param.ndim > 2 and not is_convolution and "expert" not in f"{name} {type(module).__name__}".lower():
        return "other tensors"
    # These hold a number for each unit, and multiply no vector. `A_log` has a state space model's decay rates.
    is_gain = own_name in _GAINS and hasattr(module, _GAINS[own_name])
    if is_gain or re.fullmatch(r"A\w*_logs?|log_A\w*", own_name):
        return "norms and biases"
    return "convolutions" if is_convolution else "stacked experts" if param.ndim > 2 else "hidden matrices"


def _layer_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The nearest module around a parameter that is no mere container, and the parameter's name in it."""
    steps = name.split(".")
    depth = len(steps) - 1
    while depth and isinstance(model.get_submodule(".".join(steps[:depth])), _CONTAINERS):
        depth -= 1
    return model.get_submodule(".".join(steps[:depth])), ".".join(steps[depth:])


def _heads(model: nn.Module) -> set[nn.Module]:
    """What the model says, or else linear layers with a head's name outside any numbered block, or else the last."""
    getters = [
        getattr(each, name, None) for each in model.modules() for name in ("get_output_embeddings", "get_classifier")
    ]
    said = [head for getter in getters if callable(getter) and isinstance(head := getter(), nn.Module)]
    layers = {name: each for name, each in model.named_modules() if isinstance(each, (nn.Linear, *_CONVOLUTIONS))}
    outside = {name: each for name, each in layers.items() if not re.search(r"(^|\.)\d+\.", name)}
    by_name = [each for name, each in outside.items() if any(map(_HEAD.fullmatch, name.split(".")[-2:]))]
    last = [layers[name] for name in list(layers)[-1:] if name in outside]
    return {each for head in said or by_name or last for each in head.modules()}


def _matching(pattern: str, candidates: Mapping[str, str], argument: str) -> list[str]:
    found = [name for name in candidates if any(fnmatch.fnmatchcase(name, each) for each in pattern.split("|"))]
    if not found:
        raise ValueError(
            f"The pattern {brief(pattern)} of {argument} matches none of {list(candidates)[:5]} and the others."
        )
    return found


def _summary(model: nn.Module, roles: dict[str, str], labels: dict[str, str]) -> str:
    grouped: dict[tuple[str, str], dict[str, int]] = {}
    for name, param in model.named_parameters():
        bare = _WRAPPERS.sub("", name)
        grouped.setdefault((labels[bare], roles[bare]), {})[bare] = param.numel()
    lines = []
    for (label, role), sizes in sorted(grouped.items()):
        kinds = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in sizes))
        shown = ", ".join(
            kinds if _LABELS[role] != "adamw_no_decay" else kinds[:_SHOWN] + ["..."] * (len(kinds) > _SHOWN)
        )
        count = f"{len(sizes)} tensor{'s' * (len(sizes) > 1)}"
        lines.append(f"{label}: {role}, {count} with {sum(sizes.values()):,} elements: {shown}")
    return "\n".join(lines)
