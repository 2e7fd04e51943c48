"""Default settings. `docs/method.md` gives the measurements behind them."""

THRESHOLD_FRACTION = 0.01

# Tanh, sigmoid and other activations whose own output is the evidence.
BOUNDED_STRENGTH = 0.1
# ReLU, GELU and the like.
UNBOUNDED_STRENGTH = 0.03
