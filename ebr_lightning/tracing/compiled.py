"""Follows a model under `torch.compile`, by the same rules as in eager mode.

Nothing of the tracer is compiled: taps only leave markers in the graph. Before the user's back end gets that
graph, it is read into a program, the markers are erased, and each activation's input becomes an extra output.
At run time the program is replayed onto the tape once, and from then on its entries are copied there.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ebr_lightning._core.pause import is_paused
from ebr_lightning._core.private import DisableTorchFunction, base_of, editable_copy, wrap_backend
from ebr_lightning.tracing.axes import NO_WEIGHTS, has_strides
from ebr_lightning.tracing.exports import AS_OUTSIDE, Export, add_exports, erase_markers
from ebr_lightning.tracing.masks import mask_in_call
from ebr_lightning.tracing.modes import active_watchers, unwatched
from ebr_lightning.tracing.operations import operation_of, tensors_in
from ebr_lightning.tracing.program import Line, Reader, Replay, mark_entry, mark_exit, mark_gauge, nodes_of
from ebr_lightning.tracing.repeats import Repeater
from ebr_lightning.tracing.tape import Call, Entry, Flow, Op, Site, Tag, Weights, new_record
from ebr_lightning.tracing.taps import Tap, make_taps
from ebr_lightning.tracing.watcher import Watcher

_NOT_EXPORTED = "its compiled graph was traced for an input with other neurons"


def trace_module(tap: Tap, args: tuple, kwargs: dict[str, Any]) -> Any:
    """What a tap does while torch.compile traces it."""
    _watch_this_graph()
    shows_tensors = tap.kind is not None or (tap.is_source and not tap.is_container)
    tracer, inputs = tap.tracer, tensors_in([*args, *kwargs.values()]) if shows_tensors else []
    mask = tap.own_mask if tracer.masks_differ else tracer.mask
    given = mask_in_call(tap, args, kwargs) if tap.mask_inputs and tracer.follows_calls else mask
    mark_entry(tap.token, given, tap.selected, given is not mask, inputs)
    if tracer.gauge is not None:
        mark_gauge(tracer.gauge)
    output = tap.inner(*args, **kwargs)
    mark_exit(tensors_in([output]) if shows_tensors else [])
    return output


def trace_operation(
    gauge: Tensor | None, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
) -> Any:
    """What a tracer's mode does while torch.compile traces it."""
    _watch_this_graph()
    if gauge is not None and _is_activation(function):  # the graph may hold no module
        mark_gauge(gauge)
    name = _python_method_name(function)
    return function(*args, **kwargs) if name is None else getattr(args[0], name)(*args[1:], **kwargs)


@torch.compiler.assume_constant_result
def _is_activation(function: Callable[..., Any]) -> bool:
    return operation_of(function).is_activation


@torch.compiler.assume_constant_result
def _python_method_name(function: Callable[..., Any]) -> str | None:
    """torch.compile knows `x.unflatten(...)`, but fails to trace into `Tensor.unflatten(x, ...)`."""
    is_method = inspect.isfunction(function) and vars(Tensor).get(function.__name__) is function
    return function.__name__ if is_method else None


@torch.compiler.assume_constant_result
def _watch_this_graph() -> None:
    """Puts `_compile` before the user's back end. torch.compile runs this only while it traces."""
    wrap_backend(_compile)


