"""During the forward pass, keeps what the penalty will need from each activation."""

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling as is_compiling
from torch.utils.hooks import RemovableHandle

from ebr_kernels import Backend, activate_in_place_with_sums, activate_with_sums, signed_sums
from ebr_lightning.regularizer.reentrant import Replay, in_reentrant_forward
from ebr_lightning.tracing import Layers, Listener, Node, Site, Tap, Tracer, node_of

# From this many elements a layer gets a kernel of its own; smaller ones share one. A GPU needs more to
# outweigh the launch.
LARGE_ON_GPU = 2**21
LARGE_ON_CPU = 2**16


class Call:
    """One run of an activation. It holds the sums, or the pre-activations to sum later, or neither."""

    shape: torch.Size
    shape_carrier: Tensor | None = None
    """Set under torch.compile, where a symbolic shape cannot leave a checkpoint but an empty tensor can."""
    sums: Tensor | None = None
    z: Tensor | None = None
    original: Tensor | None = None
    """The tensor of which `z` may be a copy, and its `version` at the time."""
    version = 0
    node: Node | None = None
    deferred = transformed = False
    sources_before = 0

    def __init__(self, site: Site) -> None:
        self.site = site
        self.key = site.key

    @property
    def width(self) -> int:
        return self.shape[self.site.neuron_dim]

    @property
    def rows(self) -> int:
        return self.shape.numel() // max(self.width, 1)

    def compiled_node(self) -> Node | None:
        """The compiled graph's node or, if the backend left autograd alone, that of the pre-activations."""
        node = None if self.sums is None else self.sums.grad_fn
        if node is not None and node.name().startswith("Clone"):
            for _ in ("clone", "sums", "clone"):
                node = node and node.next_functions[0][0]
        return node


class Recorder(Listener):
    """Logs sources and activations in the order that they run."""

    def __init__(
        self, model: nn.Module, layers: Layers | None, backend: Backend, follows_train_mode: bool
    ) -> None:
        self.tracer = Tracer(model, self, layers)
        self.replay = Replay(backend)
        self.follows_train_mode = follows_train_mode
        self._model = model
        self._never_overwritten: set[tuple] = set()
        self._backend = backend
        # A linked list, newest first. torch.compile would guard on the length of a Python list.
        self._log: tuple | None = None
        self._current: Call | None = None
        self._stale_watch: RemovableHandle | None = None

    def drain(self) -> list[Call | tuple[Tap, Node | None]]:
        events, link, self._log = [], self._log, None
        while link is not None:
            event, link = link
            events.append(event)
            if isinstance(event, Call) and event.shape_carrier is not None:
                event.shape = event.shape_carrier.shape[1:]
        self.tracer.rewind()
        if self._stale_watch is not None:
            self._stale_watch.remove()
            self._stale_watch = None
        return events[::-1]

    def prepare(self, call: Call) -> None:
        """Readies a call that is about to be penalized."""
        if call.deferred and call.sums is not None:
            call.sums = self.replay.track(call.site, call.sums)
        elif call.original is None:
            return
        elif call.original._version == call.version:
            self._never_overwritten.add(call.key)
        elif call.z is call.original:
            raise RuntimeError(
                f"The pre-activations of {call.site.name} were modified in place in this step, though not in "
                "earlier ones. Make that operation out of place."
            )

    def after_source(self, source: Tap, output: Tensor) -> None:
        if self._is_recording():
            self._log = (source, None if is_compiling() else output.grad_fn), self._log

    def before_activation(self, site: Site, z: Tensor) -> Tensor | None:
        self._current = None
        if not self._is_recording():
            if not is_compiling() and _in_backward() and torch.is_grad_enabled() and z.requires_grad:
                # Checkpointing is recomputing. It must find the same tensors saved as the first time.
                replayed = self.replay.inject(site, z)
                return None if replayed or not site.selected else self._sum_if_large(Call(site), z)
            return None
        call = Call(site)
        self._log = call, self._log
        if is_compiling():
            call.shape_carrier = z.new_empty((0, *z.shape))
            if site.selected and z.requires_grad:
                # Inductor drops both copies. One guards z from in-place ops; without the other, an autograd
                # function's output cannot leave a compiled checkpoint.
                call.sums = self._sums(site, z.clone()).clone()
            return None
        self._current, call.shape = call, z.shape
        if not site.selected:
            return None
        if torch._C._are_functorch_transforms_active():
            call.transformed = True
        elif not torch.is_grad_enabled():
            call.sums, call.deferred = self._sums(site, z), True
        elif z.requires_grad:
            y = self._sum_if_large(call, z)
            if call.sums is None:
                self._keep(call, z)
            return y
        return None

    def after_activation(self, site: Site, y: Tensor) -> None:
        if is_compiling():
            return
        call, self._current = self._current, None
        if call is not None:
            call.node = node_of(y)
            if self.follows_train_mode and self._stale_watch is None and call.node is not None:
                self._stale_watch = call.node.register_prehook(self._drop_if_graph_is_freed)

    def _drop_if_graph_is_freed(self, gradients: object) -> None:
        """A pass that went to backward without a penalty must neither pile up nor join the next one."""
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self.drain()

    def _is_recording(self) -> bool:
        if self.follows_train_mode and not self._model.training:
            return False
        if is_compiling():
            return torch.is_grad_enabled()
        return (torch.is_grad_enabled() or in_reentrant_forward()) and not _in_backward()

    def _sum_if_large(self, call: Call, z: Tensor) -> Tensor | None:
        if not is_large(z) or not self.tracer.would_recompute_alike():
            return None
        site = call.site
        # Another tracer, such as a monitor's, must see the activation run.
        is_watched = any(not isinstance(tracer.listener, Recorder) for tracer in Tracer.attached)
        if site.kind.fused is None or is_watched:
            call.sums = self._sums(site, z.clone() if site.kind.in_place else z)
            return None
        activate = activate_in_place_with_sums if site.kind.in_place else activate_with_sums
        y, call.sums = activate(z, site.neuron_dim, site.kind.fused, site.row_mask(z), self._backend)
        return y

    def _keep(self, call: Call, z: Tensor) -> None:
        """A layer's pre-activations are copied until a step has shown that nothing writes to them."""
        call.original, call.version = z, z._version
        call.z = z if call.key in self._never_overwritten and not call.site.kind.in_place else z.clone()

    def _sums(self, site: Site, z: Tensor) -> Tensor:
        return signed_sums(z, site.neuron_dim, site.kind.squash, site.row_mask(z), self._backend)


def is_large(z: Tensor) -> bool:
    return z.numel() >= (LARGE_ON_CPU if z.is_cpu else LARGE_ON_GPU)


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
