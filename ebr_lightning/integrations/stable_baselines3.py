"""Evidence-based regularization for Stable-Baselines3."""

import contextlib
from collections.abc import Callable
from typing import Any, Unpack

from stable_baselines3.common.callbacks import BaseCallback
from torch.optim import Optimizer

from ebr_lightning._core.patching import patched
from ebr_lightning.integrations.loop import LoopRegularizer
from ebr_lightning.options import OptionKeywords, Options, combined, lists_options

# The regularizer's state is kept in this attribute of the algorithm, so that its `save` and `load` carry it.
_STATE = "ebr_state"


@lists_options
class EBRCallback(BaseCallback):
    """Adds the evidence penalty of each network to that network's own loss, and logs it under `ebr/`.

    The critic's penalty never reaches the actor. Rollouts, evaluation and saved policies are untouched.
    Layers are named as in `model.policy.named_modules()`.

    Example:
        >>> from stable_baselines3 import PPO
        >>> model = PPO("MlpPolicy", "CartPole-v1", n_steps=64).learn(64, callback=EBRCallback())

    Args:
        options: Some or all of the keyword arguments below, as one object.
    """

    def __init__(self, options: Options | None = None, **keywords: Unpack[OptionKeywords]) -> None:
        super().__init__()
        self.options = combined(options, keywords)
        if self.options.mask is not None:
            raise ValueError("mask does not apply to Stable-Baselines3, whose batches have no padding.")
        self._regularizer: LoopRegularizer | None = None
        self._patches = contextlib.ExitStack()

    def summary(self) -> str:
        """The table of layers of the current or the last `learn`."""
        return "" if self._regularizer is None else self._regularizer.summary()

    def _on_training_start(self) -> None:
        owners = [self.model, *self.model.policy.modules()]
        optimizers = [
            each for owner in owners for each in vars(owner).values() if isinstance(each, Optimizer)
        ]
        self._regularizer = LoopRegularizer(self.model.policy, optimizers, self.options)
        if state := getattr(self.model, _STATE, None):
            self._regularizer.load_state_dict(state)

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        # Callbacks have no hook around `train`, so it is wrapped. Nor is there a hook after an error, so the
        # wrapper lasts for the next call only.
        self._patches.enter_context(patched(self.model, "train", self._train))
        # Another callback may save the model before that call, and `save` must not pickle the wrappers.
        unsaved = ["train", "_excluded_save_params"]
        self._patches.enter_context(patched(self.model, unsaved[1], lambda excluded: [*excluded(), *unsaved]))

    def _on_rollout_start(self) -> None:
        self._patches.close()

    def _on_training_end(self) -> None:
        self._patches.close()

    def _train(self, train: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._patches.close()
        assert self._regularizer is not None
        with self._regularizer:
            train(*args, **kwargs)
        setattr(self.model, _STATE, self._regularizer.state_dict())
        for name, value in self._regularizer.logs().items():
            self.logger.record_mean(name, value)
