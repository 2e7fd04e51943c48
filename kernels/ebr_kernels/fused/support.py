"""Whether the Triton kernels can run on a GPU. This module imports without Triton."""

import dataclasses
import functools

import torch

OLDEST_CAPABILITY = 7


@functools.cache
def obstacle(device: int) -> str | None:
    """Why the kernels cannot run on this GPU, or None if they can.

    It builds one kernel and starts it on an empty grid, as that is the only sure test of Triton, its C
    compiler, Python's headers and the driver. Nothing runs, and no tensor is made.
    """
    try:
        from triton import MockTensor

        from ebr_kernels.fused import launch
    except Exception as error:  # a version that is too old fails in other ways than ImportError
        return f"Triton could not be imported ({error})"
    if launch.INTERPRETED:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if not torch.version.hip and major < OLDEST_CAPABILITY:
        return f"the GPU's compute capability is {major}.{minor}, and they need {OLDEST_CAPABILITY}.0"
    try:
        penalty = launch.penalty_launch(device, *[torch.float32] * 3)
        on_no_programs = dataclasses.replace(penalty, programs=0, run=None)
        launch.start(on_no_programs, *[MockTensor(torch.float32)] * 6, 0, 1.0)
    except Exception as error:  # Triton raises many kinds, from AssertionError to CalledProcessError
        return f"Triton could not start a kernel ({type(error).__name__}: {error})"
    return None
