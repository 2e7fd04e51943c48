"""The metrics as functions of one batch."""

from ebr_lightning.metrics.fisher import fisher_information

__all__ = ["fisher_information"]
