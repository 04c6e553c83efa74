"""Time each optimizer against its fastest peer, and against a loop that only streams as many bytes. Prints Markdown."""

import argparse
import importlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import gradtx as gx
from benchmarks.candidates import CANDIDATES, STREAM, ours, peer, repeated
from benchmarks.cases import Case
from benchmarks.measuring import DEVICE, hardware, measure
from benchmarks.shapes import Shapes, gpt2_small

_STREAMED_WORDS, _LOOKAHEAD_PERIOD, _RANK = 8, 5, 128
_PROJECTED = {"rank": _RANK, "update_proj_gap": 200, "scale": 1.0, "proj_type": "std"}
_PROJECTED |= {"proj": "random", "scale_type": "channel"}
_FUSED, _FOREACH = {"fused": True}, {"foreach": True}

# Ours, and the peer's path with its options. torch's are fused where they can be.
ROWS: dict[str, tuple[gx.Transform, str, dict[str, Any]]] = {
    "adam": (gx.adam(), "torch.optim.Adam", _FUSED),
    "adamw": (gx.adamw(), "torch.optim.AdamW", _FUSED),
    "adamax": (gx.adamax(), "torch.optim.Adamax", _FOREACH),
    "nadam": (gx.nadam(), "torch.optim.NAdam", _FOREACH),
    "radam": (gx.radam(), "torch.optim.RAdam", _FOREACH),
    "adadelta": (gx.adadelta(), "torch.optim.Adadelta", _FOREACH),
    "adagrad": (gx.adagrad(), "torch.optim.Adagrad", _FUSED if DEVICE.type == "cpu" else _FOREACH),
    "rmsprop": (gx.rmsprop(), "torch.optim.RMSprop", _FOREACH),
    "rprop": (gx.rprop(), "torch.optim.Rprop", _FOREACH),
    "asgd": (gx.asgd(), "torch.optim.ASGD", _FOREACH),
    "sgd": (gx.sgd(1e-3, 0.9, dampening=0.1), "torch.optim.SGD", _FUSED | {"momentum": 0.9, "dampening": 0.1}),
    "ademamix": (gx.ademamix(), "pytorch_optimizer.AdEMAMix", {}),
    "prodigy": (gx.prodigy(), "prodigyopt.Prodigy", {}),
    "lamb": (gx.lamb(), "pytorch_optimizer.Lamb", {}),
    "lars": (gx.lars(1e-3), "pytorch_optimizer.LARS", {}),
    "adopt": (gx.adopt(), "pytorch_optimizer.ADOPT", {}),
    "adan": (gx.adan(), "pytorch_optimizer.Adan", {}),
    "adabelief": (gx.adabelief(), "pytorch_optimizer.AdaBelief", {}),
    "yogi": (gx.yogi(), "pytorch_optimizer.Yogi", {}),
    "came": (gx.came(), "pytorch_optimizer.CAME", {}),
    "adam_atan2": (gx.adam_atan2(), "torch.optim.AdamW", _FUSED),
    "lookahead": (gx.lookahead(gx.adamw(), _LOOKAHEAD_PERIOD), "torch.optim.AdamW", _FUSED),
    "sophia": (gx.sophia(), "pytorch_optimizer.SophiaH", {}),
    "galore": (gx.galore(rank=_RANK), "galore_torch.GaLoreAdamW", {"no_deprecation_warning": True}),
    "apollo": (gx.apollo(rank=_RANK), "apollo_torch.APOLLOAdamW", {}),
    "schedule_free_sgd": (gx.schedule_free_sgd(1e-3), "schedulefree.SGDScheduleFree", {"lr": 1e-3}),
    "schedule_free_radam": (gx.schedule_free_radam(), "schedulefree.RAdamScheduleFree", {}),
}


def _maker(name: str, path: str, options: dict[str, Any]) -> Callable[[list[Tensor]], Any]:
    def make(params: list[Tensor]) -> Any:
        module, _, kind = path.rpartition(".")
        given: list[Any] = params
        if name in ("galore", "apollo"):
            given = [{"params": [each for each in params if each.ndim == ndim]} for ndim in (1, 2)]
            given[1] |= _PROJECTED
        opt = getattr(importlib.import_module(module), kind)(given, **options)
        if name == "sophia":  # Both are timed on the steps that have no Hessian.
            opt.compute_hutchinson_hessian = lambda **_: None
            opt.update_period = 10**9
        if name == "lookahead":
            opt = importlib.import_module("pytorch_optimizer").Lookahead(opt, k=_LOOKAHEAD_PERIOD)
        getattr(opt, "train", lambda: None)()
        return opt

    return make


def words(tx: gx.Transform) -> float:
    """That a step moves for each element of a large matrix."""
    text = gx.Optimizer([torch.ones(1024, 1024, device=DEVICE, requires_grad=True)], tx, compile=True).explain()
    return float(re.findall(r"([\d.]+) words", text)[0])


def row(name: str, shapes: Shapes, rounds: int) -> str:
    tx, path, options = ROWS[name]
    builders = {"ours": ours(tx), STREAM: CANDIDATES[STREAM], "peer": peer(_maker(name, path, options), clip=False)}
    if "foreach" in options and DEVICE.type == "cpu":  # There the plain loop is often faster.
        builders["peer's loop"] = peer(_maker(name, path, {"foreach": False}), clip=False)
    steps = _LOOKAHEAD_PERIOD if name == "lookahead" else 1  # So that the step that synchronizes counts.
    builders = {key: repeated(builder, steps) for key, builder in builders.items()}
    results, left_out = measure(Case(name, shapes, [], rounds), list(builders), rounds, builders)
    if left_out:
        return f"| `{name}` | Left out: {left_out} |"
    mine, streaming, *peers = results
    to_peer, moved = 1 / min(each.quartiles[1] for each in peers), words(tx)
    to_streaming = _STREAMED_WORDS / moved / streaming.quartiles[1]
    return (
        f"| `{name}` | `{path}` | {to_peer:.2f} | {moved:.0f} | {to_streaming:.2f} | {1e3 * mine.seconds / steps:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.catalogue", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")
    print(f"{hardware()}; torch {torch.__version__}\n")
    print("| Optimizer | Peer | Ratio to it | Words | Ratio to streaming them | Step, ms |\n|---|---|---|---|---|---|")
    for name in args.only:
        print(row(name, gpt2_small()[2 : 2 + 6 * 12], args.rounds), flush=True)


if __name__ == "__main__":
    main()
