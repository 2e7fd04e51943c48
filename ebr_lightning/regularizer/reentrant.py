"""Reentrant checkpointing builds no graph until backward, so the penalty's gradient is added there."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ebr_kernels import Backend, signed_sums
from ebr_lightning.tracing import Site


def in_reentrant_forward() -> bool:
    """`no_grad` leaves forward-mode differentiation on. The forward of an autograd function does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@dataclass
class _Owed:
    site: Site
    gradient: Tensor
    calls: int = 0


class Replay:
    """Carries the gradient of a layer's sums to the layer when it is recomputed."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._owed: dict[tuple, _Owed] = {}

    def track(self, site: Site, sums: Tensor) -> Tensor:
        """Makes `sums` differentiable. The penalty is the newest part of the graph, so its turn is first."""

        def remember(gradient: Tensor) -> None:
            self._owed.setdefault(site.key, _Owed(site, gradient)).calls += 1
            torch.autograd.Variable._execution_engine.queue_callback(self._check_all_paid)

        tracked = sums.detach().requires_grad_()
        tracked.register_hook(remember)
        return tracked

    def inject(self, site: Site, z: Tensor) -> bool:
        """Adds the penalty's gradient to that of `z`, if this layer is owed any."""
        # A checkpointed segment may start at an activation module, with its source left outside.
        hosted = [owed for owed in self._owed.values() if owed.site.host is site.host]
        owed = hosted[0] if len(hosted) == 1 and not site.host.is_container else self._owed.get(site.key)
        if owed is None:
            return False
        owed.calls -= 1
        site, leaf = owed.site, z.detach().requires_grad_()
        sums = signed_sums(leaf, site.neuron_dim, site.kind.squash, site.row_mask(z), self._backend)
        (extra,) = torch.autograd.grad(sums, leaf, owed.gradient)
        z.register_hook(lambda gradient: gradient + extra)
        return True

    def reset(self) -> None:
        self._owed = {}

    def _check_all_paid(self) -> None:
        missed = [owed.site.name for owed in self._owed.values() if owed.calls]
        self.reset()
        if missed:
            raise RuntimeError(
                f"Reentrant checkpointing did not recompute the activations after {', '.join(missed)} where "
                "the penalty could reach them. Pass use_reentrant=False, or checkpoint a whole nn.Module "
                "whose output feeds the loss."
            )
