"""Gives configs the names of the transforms and schedules that ship with gradtx."""

import inspect
from collections.abc import Mapping
from typing import Any

from gradtx import schedules
from gradtx.config.reading import SCHEDULES
from gradtx.config.registry import NAMED
from gradtx.core import Transform
from gradtx.transforms.matrix.assigning import _by_name


def register_shipped(public: Mapping[str, Any]) -> None:
    for name, each in public.items():
        if inspect.isfunction(each) and each.__annotations__.get("return") is Transform and name != "from_config":
            NAMED[name] = each
    NAMED.update({SCHEDULES + name: getattr(schedules, name) for name in schedules.__all__})
    NAMED["partition_by_name"] = _by_name  # What `muon_with_adamw` leaves, once it has read the model.
