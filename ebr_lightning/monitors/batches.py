"""How a loader's batch becomes a model's inputs, where no `training_step` says so."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def default_inputs(batch: Any) -> Any:
    """The first item of an (inputs, targets) pair. A tensor or a dict is all inputs."""
    return batch[0] if isinstance(batch, tuple | list) else batch


def default_targets(batch: Any) -> Tensor | None:
    return batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def copied(inputs: Any) -> Any:
    """A model may write to its inputs, which are the user's."""
    return tree_map_only(Tensor, Tensor.clone, dict(inputs) if isinstance(inputs, Mapping) else inputs)


def check_has_forward(model: nn.Module, advice: str) -> None:
    if getattr(model.forward, "__qualname__", "") in ("LightningModule.forward", "_forward_unimplemented"):
        raise TypeError(f"{type(model).__name__} has no forward method. Add one, or {advice}.")
