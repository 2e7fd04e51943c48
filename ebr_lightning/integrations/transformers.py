"""Evidence-based regularization for `transformers.Trainer`."""

from collections.abc import Callable
from typing import Any, Unpack, cast

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ebr_lightning._core.patching import patched
from ebr_lightning.integrations.penalizer import Penalizer
from ebr_lightning.options import OptionKeywords, Options, combined, lists_options

# The key of this callback's state in a checkpoint's trainer_state.json.
_STATE = "ebr_lightning"


@lists_options
class EBRCallback(TrainerCallback):
    """Adds the evidence penalty of every hidden activation to the training loss, and logs it under `ebr/`.

    Use it as `trainer.add_callback(EBRCallback(trainer))`. The penalty joins the loss after the Trainer has
    normalised that, so it holds for any `compute_loss`. The logged `loss` stays the task's own.

    Args:
        trainer: The Trainer that this callback is added to. It is needed because no hook is given the loss.
        options: Some or all of the keyword arguments below, as one object.
    """

    def __init__(
        self, trainer: Trainer, options: Options | None = None, **keywords: Unpack[OptionKeywords]
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError("EBRCallback needs its Trainer: trainer.add_callback(EBRCallback(trainer)).")
        self.options = combined(options, keywords)
        self._trainer = trainer
        self._penalizer: Penalizer | None = None
        self._has_loss = False
        self._patches = [
            patched(trainer, "training_step", self._training_step),
            patched(trainer, "log", self._log),
        ]

    def summary(self) -> str:
        """The table of layers of the current or the last `train`."""
        return "" if self._penalizer is None else str(self._penalizer.engine.table)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state is not self._trainer.state:
            raise ValueError("This EBRCallback was made for another Trainer. Give each Trainer its own.")
        if args.n_gpu > 1:
            raise RuntimeError(
                "With several GPUs in one process the Trainer uses nn.DataParallel, whose copies of the "
                "model cannot be followed. Start it with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
            )
        parallelism = self._trainer.accelerator.parallelism_config
        if self._trainer.get_tp_size() > 1 or (parallelism and parallelism.non_data_parallel_size > 1):
            raise RuntimeError("Tensor, context and sequence parallelism are not supported. Use DDP or FSDP.")
        self._penalizer = Penalizer(kwargs["model"], self.options, scoped=True)
        if stored := cast(dict, state.stateful_callbacks).get(_STATE):
            self._penalizer.engine.load_state_dict(stored)
        for patch in self._patches:
            patch.install()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        for patch in self._patches:
            patch.remove()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        assert self._penalizer is not None
        self._penalizer.engine.update_strength(state.global_step)
        # The Trainer's own way to store a callback, `ExportableState`, restores it only on request, and does
        # so by building a new one, which would lack its Trainer. So the state is stored directly.
        cast(dict, state.stateful_callbacks)[_STATE] = self._penalizer.engine.state_dict()

    def _training_step(
        self, training_step: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        trainer, penalizer = self._trainer, self._penalizer
        # After an error `on_train_end` never runs, so this wrapper may remain once the callback is removed.
        is_added = self in trainer.callback_handler.callbacks
        if penalizer is None or not is_added or not penalizer.is_due(trainer.state.global_step):
            return training_step(model, inputs, *args, **kwargs)
        self._has_loss = False
        with penalizer.attached(), patched(trainer.accelerator, "backward", self._backward):
            penalizer.engine.set_batch(inputs)
            with penalizer.engine.tracer.watching():
                loss = training_step(model, inputs, *args, **kwargs)
            if not self._has_loss:
                raise self._unknown_scale("never calls")
            penalizer.engine.check_step(must_run=True)
        return loss

    def _backward(self, backward: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        assert self._penalizer is not None
        if self._has_loss:
            raise self._unknown_scale("makes several calls of")
        self._has_loss = True
        # The Trainer has divided the loss by this step's number of batches, which may be smaller at the end
        # of an epoch. Scaling for float16 comes later, and so applies to the penalty too.
        weight = 1 / self._trainer.current_gradient_accumulation_steps
        backward(self._penalizer.added_to(loss, weight, self._trainer.state.global_step), **kwargs)

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # By the time of `on_log`, the history and the loggers that come first would have missed the values.
        if "loss" in logs and self._penalizer is not None:
            logs.update(self._penalizer.pop_logs())
        log(logs, *args, **kwargs)

    def _unknown_scale(self, what_it_does: str) -> RuntimeError:
        return RuntimeError(
            f"{type(self._trainer).__name__}.training_step {what_it_does} accelerator.backward, so the "
            "scale of its loss is unknown. Add the penalty in that method, with EvidenceRegularizer."
        )
