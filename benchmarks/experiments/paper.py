"""The experiments of Nuti, Cross and Rindler (2022), each with a table and a figure.

    python -m benchmarks.experiments.paper [EXPERIMENT ...] [--quick] [--seeds 100 --device cuda]
    python -m benchmarks.experiments.paper depth --dataset mnist --data FOLDER
    python -m benchmarks.experiments.paper wide --dataset cifar10 --data FOLDER  # with CIFAR-10_human.pt

noise (Table 1), learning-rate, variance, depth, neurons, wide (the CIFAR-10 net). The default is all.

The net has five tanh layers of 10, and trains for 50 epochs at batch 1000 with 5% wrong labels. Adam at 0.001
and Glorot weights are our choices, where the paper names none, and so is drawing input noise once for each
image. L1 and L2 weigh the hidden layers' weights by 0.01, and dropout is 0.5 after each hidden layer.

By default the wide net runs on Fashion-MNIST with random wrong labels. For the original, put CIFAR-10
(unpacked; the binary or the Python version) and CIFAR-10N's CIFAR-10_human.pt under one folder. Those loaders
are tested on generated files only.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.experiments.paper_figures import plot_curves, plot_sweep
from benchmarks.harness.results import Grid, cell, final, markdown
from benchmarks.harness.runner import Runner, parser
from benchmarks.harness.spec import Method, Task


def equation_1(strength: float) -> Method:
    """The penalty as the authors ran it."""
    return Method(penalty={"num_classes": 10, "mode": "min", "revive": False, "strength": strength})


METHODS = {
    "none": Method(),
    "L1": Method(l1=0.01),
    "L2": Method(l2=0.01),
    "dropout": Method(dropout=0.5),
    "BatchNorm": Method(batch_norm=True),
    "Eq. 1": equation_1(1.0),
}
_MAIN_METHODS = {name: METHODS[name] for name in ("none", "BatchNorm", "Eq. 1")}

_NOISE_LEVELS = (0, 0.1, 0.25, 0.5, 0.75, 1, 2, 3, 4)
# The validation accuracies of the paper's Table 1.
_TABLE_1 = {
    "L1": (0.80, 0.79, 0.78, 0.75, 0.64, 0.58, 0.24, 0.21, 0.10),
    "L2": (0.84, 0.84, 0.84, 0.83, 0.82, 0.80, 0.70, 0.60, 0.49),
    "dropout": (0.82, 0.82, 0.83, 0.81, 0.80, 0.77, 0.68, 0.58, 0.54),
    "Eq. 1": (0.85, 0.85, 0.85, 0.85, 0.83, 0.82, 0.74, 0.65, 0.55),
}


def noise(runner: Runner, base: Task) -> str:
    tasks = {f"{level:g}": replace(base, input_noise=level) for level in _NOISE_LEVELS}
    grid = _run(runner, "noise", tasks, METHODS, seeds=2)
    plot_sweep(grid, "Standard deviation of input noise", runner.stem.with_suffix(".png"))
    rows = []
    for method in METHODS:
        rows.append([method, *(cell(final(runs[method])) for runs in grid.values())])
        if method in _TABLE_1 and base.dataset == "fashion-mnist":
            rows.append([f"*{method}, paper*", *(f"*{value:.2f}*" for value in _TABLE_1[method])])
    return markdown(["Test accuracy at noise", *grid], rows)


def learning_rate(runner: Runner, base: Task) -> str:
    tasks = {f"{rate:g}": replace(base, optimizer="sgd", learning_rate=rate) for rate in (1.0, 0.0001)}
    grid = _run(runner, "SGD at", tasks, _MAIN_METHODS, seeds=4, every_epoch=True)
    plot_curves(grid, "SGD at {}", ["train_loss", "test_score"], runner.stem.with_suffix(".png"))
    return _table(grid, "Test accuracy at learning rate")


def variance(runner: Runner, base: Task) -> str:
    tasks = {str(factor): replace(base, gain=factor**0.5) for factor in (1, 2, 5, 25)}
    grid = _run(runner, "variance", tasks, _MAIN_METHODS, seeds=4)
    plot_sweep(grid, "Initial variance, relative to Glorot's", runner.stem.with_suffix(".png"))
    return _table(grid, "Test accuracy at variance")


def depth(runner: Runner, base: Task) -> str:
    tasks = {str(layers): replace(base, widths=(10,) * layers) for layers in (5, 10, 20, 30)}
    grid = _run(runner, "depth", tasks, METHODS, seeds=6)
    plot_sweep(grid, "Hidden layers", runner.stem.with_suffix(".png"))
    return _table(grid, "Test accuracy at depth")


def neurons(runner: Runner, base: Task) -> str:
    tasks = {
        "tanh x5": base,
        "tanh x15, lr 0.01": replace(base, widths=(10,) * 15, learning_rate=0.01),
        "ReLU x20, default init": replace(base, widths=(10,) * 20, activation="relu", init="default"),
    }
    grid = _run(runner, "neurons of", tasks, _MAIN_METHODS, seeds=2, every_epoch=True)
    plot_curves(grid, "{}", ["saturated", "one_sided"], runner.stem.with_suffix(".png"))
    saturated = _table(grid, "Share of evidence beyond 0.9", "saturated")
    return f"{saturated}\n\n{_table(grid, 'Share of one-sided neurons', 'one_sided')}"


def wide(runner: Runner, base: Task) -> str:
    clean = replace(base, widths=(512, 256, 128, 64, 32), learning_rate=0.01, epochs=40, label_noise=0.0)
    tasks = {"clean labels": clean}
    if base.dataset == "cifar10":
        tasks["CIFAR-10N worse labels"] = replace(clean, dataset="cifar10n")
    else:
        tasks["40% random labels"] = replace(clean, label_noise=0.4)
    methods = {name: METHODS[name] for name in ("none", "BatchNorm")}
    methods |= {f"Eq. 1, strength {strength}": equation_1(strength) for strength in (1, 5, 10)}
    grid = _run(runner, "wide,", tasks, methods, seeds=1, every_epoch=True)
    plot_curves(grid, base.dataset + ", {}", ["train_score", "test_score"], runner.stem.with_suffix(".png"))
    return f"{_table(grid, 'Test accuracy')}\n\n{_table(grid, 'Accuracy on training labels', 'train_score')}"


EXPERIMENTS: dict[str, Callable[[Runner, Task], str]] = {
    each.__name__.replace("_", "-"): each for each in (noise, learning_rate, variance, depth, neurons, wide)
}


def _run(
    runner: Runner, prefix: str, tasks: Mapping[str, Task], methods: Mapping[str, Method], **how: Any
) -> Grid:
    return {
        name: {
            label: runner.run((f"{prefix} {name}", label), task, each, **how)
            for label, each in methods.items()
        }
        for name, task in tasks.items()
    }


def _table(grid: Grid, title: str, field: str = "test_score") -> str:
    methods = next(iter(grid.values()))
    rows = [[method, *(cell(final(runs[method], field)) for runs in grid.values())] for method in methods]
    return markdown([title, *grid], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    command = parser(__doc__)
    command.add_argument("experiments", nargs="*", metavar="EXPERIMENT")
    command.add_argument("--dataset", choices=["fashion-mnist", "mnist", "cifar10"], default="fashion-mnist")
    options = command.parse_args(arguments)
    if unknown := set(options.experiments) - set(EXPERIMENTS):
        command.error(f"unknown experiment {', '.join(unknown)}; choose from {', '.join(EXPERIMENTS)}")
    if options.dataset != "fashion-mnist" and options.data == command.get_default("data"):
        command.error(f"--dataset {options.dataset} needs --data, the folder that holds it")
    suffix = "" if options.dataset == "fashion-mnist" else f"_{options.dataset}"
    for name in options.experiments or EXPERIMENTS:
        runner = Runner(f"paper_{name.replace('-', '_')}{suffix}", options)
        runner.report(
            f"## {name}, on {options.dataset}\n\n{EXPERIMENTS[name](runner, Task(dataset=options.dataset))}"
        )


if __name__ == "__main__":
    main()
