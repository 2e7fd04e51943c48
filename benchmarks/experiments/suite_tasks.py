"""The suite's tasks and methods. Seed counts are what one CPU core can afford; `--seeds` raises them."""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.harness.spec import Method, Task


class Row(NamedTuple):
    task: Task
    seeds: int = 6
    methods: tuple[str, ...] | None = None


RECIPE = Method(penalty={}, center=True, limit_steps=True)

METHODS = {
    "none": Method(),
    "defaults": Method(penalty={}),
    "recipe": RECIPE,
    "BatchNorm": Method(batch_norm=True),
    "ReDo": Method(redo=True),
}

_RELU = Task(activation="relu", init="default")
_WIDE_RELU = replace(_RELU, widths=(128,) * 4, epochs=20)
_DEEP = Task(init="default", epochs=20)
_DIGITS = Task(dataset="digits", init="default", label_noise=0.0, batch_size=128, epochs=150)
_NOISY = "tanh 512-256-128-64-32, 40% wrong labels"

HARD = {
    "tanh x5": Row(Task()),
    "tanh x30": Row(Task(widths=(10,) * 30)),
    "tanh x50": Row(Task(widths=(10,) * 50)),
    "tanh x20, default init": Row(Task(widths=(10,) * 20, init="default")),
    "tanh x30, default init": Row(Task(widths=(10,) * 30, init="default")),
    "tanh x15, lr 0.01": Row(Task(widths=(10,) * 15, learning_rate=0.01)),
    "tanh x5, SGD lr 1": Row(Task(optimizer="sgd", learning_rate=1.0)),
    "tanh x5, weights x5": Row(Task(gain=5.0)),
    "ReLU x5, default init": Row(_RELU),
    "ReLU x20, default init": Row(replace(_RELU, widths=(10,) * 20)),
    "ReLU x30, default init": Row(replace(_RELU, widths=(10,) * 30)),
    "ReLU x30, He init": Row(replace(_RELU, widths=(10,) * 30, init="he")),
    "ReLU 4 x 128, lr 0.03": Row(replace(_WIDE_RELU, learning_rate=0.03), seeds=4),
    "ReLU 4 x 128, lr 0.1": Row(replace(_WIDE_RELU, learning_rate=0.1), seeds=4),
    "tanh 30 x 32, default init": Row(replace(_DEEP, widths=(32,) * 30), seeds=3),
    "ReLU 20 x 64, default init": Row(replace(_DEEP, widths=(64,) * 20, activation="relu"), seeds=3),
    "digits, tanh 24 x 20": Row(replace(_DIGITS, widths=(20,) * 24), seeds=4),
    "digits, GELU 20 x 24": Row(replace(_DIGITS, widths=(24,) * 20, activation="gelu"), seeds=4),
    "digits, ReLU 24 x 48": Row(replace(_DIGITS, widths=(48,) * 24, activation="relu"), seeds=4),
    _NOISY: Row(Task(widths=(512, 256, 128, 64, 32), label_noise=0.4, epochs=100), seeds=1),
}

# A decaying learning rate steadies the last step's score, so that a harm of 0.01 shows in a few seeds.
_CLEAN = Task(stacked=False, decay=True, init="default", label_noise=0.0, batch_size=128, epochs=3)
_SMALL_BATCH = replace(_CLEAN, widths=(128, 128), batch_size=32, epochs=2)
_REGRESSION = replace(_CLEAN, model="regression", widths=(128, 128))
_PLAIN = ("none", "defaults", "recipe")
_WITH_BATCH_NORM = (*_PLAIN, "BatchNorm")

ORDINARY = {
    "CNN 16-32-64": Row(
        replace(_CLEAN, model="cnn", activation="relu", widths=(16, 32, 64)), 3, _WITH_BATCH_NORM
    ),
    "transformer, 2 layers": Row(
        replace(_CLEAN, model="transformer", activation="gelu", widths=(32, 128)), 2, _PLAIN
    ),
    "regression, ReLU 2 x 128": Row(replace(_REGRESSION, activation="relu"), 3, _WITH_BATCH_NORM),
    "regression, tanh 2 x 128": Row(_REGRESSION, 3, _WITH_BATCH_NORM),
    "batch 32, ReLU 2 x 128": Row(replace(_SMALL_BATCH, activation="relu"), 3, _WITH_BATCH_NORM),
    "batch 32, tanh 2 x 128": Row(_SMALL_BATCH, 3, _WITH_BATCH_NORM),
    "clean labels, tanh 512-256-128-64-32": Row(
        Task(widths=(512, 256, 128, 64, 32), label_noise=0.0, decay=True, epochs=15), 2, _WITH_BATCH_NORM
    ),
    # Centering would discard what the model has learned, so the recipe does not apply.
    "fine-tuning DINOv2-small": Row(
        replace(
            _CLEAN,
            model="pretrained",
            activation="gelu",
            learning_rate=1e-5,
            batch_size=32,
            epochs=1,
            samples=(2400, 2000),
        ),
        seeds=3,
        methods=("none", "defaults"),
    ),
}

_SMALL_TARGETS = replace(_CLEAN, model="scalar", dataset="small-targets", widths=(64, 64), epochs=25)
_PINN = replace(_CLEAN, model="pinn", dataset="poisson", widths=(32,) * 3, learning_rate=0.003, epochs=5)
_PRECISE = replace(_SMALL_TARGETS, dataset="unit-targets", widths=(32,) * 6, learning_rate=0.005)

# Ordinary tasks too, but judged by their squared error, as R² would round to 1.
SMALL_LOSSES = {
    "small targets, ReLU 2 x 64": Row(replace(_SMALL_TARGETS, activation="relu"), 3, _PLAIN),
    "small targets, tanh 2 x 64": Row(_SMALL_TARGETS, 3, _PLAIN),
    "PINN, tanh 3 x 32": Row(_PINN, 3, _PLAIN),
    "L1, tanh 6 x 32": Row(replace(_PRECISE, model="median"), 4, _PLAIN),
    "likelihood, tanh 6 x 32": Row(replace(_PRECISE, model="gaussian"), 4, _PLAIN),
    "L1, tanh 16 x 32": Row(replace(_PRECISE, model="median", widths=(32,) * 16), 4, _PLAIN),
}

NOISY_METHODS = {
    "none": METHODS["none"],
    "noisy-label recipe": Method(
        penalty={"threshold_fraction": 0.1, "strength": 5.0, "mode": "min", "revive": False}
    ),
    "dropout 0.5": Method(dropout=0.5),
    "weight decay 1": Method(weight_decay=1.0),
    "early stopping": Method(early_stopping=True),
}

ABLATIONS = {
    "none": METHODS["none"],
    "threshold 0.01": Method(penalty={"threshold_fraction": 0.01}),
    "defaults": METHODS["defaults"],
    "centering": Method(center=True),
    "step limit": Method(limit_steps=True),
    "both": replace(RECIPE, penalty=None),
    "recipe": RECIPE,
    "BatchNorm": METHODS["BatchNorm"],
    "BatchNorm, step limit": Method(batch_norm=True, limit_steps=True),
}
_ABLATED = ("tanh x15, lr 0.01", "ReLU x30, default init", "ReLU 4 x 128, lr 0.1")

PARTS = {
    "hard": (HARD, METHODS),
    "ordinary": (ORDINARY, METHODS),
    "small-loss": (SMALL_LOSSES, METHODS),
    "noisy": ({_NOISY: HARD[_NOISY]}, NOISY_METHODS),
    "ablation": ({name: HARD[name]._replace(seeds=3) for name in _ABLATED}, ABLATIONS),
}
