"""Runs the `python` blocks of a page of the manual, and compares what they print with its `Output` blocks."""

import contextlib
import io
import re
import sys
import types
import warnings

BLOCK = re.compile(
    r'```python(?P<title>.*)\n(?P<code>(?s:.*?))```\n(\n```text title="Output"\n(?P<shown>(?s:.*?))```)?'
)
NUMBER = r"-?\d+\.(\d+)(?:e([-+]?\d+))?"


def printed_by_blocks(text):
    page = sys.modules["page"] = types.ModuleType("page")  # So that pickle finds the page's functions.
    for block in BLOCK.finditer(text):
        is_wrong = "Wrong" in block["title"]
        with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
            if is_wrong:
                warnings.showwarning = lambda message, category, *_: print(f"{category.__name__}: {message}")
            try:
                exec(block["code"], vars(page))
            except Exception as error:
                if not is_wrong or block["shown"] is None:
                    raise
                print(f"{type(error).__name__}: {error}")
        yield block, printed.getvalue()


def shows(shown, printed):
    """Lines may break elsewhere, and `...` is any text. Processors round differently, so decimals need only be near."""
    pattern, numbers = "", []
    for at, piece in enumerate(re.split(r"(\s*\.\.\.\s*|\s+|-?\d+\.\d+(?:e[-+]?\d+)?)", shown.strip())):
        if number := re.fullmatch(NUMBER, piece):
            numbers.append((float(piece), 10.0 ** (int(number[2] or 0) - len(number[1]))))
            pattern += r"(-?\d+\.\d+(?:e[-+]?\d+)?)"
        else:
            pattern += re.escape(piece) if at % 2 == 0 else ".*?" if piece.strip() else r"\s+"
    found = re.fullmatch(pattern, printed.strip(), re.DOTALL)
    return bool(found) and all(
        abs(float(got) - value) <= max(0.1 * abs(value), 1.01 * last_digit)
        for got, (value, last_digit) in zip(found.groups(), numbers, strict=True)
    )


def check(text):
    for block, printed in printed_by_blocks(text):
        assert block["shown"] is None or shows(block["shown"], printed), f"{block[0]}\nIt printed:\n{printed}"
