"""Makes the default strength follow the task: the size of its loss, and how much its network needs help.

The penalty also pulls on healthy neurons, which costs a precise fit. So it backs off while the shortfall is
small, and returns when that grows. A layer that has lost neurons keeps strength until most are back.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ebr_lightning._core.ranks import gathered
from ebr_lightning.regularizer.measurement import Health, Measurement, Sample
from ebr_lightning.regularizer.order import Order
from ebr_lightning.regularizer.table import Layer

# Makes the factor about 1 for cross-entropy, early in training.
GAIN = 2.0

# How fast the factor falls once the gradient has fallen below its peak. In proportion to the gradient, the
# penalty would stay as large a part of it as ever, and a regression would never get precise.
RETREAT = 2

# The need is a factor that grows while the net lacks evidence. Once it has enough, the need falls by this
# ratio at each measurement, down to the least.
NEED_STEP, LEAST_NEED = 2**0.5, 2**-10


class Regime(NamedTuple):
    """How the need behaves in one kind of layer."""

    tolerance: float
    """The need rises at a mean shortfall above this, and falls at one below half of it."""
    first_need: float
    most_need: float = 1
    rise: float = NEED_STEP


# A tanh net that fits well has many neurons with little evidence, but it can collapse within a few steps.
BOUNDED = Regime(tolerance=0.5, first_need=1)
# A ReLU without evidence is lost, but a strong start would cost precision.
UNBOUNDED = Regime(tolerance=0.1, first_need=LEAST_NEED)
# The penalty turns a ReLU off for some rows. Over many layers, that loses much of what tells the rows apart.
DEEP_UNBOUNDED = UNBOUNDED._replace(tolerance=0.3)
# At too high a learning rate, neurons keep dying, and one that comes back late can blow the net up. A strong
# penalty from the start keeps them alive. Adam bears that, as its steps do not grow with the gradient.
DYING = UNBOUNDED._replace(most_need=64, rise=16)
# A net is dying if its first two updates kill this share of the neurons. Adam's first steps are full-sized,
# whereas SGD kills so quickly only where it is about to diverge.
MASS_DEATH, FIRST_UPDATES = 0.2, 2

# A layer keeps the peak's strength times this power of its share of lost neurons. A precise fit often needs
# a fifth of its neurons off, and a lower power would fight that.
HOLD_POWER = 4

# A net with more layers than this is deep. Bounded layers can then saturate and collapse with no shortfall to
# warn of it. So the deeper and the narrower such a net is, the less it backs off.
SAFE_DEPTH, SAFE_WIDTH = 10, 32

# Each measurement waits for the GPU. The interval is a prime, so that losses that take turns all get theirs.
_FIRST_STEPS, _INTERVAL = 16, 13
# One odd batch moves the size by this ratio at most.
_MAX_CHANGE = 4.0

# For each layer's label, the fields of a `Sample`. They are plain lists, so that a checkpoint can hold them.
Reading = dict[str, list[float]]


class _Estimate(NamedTuple):
    size: float = 0.0
    """The length of the loss's gradient, summed over rows and smoothed over steps."""
    peak: float = 0.0
    """The largest size so far. It is 0 in a first guess, which the next regular reading replaces."""
    need: float = 1.0
    lost: float = 0.0
    rows: float = 0.0

    def updated(self, sample: Sample, is_dying: bool) -> "_Estimate":
        size, shortfall, lost, rows, is_bounded, depth = sample
        unbounded = DEEP_UNBOUNDED if depth > SAFE_DEPTH else DYING if is_dying else UNBOUNDED
        regime = BOUNDED if is_bounded else unbounded
        shortfall /= regime.tolerance
        if self.size and self.peak:  # go halfway, on a logarithmic scale
            size = self.size * min(max(math.sqrt(size / self.size), 1 / _MAX_CHANGE), _MAX_CHANGE)
        need = self.need if self.peak else regime.first_need
        need *= regime.rise if shortfall > 1 else 1 / NEED_STEP if shortfall < 0.5 else 1
        need = min(max(need, LEAST_NEED), regime.most_need)
        return _Estimate(size, max(size, self.peak), need, lost, rows)

    def deaths(self, sample: Sample) -> float:
        """The share of neurons lost since. With fewer rows, a sparse layer only seems to have lost more."""
        return sample.lost - self.lost if sample.rows >= self.rows else 0.0


