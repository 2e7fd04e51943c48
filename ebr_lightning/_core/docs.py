"""Lets an option be described once, and still show in `help()` wherever it can be given."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar, get_args

Documented = TypeVar("Documented", bound=Callable[..., Any])

_SECTION = re.compile(r"\n\nArgs:((?:\n    .*)+)")
_ENTRY = re.compile(r"(\n    ([\w*]+):.*(?:\n        .*)*)")


def lists_args_of(*sources: object) -> Callable[[Documented], Documented]:
    """A decorator that completes a docstring's "Args:" from those of `sources`, of which later ones win."""

    def decorate(taker: Documented) -> Documented:
        entries = {name: text for each in (*sources, taker) for text, name in _entries(each)}
        section = "\n\nArgs:" + "".join(entries.get(name, "") for name in argument_names(taker))
        text, title, example = _SECTION.sub("", _docstring(taker)).partition("\n\nExample:")
        taker.__doc__ = text + section + title + example
        return taker

    return decorate


def argument_names(taker: Callable[..., Any]) -> list[str]:
    """The keys of `Keywords` come before a `**options: Unpack[Keywords]`."""
    names: list[str] = []
    for name, parameter in inspect.signature(taker).parameters.items():
        is_packed = parameter.kind is parameter.VAR_KEYWORD
        names += [*get_args(parameter.annotation)[0].__annotations__, f"**{name}"] if is_packed else [name]
    return names


def _docstring(documented: object) -> str:
    return inspect.cleandoc(documented.__doc__ or "")


def _entries(documented: object) -> list[tuple[str, str]]:
    return _ENTRY.findall("".join(_SECTION.findall(_docstring(documented))))
