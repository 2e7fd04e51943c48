"""Writes one thread's modules, operations and activations to its tape."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn

from ebr_kernels import EVIDENCE_KINDS
from ebr_lightning._core.pause import is_paused
from ebr_lightning._core.private import (
    DisableTorchFunction,
    base_of,
    checkpoint_region,
    in_backward,
    in_func_transform,
    in_function_forward,
    mode_at,
    mode_count,
    never_compiled,
    tree_leaves,
)
from ebr_lightning.tracing.activations import Kind, kind_of_call
from ebr_lightning.tracing.axes import (
    CHOSEN,
    IN_FUNCTION,
    IN_TRANSFORM,
    NO_ROWS,
    NO_WEIGHTS,
    UNTRACED,
    Axes,
    has_strides,
    of_module,
    width,
)
from ebr_lightning.tracing.flow import follow, noise_tag, note_write
from ebr_lightning.tracing.listener import Activate, Listener
from ebr_lightning.tracing.operations import NOISES, Operation, tensors_in
from ebr_lightning.tracing.tape import Call, Flow, Op, Site, Tag, Tape, Weights, new_record
from ebr_lightning.tracing.taps import Tap

_TOP_K = Kind("topk")
_STEPS_KEPT = 8


class Place(NamedTuple):
    """Where a pass is. A reentrant checkpoint's second run knows each activation by this."""

    latest: Tap
    """The last module to start that is no activation."""
    activations_since: int
    lacks_grad: bool
    """Whether the last module started without gradients, as those in a reentrant checkpoint do."""


