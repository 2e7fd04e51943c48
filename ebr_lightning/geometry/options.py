"""The checks of the penalties' options, which functions make when called and callbacks when created."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Generator, nn

from ebr_lightning._core.checks import check_choice, check_count, check_integer, check_number, check_type
from ebr_lightning.fisher import FisherOptions


def checked(**options: Any) -> dict[str, Any]:
    """Checks each option by its name, and returns them with NumPy scalars made plain Python numbers."""
    return options | {name: _CHECKS[name](name, value) for name, value in options.items() if name in _CHECKS}


def _as_in_the_metric(name: str, value: Any) -> Any:
    return getattr(FisherOptions(**{name: value}), name)


def _flag(name: str, value: Any) -> bool:
    check_choice(name, value, (True, False))
    return bool(value)


def _probability(name: str, value: Any, allow_zero: bool = False) -> float:
    if check_number(name, value, allow_zero) >= 1:
        raise ValueError(f"{name} is a probability, and must be below 1, not {value}.")
    return float(value)


def _rates(name: str, value: Any) -> float | dict[str, float]:
    if isinstance(value, Mapping):
        if not all(isinstance(layer, str) for layer in value):
            raise TypeError(f"The keys of {name} must be the names of modules, not {list(value)}.")
        return {layer: _probability(name, rate, allow_zero=True) for layer, rate in value.items()}
    return _probability(name, value, allow_zero=True)


def _instance(kind: type, name: str, value: Any) -> Any:
    check_type(name, value, kind, f"a {kind.__name__}")
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("iterations", "samples", "draws", "batch_size"), check_count),
    **dict.fromkeys(("spread", "temperature", "damping"), check_number),
    **dict.fromkeys(("likelihood", "class_dim"), _as_in_the_metric),
    **dict.fromkeys(("sync_ranks", "orthonormal", "centered_on_other_data"), _flag),
    "seed": check_integer,
    "probes": lambda name, value: None if value is None else check_count(name, value),
    "lam": lambda name, value: None if value is None else check_number(name, value),
    "tolerance": partial(check_number, allow_zero=True),
    "epsilon": _probability,
    "rate": _rates,
    "teacher": partial(_instance, nn.Module),
    "generator": lambda name, value: None if value is None else _instance(Generator, name, value),
}
