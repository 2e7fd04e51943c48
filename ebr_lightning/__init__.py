"""Evidence-based regularization for PyTorch Lightning."""

from ebr_lightning._core.pause import paused
from ebr_lightning.centering import CenteringCallback, StepLimit, center_hyperplanes
from ebr_lightning.functional import evidence_penalty, evidence_sums
from ebr_lightning.integrations import LoopRegularizer
from ebr_lightning.monitors import FisherMonitor, HealthMonitor
from ebr_lightning.options import Options
from ebr_lightning.regularizer import EvidenceRegularizer
from ebr_lightning.report import diagnose, write_report
from ebr_lightning.tracing import register_activation
from ebr_lightning.trainer.callback import EBRCallback
from ebr_lightning.trainer.mixin import EBRMixin

__version__ = "0.2.0"

__all__ = [
    "CenteringCallback",
    "EBRCallback",
    "EBRMixin",
    "EvidenceRegularizer",
    "FisherMonitor",
    "HealthMonitor",
    "LoopRegularizer",
    "Options",
    "StepLimit",
    "center_hyperplanes",
    "diagnose",
    "evidence_penalty",
    "evidence_sums",
    "paused",
    "register_activation",
    "write_report",
]
