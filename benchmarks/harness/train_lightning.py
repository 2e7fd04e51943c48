"""Trains one net through a Lightning `Trainer` and the library's callbacks, as a user would."""

import logging
import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from benchmarks.harness.data import Batches
from benchmarks.harness.datasets import Splits
from benchmarks.harness.models import build
from benchmarks.harness.spec import TRAIN_SAMPLE, Measurement, Method, Task, make_optimizer
from benchmarks.harness.synthetic import poisson_loss
from ebr_lightning import CenteringCallback, EBRCallback
from ebr_lightning.centering.limit import STEP_LIMIT

_PRETRAINED_SAMPLE = 250


class Supervised(LightningModule):
    def __init__(self, net: nn.Module, task: Task, method: Method, batches: int) -> None:
        super().__init__()
        self.net, self.task, self.method, self.batches = net, task, method, batches

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        match self.task.model:
            case "pinn":
                return poisson_loss(self, inputs)
            case "median":
                return F.l1_loss(self(inputs), targets)
            case "gaussian":
                mean, log_variance = self(inputs).chunk(2, 1)
                return F.gaussian_nll_loss(mean, targets, log_variance.exp())
        return _loss(self(inputs), targets)

    def configure_optimizers(self) -> Any:
        optimizer, schedule = make_optimizer(self, self.task, self.method, self.batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def fit(task: Task, method: Method, data: Splits, seed: int, bfloat16: bool) -> nn.Module:
    """The trained net."""
    images = data.train_images
    net = build(task, method, images[0].numel(), seed).to(images.dtype)
    batches = Batches(images, data.train_labels, task.batch_size)
    callbacks: list[Callback] = []
    if method.penalty is not None:
        callbacks.append(EBRCallback(verbose=False, **method.penalty))
    if method.center:
        callbacks.append(CenteringCallback(step_limit=STEP_LIMIT if method.limit_steps else None))
    run_trainer(net, task, method, batches, callbacks, bfloat16)
    return net.to(images.device)


def run_trainer(
    net: nn.Module,
    task: Task,
    method: Method,
    batches: Batches,
    callbacks: Iterable[Callback],
    bfloat16: bool = False,
) -> None:
    device = batches.inputs.device
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        Trainer(
            accelerator=device.type,
            devices=1 if device.type == "cpu" else [device.index],
            precision="bf16-mixed" if bfloat16 else "32-true",
            max_epochs=task.epochs,
            callbacks=list(callbacks),
            barebones=True,
        ).fit(Supervised(net, task, method, len(batches)), batches)


def train(task: Task, method: Method, data: Splits, seed: int, bfloat16: bool) -> Measurement:
    # Only the pretrained model is large enough to gain from it.
    bfloat16 &= task.model == "pretrained"
    net = fit(task, method, data, seed, bfloat16)
    sample = _PRETRAINED_SAMPLE if task.model == "pretrained" else TRAIN_SAMPLE
    update_bn(data.train_images[:sample].split(1000), net)
    with torch.autocast(data.test_images.device.type, torch.bfloat16, enabled=bfloat16):
        on_train = _evaluate(net, data.train_images[:sample], data.train_labels[:sample])
        on_test = _evaluate(net, data.test_images, data.test_labels)
    return Measurement(seed, task.epochs, *on_train, *on_test, saturated=math.nan, one_sided=math.nan)


@torch.no_grad()
def _evaluate(net: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[float, float]:
    outputs = torch.cat([net.eval()(batch) for batch in inputs.split(250)]).float()
    if targets.is_floating_point():
        loss = F.mse_loss(outputs[:, : targets.shape[1]], targets)  # leaves out a predicted variance
        return loss.item(), 1 - (loss / targets.var(0, correction=0).mean()).item()
    return _loss(outputs, targets).item(), (outputs.argmax(1) == targets).float().mean().item()


def _loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return (F.mse_loss if targets.is_floating_point() else F.cross_entropy)(outputs, targets)
