"""Starts a kernel without Triton's dispatch, which costs the host several times as much as the launch."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

# Without this lock, Triton could hand one thread a binary that another has only half loaded.
_loading = threading.Lock()


@dataclass(slots=True)
class Launch:
    """A kernel, with its last `arguments`, which are the same at every call. `start` is given the others.

    The binary is chosen at the first call, so later calls must bring the same dtypes and alignments.
    """

    kernel: Any
    programs: int
    device: int
    arguments: tuple[object, ...]
    warps: int
    registers: int
    run: Callable[[tuple[object, ...]], None] | None = None

    @property
    def options(self) -> dict[str, object]:
        limit = {} if torch.version.hip else {"maxnreg": self.registers}
        return {"num_warps": self.warps, "enable_fp_fusion": True, **limit}


def start(launch: Launch, *changing: object) -> None:
    """Launches on the current stream of the device that holds the data, which need not be the current one."""
    if INTERPRETED:
        launch.kernel[(launch.programs,)](*changing, *launch.arguments)
    elif launch.run is not None and launch.device == torch.cuda.current_device():
        launch.run(changing)
    else:
        with torch.cuda.device(launch.device):
            launch.run = launch.run or _load(launch, changing)
            launch.run(changing)


def _load(launch: Launch, changing: tuple[object, ...]) -> Callable[[tuple[object, ...]], None]:
    """Compiles the kernel, unless it is cached. Returns a function that calls the binary directly."""
    programs, device, fixed = launch.programs, launch.device, launch.arguments
    with _loading:
        binary = launch.kernel.warmup(*changing, *fixed, grid=(programs,), **launch.options)
        launcher = binary.run  # Reading this property loads the binary onto the device.
    current_stream = triton.runtime.driver.active.get_current_stream
    no_profiler_hooks = None, None, None

    def run(changing: tuple[object, ...]) -> None:
        launcher(
            programs, 1, 1, current_stream(device), binary.function, binary.packed_metadata,
            *no_profiler_hooks, *changing, *fixed,
        )  # fmt: skip

    return run
