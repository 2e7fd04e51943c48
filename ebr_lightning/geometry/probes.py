"""Random vectors, and directions in output space whose squared gradients add up to the Fisher information."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ebr_lightning.fisher.gradients import in_turn
from ebr_lightning.fisher.likelihoods import Likelihood
from ebr_lightning.geometry.passes import ForwardPass

# Each of a penalty's backward passes holds a graph in memory until `loss.backward()`, so they are limited.
MAX_EXACT_PASSES = 128


def random_signs(shape: Sequence[int], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Entries of 1 or -1 with the dtype and device of `like`. A complex entry has a sign for each part."""
    if like.is_complex():
        return torch.view_as_complex(random_signs((*shape, 2), like.real, generator))
    # Unpacking random bytes is several times faster than a draw for each entry.
    count = math.prod(shape)
    device = like.device if generator is None else generator.device
    octets = torch.randint(256, (math.ceil(count / 8),), generator=generator, device=device)
    table = _signs_of_octets(like.dtype, like.device)
    return table.index_select(0, octets.to(like.device)).flatten()[:count].view(tuple(shape))


@functools.cache
def _signs_of_octets(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A (256, 8) table of each byte's bits, as signs."""
    bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    return (2 * bits - 1).to(device, dtype)


def directions(
    forward: ForwardPass, likelihood: Likelihood, probes: int | None, generator: torch.Generator | None
) -> list[Tensor]:
    """`probes` random directions in output space, or with None one for each column of the Fisher's root.

    They are differentiable in the outputs. Sampled labels would give the same value on average, but their
    gradient would miss how the probabilities move.
    """
    forward.check_has_second_derivative()
    outputs = likelihood.outputs
    if probes is not None:
        noises = (random_signs(likelihood.noise_shape, outputs, generator) for _ in range(probes))
        found = [likelihood.root(noise / math.sqrt(probes)) for noise in noises]
    elif likelihood.rank <= MAX_EXACT_PASSES:
        # Where samples' gradients are summed before squaring, random signs cancel the cross terms on average.
        one_a_sample = (len(outputs), *[1] * (outputs.ndim - 1))
        found = [column * random_signs(one_a_sample, outputs, generator) for column in likelihood.columns()]
    else:
        raise ValueError(
            f"Outputs of shape {tuple(outputs.shape[1:])} need {likelihood.rank:,} backward passes to be "
            f"exact, and the limit is {MAX_EXACT_PASSES}. Use the trace or the dropout penalty with probes=1."
        )
    return list(map(likelihood.without_padding, found))


def in_groups(forward: ForwardPass, columns: Sequence[Tensor]) -> Iterator[Tensor]:
    """`columns` for one sample at a time, or for the smallest groups that the limit on passes allows.

    With batch statistics a sample has no gradient of its own, so the whole batch is one group.
    """
    groups = 1 if forward.uses_batch_statistics() else min(forward.samples, MAX_EXACT_PASSES // len(columns))
    return in_turn(columns, [slice(first, None, groups) for first in range(groups)])
