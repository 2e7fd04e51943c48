"""The size of a model's Fisher information matrix, as a metric and as a function."""

import warnings
from typing import Any, Unpack

import torch.distributed as dist
from torch import Tensor, nn

from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.fisher import Batch, FisherOptions
from ebr_lightning.fisher.estimate import FROZEN, fisher_norms, fisher_sums, left_out
from ebr_lightning.fisher.options import FisherKeywords, FisherType, StructureName
from ebr_lightning.fisher.structure import of_kind
from ebr_lightning.metrics.base import AdditiveMetric, MetricKeywords


class _MetricKeywords(FisherKeywords, MetricKeywords, total=False):
    """With the options of any torchmetrics `Metric`."""


class FisherInformation(AdditiveMetric):
    """Trace, Frobenius norm and top eigenvalue of the Fisher matrix, averaged over samples since `reset()`.

    Every trainable parameter counts. The model is measured in eval mode. Its gradients, statistics and mode
    and the random number generators are left as they were.

    Args:
        structure: "kfac" is two Kronecker factors a layer. "trace" gives only the trace, exactly and with no
            matrix. "diagonal" also gives `diagonal()`. "full" suits models of some thousands of parameters.
        fisher_type: "exact" takes a backward pass for each output. "mc" draws labels from the model, and
            "empirical" uses the given ones.
        likelihood: Whether the outputs are the logits of classes (the default), independent logits, or means
            of variance 1.
        mc_samples: Labels drawn for each sample, at one backward pass each.
        class_dim: Where categorical outputs have their classes. By default last; needed for 4-D outputs.
        per_layer: Also report each layer, under keys such as "trace/encoder.0".
        dropout: Leave dropout on. Normalisation layers stay in eval mode.
        seed: Seeds the labels of "mc" and the dropout masks.
        max_factor_size: A Kronecker factor wider than this, such as a vocabulary's, is kept as its diagonal.
        max_gigabytes: Matrices that would take more are refused.
        max_backward_passes: An exact Fisher that needs more for one sample is refused.

    Example:
        >>> import torch
        >>> fisher = FisherInformation(structure="kfac", fisher_type="exact")
        >>> fisher.update(torch.nn.Linear(4, 3), torch.randn(8, 4))
        >>> list(fisher.compute())
        ['trace', 'frobenius_norm', 'spectral_norm']
    """

    plot_lower_bound = 0.0

    def __init__(
        self,
        structure: StructureName = "kfac",
        fisher_type: FisherType = "mc",
        **options: Unpack[_MetricKeywords],
    ) -> None:
        given: dict[str, Any] = dict(options)
        own = {name: given.pop(name) for name in FisherKeywords.__annotations__ if name in given}
        super().__init__(**given)
        self.options = FisherOptions(structure, fisher_type, **own)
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

    def diagonal(self) -> dict[str, Tensor]:
        """The matrix's diagonal for each parameter that the outputs depend on, by name and in its shape.

        It needs structure="diagonal". As with `compute`, all ranks must call it.
        """
        if self.options.structure != "diagonal":
            raise ValueError(f"diagonal() needs structure='diagonal', not {self.options.structure!r}.")
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self.sync_on_compute):
            sums = of_kind(self.sums, "diagonal")
            return {name: each / self.sums["samples"] for name, each in sums.items()}

    @property
    def left_out(self) -> dict[str, str]:
        """The parameters that get no gradient, as they are frozen or run under `no_grad`, with the reason."""
        return left_out(self.sums)

    @property
    def diagonal_factors(self) -> list[str]:
        """The layers with a Kronecker factor wider than `max_factor_size`. Their trace is not affected."""
        return list(of_kind(self.sums, "diagonal_factor"))


def fisher_information(
    model: nn.Module,
    inputs: Any,
    targets: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    structure: StructureName = "kfac",
    fisher_type: FisherType = "mc",
    **options: Unpack[FisherKeywords],
) -> dict[str, Tensor]:
    """`FisherInformation` of one batch, on this rank alone."""
    return FisherInformation(structure, fisher_type, **options)(model, inputs, targets, mask)