class TaskScale:
    """A factor for each layer's default strength, from the backward passes of earlier steps."""

    def __init__(self) -> None:
        self.revision = 0
        """Rises whenever the factors may have changed."""
        self.has_sgd = False
        """Whether it is known that SGD trains the model, and so that `DYING` would be too strong."""
        self._steps = 0
        self._estimates: dict[str, _Estimate] = {}
        self._has_no_task = False
        self._early_deaths: list[float] = []
        """The share of the neurons that each of the first updates killed."""
        self._measurements: list[Measurement] = []
        self._readings: list[Reading] | None = None
        """Of the steps since the last update. None if no regular measurement was due in them."""
        self._met: set[Layer] = set()
        self._has_newcomer = False

    @property
    def has_news(self) -> bool:
        """Whether to `update`."""
        return self._readings is not None or bool(self._measurements)

    @property
    def _is_dying(self) -> bool:
        return not self.has_sgd and max(itertools.accumulate(self._early_deaths), default=0) > MASS_DEATH

    def factor(self, layer: Layer, depth: int) -> float:
        """It is 0 until a gradient has been seen: too strong a first step would spoil Adam's moments.

        `depth` is 0 for a layer that is not running here. One that runs for the first time is measured next.
        """
        size, peak, need, lost, _ = self._estimates.get(layer.label, _Estimate())
        if not size:
            if depth and layer not in self._met:
                self._met.add(layer)
                self._has_newcomer = True
            return float(self._has_no_task)
        if layer.is_bounded and depth > SAFE_DEPTH:
            need **= (SAFE_DEPTH / depth * min(layer.width / SAFE_WIDTH, 1)) ** 2
        peak = peak or size
        return GAIN * max(size * (size / peak) ** RETREAT * need, peak * lost**HOLD_POWER)

    def advance(self) -> bool:
        """Counts a penalty, on every rank alike. Returns whether to `measure` it."""
        is_regular = self._steps < _FIRST_STEPS or self._steps % _INTERVAL == 0
        self._steps += 1
        if is_regular and self._readings is None:
            self._readings = []
        is_due, self._has_newcomer = is_regular or self._has_newcomer, False
        return is_due

    def measure(self, penalty: Tensor, health: Health, order: Order) -> Measurement:
        """Starts to listen to the backward pass that `penalty` will be part of."""
        self._measurements.append(Measurement(penalty, health, order, self._has_no_task))
        return self._measurements[-1]

    def update(self, is_synced: bool) -> None:
        """Takes in what was measured. With `is_synced`, all ranks must call this."""
        if self._readings is None:
            # Other ranks may not have met the newcomer, so they cannot be asked.
            self._estimates, self._measurements = self._with_first_guesses(), []
            self.revision += 1
            return
        readings = self._collected()
        self._readings, self._measurements = None, []
        if is_synced:
            readings = [each for theirs in gathered(readings) for each in theirs]
        samples = _averaged(readings)
        deaths = [old.deaths(samples[label]) for label, old in self._estimates.items() if label in samples]
        if deaths and len(self._early_deaths) < FIRST_UPDATES:
            self._early_deaths.append(statistics.fmean(deaths))
        for label, sample in samples.items():
            self._estimates[label] = self._estimates.get(label, _Estimate()).updated(sample, self._is_dying)
        if readings:  # if the penalty goes to backward alone, there is nothing to be in proportion to
            self._has_no_task = not self._estimates
            self.revision += 1

    def state_dict(self) -> dict[str, Any]:
        is_regular = self._readings is not None
        estimates = self._estimates if is_regular else self._with_first_guesses()
        return {
            "steps": self._steps,
            "estimates": {label: list(each) for label, each in estimates.items()},
            "has_no_task": self._has_no_task,
            "early_deaths": self._early_deaths.copy(),
            "readings": self._collected() if is_regular else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps, self._has_no_task = state["steps"], state["has_no_task"]
        self._estimates = {label: _Estimate(*each) for label, each in state["estimates"].items()}
        self._early_deaths = list(state["early_deaths"])
        self._readings, self._measurements = state["readings"], []
        self._met.clear()
        self.revision += 1

    def _collected(self) -> list[Reading]:
        readings = [measurement.reading() for measurement in self._measurements]
        plain = [{label: [*each[label]] for label in each} for each in readings if each is not None]
        return [*(self._readings or ()), *plain]

    def _with_first_guesses(self) -> dict[str, _Estimate]:
        samples = _averaged(self._collected())
        guesses = {label: _Estimate().updated(each, self._is_dying) for label, each in samples.items()}
        return {label: guess._replace(peak=0.0) for label, guess in guesses.items()} | self._estimates


def _averaged(readings: list[Reading]) -> dict[str, Sample]:
    found = defaultdict(list)
    for reading in readings:
        for label, fields in reading.items():
            found[label].append(fields)
    return {
        label: Sample._make(map(statistics.fmean, zip(*each, strict=True))) for label, each in found.items()
    }
