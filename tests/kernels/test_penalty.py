import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ebr_lightning import evidence_penalty, evidence_sums
from tests.reference import DEVICE, EVIDENCE, as_rows, assert_near, reference_penalty, value_and_gradient

# Outputs of the TensorFlow layer by the paper's authors, Nuti, Cross and Rindler.
AUTHORS_CASES = json.loads((Path(__file__).parents[1] / "data" / "min_mode_cases.json").read_text())
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def lopsided(*shape, neuron_dim=-1, dtype=torch.float32):
    """Neurons that range from all-negative to all-positive."""
    z = torch.randn(shape).movedim(neuron_dim, -1)
    return (z + torch.linspace(-4, 4, z.shape[-1])).movedim(-1, neuron_dim).contiguous().to(DEVICE, dtype)


def check(z, backend, **options):
    options = {"strength": 2.0, **options}
    if "threshold" not in options:
        options.setdefault("threshold_fraction", 0.1)
    value, gradient = value_and_gradient(evidence_penalty, z, backend=backend, **options)
    expected_value, expected_gradient = value_and_gradient(reference_penalty, z.double(), **options)
    assert gradient.dtype == z.dtype
    assert_near(gradient, expected_gradient, z.dtype)
    tolerance = 2e-3 if z.element_size() == 2 and z.is_cuda else 2e-5
    assert value.item() == pytest.approx(expected_value.item(), rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("case", AUTHORS_CASES, ids=lambda case: f"threshold{case['threshold']}")
def test_matches_the_authors_layer(case, backend):
    options = {"threshold": case["threshold"], "strength": case["strength"], "mode": "min", "revive": False}
    z = torch.tensor(case["z"], device=DEVICE)
    value, gradient = value_and_gradient(evidence_penalty, z, backend=backend, **options)
    assert value.item() == pytest.approx(case["penalty"], rel=1e-5)
    assert_near(gradient.cpu(), torch.tensor(case["grad_z"]))


@pytest.mark.parametrize("evidence", EVIDENCE)
@pytest.mark.parametrize("mode", ["softmin", "min"])
@pytest.mark.parametrize("revive", [True, False])
def test_every_rule_matches_float64(evidence, mode, revive, backend):
    z = lopsided(70, 13)
    check(
        (-z.square()).exp() if evidence == "radial" else z,
        backend,
        evidence=evidence,
        mode=mode,
        revive=revive,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["matrix", "tokens", "nchw", "channels_last", "ncl", "neurons_first"])
@pytest.mark.parametrize("masked", [False, True])
def test_layouts_and_dtypes(layout, dtype, masked, backend):
    shape, dim = {"matrix": ((300, 72), 1), "tokens": ((3, 17, 24), 2), "ncl": ((3, 10, 33), 1)}.get(
        layout, ((5, 12, 4, 6), 0 if layout == "neurons_first" else 1)
    )
    z = lopsided(*shape, neuron_dim=dim, dtype=dtype)
    if layout == "channels_last":
        z = z.contiguous(memory_format=torch.channels_last)
    mask = torch.rand(z.select(dim, 0).shape, device=DEVICE) < 0.7 if masked else None
    check(z, backend, neuron_dim=dim, mask=mask)


@settings(max_examples=60)
@given(data=st.data())
def test_any_shape_and_strides(data, backend):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 9]), min_size=2, max_size=5))
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.sampled_from([1, 1, 2])) for _ in shape]
    starts = [data.draw(st.sampled_from([0, 0, 1])) for _ in shape]
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    torch.manual_seed(0)
    whole = torch.randn([n * step + start for n, step, start in zip(shape, steps, starts, strict=True)]) + 0.7
    z = whole.to(DEVICE)[tuple(map(slice, starts, [None] * len(shape), steps))].permute(order)
    mask = torch.rand(z.select(dim, 0).shape, device=DEVICE) < 0.8 if data.draw(st.booleans()) else None
    check(z, backend, neuron_dim=dim, mask=mask, threshold_fraction=0.2)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_many_rows(masked, backend):
    check(lopsided(4100, 80), backend, mask=torch.rand(4100, device=DEVICE) < 0.5 if masked else None)


def test_sums_and_their_gradients(backend):
    z = lopsided(40, 7).requires_grad_()
    positive, negative = evidence_sums(z, backend=backend)
    y = as_rows(z).tanh()
    assert_near(positive, y.relu().sum(0))
    assert_near(negative, (-y).relu().sum(0))
    assert_near(*(torch.autograd.grad(total, z)[0] for total in (positive.sum() - negative.sum(), y.sum())))


