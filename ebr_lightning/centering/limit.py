"""Keeps one optimizer step from throwing a hyperplane out of its data. Opt-in, as it rewrites weights."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ebr_lightning._core.checks import check_number, check_type
from ebr_lightning._core.isolation import check_unsharded

# Layers whose weight has one row a neuron.
HyperplaneLayer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d

# The longest optimizer step that a neuron may take by default, relative to the length of its weights.
STEP_LIMIT = 0.01

# Shorter weight vectors move as if they had this length, so that a layer that starts at zero can leave it.
_MIN_LENGTH = 0.1


class StepLimit:
    """Shortens each neuron's step to at most `limit` times the length of its weight vector.

    Covers the `Linear` and convolution layers that `optimizer` trains, from now until `detach()` or the end
    of a `with` block. A step keeps its direction, and a short one is left alone. Nothing is carried from one
    step to the next, so ranks agree and there is nothing to checkpoint. It copies those weights each step.

    Args:
        model: The network.
        optimizer: The optimizer whose steps are shortened.
        limit: The longest step, as a share of the weight vector's length.

    Example:
        >>> model = nn.Linear(4, 3)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=100)
        >>> with StepLimit(model, optimizer):
        ...     model(torch.randn(8, 4)).square().mean().backward()
        ...     optimizer.step()
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, limit: float = STEP_LIMIT) -> None:
        self.limit = check_number("limit", limit)
        check_type("model", model, nn.Module, "an nn.Module")
        check_unsharded(model)
        check_steps_the_model(optimizer)
        check_type("optimizer", optimizer, Optimizer, "a torch optimizer")
        self._layers = [module for module in model.modules() if isinstance(module, HyperplaneLayer)]
        if not self._layers:
            raise ValueError("The model has no Linear or convolution layer whose steps could be limited.")
        self._before: list[list[tuple[Tensor, Tensor]]] = []
        # Lightning's and Fabric's wrappers step the optimizer inside them.
        optimizer = getattr(optimizer, "optimizer", optimizer)
        self._hooks = [
            optimizer.register_step_pre_hook(self._remember),
            optimizer.register_step_post_hook(self._shorten),
        ]

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def _remember(self, optimizer: Optimizer, *step_arguments: object) -> None:
        # Looked up at each step, as fine-tuning adds parameter groups on the way.
        trained = {each for group in optimizer.param_groups for each in group["params"] if each.requires_grad}
        self._before = []
        for layer in self._layers:
            candidates = map(layer._parameters.get, ("weight", "bias"))
            own = [each for each in candidates if each is not None and each in trained]
            if own and own[0].ndim > 1:
                trained.difference_update(own)  # tied weights count once
                self._before.append([(each, each.detach().clone()) for each in own])

    @torch.no_grad()
    def _shorten(self, *step_arguments: object) -> None:
        for pairs in self._before:
            allowed = self.limit * _row_lengths(pairs[0][1]).clamp_min(_MIN_LENGTH)
            taken = sum(_row_lengths(now - before).square() for now, before in pairs) ** 0.5
            undone = (1 - allowed / taken).clamp_min(0)
            for now, before in pairs:
                now.lerp_(before, undone.to(now.dtype).view(-1, *[1] * (now.ndim - 1)))
        self._before = []


def check_steps_the_model(optimizer: object) -> None:
    """Refuses an optimizer that keeps weights of its own, and overwrites the model's from them."""
    if any(
        type(each).__module__.startswith("deepspeed.runtime")
        for each in (optimizer, getattr(optimizer, "optimizer", None))
    ):
        raise ValueError(
            "DeepSpeed overwrites the model's weights from its own copy at each step, which would undo "
            "centering and the step limit. Use DDP, or call center_hyperplanes before DeepSpeed starts."
        )


def _row_lengths(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return torch.linalg.vector_norm(tensor.reshape(len(tensor), -1), dim=1, dtype=dtype)
