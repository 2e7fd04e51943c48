"""Measures the health of a model's hidden layers while someone else runs it."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ebr_kernels import neuron_statistics
from ebr_lightning._core.isolation import uncompiled
from ebr_lightning._core.private import Convolution, DisableTorchFunction, without_dispatch_modes
from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.metrics import neurons
from ebr_lightning.monitors.diagnosis import Diagnosis
from ebr_lightning.monitors.sample import Seen, sampled_rows, variance_between_samples
from ebr_lightning.monitors.totals import Totals
from ebr_lightning.options import THRESHOLD_FRACTION, Options
from ebr_lightning.tracing import Call, Listener, Plan, Site, Tap, Tracer, Verdict, Watcher
from ebr_lightning.tracing.dataflow import FEEDS_FROZEN, GATE, OUTPUT
from ebr_lightning.tracing.listener import Activate
from ebr_lightning.tracing.masks import UNMASKED, mask_for, mask_obstacles, mask_of, rows_of
from ebr_lightning.tracing.plan import NOT_LAYERS
from ebr_lightning.tracing.tape import Weights


class Probe(Listener):
    """Sums statistics of each hidden activation's input and output.

    Of `options` it reads `layers`, `mask`, `threshold_fraction` and `sync_ranks`.
    """

    sees_no_grad = True

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self._options = model, options
        self.tracer = Tracer(model, self, options.layers, mask=options.mask)
        self._totals = Totals()
        self._wants_rows = True
        """Whether this pass is sampled. That is settled beforehand, so that its layers are treated alike."""

    @contextlib.contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """Adds the forward passes inside to the sums."""
        self._wants_rows = self._totals.wants_rows
        try:
            self.tracer.set_batch(batch)
            # One eager batch now and then costs far less than compiling the model a second time.
            with uncompiled(), self.tracer, self.tracer.watching():
                yield
            self._add_layers()
        finally:
            self.tracer.rewind()

    def diagnosis(self, loss: float | None = None) -> Diagnosis | None:
        """Uses up the sums. None if the model did not run. With `sync_ranks`, every rank must call this."""
        totals, self._totals = self._totals, Totals()
        threshold_fraction = self._options.threshold_fraction or THRESHOLD_FRACTION
        return totals.diagnosis(threshold_fraction, loss, self._options.sync_ranks and is_distributed())

    def activation(
        self, watcher: Watcher, site: Site, source: Tap | None, z: Tensor, activate: Activate
    ) -> tuple[Any, Any]:
        """Keeps what is `Seen` of `z` and of the output, or else the reason why that cannot be done."""
        if not (source is None or source.selected or site.host.selected) or not z.numel():
            return activate(z), None
        # Where layers with masks of their own meet, only the plan can tell whose mask applies. Both tensors
        # are then kept whole until the pass is over.
        must_wait = source is None and self.tracer.masks_differ
        mask = mask_for(watcher, source, site, z.shape)
        before = z.detach().clone() if must_wait else self._see(site, z, mask, is_input=True)
        y = output = activate(z)
        if site.kind.name == "topk":  # It returns only the winners. The other neurons' output is zero.
            y = torch.zeros_like(z).scatter(site.axes[0], output[1], output[0].detach())  # type: ignore[arg-type]
        if not isinstance(y, Tensor) or y.shape != z.shape:
            return output, "its output has another shape than its input"
        after = y.detach().clone() if must_wait else self._see(site, y, mask, is_input=False)
        return output, (before, after)

    def _add_layers(self) -> None:
        """After a pass, the plan tells which of its activations were layers."""
        plan, tape, totals = self.tracer.plan(), self.tracer.watcher.tape, self._totals
        totals.has_run |= bool(plan.sources or tape.calls)
        totals.unseen |= {**self.tracer.unreachable, **plan.unseen}
        calls = []
        for call in tape.calls:
            verdict = plan.verdicts.get(call.index)
            if verdict is None or not verdict.is_selected:
                continue
            # The whole model may be frozen, so a frozen network counts as further weights here.
            if verdict.reason not in (None, FEEDS_FROZEN):
                if _is_worth_naming(verdict):
                    totals.unseen[verdict.name] = verdict.reason
            elif isinstance(call.kept, str):
                totals.unseen[verdict.name] = call.kept
            elif call.kept is not None:
                calls.append((verdict, call))
        self._add_calls(calls, plan)

    def _add_calls(self, calls: list[tuple[Verdict, Call]], plan: Plan) -> None:
        measured = {}
        for (verdict, call), obstacle in zip(calls, mask_obstacles(calls), strict=True):
            if obstacle in (None, UNMASKED):
                measured[call.index] = verdict, call
            else:
                self._totals.unseen[verdict.name] = obstacle
        entrances, shared_inputs, feeders = _entrances(plan), set(), _feeders(plan, measured)
        for verdict, call in measured.values():
            before, after = call.kept
            if isinstance(before, Tensor):
                site, mask = verdict.site, mask_of(verdict, call)
                before, after = self._see(site, before, mask, True), self._see(site, after, mask, False)
            reads_data = call.index in entrances[call.index]
            if reads_data and _is_shared_grid(verdict, before):
                shared_inputs.add(call.index)
            # Behind an input that all samples share, such as a grid of coordinates, positions are the data.
            if entrances[call.index] <= shared_inputs:
                before = before._replace(variance=None)
            follows = tuple(measured[at][0].name for at in feeders[call.index])
            self._totals.add(verdict, before, after, reads_data=reads_data, follows=follows)

    def _see(self, site: Site, x: Tensor, mask: Tensor | None, is_input: bool) -> Seen:
        # A bounded activation's evidence is its output scaled to [-1, 1], so saturation shows in that too.
        squash = site.kind.squash if is_input else neurons.IDENTITY
        limit = neurons.SATURATION_THRESHOLD if is_input and site.kind.bounded else None
        # Selective checkpointing would store these results, and replay them in place of the model's own.
        with DisableTorchFunction(), without_dispatch_modes():
            x, neuron_dim, rows = rows_of(x.detach(), site.axes, mask)  # type: ignore[arg-type]
            sums = neuron_statistics(x, neuron_dim, squash, limit, rows)
            if not self._wants_rows:
                return Seen(sums)
            is_comparable = is_input and rows is None  # A mask leaves samples with different positions.
            variance = variance_between_samples(x.movedim(neuron_dim, -1)) if is_comparable else None
            return Seen(sums, sampled_rows(x, neuron_dim, rows), variance)


def _entrances(plan: Plan) -> list[frozenset[int]]:
    """For each entry: the first activation or embedding on each path that leads to it from the batch."""
    entrances: list[frozenset[int]] = []
    for at, (step, parents) in enumerate(plan.entries):
        earlier = frozenset[int]().union(*(entrances[parent] for parent in parents))
        module = step.owner.module if isinstance(step, Weights) and step.owner else None
        is_entrance = isinstance(step, Site) or isinstance(module, nn.Embedding | nn.EmbeddingBag)
        entrances.append(frozenset([at]) if is_entrance and not earlier else earlier)
    return entrances


def _feeders(plan: Plan, measured: Collection[int]) -> dict[int, list[int]]:
    """For each measured entry: the nearest measured ones before it. A residual network gives a chain."""
    reached: list[int] = []  # For each entry, the measured ones up to it, as a set of bits.
    feeders: dict[int, list[int]] = {at: [] for at in measured}
    for at, (_, parents) in enumerate(plan.entries):
        earlier = 0
        for parent in parents:
            earlier |= reached[parent]
        reached.append(earlier | 1 << at if at in feeders else earlier)
        while earlier and at in feeders:
            feeders[at].insert(0, latest := earlier.bit_length() - 1)
            earlier &= ~reached[latest]
    return feeders


def _is_shared_grid(verdict: Verdict, seen: Seen) -> bool:
    """Whether the rows differ by position alone. In a convolution, its padding would explain that."""
    if seen.rows is None or seen.variance is None or isinstance(verdict.source.module, Convolution):
        return False
    return bool(seen.variance == 0 and seen.rows.diff(dim=0).any())


def _is_worth_naming(verdict: Verdict) -> bool:
    """Whether a user may expect it among the layers: a gate or an early head, but never the last output."""
    return verdict.reason not in NOT_LAYERS or (verdict.reason in (OUTPUT, GATE) and verdict.precedes_weights)
