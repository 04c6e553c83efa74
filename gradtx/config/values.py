"""Reads a config's simple values in the spellings that loaders give."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from gradtx.core.limits import MOST_CONFIG_DEPTH, MOST_CONFIG_VALUES, check_limit
from gradtx.core.messages import brief

_NUMBER = re.compile(r"[-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(e[-+]?\d+)?|\.?inf(inity)?)", re.IGNORECASE | re.ASCII)
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
_DTYPES |= {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def plain(config: Any) -> Any:
    """A copy in dicts and lists. The limits stop aliases that refer to themselves, or that multiply."""
    count = 0

    def copied(value: Any, depth: int) -> Any:
        nonlocal count
        check_limit("The number of values in a config", count := count + 1, MOST_CONFIG_VALUES)
        check_limit("The depth of a config", depth, MOST_CONFIG_DEPTH)
        if isinstance(value, Mapping):
            return {key: copied(each, depth + 1) for key, each in value.items()}
        return [copied(each, depth + 1) for each in value] if is_list(value) else value

    return copied(config, 0)


def as_number(value: object) -> float | None:
    if isinstance(value, str) and _NUMBER.fullmatch(text := value.strip()):
        return float(text.replace("_", "").lower().replace(".inf", "inf"))
    return value if isinstance(value, Real) and not isinstance(value, bool) else None  # type: ignore[return-value]


def as_whole_number(value: object) -> int | None:
    number = as_number(value)
    return int(number) if number is not None and abs(number) < 2**63 and number == int(number) else None


def as_flag(value: object) -> bool | None:
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return bool(value) if isinstance(value, int) and value in (0, 1) else None


def as_dtype(value: object) -> torch.dtype | None:
    if isinstance(value, str):
        return _DTYPES.get(value.strip().lower().removeprefix("torch."))
    return value if isinstance(value, torch.dtype) else None


def is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def guessed(text: str) -> Any:
    """The value of an argument of no known kind. It stays text unless it is plainly something else."""
    word = text.strip().lower()
    if word.startswith("torch."):
        return as_dtype(word) or text
    if word in ("true", "false"):
        return as_flag(word)
    if (number := as_number(word)) is None or re.match(r"[-+]?0\d", word):  # "007" is a label.
        return text
    return int(word) if re.fullmatch(r"[-+]?\d+", word) else number


def read_scalars(value: Any, path: str) -> Any:
    """A hyperparameter with numbers in place of text, and a tuple in place of a list."""
    if is_list(value):
        return tuple(read_scalars(each, path) for each in value)
    if isinstance(value, str) and as_number(value) is None:
        raise ValueError(f"{path} must be a number, but is {brief(value)}.")
    return as_number(value) if isinstance(value, str) else value
