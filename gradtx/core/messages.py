"""Parts of error messages, which stay short however large a user's argument is."""

import difflib
import reprlib
from collections.abc import Iterable

_MOST_CHARACTERS = 160
_MOST_CHOICES = 12
_SYNONYMS = {"learning_rate": "lr", "wd": "weight_decay", "epsilon": "eps", "b1": "betas", "b2": "betas"}

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 3, 120, _MOST_CHARACTERS


def brief(value: object) -> str:
    """`repr(value)`, on one short line."""
    return shortened(_SHORT.repr(value), _MOST_CHARACTERS)


def shortened(text: object, most: int = 2 * _MOST_CHARACTERS) -> str:
    """On one line, and without its middle if it has over `most` characters."""
    line = " ".join(each.strip() for each in str(text).splitlines())
    return line if len(line) <= most else f"{line[: most // 2]}...{line[-most // 2 :]}"


def nearest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers a known name that is close to `name`, and lists them all if they are few."""
    by_lower = {each.lower(): each for each in known}
    wanted = str(name)[:_MOST_CHARACTERS].lower()
    wanted = wanted if wanted in by_lower else _SYNONYMS.get(wanted, wanted)
    close = difflib.get_close_matches(wanted, by_lower, n=1, cutoff=0.75)
    offer = [f"Did you mean {by_lower[each]!r}?" for each in close]
    if len(by_lower) <= _MOST_CHOICES:
        return " ".join([*offer, f"The choices are {list(by_lower.values())}."])
    return offer[0] if offer else "No known name is close to it."
