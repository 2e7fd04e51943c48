"""What only the CPU back end has: its own primitives, threads, tails, instruction sets and cache."""

import concurrent.futures
import ctypes
import mmap
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ebr_kernels
from ebr_kernels import Activation, Part, Pool, Rule, Squash, activate_with_sums, pooled_penalty, signed_sums
from ebr_kernels.native import compiler
from tests.kernels.test_activations import ACTIVATIONS, fused, unfused
from tests.reference import assert_near

RELU = Activation("relu")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def results(z, dim, mask=None, backend="numba"):
    """The output, the penalty and the gradient of both."""
    z = z.detach().requires_grad_()
    y, penalty = unfused(z, RELU, dim, mask) if backend is None else fused(z, RELU, backend, dim, mask)
    return y.detach(), penalty.detach(), torch.autograd.grad(y.square().mean() + penalty, z)[0]


def assert_matches_float64(z, dim, mask=None):
    for actual, expected in zip(results(z, dim, mask), results(z.double(), dim, mask, None), strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize(
    "activation",
    [Activation("tanh"), Activation("sigmoid"), Activation("elu", 0.7), Activation("softplus", 2.0)],
    ids=lambda each: each.name,
)
def test_primitives_are_good_to_a_few_units_in_the_last_place(activation):
    sizes = torch.cat([torch.logspace(-30, 0, 10_000), torch.linspace(1, 40, 200_000)])
    z = torch.stack([sizes, -sizes])
    y, _ = activate_with_sums(z, 1, activation, backend="numba")
    torch.testing.assert_close(y.double(), ACTIVATIONS[activation](z.double()), rtol=4 * 2**-23, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_number_rounds_as_in_pytorch(dtype):
    z = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 64)
    y, _ = activate_with_sums(z, 1, Activation("leaky_relu", 0.375), backend="numba")
    expected = torch.nn.functional.leaky_relu(z.float(), 0.375).to(dtype)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "shape", [(1501, 131), (50, 4099), (20_000, 10), (101, 40, 7, 7), (1, 45, 4500)], ids=str
)
@pytest.mark.parametrize("masked", [False, True])
def test_threads_share_the_work_and_repeat_exactly(shape, masked, set_threads):
    set_threads(3)
    z = torch.randn(shape) + 1
    mask = torch.rand(z.select(1, 0).shape) < 0.7 if masked else None
    assert_matches_float64(z, 1, mask)
    assert all(map(torch.equal, results(z, 1, mask), results(z, 1, mask)))


def test_one_pool_on_many_python_threads_and_pytorch_threads(set_threads):
    parts = [Part(0, 1, Squash()), Part(1, 1, None), Part(1, 1, Squash())]
    pool = Pool([Rule(2.0, 0.0, 0.3, True, True, True)] * 2, [37, 37], parts)

    def gradient(z, backend="numba"):
        tensors = [z[:2000], signed_sums(z[2000:2100], 1, Squash(), backend=backend), z[2100:]]
        return torch.autograd.grad(pooled_penalty(pool, tensors, backend=backend)[0], z)[0]

    set_threads(2)
    batches = [(torch.randn(4000 + index % 3, 37) + 1).requires_grad_() for index in range(12)]
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        for z, actual in zip(batches, executor.map(gradient, batches), strict=True):
            assert_near(actual, gradient(z, "torch"))


@pytest.mark.needs("linux")
def test_a_forked_child_needs_none_of_its_parents_threads(set_threads):
    set_threads(2)
    z = torch.randn(4000, 64)
    expected = signed_sums(z, 1, Squash())
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_near(signed_sums(z, 1, Squash()), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.needs("linux")
@pytest.mark.parametrize("shape", [(3, 5), (3, 2, 5)], ids=["rows", "planes"])
def test_a_tail_reads_nothing_past_the_end(shape):
    memory = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.float32)
    readable, beyond = memory.chunk(2)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(beyond.data_ptr()), mmap.PAGESIZE, 0) == 0
    assert_matches_float64(readable[-torch.Size(shape).numel() :].normal_().view(shape), 1)


def test_long_sums_do_not_drift():
    for shape in [(3_000_000, 2), (1, 2, 3_000_000)]:
        positive = signed_sums(torch.full(shape, 0.1), 1, Squash("identity"), backend="numba")[0]
        assert positive.tolist() == pytest.approx([300_000] * 2, rel=2e-6)


def test_a_new_shape_compiles_nothing():
    for shape in [(8, 16), (2, 3, 4)]:
        results(torch.randn(shape), 1)
    compiled = compiler.kernel.cache_info().currsize
    for shape in [(1, 1), (33, 1001), (5, 7, 3, 3), (1, 64, 999)]:
        assert_matches_float64(torch.randn(shape), 1)
    assert compiler.kernel.cache_info().currsize == compiled


@pytest.mark.parametrize("mask", [torch.ones(3, dtype=torch.bool), torch.ones(4)], ids=["short", "float"])
def test_a_mask_that_does_not_fit_is_never_read(mask):
    with pytest.raises(ValueError, match="4 booleans"):
        signed_sums(torch.ones(4, 2), 1, Squash(), mask, "numba")


def run(script, kernels=Path(ebr_kernels.__file__).parents[1], **environment):
    environment = {**os.environ, "PYTHONPATH": str(kernels), **environment}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instruction sets")
@pytest.mark.parametrize(
    ("cpu", "features", "for_float16"), [("haswell", "+avx2,+fma,+f16c", "numba"), ("x86-64", "", "torch")]
)
def test_older_instruction_sets(cpu, features, for_float16):
    script = """
import torch
from ebr_kernels import Activation, activate_with_sums, backend_name
for dtype, dim in [(torch.float32, 2), (torch.bfloat16, 1), (torch.float16, 2)]:
    z, found = torch.randn(5, 19, 21).to(dtype).requires_grad_(), []
    mask = torch.rand(z.select(dim, 0).shape) < 0.7
    for backend in ("auto", "torch"):
        y, sums = activate_with_sums(z, dim, Activation("gelu"), mask, backend)
        found.append([y, sums, *torch.autograd.grad(y.sum() + sums.sum(), z)])
    torch.testing.assert_close(*found)
    print(backend_name("auto", z))
"""
    assert run(script, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features) == ["numba", "numba", for_float16]


def test_the_cache_is_used_follows_the_maths_and_is_not_needed(tmp_path):
    script = """
import torch
from ebr_kernels import Activation, activate_with_sums
from ebr_kernels.native import compiler, loops
y, _ = activate_with_sums(torch.full((2, 2), 9.0), 1, Activation("relu6"), backend="numba")
print(y[0, 0].item(), compiler.compiled(loops.run).cache_hits)
"""
    package = tmp_path / "ebr_kernels"
    shutil.copytree(Path(ebr_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert run(script, tmp_path, **cache) == ["6.0", "0"]
    assert run(script, tmp_path, **cache) == ["6.0", "1"]

    maths = package / "maths.py"
    maths.write_text(maths.read_text().replace("y = clamp(z, 0.0, 6.0)", "y = clamp(z, 0.0, 7.25)"))
    assert run(script, tmp_path, **cache) == ["7.25", "0"]

    # Permissions do not stop root, so a file stands where each of Numba's folders would go.
    shutil.rmtree(package / "native" / "__pycache__", ignore_errors=True)
    (blocked := package / "native" / "__pycache__").touch()
    nowhere = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(blocked))
    assert run(script, tmp_path, **nowhere) == ["7.25", "0"]
