"""Trains one deep, narrow network three ways: as it is, with the penalty, and with the recipe.

python -m examples.deep_net [--data FASHION_MNIST_FOLDER] [--seeds N]
"""

import argparse
import logging
import sys
import warnings
from pathlib import Path
from statistics import mean

import lightning as L
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from benchmarks.harness.datasets import DatasetError, load_idx_folder
from ebr_lightning import CenteringCallback, EBRCallback, FisherMonitor, HealthMonitor, diagnose, write_report

DEPTH = 30

# The name, the colour, and a function that makes the callbacks.
RUNS = [
    ("nothing", "#c2571a", list),
    ("penalty", "#6fb0e0", lambda: [EBRCallback(verbose=False)]),
    ("recipe", "#14518a", lambda: [EBRCallback(verbose=False), CenteringCallback()]),
]


class DeepNet(L.LightningModule):
    """An ordinary module: it knows nothing of the regularizer."""

    def __init__(self, features: int, depth: int, width: int, activation: nn.Module) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(size, width) for size in [features] + [width] * (depth - 1))
        self.activation = activation
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = self.activation(layer(x))
        return self.head(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3, fused=True)


def load(folder: Path | None) -> tuple[TensorDataset, TensorDataset]:
    """The training and the test set, with pixels in [-1, 1]."""
    if folder is not None:
        x, y, test_x, test_y = load_idx_folder(folder)
        return TensorDataset(x.flatten(1), y), TensorDataset(test_x.flatten(1), test_y)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    x, is_test = pixels.float() / 8 - 1, torch.arange(len(labels)) % 5 == 0
    return TensorDataset(x[~is_test], labels[~is_test]), TensorDataset(x[is_test], labels[is_test])


def main(data: Path | None, seeds: int, out: Path) -> None:
    train, test = load(data)
    test_x, test_y = test.tensors
    activation, width, batch_size, steps = (nn.ReLU(), 10, 1000, 3000) if data else (nn.Tanh(), 32, 128, 2500)
    # All epochs in one, for one progress bar. The tensors are indexed once a batch, not once a sample.
    order = RandomSampler(train, num_samples=steps * batch_size)
    loader = DataLoader(train, batch_size=None, sampler=BatchSampler(order, batch_size, drop_last=False))

    runs, rows = {}, []
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), width_ratios=(1, 2), layout="constrained")
    for name, colour, callbacks in RUNS:
        accuracy, one_sided = [], []
        for seed in range(seeds):
            print(f"{name}, seed {seed}")
            torch.manual_seed(seed)
            model = DeepNet(test_x.shape[1], DEPTH, width, activation)
            health, fisher = HealthMonitor(every_n_steps=25), FisherMonitor(every_n_steps=100)
            trainer = L.Trainer(
                callbacks=[health, fisher, *callbacks()],
                max_epochs=1,
                devices=1,
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=sys.stdout.isatty(),
            )
            trainer.fit(model, loader)

            diagnosis = diagnose(model, [test.tensors], verbose=False)
            accuracy.append((model(test_x).argmax(1) == test_y).float().mean().item())
            one_sided.append(diagnosis.total("one_sided"))
            print(f"  Test accuracy {accuracy[-1]:.1%}. {diagnosis.verdict}")
            runs.setdefault(name, [health, fisher, diagnosis])
            curve = 100 * health.history.series("one_sided")
            right.plot(health.history.steps, curve, color=colour, label=None if seed else name)
        left.bar_label(left.bar(name, 100 * mean(accuracy), color=colour), fmt="%.1f%%")
        rows.append(f"{name:<12}{mean(accuracy):>14.1%}{mean(one_sided):>20.1%}")

    print(f"\n{DEPTH} x {width} {type(activation).__name__}, mean of {seeds} seed(s)")
    print(f"{'test accuracy':>26}{'one-sided neurons':>20}", *rows, sep="\n")
    left.set(ylabel="test accuracy (%)", ylim=(0, 105))
    right.set(xlabel="step", ylabel="one-sided neurons (%)", ylim=(-2, 102))
    right.legend()
    report = write_report(out / "deep_net.html", runs)
    figure.savefig(out / "deep_net.png", dpi=120)
    print(f"\nSaved {out / 'deep_net.png'} and {report}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder; by default, scikit-learn's digits")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("outputs"))
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be 1 or more")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec)")
    try:
        main(**vars(arguments))
    except DatasetError as error:
        parser.error(str(error))
