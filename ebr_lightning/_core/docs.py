"""Lets an option be described once, and still show in `help()` wherever it can be given."""

import inspect
from collections.abc import Callable
from typing import TypeVar

Documented = TypeVar("Documented")


def lists_args_of(*sources: object) -> Callable[[Documented], Documented]:
    """A decorator that ends a docstring with the "Args:" sections of `sources`, as its "Keyword Args:"."""
    sections = [inspect.cleandoc(source.__doc__ or "").partition("\nArgs:")[2] for source in sources]
    listed = "".join(section.partition("\n\n")[0] for section in sections)

    def decorate(taker: Documented) -> Documented:
        taker.__doc__ = f"{inspect.cleandoc(taker.__doc__ or '')}\n\nKeyword Args:{listed}"
        return taker

    return decorate
