"""`EBRMixin`: evidence-based regularization as part of a LightningModule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ebr_lightning._core.private import trainer_of
from ebr_lightning.options import OptionKeywords, Options, combined, lists_options
from ebr_lightning.trainer.callback import EBRCallback


class EBRMixin:
    """Regularizes a LightningModule in any Trainer, with no callback to remember.

    Example:
        >>> class Net(EBRMixin, LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.configure_ebr(num_classes=10)
        >>> net = Net()
    """

    _ebr_options: Options | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Wrapped for each subclass, as an override that skips super() would switch the penalty off.
        if hasattr(cls, "configure_callbacks"):
            cls.configure_callbacks = _with_ebr_callback(cls.configure_callbacks)

    @lists_options
    def configure_ebr(self, options: Options | None = None, **keywords: Unpack[OptionKeywords]) -> None:
        """Sets the options. Call it before `fit`, usually in `__init__`.

        Args:
            options: Some or all of the keyword arguments below, as one object.
        """
        self._ebr_options = combined(options, keywords)

    @torch.compiler.disable
    def ebr_penalty(self, loss: Tensor | None = None) -> Tensor:
        """The penalty of this training step's passes so far, to add to the loss yourself. Zero in evaluation.

        It is not added a second time. With `loss`, only the activations that it depends on are penalized.
        """
        trainer = trainer_of(self)
        if trainer is None:
            raise RuntimeError(
                "ebr_penalty() needs a Trainer. In a loop of your own, use EvidenceRegularizer."
            )
        (callback,) = [each for each in trainer.callbacks if isinstance(each, EBRCallback)]
        return callback.take_penalty(trainer, loss)


class _MixinCallback(EBRCallback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:  # type: ignore[override]
        # Lightning keeps a module's callbacks when the Trainer goes on to another module.
        if isinstance(pl_module, EBRMixin):
            super().setup(trainer, pl_module, stage)


def _with_ebr_callback(configure: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    @functools.wraps(configure)
    def configure_callbacks(module: Any) -> list[Any]:
        given = configure(module) or []
        given = list(given) if isinstance(given, Sequence) else [given]
        own = [each for each in given if not isinstance(each, _MixinCallback)]
        has_one = any(isinstance(each, EBRCallback) for each in [*own, *module.trainer.callbacks])
        return own if has_one else [*own, _MixinCallback()]

    return configure_callbacks
