"""The metrics as functions of one batch, on the calling rank alone."""

from typing import Unpack

from torch import Tensor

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


def saturation(
    y: Tensor,
    threshold: float = SATURATION_THRESHOLD,
    *,
    bounds: tuple[float, float] = (-1.0, 1.0),
    mask: Tensor | None = None,
    **options: Unpack[NeuronKeywords],
) -> Tensor:
    """`Saturation` of one batch of outputs."""
    return health.Saturation(threshold, bounds=bounds, **options)(y, mask)


def dead_neurons(y: Tensor, *, mask: Tensor | None = None, **options: Unpack[NeuronKeywords]) -> Tensor:
    """`DeadNeurons` of one batch of outputs."""
    return health.DeadNeurons(**options)(y, mask)


def dormant_neurons(
    y: Tensor,
    threshold: float = DORMANCY_THRESHOLD,
    *,
    mask: Tensor | None = None,
    **options: Unpack[NeuronKeywords],
) -> Tensor:
    """`DormantNeurons` of one batch of outputs."""
    return health.DormantNeurons(threshold, **options)(y, mask)


def effective_rank(y: Tensor, *, neuron_dim: int = -1, mask: Tensor | None = None) -> Tensor:
    """`EffectiveRank` of one batch of outputs."""
    return health.EffectiveRank(neuron_dim=neuron_dim)(y, mask)


def one_sided_neurons(z: Tensor, *, mask: Tensor | None = None, **options: Unpack[NeuronKeywords]) -> Tensor:
    """`OneSidedNeurons` of one batch of pre-activations."""
    return health.OneSidedNeurons(**options)(z, mask)


def evidence(
    z: Tensor,
    *,
    threshold_fraction: float | None = None,
    threshold: float | None = None,
    evidence: EvidenceKind = "tanh",
    mask: Tensor | None = None,
    **options: Unpack[NeuronKeywords],
) -> dict[str, Tensor]:
    """`Evidence` of one batch of pre-activations."""
    metric = health.Evidence(
        threshold_fraction=threshold_fraction, threshold=threshold, evidence=evidence, **options
    )
    return metric(z, mask)
