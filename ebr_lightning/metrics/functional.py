"""The metrics as functions of one batch, on the calling rank alone."""

from typing import Unpack

from torch import Tensor

from ebr_lightning._core.docs import lists_args_of
from ebr_lightning.metrics import health
from ebr_lightning.metrics.fisher import fisher_information
from ebr_lightning.metrics.health import NeuronKeywords
from ebr_lightning.metrics.neurons import DORMANCY_THRESHOLD, SATURATION_THRESHOLD
from ebr_lightning.tracing.activations import EvidenceKind

__all__ = [
    "dead_neurons",
    "dormant_neurons",
    "effective_rank",
    "evidence",
    "fisher_information",
    "one_sided_neurons",
    "saturation",
]


@lists_args_of(health.Saturation, health.NeuronMetric, health.NeuronMetric.update)
def saturation(
    y: Tensor,
    threshold: float = SATURATION_THRESHOLD,
    *,
    bounds: tuple[float, float] = (-1.0, 1.0),
    mask: Tensor | None = None,
    **options: Unpack[NeuronKeywords],
) -> Tensor:
    """The share of a bounded activation's outputs `y` that are saturated. See `Saturation`."""
    return health.Saturation(threshold, bounds=bounds, **options)(y, mask)


@lists_args_of(health.NeuronMetric, health.NeuronMetric.update)
def dead_neurons(y: Tensor, *, mask: Tensor | None = None, **options: Unpack[NeuronKeywords]) -> Tensor:
    """The share of neurons whose outputs `y` are all zero. See `DeadNeurons`."""
    return health.DeadNeurons(**options)(y, mask)


@lists_args_of(health.DormantNeurons, health.NeuronMetric, health.NeuronMetric.update)
def dormant_neurons(
    y: Tensor,
    threshold: float = DORMANCY_THRESHOLD,
    *,
    mask: Tensor | None = None,
    **options: Unpack[NeuronKeywords],
) -> Tensor:
    """The share of neurons whose outputs `y` are tiny beside the layer's. See `DormantNeurons`."""
    return health.DormantNeurons(threshold, **options)(y, mask)


@lists_args_of(health.EffectiveRank, health.NeuronMetric.update)
def effective_rank(y: Tensor, *, neuron_dim: int = -1, mask: Tensor | None = None) -> Tensor:
    """How many directions the outputs `y` span. See `EffectiveRank`."""
    return health.EffectiveRank(neuron_dim=neuron_dim)(y, mask)


@lists_args_of(health.NeuronMetric, health.NeuronMetric.update)
def one_sided_neurons(z: Tensor, *, mask: Tensor | None = None, **options: Unpack[NeuronKeywords]) -> Tensor:
    """The share of neurons whose pre-activations `z` never change sign. See `OneSidedNeurons`."""
    return health.OneSidedNeurons(**options)(z, mask)


@lists_args_of(health.Evidence, health.NeuronMetric, health.NeuronMetric.update)
def evidence(
    z: Tensor,
    *,
    threshold_fraction: float | None = None,
    threshold: float | None = None,
    evidence: EvidenceKind = "tanh",
    mask: Tensor | None = None,
    **options: Unpack[NeuronKeywords],
) -> dict[str, Tensor]:
    """The "evidence" in pre-activations `z`, and the share of neurons "under_threshold". See `Evidence`."""
    metric = health.Evidence(
        threshold_fraction=threshold_fraction, threshold=threshold, evidence=evidence, **options
    )
    return metric(z, mask)
