"""A class for each optimizer that has none in `classes.py`. Each takes the arguments of its factory."""

from typing import Any

from torch import Tensor

import gradtx as gx
from gradtx.core.devices import HOST
from gradtx_adapters.class_making import optimizer_class
from gradtx_adapters.optim.groups import Group

AdaBelief = optimizer_class(gx.adabelief, "AdaBelief")
Adadelta = optimizer_class(gx.adadelta, "Adadelta")
Adagrad = optimizer_class(gx.adagrad, "Adagrad")
Adam = optimizer_class(gx.adam, "Adam")
AdamAtan2 = optimizer_class(gx.adam_atan2, "AdamAtan2")
Adamax = optimizer_class(gx.adamax, "Adamax")
Adan = optimizer_class(gx.adan, "Adan")
AdEMAMix = optimizer_class(gx.ademamix, "AdEMAMix")
ADOPT = optimizer_class(gx.adopt, "ADOPT")
ASGD = optimizer_class(gx.asgd, "ASGD")
CAME = optimizer_class(gx.came, "CAME")
LAMB = optimizer_class(gx.lamb, "LAMB")
LARS = optimizer_class(gx.lars, "LARS")
Muon = optimizer_class(gx.muon, "Muon")
NAdam = optimizer_class(gx.nadam, "NAdam")
NorMuon = optimizer_class(gx.normuon, "NorMuon")
RAdam = optimizer_class(gx.radam, "RAdam")
RMSprop = optimizer_class(gx.rmsprop, "RMSprop")
Rprop = optimizer_class(gx.rprop, "Rprop")
ScheduleFreeAdamW = optimizer_class(gx.schedule_free_adamw, "ScheduleFreeAdamW")
ScheduleFreeRAdam = optimizer_class(gx.schedule_free_radam, "ScheduleFreeRAdam")
ScheduleFreeSGD = optimizer_class(gx.schedule_free_sgd, "ScheduleFreeSGD")
SGD = optimizer_class(gx.sgd, "SGD")
Shampoo = optimizer_class(gx.shampoo, "Shampoo")
SOAP = optimizer_class(gx.soap, "SOAP")
APOLLO = optimizer_class(gx.apollo, "APOLLO")
GaLore = optimizer_class(gx.galore, "GaLore")
Kron = optimizer_class(gx.kron, "Kron")
Sophia = optimizer_class(gx.sophia, "Sophia")
Yogi = optimizer_class(gx.yogi, "Yogi")

# The names of the package `schedulefree`. sd-scripts calls `eval()` before it saves only if a name ends like these.
AdamWScheduleFree, RAdamScheduleFree, SGDScheduleFree = ScheduleFreeAdamW, ScheduleFreeRAdam, ScheduleFreeSGD


class Prodigy(optimizer_class(gx.prodigy)):  # type: ignore[misc]
    """`prodigy` as a `torch.optim.Optimizer`. As in `prodigyopt`, each param group shows the estimate `d`.

    On an accelerator `d` is a tensor, so that a step need not wait for it.
    """

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._show_d()

    def state_dict(self) -> dict[str, Any]:
        state_dict: dict[str, Any] = super().state_dict()
        for group in state_dict["param_groups"]:
            group["d"] = float(group["d"])
        return state_dict

    def _end_step(self, *args: Any) -> None:
        super()._end_step(*args)
        self._show_d()

    def _load(self, *args: Any) -> None:
        super()._load(*args)
        self._show_d()

    def _show_d(self) -> None:
        placed = next(each for each in self._resolved.stages if each.stage.name == "scale_by_prodigy")
        shared = self._header["shared"] if hasattr(self, "_last_header") else {}
        d: Tensor = (shared.get(placed.name) or placed.initial_shared(HOST))["d"]
        for group in self.param_groups:
            group["d"] = d.item() if d.is_cpu else d
