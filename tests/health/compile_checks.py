"""Run by test_kernel in a process of its own, where Triton's interpreter is off."""

import torch

from benchmarks.machine_code import compiling, inspect
from ebr_kernels import Squash
from ebr_kernels.fused.statistics import statistics
from ebr_kernels.spec import Job

for arch in (80, 90):
    with compiling(arch) as kernels:
        for batch in (1, 33):
            matrix, images = torch.empty(batch, 1024), torch.empty(batch, 64, 8, 8)
            mask = torch.ones(batch, 1, dtype=torch.bool)
            statistics(matrix.bfloat16(), mask, Job(1, Squash()), 0.9)
            statistics(images.half(), None, Job(1, Squash()), None)
            statistics(matrix, None, Job(1, Squash("identity")), 0.5)
    compiled = {kernel.hash: kernel for kernel, _ in kernels}
    assert len(compiled) == 3, "a new batch size compiled a kernel"
    for kernel in compiled.values():
        found = inspect(kernel)
        assert (found["spill_bytes"], found["load_bytes"]) == (0, 16), (arch, found)
        assert "atom." not in kernel.asm["ptx"]
