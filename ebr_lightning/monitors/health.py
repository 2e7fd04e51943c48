"""`HealthMonitor`: the health of each layer during training, in a Trainer or in a plain loop."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from ebr_lightning._core.checks import check_number
from ebr_lightning._core.isolation import uncompiled, unwrapped
from ebr_lightning._core.patching import Patch, patched
from ebr_lightning.monitors.base import Logs, Monitor
from ebr_lightning.monitors.diagnosis import HEADINGS, Diagnosis
from ebr_lightning.monitors.history import TOTAL, Measurement
from ebr_lightning.monitors.probe import Probe
from ebr_lightning.options import THRESHOLD_FRACTION, Options
from ebr_lightning.tracing import Layers, Masks
from ebr_lightning.tracing.plan import NOT_LAYERS


class HealthMonitor(Monitor):
    """Logs the health of every hidden layer, from the forward passes that the module runs anyway.

    `history` holds the run so far, and `diagnosis` the latest measurement. Outside Lightning, call
    `watching` and `step`.

    Args:
        every_n_steps: The interval in optimizer steps, starting with the first batch. By default 500.
        on: "train", or "validation" to pool the batches of each validation in place of that.
        validation_batches: How many batches of each validation loader to use. By default all.
        layers: Which layers to watch, as for `EBRCallback`.
        mask: Maps a batch to the rows that count, as for `EBRCallback`.
        threshold_fraction: The evidence, as a share of the rows, that "under_threshold" is judged by.
        sync_ranks: Whether to pool the ranks of a distributed run, all of which must then have this monitor.

    Example:
        >>> import torch
        >>> model, monitor = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), HealthMonitor(2)
        >>> for x in torch.randn(3, 64, 4):
        ...     with monitor.watching(model):
        ...         loss = model(x).square().mean()
        ...         loss.backward()
        ...     logs = monitor.step(loss)
        >>> monitor.history.steps, logs["health/loss"] == loss.item()
        ([0, 2], True)
    """

    group = "health"
    default_interval = 500
    format_version = 2

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        on: Literal["train", "validation"] = "train",
        validation_batches: int | None = None,
        layers: Layers | None = None,
        mask: Callable[[Any], Masks] | None = None,
        threshold_fraction: float = THRESHOLD_FRACTION,
        sync_ranks: bool = True,
    ) -> None:
        super().__init__(every_n_steps, on, validation_batches)
        self.layers, self.mask, self.sync_ranks = layers, mask, bool(sync_ranks)
        self.threshold_fraction = check_number("threshold_fraction", threshold_fraction)
        # This checks the options that the penalty has too.
        Options(layers=layers, mask=mask, threshold_fraction=threshold_fraction, sync_ranks=sync_ranks)
        self.diagnosis: Diagnosis | None = None
        self._probe: Probe | None = None
        self._patches: list[Patch] = []
        self._loss: Tensor | float | None = None
        self._steps_taken = 0  # in a plain loop

    def watching(self, model: nn.Module, batch: Any = None) -> contextlib.AbstractContextManager[None]:
        """In a plain loop: a context for the forward and backward passes of a step. `batch` is for `mask`."""
        if self.on != "train":
            raise ValueError("on='validation' needs a Trainer. In a plain loop, call diagnose on that data.")
        if not self._is_due(self._steps_taken):
            return contextlib.nullcontext()
        return self._probe_for(unwrapped(model)).watching(batch)

    def step(self, loss: Tensor | float | None = None) -> Logs:
        """In a plain loop: ends a step. Returns the values to log, which is nothing on most steps."""
        step, self._steps_taken = self._steps_taken, self._steps_taken + 1
        if self._probe is None or not self._is_due(step):
            return {}
        self._loss = loss.detach() if isinstance(loss, Tensor) else loss
        if not (measurement := self._measure(self._probe)):
            return {}
        self._interval_done = step // self.every_n_steps
        totals, layers = self._record(step, measurement)
        return totals | layers

    def state_dict(self) -> dict[str, Any]:
        diagnosis = self.diagnosis and self.diagnosis.state_dict()
        return super().state_dict() | {"diagnosis": diagnosis, "steps_taken": self._steps_taken}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.diagnosis = state_dict["diagnosis"] and Diagnosis.from_state_dict(state_dict["diagnosis"])
        self._steps_taken = state_dict.get("steps_taken", 0)

    def start_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        self.end_batch(trainer)  # the module may have skipped the last batch
        probe, strategy = self._probe_for(pl_module), trainer.strategy
        # Hooks would also take in the optimizer, and the forward passes of other callbacks.
        step = "training_step" if self.on == "train" else "validation_step"
        self._patches = [_running_inside(strategy, step, functools.partial(probe.watching, batch))]
        noting_loss = patched(pl_module, step, self._noting_loss)
        if self.on == "train":
            # A checkpoint must recompute its block as eagerly as it first ran.
            self._patches.append(_running_inside(strategy, "backward", uncompiled))
            # Only here is the loss the module's own, before any penalty and the division for accumulation.
            self._patches.append(_running_inside(strategy, step, lambda: noting_loss))
        for patch in self._patches:
            patch.install()
        self._patches.append(noting_loss)  # to be removed again, in case Ctrl-C cuts that short

    def end_batch(self, trainer: Trainer) -> None:
        for patch in self._patches:
            patch.remove()
        self._patches = []

    def measure(self, trainer: Trainer, pl_module: LightningModule) -> Measurement:
        return self._measure(self._probe_for(pl_module))

    def _measure(self, probe: Probe) -> Measurement:
        loss, self._loss = self._loss, None
        diagnosis = probe.diagnosis(None if loss is None else float(loss))
        if diagnosis is None or not diagnosis.layers:
            return {}
        known = self.diagnosis.unseen if self.diagnosis else {}
        if new := [
            name for name, why in diagnosis.unseen.items() if name not in known and why not in NOT_LAYERS
        ]:
            rank_zero_warn(" ".join(diagnosis.omissions(new)))
        self.diagnosis = diagnosis
        measurement = {} if diagnosis.loss is None else {"loss": {TOTAL: diagnosis.loss}}
        for quantity in HEADINGS:
            values = {TOTAL: diagnosis.total(quantity)}
            values |= {layer.name: getattr(layer, quantity) for layer in diagnosis.layers}
            if applicable := {name: value for name, value in values.items() if value is not None}:
                measurement[quantity] = applicable
        return measurement

    def _noting_loss(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = training_step(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        self._loss = loss.detach() if isinstance(loss, Tensor) and loss.numel() == 1 else None
        return output

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:  # type: ignore[override]
        self.end_batch(trainer)

    def teardown(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        self.end_batch(trainer)
        if self._probe is not None:
            self._probe.tracer.detach()  # in case Ctrl-C cut that short
        self._probe = None

    def on_exception(self, trainer: Trainer, *args: Any) -> None:  # type: ignore[override]
        self.teardown(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_probe": None, "_patches": []}

    def _probe_for(self, model: nn.Module) -> Probe:
        # Built at first use: after configure_model, and after the strategy has wrapped the layers.
        if self._probe is None:
            self._probe = Probe(model, self.layers, self.mask, self.threshold_fraction, self.sync_ranks)
        elif self._probe.model is not model:
            raise ValueError("This HealthMonitor is watching another model. Use one for each.")
        return self._probe


def _running_inside(owner: object, name: str, context: Callable[[], Any]) -> Patch:
    """Runs each call of a method inside `context()`."""

    def wrapper(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context():
            return method(*args, **kwargs)

    return patched(owner, name, wrapper)
