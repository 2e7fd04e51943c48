"""Opt-in tools that rewrite weights, to start hyperplanes inside the data and keep them there."""

from ebr_lightning.centering.callback import CenteringCallback
from ebr_lightning.centering.limit import StepLimit
from ebr_lightning.centering.start import center_hyperplanes

__all__ = ["CenteringCallback", "StepLimit", "center_hyperplanes"]
