"""`HealthMonitor`: the health of each layer during training, in a Trainer or in a plain loop."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from ebr_lightning._core.docs import lists_args_of
from ebr_lightning._core.isolation import uncompiled, unwrapped
from ebr_lightning._core.patching import Patch, patched
from ebr_lightning.monitors.base import Logs, Monitor
from ebr_lightning.monitors.diagnosis import HEADINGS, Diagnosis
from ebr_lightning.monitors.history import TOTAL, Measurement
from ebr_lightning.monitors.probe import Probe
from ebr_lightning.options import THRESHOLD_FRACTION, Options
from ebr_lightning.tracing import Layers, MaskFunction
from ebr_lightning.tracing.plan import NOT_LAYERS


@lists_args_of(Options, Monitor)
class HealthMonitor(Monitor):
    """Logs the health of every hidden layer, from the forward passes that the module runs anyway.

    Totals are logged as "health/dead" and layers as "health_dead/<layer>", and likewise for `one_sided`,
    `dormant`, `saturated`, `under_threshold`, `evidence`, `scale` and `effective_rank`, which `LayerHealth`
    defines. The attribute `history` is the `History` of the run, and `diagnosis` the latest `Diagnosis`.
    Both are saved in checkpoints. It measures every 500 steps by default. Outside Lightning, call `watching`
    and `step`.

    Args:
        threshold_fraction: A neuron is "under_threshold" if its evidence is less than this share of the rows.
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
        mask: MaskFunction | None = None,
        threshold_fraction: float = THRESHOLD_FRACTION,
        sync_ranks: bool = True,
    ) -> None:
        super().__init__(every_n_steps, on, validation_batches)
        self._options = Options(
            layers=layers, mask=mask, threshold_fraction=threshold_fraction, sync_ranks=sync_ranks
        )
        self.diagnosis: Diagnosis | None = None
        self._probe: Probe | None = None
        self._patches: list[Patch] = []
        self._loss: Tensor | None = None
        self._steps_taken = 0  # Only a plain loop counts these. A Trainer has its `global_step`.

    def watching(self, model: nn.Module, batch: Any = None) -> contextlib.AbstractContextManager[None]:
        """In a plain loop: a context to put around the forward and backward passes of every step.

        Args:
            model: The model that runs inside. It must be the same one at every step.
            batch: What the `mask` option is called with.
        """
        if self.on != "train":
            raise ValueError("on='validation' needs a Trainer. In a plain loop, call diagnose on that data.")
        if not self._is_due(self._steps_taken):
            return contextlib.nullcontext()
        return self._probe_for(unwrapped(model)).watching(batch)

    def step(self, loss: Tensor | float | None = None) -> Logs:
        """In a plain loop: ends a step. Returns the values to log by name, which is nothing on most steps.

        Args:
            loss: The step's loss, to be logged as "health/loss" and drawn in the report.
        """
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ValueError(f"loss must be one number, but has shape {tuple(loss.shape)}. Pass its mean.")
        step, self._steps_taken = self._steps_taken, self._steps_taken + 1
        if self._probe is None or not self._is_due(step):
            return {}
        if not (measurement := self._measure(self._probe, loss)):
            return {}
        self._interval_done = step // self.every_n_steps
        totals, layers = self._record(step, measurement)
        return totals | layers

    def state_dict(self) -> dict[str, Any]:
        """The history, the diagnosis and the count of steps. `write_report` reads a file that holds this."""
        diagnosis = self.diagnosis and self.diagnosis.state_dict()
        return super().state_dict() | {"diagnosis": diagnosis, "steps_taken": self._steps_taken}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.diagnosis = state_dict["diagnosis"] and Diagnosis.from_state_dict(state_dict["diagnosis"])
        self._steps_taken = state_dict.get("steps_taken", 0)

    def start_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        self.end_batch(trainer)  # If the module skipped the last batch, its patches are still on.
        strategy, watching = trainer.strategy, functools.partial(self._probe_for(pl_module).watching, batch)
        # The step itself is wrapped, because between two hooks the optimizer and other callbacks run too.
        step = "training_step" if self.on == "train" else "validation_step"
        self._patches = [_running_inside(strategy, step, watching)]
        # Only the module's own step returns the loss before any penalty and the division for accumulation.
        # It is wrapped only while the strategy runs it, as Lightning first inspects its signature.
        noting_loss = patched(pl_module, step, self._noting_loss)
        if self.on == "train":
            self._patches.append(_running_inside(strategy, step, lambda: noting_loss))
            # The forward pass runs uncompiled, so checkpointing must recompute it uncompiled too.
            self._patches.append(_running_inside(strategy, "backward", uncompiled))
        for patch in self._patches:
            patch.install()
        self._patches.append(noting_loss)  # If Ctrl-C interrupts its removal, `end_batch` finishes that.

    def end_batch(self, trainer: Trainer) -> None:
        for patch in self._patches:
            patch.remove()
        self._patches = []

    def measure(self, trainer: Trainer, pl_module: LightningModule) -> Measurement:
        loss, self._loss = self._loss, None
        return self._measure(self._probe_for(pl_module), loss)

    def _measure(self, probe: Probe, loss: Tensor | float | None) -> Measurement:
        loss = loss.detach() if isinstance(loss, Tensor) else loss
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
            self._probe.tracer.detach()  # Ctrl-C may have interrupted the probe as it detached.
        self._probe = None

    def on_exception(self, trainer: Trainer, *args: Any) -> None:  # type: ignore[override]
        self.teardown(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_probe": None, "_patches": []}

    def _probe_for(self, model: nn.Module) -> Probe:
        # It is built at first use, when `configure_model` has run and the strategy has wrapped the layers.
        if self._probe is None:
            self._probe = Probe(model, self._options)
        elif self._probe.model is not model:
            raise ValueError("This HealthMonitor is watching another model. Use one for each.")
        return self._probe


def _running_inside(owner: object, name: str, context: Callable[[], Any]) -> Patch:
    """Runs each call of a method inside `context()`."""

    def wrapper(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context():
            return method(*args, **kwargs)

    return patched(owner, name, wrapper)
