"""Follows a model under `torch.compile`, by the same rules as in eager mode.

Nothing of the tracer is compiled: taps only leave markers in the graph. Before the user's back end gets that
graph, it is read into a program, the markers are erased, and each activation's input becomes an extra output.
At run time the program is replayed onto the tape once, and from then on its entries are copied there.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ebr_kernels import Squash, signed_sums, worth_fusing
from ebr_lightning._core.masks import row_mask
from ebr_lightning._core.pause import is_paused
from ebr_lightning._core.private import DisableTorchFunction, base_of, editable_copy, wrap_backend
from ebr_lightning.tracing.axes import MIXED, NO_WEIGHTS, UNTRACED, has_strides
from ebr_lightning.tracing.masks import mask_holder
from ebr_lightning.tracing.operations import tensors_in
from ebr_lightning.tracing.program import Line, Reader, Replay, mark_entry, mark_exit, nodes_of
from ebr_lightning.tracing.tape import Call, Entry, Flow, Op, Site, Tag, Weights
from ebr_lightning.tracing.taps import Tap, make_taps
from ebr_lightning.tracing.watcher import Watcher, active_watchers, unwatched

_NOT_EXPORTED = "its compiled graph was traced for an input with other neurons"


def trace_module(tap: Tap, args: tuple, kwargs: dict[str, Any]) -> Any:
    """What a tap does while torch.compile traces it."""
    _watch_this_graph()
    shows_tensors = tap.kind is not None or (tap.is_source and not tap.is_container)
    mark_entry(
        tap.token, tap.mask, tap.selected, tensors_in([*args, *kwargs.values()]) if shows_tensors else []
    )
    output = tap.inner(*args, **kwargs)
    mark_exit(tensors_in([output]) if shows_tensors else [])
    return output


def trace_operation(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """What a tracer's mode does while torch.compile traces it."""
    _watch_this_graph()
    name = _python_method_name(function)
    return function(*args, **kwargs) if name is None else getattr(args[0], name)(*args[1:], **kwargs)


@torch.compiler.assume_constant_result
def _python_method_name(function: Callable[..., Any]) -> str | None:
    """torch.compile knows `x.unflatten(...)`, but fails to trace into `Tensor.unflatten(x, ...)`."""
    is_method = inspect.isfunction(function) and vars(Tensor).get(function.__name__) is function
    return function.__name__ if is_method else None


@torch.compiler.assume_constant_result
def _watch_this_graph() -> None:
    """torch.compile runs this as it traces, and never afterwards."""
    wrap_backend(_compile)


class _Export(NamedTuple):
    position: int
    """Among the outputs: of the pre-activations, or of their sums, followed by a tensor of their shape."""
    summed_axes: tuple[int, ...] | None


