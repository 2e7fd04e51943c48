"""Reentrant checkpointing builds no graph until backward, so the penalty's gradient is added there."""

from collections import deque

import torch
from torch import Tensor

from ebr_kernels import Backend, signed_sums
from ebr_lightning.tracing import Site, Tap


def in_reentrant_forward() -> bool:
    """`no_grad` leaves forward-mode differentiation on. The forward of an autograd function does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class Replay:
    """Carries the gradient of a layer's sums to the layer when it is recomputed."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._owed: dict[tuple, deque[tuple[Site, Tensor]]] = {}
        self._keys_by_host: dict[Tap, set[tuple]] = {}

    def note(self, site: Site) -> None:
        """Call for every activation in a checkpoint, penalized or not."""
        self._keys_by_host.setdefault(site.host, set()).add(site.key)

    def track(self, site: Site, sums: Tensor) -> Tensor:
        """Makes `sums` differentiable. The penalty is newer than its passes, so its turn comes first."""

        def remember(gradient: Tensor) -> None:
            self._owed.setdefault(site.key, deque()).append((site, gradient))
            torch.autograd.Variable._execution_engine.queue_callback(self._check_all_paid)

        tracked = sums.detach().requires_grad_()
        tracked.register_hook(remember)
        return tracked

    def inject(self, site: Site, z: Tensor) -> bool:
        """Adds the penalty's gradient to that of `z`, if this layer is owed any."""
        # A checkpointed segment may start at an activation module, with its source left outside.
        keys = self._keys_by_host.get(site.host, set())
        owed = self._owed.get(next(iter(keys)) if len(keys) == 1 and site.host.is_activation else site.key)
        if not owed:
            return False
        (site, gradient), leaf = owed.popleft(), z.detach().requires_grad_()
        sums = signed_sums(leaf, site.neuron_dim, site.kind.squash, site.row_mask(z), self._backend)
        (extra,) = torch.autograd.grad(sums, leaf, gradient)
        z.register_hook(lambda gradient: gradient + extra)
        return True

    def reset(self) -> None:
        self._owed = {}

    def _check_all_paid(self) -> None:
        missed = [owed[0][0].name for owed in self._owed.values() if owed]
        self.reset()
        if missed:
            raise RuntimeError(
                f"Reentrant checkpointing did not recompute the activations after {', '.join(missed)} where "
                "the penalty could reach them. Pass use_reentrant=False, or checkpoint a whole nn.Module "
                "whose output feeds the loss."
            )
