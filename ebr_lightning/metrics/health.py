"""The health of one layer's neurons, as torchmetrics metrics."""

import math
from typing import Any, Unpack, get_args

import torch
from torch import Tensor

from ebr_kernels import EVIDENCE_KINDS, Backend, Squash, neuron_statistics
from ebr_lightning._core.checks import check_choice, check_integer, check_number
from ebr_lightning._core.docs import lists_args_of
from ebr_lightning.functional import checked_mask
from ebr_lightning.metrics import neurons
from ebr_lightning.metrics.base import AdditiveMetric, MetricKeywords, device_for_sums
from ebr_lightning.options import Settings
from ebr_lightning.tracing.activations import EvidenceKind


class NeuronKeywords(MetricKeywords, total=False):
    """The options of `NeuronMetric`."""

    neuron_dim: int
    per_neuron: bool
    backend: Backend


class NeuronMetric(AdditiveMetric):
    """The base of the metrics that are a mean over neurons. Its state is four numbers for each neuron.

    After `persistent(True)` it is part of `state_dict()`. An update does not wait for the GPU.

    Args:
        neuron_dim: The neuron axis, such as 1 for a convolution. All other axes count rows.
        per_neuron: Whether to return each neuron's value in place of the mean.
        backend: "auto" takes Numba on a CPU and Triton on CUDA, except in float64, and PyTorch elsewhere.
        **kwargs: The options of any `torchmetrics.Metric`, such as `sync_on_compute`.
    """

    higher_is_better: bool | None = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    plot_legend_name = "Neuron"

    # The arguments of `neuron_statistics` that subclasses choose.
    _squash = neurons.IDENTITY
    _limit: float | None = None

    def __init__(
        self,
        *,
        neuron_dim: int = -1,
        per_neuron: bool = False,
        backend: Backend = "auto",
        **kwargs: Unpack[MetricKeywords],
    ) -> None:
        super().__init__(**kwargs)
        check_choice("backend", backend, get_args(Backend))
        check_choice("per_neuron", per_neuron, (True, False))
        self.neuron_dim = check_integer("neuron_dim", neuron_dim)
        self.per_neuron, self.backend = per_neuron, backend

    def update(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Add a batch.

        Args:
            mask: Nonzero at the rows that count, in their shape or that of their leading axes.
        """
        rows = checked_mask(x, self.neuron_dim, mask)
        sums = neuron_statistics(x, self.neuron_dim, self._squash, self._limit, rows, self.backend)
        self.accumulate({"neurons": sums})

    def compute(self) -> Any:
        """The value over all rows since `reset()`, in float32. NaN if there were none, or one held a NaN."""
        return self._reduced(self._of_each_neuron(self._statistics))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a result or a sequence of results, by default `compute()`. Returns the figure and axes."""
        val = self.compute() if val is None else val
        if not (self.per_neuron and isinstance(val, Tensor | dict)):
            return super().plot(val, ax)
        # Values for each neuron are drawn here, because torchmetrics would give every one a legend entry.
        import matplotlib.pyplot as plt

        ax = ax or plt.subplots()[1]
        values = (val["evidence"] if isinstance(val, dict) else val).reshape(-1).tolist()
        ax.stairs(values, [edge - 0.5 for edge in range(len(values) + 1)], fill=True)
        ax.set(xlabel="Neuron", ylabel=type(self).__name__)
        return ax.figure, ax

    @property
    def _statistics(self) -> Tensor:
        return self.sums["neurons"] if self.sums else torch.zeros(4, 1)

    def _of_each_neuron(self, sums: Tensor) -> Tensor:
        raise NotImplementedError

    def _reduced(self, values: Tensor) -> Tensor:
        return (values if self.per_neuron else values.mean()).float()


@lists_args_of(NeuronMetric)
class Saturation(NeuronMetric):
    """The share of a bounded activation's outputs that lie beyond `threshold`, once scaled to [-1, 1].

    Args:
        threshold: An output is saturated if its scaled absolute value exceeds this. Between 0 and 1.
        bounds: The activation's lowest and highest output, such as (0, 1) for a sigmoid.

    Example:
        >>> Saturation(bounds=(0, 1))(torch.tensor([[0.01, 0.5], [0.6, 0.7]]))
        tensor(0.2500)
    """

    def __init__(
        self,
        threshold: float = neurons.SATURATION_THRESHOLD,
        *,
        bounds: tuple[float, float] = (-1.0, 1.0),
        **kwargs: Unpack[NeuronKeywords],
    ) -> None:
        super().__init__(**kwargs)
        threshold = check_number("threshold", threshold)
        if threshold >= 1:
            raise ValueError(f"threshold is a share of the range, and must be below 1, not {threshold}.")
        try:
            low, high = map(float, bounds)
        except (TypeError, ValueError) as error:
            raise TypeError(f"bounds must be a pair of numbers, such as (0, 1), not {bounds!r}.") from error
        if not -math.inf < low < high < math.inf:
            raise ValueError(f"bounds must be a finite (lowest, highest) output, not {bounds}.")
        self._squash, self._limit = Squash("identity", 2 / (high - low), (high + low) / 2), threshold

    def _of_each_neuron(self, sums: Tensor) -> Tensor:
        return neurons.saturation(sums)


@lists_args_of(NeuronMetric)
class DeadNeurons(NeuronMetric):
    """The share of neurons whose output was always zero.

    Example:
        >>> DeadNeurons(per_neuron=True)(torch.tensor([[0.0, 3.0], [0.0, 0.0]]))
        tensor([1., 0.])
    """

    def _of_each_neuron(self, sums: Tensor) -> Tensor:
        return neurons.dead(sums)


@lists_args_of(NeuronMetric)
class DormantNeurons(NeuronMetric):
    """The share of neurons whose mean absolute output is at most `threshold` times the layer's.

    This is the score of Sokar et al. (2023). It does not notice a tanh that is stuck at 1.

    Args:
        threshold: The share of the layer's mean absolute output up to which a neuron is dormant.

    Example:
        >>> DormantNeurons(per_neuron=True)(torch.tensor([[0.01, 3.0], [0.02, 1.0]]))
        tensor([1., 0.])
    """

    def __init__(
        self, threshold: float = neurons.DORMANCY_THRESHOLD, **kwargs: Unpack[NeuronKeywords]
    ) -> None:
        super().__init__(**kwargs)
        self.threshold = check_number("threshold", threshold, allow_zero=True)

    def _of_each_neuron(self, sums: Tensor) -> Tensor:
        return neurons.dormant(sums, self.threshold)


@lists_args_of(NeuronMetric)
class OneSidedNeurons(NeuronMetric):
    """The share of neurons whose pre-activation never changed sign. Zero is on neither side.

    Example:
        >>> OneSidedNeurons()(torch.tensor([[1.0, 3.0], [-1.0, 2.0]]))
        tensor(0.5000)
    """

    def _of_each_neuron(self, sums: Tensor) -> Tensor:
        return neurons.one_sided(sums)


@lists_args_of(NeuronMetric)
class Evidence(NeuronMetric):
    """How much data lies on the weaker side of each neuron, from its pre-activations.

    The result is a dict. "evidence" is the smaller of a neuron's two `evidence_sums`, as a share of the rows.
    "under_threshold" is the share of neurons that have less evidence than is required.

    Args:
        threshold_fraction: The evidence required on each side, as a share of the rows. By default 0.04.
        threshold: The evidence required as a number of rows, out of all since `reset()`. Give only one.
        evidence: The activation that follows, as in `evidence_sums`. "tanh" also serves ReLU and its like.

    Example:
        >>> Evidence(per_neuron=True)(torch.tensor([[9.0, 9.0], [-9.0, 9.0]]))
        {'evidence': tensor([0.5000, 0.0000]), 'under_threshold': tensor([0., 1.])}
    """

    higher_is_better = None

    def __init__(
        self,
        *,
        threshold_fraction: float | None = None,
        threshold: float | None = None,
        evidence: EvidenceKind = "tanh",
        **kwargs: Unpack[NeuronKeywords],
    ) -> None:
        super().__init__(**kwargs)
        check_choice("evidence", evidence, list(EVIDENCE_KINDS))
        settings = Settings(threshold=threshold, threshold_fraction=threshold_fraction)
        self._rule = settings.rule(radial=evidence == "radial")
        self._squash = EVIDENCE_KINDS[evidence]

    def compute(self) -> dict[str, Tensor]:
        sums, rule = self._statistics, self._rule
        each = neurons.evidence(sums, radial=not rule.two_sided)
        under = neurons.under(each, rule.threshold / sums[2] + rule.threshold_fraction)
        return {"evidence": self._reduced(each), "under_threshold": self._reduced(under)}


@lists_args_of(NeuronMetric)
class EffectiveRank(AdditiveMetric):
    """How many directions a layer's outputs span: the exponential of the entropy of their singular values.

    This is the measure of Roy and Vetterli (2007). The state is one float64 matrix of neurons by neurons.

    Example:
        >>> EffectiveRank()(torch.eye(3).repeat(1, 2))  # six neurons, of which three are copies
        tensor(3.)
    """

    higher_is_better = True
    plot_lower_bound = 0.0

    def __init__(self, *, neuron_dim: int = -1, **kwargs: Unpack[MetricKeywords]) -> None:
        super().__init__(**kwargs)
        self.neuron_dim = check_integer("neuron_dim", neuron_dim)

    def update(self, y: Tensor, mask: Tensor | None = None) -> None:
        """Add a batch. `mask` is nonzero at the rows that count, in their shape or its leading axes."""
        mask = checked_mask(y, self.neuron_dim, mask)
        y = y.detach().movedim(self.neuron_dim, -1)
        rows = y.flatten(0, -2) if mask is None else y[mask]
        if len(rows):
            rows = rows.to(device_for_sums(rows.device)).double()
            self.accumulate({"gram": rows.T @ rows})

    def compute(self) -> Tensor:
        """The rank of all rows since `reset()`. 0 if they were all zero, and NaN for no rows or a NaN."""
        return neurons.effective_rank(self.sums.get("gram", torch.full((1, 1), math.nan))).float()
