"""Makes Ctrl-C wait until a change is whole."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# Schedulers announce the end of a job with the others, and their handlers raise or save a checkpoint.
_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGINT")
    if hasattr(signal, name)
]
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else None
_Action = ctypes.c_int64 * 32  # Room for any system's `struct sigaction`.


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Run the Python handlers of signals that arrive in the block after it."""
    handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
    arrived: dict[int, FrameType | None] = {}
    is_deferring = False

    def defer(number: int, frame: FrameType | None) -> None:
        # A signal that arrives while the handlers are put back can leave this one in place.
        if is_deferring:
            arrived[number] = frame
        else:
            handlers[number](number, frame)

    try:
        # Only the main thread runs handlers, so no other can be interrupted.
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                _set_python_handler(number, defer)
        is_deferring = True
        yield
    finally:
        is_deferring = False
        for number, handler in handlers.items():
            _set_python_handler(number, handler)
        _deliver(handlers, arrived)


def _set_python_handler(number: int, handler: Callable[[int, FrameType | None], Any]) -> None:
    """`signal.signal` also drops a native handler that stands in front of Python's, such as faulthandler's."""
    native = _Action()
    is_saved = _sigaction is not None and _sigaction(number, None, native) == 0
    try:
        signal.signal(number, handler)
    finally:
        if _sigaction is not None and is_saved:
            _sigaction(number, native, None)


def _deliver(handlers: dict[int, Callable[[int, FrameType | None], Any]], arrived: dict[int, FrameType | None]) -> None:
    if arrived:
        number, frame = arrived.popitem()
        try:
            handlers[number](number, frame)
        finally:
            _deliver(handlers, arrived)
