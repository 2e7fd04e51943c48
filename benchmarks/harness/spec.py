"""What is trained (a task), how it is regularized (a method), and what is measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

# Training loss and score are measured on this many examples at most.
TRAIN_SAMPLE = 10_000


@dataclass(frozen=True, kw_only=True)
class Task:
    """A network, its data and its optimizer. The defaults are the paper's main setting.

    Args:
        model: "regression" predicts half an image, and "pinn" solves an equation. "scalar" predicts one
            number by squared error, "median" by L1, and "gaussian" with its log variance, by likelihood.
        stacked: Whether seeds train at once as one model, which "mlp" allows, or one by one in Lightning.
        init: "glorot" and "he" have zero biases; "default" is `nn.Linear`'s own.
        gain: A factor on the initial weights.
        decay: Whether the learning rate falls linearly to zero.
        label_noise: The share of training labels changed to another class.
        input_noise: The standard deviation of Gaussian noise, drawn once for each training and test image.
        samples: How many training and test images to use, if not all.
    """

    model: Literal[
        "mlp", "regression", "scalar", "median", "gaussian", "pinn", "cnn", "transformer", "pretrained"
    ] = "mlp"
    stacked: bool = True
    widths: tuple[int, ...] = (10,) * 5
    activation: Literal["tanh", "relu", "gelu"] = "tanh"
    init: Literal["glorot", "he", "default"] = "glorot"
    gain: float = 1.0
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: float = 1e-3
    decay: bool = False
    epochs: int = 50
    batch_size: int = 1000
    dataset: str = "fashion-mnist"
    label_noise: float = 0.05
    input_noise: float = 0.0
    samples: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to regularize. The default is none.

    Args:
        penalty: Keywords for `EBRCallback`; empty for its defaults.
        l1: The weight of the hidden layers' summed absolute weights in the loss; `l2` of their squares.
        weight_decay: AdamW's.
        early_stopping: Holds out a tenth of the training data, wrong labels included, to pick the epoch.
    """

    penalty: Mapping[str, Any] | None = None
    center: bool = False
    limit_steps: bool = False
    batch_norm: bool = False
    redo: bool = False
    dropout: float = 0.0
    l1: float = 0.0
    l2: float = 0.0
    weight_decay: float = 0.0
    early_stopping: bool = False

    @property
    def has_default_strength(self) -> bool:
        return self.penalty is not None and "strength" not in self.penalty


class Measurement(NamedTuple):
    """One net after one epoch. A score is accuracy, or R² for regression; neurons are judged on test data."""

    seed: int
    epoch: int
    train_loss: float
    train_score: float
    test_loss: float
    test_score: float
    saturated: float
    one_sided: float


def make_optimizer(model: nn.Module, task: Task, method: Method, batches: int) -> tuple[Optimizer, LambdaLR]:
    """The optimizer, and a schedule to step after each of an epoch's `batches`."""
    kind = SGD if task.optimizer == "sgd" else AdamW
    optimizer = kind(model.parameters(), task.learning_rate, weight_decay=method.weight_decay, fused=True)
    return optimizer, LambdaLR(optimizer, lambda step: 1 - task.decay * step / (task.epochs * batches))
