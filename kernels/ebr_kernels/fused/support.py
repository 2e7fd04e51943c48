"""Whether the Triton kernels can run on a GPU. This module imports without Triton."""

import functools

import torch

OLDEST_CAPABILITY = (7, 0)


@functools.cache
def obstacle(device: int) -> str | None:
    """Why the kernels cannot run on this GPU, or None if they can.

    It builds and loads one kernel, as that is the only sure test of Triton, its C compiler, Python's headers
    and the driver. It launches nothing and takes no GPU memory.
    """
    try:
        from triton import MockTensor

        from ebr_kernels.fused import launch
    except ImportError as error:
        return f"Triton could not be imported ({error})"
    if launch.INTERPRETED:
        return None
    capability = torch.cuda.get_device_capability(device)
    if not torch.version.hip and capability < OLDEST_CAPABILITY:
        return "the GPU's compute capability is {}.{}, and they need {}.{}".format(
            *capability, *OLDEST_CAPABILITY
        )
    try:
        launch.penalty_launch(device, torch.float32, torch.float32).load(
            *[MockTensor(torch.float32)] * 5, 1, 1.0
        )
    except Exception as error:  # Triton raises many kinds, from AssertionError to CalledProcessError
        return f"Triton could not build a kernel ({type(error).__name__}: {error})"
    return None
