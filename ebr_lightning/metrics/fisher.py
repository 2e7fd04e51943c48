"""The size of a model's Fisher information matrix, as a metric and as a function."""

import warnings
from dataclasses import fields
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.fisher import Batch, FisherOptions, diagonal_factors, fisher_norms, fisher_sums, left_out
from ebr_lightning.fisher.recording import FROZEN
from ebr_lightning.metrics.base import AdditiveMetric


class FisherInformation(AdditiveMetric):
    """Trace, Frobenius norm and top eigenvalue of the Fisher matrix, averaged over samples since `reset()`.

    The model is measured in eval mode. Its gradients, statistics and mode and the random number generators
    are left as they were. Keyword arguments are the fields of `FisherOptions` and those of any `Metric`.

    Example:
        >>> import torch
        >>> fisher = FisherInformation(structure="kfac", fisher_type="exact")
        >>> fisher.update(torch.nn.Linear(4, 3), torch.randn(8, 4))
        >>> list(fisher.compute())
        ['trace', 'frobenius_norm', 'spectral_norm']
    """

    plot_lower_bound = 0.0

    def __init__(self, structure: str = "kfac", fisher_type: str = "mc", **kwargs: Any) -> None:
        kwargs |= {"structure": structure, "fisher_type": fisher_type}
        options = {
            field.name: kwargs.pop(field.name) for field in fields(FisherOptions) if field.name in kwargs
        }
        super().__init__(**kwargs)
        self.options = FisherOptions(**options)
        self._warned_of: set[str] = set()

    def update(
        self, model: nn.Module, inputs: Any, targets: Tensor | None = None, mask: Tensor | None = None
    ) -> None:
        """Add a batch.

        Args:
            model: Returns a tensor with the samples along its first dimension, or something with `logits`.
            inputs: A tensor, a tuple of positional arguments or a dict of keyword arguments.
            targets: Labels for fisher_type="empirical", aligned with the outputs; -100 is ignored.
            mask: (samples, positions), zero at padding. By default the inputs' `attention_mask`.
        """
        rank = dist.get_rank() if is_distributed() else 0
        seed = hash((self.options.seed, rank, self.update_count)) % 2**63
        sums = fisher_sums(model, Batch.of(model, inputs, targets, mask), self.options, seed)
        self.accumulate(sums)
        new = {
            name: why for name, why in left_out(sums).items() if why != FROZEN and name not in self._warned_of
        }
        if new:
            self._warned_of |= new.keys()
            listed = ", ".join(f"{name} ({why})" for name, why in new.items())
            warnings.warn(f"The Fisher information leaves out {listed}.", stacklevel=3)

    def compute(self) -> dict[str, Tensor]:
        """The trace, frobenius_norm and spectral_norm; with `per_layer`, also "trace/<layer>" and so on."""
        return fisher_norms(self.sums, self.options)

    @property
    def left_out(self) -> dict[str, str]:
        """Each parameter that this rank's batches did not cover, with the reason."""
        return left_out(self.sums)

    @property
    def diagonal_factors(self) -> list[str]:
        """The layers with a Kronecker factor wider than `max_factor_size`. Their trace is not affected."""
        return diagonal_factors(self.sums)


def fisher_information(
    model: nn.Module, inputs: Any, targets: Tensor | None = None, mask: Tensor | None = None, **options: Any
) -> dict[str, Tensor]:
    """`FisherInformation` of one batch, on this rank alone."""
    return FisherInformation(**options)(model, inputs, targets, mask)
