"""ReDo, from "The Dormant Neuron Phenomenon in Deep Reinforcement Learning" (Sokar et al., 2023).

Layers may hold several stacked nets. A mask or an activity is [nets, neurons].
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

INTERVAL = 200
DORMANT_SCORE = 0.1


def is_dormant(activity: Tensor, score: float | Tensor = DORMANT_SCORE) -> Tensor:
    """Which neurons have at most `score` times the mean activity of their layer."""
    return activity <= score * activity.mean(1, keepdim=True)


@torch.no_grad()
def recycle(
    layers: Sequence[nn.Module],
    masks: Sequence[Tensor],
    fresh: Sequence[tuple[Tensor, Tensor]],
    optimizer: Optimizer,
) -> None:
    """Gives the masked neurons new incoming weights, zero outgoing ones, and empty optimizer moments.

    `masks` and `fresh` have an entry for each layer but the last: its new weight rows and biases.
    """

    def moments(parameter: Tensor) -> list[Tensor]:
        return [value for value in optimizer.state[parameter].values() if value.shape == parameter.shape]

    for layer, mask, new_rows in zip(layers[:-1], masks, fresh, strict=True):
        rows = mask.flatten().nonzero()[:, 0]
        for parameter, new in zip((layer.weight, layer.bias), new_rows, strict=True):
            parameter.index_copy_(0, rows, new)
            for moment in moments(parameter):
                moment.index_fill_(0, rows, 0)
    for layer, mask in zip(layers[1:], masks, strict=True):
        (nets, width), (net, neuron) = mask.shape, mask.nonzero().T
        for tensor in (layer.weight, *moments(layer.weight)):
            # The last axis holds the kernel of a convolution, or the positions of a flattened one.
            tensor.view(nets, len(tensor) // nets, width, -1)[net, :, neuron] = 0
