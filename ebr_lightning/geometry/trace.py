"""The trace of the Fisher matrix as a penalty."""

from typing import Any

import torch
from torch import Tensor, nn

from ebr_lightning.fisher import Layer, squared_norms
from ebr_lightning.fisher.layer import total, widened
from ebr_lightning.fisher.rules import Convolution
from ebr_lightning.geometry.passes import ForwardPass, own_arithmetic, pass_of, penalty_function, unnoticed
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
    # Differentiating a checkpointed block runs it again.
    with own_arithmetic(forward.device), unnoticed(forward.model):
        outputs = forward.outputs(likelihood, class_dim)
        layers = _layers_taken_by_sample(forward, outputs, is_exact=probes is None)
        edges = [call.output for layer in layers for call in layer.calls]
        covered = {parameter for layer in layers for parameter in layer.parameters.values()}
        others = [parameter for parameter in forward.parameters if parameter not in covered]
        terms: list[Tensor] = []
        for direction in directions(forward, outputs, likelihood, probes, generator):
            gradients = iter(torch.autograd.grad(outputs, [*edges, *others], direction, create_graph=True))  # type: ignore[arg-type]
            by_layer = [(layer, layer.g([next(gradients) for _ in layer.calls])) for layer in layers]
            terms += (term for _, term in squared_norms(by_layer))
            # The samples' signs are independent, so the square of their summed gradients has the same mean
            # as the sum of their squares. It is noisier, and needs no rule for the layer.
            terms += (widened(summed).to_dense().square().sum() for summed in gradients)
        return total(iter(terms)) / len(outputs)


def _layers_taken_by_sample(forward: ForwardPass, outputs: Tensor, is_exact: bool) -> list[Layer]:
    if forward.uses_batch_statistics():
        return []
    # Unfolding a convolution's inputs, and differentiating that, would double the time of the whole step.
    layers = [layer for layer in forward.layers(outputs) if is_exact or not isinstance(layer, Convolution)]
    return layers if layers and forward.separates_samples() else []
