"""Gives each layer the strength in effect: its own, times the schedule's and the task's factors."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ebr_kernels import Pool
from ebr_kernels.memo import Memo
from ebr_lightning._core.checks import check_number
from ebr_lightning.options import Options
from ebr_lightning.regularizer.choice import Choice
from ebr_lightning.regularizer.measurement import Health
from ebr_lightning.regularizer.recorder import on_gradient
from ebr_lightning.regularizer.strength import TaskScale
from ebr_lightning.regularizer.table import Layer
from ebr_lightning.tracing import Call, Tracer

_GAUGED_ACTIVATIONS = 256  # a compiled graph measures the gradient of only its last so many


class _Weighted(NamedTuple):
    """A choice's layers at the strengths of one revision of the `TaskScale`."""

    revision: int
    pool: Pool
    factor: float
    """On the whole pool, so that it need not be built again while all layers' factors move together."""
    shares: tuple[float, ...]
    """Each layer's factor as a share of that one. The pool has them built in."""
    mean_strength: float


class Weighting:
    """Holds one model's `TaskScale`, and the pools that were built from it."""

    def __init__(self, options: Options, tracer: Tracer, device: torch.device) -> None:
        self._options, self._tracer, self.task = options, tracer, TaskScale()
        changes = (options.overrides or {}).values()
        self._follows_task = any(options.overridden(each).strength is None for each in ({}, *changes))
        if self._follows_task:
            self._place_gauge(device)
        self._pools: Memo[tuple[Choice, int | None], _Weighted] = Memo()
        self._last_step: int | None = None
        self.strength: float | None = None
        """In the last pool, on average over its layers."""

    def scheduled(self, step: int | None) -> float:
        """The schedule's factor."""
        if self._options.schedule is None:
            return 1.0
        if step is None:
            raise TypeError("The `schedule` option needs the step: call penalty(step=...).")
        return check_number(f"schedule({step})", float(self._options.schedule(step)), allow_zero=True)

    def update(self, step: int | None, is_synced: bool) -> None:
        """Takes in what was measured, if a new step has begun. With `is_synced`, all ranks must call it."""
        if step is None or step != self._last_step:
            self._last_step = step
            if self.task.has_news:
                self.task.update(is_synced)

    def pool(self, choice: Choice, layers: Sequence[Layer], scheduled: float) -> tuple[Pool, float]:
        """What the kernels take, and the factor on its penalty.

        `layers` are the choice's own or, with several ranks, those of all ranks. That list only ever grows,
        so its length tells which it is.
        """
        key = choice, None if layers is choice.inputs.layers else len(layers)
        weighted = self._pools.get(key)
        if weighted is None or weighted.revision != self.task.revision:
            weighted = self._pools[key] = self._weighted(choice, layers, weighted)
        self.strength = weighted.mean_strength * scheduled
        return weighted.pool, weighted.factor * scheduled * self._options.every_n_steps

    def advance(self) -> bool:
        """Counts a penalty, on every rank alike. Returns whether to `measure` it."""
        return self._follows_task and self.task.advance()

    def measure(self, penalty: Tensor, health: Health, choice: Choice, calls: Sequence[Call]) -> None:
        """Has the backward pass that `penalty` joins report the size of the loss's gradient."""
        measurement = self.task.measure(penalty, health, choice.order)
        nodes = self._tracer.watcher.tape.nodes()
        for position, _, layer, _ in choice.picks:
            call = calls[position]
            on_gradient(call.kept, nodes.get(call.index), measurement.listener(layer, position))
        self._place_gauge(penalty.device)

    def state_dict(self) -> dict[str, Any]:
        return {"task": self.task.state_dict(), "last_step": self._last_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.task.load_state_dict(state["task"])
        self._last_step = state["last_step"]

    def _weighted(self, choice: Choice, layers: Sequence[Layer], earlier: _Weighted | None) -> _Weighted:
        depths = choice.order.depths
        bases = {layer: layer.strength_at(depths[layer]) for layer in layers}
        factors = {
            each: self.task.factor(each, depths[each]) if each.follows_task else 1.0 for each in layers
        }
        largest = max(factors.values(), default=0.0)
        shares = tuple(factor / largest if largest else 1.0 for factor in factors.values())
        if earlier is not None and earlier.shares == shares:
            pool = earlier.pool
        else:
            rules = [
                layer.rule._replace(strength=bases[layer] * share)
                for layer, share in zip(layers, shares, strict=True)
            ]
            parts = choice.inputs.parts({layer: at for at, layer in enumerate(layers)})
            pool = Pool(rules, [layer.width for layer in layers], parts)
        strengths = [bases[layer] * factors[layer] for layer in choice.inputs.layers or layers]
        return _Weighted(self.task.revision, pool, largest, shares, statistics.fmean(strengths or [0]))

    def _place_gauge(self, device: torch.device) -> None:
        """On another device than the model, the gauge would keep a compiled graph from being a CUDA graph."""
        device, gauge = torch.device("cpu") if device.type == "meta" else device, self._tracer.gauge
        if gauge is None or gauge.device != device:
            self._tracer.gauge = torch.zeros(
                _GAUGED_ACTIVATIONS, dtype=torch.float32, device=device, requires_grad=True
            )
