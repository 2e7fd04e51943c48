"""In manual optimization, works out what each backward pass trains, and refuses what it cannot get right."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ebr_lightning._core.graph import leaves_of
from ebr_lightning._core.private import version_of

_BY_HAND = "add the penalty to the loss yourself, as EBRMixin's self.ebr_penalty() lets you"


class Advice(NamedTuple):
    """How each refusal ends, in the words of the user's trainer. By default Lightning's."""

    backward: str = "manual_backward"
    accumulation: str = (
        f"Sum the losses and call it once, or {_BY_HAND}: "
        "self.manual_backward((loss + self.ebr_penalty()) / n)."
    )
    unseen: str = f"Replace loss.backward() with self.manual_backward(loss), or {_BY_HAND}."
    leak: str = "Wrap each loss in `with self.toggled_optimizer(optimizer):`."


class ManualOptimization:
    def __init__(
        self, owner: str, is_added_by_hand: Callable[[], bool], advice: Advice | None = None
    ) -> None:
        self.is_in_step = False
        self._owner, self._advice = owner, advice or Advice()
        self._is_added_by_hand = is_added_by_hand
        self._optimizers: Sequence[Optimizer] = ()
        self.served: set[Optimizer] = set()
        """The optimizers that the latest backward pass is for."""
        self._trained: dict[frozenset[Optimizer], set[Optimizer]] = {}
        """For this step's backward passes: by the optimizers that each reached, those that it served."""
        self._awaiting_step: set[Optimizer] = set()
        self._reached: list[nn.Parameter] = []
        self._is_penalized = False
        self._penalized_gradients: dict[nn.Parameter, tuple[weakref.ref[Tensor], int]] = {}

    @contextlib.contextmanager
    def step(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        self._optimizers, self._trained, self.served, self.is_in_step = optimizers, {}, set(), True
        handles = [
            _after_step(each, functools.partial(self._after_optimizer_step, each)) for each in optimizers
        ]
        try:
            yield
            self._check_stepped_together()
        finally:
            self.is_in_step = False
            for handle in handles:
                handle.remove()

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[set[nn.Parameter]]:
        """Yields the parameters of the optimizers that this loss is not for."""
        self._check_stepped_together()
        leaves = leaves_of(loss)
        reached = {each for each in self._optimizers if not leaves.isdisjoint(parameters_of(each))}
        reached = reached or set(self._optimizers)  # sharding and reentrant checkpoints hide parameters
        # An optimizer that had a loss of its own in this step is only passed through, like a discriminator.
        others = (
            served for earlier, served in self._trained.items() if earlier != reached and served < reached
        )
        served = self.served = self._trained[frozenset(reached)] = reached.difference(*others) or reached
        self._awaiting_step |= served
        self._reached = [
            parameter for each in served for parameter in parameters_of(each) if parameter in leaves
        ]
        self._is_penalized = False
        toggled_off = {
            each for each in self._optimizers if not any(p.requires_grad for p in parameters_of(each))
        }
        yield {parameter for each in (reached - served) | toggled_off for parameter in parameters_of(each)}
        for parameter in self._reached if self._is_penalized else ():
            if parameter.grad is not None:
                self._penalized_gradients[parameter] = weakref.ref(parameter.grad), version_of(parameter.grad)

    def note_penalty(self, loss: Tensor, is_scale_known: bool = False) -> None:
        """Call on adding a penalty. Refuses accumulation, unless it is known how the caller scaled `loss`."""
        self._is_penalized = True
        if loss.numel() != 1:
            raise RuntimeError(
                f"{self._owner} needs a scalar loss in {self._advice.backward}, not {tuple(loss.shape)}."
            )
        for parameter in () if is_scale_known else self._reached:
            reference, version = self._penalized_gradients.get(parameter, (None, 0))
            if (
                reference
                and parameter.grad is not None
                and reference() is parameter.grad
                and version_of(parameter.grad) == version
            ):
                raise RuntimeError(
                    f"{self._advice.backward} ran twice with no zero_grad between, so {self._owner}'s "
                    f"penalty would count twice however the loss is scaled. {self._advice.accumulation}"
                )

    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        has_gradients = any(parameter.grad is not None for parameter in parameters_of(optimizer))
        is_served = optimizer in self._awaiting_step or any(
            optimizer in each for each in self._trained.values()
        )
        if has_gradients and not is_served and not self._is_added_by_hand():
            raise RuntimeError(
                f"An optimizer stepped on gradients that {self._owner} never saw, so they lack its penalty. "
                f"{self._advice.unseen}"
            )
        self._awaiting_step.discard(optimizer)

    def _check_stepped_together(self) -> None:
        served = self.served if self._is_penalized else set()
        idle = served & self._awaiting_step
        gradients = [p.grad for each in idle for p in parameters_of(each) if p.grad is not None]
        # A gradient scaler skips the step of an optimizer whose gradients overflowed.
        if idle and idle != served and all(gradient.isfinite().all() for gradient in gradients):
            raise RuntimeError(
                "A loss reached the parameters of several optimizers and only some of them stepped, so the "
                f"penalty that {self._owner} put on the others' layers leaked into those. {self._advice.leak}"
            )


def _after_step(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    """DeepSpeed's optimizers take no hooks, but the one that each of them steps does."""
    stepped = optimizer if isinstance(optimizer, Optimizer) else optimizer.optimizer
    return stepped.register_step_post_hook(hook)


def parameters_of(optimizer: Optimizer) -> Iterator[nn.Parameter]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
