"""Metrics of what a network is doing. `ebr_lightning.metrics.functional` has their one-batch twins."""

from ebr_lightning.metrics.fisher import FisherInformation

__all__ = ["FisherInformation"]
