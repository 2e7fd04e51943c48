"""Measures the health of a model's hidden layers while someone else runs it."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ebr_kernels import Squash
from ebr_kernels.statistics import neuron_statistics
from ebr_lightning._core.isolation import uncompiled
from ebr_lightning.metrics import neurons
from ebr_lightning.metrics.base import AdditiveMetric
from ebr_lightning.monitors.diagnosis import Diagnosis, LayerHealth
from ebr_lightning.regularizer.checks import check_masks
from ebr_lightning.regularizer.layers import Spec
from ebr_lightning.regularizer.log import Call
from ebr_lightning.settings import Settings
from ebr_lightning.tracing import (
    HiddenTest,
    Layers,
    Listener,
    Masks,
    Node,
    Site,
    Tap,
    Tracer,
    in_backward,
    node_of,
)
from ebr_lightning.tracing.graph import activated
from ebr_lightning.tracing.selection import is_named_exactly

# Counts the batches in which the model ran at all.
_RAN = "ran"


class Probe(Listener):
    """Sums statistics of each hidden activation's input and output. The options are `HealthMonitor`'s."""

    def __init__(
        self,
        model: nn.Module,
        layers: Layers | None,
        mask: Callable[[Any], Masks] | None,
        threshold_fraction: float,
        sync_ranks: bool,
    ) -> None:
        self._rule = Settings(threshold_fraction=threshold_fraction).rule(
            bounded=False, radial=False, neurons=1
        )
        self._tracer = Tracer(model, self, layers)
        self._mask = mask
        self._layers = layers
        self._unseen = self._tracer.unreachable
        self._totals = _Totals(sync_on_compute=sync_ranks)
        self._calls: list[Call] = []
        self._sources: list[tuple[Tap, Node | None]] = []
        self._current: Call | None = None
        self._outputs: set[tuple] = set()
        self._activating: set[Tap] = set()
        self._checked: set[Tap] = set()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Enough for a backward pass, in which checkpointing must recompute just what ran the first time."""
        if self._tracer in Tracer.attached:
            yield
            return
        # One eager batch now and then costs far less than compiling the model a second time.
        with uncompiled(), self._tracer:
            yield

    @contextlib.contextmanager
    def watching(self, batch: Any, survey: bool = False) -> Iterator[None]:
        """Adds the forward passes inside to the sums.

        With `survey` it only reads their graph, which tells later passes that have none what the outputs are.
        """
        self._tracer.set_masks(None if self._mask is None else self._mask(batch))
        try:
            with self.attached(), self._tracer.watching_functions():
                yield
            self._note_missed_activations()
            if survey:
                self._note_outputs()
            else:
                self._add_hidden_calls()
        finally:
            self._calls, self._sources, self._current = [], [], None
            self._tracer.set_masks(None)
            self._tracer.rewind()

    def diagnosis(self) -> Diagnosis | None:
        """Uses up the sums. None if the model did not run. With `sync_ranks`, every rank must call this."""
        self._totals.update({})
        sums = self._totals.compute()
        self._totals.reset()
        if sums.pop(_RAN, None) is None:
            return None
        diagnosis = Diagnosis(self._summarize(sums), self._rule.threshold_fraction, dict(self._unseen))
        if not sums:
            advice = (
                "Found no hidden activation to measure. Name an output activation exactly in `layers` to "
                "include it, or declare a custom one with register_activation."
            )
            raise RuntimeError("\n".join([advice, *diagnosis.omissions()]))
        return diagnosis

    def after_source(self, source: Tap, output: Tensor) -> None:
        if not in_backward():
            self._sources.append((source, output.grad_fn))

    def before_activation(self, site: Site, z: Tensor) -> None:
        self._current = None
        self._activating.add(site.source)
        if in_backward() or not site.selected or not z.numel():
            return
        if torch._C._are_functorch_transforms_active():
            self._unseen[site.name] = "it runs inside a torch.func transform"
            return
        call = self._current = Call(site)
        call.shape, call.sources_before = z.shape, len(self._sources)
        # A bounded activation's evidence is its output, scaled to [-1, 1].
        limit = neurons.SATURATION_THRESHOLD if site.kind.bounded else None
        call.sums = _statistics(site, z, site.kind.squash, limit)

    def after_activation(self, site: Site, y: Tensor) -> None:
        call, self._current = self._current, None
        if call is None or call.sums is None:
            return
        if y.shape != call.shape:
            self._unseen[site.name] = "its output has another shape than its input"
            return
        call.sums = torch.stack([call.sums, _statistics(site, y, neurons.IDENTITY, None)])
        call.node = node_of(y)
        self._calls.append(call)

    def _note_missed_activations(self) -> None:
        """Those that show in the graph though the tracer did not see them, as inside TorchScript."""
        new = {tap for tap, node in self._sources if node is not None} - self._checked
        self._checked |= new
        if quiet := {tap for tap in new - self._activating if tap.selected}:
            missed = quiet & activated(self._sources, {call.node for call in self._calls})
            for name in sorted(tap.name for tap in missed):
                self._unseen[name] = "its activation runs where it cannot be watched"

    def _note_outputs(self) -> None:
        hidden = {call.key for call in self._hidden_calls()}
        for call in self._calls:
            # By their order alone, all of a model's heads but the last would pass for hidden layers.
            if call.key not in hidden and call.sources_before < len(self._sources):
                self._outputs.add(call.key)
                self._unseen[call.site.name] = "it is an output"

    def _hidden_calls(self) -> list[Call]:
        is_hidden = _FeedsAnyLayer(self._sources)
        return [
            call
            for call in self._calls
            if is_named_exactly(call.site, self._layers)
            or (call.key not in self._outputs and is_hidden(call.site.source, call.node, call.sources_before))
        ]

    def _add_hidden_calls(self) -> None:
        calls = [
            (Spec(call.site.name, call.site.kind.name, call.width, self._rule), call)
            for call in self._hidden_calls()
        ]
        check_masks(calls)
        terms: dict[str, Tensor] = {}
        for spec, call in calls:
            assert call.sums is not None
            # The key is all that another rank learns of a layer that it did not run.
            key = json.dumps([spec.name, spec.activation, call.site.kind.bounded, call.site.kind.radial])
            earlier = terms.get(key, self._totals.sums.get(key, call.sums))
            spec._replace(width=earlier.shape[-1]).check_width(call)
            terms[key] = terms[key] + call.sums if key in terms else call.sums
        if self._sources or self._calls:
            terms[_RAN] = next(iter(terms.values()), torch.empty(0)).new_ones((), dtype=torch.int64)
        self._totals.update(terms)

    def _summarize(self, sums: dict[str, Tensor]) -> list[LayerHealth]:
        """Layers that are alike go through the formulas together, so that depth costs little."""
        described = {key: json.loads(key) for key in sums}
        uses = Counter(name for name, *_ in described.values())
        groups: dict[tuple, list[str]] = {}
        for key, (_, _, bounded, radial) in described.items():
            groups.setdefault((sums[key].shape[-1], bounded, radial), []).append(key)
        found = {}
        for (width, bounded, radial), keys in groups.items():
            inputs, outputs = torch.stack([sums[key].cpu() for key in keys], 2)
            evidence = neurons.evidence(inputs, radial)
            per_neuron = (
                None if radial else neurons.one_sided(inputs),
                neurons.dead(outputs),
                neurons.dormant(outputs, neurons.DORMANCY_THRESHOLD),
                neurons.saturation(inputs) if bounded and not radial else None,
                neurons.under(evidence, self._rule.threshold_fraction),
                evidence,
            )
            means = [[None] * len(keys) if each is None else each.mean(1).tolist() for each in per_neuron]
            quantiles = evidence.quantile(evidence.new_tensor([0.1, 0.5, 0.9]), 1).T.tolist()
            for key, rows, spread, *values in zip(
                keys, inputs[2, :, 0].tolist(), quantiles, *means, strict=True
            ):
                name, activation, *_ = described[key]
                name = name if uses[name] == 1 else f"{name} ({activation})"
                if rows:  # else all were masked
                    found[key] = LayerHealth._make(
                        [name, activation, width, int(rows), *values, tuple(spread)]
                    )
        return [found[key] for key in sums if key in found]


class _FeedsAnyLayer(HiddenTest):
    """The regularizer takes a frozen network for part of the loss. Here the whole model may be frozen."""

    def _continues(self, tap: Tap, network: str) -> bool:
        return True


class _Totals(AdditiveMetric):
    def update(self, terms: dict[str, Tensor]) -> None:
        self.accumulate(terms)

    def compute(self) -> dict[str, Tensor]:
        return dict(self.sums)


def _statistics(site: Site, x: Tensor, squash: Squash, limit: float | None) -> Tensor:
    # Selective checkpointing would store these results, and replay them in place of the model's own.
    with _disable_current_modes():
        return neuron_statistics(x, site.neuron_dim, squash, limit, site.row_mask(x))
