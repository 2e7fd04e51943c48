"""`CenteringCallback`: `center_hyperplanes` before the first step, and `StepLimit` on every step."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from ebr_lightning._core.batches import check_has_forward, default_inputs, default_targets, run_on
from ebr_lightning._core.checks import check_format_version, check_number
from ebr_lightning.centering.learned import Writes, note_writes
from ebr_lightning.centering.limit import STEP_LIMIT, StepLimit, check_steps_the_model
from ebr_lightning.centering.start import center
from ebr_lightning.tracing import Layers
from ebr_lightning.tracing.selection import as_selectors
from ebr_lightning.trainer.base import Callback

_STATE_VERSION = 1
# Kept on the module, so that neither a second `fit` nor a callback reused for a new model goes wrong.
_CENTERED = "_ebr_centered"


class CenteringCallback(Callback):
    """Starts each hidden neuron inside its data, and keeps any one step from throwing it out.

    This rewrites weights. New hidden layers are re-initialised on the first batch, unless the run resumes
    from a checkpoint or the module has been centered before. Layers that have learned something are kept.

    Example:
        >>> from ebr_lightning import EBRCallback
        >>> callbacks = [EBRCallback(), CenteringCallback()]

    Args:
        layers: The layers to center, as for `EBRCallback`. The default is all hidden ones. A layer that a
            name or a glob picks is centered even if it has learned something.
        step_limit: See `StepLimit`. None leaves the optimizer's steps alone.
        forward: Runs `(module, batch)` forward. The default is `module(batch[0])` for a tuple or list,
            `module(**batch)` for a dict, and otherwise `module(batch)`.
    """

    def __init__(
        self,
        *,
        layers: Layers | None = None,
        step_limit: float | None = STEP_LIMIT,
        forward: Callable[[Any, Any], object] | None = None,
    ) -> None:
        if not (forward is None or callable(forward)):
            raise TypeError(f"forward must be a function of (module, batch), not {forward!r}.")
        self.layers = None if layers is None else as_selectors(layers)
        self.step_limit = None if step_limit is None else check_number("step_limit", step_limit)
        self.forward = forward
        self._noted: dict[nn.Module, Writes] = {}
        self._centered = False
        self._limits: list[StepLimit] = []

    def state_dict(self) -> dict[str, Any]:
        return {"version": _STATE_VERSION, "centered": self._centered}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format_version(type(self).__name__, state_dict.get("version"), _STATE_VERSION)
        self._centered = state_dict["centered"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:  # type: ignore[override]
        self._centered = getattr(pl_module, _CENTERED, False)
        # Taken now, as DDP and the Tuner are about to write the same values to the parameters again.
        if stage == "fit" and not self._centered:
            self._noted = note_writes(pl_module, self._noted)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:  # type: ignore[override]
        for optimizer in trainer.optimizers:
            check_steps_the_model(optimizer)
        if self.step_limit is not None:
            self._limits = [StepLimit(pl_module, each, self.step_limit) for each in trainer.optimizers]

    def on_train_batch_start(  # type: ignore[override]
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # A checkpoint that was trained without this callback has no state, but it has taken steps.
        if not self._centered and trainer.global_step == 0:
            if self.forward is None:
                check_has_forward(pl_module, "give CenteringCallback `forward=lambda module, batch: ...`")
            forward = self.forward or _default_forward
            center(
                pl_module,
                lambda: forward(pl_module, batch),
                self.layers,
                True,
                self._noted,
                default_targets(batch),
            )
        self._centered, self._noted = True, {}
        setattr(pl_module, _CENTERED, True)

    def on_train_end(self, *arguments: Any) -> None:
        while self._limits:
            self._limits.pop().detach()

    def on_exception(self, *arguments: Any) -> None:
        self.on_train_end()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_limits": [], "_noted": {}}


def _default_forward(module: LightningModule, batch: Any) -> object:
    return run_on(module, batch if isinstance(batch, Mapping) else (default_inputs(batch),))
