"""During the forward pass, keeps what the penalty will need from each activation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ebr_kernels import (
    Backend,
    activate_in_place_with_sums,
    activate_with_sums,
    backend_name,
    signed_sums,
    worth_fusing,
)
from ebr_lightning._core.private import (
    DisableTorchFunction,
    backward_keeps_graph,
    checkpoint_region,
    node_of,
    version_of,
)
from ebr_lightning.regularizer.reentrant import Debts, Deferred
from ebr_lightning.tracing import Form, Kind, Listener, Site, Tap, Tape, Watcher
from ebr_lightning.tracing.listener import Activate, Keep
from ebr_lightning.tracing.masks import mask_for, rows_of
from ebr_lightning.tracing.operations import tensors_in
from ebr_lightning.tracing.tape import new_record

INPUT, SUMS = Form(is_sums=False), Form(is_sums=True)


class Guard(NamedTuple):
    """Tells whether pre-activations were overwritten after their activation ran."""

    counter: Tensor
    """Shares their version counter."""
    version: int
    copied_at: object = None
    """If they were copied in case they would be overwritten: the place of their activation."""


class Kept(NamedTuple):
    """What the penalty needs of one call."""

    tensor: Tensor
    form: Form
    was_freed: list[bool] | None = None
    """On a pass's first call: gains an item if a backward pass frees its graph."""
    version: int | None = None
    """While `tensor` has this version, the penalty can take it without asking `Recorder.tensor_of`."""
    guard: Guard | None = None
    deferred: Deferred | None = None
    shortcut: Keep | None = None
    """See `Listener.shortcut`."""
    gauge: tuple[Tensor, int] | None = None
    """In a compiled graph: see `Tracer.gauge`."""


