"""What the penalty costs in launches, memory traffic and memory, and how that grows. Needs no GPU.

    python -m benchmarks.speed.costs

Launches and bytes are those of the Triton path: its launches are counted and not run, and each tensor that
an operation reads or writes counts once. Bytes are in units of one layer's activations, per layer.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.harness.tables import publish
from benchmarks.harness.timing import added, common_arguments, environment, interleaved, rounds_within
from ebr_kernels.fused import launch
from ebr_lightning import EvidenceRegularizer

CPU = torch.device("cpu")


class Counter(TorchDispatchMode):
    launches = kernels = bytes = 0

    def count(self, *tensors: object) -> None:
        self.launches += 1
        self.bytes += sum(each.nbytes for each in tree_leaves(tensors) if isinstance(each, Tensor))

    def count_kernel(self, launch: object, *arguments: object) -> None:
        self.kernels += 1
        self.count(*arguments)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_bookkeeping = func.is_view or any(
            word in func.name() for word in ("empty", "_unsafe_view", "shallow")
        )
        if not is_bookkeeping:
            self.count(args, result)
        return result


class Step:
    """Forward and backward of an MLP, with or without the penalty."""

    def __init__(self, activation: nn.Module, rows: int, width: int, depth: int, backend: str | None) -> None:
        layers = [each for _ in range(depth) for each in (nn.Linear(width, width), copy.copy(activation))]
        self.model, self.x = nn.Sequential(*layers, nn.Linear(width, 1)), torch.randn(rows, width)
        for layer in layers[::2]:
            nn.init.kaiming_normal_(layer.weight)
        self.regularizer = backend and EvidenceRegularizer(self.model, strength=0.1, backend=backend)

    def loss(self) -> Tensor:
        loss = self.model(self.x).mean()
        return loss + self.regularizer.penalty() if self.regularizer else loss

    def __call__(self) -> None:
        self.model.zero_grad()
        self.loss().backward()

    def bytes_kept_for_backward(self) -> int:
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.loss()
        return sum(storages.values())


@contextlib.contextmanager
def counting() -> Iterator[Counter]:
    counter = Counter()
    with (
        mock.patch.object(launch, "start", counter.count_kernel),
        mock.patch.object(launch, "INTERPRETED", True),
        counter,
    ):
        yield counter


def traffic(activation: nn.Module, rows: int, width: int, depth: int) -> dict[str, object]:
    counts, kept = [], []
    for backend in (None, "triton"):
        step = Step(activation, rows, width, depth, backend)
        for _ in range(2):  # the first step also builds tables
            with counting() as counter:
                step()
        counts.append(counter)
        with counting():
            kept.append(step.bytes_kept_for_backward())
    bare, ours = counts
    unit = depth * rows * width * 4
    return {
        "case": f"{depth} x {width} {activation}, batch {rows}",
        "Triton launches": ours.kernels,
        "all launches added": ours.launches - bare.launches,
        "bytes moved": round((ours.bytes - bare.bytes) / unit, 3),
        "bytes kept": round((kept[1] - kept[0]) / unit, 3),
    }


def growth(seconds: float) -> list[dict[str, object]]:
    sizes = {
        "base": (1000, 32, 6),
        "10x rows": (10_000, 32, 6),
        "10x width": (1000, 320, 6),
        "10x depth": (1000, 32, 60),
    }
    steps = {(name, on): Step(nn.ReLU(), *size, on) for name, size in sizes.items() for on in (None, "auto")}
    runs = {f"{name} {on}": step for (name, on), step in steps.items()}
    times = interleaved(runs, rounds_within(seconds, runs, CPU), CPU)
    time = {name: added(times, f"{name} None")[f"{name} auto"] for name in sizes}
    memory = {
        name: steps[name, "auto"].bytes_kept_for_backward() - steps[name, None].bytes_kept_for_backward()
        for name in sizes
    }
    return [
        {
            "case": f"{name}: {depth} x {width} ReLU, batch {rows}",
            "added time / base": round(time[name] / time["base"], 1),
            "added memory / base": round(memory[name] / memory["base"], 1),
        }
        for name, (rows, width, depth) in sizes.items()
    ]


def main() -> None:
    arguments = common_arguments(__doc__).parse_args()
    large = (
        nn.Tanh(),
        nn.Sigmoid(),
        nn.GELU(),
        nn.SiLU(),
        nn.SiLU(inplace=True),
        nn.ReLU(),
        nn.ReLU(inplace=True),
        nn.ELU(),
        nn.Hardtanh(-2, 2),
    )
    rows = [traffic(activation, launch.FUSE_FROM // 32, 32, 2) for activation in large]
    rows += [traffic(nn.ReLU(), 1000, 10, depth) for depth in (5, 30)]
    publish(rows, {"versions": environment(CPU)["versions"]}, arguments.out / "traffic.csv")
    publish(growth(arguments.seconds), environment(CPU), arguments.out / "growth_cpu.csv")


if __name__ == "__main__":
    main()
