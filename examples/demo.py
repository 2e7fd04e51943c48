"""An ordinary network learns one task after another. Without help, it soon stops learning.

    python -m examples.demo [--tasks N] [--seed N]

Each task is to learn new random labels for the same handwritten digits, so all tasks are equally hard.
"""

import argparse
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import lightning as L
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

from ebr_lightning import EBRCallback, diagnose

IMAGES, BATCH_SIZE, EPOCHS_PER_TASK, WIDTH = 256, 32, 50, 100

# The name, the colour, whether the net has LayerNorm, and the callback's options if it is used.
RUNS = [
    ("nothing", "#c2571a", False, None),
    ("LayerNorm", "#7a7a7a", True, None),
    ("EBRCallback()", "#6fb0e0", False, {}),
    ("continual setting", "#14518a", False, {"strength": 0.3, "threshold_fraction": 0.07}),
]


class Net(L.LightningModule):
    """It knows nothing of the regularizer. It notes its accuracy on each batch before learning from it."""

    def __init__(self, layer_norm: bool) -> None:
        super().__init__()
        norm = nn.LayerNorm if layer_norm else nn.Identity
        self.layers = nn.Sequential()
        for inputs in (64, WIDTH):
            self.layers.extend([nn.Linear(inputs, WIDTH), norm(WIDTH), nn.ReLU()])
        self.layers.append(nn.Linear(WIDTH, 10))
        self.accuracies: list[float] = []

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        logits = self(x)
        self.accuracies.append((logits.argmax(1) == y).float().mean().item())
        return nn.functional.cross_entropy(logits, y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.003, fused=True)


def batches(images: Tensor, tasks: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    for _ in range(tasks):
        labels = torch.randint(10, (len(images),), generator=generator)
        for _ in range(EPOCHS_PER_TASK):
            for rows in torch.randperm(len(images), generator=generator).split(BATCH_SIZE):
                yield images[rows], labels[rows]


def main(tasks: int, seed: int, out: Path) -> None:
    images = torch.tensor(load_digits().data[:IMAGES], dtype=torch.float32) / 16
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    print(f"Accuracy while learning each of {tasks} tasks, for a ReLU net of 2 x {WIDTH}:")
    print(f"{'first task':>38}{'last task':>12}{'one-sided neurons':>20}")
    for name, colour, layer_norm, options in RUNS:
        torch.manual_seed(seed)
        model = Net(layer_norm)
        trainer = L.Trainer(
            callbacks=[] if options is None else [EBRCallback(verbose=False, **options)],
            accelerator="cpu",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        if sys.stdout.isatty():
            print(f"{name:<26}training...", end="\r", flush=True)
        trainer.fit(model, batches(images, tasks, seed))
        curve = torch.tensor(model.accuracies).view(tasks, -1).mean(1)
        one_sided = diagnose(model, [images], verbose=False).total("one_sided")
        print(f"{name:<26}{curve[0]:>12.0%}{curve[-1]:>12.0%}{one_sided:>20.0%}", flush=True)
        axes.plot(range(1, tasks + 1), 100 * curve, color=colour, linewidth=2, label=name)

    axes.set(xlabel="Task (new random labels each time)", ylabel="Accuracy while learning (%)", ylim=(0, 100))
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, reverse=True)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "demo.png", dpi=110)
    print(f"Saved {out / 'demo.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("outputs"), help="folder for the plot")
    arguments = parser.parse_args()
    if arguments.tasks < 1:
        parser.error("--tasks must be 1 or more")
    # The net is too small to gain from more threads, or from a GPU.
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", ".*(LeafSpec|GPU available but not used)")
    main(**vars(arguments))
