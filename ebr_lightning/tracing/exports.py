"""Edits a graph of torch.compile's, so that it hands out what a listener needs of each activation.

That is the activation's input or, where it is cheaper to compute them in the graph, its sums. Each output of
a graph costs Python time in forward and in backward, so those that fit together are concatenated into one.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ebr_kernels import Activation, Squash, activate_with_sums, signed_sums, worth_fusing
from ebr_lightning._core.masks import row_mask
from ebr_lightning.tracing.axes import MIXED, NO_WEIGHTS, UNTRACED, Axes
from ebr_lightning.tracing.gauges import add_gauge
from ebr_lightning.tracing.listener import Form
from ebr_lightning.tracing.masks import as_taken
from ebr_lightning.tracing.plan import Planner
from ebr_lightning.tracing.program import Entered, Reader, Replay, mark_entry, mark_exit, mark_gauge, nodes_of
from ebr_lightning.tracing.tape import Op, Site, Weights
from ebr_lightning.tracing.taps import Tap

AS_OUTSIDE = -1

# On a CPU, concatenating rows that do not fill a SIMD register costs more than an output does.
_JOINED_FROM_WIDTH = 16


class Export(NamedTuple):
    """Where one activation's tensors are among the graph's outputs."""

    form: Form
    """Sums are followed by one more output: an empty tensor that gives the pre-activations' shape."""
    axes: Axes | None
    """The neuron axes, if the tensor was summed or joined on the assumption that they are these."""
    mask: int | None
    """The position of the layer's mask, None if it has none, or `AS_OUTSIDE` if the graph does not set it."""
    gauge_slot: int | None


class _Wanted(NamedTuple):
    """An activation whose tensor is in the graph, but is no output yet."""

    key: tuple[int, int]
    site: Site
    z: fx.Node
    tensor: fx.Node
    is_sums: bool
    mask: int | None
    gauge_slot: int | None


def add_exports(reader: Reader, replay: Replay, taps: dict[int, Tap]) -> dict[tuple[int, int], Export]:
    """For the activations that `replay` has met. Returns them by the ids of each one's line and input."""
    entries, calls = replay.tape.entries, replay.tape.calls
    layers = {at for at, verdict in Planner(()).plan(entries).verdicts.items() if verdict.reason is None}
    masks: dict[int, int | None] = {id(None): AS_OUTSIDE}
    groups: dict[Hashable, list[_Wanted]] = defaultdict(list)
    for from_end, call in zip(reversed(range(len(calls))), calls, strict=True):
        (site, (parent,)), (line, z, y, source) = entries[call.index], replay.places[call.index]
        assert isinstance(site, Site)
        is_wanted = source is None or source.selected or site.host.selected
        if not is_wanted or (isinstance(site.axes, str) and site.axes not in (NO_WEIGHTS, MIXED, UNTRACED)):
            continue
        span = reader.spans[id(line)]
        user, node = next(
            (user, each) for user in span for each in user.all_input_nodes if reader.values.get(each) is z
        )
        example, graph = node.meta["example_value"], user.graph
        if not example.requires_grad:
            continue
        # In a replay, a call's `mask` is the line of the module that set it.
        setter = None if call.mask is None else reader.spans[id(call.mask)][0]
        if setter is not None and id(call.mask) not in masks:
            given = Entered(*setter.args).mask
            masks[id(call.mask)] = None if given is None else _hand_out(given, reader)
        is_sums, may_join = _treatment(site, entries[parent][0], z, example, graph in reader.checkpoints)
        markers = graph.find_nodes(op="call_function", target=mark_entry) if is_sums else ()
        holder = next(
            (each for each in markers if _holds_mask(each, setter, reader, taps, source, site)), None
        )
        with graph.inserting_before(user):
            if holder is None:
                tensor = graph.call_function(_copy, (node, z.ndim == 4 and site.axes == (-3,)))
            else:
                token, mask, *_ = Entered(*holder.args)
                if mask is not None:
                    tap, shape = taps[id(reader.values[token])], reader.values[mask].shape
                    mask = getattr(as_taken(fx.Proxy(mask), shape, tap, site, z.shape), "node", None)
                activation = tuple(site.kind.fused or ()) if _shares_evidence(site, z) else None
                tensor = graph.call_function(
                    _sums, (node, mask, site.axes[0], (*site.kind.squash,), activation)
                )
        gauge: Any = reader.gauges.get(graph)
        has_slot = gauge is not None and from_end < len(reader.values[gauge])
        slot = from_end if has_slot and add_gauge(reader, line, y, gauge, from_end) else None
        wanted = _Wanted(
            (id(line), id(z)), site, node, tensor, holder is not None, masks[id(call.mask)], slot
        )
        groups[_fit(wanted, example) if may_join and call.index in layers else wanted.key].append(wanted)
    return {key: export for group in groups.values() for key, export in _exported(group, reader)}


