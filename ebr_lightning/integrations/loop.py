"""`LoopRegularizer`: the penalty in any training loop, added where the loop calls `loss.backward()`."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ebr_lightning._core.checks import check_number
from ebr_lightning._core.pause import is_paused
from ebr_lightning._core.private import UNSCALE_GRADIENTS, node_of, tree_leaves
from ebr_lightning.integrations.intercept import Intercept
from ebr_lightning.integrations.penalizer import Penalizer
from ebr_lightning.options import OptionKeywords, Options, combined, lists_options
from ebr_lightning.tracing import Tap, Tape
from ebr_lightning.trainer.manual import Advice, ManualOptimization, parameters_of

_on_backward = Intercept(torch.autograd, "backward")  # `Tensor.backward` calls this too.
_on_unscale = Intercept(torch, UNSCALE_GRADIENTS)

# Every so many optimizer steps, passes that still wait for a loss are looked over.
_SWEEP_EVERY = 8

_GIVE_SCALE = "Pass the factor that the loop puts on its loss as `loss_scale`"
_ADVICE = Advice(
    backward="backward",
    accumulation=f"{_GIVE_SCALE}, such as 1 / n for n batches a step.",
    unseen="The loop must call loss.backward() on this thread, inside the `with` block.",
    leak="Update the network that is passed through, such as a critic, first, or freeze it for that loss.",
)


@lists_options
class LoopRegularizer:
    """Inside a `with` block, each `loss.backward()` also carries the penalty of the layers that it trains.

    An actor's loss passes through the critic, which has a loss of its own. Such a loss carries none of the
    other network's penalty. Outside the block the model is untouched, and the block can be entered again.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> with LoopRegularizer(model, optimizer) as regularizer:
        ...     model(torch.randn(32, 4)).square().mean().backward()
        ...     optimizer.step()
        >>> sorted(regularizer.logs())[0]
        'ebr/penalty'

    Args:
        model: The network, or an `nn.ModuleDict` of several.
        optimizers: An optimizer, or a list of them. Layers that none of them trains, such as a target
            network's, are left alone.
        options: Some or all of the keyword arguments below, as one object.
        loss_scale: The factor that the loop puts on its loss, or a function that gives it: `1 / n` when it
            accumulates n batches, or `scaler.get_scale` with a `GradScaler`. Without it, such a loop is
            refused, as the penalty would have the wrong weight.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizer | Sequence[Optimizer],
        options: Options | None = None,
        *,
        loss_scale: float | Callable[[], float] | None = None,
        **keywords: Unpack[OptionKeywords],
    ) -> None:
        given = optimizers if isinstance(optimizers, Sequence) else [optimizers]
        # Lightning, Fabric and Accelerate wrap an optimizer, and only the one inside calls step hooks.
        given = [getattr(each, "optimizer", each) for each in given]
        if not all(isinstance(each, Optimizer) for each in given):
            raise TypeError(f"optimizers must be a torch optimizer or a list of them, not {optimizers!r}.")
        self._optimizers = list(dict.fromkeys(given))
        is_number = loss_scale is not None and not callable(loss_scale)
        self._loss_scale = check_number("loss_scale", loss_scale) if is_number else loss_scale
        self._penalizer = Penalizer(model, combined(options, keywords), scoped=False)
        self._engine = self._penalizer.engine
        self._engine.note_optimizers(given)
        self._manual = ManualOptimization(type(self).__name__, lambda: False, _ADVICE)
        self._steps = dict.fromkeys(self._optimizers, 0)
        self._taps: dict[Optimizer, set[Tap]] = {}
        """The modules that each optimizer trains. One that trains none of the model's is absent."""
        self._awaited: set[Optimizer] = set()
        """The optimizers that have yet to step. Once all have, it is an error if no layer was penalized."""
        self._was_due = False
        self._swept: weakref.WeakKeyDictionary[Tape, int] = weakref.WeakKeyDictionary()
        """How long the tape was at the last sweep, unless it has been rewound since."""
        self._exit: contextlib.ExitStack | None = None
        self._find_trained_layers()
        if not self._taps:
            raise ValueError("None of the optimizers trains a parameter of the model.")

    def __enter__(self) -> Self:
        if self._exit is not None:
            raise RuntimeError("This LoopRegularizer is already in use: its `with` blocks cannot nest.")
        self._find_trained_layers()
        self._awaited, self._was_due = set(self._taps), False
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._manual.step(self._optimizers))
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.register_step_post_hook(self._after_step))
            stack.enter_context(_on_backward(self._backward))
            if self._loss_scale is None:
                stack.enter_context(_on_unscale(_refuse_scaler))
            stack.enter_context(self._penalizer.attached())
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        stack, self._exit = self._exit, None
        if stack is not None:
            stack.__exit__(*exception)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """A context in which functional activations outside any `forward`, as in `encode`, count too."""
        return self._engine.tracer.watching()

    def set_batch(self, batch: Any) -> None:
        """Call this before each forward pass if you gave a `mask`, which is then called with `batch`."""
        self._engine.set_batch(batch)

    def logs(self) -> dict[str, float]:
        """The means of `ebr/penalty`, `ebr/shortfall` and `ebr/strength` since the last call, if any."""
        return self._penalizer.pop_logs()

    def summary(self) -> str:
        """A table of the activations seen so far, with each one's settings or why it is skipped."""
        return str(self._engine.table)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs to go on as an unbroken one would."""
        return self._engine.state_dict() | {"steps": list(self._steps.values())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a `state_dict`. The optimizers must have been given in the same order."""
        if len(state.get("steps", ())) != len(self._optimizers):
            raise ValueError(
                f"This state is not that of a LoopRegularizer with {len(self._optimizers)} optimizer(s)."
            )
        self._engine.load_state_dict(state)
        self._steps = dict(zip(self._optimizers, state["steps"], strict=True))

    def _find_trained_layers(self) -> None:
        self._taps = {}
        for optimizer in self._optimizers:
            if taps := self._engine.tracer.taps_holding(set(parameters_of(optimizer))):
                self._taps[optimizer] = taps

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(loss := tensors, Tensor):
            raise TypeError("LoopRegularizer needs one loss for each backward pass, not a list. Sum them.")
        if not self._trains_the_model(kwargs.get("inputs")):
            return backward(loss, *args, **kwargs)
        with self._manual.backward(loss):
            served = [each for each in self._manual.served if each in self._taps]
            if served and not is_paused():
                loss = self._with_penalty(loss, served)
            backward(loss, *args, **kwargs)
        self._keep_calls_of(self._taps)

    def _trains_the_model(self, inputs: Any) -> bool:
        """False for `backward(inputs=x)`, as in an adversarial attack, which wants no penalty's gradient."""
        wanted = tree_leaves(inputs)
        if not all(isinstance(each, Tensor) for each in wanted):  # None stands for all the parameters.
            return True
        return any(not set(wanted).isdisjoint(parameters_of(each)) for each in self._optimizers)

    def _with_penalty(self, loss: Tensor, served: list[Optimizer]) -> Tensor:
        step = min(self._steps[each] for each in served)
        if not self._penalizer.is_due(step):
            self._engine.first_waiting(loss)  # This takes the loss's passes off the tape, with no penalty.
            return loss
        self._was_due = True
        trained = set().union(*(self._taps[each] for each in served))
        ignored = {tap for tap in self._engine.tracer.taps if tap not in trained and tap.is_trainable()}
        scale = self._loss_scale() if callable(self._loss_scale) else self._loss_scale
        total = self._penalizer.added_to(loss, 1.0 if scale is None else scale, step, ignored)
        self._engine.check_none_missed()
        if total is not loss:
            self._manual.note_penalty(loss, is_scale_known=scale is not None)
        return total

    def _after_step(self, optimizer: Optimizer, *step_arguments: object) -> None:
        self._steps[optimizer] += 1
        self._awaited.discard(optimizer)
        if not self._awaited and self._was_due:
            self._engine.check_step(must_run=True)
            self._awaited, self._was_due = set(self._taps), False
        self._keep_calls_of([each for each in self._taps if each is not optimizer])
        if sum(self._steps.values()) % _SWEEP_EVERY == 0:
            self._sweep()

    def _keep_calls_of(self, optimizers: Collection[Optimizer]) -> None:
        """Forgets all passes but those that may still reach a loss of these optimizers."""
        tracer = self._engine.tracer
        tape = tracer.watcher.tape
        if tape.calls:
            taps, verdicts = set().union(*(self._taps[each] for each in optimizers)), tracer.plan().verdicts
            tape.calls = [
                call for call in tape.calls if call.index in verdicts and verdicts[call.index].source in taps
            ]
        if not tape.calls:
            tracer.rewind()

    def _sweep(self) -> None:
        """Keeps the tape short while some network runs but does not step, as a GAN's generator may.

        A pass is forgotten once it has waited from one sweep to the next and its layer has run again.
        """
        tracer = self._engine.tracer
        tape = tracer.watcher.tape
        if length := self._swept.get(tape):
            verdicts, nodes = tracer.plan().verdicts, tape.nodes()
            has_run_again = {verdicts[call.index].name for call in tape.calls if call.index >= length}
            kept = []
            for call in tape.calls:
                if call.index >= length or verdicts[call.index].name not in has_run_again:
                    kept.append(call)
                elif call.kept and call.kept.deferred:
                    call.kept.deferred.forget(_refuse_forgotten_pass)
                # An activation in a compiled graph has no node of its own, so the whole graph's refuses.
                elif call.kept and (node := nodes.get(call.index) or node_of(call.kept.tensor)):
                    node.register_prehook(_refuse_forgotten_pass)
            tape.keep_only(kept)
        self._swept[tape] = len(tape.entries)


def _refuse_forgotten_pass(*gradients: object) -> None:
    raise RuntimeError(
        f"This loss comes from a pass of {_SWEEP_EVERY} or more optimizer steps ago. Its penalty was "
        "dropped, as its layers had run again. Put passes that get no loss under torch.no_grad()."
    )


def _refuse_scaler(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(f"A GradScaler scaled the loss, but not the penalty. {_GIVE_SCALE}: scaler.get_scale.")
