"""The Frobenius norm of the K-FAC Fisher matrix as a penalty."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebr_lightning._core.docs import lists_args_of
from ebr_lightning._core.ranks import is_distributed, summed_over_ranks
from ebr_lightning.fisher.kfac import Kfac
from ebr_lightning.fisher.likelihoods import Likelihood
from ebr_lightning.fisher.options import FisherOptions, LikelihoodName
from ebr_lightning.fisher.structure import of_kind
from ebr_lightning.geometry.passes import ForwardPass, own_arithmetic, pass_of, penalty_function, unnoticed
from ebr_lightning.geometry.probes import directions, in_groups
from ebr_lightning.geometry.trace import fisher_trace_penalty


@lists_args_of(fisher_trace_penalty)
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
    that need a pass for each sample, such as parametrized ones, are exact up to 128 passes in all, and
    estimated past that.

    Args:
        sync_ranks: Pool the factors of all ranks, which must then all call this. The ranks' gradients average
            to that of one large batch.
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
    structure = _DifferentiableKfac(FisherOptions())
    with own_arithmetic(device):
        for forward in passes:
            # Differentiating a checkpointed block runs it again, which must not update its statistics.
            with unnoticed(forward.model):
                structure.add_pass(forward, forward.likelihood(likelihood, class_dim), generator)
        sums = summed_over_ranks(structure.sums) if sync_ranks and is_distributed() else structure.sums
        return _frobenius_norm(sums) if passes else None


class _DifferentiableKfac(Kfac):
    """Forms whole factors by plain products, as autograd cannot follow the metric's in-place triangles."""

    if_too_large = "the Fisher trace as the penalty"

    def add_pass(
        self, forward: ForwardPass, predicted: Likelihood, generator: torch.Generator | None
    ) -> None:
        """Add the exact factors of one forward pass."""
        self.prepare(forward.model)
        gradients = forward.gradients(predicted.outputs)
        columns = directions(forward, predicted, None, generator)
        general = gradients.of_one_sample(gradients.rest)
        for layers, vectors in ((gradients.layers, columns), (general, in_groups(forward, columns))):
            if layers:
                self.add(
                    layers, gradients.passes(layers, vectors, create_graph=True), forward.recording.padding
                )
        self.add_to("samples", predicted.outputs.new_zeros(()) + predicted.samples)

    def _add_factor(self, key: str, rows: Tensor, ones: bool) -> None:
        is_wide = rows.shape[-1] > self.options.max_factor_size
        rows = functional.pad(rows, (0, 1), value=1.0) if ones else rows
        self.add_to(key, rows.square().sum(1) if is_wide else rows.mT @ rows)

    def add_to(self, key: str, term: Tensor) -> None:
        self.sums[key] = self.sums[key] + term if key in self.sums else term


def _frobenius_norm(sums: Mapping[str, Tensor]) -> Tensor:
    blocks = [_norms(diagonal.reshape(1, -1)) for diagonal in of_kind(sums, "diagonal").values()]
    for name, rows in of_kind(sums, "rows").items():
        blocks.append(_norms(sums[f"A/{name}"]) / rows.clamp_min(1) * _norms(sums[f"G/{name}"]))
    return torch.linalg.vector_norm(torch.cat(blocks)) / sums["samples"]


def _norms(groups: Tensor) -> Tensor:
    """The Frobenius norm of each group's factor."""
    # A dead layer's factor is zero, where the root of a sum of squares has no gradient but this has.
    return torch.linalg.vector_norm(groups.flatten(1), dim=1)
