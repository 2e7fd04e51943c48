import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from ebr_kernels import Activation, Part, Pool, Rule, activate_with_sums, pooled_penalty
from tests.reference import DEVICE, assert_near, reference_penalty

ACTIVATIONS = {
    Activation("tanh"): torch.tanh,
    Activation("sigmoid"): torch.sigmoid,
    Activation("relu"): F.relu,
    Activation("leaky_relu", 0.2): functools.partial(F.leaky_relu, negative_slope=0.2),
    Activation("gelu"): F.gelu,
    Activation("gelu_tanh"): functools.partial(F.gelu, approximate="tanh"),
    Activation("silu"): F.silu,
    Activation("elu", 0.7): functools.partial(F.elu, alpha=0.7),
    Activation("celu", 1.3): functools.partial(F.celu, alpha=1.3),
    Activation("selu"): F.selu,
    Activation("mish"): F.mish,
    Activation("hardswish"): F.hardswish,
    Activation("relu6"): F.relu6,
    Activation("softplus", 2.0): functools.partial(F.softplus, beta=2.0),
    Activation("softsign"): F.softsign,
    Activation("hardtanh"): F.hardtanh,
    Activation("hardsigmoid"): F.hardsigmoid,
}
BOUNDED = {name: name for name in ("sigmoid", "softsign", "hardtanh")}
BOUNDED["hardsigmoid"] = lambda z: F.hardtanh(z / 3)
WIDTH = 32  # one width lets these tests share their compiled kernels
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.name)


def fused(z, activation, backend, dim=-1, mask=None):
    y, sums = activate_with_sums(z, dim, activation, mask, backend)
    pool = Pool([Rule(30.0, 0.0, 0.2, True, True, True)], [sums.shape[1]], [Part(0, dim, None)])
    return y, pooled_penalty(pool, [sums], backend=backend)[0]


def unfused(z, activation, dim=-1, mask=None):
    evidence = BOUNDED.get(activation.name, "tanh")
    options = {
        "strength": 30.0,
        "threshold_fraction": 0.2,
        "neuron_dim": dim,
        "mask": mask,
        "evidence": evidence,
    }
    return ACTIVATIONS[activation](z), reference_penalty(z, **options)


@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_output_agrees_with_pytorch_to_rounding(activation, dtype, backend):
    magnitudes = torch.logspace(-4, 1.5, 512)
    z = torch.cat([-magnitudes, magnitudes]).view(-1, WIDTH).to(DEVICE, dtype)
    y, _ = fused(z, activation, backend)
    assert y.dtype == dtype
    # GELU's tail is a difference of numbers near 1, in PyTorch too.
    floor = 1e-6 if "gelu" in activation.name else 1e-7 if dtype == torch.float16 else 0
    rtol = (20 if dtype == torch.float32 else 2) * torch.finfo(dtype).eps
    torch.testing.assert_close(y.double(), ACTIVATIONS[activation](z.double()), rtol=rtol, atol=floor)


@each_activation
@pytest.mark.parametrize(
    ("dtype", "shape", "masked"),
    [
        (torch.float32, (90, WIDTH), False),
        (torch.float16, (90, WIDTH), False),
        (torch.bfloat16, (4, 6, 4, 4), True),
    ],
    ids=["float32", "float16", "bfloat16 in masked planes"],
)
def test_gradient_of_loss_plus_penalty(activation, dtype, shape, masked, backend):
    z = torch.randn(shape, device=DEVICE) + 1
    # Half-precision sigmoid outputs round to exactly 0.5, neither side, within 0.01 of the hyperplane.
    z = (z + 0.02 * z.sign()).to(dtype).requires_grad_()
    exact = z.detach().double().requires_grad_()
    mask = torch.rand(z.select(1, 0).shape, device=DEVICE) < 0.7 if masked else None
    weights = torch.randn_like(z) * 0.1
    for y, penalty in (fused(z, activation, backend, 1, mask), unfused(exact, activation, 1, mask)):
        ((y * weights).sum() + penalty).backward()
    assert_near(z.grad, exact.grad, dtype)


@each_activation
def test_kinks_extremes_and_nan_behave_as_in_pytorch(activation, backend):
    sizes = torch.tensor([0, 1, 3, 6, 25, 100, 1e4, 1e12, torch.nan], device=DEVICE)
    z = torch.stack([sizes, -sizes], 1).repeat(1, WIDTH // 2).requires_grad_()
    ours, theirs = activate_with_sums(z, 1, activation, backend=backend)[0], ACTIVATIONS[activation](z)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), z)[0][:-1] for y in (ours, theirs)))


@each_activation
@pytest.mark.filterwarnings("ignore:The .* kernels cannot run")
def test_autocast_gives_pytorchs_dtype(activation):
    """Fake tensors follow CUDA's autocast rules with no GPU."""
    with (
        FakeTensorMode(),
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
    ):
        z = torch.empty(4, 2, dtype=torch.float16, device="cuda")
        with torch.autocast("cuda"):
            assert torch.is_autocast_enabled("cuda")
            assert activate_with_sums(z, 1, activation)[0].dtype == ACTIVATIONS[activation](z).dtype


@each_activation
def test_differentiating_twice(activation, backend):
    z = torch.randn(20, WIDTH, device=DEVICE, requires_grad=True)
    # PyTorch cannot differentiate its own hardsigmoid twice.
    function = (lambda z: F.relu6(z + 3) / 6) if activation.name == "hardsigmoid" else ACTIVATIONS[activation]
    results = []
    for y, penalty in (fused(z, activation, backend), (function(z), unfused(z, activation)[1])):
        (first,) = torch.autograd.grad(y.square().sum() + penalty, z, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), z)[0])
    assert_near(*results)


@pytest.mark.parametrize(
    "consume",
    [
        lambda y: y.sum(),
        lambda y: y.mean((2, 3)).square().sum(),
        lambda y: torch.cat([y.detach()[:, :3], y], 1).cumsum(1).square().mean(),
        lambda y: y.permute(0, 3, 2, 1).contiguous().cumsum(1).square().mean(),
        lambda y: 0,
    ],
    ids=["stride0", "broadcast", "cat", "permuted", "unused"],
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_strided_incoming_gradients(consume, memory_format, backend):
    z = torch.randn(3, 8, 4, 4, device=DEVICE).contiguous(memory_format=memory_format).requires_grad_()
    silu = Activation("silu")
    ours, theirs = fused(z, silu, backend, 1), unfused(z, silu, 1)
    assert ours[0].stride() == theirs[0].stride()
    assert_near(*(torch.autograd.grad(consume(y) + penalty, z)[0] for y, penalty in (ours, theirs)))


@each_activation
def test_saves_one_tensor_that_already_exists(activation, backend):
    z = torch.randn(64, WIDTH, device=DEVICE, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.data_ptr()), lambda _: z
    ):
        y, _ = activate_with_sums(z, 1, activation, backend=backend)
    assert saved == [(y if activation.name in ("tanh", "sigmoid") else z).data_ptr()]


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_many_rows(backend):
    z = torch.randn(4100, 80, device=DEVICE, requires_grad=True)
    gelu = Activation("gelu")
    pairs = (fused(z, gelu, backend), unfused(z, gelu))
    assert_near(*(torch.autograd.grad(y.square().mean() + penalty, z)[0] for y, penalty in pairs))
