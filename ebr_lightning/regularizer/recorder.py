"""During the forward pass, keeps what the penalty will need from each activation."""

import functools
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling as is_compiling

from ebr_kernels import Backend, activate_in_place_with_sums, activate_with_sums, signed_sums
from ebr_lightning.regularizer.log import Call, Event, Log
from ebr_lightning.regularizer.reentrant import Replay, in_reentrant_forward
from ebr_lightning.tracing import Layers, Listener, Site, Tap, Tracer, in_backward, node_of
from ebr_lightning.tracing.cursor import NO_GRAD, region

# From this many elements a layer gets a kernel of its own; smaller ones share one. A GPU needs more to
# outweigh the launch.
LARGE_ON_GPU = 2**21
LARGE_ON_CPU = 2**16


class Recorder(Listener):
    """Logs sources and activations in the order that they run."""

    def __init__(
        self, model: nn.Module, layers: Layers | None, backend: Backend, follows_train_mode: bool
    ) -> None:
        self.tracer = Tracer(model, self, layers)
        self.log = Log()
        self.replay = Replay(backend)
        self.follows_train_mode = follows_train_mode
        self._model = model
        self._backend = backend
        self._never_overwritten: set[tuple] = set()
        self._current: Call | None = None

    def drain(self) -> list[Event]:
        self.tracer.rewind()
        return self.log.drain()

    def prepare(self, call: Call) -> None:
        """Readies a call that is about to be penalized."""
        if call.deferred and call.sums is not None:
            call.sums = self.replay.track(call.site, call.sums)
        elif call.original is None:
            return
        elif call.original._version == call.version:
            self._never_overwritten.add(call.key)
        elif not call.is_copied:
            raise RuntimeError(
                f"The pre-activations of {call.site.name} were modified in place in this step, though not in "
                "earlier ones. Make that operation out of place."
            )

    def guard_backward(self, penalty: Tensor, hosts: Collection[Tap]) -> None:
        """Keeps what checkpointing recomputes out of the next step. `hosts` are those seen in forward."""

        def check(recomputed: list[Event]) -> None:
            if any(isinstance(event, Call) and event.site.host not in hosts for event in recomputed):
                raise RuntimeError(
                    "Compiled code inside a reentrant checkpoint hides its layers until backward, too late "
                    "for the penalty. Pass use_reentrant=False."
                )

        penalty.register_hook(lambda _: self.log.drop_recomputed(check))

    def after_source(self, source: Tap, output: Tensor) -> None:
        if self._is_recording():
            self.log.head = (source, None if is_compiling() else output.grad_fn), self.log.head

    def before_activation(self, site: Site, z: Tensor) -> Tensor | None:
        self._current = None
        if not self._is_recording():
            if not is_compiling() and in_backward() and torch.is_grad_enabled() and z.requires_grad:
                # Checkpointing is recomputing. It must find the same tensors saved as the first time.
                replayed = self.replay.inject(site, z)
                return None if replayed or not site.selected else self._sum_if_large(Call(site), z)
            return None
        call = Call(site)
        self.log.head = call, self.log.head
        if is_compiling():
            call.shape_carrier = z.new_empty((0, *z.shape))
            return self._sum_in_graph(call, z) if site.selected and z.requires_grad else None
        self._current, call.shape = call, z.shape
        if torch._C._are_functorch_transforms_active():
            call.obstacle = "it runs inside a torch.func transform"
        elif not torch.is_grad_enabled():
            self._defer(call, z)
        elif site.selected and z.requires_grad:
            y = self._sum_if_large(call, z)
            if call.sums is None:
                call.z = self._protected(call, z)
            return y
        return None

    def after_activation(self, site: Site, y: Tensor) -> None:
        if is_compiling():
            return
        call, self._current = self._current, None
        if call is not None:
            call.node = node_of(y)
            if self.follows_train_mode and call.node is not None:
                self.log.drop_when_freed(call, call.node)

    def _is_recording(self) -> bool:
        if self.follows_train_mode and not self._model.training:
            return False
        if is_compiling():
            return torch.is_grad_enabled()
        return (torch.is_grad_enabled() or in_reentrant_forward()) and not in_backward()

    def _sum_in_graph(self, call: Call, z: Tensor) -> Tensor | None:
        # Inductor drops every copy here. That of z guards it from in-place ops; without the others, an
        # autograd function's output cannot leave a compiled checkpoint.
        site, fused = call.site, call.site.kind.fused
        if fused is None or site.kind.in_place or not fused.saves_output:
            call.sums = self._sums(site, z.clone()).clone()
            return None
        y, sums = activate_with_sums(z, site.neuron_dim, fused, site.row_mask(z))
        call.sums = sums.clone()
        return y.clone()

    def _defer(self, call: Call, z: Tensor) -> None:
        if NO_GRAD not in (call.site.source_region, self.tracer.host_region):
            call.obstacle = "it runs inside an autograd function: see register_activation"
            return
        self.replay.note(call.site)
        if call.site.selected:
            call.sums, call.deferred = self._sums(call.site, z), True

    def _sum_if_large(self, call: Call, z: Tensor) -> Tensor | None:
        if not is_large(z):
            return None
        site, checkpoint = call.site, region()
        # Another tracer, such as a monitor's, must see the activation run.
        is_watched = any(not isinstance(tracer.listener, Recorder) for tracer in Tracer.attached)
        fused = None if is_watched else site.kind.fused
        # Recomputation must save just what this pass saves. It can only if it is traced alike, and even a
        # pass that was not recorded saves what a fused activation does.
        if checkpoint is not None and not (
            fused and site.source_region == self.tracer.host_region == checkpoint
        ):
            return None
        if fused is None:
            call.sums = self._sums(site, self._protected(call, z))
            return None
        if site.kind.in_place:
            y, call.sums = activate_in_place_with_sums(
                z, site.neuron_dim, fused, site.row_mask(z), self._backend
            )
        else:
            kept = z if fused.saves_output else self._protected(call, z)
            y, call.sums = activate_with_sums(kept, site.neuron_dim, fused, site.row_mask(z), self._backend)
        if checkpoint is not None and call.sums.grad_fn is not None:
            call.sums.grad_fn.register_prehook(functools.partial(self._check_attached, site.name))
        return y

    def _check_attached(self, layer: str, gradients: object) -> None:
        if self.tracer not in Tracer.attached:
            raise RuntimeError(
                f"{layer} is checkpointed, so backward must run before the regularizer is detached."
            )

    def _protected(self, call: Call, z: Tensor) -> Tensor:
        """A layer's pre-activations are copied until a step has shown that nothing writes to them."""
        call.original, call.version = z, z._version
        if call.key in self._never_overwritten and not call.site.kind.in_place:
            return z
        call.original, call.is_copied = z.detach(), True
        call.original.data = z.new_empty(0)  # keeps the version counter, and lets the memory go
        return z.clone()

    def _sums(self, site: Site, z: Tensor) -> Tensor:
        return signed_sums(z, site.neuron_dim, site.kind.squash, site.row_mask(z), self._backend)


def is_large(z: Tensor) -> bool:
    return z.numel() >= (LARGE_ON_CPU if z.is_cpu else LARGE_ON_GPU)
