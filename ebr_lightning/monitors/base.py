"""What all monitors share: when to measure, the logging, and the history."""

from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from ebr_lightning._core.checks import check_choice, check_count, check_format_version
from ebr_lightning.monitors.history import TOTAL, History, Measurement
from ebr_lightning.trainer.base import Callback

Logs = dict[str, float]


class Monitor(Callback):
    """Measures one training batch every so often, or each validation.

    Args:
        every_n_steps: The interval in optimizer steps, starting with the first batch.
        on: "train" measures one training batch at each interval. "validation" pools the batches of each
            validation instead, and logs under keys that start with `val_`.
        validation_batches: How many batches of each validation loader to use. By default all.
    """

    group: ClassVar[str]
    """Totals are logged as "<group>/<quantity>", and layers as "<group>_<quantity>/<layer>"."""
    default_interval: ClassVar[int]
    format_version: ClassVar[int] = 1

    def __init__(
        self, every_n_steps: int | None, on: Literal["train", "validation"], validation_batches: int | None
    ) -> None:
        check_choice("on", on, ("train", "validation"))
        self.on = on
        self.every_n_steps = self._checked("every_n_steps", every_n_steps, "train") or self.default_interval
        self.validation_batches = self._checked("validation_batches", validation_batches, "validation")
        self.history = History()
        self._step: int | None = None
        """The step of the training batch that is being measured, if one is."""
        self._interval_done: int | None = None
        """The number of the last interval that was measured."""

    def start_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        """Is called before each batch that is to be part of the next measurement."""
        raise NotImplementedError

    def end_batch(self, trainer: Trainer) -> None:
        """Is called after each such batch, and also after some that had no `start_batch`."""

    def measure(self, trainer: Trainer, pl_module: LightningModule) -> Measurement:
        """Returns the values for the batches since the last call. All ranks call this, whatever each saw."""
        raise NotImplementedError

    def total_suffix(self, trainer: Trainer) -> str:
        """An ending for the names of logged totals, to tell them from those of another such monitor."""
        return ""

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self.on}]"  # Lightning reads this at every hook, so it is kept cheap.

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": self.format_version,
            "group": self.group,
            "history": self.history.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format_version(type(self).__name__, state_dict.get("format_version"), self.format_version)
        self.history = History.from_state_dict(state_dict["history"])
        self._interval_done = self.history.steps[-1] // self.every_n_steps if self.history.steps else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:  # type: ignore[override]
        steps = self.history.steps
        if steps and steps[-1] > trainer.global_step:  # The monitor is being reused for a new run.
            self.history, steps = History(), []
        self._step = None
        self._interval_done = steps[-1] // self.every_n_steps if steps and trainer.global_step else None
        if self.on == "validation" and not trainer.enable_validation:
            raise RuntimeError(
                f"{type(self).__name__}(on='validation') needs a validation_step and a validation loader."
            )

    def on_train_batch_start(  # type: ignore[override]
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.on == "train" and self._is_due(trainer.global_step):
            self._step = trainer.global_step
            self.start_batch(trainer, pl_module, batch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:  # type: ignore[override]
        if self._step is not None:
            step, self._step = self._step, None
            self._interval_done = step // self.every_n_steps
            self.end_batch(trainer)
            self._publish(trainer, step, self.measure(trainer, pl_module))

    def on_validation_batch_start(  # type: ignore[override]
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        is_wanted = self.validation_batches is None or batch_idx < self.validation_batches
        if self.on == "validation" and is_wanted and not trainer.sanity_checking:
            self.start_batch(trainer, pl_module, batch)

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        self.end_batch(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:  # type: ignore[override]
        if self.on == "validation" and not trainer.sanity_checking:
            self._publish(trainer, trainer.global_step, self.measure(trainer, pl_module))

    def _checked(self, name: str, count: int | None, applies_to: str) -> int | None:
        count = None if count is None else check_count(name, count)
        if count is not None and self.on != applies_to:
            raise ValueError(f"{name} applies to on={applies_to!r}. For both, add a second monitor.")
        return count

    def _is_due(self, step: int) -> bool:
        # With several optimizers a batch takes several steps, so `step % n == 0` might never hold.
        return step // self.every_n_steps != self._interval_done

    def _publish(self, trainer: Trainer, step: int, measurement: Measurement) -> None:
        if not measurement:
            return
        totals, layers = self._record(step, measurement, self.total_suffix(trainer))
        # `self.log` would drop whatever falls between two of the Trainer's own logging steps.
        for logger in trainer.loggers:
            logger.log_metrics(totals | layers, step)
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in totals.items()})

    def _record(self, step: int, measurement: Measurement, suffix: str = "") -> tuple[Logs, Logs]:
        """Adds to the history. Returns the totals and the layers' values, by the names to log them under."""
        # `validate` on a new Trainer reports step 0. That is logged, but is no part of the run's history.
        if not self.history.steps or step >= self.history.steps[-1]:
            self.history.append(step, measurement)
        group = self.group if self.on == "train" else f"val_{self.group}"
        totals = {f"{group}/{quantity}{suffix}": values[TOTAL] for quantity, values in measurement.items()}
        layers = {
            f"{group}_{quantity}/{layer}": value
            for quantity, values in measurement.items()
            for layer, value in values.items()
            if layer != TOTAL
        }
        return totals, layers
