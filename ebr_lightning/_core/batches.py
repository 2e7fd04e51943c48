"""How a loader's batch becomes a call of the model, where no `training_step` says so."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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
    return map_tensors(Tensor.clone, dict(inputs) if isinstance(inputs, Mapping) else inputs)


def map_tensors(change: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """A copy of `inputs` with each tensor changed, also inside objects such as a batch of graphs."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        fields = getattr(leaf, "__dict__", {}).values()
        holds_data = hasattr(leaf, "to") or any(isinstance(field, Tensor) for field in fields)
        if isinstance(leaf, nn.Module) or not holds_data:
            return leaf
        with _ChangedCopies(change):
            return copy.deepcopy(leaf)

    return tree_map_only(object, visit, inputs)


class _ChangedCopies(TorchFunctionMode):
    """Inside, `copy.deepcopy` puts `change(tensor)` in the place of each tensor."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return self._change(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def check_has_forward(model: nn.Module, advice: str) -> None:
    if getattr(model.forward, "__qualname__", "") in ("LightningModule.forward", "_forward_unimplemented"):
        raise TypeError(f"{type(model).__name__} has no forward method. Add one, or {advice}.")


def positional_names(model: nn.Module) -> tuple[str, ...]:
    """The names of the arguments that `forward` takes by position."""
    parameters = _signature(model).parameters.values()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)[1:]


def _takes(model: nn.Module, count: int) -> bool:
    """Whether `forward` accepts so many positional arguments."""
    try:
        _signature(model).bind(model, *range(count))
    except TypeError:
        return False
    return True


def _signature(model: nn.Module) -> inspect.Signature:
    """The signature of `forward`, with `self`. It is empty if there is none, as in TorchScript."""
    try:
        # A wrapper on the instance would accept anything, so the class is asked.
        return inspect.signature(type(unwrapped(model)).forward)
    except (AttributeError, TypeError, ValueError):
        return inspect.Signature()
