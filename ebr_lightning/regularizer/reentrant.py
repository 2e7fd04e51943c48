"""Reentrant checkpointing builds no graph until backward, so the penalty's gradient is added there."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ebr_kernels import Backend, signed_sums
from ebr_lightning._core.private import after_backward, nodes_made, nodes_made_before_running_node
from ebr_lightning.tracing import Kind, Site, Tap, Watcher
from ebr_lightning.tracing.masks import rows_of


class Deferred(NamedTuple):
    """An activation that ran without a graph."""

    place: tuple
    """How the same activation is recognised when it is recomputed."""
    site: Site
    mask: Tensor | None
    debts: "Debts"
    time: int
    """`nodes_made` when it ran. Its checkpoint's node is older, and any later checkpoint's is not."""
    listeners: list
    """See `recorder.on_gradient`."""

    def forget(self, refuse: Callable[[], object]) -> None:
        """`refuse` runs if backward ever recomputes this call, or an earlier one in the same place."""
        self.debts.forgotten[self.place] = self.time, refuse

    def sums(self, z: Tensor) -> Tensor:
        assert not isinstance(self.site.axes, str)
        z, neuron_dim, rows = rows_of(z, self.site.axes, self.mask)
        return signed_sums(z, neuron_dim, self.site.kind.squash, rows, self.debts.backend)


class Debts:
    """Carries the gradient of a layer's sums to the layer when it is recomputed."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.forgotten: dict[tuple, tuple[int, Callable[[], object]]] = {}
        self._owed: dict[tuple, deque[tuple[Deferred, Tensor, str]]] = {}
        self._places: dict[Tap, set[tuple]] = {}

    def defer(self, watcher: Watcher, site: Site, mask: Tensor | None) -> Deferred:
        """Call for every activation in a checkpoint, penalized or not."""
        place = _place(watcher)
        self._places.setdefault(site.host, set()).add(place)
        return Deferred(place, site, mask, self, nodes_made(), [])

    def track(self, call: Deferred, sums: Tensor, layer: str) -> Tensor:
        """Makes `sums` differentiable. Backward reaches the penalty before it recomputes any block."""

        def remember(gradient: Tensor) -> None:
            self._owed.setdefault(call.place, deque()).append((call, gradient, layer))
            after_backward(self._check_all_paid)

        self._owed = {}  # a backward pass that failed may have left some
        tracked = sums.detach().requires_grad_()
        tracked.register_hook(remember)
        return tracked

    def pay(self, watcher: Watcher, kind: Kind, z: Tensor) -> tuple[Tensor, list] | None:
        """If this activation is owed a gradient: a `z` whose gradient will include it, and its listeners."""
        # A checkpointed segment may start at an activation module, with its source left outside.
        places = self._places.get(watcher.host, ())
        is_unique = len(places) == 1 and watcher.host.is_activation
        place = next(iter(places)) if is_unique else _place(watcher)
        if place in self.forgotten:
            time, refuse = self.forgotten[place]
            if nodes_made_before_running_node() < time:
                refuse()
        if not (owed := self._owed.get(place)):
            return None
        (call, gradient, _), leaf = owed.popleft(), z.detach().requires_grad_()
        (extra,) = torch.autograd.grad(call.sums(leaf), leaf, gradient)
        # A hook on `z` itself would be lost if `z` is a view, and is then written to.
        hooked = z.clone()
        hooked.register_hook(lambda gradient: gradient + extra)
        return z.copy_(hooked) if kind.in_place else hooked, call.listeners

    def _check_all_paid(self) -> None:
        missed, self._owed = [owed[0][2] for owed in self._owed.values() if owed], {}
        if missed:
            raise RuntimeError(
                f"Reentrant checkpointing did not recompute the activations after {', '.join(missed)} where "
                "the penalty could reach them. Pass use_reentrant=False, or checkpoint a whole nn.Module "
                "whose output feeds the loss."
            )


def _place(watcher: Watcher) -> tuple:
    return watcher.host, watcher.place.latest, watcher.place.activations_since