@pytest.mark.parametrize("evidence", EVIDENCE)
@pytest.mark.parametrize("mode", ["softmin", "min"])
def test_gradcheck_to_second_order(evidence, mode):
    z = (
        torch.rand(9, 3, dtype=torch.float64)
        if evidence == "radial"
        else torch.randn(9, 3, dtype=torch.float64)
    )

    def penalty(z):
        return evidence_penalty(z, threshold=4.3, strength=1.0, mode=mode, revive=False, evidence=evidence)

    assert torch.autograd.gradcheck(penalty, z.requires_grad_())
    assert torch.autograd.gradgradcheck(penalty, z)


def test_revival_changes_only_the_gradient(backend):
    dead = -torch.rand(50, 1, device=DEVICE) - 20
    options = {"threshold": 5.0, "strength": 3.0, "backend": backend}
    value, gradient = value_and_gradient(evidence_penalty, dead, **options)
    plain_value, plain_gradient = value_and_gradient(evidence_penalty, dead, revive=False, **options)
    assert value == plain_value
    assert plain_gradient.abs().max() < 1e-15
    assert_near(gradient, torch.full_like(dead, -3.0 / 50 * 5.0 / 50))


def test_tiny_pre_activations_keep_their_side(backend):
    check(torch.randn(30, 4, device=DEVICE) * 1e-12, backend)


@pytest.mark.parametrize(
    ("rule", "threshold"),
    [
        ({"num_classes": 4}, 5.0),
        ({"class_counts": torch.tensor([60, 10, 30])}, 2.0),
        ({"threshold_fraction": 0.2}, 40),
    ],
)
def test_threshold_rules(rule, threshold):
    z = lopsided(200, 9)
    assert_near(evidence_penalty(z, strength=1.0, **rule), reference_penalty(z, threshold=threshold))


@pytest.mark.parametrize(
    ("z", "options", "message"),
    [
        (torch.ones(4, 2, dtype=torch.int64), {}, "floating point"),
        (torch.ones(4), {}, "axis of rows"),
        (torch.ones(4, 0), {}, "no neurons"),
        (torch.ones(4, 2).numpy(), {}, "z must be a tensor"),
        (torch.ones(4, 2), {"mask": [1, 1, 1, 0]}, "mask must be a tensor"),
        (torch.ones(4, 2), {"neuron_dim": 1.0}, "neuron_dim must be an integer"),
        (torch.ones(4, 2), {"neuron_dim": 2}, "not an axis"),
        (torch.ones(4, 2), {"mask": torch.ones(2)}, "does not fit"),
        (torch.ones(4, 2), {"threshold": 1, "num_classes": 3}, "threshold and num_classes"),
        (torch.ones(4, 2), {"threshold": -1}, "threshold must be finite and above 0"),
        (torch.ones(4, 2), {"threshold_fraction": 0.5}, "No batch can meet"),
        (torch.ones(4, 2), {"class_counts": [3, 0]}, "class_counts must"),
        (torch.ones(4, 2), {"class_counts": []}, "empty"),
        (torch.ones(4, 2), {"num_classes": 2.5}, "whole number"),
        (torch.ones(4, 2), {"strength": float("nan")}, "strength must be finite"),
        (torch.ones(4, 2), {"strength": "1e-2"}, "must be a number"),
        (torch.ones(4, 2), {"mode": "max"}, "'softmin', 'min'"),
        (torch.ones(4, 2), {"backend": "cuda"}, "backend must be"),
        (torch.ones(4, 2), {"evidence": "relu"}, "evidence must be"),
        (torch.ones(4, 2).double(), {"backend": "triton"}, "not torch.float64"),
        (torch.ones(4, 2).double(), {"backend": "numba"}, "not torch.float64"),
        (torch.ones(4, 2, device="meta"), {"backend": "numba"}, "needs a CPU tensor"),
    ],
)
def test_bad_input_names_the_cause(z, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evidence_penalty(z, **options)


def test_compiles_as_one_graph():
    z = lopsided(40, 8)
    compiled = torch.compile(evidence_penalty, fullgraph=True, backend="aot_eager")
    options = {"threshold_fraction": 0.1, "strength": 2.0}
    assert_near(
        value_and_gradient(compiled, z, **options)[1], value_and_gradient(reference_penalty, z, **options)[1]
    )
