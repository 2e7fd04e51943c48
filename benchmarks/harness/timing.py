"""Interleaved timing, and the description of the machine that goes with every result."""

import argparse
import gc
import platform
import random
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.harness.flags import base_parser


def interleaved(
    runs: Mapping[str, Callable[[], object]], rounds: int, device: torch.device, calls: int = 1
) -> dict[str, torch.Tensor]:
    """Seconds per call of each run in each round.

    Every round times every run, in a fresh order, so that drift in the machine hits all of them alike and
    results of one round can be subtracted. One untimed round comes first.
    """
    synchronize = torch.get_device_module(device).synchronize
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    shuffler = random.Random(0)
    gc.collect()
    for _ in range(rounds + 1):
        for name in shuffler.sample(list(runs), len(runs)):
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                runs[name]()
            synchronize()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: torch.tensor(times[1:], dtype=torch.float64) for name, times in seconds.items()}


def rounds_within(
    seconds: float, runs: Mapping[str, Callable[[], object]], device: torch.device, calls: int = 1
) -> int:
    """How many rounds fit in about `seconds`, and at least five."""
    return max(
        int(seconds / sum(each.item() * calls for each in interleaved(runs, 1, device, calls).values())), 5
    )


def added(seconds: Mapping[str, torch.Tensor], baseline: str) -> dict[str, float]:
    """What each run adds to the baseline: the median of the differences within a round."""
    return {
        name: (times - seconds[baseline]).median().item()
        for name, times in seconds.items()
        if name != baseline
    }


def replayable(run: Callable[[], None]) -> Callable[[], None]:
    """Captures `run` in a CUDA graph, which takes the host out of its time."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        run()
    stream.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return graph.replay


def common_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = base_parser(description)
    parser.add_argument("--seconds", type=float, default=5, help="timing budget for each case")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def environment(device: torch.device) -> dict[str, str]:
    """Hardware and versions, as columns for a CSV file."""
    if device.type == "cuda":
        return {
            "hardware": torch.cuda.get_device_name(device),
            "versions": f"torch {torch.__version__}, triton {version('triton')}",
        }
    return {
        "hardware": f"{_cpu_name()}, {torch.get_num_threads()} thread(s)",
        "versions": f"torch {torch.__version__}",
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()
