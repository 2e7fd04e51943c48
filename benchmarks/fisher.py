"""Speed of the Fisher information beside curvlinops, BackPACK and ASDL, on one CPU thread.

python -m benchmarks.fisher            # speed
python -m benchmarks.fisher --memory   # ResNet-50 and distilgpt2, which it downloads
"""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from benchmarks import fisher_memory
from benchmarks.tables import Row, publish
from benchmarks.timing import environment, interleaved
from ebr_lightning.fisher import onednn

BATCH_SIZE = 256
# Structure, Fisher type, and the speed-up over the fastest peer that is the target.
WORK = [("kfac", "mc", 1.0), ("kfac", "exact", 2.0), ("trace", "exact", 2.0)]
PACKAGES = ["curvlinops-for-pytorch", "backpack-for-pytorch", "asdfghjkl"]
OURS = "ebr-lightning"
CPU = torch.device("cpu")


def mlp() -> nn.Module:
    hidden = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def compare(model: nn.Module, images: int, structure: str, fisher_type: str, rounds: int) -> dict[str, float]:
    """Median CPU milliseconds of each library, once their results are seen to agree."""
    from benchmarks import fisher_peers as peers  # The memory check runs without them.

    sizes = [BATCH_SIZE] * (images // BATCH_SIZE)
    batches = [(torch.rand(size, 1, 28, 28), torch.randint(10, (size,))) for size in sizes]
    runs: dict[str, Callable[[], float]] = {
        name: partial(run, peers.prepared(name, copy.deepcopy(model)), batches, structure, fisher_type)
        for name, run in peers.LIBRARIES.items()
        if (name, structure) != ("curvlinops", "trace")  # It only estimates that trace.
    }
    runs["with MKL"] = mock.patch.object(onednn, "ENABLED", False)(partial(runs[OURS]))
    traces: dict[str, float] = {}
    seconds: dict[str, list[float]] = {name: [] for name in runs}

    def record(name: str) -> None:
        # On one thread, CPU time is wall time without whatever else the machine is doing.
        start = time.process_time()
        traces[name] = float(runs[name]())
        seconds[name].append(time.process_time() - start)

    interleaved({name: partial(record, name) for name in runs}, rounds, CPU)
    # For K-FAC, the other two treat the bias and a convolution's positions in their own ways.
    for name in ["curvlinops"] if structure == "kfac" else ["BackPACK", "ASDL"]:
        torch.testing.assert_close(
            traces[OURS], traces[name], rtol=0.02 if fisher_type == "mc" else 1e-4, atol=0
        )
    return {name: 1e3 * statistics.median(times[1:]) for name, times in seconds.items()}


def speed(rounds: int) -> list[Row]:
    rows: list[Row] = []
    for name, model, images in (("MLP", mlp(), 4096), ("CNN", cnn(), 2048)):
        for structure, fisher_type, target in WORK:
            times = compare(model, images, structure, fisher_type, rounds)
            fastest = min(ms for library, ms in times.items() if library not in (OURS, "with MKL"))
            rows.append(
                {"model": name, "images": images, "structure": structure, "fisher_type": fisher_type}
                | {f"{library} ms": round(ms) for library, ms in times.items()}
                | {"speed-up": round(fastest / times[OURS], 2), "target": target}
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--memory", action="store_true", help="measure peak memory instead of speed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="folder for the CSV file")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    details = environment(CPU)
    if arguments.memory:
        publish(fisher_memory.peaks(), details, arguments.output / "fisher_memory.csv")
        return
    warnings.filterwarnings("ignore", ".*backward hook")  # PyTorch's remarks on the peers' hooks.
    details["versions"] += "".join(f", {package} {version(package)}" for package in PACKAGES)
    publish(speed(arguments.rounds), details, arguments.output / "fisher.csv")


if __name__ == "__main__":
    main()
