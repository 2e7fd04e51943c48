"""Remembers which weights centering made from data, as those are no prior for a bound on that data."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

# A plain attribute follows the layer through copies and pickles, and stays out of its `state_dict`.
_CENTERED_BIAS = "_ebr_centered_bias"


def mark_centered(layer: nn.Module, bias: Tensor) -> None:
    setattr(layer, _CENTERED_BIAS, bias.tolist())


def centered_layers(model: nn.Module) -> list[str]:
    """The names of the layers that were centered at some time."""
    return [name for name, layer in model.named_modules() if _CENTERED_BIAS in vars(layer)]


def centered_in(state: Mapping[str, Tensor], model: nn.Module) -> list[str]:
    """The names of the layers that `state` holds as centering left them, give or take a change of dtype."""
    found = []
    for name in centered_layers(model):
        centered = torch.tensor(getattr(model.get_submodule(name), _CENTERED_BIAS), dtype=torch.float32)
        held = state.get(f"{name}.bias".lstrip("."))
        if held is not None and torch.allclose(held.to(centered), centered, rtol=1e-2, atol=1e-6):
            found.append(name)
    return found
