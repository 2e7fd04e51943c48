"""The penalty in training loops whose loss line is not yours.

`LoopRegularizer` serves any loop. The modules `stable_baselines3` and `transformers` each hold a callback,
and import their library only when they are imported themselves.
"""

from ebr_lightning.integrations.loop import LoopRegularizer

__all__ = ["LoopRegularizer"]
