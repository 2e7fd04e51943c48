"""The Frobenius norm of the K-FAC Fisher matrix as a penalty."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebr_lightning._core.ranks import is_distributed, summed_over_ranks
from ebr_lightning.fisher.kfac import Kfac
from ebr_lightning.fisher.options import FisherOptions, LikelihoodName
from ebr_lightning.fisher.structure import of_kind
from ebr_lightning.geometry.passes import (
    ForwardPass,
    own_arithmetic,
    pass_of,
    penalty_function,
    unnoticed,
)
from ebr_lightning.geometry.probes import directions, in_groups


@penalty_function
def kfac_norm_penalty(
    model: nn.Module,
    inputs: Any,
    *,
    likelihood: LikelihoodName = "categorical",
    class_dim: int | None = None,
    sync_ranks: bool = True,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The batch's `frobenius_norm` as `FisherInformation("kfac", "exact")` reports it, with its gradient.

    It takes a backward pass for each class but one, as the norm of sampled factors would be biased. Weights
    with no rule take those for each sample, up to 128 passes. Past that their block is an estimate.

    Args:
        sync_ranks: Pool the factors of all ranks, which must all call this. The ranks' gradients then average
            to that of one large batch.

    The other arguments are those of `fisher_trace_penalty`.
    """
    forward = pass_of(model, inputs)
    norm = pooled_kfac_norm([forward], forward.device, likelihood, class_dim, sync_ranks, generator)
    assert norm is not None
    return norm


def pooled_kfac_norm(
    passes: Sequence[ForwardPass],
    device: torch.device,
    likelihood: LikelihoodName = "categorical",
    class_dim: int | None = None,
    sync_ranks: bool = True,
    generator: torch.Generator | None = None,
) -> Tensor | None:
    """The norm over any number of passes. A rank with none still takes its turn in the all-reduce."""
    sums: dict[str, Tensor] = {}
    with own_arithmetic(device):
        for forward in passes:
            with unnoticed(forward.model):  # Differentiating a checkpointed block would update it again.
                factors = _factors(forward, likelihood, class_dim, generator)
            for key, term in factors.items():
                sums[key] = sums[key] + term if key in sums else term
        if sync_ranks and is_distributed():
            sums = summed_over_ranks(sums)
        return _frobenius_norm(sums) if passes else None


class _DifferentiableKfac(Kfac):
    """Whole factors from plain products, where the metric fills triangles in place."""

    def _add_factor(self, key: str, rows: Tensor, ones: bool) -> None:
        is_wide = rows.shape[-1] > self.options.max_factor_size
        rows = functional.pad(rows, (0, 1), value=1.0) if ones else rows
        self.add_to(key, rows.square().sum(1) if is_wide else rows.mT @ rows)

    def add_to(self, key: str, term: Tensor) -> None:
        self.sums[key] = self.sums[key] + term if key in self.sums else term


def _factors(
    forward: ForwardPass, likelihood: str, class_dim: int | None, generator: torch.Generator | None
) -> dict[str, Tensor]:
    outputs = forward.outputs(likelihood, class_dim)
    gradients = forward.gradients(outputs)
    structure = _DifferentiableKfac(forward.model, FisherOptions())
    columns = list(directions(forward, outputs, likelihood, None, generator))
    general = gradients.of_one_sample(gradients.rest)
    for layers, vectors in ((gradients.layers, columns), (general, in_groups(forward, columns))):
        if layers:
            passes = (gradients.backward(layers, each, create_graph=True) for each in vectors)
            structure.add(layers, passes, forward.batch.masks)
    return structure.sums | {"samples": outputs.new_full((), len(outputs))}


def _frobenius_norm(sums: Mapping[str, Tensor]) -> Tensor:
    blocks = [_norms(diagonal.reshape(1, -1)) for diagonal in of_kind(sums, "diagonal").values()]
    for name, rows in of_kind(sums, "rows").items():
        blocks.append(_norms(sums[f"A/{name}"]) / rows.clamp_min(1) * _norms(sums[f"G/{name}"]))
    return torch.linalg.vector_norm(torch.cat(blocks)) / sums["samples"]


def _norms(groups: Tensor) -> Tensor:
    """Unlike the root of a sum of squares, this has a gradient at zero, where a dead layer's factor is."""
    return torch.linalg.vector_norm(groups.flatten(1), dim=1)