def _compile(backend: Callable[..., Any], graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    with DisableTorchFunction():
        graph = editable_copy(graph)
        reader = Reader(graph)
        tokens = {node.args[0] for node in nodes_of(graph) if node.target is mark_entry}
        watched = _WatchedGraph(reader, examples, {id(reader.values.get(node)) for node in tokens})  # type: ignore[arg-type]
        taps = {id(reader.inputs[at]): examples[at].tap() for at in watched.tokens}
        # This first replay only finds the activations. All inputs but parameters are taken for the batch.
        replay = Replay(make_taps(nn.Module(), None, False)[0], {}, taps)  # type: ignore[arg-type]
        for at in watched.parameters:
            replay.tape.tag(reader.inputs[at], Weights(Op.PLAIN, None, ("",), True))
        for at in watched.tensors:
            replay.tape.tag(reader.inputs[at], Flow(replay.tape.add(Op.INPUT, ()), NO_WEIGHTS, None))
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            replay.play(reader.lines)
        watched.exports = add_exports(reader, replay, taps)
        watched.kept_inputs = erase_markers(graph, reader)
    watched.run = backend(graph, [examples[at] for at in watched.kept_inputs])
    return watched


class _Recording(NamedTuple):
    """What one replay wrote."""

    entries: list[Entry]
    calls: list[tuple[int, int, Export | None]]
    """Each activation's entry, width and export."""
    results: list[tuple[int, Tag]]
    """The tag of each output and of each overwritten input, by its position among both."""


class _WatchedGraph:
    """Runs a compiled graph, and writes it to the tape of each tracer that watches it."""

    run: Callable[..., Any]
    exports: dict[tuple[int, int], Export]
    kept_inputs: list[int]

    def __init__(self, reader: Reader, examples: list[Any], token_ids: set[int]) -> None:
        self._lines: list[Line] = reader.lines
        self._inputs, self._outputs = reader.inputs, list(reader.outputs)
        self.tokens = [at for at, each in enumerate(self._inputs) if id(each) in token_ids]
        self.parameters = [at for at, each in enumerate(examples) if isinstance(each, nn.Parameter)]
        self._fixed = sorted({*self.tokens, *self.parameters})
        gauges = {id(reader.values[node]) for node in reader.gauges.values()}
        self._gauge = next((at for at, each in enumerate(self._inputs) if id(each) in gauges), None)
        others = sorted(set(range(len(examples))) - {*self._fixed, self._gauge})
        self.tensors = [at for at in others if isinstance(self._inputs[at], Tensor)]
        self._one_token_a_tracer = list({examples[at].tap().tracer: at for at in self.tokens}.values())

    def __call__(self, *args: Any) -> Any:
        watchers = [watcher for watcher in active_watchers() if watcher.is_watching and not watcher.is_muted]
        idle = [args[at].tap().tracer.watcher for at in self._one_token_a_tracer]
        idle = [watcher for watcher in idle if not watcher.is_watching and watcher.begin_pass(False)]
        watchers = watchers + idle if torch.is_grad_enabled() and not is_paused() else []
        with unwatched():
            if (at := self._gauge) is not None:  # each run gets its own, as blocks may share a graph
                args = (*args[:at], args[at].detach().requires_grad_(), *args[at + 1 :])
            tags = [[watcher.tag_of(args[at]) for at in self.tensors] for watcher in watchers]
            outputs = self.run(*[args[at] for at in self.kept_inputs])
            for watcher, their_tags in zip(watchers, tags, strict=True):
                watcher.root.tracer.keep_masks_for_recomputation()
                if watcher.is_recomputing:
                    watcher.listener.recomputed_graph()
                else:
                    self._write(watcher, args, their_tags, outputs)
        for watcher in idle:
            watcher.tape.end_pass()
        return outputs[: len(self._outputs)]

    def _write(self, watcher: Repeater, args: tuple, tags: list[Tag | None], outputs: Any) -> None:
        tape, exported = watcher.tape, watcher.listener.exported
        key = self, len(tape.entries), watcher.host, *tags, *[id(args[at]) for at in self._fixed]
        recording = watcher.remembered.get(key)
        if recording is None:
            recording = watcher.remembered[key] = self._record(watcher, args, tags)
        tape.entries += recording.entries
        for at, tag in recording.results:
            result = outputs[at] if at < len(self._outputs) else args[at - len(self._outputs)]
            tape.tag(result, tag)
            # The whole graph is one autograd node, so only its edges tell its outputs apart.
            if type(tag) is Flow and has_strides(result):
                for each in (base_of(result), result):
                    tape.landmarks[each.grad_fn, each.output_nr] = tag, result.shape
        for index, width, export in recording.calls:
            if export is None:
                tape.calls.append(Call(index, torch.Size(), None, None))
                continue
            form, axes, mask, slot = export
            tensor = outputs[form.position]
            shape = outputs[form.position + 1].shape[1:] if form.is_sums else tensor.shape
            shape = shape if form.start is None else _with_width(shape, axes, width)
            gauge = None if slot is None or self._gauge is None else (args[self._gauge], slot)
            mask = watcher.mask if mask == AS_OUTSIDE else None if mask is None else outputs[mask]
            kept = exported(tape, export, tensor, form, gauge)
            tape.calls.append(new_record(Call, (index, shape, kept, mask)))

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
        replay.take_outer_mask(self._lines, watcher.mask)
        with torch.enable_grad():
            replay.play(self._lines)

        results = []
        for at, value in enumerate((*self._outputs, *self._inputs)):
            tag = replay.tape.tag_of(value) if isinstance(value, Tensor) else None
            if tag is not None and tag is not given.get(at - len(self._outputs)):
                results.append((at, tag))
        calls = []
        for call in replay.tape.calls:
            (site, parents), (line, z, *_) = entries[call.index], replay.places[call.index]
            assert isinstance(site, Site)
            export = self.exports.get((id(line), id(z)))
            if export is not None and export.axes not in (None, site.axes):
                entries[call.index], export = (site._replace(axes=_NOT_EXPORTED), parents), None
            calls.append((call.index, site.width, export))
        return _Recording(entries[len(watcher.tape.entries) :], calls, results)


@functools.lru_cache(maxsize=1024)
def _with_width(shape: torch.Size, axes: tuple[int], width: int) -> torch.Size:
    return torch.Size(width if dim in axes else size for dim, size in enumerate(shape, -len(shape)))
