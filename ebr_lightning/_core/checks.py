"""Checks of options and of stored state, whose errors name what is wrong."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any


def check_number(name: str, value: Any, allow_zero: bool = False) -> float:
    """Returns a plain float, as a NumPy scalar would keep a checkpoint from loading with `weights_only`."""
    if isinstance(value, bool) or not isinstance(value, int | float | Real):
        raise TypeError(f"{name} must be a number, not the {type(value).__name__} {value!r}.")
    if not (0 < float(value) < math.inf or (allow_zero and value == 0)):
        raise ValueError(
            f"{name} must be finite and {'0 or more' if allow_zero else 'above 0'}, not {value}."
        )
    return float(value)


def check_count(name: str, value: Any) -> int:
    """Returns a plain int of 1 or more."""
    if check_number(name, value) % 1:
        raise ValueError(f"{name} must be a whole number, not {value}.")
    return int(value)


def check_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    return value.__index__()


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_type(name: str, value: object, kind: Any, in_words: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {in_words}, not a {type(value).__name__}.")


def check_format_version(owner: str, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise ValueError(
            f"The state of {owner} has format version {found!r}, and this release reads up to version "
            f"{newest}. Upgrade ebr-lightning."
        )
