"""Lets one thread step in where a loop calls a function of PyTorch's.

A `TorchFunctionMode` could do this too, but it sends every operation of the loop through Python, which
costs a small network's update more than the penalty does.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ebr_lightning._core.isolation import SharedSwitch
from ebr_lightning._core.patching import patched

Wrapper = Callable[..., Any]


class _Wrappers(threading.local):
    """The wrappers that this thread's next call will go through, innermost first."""

    waiting: tuple[Wrapper, ...] = ()


class Intercept:
    """Inside `with intercept(wrapper)`, this thread's calls of `owner.name` run `wrapper(function, ...)`.

    Other threads' calls pass straight through, and so do those that the wrapper itself causes.
    """

    def __init__(self, owner: object, name: str) -> None:
        self._in_place = SharedSwitch(lambda: patched(owner, name, self._dispatch))
        self._wrappers = _Wrappers()

    @contextlib.contextmanager
    def __call__(self, wrapper: Wrapper) -> Iterator[None]:
        with self._in_place(), self._waiting((*self._wrappers.waiting, wrapper)):
            yield

    def _dispatch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for wrapper in self._wrappers.waiting:
            function = functools.partial(wrapper, function)
        with self._waiting(()):
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def _waiting(self, wrappers: tuple[Wrapper, ...]) -> Iterator[None]:
        before = self._wrappers.waiting
        try:
            self._wrappers.waiting = wrappers
            yield
        finally:
            self._wrappers.waiting = before
