"""The methods, and the search that chooses each one's setting."""

from collections.abc import Callable, Sequence

from benchmarks.experiments.plasticity import remedies
from benchmarks.experiments.plasticity.learner import Method

OPTIMIZERS = ("Adam", "SGD")

# The setting that the method card advises. It is the same on every problem.
CONTINUAL_STRENGTH = 0.3
CONTINUAL = "EBR, continual"

# A learning rate and a knob.
Setting = tuple[float, float]

_KNOBS = [float(f"{digit}e{power}") for power in range(-6, 2) for digit in (1, 3)]


def _both(knob: float) -> dict[str, float]:
    return dict.fromkeys(OPTIMIZERS, knob)


METHODS = {
    "nothing": Method(),
    "weight decay": Method(remedy=remedies.WeightDecay, knob={"Adam": 0.1, "SGD": 0.001}),
    "L2 Init": Method(remedy=remedies.L2Init, knob=_both(0.003)),
    "shrink and perturb": Method(remedy=remedies.ShrinkAndPerturb, knob=_both(0.03)),
    "ReDo": Method(remedy=remedies.ReDo, knob=_both(0.03)),
    "continual backprop": Method(remedy=remedies.ContinualBackprop, knob=_both(0.0003)),
    "LayerNorm": Method(layer_norm=True),
    "LayerNorm, L2 Init": Method(remedy=remedies.L2Init, layer_norm=True, knob=_both(0.003)),
    "EBR, default": Method(remedy=remedies.DefaultPenalty),
    CONTINUAL: Method(remedy=remedies.ContinualPenalty, knob=_both(CONTINUAL_STRENGTH), is_knob_fixed=True),
    "EBR, tuned": Method(remedy=remedies.Penalty, knob=_both(0.1)),
}

# Nothing is tuned on CartPole. ReDo takes its authors' threshold.
CARTPOLE_KNOBS = {
    "nothing": 0.0,
    "ReDo": 0.1,
    "LayerNorm": 0.0,
    "EBR, default": 0.0,
    CONTINUAL: CONTINUAL_STRENGTH,
}


def search(
    method: Method, optimizer: str, middle_rate: float, errors: Callable[[Sequence[Setting]], Sequence[float]]
) -> Setting:
    """The best of three learning rates by three knobs, each about three times the last; or of nine rates.

    A baseline then gets a second grid around that setting, in case it lay on an edge. The penalty does not.
    """
    rates = [float(f"{middle_rate * 10 ** (step / 4):.2g}") for step in range(-8, 9)]
    rate, knob = rates[8], method.knob[optimizer] if method.knob else 0.0
    first = (-2, 0, 2) if knob else range(-4, 5)
    for steps in [first] if issubclass(method.remedy, remedies.DefaultPenalty) else [first, (-2, 0, 2)]:
        knobs = [knob] if method.is_knob_fixed or not knob else _around(_KNOBS, knob, (-1, 0, 1))
        grid = [(each, other) for each in _around(rates, rate, steps) for other in knobs]
        _, (rate, knob) = min(zip(errors(grid), grid, strict=True))
    return rate, knob


def _around(ladder: Sequence[float], value: float, steps: Sequence[int]) -> list[float]:
    return [ladder[ladder.index(value) + step] for step in steps]
