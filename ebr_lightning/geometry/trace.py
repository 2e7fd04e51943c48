"""The trace of the Fisher matrix as a penalty."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ebr_lightning.fisher.convolutions import Convolution, TransposedConvolution
from ebr_lightning.fisher.diagonal import squared_gradients
from ebr_lightning.fisher.layer import Layer, total
from ebr_lightning.fisher.options import LikelihoodName
from ebr_lightning.geometry.passes import own_arithmetic, pass_of, penalty_function, unnoticed
from ebr_lightning.geometry.probes import directions, in_groups


@penalty_function
def fisher_trace_penalty(
    model: nn.Module,
    inputs: Any,
    *,
    probes: int | None = 1,
    likelihood: LikelihoodName = "categorical",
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
    # Differentiating a checkpointed block runs it again, which must not update its statistics.
    with own_arithmetic(forward.device), unnoticed(forward.model):
        outputs = forward.outputs(likelihood, class_dim)
        # Cutting a convolution's patches, and differentiating that, would double the time of the whole step.
        gradients = forward.gradients(outputs, () if probes is None else (Convolution, TransposedConvolution))
        columns = list(directions(forward, outputs, likelihood, probes, generator))
        # The samples' signs are independent, so the square of their summed gradients has the same mean as
        # the sum of their squares. It is noisier, and needs no rule for the layer.
        summed = gradients.without_rules(gradients.rest)
        work: list[tuple[list[Layer], Iterable[Tensor]]] = [(gradients.layers + summed, columns)]
        if probes is None and summed:
            work = [(gradients.layers, columns), (summed, in_groups(forward, columns))]
        passes = (
            gradients.backward(layers, each, create_graph=True)
            for layers, vectors in work
            for each in vectors
        )
        return total(term for _, term in squared_gradients(passes, summed=True)) / len(outputs)
