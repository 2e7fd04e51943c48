"""`paused`: a switch that hides forward passes from everything that watches a model."""

import contextlib
import threading
from collections.abc import Iterator

from ebr_lightning._core.private import never_compiled


class _Switch(threading.local):
    def __init__(self) -> None:
        self.is_paused = False


_SWITCH = _Switch()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Hides the forward passes inside, on this thread, from every regularizer and monitor."""
    before = _SWITCH.is_paused
    try:
        _SWITCH.is_paused = True
        yield
    finally:
        _SWITCH.is_paused = before


@never_compiled
def is_paused() -> bool:
    return _SWITCH.is_paused
