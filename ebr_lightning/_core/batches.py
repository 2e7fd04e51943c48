"""How a loader's batch becomes a call of the model, where no `training_step` says so."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ebr_lightning._core.isolation import unwrapped
from ebr_lightning._core.private import tree_map_only


def default_inputs(batch: Any) -> Any:
    """The first item of an (inputs, targets) pair. A tensor or a dict is all inputs."""
    return batch[0] if isinstance(batch, tuple | list) else batch


def default_targets(batch: Any) -> Tensor | None:
    return batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def arguments_for(model: nn.Module, inputs: Any) -> tuple[tuple, dict[str, Any]]:
    """A mapping gives keyword arguments, and a tuple or list positional ones if `forward` takes so many."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple | list) and (_takes(model, len(inputs)) or not _takes(model, 1)):
        return tuple(inputs), {}
    return (inputs,), {}


def run_on(model: nn.Module, inputs: Any) -> Any:
    """Calls the model on a copy of `inputs`."""
    args, kwargs = arguments_for(model, copied(inputs))
    return model(*args, **kwargs)


def copied(inputs: Any) -> Any:
    """A model may write to its inputs, which are the user's."""
    return tree_map_only(Tensor, Tensor.clone, dict(inputs) if isinstance(inputs, Mapping) else inputs)


def check_has_forward(model: nn.Module, advice: str) -> None:
    if getattr(model.forward, "__qualname__", "") in ("LightningModule.forward", "_forward_unimplemented"):
        raise TypeError(f"{type(model).__name__} has no forward method. Add one, or {advice}.")


def _takes(model: nn.Module, count: int) -> bool:
    """Whether `forward` accepts so many positional arguments. False if it has no signature."""
    try:
        # A wrapper on the instance would accept anything, so the class is asked.
        inspect.signature(type(unwrapped(model)).forward).bind(model, *range(count))
    except (AttributeError, TypeError, ValueError):
        return False
    return True
