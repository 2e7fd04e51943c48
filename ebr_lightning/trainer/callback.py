"""`EBRCallback`: evidence-based regularization for a LightningModule that does not change."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ebr_lightning._core.graph import graph_of
from ebr_lightning._core.isolation import uncompiled
from ebr_lightning.options import Options
from ebr_lightning.regularizer.engine import Engine, check_format
from ebr_lightning.tracing import Node
from ebr_lightning.trainer.injection import PenaltyCallback


class EBRCallback(PenaltyCallback):
    """Adds the evidence penalty of every hidden activation to the training loss.

    Logs `ebr/penalty` and `ebr/shortfall`. The model is touched only while a training step runs.

    Args:
        verbose: Whether to print the table of layers after the first step.
        **options: See `Options`.
    """

    def __init__(self, *, verbose: bool = True, **options: Any) -> None:
        self.options = Options(**options)
        self.verbose = verbose
        self._engine: Engine | None = None
        self._state: dict[str, Any] = {}
        self._summary = ""
        self._layers_shown = 0
        self._is_first_step = self._is_in_step = self._was_just_taken = False
        self._taken: list[Tensor] = []
        self._step_total: Tensor | None = None

    @property
    def state_key(self) -> str:
        return "EBRCallback"

    def summary(self) -> str:
        """The table of layers of the current or the last `fit`."""
        return self._summary if self._engine is None else self._engine.catalogue.summary()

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
        self._options_for(pl_module)
        super().setup(trainer, pl_module, stage)
        self._state, self._layers_shown = {}, 0

    def around_all_penalties(self, trainer: Trainer) -> contextlib.AbstractContextManager:
        # Built at the first step: after configure_model, FSDP's wrapping and SWA's copy.
        self._is_first_step = self._engine is None
        self._engine = self._engine or self._start(trainer, trainer.lightning_module)
        return self.around_backward()  # another penalty may run a backward pass of its own

    @contextlib.contextmanager
    def around_step(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> Iterator[None]:
        engine = self._engine
        assert engine is not None
        engine.set_batch(batch)
        # The batch size finder takes every callback out of the Trainer while it searches.
        engine.has_real_batches = self in trainer.callbacks  # type: ignore[attr-defined]
        self._is_in_step, self._step_total = True, None
        try:
            with engine.tracer.watching_functions():
                yield
            if not pl_module.automatic_optimization:
                engine.check_manual_step()
        finally:
            self._is_in_step, self._was_just_taken, self._taken = False, False, []
            engine.end_step()
        if self.verbose and len(engine.catalogue.layers) > self._layers_shown:
            new = list(engine.catalogue.layers.values())[self._layers_shown :] if self._layers_shown else None
            pl_module.print(f"Evidence-based regularization:\n{engine.catalogue.summary(new)}")
            self._layers_shown = len(engine.catalogue.layers)

    @contextlib.contextmanager
    def around_backward(self) -> Iterator[None]:
        assert self._engine is not None
        # The first step is never compiled, so that its autograd graph shows which activations are hidden.
        eager = uncompiled() if self._is_first_step else contextlib.nullcontext()
        with eager, self._engine.attached():
            yield

    def penalty(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        loss: Tensor | None,
        ignored: Collection[nn.Parameter],
    ) -> Tensor | None:
        assert self._engine is not None
        # A skipped batch still takes its turn in the all-reduce.
        reached: set[Node | None] = set() if loss is None else graph_of(loss)
        taps = {
            tap for tap in self._engine.tracer.taps if ignored and any(p in ignored for p in tap.parameters())
        }
        partial = loss is None or bool(self._taken) or not pl_module.automatic_optimization
        value = self._compute(trainer, reached, taps, partial, remainder=self._was_just_taken)
        self._was_just_taken = False
        # A penalty that the module took only to look at is still owed.
        if pl_module.automatic_optimization:
            for taken in self._taken:
                value = value if taken.grad_fn in reached else value + taken
        return value if value.requires_grad else None

    def is_added_by_hand(self) -> bool:
        return bool(self._taken)

    @torch.compiler.disable
    def take_penalty(self, trainer: Trainer, loss: Tensor | None = None) -> Tensor:
        """Hands the penalty of this step's passes so far to the module. Zero outside a training step."""
        if not self._is_in_step:
            return torch.zeros((), device=trainer.strategy.root_device)
        self._taken.append(
            self._compute(trainer, None if loss is None else graph_of(loss), (), bool(self._taken))
        )
        self._was_just_taken = True
        return self._taken[-1]

    def _compute(
        self,
        trainer: Trainer,
        reached: set[Node | None] | None,
        ignored: Collection[Any],
        partial: bool,
        remainder: bool = False,
    ) -> Tensor:
        assert self._engine is not None
        value = self._engine.penalty(trainer.global_step, reached, ignored, partial, remainder)
        if self._engine.shortfall is not None and (value.requires_grad or self._step_total is None):
            self._step_total = (
                value.detach() if self._step_total is None else self._step_total + value.detach()
            )
            self.record({"ebr/penalty": self._step_total, "ebr/shortfall": self._engine.shortfall})
        return value

    def _options_for(self, pl_module: LightningModule) -> Options:
        from_mixin: Options | None = getattr(pl_module, "_ebr_options", None)
        if from_mixin is not None and self.options not in (Options(), from_mixin):
            raise ValueError(
                "configure_ebr and EBRCallback were given different options. Give them in one place."
            )
        return from_mixin or self.options

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> Engine:
        mesh = getattr(trainer.strategy, "_device_mesh", None)
        if (
            mesh is not None
            and "tensor_parallel" in (mesh.mesh_dim_names or ())
            and mesh["tensor_parallel"].size() > 1
        ):
            raise RuntimeError(
                "Tensor parallelism splits neurons over ranks, which is not supported. Use DDP or FSDP."
            )
        engine = Engine(pl_module, self._options_for(pl_module), follows_train_mode=False)
        if self._state:
            engine.load_state_dict(self._state)
        return engine

    def _restore(self) -> None:
        super()._restore()
        self._state, self._summary = self.state_dict(), self.summary()
        self._engine = self._step_total = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_engine": None, "_state": self.state_dict(), "_taken": []}
