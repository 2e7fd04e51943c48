"""Questions to the autograd graph: what reaches the loss, and which activations are hidden."""

import re
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ebr_lightning.tracing.taps import Tap

_ACTIVATION_NODE = re.compile(
    "(Relu|LeakyRelu|Gelu|Silu|Elu|Mish|Tanh|Sigmoid|Hardtanh|Hardswish|Softplus)Backward"
)


def node_of(tensor: Tensor) -> Node | None:
    """The node that made `tensor`. A view's own node leaves the graph when the view is written to."""
    base = tensor._base
    return (tensor if base is None else base).grad_fn


def in_backward() -> bool:
    """Whether a forward pass is checkpointing's recomputation."""
    return torch._C._current_graph_task_id() != -1


def graph_of(loss: Tensor) -> set[Node | None]:
    """Every node that backward would visit, and None."""
    nodes = ancestors([loss.grad_fn])
    nodes.add(loss.grad_fn)
    return nodes


def ancestors(nodes: Iterable[Node | None]) -> set[Node | None]:
    """All that `nodes` were computed from."""
    found: set[Node | None] = {None}
    stack = [node for node in nodes if node is not None]
    while stack:
        for parent, _ in stack.pop().next_functions:
            if parent not in found:
                found.add(parent)
                stack.append(parent)  # type: ignore[arg-type]
    return found


def activated(layers: Sequence[tuple[Tap, Node | None]], known: set[Node | None]) -> set[Tap]:
    """The layers whose output, by the graph, feeds another through an activation that is not `known`."""
    nodes = ancestors(output for _, output in layers) - known
    inputs = {node.next_functions[0][0] for node in nodes if node and _ACTIVATION_NODE.match(node.name())}
    return {tap for tap, output in layers if output is not None and output in inputs}


class HiddenTest:
    """Tells hidden activations, which feed another layer, from a model's outputs.

    Args:
        layers: Each layer with parameters that ran, in order, and the node of its output. Where no graph
            is visible, as under `no_grad` or `torch.compile`, the node is None and order alone decides.
        ignored: Layers that count as no part of the model.
    """

    def __init__(self, layers: Sequence[tuple[Tap, Node | None]], ignored: Collection[Tap] = ()) -> None:
        self._layers = layers
        self._ignored = ignored
        self._upstream: dict[str, set[Node | None]] = {}

    def __call__(self, source: Tap, node: Node | None, layers_before: int) -> bool:
        network = _network(source)
        later = [output for tap, output in self._layers[layers_before:] if self._continues(tap, network)]
        if node is None or None in later:
            return bool(later)
        if network not in self._upstream:
            self._upstream[network] = ancestors(
                output for tap, output in self._layers if self._continues(tap, network)
            )
        return node in self._upstream[network]

    def _continues(self, tap: Tap, network: str) -> bool:
        # Another, frozen network is part of the loss: a perceptual loss, or a critic that is toggled off.
        return tap not in self._ignored and (_network(tap) in ("", network) or tap.is_trainable())


def _network(tap: Tap) -> str:
    return tap.name.partition(".")[0] if "." in tap.name else ""
