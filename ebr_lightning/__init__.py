"""Evidence-based regularization for PyTorch Lightning."""

from ebr_lightning.functional import evidence_penalty, evidence_sums

__all__ = ["evidence_penalty", "evidence_sums"]