class Recorder(Listener):
    """Keeps a small layer's pre-activations, and a large layer's sums.

    Args:
        model: If given, passes count only while it is in train mode, and are dropped if backward frees them.
    """

    def __init__(self, backend: Backend, model: nn.Module | None) -> None:
        self.is_due = True
        """False between the steps that `every_n_steps` picks."""
        self._backend, self._model = backend, model
        self._debts = Debts(backend)
        self._is_overwritten: dict[object, bool] = {}
        self._fused_in_checkpoint: set[Tap] = set()
        self._has_freed = False

    def is_listening(self) -> bool:
        return self.is_due and (self._model is None or self._model.training)

    def pass_begins(self, watcher: Watcher) -> None:
        if self._has_freed and watcher.tape.calls:
            self.drop_freed_passes(watcher.tape)
            if not watcher.tape.calls:
                watcher.tape = watcher.new_tape()

    def activation(
        self, watcher: Watcher, site: Site, source: Tap | None, z: Tensor, activate: Activate
    ) -> tuple[Any, Kept | None]:
        host, kind = site.host, site.kind
        is_wanted = source is None or source.selected or host.selected
        if not torch.is_grad_enabled():
            with DisableTorchFunction():
                deferred = self._debts.defer(watcher, site, mask_for(watcher, source, site, z.shape))
                kept = Kept(deferred.sums(z), SUMS, deferred=deferred) if is_wanted else None
            return activate(z), kept
        if not (is_wanted and z.requires_grad):
            return activate(z), None
        place = host, source, kind
        was_freed = self._mark_pass(watcher.tape, place, z)
        # With a mask for each block, only the plan can say whose mask applies where several layers meet.
        is_large = worth_fusing(z) and (source is not None or not host.tracer.masks_differ)
        if is_large:
            mask = mask_for(watcher, source, site, z.shape)
            y, sums, guard = self._large(watcher, site, place, mask, z, activate)
            if sums is not None:
                return y, Kept(sums, SUMS, was_freed, guard=guard)
        tensor, guard = self._protected(place, kind, z)
        # There is no shortcut until a step has shown whether the input gets overwritten.
        is_known = guard is None or guard.copied_at is None
        shortcut = self._shortcut(place, is_copied=guard is None) if is_known and not is_large else None
        return activate(z), Kept(tensor, INPUT, was_freed, guard=guard, shortcut=shortcut)

    def shortcut(self, kept: Kept | None) -> Keep | None:
        return (lambda tape, z: None) if kept is None else kept.shortcut

    def exported(self, tape: Tape, place: object, tensor: Tensor, form: Form, gauge: Any) -> Kept:
        was_freed = None if self._model is None else self._mark_pass(tape, place, tensor)
        return new_record(Kept, (tensor, form, was_freed, version_of(tensor), None, None, None, gauge))

    def recomputed(self, watcher: Watcher, kind: Kind, z: Tensor, activate: Activate) -> Any:
        if not (torch.is_grad_enabled() and z.requires_grad):
            return activate(z)
        with DisableTorchFunction():
            paid = self._debts.pay(watcher, kind, z)
            # A checkpoint must find the same tensors saved as the first time. The sums are not needed again.
            was_fused = paid is None and watcher.host in self._fused_in_checkpoint and worth_fusing(z)
            if was_fused and self._can_fuse(kind, z, in_checkpoint=True):
                return self._fused(kind, z, z.ndim - 1, None)[0]
        if paid is None:
            return activate(z)
        z, listeners = paid
        y = activate(z)
        for listener in listeners:
            _on_gradient(node_of(tensors_in([y])[0]), listener)
        return y

    def recomputed_graph(self) -> None:
        if checkpoint_region() is None and self.is_listening():
            raise RuntimeError(
                "Compiled code inside a reentrant checkpoint hides its layers until backward, too late for "
                "the penalty. Pass use_reentrant=False."
            )

    def tensor_of(self, kept: Kept, layer: str) -> Tensor:
        """The tensor to penalize for one call of `layer`."""
        if kept.deferred is not None:
            return self._debts.track(kept.deferred, kept.tensor, layer)
        if self.was_overwritten(kept):
            raise RuntimeError(
                f"The pre-activations of {layer} were modified in place in this step, though not in earlier "
                "ones. Make that operation out of place."
            )
        return kept.tensor

    def was_overwritten(self, kept: Kept) -> bool:
        """Whether the kept values are lost. If they are a copy, this learns whether later steps need one."""
        counter, version, copied_at = kept.guard or (kept.tensor, kept.version, None)
        has_changed = version is not None and version_of(counter) != version
        if copied_at is not None:
            self._is_overwritten[copied_at] = has_changed or self._is_overwritten.get(copied_at, False)
        return has_changed and copied_at is None

    def drop_freed_passes(self, tape: Tape) -> None:
        """Forgets the passes that went to backward with no penalty, which must not join the next one."""
        if self._has_freed:
            self._has_freed, calls, is_freed = False, [], False
            for call in tape.calls:
                if call.kept is not None and call.kept.was_freed is not None:
                    is_freed = bool(call.kept.was_freed)
                if not is_freed:
                    calls.append(call)
            has_any = any(call.kept for call in calls) or len(calls) == len(tape.calls)
            tape.calls = calls if has_any else []

    def _shortcut(self, place: object, is_copied: bool) -> Keep:
        may_begin_pass = self._model is not None

        def keep(tape: Tape, z: Tensor) -> Kept:
            was_freed = self._mark_pass(tape, place, z) if may_begin_pass else None
            z = z.clone() if is_copied else z
            return new_record(Kept, (z, INPUT, was_freed, version_of(z), None, None, keep, None))

        return keep

    def _mark_pass(self, tape: Tape, place: object, z: Tensor) -> list[bool] | None:
        """If this call begins a pass: a list that gains an item once a backward pass frees its graph."""
        if self._model is None or (tape.first_place is not None and tape.first_place != place):
            return None
        tape.first_place = place
        was_freed: list[bool] = []
        if (node := node_of(z)) is not None:
            node.register_prehook(functools.partial(self._note_backward, was_freed))
        return was_freed

    def _note_backward(self, was_freed: list[bool], gradients: object) -> None:
        if not backward_keeps_graph():
            was_freed.append(True)
            self._has_freed = True

    def _large(
        self, watcher: Watcher, site: Site, place: object, mask: Tensor | None, z: Tensor, activate: Activate
    ) -> tuple[Any, Tensor | None, Any]:
        """Sums a layer at once, in its activation's kernel if it can. Returns the output, sums and guard."""
        kind, axes, region, guard = site.kind, site.axes, checkpoint_region(), None
        assert not isinstance(axes, str)
        # Another tracer, such as a monitor's, must see the activation run.
        fuses = len(axes) == 1 and self._can_fuse(kind, z, region is not None) and watcher.is_alone()
        if region is not None:
            # Recomputation is watched only if the checkpoint holds the whole module that activates.
            if not fuses or watcher.host_region != region:
                return None, None, None
            self._fused_in_checkpoint.add(site.host)
        with DisableTorchFunction():
            kept = z
            if not fuses or not (kind.in_place or kind.gives_evidence):
                kept, guard = self._protected(place, kind, z)
            kept, neuron_dim, rows = rows_of(kept, axes, mask)
            if fuses:
                y, sums = self._fused(kind, kept, neuron_dim, rows)
                if region is not None and sums.grad_fn is not None:
                    sums.grad_fn.register_prehook(functools.partial(_check_attached, site.host))
                return y, sums, guard
            sums = signed_sums(kept, neuron_dim, kind.squash, rows, self._backend)
        return activate(z), sums, guard

    def _can_fuse(self, kind: Kind, z: Tensor, in_checkpoint: bool) -> bool:
        """Whether our kernel can stand in for the activation.

        A checkpoint may run a layer plain at first and fused in backward, so both must save the same values.
        """
        saves_other_values = kind.in_place and kind.name in ("elu", "celu", "selu")
        if kind.fused is None or (in_checkpoint and saves_other_values):
            return False
        return backend_name(self._backend, z) != "torch"

    def _fused(self, kind: Kind, z: Tensor, neuron_dim: int, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        assert kind.fused is not None
        activate = activate_in_place_with_sums if kind.in_place else activate_with_sums
        return activate(z, neuron_dim, kind.fused, rows, self._backend)

    def _protected(self, place: object, kind: Kind, z: Tensor) -> tuple[Tensor, Any]:
        """`z` and its guard. It is copied until a step has shown that nothing writes to it."""
        if kind.in_place:
            return z.clone(), None
        if not self._is_overwritten.get(place, True):
            return z, Guard(z, version_of(z))
        counter = z.detach()
        counter.data = z.new_empty(0)  # keeps the version counter, and lets the memory go
        return z.clone(), Guard(counter, version_of(counter), place)


def on_gradient(kept: Kept, node: Node | None, listener: Callable[[Tensor], None]) -> None:
    """In backward, gives `listener` the L1 norm of the gradient of a call's output, which `node` made."""
    if kept.deferred is not None:
        kept.deferred.listeners.append(listener)
    elif kept.gauge is not None:
        gauge, slot = kept.gauge
        gauge.register_hook(lambda totals: listener(totals[slot].clone()))
    else:
        _on_gradient(node, listener)


def _on_gradient(node: Node | None, listener: Callable[[Tensor], None]) -> None:
    def report(gradients: tuple) -> None:
        if gradients[0] is not None:
            gradient = gradients[0].detach()
            dtype = torch.promote_types(gradient.dtype, torch.float32)
            listener(torch.linalg.vector_norm(gradient, 1, dtype=dtype))

    if node is not None:
        node.register_prehook(report)


def _check_attached(host: Tap, gradients: object) -> None:
    if not host.is_on:
        raise RuntimeError(
            f"{host.name or 'The model'} is checkpointed, so backward must run before the regularizer is "
            "detached."
        )
