"""Makes a seeded search draw the same examples whatever else the process has imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from hypothesis.internal.conjecture import providers


@contextmanager
def without_constants_from_source() -> Iterator[None]:
    """Now and then hypothesis draws a number from the source of a loaded module. It has no setting for that.

    Versions that lack these names collect no such numbers.
    """
    if not all(hasattr(providers, name) for name in ("_get_local_constants", "Constants", "CONSTANTS_CACHE")):
        yield
        return
    nothing, cache = providers.Constants(), type(providers.CONSTANTS_CACHE)(1024)  # type: ignore[attr-defined]
    with mock.patch.multiple(providers, _get_local_constants=lambda: nothing, CONSTANTS_CACHE=cache):
        yield
