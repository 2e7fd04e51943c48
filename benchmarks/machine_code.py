"""Compiles the kernels that real calls would launch, with no GPU, and reads the machine code.

    python -m benchmarks.machine_code [--arch 90] [--quick] [--out FOLDER]

Prints registers, spills, the widest loads and stores, and the compile time of each kernel.
"""

import argparse
import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.tables import publish
from ebr_kernels import Activation, Squash
from ebr_kernels.fused import launch
from ebr_kernels.spec import Job


class _CompileOnlyDriver:
    """Stands in for the CUDA driver, so that Triton's own dispatch specializes, caches and compiles."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch

    def get_current_stream(self, device: int) -> int:
        return 0


@contextlib.contextmanager
def compiling(arch: int) -> Iterator[list[tuple[Any, float]]]:
    """Turns each launch into a compilation. Yields the kernels, each with the CPU seconds that it took."""
    kernels: list[tuple[Any, float]] = []

    def compile_only(kernel: Any, grid: tuple[int], *arguments: object, **constants: object) -> None:
        start = sum(os.times()[:4])
        compiled = kernel.warmup(*arguments, grid=grid, **constants, **launch.COMPILE_OPTIONS)
        kernels.append((compiled, sum(os.times()[:4]) - start))

    triton.runtime.driver.set_active(_CompileOnlyDriver(arch))
    with (
        mock.patch.object(launch, "start", compile_only),
        mock.patch.object(launch, "has_hardware_tanh", return_value=True),
    ):
        yield kernels


def forward_and_backward(z: torch.Tensor, job: Job, masked: bool = False) -> None:
    mask = torch.ones_like(z.narrow(job.neuron_dim, 0, 1), dtype=torch.bool) if masked else None
    y, sums = launch.forward(z, mask, job)
    launch.backward(z, mask, y, sums, job)


def inspect(compiled: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))

    def widest(operation: str) -> int:
        accesses = re.findall(rf"\b{operation}\.global\S*?(?:\.v(\d))?\.[bfus](\d+)\s", compiled.asm["ptx"])
        return max((int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses), default=0)

    prefetches = [
        int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\S* .*?\], (\w+),", compiled.asm["ptx"])
    ]

    return {
        "registers": int(usage["REG"]),
        "spill_bytes": int(usage["STACK"]),
        "load_bytes": max([widest("ld"), *prefetches]),
        "store_bytes": widest("st"),
    }


def cases(quick: bool) -> Iterator[tuple[str, torch.Tensor, Job, bool]]:
    def fused(name: Any) -> Job:
        return Job(1, Activation(name).squash, Activation(name))

    matrix = torch.empty(64, 1024, dtype=torch.bfloat16)
    images = torch.empty(2, 64, 8, 8, dtype=torch.bfloat16)
    for name in ("tanh", "sigmoid", "relu", "leaky_relu", "gelu", "gelu_tanh", "silu"):
        yield f"{name} [B, N] bf16", matrix, fused(name), False
    yield "sums [B, N] bf16", matrix, Job(1, Squash()), False
    yield "relu NCHW bf16", images, fused("relu"), False
    yield "gelu [B, N] fp32 masked", matrix.float(), fused("gelu"), True
    yield "softsign sliced [B, T, N] fp16", images.flatten(2).half()[:, 1:], Job(2, Squash("softsign")), False
    yield "hardtanh strided fp32", matrix.float()[:, ::2], Job(1, Squash("clamp")), False
    if not quick:
        yield "tanh [B, N] fp32", matrix.float(), fused("tanh"), False
        yield "sums [B, 10] fp32", torch.empty(64, 10), Job(1, Squash()), False
        yield "relu [B, 1001] bf16", matrix[:, :1001].contiguous(), fused("relu"), False
        yield "relu channels-last bf16", images.to(memory_format=torch.channels_last), fused("relu"), False
        yield "relu NCHW 14 x 14 bf16", images.new_empty(2, 64, 14, 14), fused("relu"), False
        yield "relu NCHW 7 x 7 bf16", images.new_empty(2, 64, 7, 7), fused("relu"), False


def report(arch: int, quick: bool) -> list[dict[str, object]]:
    names = []
    with compiling(arch) as kernels:
        for name, z, job, masked in cases(quick):
            forward_and_backward(z, job, masked)
            names += [f"{name}, forward", f"{name}, backward"]
        launch.penalty(torch.empty(3, 10), torch.empty(6, 10), 1.0)
    return [
        {"kernel": name, **inspect(compiled), "compile_seconds": round(seconds, 2)}
        for name, (compiled, seconds) in zip([*names, "penalty"], kernels, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("outputs"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_cache:
        triton.knobs.cache.dir = empty_cache
        rows = report(arguments.arch, arguments.quick)
    details = {"target": f"sm_{arguments.arch}", "versions": f"triton {triton.__version__}"}
    publish(rows, details, arguments.out / "machine_code.csv")


if __name__ == "__main__":
    main()
