"""`EBRCallback`: evidence-based regularization for a LightningModule that does not change."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, Unpack

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ebr_lightning._core.checks import check_choice
from ebr_lightning._core.graph import graph_of
from ebr_lightning._core.private import DisableTorchFunction, device_mesh_of
from ebr_lightning.options import OptionKeywords, Options, combined, lists_options
from ebr_lightning.regularizer.engine import Engine, check_format
from ebr_lightning.regularizer.table import aligned
from ebr_lightning.tracing import Tap
from ebr_lightning.trainer.injection import PenaltyCallback, is_due


@lists_options
class EBRCallback(PenaltyCallback):
    """Adds the evidence penalty of every hidden activation to the training loss.

    Logs `ebr/penalty`, `ebr/shortfall` and `ebr/strength`. The model is touched only during training steps.

    Example:
        >>> trainer = Trainer(callbacks=[EBRCallback(every_n_steps=4)], logger=False)

    Args:
        options: Some or all of the keyword arguments below, as one object.
        verbose: Whether to print the table of layers after the first step, and any line of it that changes.
    """

    def __init__(
        self, options: Options | None = None, *, verbose: bool = True, **keywords: Unpack[OptionKeywords]
    ) -> None:
        check_choice("verbose", verbose, (True, False))
        self.options, self.verbose = combined(options, keywords), verbose
        self._engine: Engine | None = None
        self._state: dict[str, Any] = {}
        self._summary = ""
        self._lines_shown: set[tuple[str, ...]] = set()
        self._is_in_step = self._was_just_taken = self._has_loss = False
        self._taken: list[Tensor] = []
        self._step_total: Tensor | None = None

    @property
    def state_key(self) -> str:
        return "EBRCallback"

    def summary(self) -> str:
        """The table of layers of the current or the last `fit`."""
        return self._summary if self._engine is None else str(self._engine.table)

    def state_dict(self) -> dict[str, Any]:
        return self._state if self._engine is None else self._engine.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format(state_dict)
        self._state = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:  # type: ignore[override]
        if stage != "fit":
            return
        if sum(isinstance(each, EBRCallback) for each in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise RuntimeError(
                "Two EBRCallbacks would count each layer twice. Keep one, and use `overrides` for settings "
                "that differ between layers."
            )
        # Only DeepSpeed scales the loss at this precision.
        if trainer.precision == "16-true" and "DeepSpeed" not in type(trainer.precision_plugin).__name__:
            raise ValueError(
                "precision='16-true' has no loss scaling, so in large layers the evidence penalty's gradient "
                "underflows to 0. Use '16-mixed', 'bf16-mixed' or 'bf16-true'."
            )
        self._options_for(pl_module)
        super().setup(trainer, pl_module, stage)
        self._state, self._lines_shown = {}, set()

    def begin_step(self, trainer: Trainer) -> bool:
        # The engine is built at the first step, once configure_model and FSDP have given the model its form.
        engine = self._engine = self._engine or self._start(trainer, trainer.lightning_module)
        if not is_due(trainer, engine.options.every_n_steps):
            return False
        engine.attach()
        return True

    def end_step(self) -> None:
        if self._engine is not None:
            self._engine.tracer.detach()

    @contextlib.contextmanager
    def around_step(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> Iterator[None]:
        engine = self._engine
        assert engine is not None
        revision, watcher = engine.table.revision, engine.tracer.watcher
        try:
            engine.set_batch(batch)
            # The batch size finder takes every callback out of the Trainer while it searches.
            engine.has_real_batches = self in trainer.callbacks  # type: ignore[attr-defined]
            self._is_in_step, self._has_loss = True, False
            watcher.start(is_scope=True)
            yield
            if self._has_loss:
                engine.check_step(must_run=pl_module.automatic_optimization)
        finally:
            watcher.stop()
            self._is_in_step, self._was_just_taken, self._taken, self._step_total = False, False, [], None
            engine.end_step()
        lines = engine.table.lines() if self.verbose and engine.table.revision != revision else ()
        if new := [line for line in lines if line not in self._lines_shown]:
            pl_module.print(f"Evidence-based regularization:\n{aligned(new)}")
            self._lines_shown.update(new)

    def penalty(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        loss: Tensor | None,
        ignored: Collection[nn.Parameter],
    ) -> Tensor | None:
        engine = self._engine
        assert engine is not None
        self._has_loss |= loss is not None
        # A skipped batch must still take its turn in the all-reduce.
        loss = engine.zero() if loss is None else loss
        # Other ranks may not have called ebr_penalty(), so a second all-reduce here could wait for ever.
        if self._was_just_taken and engine.is_synced:
            if late := engine.first_waiting(loss):
                raise RuntimeError(
                    f"{late} ran after ebr_penalty(), the step's one all-reduce. Call it after the last "
                    "forward pass."
                )
            value = engine.zero()
        else:
            value = self._compute(trainer, loss, engine.tracer.taps_holding(ignored) if ignored else ())
        self._was_just_taken = False
        # If the module took a penalty but did not add it to the loss, as for logging, it is added here.
        if self._taken and pl_module.automatic_optimization:
            reached = graph_of(loss)
            for taken in self._taken:
                value = value if taken.grad_fn in reached else value + taken
        with DisableTorchFunction():
            return value if value.requires_grad else None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:  # type: ignore[override]
        super().on_train_batch_end(trainer, pl_module, *args)
        if self._engine is not None:
            self._engine.update_strength(trainer.global_step)

    def is_added_by_hand(self) -> bool:
        return bool(self._taken)

    @torch.compiler.disable
    def take_penalty(self, trainer: Trainer, loss: Tensor | None = None) -> Tensor:
        """Hands the penalty of this step's passes so far to the module. Zero outside a penalized step."""
        if not self._is_in_step or self._engine is None:
            return torch.zeros((), device=trainer.strategy.root_device)
        self._taken.append(self._compute(trainer, loss, ()))
        self._engine.mark_constant(self._taken[-1])
        self._was_just_taken = self._has_loss = True
        return self._taken[-1]

    def _compute(self, trainer: Trainer, loss: Tensor | None, ignored: Collection[Tap]) -> Tensor:
        assert self._engine is not None
        value = self._engine.penalty(trainer.global_step, loss, ignored)
        if self._engine.shortfall is not None and (self._step_total is None or value.requires_grad):
            self._step_total = value if self._step_total is None else self._step_total + value
            shortfall, strength = self._engine.shortfall, self._engine.strength or 0.0
            self.record(
                {"ebr/penalty": self._step_total, "ebr/shortfall": shortfall, "ebr/strength": strength}
            )
        return value

    def _options_for(self, pl_module: LightningModule) -> Options:
        from_mixin: Options | None = getattr(pl_module, "_ebr_options", None)
        if from_mixin is not None and self.options not in (Options(), from_mixin):
            raise ValueError(
                "configure_ebr and EBRCallback were given different options. Give them in one place."
            )
        return from_mixin or self.options

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> Engine:
        mesh = device_mesh_of(trainer.strategy)
        if (
            mesh is not None
            and "tensor_parallel" in (mesh.mesh_dim_names or ())
            and mesh["tensor_parallel"].size() > 1
        ):
            raise RuntimeError(
                "Tensor parallelism splits neurons over ranks, which is not supported. Use DDP or FSDP."
            )
        engine = Engine(pl_module, self._options_for(pl_module), scoped=True)
        engine.note_optimizers(trainer.optimizers)
        if self._state:
            engine.load_state_dict(self._state)
        return engine

    def _restore(self) -> None:
        super()._restore()
        self._state, self._summary = self.state_dict(), self.summary()
        self._engine = self._step_total = None

    def __getstate__(self) -> dict[str, Any]:
        unpicklable: dict[str, Any] = {"_engine": None, "_taken": [], "_step_total": None}
        return super().__getstate__() | unpicklable | {"_state": self.state_dict()}
