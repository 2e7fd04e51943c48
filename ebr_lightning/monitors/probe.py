"""Measures the health of a model's hidden layers while someone else runs it."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ebr_kernels import Squash, neuron_statistics
from ebr_lightning._core.isolation import uncompiled
from ebr_lightning._core.private import DisableTorchFunction, without_dispatch_modes
from ebr_lightning.metrics import neurons
from ebr_lightning.metrics.base import AdditiveMetric
from ebr_lightning.monitors.diagnosis import Diagnosis, LayerHealth
from ebr_lightning.options import Settings
from ebr_lightning.tracing import Layers, Listener, Masks, Site, Tap, Tracer, Verdict, Watcher
from ebr_lightning.tracing.masks import mask_holder, mask_obstacles, rows_of
from ebr_lightning.tracing.plan import FEEDS_FROZEN, GATE, NOT_LAYERS, OUTPUT
from ebr_lightning.tracing.watcher import Activate

# Counts the batches in which the model ran at all.
_RAN = "ran"


class Probe(Listener):
    """Sums statistics of each hidden activation's input and output. The options are `HealthMonitor`'s."""

    sees_no_grad = True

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
        self.tracer = Tracer(model, self, layers)
        self._mask = mask
        self._unseen = dict(self.tracer.unreachable)
        self._totals = _Totals(sync_on_compute=sync_ranks)

    @contextlib.contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """Adds the forward passes inside to the sums."""
        try:
            self.tracer.set_masks(None if self._mask is None else self._mask(batch))
            # One eager batch now and then costs far less than compiling the model a second time.
            with uncompiled(), self.tracer, self.tracer.watching():
                yield
            self._add_layers()
        finally:
            self.tracer.set_masks(None)
            self.tracer.rewind()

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

    def activation(
        self, watcher: Watcher, site: Site, source: Tap | None, z: Tensor, activate: Activate
    ) -> tuple[Any, Any]:
        """Keeps the statistics of `z` and of the output or, if the mask is not known yet, copies of both."""
        if not (source is None or source.selected or site.host.selected) or not z.numel():
            return activate(z), None
        must_wait = source is None and self.tracer.masks_differ
        mask = mask_holder(source, site.host).mask
        before = z.detach().clone() if must_wait else _input_statistics(site, z, mask)
        y = output = activate(z)
        if site.kind.name == "topk":
            y = torch.zeros_like(z).scatter(site.axes[0], output[1], output[0].detach())  # type: ignore[arg-type]
        if not isinstance(y, Tensor) or y.shape != z.shape:
            return output, "its output has another shape than its input"
        after = y.detach().clone() if must_wait else _statistics(site, y, mask, neurons.IDENTITY)
        return output, (must_wait, before, after)

    def _add_layers(self) -> None:
        plan, tape = self.tracer.plan(), self.tracer.watcher.tape
        self._unseen |= plan.unseen
        calls = []
        for call in tape.calls:
            verdict = plan.verdicts.get(call.index)
            if verdict is None or not verdict.is_selected:
                continue
            # The whole model may be frozen, so a frozen network counts as further weights here.
            if verdict.reason not in (None, FEEDS_FROZEN):
                if _is_worth_naming(verdict):
                    self._unseen[verdict.name] = verdict.reason
            elif isinstance(call.kept, str):
                self._unseen[verdict.name] = call.kept
            elif call.kept is not None:
                calls.append((verdict, call))
        terms: dict[str, Tensor] = {}
        obstacles = mask_obstacles([(verdict, call.shape) for verdict, call in calls])
        for (verdict, call), obstacle in zip(calls, obstacles, strict=True):
            site, (must_wait, before, after) = verdict.site, call.kept
            if obstacle is not None:
                self._unseen[verdict.name] = obstacle
                continue
            if must_wait:
                mask = mask_holder(verdict.source, site.host).mask
                before, after = (
                    _input_statistics(site, before, mask),
                    _statistics(site, after, mask, neurons.IDENTITY),
                )
            sums = torch.stack([before, after])
            # The key is all that another rank learns of a layer that it did not run.
            key = json.dumps([verdict.name, site.kind.name, site.kind.bounded, site.kind.radial])
            if (width := terms.get(key, self._totals.sums.get(key, sums)).shape[-1]) != site.width:
                raise verdict.changed_width(width)
            terms[key] = terms[key] + sums if key in terms else sums
        if plan.sources or tape.calls:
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


class _Totals(AdditiveMetric):
    def update(self, terms: dict[str, Tensor]) -> None:
        self.accumulate(terms)

    def compute(self) -> dict[str, Tensor]:
        return dict(self.sums)


def _is_worth_naming(verdict: Verdict) -> bool:
    """No one takes a model's last output for a hidden layer, but another head or a gate may pass for one."""
    return verdict.reason not in NOT_LAYERS or (verdict.reason in (OUTPUT, GATE) and verdict.precedes_weights)


def _input_statistics(site: Site, z: Tensor, mask: Tensor | None) -> Tensor:
    # A bounded activation's evidence is its output, scaled to [-1, 1].
    return _statistics(
        site, z, mask, site.kind.squash, neurons.SATURATION_THRESHOLD if site.kind.bounded else None
    )


def _statistics(
    site: Site, x: Tensor, mask: Tensor | None, squash: Squash, limit: float | None = None
) -> Tensor:
    # Selective checkpointing would store these results, and replay them in place of the model's own.
    with DisableTorchFunction(), without_dispatch_modes():
        x, neuron_dim, rows = rows_of(x.detach(), site.axes, mask)  # type: ignore[arg-type]
        return neuron_statistics(x, neuron_dim, squash, limit, rows)
