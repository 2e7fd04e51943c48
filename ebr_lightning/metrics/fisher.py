"""The size of a model's Fisher information matrix, as a metric and as a function."""

import warnings
from typing import Any, Unpack

import torch.distributed as dist
from torch import Tensor, nn

from ebr_lightning._core.docs import lists_args_of
from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.fisher import Batch, FisherOptions
from ebr_lightning.fisher.estimate import FROZEN, fisher_norms, fisher_sums, left_out
from ebr_lightning.fisher.options import FisherKeywords, FisherType, StructureName
from ebr_lightning.fisher.structure import of_kind
from ebr_lightning.metrics.base import AdditiveMetric, MetricKeywords


class _MetricKeywords(FisherKeywords, MetricKeywords, total=False):
    """The Fisher information's options, and those of any torchmetrics `Metric`."""


class FisherInformation(AdditiveMetric):
    """Trace, Frobenius norm and top eigenvalue of the Fisher matrix, averaged over samples since `reset()`.

    Every trainable parameter counts. The model is measured in eval mode. Its gradients, statistics and mode
    and the random number generators are left as they were. With no samples the results are NaN. After
    `persistent(True)`, the sums are part of `state_dict()`.

    Args:
        structure: How much of the matrix to keep. "kfac" approximates each layer's block by two Kronecker
            factors. "trace" keeps only the exact trace, and "diagonal" the exact diagonal, which `diagonal()`
            returns. "full" keeps all of it, and suits models of some thousands of parameters.
        fisher_type: Which labels the gradients are taken for. "mc" draws them from the model. "exact"
            averages over all of them, at a backward pass for each output. "empirical" uses the `targets`.
        likelihood: What the outputs are: logits of classes ("categorical", the default), independent logits
            ("bernoulli"), or means with variance 1 ("gaussian").
        mc_samples: How many labels "mc" draws for each sample, at one backward pass each. By default 1.
        class_dim: The dimension in which categorical outputs have their classes. By default the last. Outputs
            of four or more dimensions need it.
        per_layer: Also report each layer, under keys such as "trace/encoder.0". Off by default.
        dropout: Leave dropout on, with only normalisation layers in eval mode. Off by default.
        seed: Seeds the labels of "mc" and the dropout masks. By default 0.
        max_factor_size: A Kronecker factor wider than this, such as a vocabulary's, is kept as its diagonal.
            By default 8192.
        max_gigabytes: Refuse a model whose factors or full matrix would take more memory. By default 2.
        max_backward_passes: Refuse outputs for which "exact" would take more passes. By default 1024.

    Other keyword arguments go to `torchmetrics.Metric`.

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
            targets: The labels for fisher_type="empirical", aligned with the outputs. By default the inputs'
                `labels`, shifted if the model is a causal language model. A class index of -100 is ignored.
            mask: Zero at padding, and shaped like the outputs' leading dimensions, such as (samples,
                positions). Outputs of three or more dimensions default to the inputs' `attention_mask`, if it
                has their length. A sample that is all padding, or has no label, does not count in the mean.
        """
        rank = dist.get_rank() if is_distributed() else 0
        # Every rank and batch draws other labels, or their errors would not average out.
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


@lists_args_of(FisherInformation, FisherInformation.update)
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
    """`FisherInformation` of one batch, on this rank alone.

    Example:
        >>> import torch
        >>> list(fisher_information(nn.Linear(4, 3), torch.randn(8, 4), structure="trace"))
        ['trace']
    """
    return FisherInformation(structure, fisher_type, **options)(model, inputs, targets, mask)
