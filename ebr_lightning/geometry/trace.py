"""The trace of the Fisher matrix as a penalty."""

from typing import Any

import torch
from torch import Tensor, nn

from ebr_lightning.fisher import squared_norms
from ebr_lightning.fisher.layer import total, widened
from ebr_lightning.geometry.passes import ForwardPass, own_arithmetic, pass_of, penalty_function
from ebr_lightning.geometry.probes import directions


@penalty_function
def fisher_trace_penalty(
    model: nn.Module,
    inputs: Any,
    *,
    probes: int | None = 1,
    likelihood: str = "categorical",
    class_dim: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The trace of the batch's Fisher matrix over all trainable parameters, unbiased in value and gradient.

    Args:
        model: Runs in the mode that it is in. Its statistics are left alone.
        inputs: A tensor, a tuple or dict of arguments, or a `ForwardPass`.
        probes: Random directions, at one backward pass each. None takes one pass for each output instead.
        likelihood: "categorical" or "bernoulli" for logits, "gaussian" for means of variance 1.
        class_dim: Where categorical outputs have their classes. By default last.
        generator: The source of the probes. By default the global one.
    """
    forward = pass_of(model, inputs)
    with own_arithmetic(forward.device):
        outputs = forward.outputs(likelihood, class_dim)
        by_sample = _parameters_with_gradients_by_sample(forward, outputs)
        others = [parameter for parameter in forward.parameters if parameter not in by_sample]
        terms: list[Tensor] = []
        for direction in directions(forward, outputs, likelihood, probes, generator):
            if by_sample:
                gradients = forward.recording.backward(direction, create_graph=True)
                terms += (term for _, term in squared_norms(gradients))
            if others:
                # The samples' signs are independent, so the square of their summed gradients has the same
                # mean as the sum of their squares. It is noisier, and needs no rule for the layer.
                sums = torch.autograd.grad(outputs, others, direction, create_graph=True)
                terms += (widened(gradient).to_dense().square().sum() for gradient in sums)
        return total(iter(terms)) / len(outputs)


def _parameters_with_gradients_by_sample(forward: ForwardPass, outputs: Tensor) -> set[nn.Parameter]:
    if forward.uses_batch_statistics():
        return set()
    layers = forward.layers(outputs)
    return (
        {p for layer in layers for p in layer.parameters.values()} if forward.separates_samples() else set()
    )
