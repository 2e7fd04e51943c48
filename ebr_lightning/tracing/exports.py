"""Edits a graph of torch.compile's, so that it hands out what a listener needs of each activation."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ebr_kernels import Squash, signed_sums, worth_fusing
from ebr_lightning._core.masks import row_mask
from ebr_lightning._core.private import base_of
from ebr_lightning.tracing.axes import MIXED, NO_WEIGHTS, UNTRACED
from ebr_lightning.tracing.masks import takes_mask
from ebr_lightning.tracing.operations import operation_of, tensors_in
from ebr_lightning.tracing.program import (
    Entered,
    Line,
    Reader,
    Replay,
    mark_entry,
    mark_exit,
    mark_gauge,
    nodes_of,
)
from ebr_lightning.tracing.tape import Site
from ebr_lightning.tracing.taps import Tap

AS_OUTSIDE = -1


class Export(NamedTuple):
    """Where one activation's tensors are among the graph's outputs."""

    position: int
    """Of the pre-activations, or of their sums, followed by a tensor of their shape."""
    summed_axes: tuple[int, ...] | None
    mask: int | None
    """`AS_OUTSIDE` if no module in the graph sets it."""
    gauge_slot: int | None


def add_exports(reader: Reader, replay: Replay, taps: dict[int, Tap]) -> dict[tuple[int, int], Export]:
    """For the activations that `replay` has met. Returns them by the ids of each one's line and input."""
    exports = {}
    masks: dict[int, int | None] = {id(None): AS_OUTSIDE}
    calls = replay.tape.calls
    for from_end, call in zip(reversed(range(len(calls))), calls, strict=True):
        site, (line, z, y, source) = replay.tape.entries[call.index][0], replay.places[call.index]
        assert isinstance(site, Site)
        is_wanted = source is None or source.selected or site.host.selected
        if not is_wanted or (isinstance(site.axes, str) and site.axes not in (NO_WEIGHTS, MIXED, UNTRACED)):
            continue
        span = reader.spans[id(line)]
        user, node = next(
            (user, each) for user in span for each in user.all_input_nodes if reader.values.get(each) is z
        )
        example = node.meta["example_value"]
        if not example.requires_grad:
            continue
        markers = user.graph.find_nodes(op="call_function", target=mark_entry)
        # In a replay, a call's `mask` is the line of the module that set it.
        setter = None if call.mask is None else reader.spans[id(call.mask)][0]
        if setter is not None and id(call.mask) not in masks:
            given = Entered(*setter.args).mask
            masks[id(call.mask)] = None if given is None else _hand_out(given, reader)
        holders = [each for each in markers if _holds_mask(each, setter, reader, taps, source, site.host)]
        # Summing inside the graph saves a pass over a large tensor on a GPU, and a checkpoint's memory.
        is_costly = example.device.type != "cpu" or user.graph in reader.checkpoints
        like = torch.empty((), dtype=z.dtype, device=example.device).expand(z.shape) if is_costly else None
        with user.graph.inserting_before(user):
            if like is not None and worth_fusing(like) and holders and len(site.axes) == 1:
                holder = Entered(*holders[0].args)
                mask = holder.mask if takes_mask(taps[id(reader.values[holder.token])], site) else None
                arguments = node, mask, z.ndim + site.axes[0], tuple(site.kind.squash)  # type: ignore[operator]
                new = [user.graph.call_function(_sums, arguments), user.graph.call_function(_shape, (node,))]
            else:  # a copy, as a later operation may overwrite it
                # Inductor runs convolutions channels-last, and would otherwise transpose for this output.
                layout: Any = (
                    {"memory_format": torch.channels_last} if z.ndim == 4 and site.axes == (-3,) else {}
                )
                new = [user.graph.call_function(torch.clone, (node,), layout)]
        position, *_ = [_hand_out(each, reader) for each in new]
        gauge: Any = reader.gauges.get(user.graph)
        has_slot = gauge is not None and from_end < len(reader.values[gauge])
        slot = from_end if has_slot and _add_gauge(reader, line, y, gauge, from_end) else None
        summed_axes: Any = site.axes if len(new) > 1 else None
        exports[id(line), id(z)] = Export(position, summed_axes, masks[id(call.mask)], slot)
    return exports


def erase_markers(graph: fx.GraphModule, reader: Reader) -> list[int]:
    """Also erases the inputs that only markers read. Returns the positions of the others."""
    markers = [node for node in nodes_of(graph) if node.target in (mark_entry, mark_exit, mark_gauge)]
    suspects = {each for node in markers for each in node.all_input_nodes}
    for node in markers:
        node.graph.erase_node(node)

    def erase_unread(placeholders: Sequence[fx.Node]) -> list[int]:
        unread = {node for node in placeholders if node in suspects and not node.users}
        for node in unread:
            node.graph.erase_node(node)
        return [at for at, node in enumerate(placeholders) if node not in unread]

    for subgraph, caller in reversed(reader.checkpoints.items()):
        suspects.update(caller.all_input_nodes)
        kept = erase_unread(subgraph.find_nodes(op="placeholder"))
        caller.args = (caller.args[0], *(caller.args[1 + at] for at in kept))
    kept = erase_unread(reader.placeholders)
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            module.recompile()
    return kept


def _holds_mask(
    marker: fx.Node,
    setter: fx.Node | None,
    reader: Reader,
    taps: dict[int, Tap],
    source: Tap | None,
    host: Tap,
) -> bool:
    """Whether this marker's mask, which may be None, is the layer's."""
    tap = taps[id(reader.values[Entered(*marker.args).token])]
    if tap.tracer.masks_differ:
        return source is not None and tap is (host if source.own_mask is None else source)
    return marker is setter if setter else not Entered(*marker.args).sets_mask


def _add_gauge(reader: Reader, line: Line, output: Any, gauge: fx.Node, slot: int) -> bool:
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


def _sums(z: Tensor, mask: Tensor | None, neuron_dim: int, squash: tuple) -> Tensor:
    rows = None if mask is None else row_mask(mask, z, neuron_dim)
    return signed_sums(z.clone(), neuron_dim, Squash(*squash), rows, "torch").clone()


def _shape(z: Tensor) -> Tensor:
    return z.new_empty((0, *z.shape))


def _hand_out(node: fx.Node, reader: Reader) -> int:
    """Makes `node` an output of the whole graph, through any checkpoints around it. Returns its position."""
    output = node.graph.output_node()
    outputs: Any = output.args[0]
    output.args = ((*outputs, node),)
    caller = reader.checkpoints.get(node.graph)
    if caller is None:
        return len(outputs)
    with caller.graph.inserting_after(caller):
        return _hand_out(caller.graph.call_function(operator.getitem, (caller, len(outputs))), reader)
