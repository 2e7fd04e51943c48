"""What the two dropout experiments share: their options, data and training."""

import argparse
import logging
import statistics
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from benchmarks.harness.data import Batches
from benchmarks.harness.datasets import FASHION_MNIST, DatasetError, Splits, load_idx_folder
from benchmarks.harness.results import standard_error
from benchmarks.harness.spec import Method, Task
from benchmarks.harness.train_lightning import Supervised
from ebr_lightning.metrics import FisherInformation


def start(description: str | None, epochs: int) -> tuple[argparse.Namespace, Splits]:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="folder of Fashion-MNIST or MNIST")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument(
        "--output", type=Path, default=Path("outputs"), help="folder for the CSV and the plot"
    )
    options = parser.parse_args()
    if min(options.seeds, options.epochs) < 1:
        parser.error("--seeds and --epochs must be 1 or more")
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    try:
        return options, load_idx_folder(options.data)
    except DatasetError as error:
        parser.error(str(error))


def fit(
    net: nn.Module, task: Task, images: Tensor, labels: Tensor, callbacks: Iterable[Callback] = ()
) -> None:
    batches = Batches(images, labels, task.batch_size)
    trainer = Trainer(accelerator="cpu", max_epochs=task.epochs, callbacks=list(callbacks), barebones=True)
    trainer.fit(Supervised(net, task, Method(), len(batches)), batches)


@torch.no_grad()
def accuracy(net: nn.Module, images: Tensor, labels: Tensor) -> float:
    was_training = net.training
    predictions = net.eval()(images).argmax(1)
    net.train(was_training)
    return (predictions == labels).float().mean().item()


def fisher_norm(net: nn.Module, images: Tensor, dropout: bool = False) -> float:
    """The Frobenius norm of the exact K-FAC matrix."""
    fisher = FisherInformation("kfac", "exact", dropout=dropout)
    for batch in images.split(1000):
        fisher.update(net, batch)
    return fisher.compute()["frobenius_norm"].item()


def summary(name: str, values: Sequence[float]) -> dict[str, float]:
    """The mean over seeds and its standard error, as two columns."""
    return {
        name: float(f"{statistics.fmean(values):.4g}"),
        f"{name} se": float(f"{standard_error(values):.2g}"),
    }
