"""The trace of the Fisher matrix as a penalty."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ebr_lightning._core.docs import lists_args_of
from ebr_lightning.fisher.convolutions import Convolution, TransposedConvolution
from ebr_lightning.fisher.diagonal import squared_gradients
from ebr_lightning.fisher.gradients import Pass
from ebr_lightning.fisher.options import LikelihoodName
from ebr_lightning.geometry.passes import own_arithmetic, pass_of, penalty_function, unnoticed
from ebr_lightning.geometry.probes import directions, in_groups
from ebr_lightning.metrics import FisherInformation


@lists_args_of(FisherInformation)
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

    Convolutions, and weights that would need a pass for each sample, are probed through the batch's summed
    gradient, which is noisier.

    Args:
        model: Returns a tensor with the samples along its first dimension, or something with `logits`. It
            runs in the mode that it is in, and its running statistics are left alone.
        inputs: A tensor, a tuple or dict of arguments, or a `ForwardPass` of the model. Positions where an
            `attention_mask` among them is zero do not count.
        probes: The number of random directions, at one backward pass each. None is exact, at one pass for
            each output.
        generator: The source of the random numbers. By default the global generator.

    Example:
        >>> model = nn.Linear(4, 3)
        >>> fisher_trace_penalty(model, torch.randn(8, 4)).backward()
    """
    forward = pass_of(model, inputs)
    # Differentiating a checkpointed block runs it again, which must not update its statistics.
    with own_arithmetic(forward.device), unnoticed(forward.model):
        predicted = forward.likelihood(likelihood, class_dim)
        # The rule for convolutions cuts their inputs into patches. Differentiating that would double the time
        # of the whole step, so an estimate does without it.
        general = () if probes is None else (Convolution, TransposedConvolution)
        gradients = forward.gradients(predicted.outputs, general)
        columns = directions(forward, predicted, probes, generator)
        # For the weights without a rule, autograd gives only the sum of the samples' gradients. Their signs
        # are independent, so the square of that sum has the right mean, though it is noisier.
        summed = gradients.without_rules(gradients.rest)
        if probes is None and summed:
            passes: Iterable[Pass] = chain(
                gradients.passes(gradients.layers, columns, create_graph=True),
                gradients.passes(summed, in_groups(forward, columns), create_graph=True),
            )
        else:
            passes = gradients.passes(gradients.layers + summed, columns, create_graph=True)
        terms = [term for _, term in squared_gradients(passes, summed=True)]
        return torch.stack(terms).sum() / predicted.samples
