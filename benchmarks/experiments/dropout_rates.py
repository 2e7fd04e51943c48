"""The K-FAC Fisher norm of a trained network against its dropout rate, in eval mode and with dropout left on.

python -m benchmarks.experiments.dropout_rates                # Fashion-MNIST
python -m benchmarks.experiments.dropout_rates --data FOLDER  # MNIST

A ReLU network of 784-256-128-10 trains with Adam. The norm is the exact matrix's, on the test set.
"""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.experiments.dropout_runs import accuracy, fisher_norm, fit, start, summary
from benchmarks.harness.datasets import Splits
from benchmarks.harness.models import build
from benchmarks.harness.spec import Method, Task
from benchmarks.harness.tables import publish
from benchmarks.harness.timing import environment

RATES = [step / 10 for step in range(10)]
MODES = {"eval mode": False, "dropout left on": True}
# Kimura and Hino report the least norm at these rates.
REPORTED = (0.2, 0.3)


def measure(rate: float, data: Splits, epochs: int, seeds: int) -> dict[str, float]:
    task = Task(widths=(256, 128), activation="relu", init="default", batch_size=128, epochs=epochs)
    nets = [build(task, Method(dropout=rate), data.train_images[0].numel(), seed) for seed in range(seeds)]
    for net in nets:
        fit(net, task, data.train_images, data.train_labels)
    row = {"rate": rate}
    for mode, dropout in MODES.items():
        row |= summary(mode, [fisher_norm(net, data.test_images, dropout) for net in nets])
    return row | summary("test accuracy", [accuracy(net, data.test_images, data.test_labels) for net in nets])


def plot(rows: list[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(*REPORTED, color="0.9", label="minimum in Kimura and Hino")
    for mode in MODES:
        means, errors = ([row[column] for row in rows] for column in (mode, f"{mode} se"))
        axes.errorbar(RATES, means, errors, marker=".", label=mode)
    axes.set(xlabel="Dropout rate", ylabel="Frobenius norm of the K-FAC Fisher", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.legend()
    figure.savefig(path, dpi=80)


def main() -> None:
    options, data = start(__doc__, epochs=3)
    rows = []
    for rate in RATES:
        print(f"Training at rate {rate}", flush=True)
        rows.append(measure(rate, data, options.epochs, options.seeds))
    details = {"data": options.data.name, "run": f"{options.seeds} seed(s), {options.epochs} epoch(s)"}
    publish(rows, details | environment(data.test_images.device), options.out / "dropout_rates.csv")
    plot(rows, options.out / "dropout_rates.png")
    for mode in MODES:
        _, least = min((row[mode], row["rate"]) for row in rows)
        print(f"{mode}: least at rate {least}, {'inside' if least in REPORTED else 'outside'} 0.2 to 0.3")


if __name__ == "__main__":
    main()
