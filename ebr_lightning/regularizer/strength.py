"""Makes the default strength follow the task, so that the size of the loss does not matter.

The value of a loss says little, as it may hold a constant or cross zero. Its gradient does not have that
problem, so that is what is measured: where it enters the last penalized layers, and so before any penalty
has been added to it.
"""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ebr_lightning._core.ranks import gathered

# Makes the factor about 1 for cross-entropy, early in training.
GAIN = 2.0

# How fast the factor falls once the gradient has fallen below its peak. In proportion to the gradient, the
# penalty would stay as large a part of it as ever, and a regression would never get precise.
RETREAT = 2

# Each measurement waits for the GPU. The interval is a prime, so that losses that take turns all get theirs.
_FIRST_STEPS, _INTERVAL = 16, 13
# One odd batch moves the estimate by this ratio at most.
_MAX_CHANGE = 4.0


class LastLayer(NamedTuple):
    """A penalized call that no other one follows."""

    on_gradient: Callable[[Callable[[Tensor], None]], None]
    """Arranges for its argument to be called with the summed magnitudes of the output's gradient."""
    width: int
    fed_by: Iterable[str]
    """The layers that it is computed from, and its own."""


class TaskScale:
    """A factor for each layer's default strength, from the backward passes of earlier steps."""

    def __init__(self) -> None:
        self.revision = 0
        """Rises whenever the factors may have changed."""
        self._steps = 0
        self._sizes: dict[str, tuple[float, float]] = {}
        """The length of the loss's gradient, summed over rows: smoothed, and the peak of that."""
        self._has_no_task = False
        self._measurements: list[_Measurement] = []
        self._readings: list[dict[str, float]] | None = None
        """Of the steps since the last update. None if none of them was due."""

    @property
    def has_news(self) -> bool:
        """Whether to `update`. The same on every rank."""
        return self._readings is not None

    def factor(self, layer: str) -> float:
        """It is 0 until a gradient has been seen: too strong a first step would spoil Adam's moments."""
        size, peak = self._sizes.get(layer, (0.0, 0.0))
        return GAIN * size * (size / peak) ** RETREAT if size else float(self._has_no_task)

    def advance(self) -> bool:
        """Counts a penalty, on every rank alike. Returns whether to `measure` it."""
        is_due = self._steps < _FIRST_STEPS or self._steps % _INTERVAL == 0
        self._steps += 1
        if is_due and self._readings is None:
            self._readings = []
        return is_due

    def measure(self, penalty: Tensor, last_layers: list[LastLayer]) -> None:
        """Listens to the backward pass that `penalty` will be part of."""
        self._measurements.append(_Measurement(penalty, last_layers))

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
            (size, peak), new = self._sizes.get(layer, (0.0, 0.0)), statistics.fmean(sizes)
            # Halfway on a logarithmic scale.
            size = size * min(max(math.sqrt(new / size), 1 / _MAX_CHANGE), _MAX_CHANGE) if size else new
            self._sizes[layer] = size, max(size, peak)
        if readings:  # if the penalty goes to backward alone, there is nothing to be in proportion to
            self._has_no_task = not self._sizes
            self.revision += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "sizes": {layer: list(pair) for layer, pair in self._sizes.items()},
            "has_no_task": self._has_no_task,
            "readings": None if self._readings is None else self._collected(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps, self._has_no_task = state["steps"], state["has_no_task"]
        self._sizes = {layer: (size, peak) for layer, (size, peak) in state["sizes"].items()}
        self._readings, self._measurements = state["readings"], []
        self.revision += 1

    def _collected(self) -> list[dict[str, float]]:
        readings = [measurement.reading() for measurement in self._measurements]
        return [*(self._readings or ()), *(each for each in readings if each is not None)]


class _Measurement:
    """Of one backward pass. It holds a few numbers, and no graph."""

    def __init__(self, penalty: Tensor, last_layers: list[LastLayer]) -> None:
        self._layers = [(last.width, last.fed_by) for last in last_layers]
        self._totals: dict[int, Tensor] = {}
        self._weight: Tensor | None = None
        for at, last in enumerate(last_layers):
            last.on_gradient(functools.partial(self._totals.__setitem__, at))
        penalty.register_hook(self._note_weight)

    def reading(self) -> dict[str, float] | None:
        """By layer. None if backward did not run, or overflowed."""
        # Loss scaling and accumulation multiply the penalty's own gradient by the same number as the loss's.
        weight = 0.0 if self._weight is None else abs(self._weight.item())
        sizes: dict[str, float] = defaultdict(float)
        for at, total in self._totals.items() if weight else ():
            width, fed_by = self._layers[at]
            size = total.item() / weight / math.sqrt(width)
            for layer in fed_by:
                sizes[layer] += size
        return dict(sizes) if weight and all(map(math.isfinite, (weight, *sizes.values()))) else None

    def _note_weight(self, gradient: Tensor) -> None:
        self._weight = gradient.detach().clone()
