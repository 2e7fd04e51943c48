"""`HealthMonitor`: one-sided, dead, dormant and saturated neurons, layer by layer."""

import functools
from collections.abc import Callable
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from ebr_lightning._core.isolation import uncompiled
from ebr_lightning._core.patching import Patch, patched
from ebr_lightning.monitors.base import Monitor
from ebr_lightning.monitors.diagnosis import HEADINGS, Diagnosis
from ebr_lightning.monitors.history import TOTAL, Measurement
from ebr_lightning.monitors.probe import Probe
from ebr_lightning.options import THRESHOLD_FRACTION, Options
from ebr_lightning.tracing import Layers, Masks
from ebr_lightning.tracing.plan import NOT_LAYERS


class HealthMonitor(Monitor):
    """Logs the health of every hidden layer, from the forward passes that the module runs anyway.

    `history` holds the run so far, and `diagnosis` the latest measurement. See `Monitor` for the schedule.

    Args:
        layers: Which layers to watch, as for `EBRCallback`.
        mask: Maps a batch to the rows that count, as for `EBRCallback`.
        threshold_fraction: The evidence, as a share of the rows, that "under_threshold" is judged by.
    """

    group = "health"
    default_interval = 500

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        on: Literal["train", "validation"] = "train",
        validation_batches: int | None = None,
        layers: Layers | None = None,
        mask: Callable[[Any], Masks] | None = None,
        threshold_fraction: float = THRESHOLD_FRACTION,
    ) -> None:
        super().__init__(every_n_steps, on, validation_batches)
        Options(mask=mask, threshold_fraction=threshold_fraction)  # checks them
        self.layers, self.mask, self.threshold_fraction = layers, mask, threshold_fraction
        self.diagnosis: Diagnosis | None = None
        self._probe: Probe | None = None
        self._patches: list[Patch] = []

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"diagnosis": self.diagnosis and self.diagnosis.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.diagnosis = state_dict["diagnosis"] and Diagnosis.from_state_dict(state_dict["diagnosis"])

    def start_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        self.end_batch(trainer)  # the module may have skipped the last batch
        probe, strategy = self._probe_for(pl_module), trainer.strategy
        # Hooks would also take in the optimizer, and the forward passes of other callbacks.
        step = "training_step" if self.on == "train" else "validation_step"
        self._patches = [_running_inside(strategy, step, functools.partial(probe.watching, batch))]
        if self.on == "train":  # a checkpoint must recompute its block as eagerly as it first ran
            self._patches.append(_running_inside(strategy, "backward", uncompiled))
        for patch in self._patches:
            patch.install()

    def end_batch(self, trainer: Trainer) -> None:
        for patch in self._patches:
            patch.remove()
        self._patches = []

    def measure(self, trainer: Trainer, pl_module: LightningModule) -> Measurement:
        diagnosis = self._probe_for(pl_module).diagnosis()
        if diagnosis is None or not diagnosis.layers:
            return {}
        known = self.diagnosis.unseen if self.diagnosis else {}
        if new := [
            name for name, why in diagnosis.unseen.items() if name not in known and why not in NOT_LAYERS
        ]:
            rank_zero_warn(" ".join(diagnosis.omissions(new)))
        self.diagnosis = diagnosis
        measurement = {}
        for quantity in HEADINGS:
            values = {TOTAL: diagnosis.total(quantity)}
            values |= {layer.name: getattr(layer, quantity) for layer in diagnosis.layers}
            if applicable := {name: value for name, value in values.items() if value is not None}:
                measurement[quantity] = applicable
        return measurement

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

    def _probe_for(self, pl_module: LightningModule) -> Probe:
        # Built at first use: after configure_model, and after the strategy has wrapped the layers.
        if self._probe is None:
            self._probe = Probe(pl_module, self.layers, self.mask, self.threshold_fraction, sync_ranks=True)
        return self._probe


def _running_inside(owner: object, name: str, context: Callable[[], Any]) -> Patch:
    """Runs each call of a method inside `context()`."""

    def wrapper(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context():
            return method(*args, **kwargs)

    return patched(owner, name, wrapper)
