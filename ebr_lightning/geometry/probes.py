"""Random vectors, and directions in output space whose squared gradients add up to the Fisher information."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ebr_lightning.fisher.gradients import in_turn
from ebr_lightning.fisher.likelihoods import LIKELIHOODS
from ebr_lightning.geometry.passes import ForwardPass

# Each of a penalty's backward passes holds a graph in memory until `loss.backward()`, so they are limited.
MAX_EXACT_PASSES = 128


def random_signs(shape: Sequence[int], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Each entry is 1 or -1. Unpacking random bytes is several times faster than a draw for each."""
    count = math.prod(shape)
    device = like.device if generator is None else generator.device
    octets = torch.randint(256, (math.ceil(count / 8),), generator=generator, device=device)
    table = _signs_of_octets(like.dtype, like.device)
    return table.index_select(0, octets.to(like.device)).flatten()[:count].view(*shape)


@functools.cache
def _signs_of_octets(dtype: torch.dtype, device: torch.device) -> Tensor:
    bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    return (2 * bits - 1).to(device, dtype)


def directions(
    forward: ForwardPass,
    outputs: Tensor,
    likelihood: str,
    probes: int | None,
    generator: torch.Generator | None,
) -> Iterator[Tensor]:
    """`probes` random directions, or with None one for each output. They stay functions of the outputs.

    Sampled labels would give the same value on average, but hide the probabilities from the gradient.
    """
    forward.check_has_second_derivative()
    distribution = LIKELIHOODS[likelihood](outputs)
    if probes is not None:
        for _ in range(probes):
            noise = random_signs(distribution.noise_shape, outputs, generator) / math.sqrt(probes)
            yield forward.without_padding(distribution.root(noise))
        return
    if distribution.rank > MAX_EXACT_PASSES:
        raise ValueError(
            f"Outputs of shape {tuple(outputs.shape[1:])} need {distribution.rank:,} backward passes to be "
            f"exact, and the limit is {MAX_EXACT_PASSES}. Use the trace or the dropout penalty with probes=1."
        )
    for column in distribution.columns():
        # Where samples' gradients are summed before squaring, random signs cancel the cross terms on average.
        signs = random_signs((len(outputs), *[1] * (outputs.ndim - 1)), outputs, generator)
        yield forward.without_padding(column * signs)


def in_groups(forward: ForwardPass, columns: Sequence[Tensor]) -> Iterator[Tensor]:
    """`columns` for one sample at a time, or for the smallest groups that the limit on passes allows."""
    groups = 1 if forward.uses_batch_statistics() else min(forward.samples, MAX_EXACT_PASSES // len(columns))
    return in_turn(columns, [slice(first, None, groups) for first in range(groups)])