def _treatment(
    site: Site, before: object, z: Tensor, example: Tensor, in_checkpoint: bool
) -> tuple[bool, bool]:
    """Whether an activation is better summed in the graph, and whether it may share an output with others.

    Args:
        before: The step on the tape that gave `z`.
    """
    is_cpu = example.device.type == "cpu"
    is_large = worth_fusing(torch.empty((), dtype=z.dtype, device=example.device).expand(z.shape))
    # The graph's inputs are not known yet, but they cannot move the neurons of a product's own output.
    is_sure = isinstance(before, Weights) and before.role is Op.PRODUCT and len(site.axes) == 1
    # Summing in the graph saves a GPU a pass over a large tensor, and a checkpoint its memory. On a CPU
    # our kernels are quicker, unless the model computes the evidence anyway.
    is_sums = is_large and len(site.axes) == 1 and (in_checkpoint or not is_cpu)
    is_sums = is_sums or (is_cpu and is_sure and _shares_evidence(site, z))
    is_cheap_to_join = is_sums or not (is_large or (is_cpu and site.width < _JOINED_FROM_WIDTH))
    return is_sums, is_sure and is_cheap_to_join and not in_checkpoint


def _shares_evidence(site: Site, z: Tensor) -> bool:
    """Whether the activation's output can serve as the evidence. In 16 bits, a tanh rounds to 1 too soon."""
    return site.kind.gives_evidence and z.element_size() >= 4


def _fit(wanted: _Wanted, example: Tensor) -> Hashable:
    """Equal for the tensors that can be concatenated along their neurons, and read as one."""
    axis = wanted.site.axes[0]
    # Symbolic sizes are compared by name, as comparing their values would add guards to the graph.
    rows = [str(size) for dim, size in enumerate(example.shape, -example.ndim) if dim != axis]
    return wanted.is_sums, wanted.site.kind.squash, wanted.mask, example.dtype, example.device, axis, *rows


def _exported(group: Sequence[_Wanted], reader: Reader) -> list[tuple[tuple[int, int], Export]]:
    """Makes one output of the group's tensors."""
    _, site, z, tensor, is_sums, *_ = group[0]
    is_joined = len(group) > 1
    # Not at the end of the graph, where gradients may have been switched off.
    with z.graph.inserting_after(group[-1].tensor):
        if is_joined:
            dim = 1 if is_sums else site.axes[0]
            tensor = z.graph.call_function(torch.cat, ([each.tensor for each in group], dim))
        outputs = [tensor, z.graph.call_function(_shape, (z,))] if is_sums else [tensor]
    position, *_ = [_hand_out(each, reader) for each in outputs]
    exports, start = [], 0
    for each in group:
        form, axes = (
            Form(is_sums, start if is_joined else None, position),
            site.axes if is_sums or is_joined else None,
        )
        exports.append((each.key, Export(form, axes, each.mask, each.gauge_slot)))
        start += each.site.width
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
    site: Site,
) -> bool:
    """Whether this marker's mask, which may be None, is the layer's."""
    tap = taps[id(reader.values[Entered(*marker.args).token])]
    if (source or site.host).tracer not in (None, tap.tracer):  # another regularizer's module
        return False
    if tap.tracer.masks_differ:
        return source is not None and tap is (site.host if source.own_mask is None else source)
    return marker is setter if setter else not Entered(*marker.args).sets_mask


def _sums(z: Tensor, mask: Tensor | None, axis: int, squash: tuple, activation: tuple | None) -> Tensor:
    """With an `activation`, the evidence is its output, which the compiler shares with the model's own."""
    neuron_dim = z.ndim + axis
    rows = None if mask is None else row_mask(mask, z, neuron_dim)
    if activation is not None:
        return activate_with_sums(z, neuron_dim, Activation(*activation), rows, "torch")[1].clone()
    return signed_sums(z.clone(), neuron_dim, Squash(*squash), rows, "torch").clone()


def _copy(z: Tensor, is_image: bool) -> Tensor:
    """A later operation may overwrite `z`. Inductor keeps images channels-last, so this copy is too."""
    return z.clone(memory_format=torch.channels_last if is_image else torch.preserve_format)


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
