"""Callbacks that log what each layer is doing. They observe, and leave training as it was."""

from ebr_lightning.monitors.diagnosis import Diagnosis
from ebr_lightning.monitors.findings import Finding
from ebr_lightning.monitors.fisher import FisherMonitor
from ebr_lightning.monitors.health import HealthMonitor
from ebr_lightning.monitors.history import History
from ebr_lightning.monitors.layer import LayerHealth

__all__ = ["Diagnosis", "Finding", "FisherMonitor", "HealthMonitor", "History", "LayerHealth"]
