"""The penalty of a whole model, with no knowledge of a Trainer."""

from ebr_lightning.regularizer.regularizer import EvidenceRegularizer

__all__ = ["EvidenceRegularizer"]
