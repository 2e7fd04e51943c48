"""Four streams of tasks, after Dohare et al. (Nature, 2024) and Kumar et al. (arXiv 2308.11958).

A stream yields each task's inputs and targets in the order of training. Its generator decides all of it.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from benchmarks.harness.data import CLASSES
from benchmarks.harness.datasets import Splits

BATCH_SIZE = 16

Stream = Iterator[tuple[Tensor, Tensor]]

_MEMORISED_IMAGES = 128
_VIEWS = 16
_SLOW_BITS, _FAST_BITS, _TEACHER_UNITS, _STEPS_BETWEEN_FLIPS = 15, 5, 100, 100


@dataclass(frozen=True)
class Problem:
    """A stream and the network that learns it.

    Args:
        stream: Takes the data, the rows in a task, and a generator.
        widths: An MLP's inputs, hidden widths and outputs; or a CNN's channels, hidden width and outputs.
        rates: The middle of the learning rates that are tried, for each optimizer.
    """

    stream: Callable[[Splits, int, Generator], Stream] = field(repr=False)
    widths: tuple[int, ...]
    tasks: int
    steps: int
    rates: dict[str, float] = field(repr=False)
    convolutional: bool = False

    def network(self, layer_norm: bool, seed: int) -> nn.Sequential:
        torch.manual_seed(seed)
        if not self.convolutional:
            return mlp(self.widths, layer_norm)
        first, second, *dense = self.widths
        net = nn.Sequential()
        for layer in (nn.Conv2d(1, first, 5, stride=3), nn.Conv2d(first, second, 2, stride=2)):
            # One group is LayerNorm over channels and positions, with a gain for each channel.
            net.extend([layer, *[nn.GroupNorm(1, layer.out_channels)] * layer_norm, nn.ReLU()])
        return net.extend([nn.Flatten(), *mlp((4 * second, *dense), layer_norm)])


def mlp(widths: tuple[int, ...], layer_norm: bool) -> nn.Sequential:
    net = nn.Sequential()
    for inputs, width in itertools.pairwise(widths[:-1]):
        net.extend([nn.Linear(inputs, width), *[nn.LayerNorm(width)] * layer_norm, nn.ReLU()])
    return net.append(nn.Linear(*widths[-2:]))


def permuted(data: Splits, rows: int, generator: Generator) -> Stream:
    """Each task shuffles the pixels anew."""
    while True:
        images, labels = _sample(data, rows, 10, generator)
        yield images.flatten(1)[:, torch.randperm(100, generator=generator)], labels


def relabelled(data: Splits, rows: int, generator: Generator) -> Stream:
    """Each task gives the same few images new random labels, and passes over them many times."""
    images = _sample(data, _MEMORISED_IMAGES, 10, generator)[0].flatten(1)
    while True:
        passes = [torch.randperm(len(images), generator=generator) for _ in range(0, rows, len(images))]
        order = torch.cat(passes)[:rows]
        yield images[order], torch.randint(CLASSES, (len(images),), generator=generator)[order]


def class_incremental(data: Splits, rows: int, generator: Generator) -> Stream:
    """Each task brings ten new classes: the garments in a new view, turned, mirrored or inverted."""
    for task, view in enumerate(torch.randperm(_VIEWS, generator=generator).tolist()):
        images, labels = _sample(data, rows, 14, generator)
        images = images.rot90(view % 4, (2, 3))
        images = images.mT if view & 4 else images
        yield 1 - images if view & 8 else images, labels + CLASSES * task


def drifting(_: Splits, rows: int, generator: Generator) -> Stream:
    """A fixed teacher of threshold units reads 20 bits. Five are random, and the rest flip one at a time."""

    def bits(*shape: int) -> Tensor:
        return torch.randint(2, shape, generator=generator).float()

    size = _SLOW_BITS + _FAST_BITS
    inner, outer = 2 * bits(size, _TEACHER_UNITS) - 1, 2 * bits(_TEACHER_UNITS, 1) - 1
    # A unit fires when 70% of the bits match the signs of its weights.
    thresholds = 0.7 * size - (inner < 0).sum(0) - 0.5

    def teacher(x: Tensor) -> Tensor:
        return (x @ inner > thresholds).float() @ outer

    spread, mean = torch.std_mean(teacher(bits(4096, size)))
    slow = bits(_SLOW_BITS)
    while True:
        x = bits(rows, size)
        for stretch in x.split(_STEPS_BETWEEN_FLIPS * BATCH_SIZE):
            flipped = torch.randint(_SLOW_BITS, (), generator=generator)
            slow[flipped] = 1 - slow[flipped]
            stretch[:, :_SLOW_BITS] = slow
        yield x, (teacher(x) - mean) / spread


def _sample(data: Splits, rows: int, side: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """Random images as [rows, 1, side, side], with pixels in [0, 1], and their labels."""
    chosen = torch.randint(len(data.train_images), (rows,), generator=generator)
    images = F.interpolate(data.train_images[chosen, None], side, mode="bilinear")
    return (images + 1) / 2, data.train_labels[chosen]


PROBLEMS = {
    "permuted": Problem(permuted, (100, 64, 64, 10), 60, 200, {"Adam": 0.003, "SGD": 0.1}),
    "relabelled": Problem(relabelled, (100, 64, 64, 10), 15, 800, {"Adam": 0.003, "SGD": 0.1}),
    "class-incremental": Problem(
        class_incremental, (16, 32, 32, 150), 15, 250, {"Adam": 0.003, "SGD": 0.1}, convolutional=True
    ),
    "drifting": Problem(drifting, (20, 16, 16, 1), 25, 400, {"Adam": 0.01, "SGD": 0.05}),
}
