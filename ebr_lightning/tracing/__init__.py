"""Finds a model's activations as it runs. The regularizer, the monitors and `diagnose` all listen to it."""

from ebr_lightning.tracing.activations import Kind, register_activation
from ebr_lightning.tracing.cursor import Site
from ebr_lightning.tracing.graph import HiddenTest, Node, graph_of, in_backward, node_of
from ebr_lightning.tracing.selection import Layers, Masks
from ebr_lightning.tracing.taps import Tap
from ebr_lightning.tracing.tracer import Listener, Tracer

__all__ = [
    "HiddenTest",
    "Kind",
    "Layers",
    "Listener",
    "Masks",
    "Node",
    "Site",
    "Tap",
    "Tracer",
    "graph_of",
    "in_backward",
    "node_of",
    "register_activation",
]
