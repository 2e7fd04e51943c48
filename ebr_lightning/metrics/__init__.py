"""Metrics of what a network is doing. `ebr_lightning.metrics.functional` has their one-batch twins."""

from ebr_lightning.metrics.fisher import FisherInformation
from ebr_lightning.metrics.health import (
    DeadNeurons,
    DormantNeurons,
    EffectiveRank,
    Evidence,
    OneSidedNeurons,
    Saturation,
)

__all__ = [
    "DeadNeurons",
    "DormantNeurons",
    "EffectiveRank",
    "Evidence",
    "FisherInformation",
    "OneSidedNeurons",
    "Saturation",
]
