"""Finds a model's layers as it runs. The penalty, the monitors, `diagnose` and centering all ask it.

A `Tracer` writes each pass to a `Tape`, and a `Plan` says which of its activations are layers.
"""

from ebr_lightning.tracing.activations import Kind, register_activation
from ebr_lightning.tracing.listener import Form, Listener
from ebr_lightning.tracing.plan import Plan, Verdict
from ebr_lightning.tracing.selection import Layers, MaskFunction
from ebr_lightning.tracing.tape import Call, Site, Tape
from ebr_lightning.tracing.taps import Tap
from ebr_lightning.tracing.tracer import Tracer
from ebr_lightning.tracing.watcher import Watcher

__all__ = [
    "Call",
    "Form",
    "Kind",
    "Layers",
    "Listener",
    "MaskFunction",
    "Plan",
    "Site",
    "Tap",
    "Tape",
    "Tracer",
    "Verdict",
    "Watcher",
    "register_activation",
]
