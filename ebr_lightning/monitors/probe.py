"""Measures the health of a model's hidden layers while someone else runs it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ebr_kernels import neuron_statistics
from ebr_lightning._core.isolation import uncompiled
from ebr_lightning._core.private import DisableTorchFunction, without_dispatch_modes
from ebr_lightning.metrics import neurons
from ebr_lightning.monitors.diagnosis import Diagnosis
from ebr_lightning.monitors.sample import sample_of
from ebr_lightning.monitors.totals import Seen, Totals
from ebr_lightning.tracing import Layers, Listener, Masks, Site, Tap, Tracer, Verdict, Watcher
from ebr_lightning.tracing.dataflow import FEEDS_FROZEN, GATE, OUTPUT
from ebr_lightning.tracing.masks import UNMASKED, mask_for, mask_obstacles, mask_of, rows_of
from ebr_lightning.tracing.plan import NOT_LAYERS
from ebr_lightning.tracing.watcher import Activate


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
        self.model, self._threshold_fraction = model, threshold_fraction
        self.tracer = Tracer(model, self, layers, mask=mask)
        self._unseen = dict(self.tracer.unreachable)
        self._totals = Totals(threshold_fraction, sync_ranks)

    @contextlib.contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        """Adds the forward passes inside to the sums."""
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
        if loss is not None:
            self._totals.add_mean("loss", [loss])
        layers, means = self._totals.take()
        if "layers" not in means:
            return None
        loss = means["loss"][0] if "loss" in means else None
        diagnosis = Diagnosis(layers, self._threshold_fraction, dict(self._unseen), loss)
        if not means["layers"][0]:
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
        mask = mask_for(source, site)
        before = z.detach().clone() if must_wait else self._see(site, z, mask, is_input=True)
        y = output = activate(z)
        if site.kind.name == "topk":
            y = torch.zeros_like(z).scatter(site.axes[0], output[1], output[0].detach())  # type: ignore[arg-type]
        if not isinstance(y, Tensor) or y.shape != z.shape:
            return output, "its output has another shape than its input"
        after = y.detach().clone() if must_wait else self._see(site, y, mask, is_input=False)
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
        seen = []
        obstacles = mask_obstacles(calls)
        for (verdict, call), obstacle in zip(calls, obstacles, strict=True):
            site, (must_wait, before, after) = verdict.site, call.kept
            if obstacle not in (None, UNMASKED):
                self._unseen[verdict.name] = obstacle
                continue
            if must_wait:
                mask = mask_of(verdict, call)
                before, after = self._see(site, before, mask, True), self._see(site, after, mask, False)
            seen.append((verdict, before, after))
        self._totals.add_layers(seen)
        if plan.sources or tape.calls:
            self._totals.add_mean("layers", [len(seen)])

    def _see(self, site: Site, x: Tensor, mask: Tensor | None, is_input: bool) -> Seen:
        # A bounded activation's evidence is its output, scaled to [-1, 1].
        squash = site.kind.squash if is_input else neurons.IDENTITY
        limit = neurons.SATURATION_THRESHOLD if is_input and site.kind.bounded else None
        # Selective checkpointing would store these results, and replay them in place of the model's own.
        with DisableTorchFunction(), without_dispatch_modes():
            x, neuron_dim, rows = rows_of(x.detach(), site.axes, mask)  # type: ignore[arg-type]
            sample = sample_of(x, neuron_dim, rows, is_input) if self._totals.wants_rows else None
            return Seen(neuron_statistics(x, neuron_dim, squash, limit, rows), sample)


def _is_worth_naming(verdict: Verdict) -> bool:
    """No one takes a model's last output for a hidden layer, but another head or a gate may pass for one."""
    return verdict.reason not in NOT_LAYERS or (verdict.reason in (OUTPUT, GATE) and verdict.precedes_weights)
