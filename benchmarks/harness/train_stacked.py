"""Trains all seeds of an MLP task at once. The tests hold it equal to training each through `EBRCallback`."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn
from tqdm import trange

from benchmarks.harness import redo
from benchmarks.harness.data import Batches
from benchmarks.harness.datasets import Splits
from benchmarks.harness.models import build
from benchmarks.harness.spec import TRAIN_SAMPLE, Measurement, Method, Task, make_optimizer
from benchmarks.harness.stacked import StackedMLP, cross_entropies
from benchmarks.harness.stacked_penalty import DefaultPenalties
from ebr_lightning import StepLimit, center_hyperplanes, evidence_penalty

_PATIENCE = 10
_SATURATED = 0.9


class StackedRun:
    """One task under one method, for several seeds."""

    def __init__(
        self, task: Task, method: Method, data: Splits, seeds: Sequence[int], bfloat16: bool
    ) -> None:
        self.task, self.method, self.seeds, self.bfloat16 = task, method, seeds, bfloat16
        images, labels = data.train_images.flatten(1), data.train_labels
        cut = len(images) * 9 // 10 if method.early_stopping else len(images)
        self.first_batch = next(iter(Batches(images[:cut], labels[:cut], task.batch_size)))[0]
        images = images.bfloat16() if bfloat16 else images
        self.batches = Batches(images[:cut], labels[:cut], task.batch_size)
        self.train_sample = images[:cut][:TRAIN_SAMPLE], labels[:cut][:TRAIN_SAMPLE]
        self.held_out = images[cut:], labels[cut:]
        self.test_set = data.test_images.flatten(1).to(images.dtype), data.test_labels
        self.model = self._new_model(seeds)
        self.optimizer, self.schedule = make_optimizer(self.model, task, method, len(self.batches))
        self.default_penalties = DefaultPenalties(
            len(seeds), task.activation == "tanh", 0, **method.penalty or {}
        )
        if method.limit_steps:
            StepLimit(self.model, self.optimizer)

    def train(self, every_epoch: bool = False) -> list[Measurement]:
        """Measurements after the last epoch, or the best one under early stopping, or each one."""
        if self.method.early_stopping:
            return self._train_to_best_epoch()
        epochs = itertools.chain([0], self._epochs())
        return [
            row
            for epoch in epochs
            if every_epoch or epoch == self.task.epochs
            for row in self._measure(epoch)
        ]

    def _train_to_best_epoch(self) -> list[Measurement]:
        best: dict[int, tuple[float, Measurement]] = {}
        for epoch in self._epochs():
            for row, score in zip(
                self._measure(epoch), self._evaluate(*self.held_out)[1].tolist(), strict=True
            ):
                best_score, best_row = best.get(row.seed, (-1.0, row))
                if score > best_score and epoch - best_row.epoch <= _PATIENCE:
                    best[row.seed] = score, row
            if all(epoch - row.epoch >= _PATIENCE for _, row in best.values()):
                break
        return [row for _, row in best.values()]

    def _new_model(self, seeds: Sequence[int]) -> StackedMLP:
        features, device = self.first_batch.shape[1], self.first_batch.device
        nets = [build(self.task, self.method, features, seed).to(self.first_batch) for seed in seeds]
        if self.method.center:
            for net in nets:
                center_hyperplanes(net, self.first_batch)
        return StackedMLP(nets, self.task, self.method, self.bfloat16).to(device, self.first_batch.dtype)

    def _epochs(self) -> Iterator[int]:
        step, steps = 0, self.task.epochs * len(self.batches)
        for epoch in trange(1, self.task.epochs + 1, leave=False, unit="epoch", disable=None):
            self.model.train()
            for inputs, labels in self.batches:
                logits, pre_activations = self.model(inputs)
                # A sum over nets gives each the gradient that it would have alone.
                loss = cross_entropies(logits, labels).sum() + self._penalty(pre_activations)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                self.schedule.step()
                step += 1
                # Recycled neurons get a whole interval to recover before the net is judged.
                if self.method.redo and step % redo.INTERVAL == 0 and step + redo.INTERVAL <= steps:
                    self._redo(self._new_model([seed + 1000 * step for seed in self.seeds]), pre_activations)
            yield epoch

    @torch.no_grad()
    def _redo(self, fresh: StackedMLP, pre_activations: list[Tensor]) -> None:
        activities = [self.model.activate(z).abs().mean(1).view(fresh.nets, -1) for z in pre_activations]
        masks = [redo.is_dormant(each) for each in activities]
        new_rows = [
            (layer.weight[mask.flatten()], layer.bias[mask.flatten()])
            for layer, mask in zip(fresh.layers, masks, strict=False)
        ]
        redo.recycle(self.model.layers, masks, new_rows, self.optimizer)

    def _penalty(self, pre_activations: list[Tensor]) -> Tensor | float:
        method, total = self.method, 0.0
        if method.has_default_strength:
            total += self.default_penalties(pre_activations, self.model.last_activation)
        elif method.penalty is not None:
            total += sum(evidence_penalty(z, neuron_dim=0, **method.penalty) for z in pre_activations)
        if method.l1:
            total += method.l1 * sum(layer.weight.abs().sum() for layer in self.model.layers[:-1])
        if method.l2:
            total += method.l2 * sum(layer.weight.square().sum() for layer in self.model.layers[:-1])
        return total

    @torch.no_grad()
    def _measure(self, epoch: int) -> list[Measurement]:
        # Running statistics lag behind the weights, most at high learning rates. BatchNorm gets fresh ones.
        update_bn(self.train_sample[0].split(1000), self.model)
        columns = [*self._evaluate(*self.train_sample)[:2], *self._evaluate(*self.test_set)]
        rows = torch.stack(columns, dim=1).tolist()
        return [Measurement(seed, epoch, *row) for seed, row in zip(self.seeds, rows, strict=True)]

    @torch.no_grad()
    def _evaluate(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each net's loss, accuracy, share of saturated activations and share of one-sided neurons."""
        self.model.eval()
        logits, saturated, lowest, highest = [], [], [], []
        for batch in inputs.split(1000):
            batch_logits, pre_activations = self.model(batch)
            logits.append(batch_logits)
            by_net = [z.unflatten(0, (self.model.nets, -1)) for z in pre_activations]
            bound = torch.tensor(_SATURATED).atanh().item()
            saturated.append(sum(z.abs().sub_(bound).sign_().clamp_min_(0).sum((1, 2)) for z in by_net))
            lowest.append(torch.cat([z.amin(2) for z in by_net], dim=1))
            highest.append(torch.cat([z.amax(2) for z in by_net], dim=1))
        all_logits = torch.cat(logits, dim=2)
        two_sided = (torch.stack(lowest).amin(0) < 0) & (torch.stack(highest).amax(0) > 0)
        return (
            cross_entropies(all_logits, labels),
            (all_logits.mT.contiguous().argmax(2) == labels).to(all_logits.dtype).mean(1),
            sum(saturated) / (len(inputs) * sum(self.task.widths)),
            1 - two_sided.to(all_logits.dtype).mean(1),
        )
