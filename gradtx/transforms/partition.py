"""A different chain for different parameters."""

import fnmatch
import re
from collections.abc import Callable, Hashable, Mapping

from torch import Tensor

from gradtx.core import Transform, factory
from gradtx.core.limits import MOST_STAGES, check_limit
from gradtx.core.messages import brief
from gradtx.core.wrapping import branch


@factory
def partition(
    branches: Mapping[str, Transform],
    *,
    by: Callable[[str, Tensor], str] | None = None,
    default: Transform | None = None,
) -> Transform:
    """Send each parameter down one branch. A gate or a norm inside a branch covers that branch alone.

    Args:
        branches: Transforms by name pattern, such as `"*.bias"` or `"*.bias|*norm*"`. The first match wins, and a
            pattern that gets no parameter is an error. With `by`, the keys are labels.
        by: `(name, parameter) -> label`. It may read the shape and the dtype, but not the values.
        default: The transform for parameters that match no branch. Without it, such a parameter is an error.

    >>> tx = gx.partition({"*.bias": gx.freeze()}, default=gx.sgd(0.5))
    >>> params = {"layer": {"bias": torch.ones(1), "weight": torch.ones(1)}}
    >>> gx.apply_updates(params, tx(tx.init(params), params, params)[0])
    {'layer': {'bias': tensor([1.]), 'weight': tensor([0.5000])}}
    """
    if not isinstance(branches, Mapping) or not branches or not all(isinstance(key, str) for key in branches):
        raise TypeError(f"branches must map at least one string to a transform, but is {brief(branches)}.")
    if default is not None and "default" in branches:
        raise ValueError('branches has the key "default", which the default branch needs.')
    check_limit("The number of branches", len(branches), MOST_STAGES)
    labels = dict.fromkeys(branches)
    patterns = [(key, re.compile("|".join(map(fnmatch.translate, key.split("|"))))) for key in labels if by is None]

    def choose(name: str, param: Tensor) -> str:
        matches = [by(name, param)] if by else [key for key, pattern in patterns if pattern.match(name)]
        if matches and isinstance(matches[0], Hashable) and matches[0] in labels:
            return matches[0]
        if default is None:
            reason = f"`by` gave it the label {matches[0]!r}" if by else "no pattern matches its name"
            raise ValueError(
                f"partition has no branch for the parameter {name!r}: {reason}. The branches are "
                f"{brief(list(labels))}. Add one, or pass default=."
            )
        return "default"

    every = {**branches, **({} if default is None else {"default": default})}
    return branch(every, choose, must_match=() if by else tuple(labels))
