"""A test kit for transforms: hypothesis strategies, the laws that every transform obeys, and a comparison with torch.

>>> from gradtx.testing import check_transform
>>> check_transform(gx.lion(), waive=["compiled"], max_examples=3)
"""

try:
    import hypothesis  # noqa: F401
except ImportError as error:
    raise ImportError("gradtx.testing needs hypothesis. Install it, or the extra: pip install '.[testing]'") from error

from gradtx.testing.checking import LawViolation, check_matches_optimizer, check_transform
from gradtx.testing.example import Example
from gradtx.testing.laws import LAWS
from gradtx.testing.strategies import chains, examples, grad_sequences, param_trees, rules

__all__ = [
    "LAWS",
    "Example",
    "LawViolation",
    "chains",
    "check_matches_optimizer",
    "check_transform",
    "examples",
    "grad_sequences",
    "param_trees",
    "rules",
]
