"""The metrics as functions of one batch."""

from ebr_lightning.metrics.fisher import fisher_information
from ebr_lightning.metrics.health import (
    dead_neurons,
    dormant_neurons,
    evidence,
    one_sided_neurons,
    saturation,
)

__all__ = [
    "dead_neurons",
    "dormant_neurons",
    "evidence",
    "fisher_information",
    "one_sided_neurons",
    "saturation",
]
