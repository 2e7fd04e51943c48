"""Makes the default strength follow the task, so that the size of the loss does not matter.

The value of a loss says little, as it may hold a constant or cross zero. Its gradient does not have that
problem, so that is what is measured: where it enters the last penalized layers that it reaches, and so before
any penalty has been added to it.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ebr_lightning._core.ranks import gathered
from ebr_lightning.options import UNBOUNDED_STRENGTH, default_strength
from ebr_lightning.regularizer.table import Layer

# Makes the factor about 1 for cross-entropy, early in training.
GAIN = 2.0

# How fast the factor falls once the gradient has fallen below its peak. In proportion to the gradient, the
# penalty would stay as large a part of it as ever, and a regression would never get precise.
RETREAT = 2

# Each measurement waits for the GPU. The interval is a prime, so that losses that take turns all get theirs.
_FIRST_STEPS, _INTERVAL = 16, 13
# One odd batch moves the estimate by this ratio at most.
_MAX_CHANGE = 4.0


# With fewer layers than this, a network of bounded units seldom dies. It fits a smooth function best with
# some hyperplanes outside its data, and a loss such as L1 has a gradient that never falls. So it gets less.
_DEEP = 5
# Its factor also stops rising after so many steps: a likelihood's gradient grows as the fit gets precise.
_EARLY_STEPS = 200

Listener = Callable[[Tensor], None]


class _Size(NamedTuple):
    """The length of the loss's gradient, summed over rows."""

    smoothed: float = 0.0
    peak: float = 0.0
    early_peak: float = 0.0


class TaskScale:
    """A factor for each layer's default strength, from the backward passes of earlier steps."""

    def __init__(self) -> None:
        self.revision = 0
        """Rises whenever the factors may have changed."""
        self._steps = 0
        self._sizes: dict[str, _Size] = {}
        self._has_no_task = False
        self._measurements: list[Measurement] = []
        self._readings: list[dict[str, float]] | None = None
        """Of the steps since the last update. None if none of them was due."""

    @property
    def has_news(self) -> bool:
        """Whether to `update`. The same on every rank."""
        return self._readings is not None

    def factor(self, layer: Layer, depth: int) -> float:
        """It is 0 until a gradient has been seen: too strong a first step would spoil Adam's moments."""
        size, peak, early_peak = self._sizes.get(layer.label, _Size())
        if not size:
            return float(self._has_no_task)
        if layer.is_bounded and depth < _DEEP:
            return GAIN * min(size, early_peak) * (size / peak) ** RETREAT * (depth / _DEEP) ** 4
        factor = GAIN * size * (size / peak) ** RETREAT
        if not layer.is_bounded and depth >= 3 * _DEEP:
            # The rows that each layer shuts out add up with depth, so none gets more than a narrow one does.
            factor *= min(UNBOUNDED_STRENGTH / default_strength(False, layer.width), 1)
        return factor

    def advance(self) -> bool:
        """Counts a penalty, on every rank alike. Returns whether to `measure` it."""
        is_due = self._steps < _FIRST_STEPS or self._steps % _INTERVAL == 0
        self._steps += 1
        if is_due and self._readings is None:
            self._readings = []
        return is_due

    def measure(self, penalty: Tensor, later: Mapping[Layer, frozenset[Layer]]) -> "Measurement":
        """Starts to listen to the backward pass that `penalty` will be part of. See `Choice.later`."""
        self._measurements.append(Measurement(penalty, later, self._has_no_task))
        return self._measurements[-1]

    def update(self, is_synced: bool) -> None:
        """Takes in what was measured. With `is_synced`, all ranks must call this."""
        readings = self._collected()
        self._readings, self._measurements = None, []
        if is_synced:
            readings = [each for theirs in gathered(readings) for each in theirs]
        found = defaultdict(list)
        for reading in readings:
            for layer, size in reading.items():
                found[layer].append(size)
        for layer, sizes in found.items():
            (size, peak, early_peak), new = self._sizes.get(layer, _Size()), statistics.fmean(sizes)
            # Halfway on a logarithmic scale.
            size = size * min(max(math.sqrt(new / size), 1 / _MAX_CHANGE), _MAX_CHANGE) if size else new
            is_early = self._steps <= _EARLY_STEPS or not early_peak
            self._sizes[layer] = _Size(size, max(size, peak), max(size, peak) if is_early else early_peak)
        if readings:  # if the penalty goes to backward alone, there is nothing to be in proportion to
            self._has_no_task = not self._sizes
            self.revision += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "sizes": {layer: list(size) for layer, size in self._sizes.items()},
            "has_no_task": self._has_no_task,
            "readings": None if self._readings is None else self._collected(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps, self._has_no_task = state["steps"], state["has_no_task"]
        self._sizes = {layer: _Size(*size) for layer, size in state["sizes"].items()}
        self._readings, self._measurements = state["readings"], []
        self.revision += 1

    def _collected(self) -> list[dict[str, float]]:
        readings = [measurement.reading() for measurement in self._measurements]
        return [*(self._readings or ()), *(each for each in readings if each is not None)]


class Measurement:
    """Of one backward pass. It holds a few numbers, and no graph."""

    def __init__(self, penalty: Tensor, later: Mapping[Layer, frozenset[Layer]], had_no_task: bool) -> None:
        self._later, self._had_no_task = later, had_no_task
        self._totals: dict[tuple[Layer, int], Tensor] = {}
        self._weight: Tensor | None = None
        penalty.register_hook(self._note_weight)

    def listener(self, layer: Layer, call: int) -> Listener:
        """Takes the summed magnitudes of the gradient of one call's output."""
        return lambda total: self._totals.__setitem__((layer, call), total)

    def reading(self) -> dict[str, float] | None:
        """By layer. Empty if no loss took part, and None if backward did not run, or overflowed."""
        if self._weight is None:
            return None
        device = self._weight.device
        weight, *totals = torch.stack(
            [each.to(device) for each in (self._weight, *self._totals.values())]
        ).tolist()
        if not (weight and all(map(math.isfinite, (weight, *totals)))):
            return None
        own: dict[Layer, float] = defaultdict(float)
        for (layer, _), total in zip(self._totals, totals, strict=True):
            # Loss scaling and accumulation multiply the penalty's own gradient as they do the loss's.
            own[layer] += total / abs(weight) / math.sqrt(layer.width)
        reached = {layer for layer, size in own.items() if size}
        # Later layers' penalties send a gradient too, so only a last layer's proves that there was a loss.
        if all(self._later[layer] for layer in own) and (self._had_no_task or not reached):
            return {}
        last = [layer for layer in own if layer in reached and reached.isdisjoint(self._later[layer])]
        # Each counts for the layers before it, and for any after it that the loss does not reach.
        return {
            layer.label: sum(
                own[each] for each in last if each == layer or each in later or layer in self._later[each]
            )
            for layer, later in self._later.items()
        }

    def _note_weight(self, gradient: Tensor) -> None:
        self._weight = gradient.detach().clone()
