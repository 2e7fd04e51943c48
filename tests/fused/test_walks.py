"""Every way in which the Triton kernels walk a tensor gives the same numbers, and stays inside it."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ebr_kernels import Activation
from ebr_kernels.fused import launch
from ebr_kernels.fused.layout import addressable, choose_walk
from ebr_kernels.spec import Job
from tests.reference import DEVICE, as_rows, assert_near

SILU = Activation("silu")
MARGIN = 4096


def amid_nan(shape, order, dtype, offset=0):
    """A dense tensor whose axes lie in memory in this order, and the buffer of NaN around it."""
    buffer = torch.full((math.prod(shape) + 2 * MARGIN,), math.nan, dtype=dtype, device=DEVICE)
    inside = buffer[MARGIN + offset :][: math.prod(shape)].view([shape[dim] for dim in order])
    return inside.permute([order.index(dim) for dim in range(len(shape))]), buffer


def check(shape, dim, order, grad_order, dtype, masked=False, offset=0):
    torch.manual_seed(0)
    z, grad_y = (amid_nan(shape, each, dtype, offset)[0].normal_() for each in (order, grad_order))
    mask = torch.rand(z.select(dim, 0).shape, device=DEVICE) < 0.7 if masked else None
    grad_sums = torch.randn(shape[dim], 3, device=DEVICE).T
    outputs = [amid_nan(shape, order, dtype) for _ in range(2)]
    job, unused = Job(dim, SILU.squash, SILU), iter(outputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty_like", lambda _: next(unused)[0])
        y, sums = launch.forward(z, job.broadcast(mask), job)
        grad_z = launch.backward(z, job.broadcast(mask), grad_y, grad_sums, job)
    assert all(buffer.isnan().sum() >= 2 * MARGIN for _, buffer in outputs), "a store fell outside"

    exact = z.double().requires_grad_()
    rows = as_rows(exact, dim, mask)
    sides = torch.stack([rows.tanh().relu().sum(0), rows.tanh().neg().relu().sum(0)])
    revival = rows.sum(0) @ grad_sums[2].double()
    ((F.silu(exact) * grad_y).sum() + (sides * grad_sums[:2]).sum() + revival).backward()
    assert_near(y, F.silu(exact), dtype)
    assert_near(sums[:2], sides, dtype if z.is_cuda else torch.float32)
    assert (sums[2] == len(rows)).all()
    assert_near(grad_z, exact.grad, dtype)


@pytest.mark.parametrize(
    ("shape", "is_ragged", "vector", "plane"),
    [
        pytest.param((1000, 10), True, 8, 1, id="narrow"),
        pytest.param((20_001, 3), True, 1, 1, id="narrow, with an odd number of elements"),
        pytest.param((512, 127), False, 8, 1, id="odd width"),
        pytest.param((47, 40, 7, 7), False, 8, 49, id="small planes"),
        pytest.param((324, 6, 5), True, 8, 5, id="several samples of planes in a row"),
    ],
)
def test_folded_tensors(shape, is_ragged, vector, plane):
    walk = choose_walk(shape, [torch.empty(shape).stride()], 1, 8, may_fold=True)
    assert walk.sizes[2] > shape[1]
    assert (walk.last_row < walk.sizes[2], walk.tile.column_vector, walk.plane) == (is_ragged, vector, plane)
    order = tuple(range(len(shape)))
    check(shape, 1, order, order, torch.float16)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("shape", [(2, 40, 264), (3, 5, 301)], ids=["aligned", "odd"])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)], ids=str)
@pytest.mark.parametrize("grad_order", [(0, 1, 2), (0, 2, 1)], ids=str)
def test_layouts_that_span_several_tiles(shape, order, grad_order, masked):
    check(shape, 1, order, grad_order, torch.float16, masked)


@settings(max_examples=60)
@given(data=st.data())
def test_any_dense_layout(data):
    sizes = st.sampled_from([1, 2, 3, 7, 8, 16, 33])
    shape = (data.draw(st.integers(1, 40)), *data.draw(st.lists(sizes, min_size=1, max_size=2)))
    orders = st.just(tuple(range(len(shape)))) | st.permutations(range(len(shape))).map(tuple)
    order = data.draw(orders)
    check(
        shape,
        data.draw(st.integers(0, len(shape) - 1)),
        order,
        data.draw(st.just(order) | orders),
        data.draw(st.sampled_from([torch.float32, torch.float16])),
        masked=data.draw(st.sampled_from([False, False, True])),
        offset=data.draw(st.sampled_from([0, 0, 1])),
    )


def test_statistics_of_a_folded_tensor_leave_out_the_end_of_its_last_row():
    x = torch.randn(1001, 10, device=DEVICE)
    job = Job(1, SILU.squash._replace(center=3.0))
    evidence = (x.double() - 3).tanh()
    expected = torch.stack([evidence.relu(), evidence.neg().relu(), torch.ones_like(x), evidence.abs() > 0.9])
    torch.testing.assert_close(launch.statistics(x, None, job, 0.9), expected.sum(1), rtol=1e-5, atol=1e-6)


def test_the_grid_has_one_axis_and_the_row_limit_is_stated():
    _, programs = choose_walk((2, 128 * 70_000), [(128 * 70_000, 1)], 1, 8, may_fold=True).grid(660)
    assert programs == 70_000
    with pytest.raises(ValueError, match="rows a call"):
        choose_walk((2**31, 1), [(1, 1)], 1, 8, may_fold=True)


@pytest.mark.parametrize(
    "shape",
    [(16384, 4096), (4096, 32768), (4096, 50257), (1024, 2048, 7, 7), (4_000_000, 17), (32, 256, 4001)],
    ids=str,
)
def test_a_large_tensor_fills_an_h100_and_its_partial_sums_stay_small(shape):
    walk = choose_walk(shape, [torch.empty(shape, device="meta").stride()], 1, 8, may_fold=True)
    splits, programs = walk.grid(660)
    assert programs >= 500
    assert 3 * 4 * splits * walk.sizes[2] <= 0.015 * 2 * math.prod(shape)


@pytest.mark.parametrize(
    "view",
    [
        lambda z: z,
        lambda z: z.contiguous(memory_format=torch.channels_last),
        lambda z: z[:, 2:],
        lambda z: z[::2],
        lambda z: z.flatten(2)[:, :, 1:].transpose(0, 2),
    ],
)
def test_common_layouts_are_not_copied(view):
    z = view(torch.empty(4, 6, 5, 5))
    assert addressable(z, 1) is z
