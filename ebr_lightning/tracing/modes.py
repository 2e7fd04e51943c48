"""The watchers on this thread's stack of `TorchFunctionMode`s."""

import contextlib
from collections.abc import Iterator

from ebr_lightning._core.private import mode_at, mode_count, pop_mode, push_mode
from ebr_lightning.tracing.repeats import Repeater


def active_watchers() -> list[Repeater]:
    """Those that this thread's operations are reported to."""
    return [mode for mode in map(mode_at, range(mode_count())) if isinstance(mode, Repeater)]


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Takes this thread's watchers off PyTorch's stack of modes, and leaves any other modes on it."""
    modes = [pop_mode() for _ in range(mode_count())][::-1]
    try:
        for mode in modes:
            if not isinstance(mode, Repeater):
                push_mode(mode)
        yield
    finally:
        for _ in range(mode_count()):
            pop_mode()
        for mode in modes:
            push_mode(mode)
