"""What the geometry callbacks share: finding the model's passes, the schedule and the random numbers."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, TypedDict

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ebr_lightning._core.checks import check_count, check_integer, check_number, check_type
from ebr_lightning._core.graph import graph_of
from ebr_lightning._core.isolation import unwrapped
from ebr_lightning._core.patching import patched
from ebr_lightning._core.pause import is_paused
from ebr_lightning.fisher import Batch
from ebr_lightning.fisher.options import LikelihoodName, chosen_model
from ebr_lightning.geometry.options import checked
from ebr_lightning.geometry.passes import ForwardPass, twice_differentiable
from ebr_lightning.trainer.injection import PenaltyCallback, is_due

_SHARDING = {"FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy"}


class GeometryCallback(PenaltyCallback):
    """Adds `strength` times a penalty function to the loss, and logs the function as `geometry/<name>`.

    A subclass sets `name` and `function`, and passes the function's keyword arguments as `options`.
    """

    name: ClassVar[str]
    function: ClassVar[Callable[..., Tensor]]
    _latest: Tensor | None = None

    def __init__(
        self, strength: float, options: dict[str, Any], every_n_steps: int = 1, model: str | None = None
    ) -> None:
        check_type("model", model, str | None, "the name of a submodule")
        self.strength = check_number("strength", strength, allow_zero=True)
        self.every_n_steps = check_count("every_n_steps", every_n_steps)
        self.model, self.options = model, checked(**options)

    @property
    def state_key(self) -> str:
        return self._generate_state_key(model=self.model)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:  # type: ignore[override]
        if stage == "fit" and _SHARDING & {kind.__name__ for kind in type(trainer.strategy).__mro__}:
            raise RuntimeError(f"{type(self).__name__} needs whole weights on each rank. Use DDP.")
        self._latest = None
        super().setup(trainer, pl_module, stage)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:  # type: ignore[override]
        # The Trainer may log only at steps that have no penalty, so every step offers the latest value.
        if self._latest is not None:
            self.record({f"geometry/{self.name}" + (f"/{self.model}" if self.model else ""): self._latest})
        super().on_train_batch_end(trainer, pl_module, *args)

    def is_due(self, trainer: Trainer) -> bool:
        return self.strength > 0 and is_due(trainer, self.every_n_steps)

    def weighted(self, value: Tensor) -> Tensor:
        """The term to add to the loss. The unweighted `value` is kept for the log."""
        self._latest = value.detach()
        return value * (self.strength * self.every_n_steps)


class PassKeywords(TypedDict, total=False):
    """The keyword arguments of `PassCallback`, typed so that editors and LightningCLI see them."""

    every_n_steps: int
    model: str | None
    seed: int
    likelihood: LikelihoodName
    class_dim: int | None


class PassCallback(GeometryCallback):
    """The base of the callbacks that penalize predictions, which are all but `PacBayesCallback`.

    It watches `training_step` call the model, and penalizes the calls that lead to the loss. So it needs no
    knowledge of the batch's format. Each rank penalizes its own batch, unless the callback says otherwise.

    Args:
        strength: The penalty's weight. Start where its product with the logged value is near the loss.
        every_n_steps: Apply the penalty at every n-th step only, and n times as strongly.
        model: The name of the submodule whose outputs are the predictions. By default the LightningModule
            if the step calls it, or else the one child that holds all trainable parameters.
        seed: With the rank and the batch's number, it fixes the penalty's random numbers. So a resumed
            run draws the same ones, and the global generators are left alone.
    """

    def __init__(
        self,
        strength: float,
        options: dict[str, Any],
        *,
        every_n_steps: int = 1,
        model: str | None = None,
        seed: int = 0,
        likelihood: LikelihoodName = "categorical",
        class_dim: int | None = None,
    ) -> None:
        options = options | {"likelihood": likelihood, "class_dim": class_dim}
        super().__init__(strength, options, every_n_steps, model)
        self.seed = check_integer("seed", seed)
        # The calls of the model that await a loss. It is None unless a step with the penalty is running.
        self._passes: list[ForwardPass] | None = None
        self._watched: list[int] = []  # The ids of the modules whose calls were last watched.
        self._was_due = self._is_in_pass = False
        # If there is a loss but no watched call ever leads to it, the penalty would silently be zero.
        self._has_found_pass = self._has_seen_loss = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:  # type: ignore[override]
        super().setup(trainer, pl_module, stage)
        self._has_found_pass = self._has_seen_loss = False

    def value(self, trainer: Trainer, passes: list[ForwardPass]) -> Tensor | None:
        """The mean of the function over `passes`, weighted by their samples."""
        function, options = type(self).function, self.options
        if "generator" in inspect.signature(function).parameters:
            options = options | {"generator": self.generator(trainer)}
        samples = sum(each.samples for each in passes)
        terms = [function(each.model, each, **options) * (each.samples / samples) for each in passes]
        return functools.reduce(torch.add, terms) if terms else None

    def generator(self, trainer: Trainer) -> torch.Generator:
        """The source of this batch's random numbers."""
        key = f"{self.name} {self.seed} {trainer.global_rank} {trainer.fit_loop.total_batch_idx}"
        return torch.Generator(trainer.strategy.root_device).manual_seed(random.Random(key).getrandbits(63))

    @contextlib.contextmanager
    def around_step(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> Iterator[None]:
        self._was_due = self.is_due(trainer)
        with contextlib.ExitStack() as stack:
            if self._was_due:
                self._passes = []
                stack.callback(setattr, self, "_passes", None)
                stack.enter_context(twice_differentiable(pl_module))
                modules = self._candidates(pl_module)
                watched = list(map(id, modules))
                if watched != self._watched:  # After unfreezing, a child may no longer be the whole model.
                    self._watched, self._has_found_pass, self._has_seen_loss = watched, False, False
                for module in modules:
                    stack.enter_context(patched(module, "forward", functools.partial(self._watch, module)))
            yield
        if self._has_seen_loss and not self._has_found_pass:
            raise RuntimeError(
                f"{type(self).__name__} saw no call of {self.model or 'the whole model'} reach the loss. "
                "Pass model='name' for the submodule that maps the inputs to the logits, or have the step "
                "call the LightningModule's own forward."
            )

    def around_backward(self) -> contextlib.AbstractContextManager:
        # Checkpointing must recompute a block the way it first ran.
        return twice_differentiable() if self._was_due else contextlib.nullcontext()

    def penalty(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        loss: Tensor | None,
        ignored: Collection[nn.Parameter],
    ) -> Tensor | None:
        if self._passes is None:
            return None
        reached = set() if loss is None else graph_of(loss)
        passes = [each for each in self._passes if each.node is not None and each.node in reached]
        self._passes = [each for each in self._passes if each not in passes]
        self._has_seen_loss |= loss is not None
        self._has_found_pass |= bool(passes)
        trained = [
            each for each in passes if each.parameters and not any(p in ignored for p in each.parameters)
        ]
        value = self.value(trainer, trained)
        return None if value is None else self.weighted(value)

    def _candidates(self, pl_module: LightningModule) -> list[nn.Module]:
        """The modules whose outputs may be the predictions. Only the outermost call of these counts."""
        if self.model is not None:
            return [unwrapped(chosen_model(pl_module, self.model))]
        trainable = {parameter for parameter in pl_module.parameters() if parameter.requires_grad}
        return [
            pl_module,
            *(unwrapped(each) for each in pl_module.children() if trainable <= set(each.parameters())),
        ]

    def _watch(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands in for the module's `forward` during a penalized step, and records the call."""
        # In manual optimization the call is enough, as a step's losses may all train other networks.
        self._has_found_pass |= self._manual is not None
        if self._passes is None or self._is_in_pass or is_paused() or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        batch = Batch.of_call(module, args, kwargs)
        self._is_in_pass = True
        try:
            self._passes.append(ForwardPass(module, batch, forward))
        finally:
            self._is_in_pass = False
        return self._passes[-1].returned
