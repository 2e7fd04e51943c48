"""ReDo, from "The Dormant Neuron Phenomenon in Deep Reinforcement Learning" (Sokar et al., 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.harness.stacked import StackedMLP

INTERVAL = 200
DORMANT_SCORE = 0.1


@torch.no_grad()
def recycle_dormant_neurons(
    model: StackedMLP, fresh: StackedMLP, optimizer: torch.optim.Optimizer, pre_activations: Sequence[Tensor]
) -> None:
    """Gives dormant neurons the incoming weights of `fresh`, zero outgoing ones, and empty Adam moments."""
    dormant = []
    for z in pre_activations:
        activity = model.activate(z).abs().mean(1).view(model.nets, -1)
        dormant.append(activity <= DORMANT_SCORE * activity.mean(1, keepdim=True))

    def moments(parameter: Tensor) -> list[Tensor]:
        return [value for value in optimizer.state[parameter].values() if value.shape == parameter.shape]

    for layer, new_layer, neurons in zip(model.layers, fresh.layers, dormant, strict=False):
        rows = neurons.flatten()
        for parameter, new in zip(layer.parameters(), new_layer.parameters(), strict=True):
            parameter[rows] = new[rows]
            for moment in moments(parameter):
                moment[rows] = 0
    for layer, neurons in zip(model.layers[1:], dormant, strict=True):
        for tensor in (layer.weight, *moments(layer.weight)):
            tensor.unflatten(0, (model.nets, -1)).masked_fill_(neurons[:, None], 0)
