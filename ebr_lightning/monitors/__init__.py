"""Callbacks that log what each layer is doing. They observe, and leave training as it was."""

from ebr_lightning.monitors.diagnosis import Diagnosis, LayerHealth
from ebr_lightning.monitors.fisher import FisherMonitor
from ebr_lightning.monitors.health import HealthMonitor
from ebr_lightning.monitors.history import History

__all__ = ["Diagnosis", "FisherMonitor", "HealthMonitor", "History", "LayerHealth"]