def _compile(backend: Callable[..., Any], graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    with DisableTorchFunction():
        graph = editable_copy(graph)
        reader = Reader(graph)
        tokens = {node.args[0] for node in nodes_of(graph) if node.target is mark_entry}
        watched = _WatchedGraph(reader, examples, {id(reader.values.get(node)) for node in tokens})  # type: ignore[arg-type]
        watched.exports = _add_exports(graph, reader, watched, examples)
        watched.kept_inputs = _erase_markers(graph, reader)
    watched.run = backend(graph, [examples[at] for at in watched.kept_inputs])
    return watched


def _add_exports(
    graph: fx.GraphModule, reader: Reader, watched: "_WatchedGraph", examples: list[Any]
) -> dict[tuple[int, int], _Export]:
    """Returns them by the ids of each activation's line and input."""
    taps = {id(reader.inputs[at]): examples[at].tap() for at in watched.tokens}
    replay = Replay(make_taps(nn.Module(), None, False)[0], {}, taps)  # type: ignore[arg-type]
    for at in watched.parameters:
        replay.tape.tag(reader.inputs[at], Weights(Op.PLAIN, None, ("",), True))
    for at in watched.tensors:
        replay.tape.tag(reader.inputs[at], Flow(replay.tape.add(Op.INPUT, ()), NO_WEIGHTS, None))
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        replay.play(reader.lines)

    exports = {}
    for call in replay.tape.calls:
        site, (line, z, source) = replay.tape.entries[call.index][0], replay.places[call.index]
        assert isinstance(site, Site)
        is_wanted = source is None or source.selected or site.host.selected
        if not is_wanted or (isinstance(site.axes, str) and site.axes not in (NO_WEIGHTS, MIXED, UNTRACED)):
            continue
        users = reader.spans[id(line)]
        user, node = next(
            (user, each) for user in users for each in user.all_input_nodes if reader.values[each] is z
        )
        example = node.meta["example_value"]
        if not example.requires_grad:
            continue
        # Summing inside the graph saves a pass over a large tensor on a GPU, and a checkpoint's memory.
        is_costly = example.device.type != "cpu" or user.graph in reader.checkpoints
        like = torch.empty((), dtype=z.dtype, device=example.device).expand(z.shape) if is_costly else None
        masks = _mask_nodes(user.graph, reader, taps, source, site.host)
        with user.graph.inserting_before(user):
            if like is not None and worth_fusing(like) and masks and len(site.axes) == 1:
                arguments = node, masks[0], z.ndim + site.axes[0], tuple(site.kind.squash)  # type: ignore[operator]
                new = [user.graph.call_function(_sums, arguments), user.graph.call_function(_shape, (node,))]
            else:
                new = [
                    user.graph.call_function(torch.clone, (node,))
                ]  # as a later operation may overwrite it
        position = [_hand_out(each, reader) for each in new][0]  # noqa: RUF015
        exports[id(line), id(z)] = _Export(position, site.axes if len(new) > 1 else None)  # type: ignore[arg-type]
    return exports


def _mask_nodes(
    graph: fx.Graph, reader: Reader, taps: dict[int, Tap], source: Tap | None, host: Tap
) -> list[Any]:
    """The arguments of this graph's markers that are a layer's mask, or None where it has no mask."""
    markers = graph.find_nodes(op="call_function", target=mark_entry)
    found = [(taps[id(reader.values[node.args[0]])], node.args[1]) for node in markers]
    return [
        mask
        for tap, mask in found
        if not tap.tracer.masks_differ or (source and tap is mask_holder(source, host))
    ]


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


def _erase_markers(graph: fx.GraphModule, reader: Reader) -> list[int]:
    """Also erases the inputs that only markers read. Returns the positions of the others."""
    markers = [node for node in nodes_of(graph) if node.target in (mark_entry, mark_exit)]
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


class _Recording(NamedTuple):
    """What one replay wrote."""

    entries: list[Entry]
    calls: list[tuple[int, _Export | None]]
    """Each activation's entry and export."""
    results: list[tuple[int, Tag]]
    """The tag of each output and of each overwritten input, by its position among both."""


class _WatchedGraph:
    """Runs a compiled graph, and writes it to the tape of each tracer that watches it."""

    run: Callable[..., Any]
    exports: dict[tuple[int, int], _Export]
    kept_inputs: list[int]

    def __init__(self, reader: Reader, examples: list[Any], token_ids: set[int]) -> None:
        self._lines: list[Line] = reader.lines
        self._inputs, self._outputs = reader.inputs, list(reader.outputs)
        self.tokens = [at for at, each in enumerate(self._inputs) if id(each) in token_ids]
        self.parameters = [at for at, each in enumerate(examples) if isinstance(each, nn.Parameter)]
        fixed = {*self.tokens, *self.parameters}
        self.tensors = [
            at for at, each in enumerate(self._inputs) if isinstance(each, Tensor) and at not in fixed
        ]
        self._fixed = sorted(fixed)
        self._one_token_a_tracer = list({examples[at].tap().tracer: at for at in self.tokens}.values())

    def __call__(self, *args: Any) -> Any:
        watchers = [watcher for watcher in active_watchers() if watcher.is_watching and not watcher.is_muted]
        idle = [args[at].tap().tracer.watcher for at in self._one_token_a_tracer]
        idle = [watcher for watcher in idle if not watcher.is_watching and watcher.begin_pass(False)]
        watchers = watchers + idle if torch.is_grad_enabled() and not is_paused() else []
        with unwatched():
            tags = [[watcher.tag_of(args[at]) for at in self.tensors] for watcher in watchers]
            outputs = self.run(*[args[at] for at in self.kept_inputs])
            for watcher, their_tags in zip(watchers, tags, strict=True):
                if watcher.is_recomputing:
                    watcher.listener.recomputed_graph()
                else:
                    self._write(watcher, args, their_tags, outputs)
        for watcher in idle:
            watcher.tape.end_pass()
        return outputs[: len(self._outputs)]

    def _write(self, watcher: Watcher, args: tuple, tags: list[Tag | None], outputs: Any) -> None:
        tape, exported = watcher.tape, watcher.listener.exported
        key = self, len(tape.entries), watcher.host, *tags, *[id(args[at]) for at in self._fixed]
        recording = watcher.remembered.get(key)
        if recording is None:
            watcher.remember(key, recording := self._record(watcher, args, tags))
        tape.entries += recording.entries
        for at, tag in recording.results:
            result = outputs[at] if at < len(self._outputs) else args[at - len(self._outputs)]
            tape.tag(result, tag)
            # The whole graph is one autograd node, so only its edges tell its outputs apart.
            if type(tag) is Flow and has_strides(result):
                for each in (base_of(result), result):
                    tape.landmarks[each.grad_fn, each.output_nr] = tag, result.shape
        for index, export in recording.calls:
            if export is None:
                shape, kept = torch.Size(), None
            elif export.summed_axes is None:
                z = outputs[export.position]
                shape, kept = z.shape, exported(tape, export, z, False)
            else:
                shape, kept = (
                    outputs[export.position + 1].shape[1:],
                    exported(tape, export, outputs[export.position], True),
                )
            tape.calls.append(Call(index, shape, kept))

    def _record(self, watcher: Watcher, args: tuple, tags: list[Tag | None]) -> _Recording:
        taps = {id(self._inputs[at]): args[at].tap() for at in self.tokens}
        replay = Replay(
            watcher.host,
            watcher.owners,
            {key: tap for key, tap in taps.items() if tap.tracer.watcher is watcher},
        )
        entries = replay.tape.entries = watcher.tape.entries.copy()
        given = dict(zip(self.tensors, tags, strict=True)) | {
            at: watcher.tag_of(args[at]) for at in self.parameters
        }
        for at, tag in given.items():
            if tag is not None:
                replay.tape.tag(self._inputs[at], tag)
        with torch.enable_grad():
            replay.play(self._lines)

        results = []
        for at, value in enumerate((*self._outputs, *self._inputs)):
            tag = replay.tape.tag_of(value) if isinstance(value, Tensor) else None
            if tag is not None and tag is not given.get(at - len(self._outputs)):
                results.append((at, tag))
        calls = []
        for call in replay.tape.calls:
            (site, parents), (line, z, _) = entries[call.index], replay.places[call.index]
            assert isinstance(site, Site)
            export = self.exports.get((id(line), id(z)))
            if export is not None and export.summed_axes not in (None, site.axes):
                entries[call.index], export = (site._replace(axes=_NOT_EXPORTED), parents), None
            calls.append((call.index, export))
        return _Recording(entries[len(watcher.tape.entries) :], calls, results)
