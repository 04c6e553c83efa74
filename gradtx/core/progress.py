"""Tells a person at a terminal what gradtx is doing, once it has taken over two seconds."""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

DELAY, INTERVAL = 2.0, 0.5  # Seconds.
_CLEAR_LINE = "\r\x1b[K"

_labels: dict[object, str] = {}  # Of the work in hand, the outermost first.


@contextmanager
def showing(label: str) -> Iterator[Callable[[str], None]]:
    """Show `label` and the seconds so far, on a line that is erased at the end. The function changes the label."""
    key, done, stream = object(), threading.Event(), sys.stderr
    # Ranks share their terminal, and nested work shares the outer work's line.
    draws = not _labels and os.environ.get("LOCAL_RANK", "0") == "0" and _is_terminal(stream)
    thread = threading.Thread(target=_draw, args=(stream, done), daemon=True) if draws else None
    _labels[key] = label
    try:
        if thread:
            thread.start()
        yield lambda label: _labels.update({key: label})
    finally:
        done.set()
        del _labels[key]
        if thread and thread.is_alive():
            thread.join()


def _is_terminal(stream: TextIO | None) -> bool:
    """Loggers put objects in the place of stderr that can only write."""
    return bool(getattr(stream, "isatty", bool)())


def _draw(stream: TextIO, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(DELAY):
        return
    while not done.is_set():
        line = f"gradtx ({time.monotonic() - start:.0f} s): {', '.join(list(_labels.values()))}"
        # A line that wraps cannot be erased.
        print(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1], end="", file=stream, flush=True)
        done.wait(INTERVAL)
    print(_CLEAR_LINE, end="", file=stream, flush=True)
