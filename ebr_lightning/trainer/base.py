"""A callback base that both of Lightning's import names accept."""

import lightning.pytorch
import pytorch_lightning


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Works in a `lightning.pytorch.Trainer` and in a `pytorch_lightning.Trainer`."""
