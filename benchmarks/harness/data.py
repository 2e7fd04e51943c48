"""A task's data. Noise and batch order are the same for every method and seed; a seed sets the weights."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.harness.datasets import Splits
from benchmarks.harness.spec import Task

CLASSES = 10


def prepare(splits: Splits, task: Task, validation: bool = False) -> Splits:
    """Adds the task's noise. With `validation`, the training set's last sixth replaces the test set."""
    images, labels, test_images, test_labels = splits
    if validation:
        cut = len(images) * 5 // 6
        images, labels, test_images, test_labels = images[:cut], labels[:cut], images[cut:], labels[cut:]
    train, test = task.samples or (None, None)
    images, labels, test_images, test_labels = (
        images[:train],
        labels[:train],
        test_images[:test],
        test_labels[:test],
    )

    if labels.is_floating_point():
        return Splits(images, labels, test_images, test_labels)

    generator = torch.Generator().manual_seed(0)
    changed = torch.randperm(len(labels), generator=generator)[: round(task.label_noise * len(labels))]
    labels = labels.clone()
    labels[changed] = (
        labels[changed] + torch.randint(1, CLASSES, changed.shape, generator=generator)
    ) % CLASSES
    if task.input_noise:
        images, test_images = (
            torch.randn(each.shape, generator=generator).mul_(task.input_noise).add_(each)
            for each in (images, test_images)
        )
    if task.model == "regression":  # predict an image's lower half from its upper half
        halves = [half.flatten(1) for each in (images, test_images) for half in each.chunk(2, dim=-2)]
        return Splits(*halves)
    return Splits(images, labels, test_images, test_labels)


class Batches:
    """Shuffled batches, in a new order at each pass."""

    def __init__(self, inputs: Tensor, targets: Tensor, size: int) -> None:
        self.inputs, self.targets, self.size = inputs, targets, size
        self._generator = torch.Generator().manual_seed(1)

    def __len__(self) -> int:
        return math.ceil(len(self.inputs) / self.size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self.inputs), generator=self._generator).to(self.inputs.device)
        for rows in order.split(self.size):
            yield self.inputs.index_select(0, rows), self.targets[rows]
