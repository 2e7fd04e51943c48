"""What the two dropout experiments share: their options, data and training."""

import argparse
import statistics
from collections.abc import Iterable, Sequence

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from benchmarks.harness.data import Batches
from benchmarks.harness.datasets import DatasetError, Splits, load_idx_folder
from benchmarks.harness.flags import experiment_parser, positive
from benchmarks.harness.results import standard_error
from benchmarks.harness.spec import Method, Task
from benchmarks.harness.train_lightning import run_trainer
from ebr_lightning.metrics import FisherInformation


def start(description: str | None, epochs: int) -> tuple[argparse.Namespace, Splits]:
    parser = experiment_parser(description)
    parser.add_argument("--epochs", type=positive, default=epochs)
    parser.set_defaults(seeds=3)
    options = parser.parse_args()
    if options.quick:
        options.seeds = options.epochs = 1
    torch.set_num_threads(1)
    try:
        return options, load_idx_folder(options.data)
    except DatasetError as error:
        parser.error(str(error))


def fit(
    net: nn.Module, task: Task, images: Tensor, labels: Tensor, callbacks: Iterable[Callback] = ()
) -> None:
    run_trainer(net, task, Method(), Batches(images, labels, task.batch_size), callbacks)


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
