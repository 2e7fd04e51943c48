"""Default settings. `docs/method.md` gives the measurements behind them."""

# The paper's rule gives 0.01 at ten classes, which is too little to hold tanh nets at high learning rates.
THRESHOLD_FRACTION = 0.04

# Tanh, sigmoid and other activations whose own output is the evidence.
BOUNDED_STRENGTH = 0.2
# The penalty is a sum over neurons. A bounded layer wider than this shares this many neurons' strength.
FULL_STRENGTH_NEURONS = 10
# ReLU, GELU and the like.
UNBOUNDED_STRENGTH = 0.005

# Where centering puts pre-activations. Both choices keep a new network close to linear, however deep it is:
# tanh on its straight part, and ReLU open for five rows in six.
BOUNDED_SPREAD = 0.3
UNBOUNDED_MEAN = 1.0
UNBOUNDED_SPREAD = 1.0

# The longest optimizer step that `StepLimit` lets a neuron take, relative to the length of its weights.
STEP_LIMIT = 0.01


def strength(bounded: bool, neurons: int) -> float:
    """The strength of a layer for which the user gives none."""
    if not bounded:
        return UNBOUNDED_STRENGTH
    return BOUNDED_STRENGTH * min(FULL_STRENGTH_NEURONS / neurons, 1)
