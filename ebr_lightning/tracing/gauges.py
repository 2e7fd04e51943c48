"""Measures the gradient of an activation's output inside a compiled graph, where no hook can run."""

from typing import Any

import torch
from torch import Tensor, fx

from ebr_lightning._core.private import base_of
from ebr_lightning.tracing.operations import operation_of, tensors_in
from ebr_lightning.tracing.program import Line, Reader


def add_gauge(reader: Reader, line: Line, output: Any, gauge: fx.Node, slot: int) -> bool:
    """Has all that reads an activation's output read it through `_Gauged`. Returns whether that could be."""
    y, span = tensors_in([output])[0], reader.spans[id(line)]
    nodes = list(span[0].graph.nodes)
    aliases = [node for node in nodes if reader.values.get(node) is y]
    if not aliases:
        return False
    end = max(nodes.index(span[-1]), nodes.index(aliases[0]))
    later = [node for node in nodes[end + 1 :] if node.op.startswith("call") or node.op == "output"]
    # If other tensors share its memory, a later write would reach only them, or only the copy.
    is_shared = aliases[0].op == "placeholder" or any(
        node not in aliases and _shares_memory(node, y, reader) for node in nodes[:end]
    )
    if is_shared and any(_writes_to(node, y, reader) for node in later):
        return False
    with nodes[end].graph.inserting_after(nodes[end]):
        gauged = nodes[end].graph.call_function(_gauged, (aliases[0], gauge, slot))
    reader.values[gauged] = y
    for node in later:
        for alias in aliases:
            if nodes.index(alias) <= end:
                node.replace_input_with(alias, gauged)
    return True


def _shares_memory(node: fx.Node, y: Tensor, reader: Reader) -> bool:
    value = reader.values.get(node)
    return isinstance(value, Tensor) and base_of(value) is base_of(y)


def _writes_to(node: fx.Node, y: Tensor, reader: Reader) -> bool:
    first = next(iter(node.all_input_nodes), None)
    if first is None or node.op == "output" or not _shares_memory(first, y, reader):
        return False
    return operation_of(node.target).in_place or reader.values.get(node) is reader.values[first]


def _gauged(y: Tensor, gauge: Tensor, slot: int) -> Tensor:
    return _Gauged.apply(y, gauge[slot])


class _Gauged(torch.autograd.Function):
    """A copy of `y`. A compiled backward pass runs no hooks, so it reports through `slot`'s gradient."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, slot: Tensor) -> Tensor:
        ctx.device = slot.device
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.abs().sum(dtype=torch.float32).to(ctx.device)
