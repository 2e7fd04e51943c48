"""Adds a penalty to the loss of a LightningModule that knows nothing of it."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ebr_lightning._core.patching import Patch, patched
from ebr_lightning._core.private import DisableTorchFunction, logs_this_step, tree_map_only
from ebr_lightning.trainer.base import Callback
from ebr_lightning.trainer.manual import ManualOptimization


class PenaltyCallback(Callback):
    """Base of every callback that adds a term to the loss. Any number of them combine.

    The sum is formed where a hand-written `loss + penalty` would be: inside DDP's forward and the autocast
    region, before the loss is divided for accumulation or scaled for fp16. No callback hook runs there, so
    the strategy's `training_step` and `backward` are wrapped for the duration of `fit`.
    """

    _patches: tuple[Patch, ...] = ()
    _manual: ManualOptimization | None = None
    _batch: Any = None
    _has_logged = _has_begun = False
    _logs: dict[str, Tensor | float] | None = None

    def penalty(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        loss: Tensor | None,
        ignored: Collection[nn.Parameter],
    ) -> Tensor | None:
        """The term to add to `loss`, or None.

        Args:
            loss: What the step returned, or passed to `manual_backward`. None if it skips the batch.
            ignored: Parameters that this loss reaches but does not train, as a GAN's generator loss does
                the discriminator's.
        """
        raise NotImplementedError

    def around_step(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any
    ) -> contextlib.AbstractContextManager:
        """A context for `training_step` and the penalty."""
        return contextlib.nullcontext()

    def begin_step(self, trainer: Trainer) -> bool:
        """Comes before any callback's `around_step`. Returns False to leave this step alone."""
        return True

    def end_step(self) -> None:
        """Comes after the backward pass, or the step if it has none. It may come more than once."""

    def around_backward(self) -> contextlib.AbstractContextManager:
        """A context for the backward pass of automatic optimization."""
        return contextlib.nullcontext()

    def is_added_by_hand(self) -> bool:
        """Whether the module has taken this step's penalty, and so answers for its scale."""
        return False

    def record(self, values: Mapping[str, Tensor | float]) -> None:
        """Logs `values` at the end of this batch, if the Trainer logs then."""
        self._logs = {**(self._logs or {}), **values}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:  # type: ignore[override]
        # Not in `on_fit_start`, which comes too late for the learning-rate finder.
        if stage != "fit":
            return
        self._restore()
        self._has_logged = False
        self._patches = (
            patched(pl_module, "training_step", functools.partial(self._run_training_step, trainer)),
            patched(trainer.strategy, "training_step", functools.partial(self._run_step, trainer)),
            patched(trainer.strategy, "backward", functools.partial(self._run_backward, trainer)),
        )
        for patch in self._patches[1:]:
            patch.install()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:  # type: ignore[override]
        self._restore()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:  # type: ignore[override]
        self.teardown(trainer, pl_module, "fit")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:  # type: ignore[override]
        self._end_step()
        logs, self._logs = self._logs, None
        if not logs:
            return
        # `log` costs as much as a small net's whole penalty, so it is called only when someone will look.
        is_logged = not self._has_logged or trainer.is_last_batch or logs_this_step(trainer)
        if is_logged and not trainer.barebones:
            values = tree_map_only(Tensor, Tensor.detach, logs)
            pl_module.log_dict(values, on_step=True, on_epoch=False, batch_size=1)
            self._has_logged = True

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_patches", "_manual", "_batch")
        }

    def _restore(self) -> None:
        """Safe to repeat, and so also finishes what Ctrl-C cut short."""
        for patch in self._patches:
            patch.remove()
        self.end_step()
        self._patches, self._manual, self._logs = (), None, None

    def _end_step(self) -> None:
        if self._has_begun:
            self.end_step()
            self._has_begun = False

    def _run_step(
        self, trainer: Trainer, strategy_step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        self._has_begun = self.begin_step(trainer)
        if not self._has_begun:
            return strategy_step(*args, **kwargs)
        try:
            self._patches[0].install()
            output = strategy_step(*args, **kwargs)
        finally:
            self._patches[0].remove()
        if output is None or self._manual is not None:
            self._end_step()
        return output

    def _run_training_step(
        self, trainer: Trainer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        self._patches[0].remove()  # the module is itself again while its own code runs
        module, batch = trainer.lightning_module, args[0] if args else kwargs.get("batch")
        with self.around_step(trainer, module, batch):
            if module.automatic_optimization:
                return self._add_to_output(trainer, batch, step(*args, **kwargs))
            with self._manual_step(trainer, batch):
                return step(*args, **kwargs)

    def _add_to_output(self, trainer: Trainer, batch: Any, output: Any) -> Any:
        loss = output if isinstance(output, Tensor) or not isinstance(output, Mapping) else output.get("loss")
        loss = loss if isinstance(loss, Tensor) else None
        penalty = self.penalty(trainer, trainer.lightning_module, batch, loss, ())
        if loss is None or penalty is None:
            return output
        with DisableTorchFunction():  # the step is still being watched, and this sum would be followed
            total = loss + penalty
        return total if output is loss else {**output, "loss": total}

    @contextlib.contextmanager
    def _manual_step(self, trainer: Trainer, batch: Any) -> Iterator[None]:
        self._manual = self._manual or ManualOptimization(type(self).__name__, self.is_added_by_hand)
        self._batch = batch
        try:
            with self._manual.step(trainer.optimizers):
                yield
        finally:
            self._batch = None

    def _run_backward(
        self, trainer: Trainer, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._has_begun:
            return backward(loss, *args, **kwargs)
        if self._manual is None or not self._manual.is_in_step:
            with self.around_backward():
                result = backward(loss, *args, **kwargs)
            self._end_step()
            return result
        with self._manual.backward(loss) as ignored:
            penalty = self.penalty(trainer, trainer.lightning_module, self._batch, loss, ignored)
            if penalty is not None and penalty.requires_grad:
                self._manual.note_penalty(loss)
                loss = loss + penalty
            return backward(loss, *args, **kwargs)


def is_due(trainer: Trainer, every_n_steps: int) -> bool:
    """Whether a penalty that applies at every n-th step does so at this one."""
    if every_n_steps == 1:
        return True
    # With several optimizers `global_step` jumps, and could land on a multiple at every batch.
    is_automatic = trainer.lightning_module.automatic_optimization
    return (trainer.global_step if is_automatic else trainer.fit_loop.total_batch_idx) % every_n_steps == 0
