"""Times what the CPU kernels add to a model's first training step, with an empty cache and with a full one.

    python -m benchmarks.speed.first_use

Each run is a new process. It takes a step with backend="torch" first, so that only the kernels are new.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

from benchmarks.harness.flags import base_parser
from benchmarks.harness.tables import publish
from benchmarks.harness.timing import environment
from ebr_kernels import Backend
from ebr_lightning import EvidenceRegularizer


def added_to_first_step() -> float:
    """For a network with a large and a small layer of each layout: eight kernels, forward and backward."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(4), nn.Conv2d(16, 4, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 32), nn.Tanh(), nn.Linear(32, 10)),
    )
    batch = torch.randn(128, 1, 28, 28)

    def step(backend: Backend) -> float:
        start = time.perf_counter()
        with EvidenceRegularizer(model, backend=backend) as regularizer:
            (model(batch).square().mean() + regularizer.penalty()).backward()
        return time.perf_counter() - start

    step("torch")
    if "numba" in sys.modules:
        raise RuntimeError("Numba was imported before its first use, so its import would go untimed.")
    return step("numba") - step("numba")


def main() -> None:
    arguments = base_parser(__doc__).parse_args()
    command = [
        sys.executable,
        "-c",
        "from benchmarks.speed import first_use; print(first_use.added_to_first_step())",
    ]
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty",) if arguments.quick else ("empty", "full", "full"):
            seconds = subprocess.check_output(
                command, env={**os.environ, "NUMBA_CACHE_DIR": cache}, text=True
            )
            rows.append({"cache": state, "seconds": round(float(seconds), 2)})
    publish(rows, environment(torch.device("cpu")), arguments.out / "first_use.csv")


if __name__ == "__main__":
    main()