class Watcher:
    """One thread's place in the model.

    Args:
        root: The model's own tap.
        owners: The tap and the name of each of the model's parameters, by id.
        scoped: Whether only passes inside `Tracer.watching` count, so that other threads' never do.
    """

    def __init__(
        self, root: Tap, owners: dict[int, tuple[Tap, str]], listener: Listener, scoped: bool
    ) -> None:
        self.root, self.owners, self.listener, self._is_scoped = root, owners, listener, scoped
        self.tape = self.new_tape()
        self.expiry = float(_STEPS_KEPT)
        """The step at which the tape is dropped, if this thread only serves the model and never rewinds."""
        self.host = root
        """The innermost module that is running."""
        self.host_region: object = None
        """The non-reentrant checkpoint in which `host` started, if any."""
        self.is_watching = False
        """Whether operations are reported here now."""
        self.is_recomputing = False
        self.is_muted = False
        """Whether a module is running that counts as one step, so that its operations are ignored."""
        self.place = Place(root, 0, False)
        self.mask: Any = None
        """The mask for all layers that run now: a tensor, a `MasksByTap` or None."""
        self.transforms = 0
        """How many `torch.func` transforms a compiled graph has open."""
        self._depth = 0
        self._wave: Tensor | None = None
        """The last sine or cosine that a registered activation computed. A periodic one returns it."""

    def new_tape(self) -> Tape:
        # With no scope, the user's loop runs unwatched between passes, and may write to a tagged tensor.
        return Tape(checks_versions=not self._is_scoped)

    def begin_pass(self, is_scope: bool) -> bool:
        """Call when nothing is being watched. Returns whether what starts now counts."""
        self.is_recomputing, self.is_muted = in_backward(), False
        self.host, self.host_region, self._depth = self.root, checkpoint_region(), 0
        if self.is_recomputing or not (is_scope or not self._is_scoped) or not self.listener.is_listening():
            return self.is_recomputing
        if (steps := self.root.tracer.steps) >= self.expiry:
            self.tape, self.expiry = self.new_tape(), steps + _STEPS_KEPT
        self.listener.pass_begins(self)
        return True

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Modules that run inside begin a pass of their own, as those that backward recomputes do."""
        place = self.is_recomputing, self.is_muted, self.host, self.host_region, self._depth
        try:
            self.is_watching = False
            yield
        finally:
            self.is_recomputing, self.is_muted, self.host, self.host_region, self._depth = place
            self.is_watching = True

    def is_alone(self) -> bool:
        """Whether no other tracer is waiting to see the operation that is running."""
        return all(
            mode is self or not isinstance(mode, Watcher) for mode in map(mode_at, range(mode_count()))
        )

    @never_compiled
    def enter(self, tap: Tap, args: tuple, kwargs: dict[str, Any]) -> tuple[Tap, object, int]:
        """A module starts. Returns what `leave` needs."""
        if tap.sees_no_grad and not self._depth:
            self._note_inputs(args, kwargs)
        outer = self.host, self.host_region, len(self.tape.entries)
        self.host, self.host_region, self._depth = tap, checkpoint_region(), self._depth + 1
        latest, since, _ = self.place if tap.is_activation else (tap, 0, False)
        self.place = new_record(Place, (latest, since, not is_grad_enabled()))
        return outer

    @never_compiled
    def leave(self, outer: tuple[Tap, object, int], args: tuple, output: object) -> None:
        tap, (self.host, self.host_region, start) = self.host, outer
        self._depth -= 1
        if tap.is_source and not (tap.is_container or tap.kind or self.is_recomputing):
            # If no product with its weights was seen, it used a kernel of its own, and counts as one step.
            steps = [step for step, _ in self.tape.entries[start:] if isinstance(step, Weights)]
            has_matrix = any(parameter.ndim > 1 for parameter in tap.parameters())
            if not steps or (has_matrix and all(step.role is Op.AFFINE for step in steps)):
                self._note_source(tap, self._flows_of(args), output)

    @never_compiled
    def run_source(self, tap: Tap, inner: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs a stock layer with weights as one step."""
        self.place = Place(tap, 0, not is_grad_enabled())
        try:
            self.is_muted = True
            output = inner(*args, **kwargs)
        finally:
            self.is_muted, self._wave = False, None
        if not self.is_recomputing:
            with DisableTorchFunction():
                if tap.sees_no_grad and not self._depth:
                    self._note_inputs(args, kwargs)
                self._note_source(tap, self._flows_of((*args, *kwargs.values())), output)
        return output

    @never_compiled
    def run_registered(self, tap: Tap, inner: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs a registered activation as one step."""
        outer = self.enter(tap, args, kwargs)
        try:
            self.is_muted = True
            return self._run_registered(tap, inner, args, kwargs)
        finally:
            self.is_muted, self._wave = False, None
            self.leave(outer, args, None)

    def run(
        self, operation: Operation, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        """Runs one operation."""
        if not (is_grad_enabled() or self.listener.sees_no_grad or in_function_forward()) or is_paused():
            result = function(*args, **kwargs)
            # The noise of `Normal.rsample` is drawn without gradients, and is then scaled with them.
            if operation.name in NOISES and isinstance(result, Tensor):
                self.tape.tag(result, noise_tag(operation.name, args, kwargs))
            return result
        if self.is_muted or not operation.is_activation:
            result = function(*args, **kwargs)
            if self.is_muted:
                self._wave = result if operation.name in ("sin", "cos") else self._wave
            elif not self.is_recomputing:
                follow(self.tape, self.host, self.mask_shape(), self.tag_of, operation, args, kwargs, result)
            return result
        return self._run_activation(operation, function, args, kwargs)

    def note_batch(self, tensors: list[Tensor]) -> None:
        """Tags these as the batch, so that all that is done to them is followed."""
        entries = self.tape.entries
        if not entries or entries[-1][0] is not Op.INPUT:
            self.tape.add(Op.INPUT, ())
        batch = Flow(len(entries) - 1, NO_WEIGHTS, None)
        for tensor in tensors:
            if self.tag_of(tensor) is None:
                self.tape.tag(tensor, batch)

    def mask_shape(self) -> torch.Size | None:
        """Of the mask in effect, if it is one of samples and tokens."""
        return self.mask.shape if isinstance(self.mask, Tensor) and self.mask.ndim == 2 else None

    def use_mask(self, mask: Any) -> None:
        """For all that runs inside the module that has just started."""
        if mask is not self.mask and not self.is_recomputing:
            self.tape.add(Op.NEW_MASK, ())
        self.mask = mask

    def tag_of(self, tensor: Tensor) -> Tag | None:
        """Where a tensor comes from. None for the batch as it came in, and for constants."""
        tag = self.tape.tag_of(tensor)
        if tag is not None or (
            type(tensor) is Tensor and not tensor.requires_grad and not self.host.is_source
        ):
            return tag
        name = self.host.name_of(tensor)
        if name is None and not isinstance(tensor, nn.Parameter):
            return self.tape.bridge(tensor, self.owners)
        owner, name = self.owners.get(id(tensor), (None, "")) if name is None else (self.host, name)
        return Weights(Op.PLAIN, owner, (name,), tensor.requires_grad)

    def activation(self, kind: Kind, z: Tensor, activate: Activate) -> Any:
        """Runs `activate(z)`, and writes it to the tape as a candidate for a layer."""
        self.place = self.place._replace(activations_since=self.place.activations_since + 1)
        if self.is_recomputing:
            return self.listener.recomputed(self, kind, z, activate)
        tape, flow = self.tape, self.tag_of(z)
        if isinstance(flow, Weights):  # an activation of parameters alone is no layer
            y = activate(z)
            tape.tag(tensors_in([y])[0], flow)
            return y
        if not isinstance(flow, Flow):
            flow = next(iter(self._flows_of((z,))), None) or tape.constant()
        axes = self._obstacle(z, flow.axes) or flow.axes
        if isinstance(axes, str):
            site, shape = Site(self.host, kind, axes, 0), torch.Size()
            y, kept = activate(z), None
        else:
            site, shape = Site(self.host, kind, axes, width(z.shape, axes)), z.shape
            y, kept = self.listener.activation(self, site, flow.source, z, activate)
        index = tape.add(site, (flow.index,))
        if not is_grad_enabled():
            tape.without_graph.append(index)
        for output in tensors_in([y])[:1]:
            is_alike = kind is not _TOP_K and output.ndim == z.ndim
            tape.tag_landmark(output, Flow(index, flow.axes if is_alike else CHOSEN, None))
        if kind.in_place and isinstance(tape.tag_of(base_of(y)), Flow):
            note_write(tape, y)
        tape.calls.append(Call(index, shape, kept, self.mask))
        return y

    def _run_activation(
        self, operation: Operation, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        z, activate = _of_first_argument(function, args, kwargs)
        if operation.name == "topk":
            dim, flow = kwargs.get("dim", args[2] if len(args) > 2 else -1), self.tape.tag_of(z)
            if self.is_recomputing or (isinstance(flow, Flow) and flow.axes == (dim % z.ndim - z.ndim,)):
                return self.activation(_TOP_K, z, activate)
            # A recomputation has no tags to tell the two uses apart, so both count for the place.
            self.place = self.place._replace(activations_since=self.place.activations_since + 1)
            return self.run(operation._replace(is_activation=False), function, args, kwargs)
        if operation.name == "prelu" or "out" in kwargs:
            return self.activation(kind_of_call(operation.name, False)._replace(fused=None), z, activate)
        options = kwargs if args else dict(list(kwargs.items())[1:])
        kind = kind_of_call(operation.name, operation.in_place, *args[1:], **options)
        return self.activation(kind, z, activate)

    def _run_registered(
        self, tap: Tap, inner: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        kind = tap.kind
        assert kind is not None
        if kind.radial:
            y = inner(*args, **kwargs)
            if not self.is_recomputing:
                self._note_source(tap, self._flows_of(args), y)
            return self.activation(kind, y, lambda y: y)
        z, activate = _of_first_argument(inner, args, kwargs)
        flow, place = None if self.is_recomputing else self.tag_of(z), self.place
        if tap.is_periodic and isinstance(flow, Flow | None):
            y = activate(z)
        else:
            y = self.activation(kind, z, activate)
            if self._wave is not y or kind.bounded or not isinstance(flow, Flow):
                return y
            # It has turned out to be periodic, so take that call back.
            tap.is_periodic, self.place = True, place
            del self.tape.calls[-1], self.tape.entries[-1]
        # The sign of `z` says nothing of sin(30 * z), so the output is the evidence, as for tanh.
        self.tape.tag(y, flow or self.tape.constant())
        return self.activation(Kind(kind.name, EVIDENCE_KINDS["hardtanh"]), y, lambda y: y)

    def _note_inputs(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """With no autograd graph, the model's inputs would pass for results of unseen code."""
        self.note_batch(tensors_in(tree_leaves((args, kwargs))))

    def _flows_of(self, values: tuple) -> list[Flow]:
        """The flows of the tensors that go into weights or an activation."""
        flows = []
        for tensor in tensors_in(values):
            tag = self.tag_of(tensor)
            if type(tag) is Flow:
                flows.append(tag)
            elif tag is None and self.listener.sees_no_grad and tensor.is_floating_point():
                flows.append(Flow(self.tape.add(Op.ORPHAN, ()), UNTRACED, None))
        return flows

    def _note_source(self, tap: Tap, flows: list[Flow], output: object) -> None:
        step = Weights(Op.NORM if tap.is_norm else Op.PRODUCT, tap, (), tap.is_trainable())
        index = self.tape.add(step, tuple([flow.index for flow in flows]))
        for tensor in tensors_in([output]):
            # A module may hand out its weights, as a table of learned queries does.
            if tap.is_whole or not isinstance(self.tag_of(tensor), Weights):
                axes = of_module(tap.module, tensor, flows[0].axes if flows else NO_WEIGHTS)
                self.tape.tag_landmark(tensor, Flow(index, axes, tap))

    def _obstacle(self, z: Tensor, axes: Axes) -> str | None:
        """Why an activation of `z` cannot be measured here, if it cannot."""
        if self.transforms or in_func_transform():
            return IN_TRANSFORM
        # A reentrant checkpoint is an autograd function too, but one that runs whole modules.
        if not (is_grad_enabled() or self.place.lacks_grad or self.listener.sees_no_grad):
            return IN_FUNCTION
        if isinstance(axes, str) or (z.ndim > len(axes) and z.is_floating_point() and has_strides(z)):
            return None
        return NO_ROWS


def _of_first_argument(
    function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
) -> tuple[Tensor, Activate]:
    """The call's first argument, and the call as a function of it."""
    if args:
        return args[0], lambda z: function(z, *args[1:], **kwargs)
    name = next(iter(kwargs))
    return kwargs[name], lambda z: function(**{**kwargs, name: z})
