"""Run by test_traps in a process of its own, where Triton's interpreter is off."""

import sys

import pytest
import torch

from benchmarks.machine_code import compiling, forward_and_backward, report
from ebr_kernels import Activation, Squash, signed_sums
from ebr_kernels.spec import Job

arch = int(sys.argv[1])

for row in report(arch, quick=True):
    assert row["spill_bytes"] == 0, row
    assert row["load_bytes"] == 16 or "strided" in row["kernel"] or row["kernel"] == "penalty", row

for dim, shape_of in [
    (2, lambda b, t: (b, t, 64)),
    (1, lambda b, t: (b, 64, t + 1)),
    (1, lambda b, t: (b, 8, 8, 8)),
]:
    with compiling(arch) as kernels:
        for batch, length in [(1, 1), (1, 16), (2, 1), (16, 15), (33, 128), (7, 9)]:
            forward_and_backward(torch.empty(shape_of(batch, length)), Job(dim, Squash(), Activation("relu")))
    assert len({kernel.hash for kernel, _ in kernels}) == 2, "a new batch size or length compiled a kernel"
    assert not any("atom." in kernel.asm["ptx"] or "\tred." in kernel.asm["ptx"] for kernel, _ in kernels)

with pytest.raises(ValueError, match="needs a CUDA tensor"):
    signed_sums(torch.ones(2, 2), 1, Squash(), backend="triton")
