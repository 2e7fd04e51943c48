"""`pooled_penalty`: many layers and parts in one autograd node."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ebr_kernels import EVIDENCE_KINDS, Part, Pool, Rule, Squash, pooled_penalty, side_by_side, signed_sums
from tests.reference import DEVICE, as_rows, assert_near, reference_penalty

RULE = Rule(2.0, 0.0, 0.3, True, True, True)
OPTIONS = {"strength": 2.0, "threshold_fraction": 0.3}


def leaf(*shape, dtype=torch.float32):
    return (torch.randn(shape) + 1).to(DEVICE, dtype).requires_grad_()


def two_layers():
    """The second layer runs twice, and before the first."""
    parts = [Part(1, 1, Squash()), Part(0, -1, Squash()), Part(1, 1, Squash())]
    return Pool([RULE] * 2, [3, 5], parts), [leaf(9, 5), leaf(9, 3), leaf(4, 5)]


def two_layers_by_hand(tensors):
    return reference_penalty(tensors[1], **OPTIONS) + reference_penalty(torch.cat(tensors[::2]), **OPTIONS)


def assert_same_gradients(actual, expected, tensors):
    assert_near(actual, expected)
    for ours, theirs in zip(
        *(torch.autograd.grad(each, tensors) for each in (actual, expected)), strict=True
    ):
        assert_near(ours, theirs, ours.dtype)


@settings(max_examples=30)
@given(data=st.data())
def test_any_mix_of_parts(data, backend):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(0)
    widths = data.draw(st.lists(st.sampled_from([1, 5, 19]), min_size=1, max_size=3))
    kinds = [pick("tanh", "tanh", "softsign", "sigmoid") for _ in widths]
    modes = [pick("softmin", "min") for _ in widths]
    layers = data.draw(st.lists(st.integers(0, len(widths) - 1), min_size=1, max_size=5))
    shared_masks = {rows: torch.rand(rows, device=DEVICE) < 0.7 for rows in [(6,), (7,), (3, 4)]}
    parts, leaves, tensors, masks, rows_of = [], [], [], [], [[] for _ in widths]
    for layer in layers:
        rows, squash = pick(*shared_masks), EVIDENCE_KINDS[kinds[layer]]
        dim, mask = pick(1, len(rows)), pick(None, None, shared_masks[rows])
        leaves.append(leaf(*rows, widths[layer], dtype=pick(torch.float32, torch.float32, torch.bfloat16)))
        z = pick(torch.Tensor.contiguous, lambda z: z)(leaves[-1].movedim(-1, dim))
        is_summed = pick(False, False, True)
        parts.append(Part(layer, dim, None if is_summed else squash))
        tensors.append(signed_sums(z, dim, squash, mask, backend) if is_summed else z)
        masks.append(None if is_summed else mask)
        rows_of[layer].append(as_rows(leaves[-1], mask=mask))
    pool = Pool([RULE._replace(softmin=mode == "softmin") for mode in modes], widths, parts)
    expected = sum(
        reference_penalty(torch.cat(rows), evidence=kind, mode=mode, **OPTIONS)
        for rows, kind, mode in zip(rows_of, kinds, modes, strict=True)
        if rows
    )
    assert_same_gradients(
        pooled_penalty(pool, tensors, masks, 0.5, backend=backend)[0] * 6, expected * 3, leaves
    )


@pytest.mark.parametrize("is_summed", [False, True])
@pytest.mark.parametrize("layers", [(0, 1, 2), (1, 2), (2, 0), (1, 0, 1)])
def test_one_part_holds_several_layers(layers, is_summed, backend):
    widths, strengths = [3, 19, 5], [1.0, 2.0, 4.0]
    z = leaf(9, sum(widths[layer] for layer in layers))
    pieces = z.split([widths[layer] for layer in layers], 1)
    expected = sum(
        reference_penalty(
            torch.cat([piece for piece, own in zip(pieces, layers, strict=True) if own == layer]),
            **{**OPTIONS, "strength": strengths[layer]},
        )
        for layer in set(layers)
    )
    rules = [RULE._replace(strength=strength) for strength in strengths]
    pool = Pool(rules, widths, [Part(layers, 1, None if is_summed else Squash())])
    tensor = signed_sums(z, 1, Squash(), None, backend) if is_summed else z
    assert_same_gradients(pooled_penalty(pool, [tensor], backend=backend)[0], expected, [z])


def test_a_part_that_moves_before_backward_keeps_its_gradient(backend):
    pool, tensors = two_layers()
    value, *_ = pooled_penalty(pool, tensors, backend=backend)
    tensors[0].data = tensors[0].data.T.contiguous().T
    assert_same_gradients(value, two_layers_by_hand(tensors), tensors)


def test_one_pool_serves_changing_shapes_and_scales(backend):
    pool, _ = two_layers()
    for step, rows in enumerate([(9, 9, 4), (2, 7, 7), (9, 9, 4), (0, 3, 3)]):
        tensors = [leaf(count, width) for count, width in zip(rows, (5, 3, 5), strict=True)]
        scale = torch.tensor(step + 1.0, dtype=torch.float64, device=DEVICE)
        value, *_ = pooled_penalty(pool, tensors, scale=scale, backend=backend)
        assert value.dtype == torch.float32
        assert_same_gradients(value, two_layers_by_hand(tensors) * (step + 1), tensors)


def test_shortfall_is_the_mean_over_neurons_with_rows(backend):
    z = torch.tensor([[30.0, 30.0], [30.0, -30.0]], device=DEVICE, requires_grad=True)
    _, shortfall, sums = pooled_penalty(
        Pool([RULE] * 2, [4, 2], [Part(1, 1, Squash())]), [z], backend=backend
    )
    assert (shortfall.item(), shortfall.requires_grad) == (0.5, False)
    assert sums.tolist() == [[0, 0, 0, 0, 2, 1], [0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 2, 2]]
    assert not sums.requires_grad


def test_other_ranks_rows_count_and_the_gradient_is_scaled(backend):
    pool, z, elsewhere = Pool([RULE], [5], [Part(0, 1, Squash())]), leaf(9, 5), leaf(6, 5).detach()

    def all_reduce(local):
        assert not local.requires_grad
        return torch.cat([local + signed_sums(elsewhere, 1, Squash()), local], 1)[:, :5], 2

    value, *_ = pooled_penalty(pool, [z], all_reduce=all_reduce, backend=backend)
    expected = reference_penalty(torch.cat([z, elsewhere]), **OPTIONS)
    assert_same_gradients(value, 2 * expected - expected.detach(), [z])


def test_a_rank_with_no_batch(backend):
    z = leaf(9, 5).detach()
    arguments = {"backend": backend, "like": z.bfloat16()}
    value, *_ = pooled_penalty(
        Pool([RULE], [5], []),
        [],
        all_reduce=lambda local: (local + signed_sums(z, 1, Squash()), 2),
        **arguments,
    )
    assert_near(value, reference_penalty(z, **OPTIONS))
    assert [each.item() for each in pooled_penalty(Pool([], [], []), [], **arguments)[:2]] == [0, 0]


def test_differentiating_twice_and_again(backend):
    pool, tensors = two_layers()
    value, *_ = pooled_penalty(pool, tensors, backend=backend)
    once, again = (torch.autograd.grad(value, tensors, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, once, again))
    norms = [
        sum(first.square().sum() for first in torch.autograd.grad(each, tensors, create_graph=True))
        for each in (value, two_layers_by_hand(tensors))
    ]
    assert_same_gradients(*norms, tensors)


def test_a_penalty_whose_gradient_is_cut_off(backend):
    class CutOff(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value: value.clone())
        backward = staticmethod(lambda ctx, grad: None)

    pool, tensors = two_layers()
    CutOff.apply(pooled_penalty(pool, tensors, backend=backend)[0]).backward()
    assert all(tensor.grad is None or not tensor.grad.any() for tensor in tensors)


def test_saved_tensor_hooks_may_change_the_layout(backend):
    pool, tensors = two_layers()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.t().contiguous(), torch.t):
        value, *_ = pooled_penalty(pool, tensors, backend=backend)
    assert_same_gradients(value, two_layers_by_hand(tensors), tensors)


@pytest.mark.filterwarnings("ignore:The .* kernels cannot run")
@pytest.mark.parametrize("disguise", [torch._neg_view, lambda z: torch._efficientzerotensor(z.shape)])
def test_a_known_shape_does_not_vouch_for_a_tensors_memory(disguise):
    pool, tensors = two_layers()
    tensors = [tensor.cpu() for tensor in tensors]
    pooled_penalty(pool, tensors)
    tensors[0] = disguise(tensors[0])
    assert_near(pooled_penalty(pool, tensors)[0], two_layers_by_hand(tensors))


def test_a_part_that_was_overwritten_is_an_error(backend):
    pool, tensors = two_layers()
    tensors[0] = tensors[0].clone()
    value, *_ = pooled_penalty(pool, tensors, backend=backend)
    tensors[0].relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        value.backward()


def test_tensors_that_do_not_fit_the_pool(backend):
    pool, tensors = two_layers()
    with pytest.raises(ValueError, match="3 parts, but 2"):
        pooled_penalty(pool, tensors[:2], backend=backend)
    with pytest.raises(ValueError, match="has 3 neurons"):
        pooled_penalty(pool, [tensors[0]] * 3, backend=backend)


def test_compiles_as_one_graph():
    pool, tensors = two_layers()
    compiled = torch.compile(lambda *zs: pooled_penalty(pool, zs)[0], fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled(*tensors), two_layers_by_hand(tensors), tensors)


def test_tables_that_a_cuda_graph_reads_outlive_the_pool(monkeypatch):
    tables, rule_table = [], Pool.rule_table

    def noting(*arguments):
        tables.append(weakref.ref(table := rule_table(*arguments)))
        return table

    monkeypatch.setattr(Pool, "rule_table", noting)
    pool, tensors = two_layers()
    pooled_penalty(pool, tensors, backend="torch")
    monkeypatch.setattr(side_by_side, "_is_capturing", lambda device: True)
    pooled_penalty(pool, tensors, backend="torch")
    del pool
    assert [table() is not None for table in tables] == [True]


def test_indices_that_only_a_replay_would_fill_are_not_used_outside_the_graph(monkeypatch):
    pool, tensors = two_layers()
    indices = side_by_side._indices
    with monkeypatch.context() as capturing:
        capturing.setattr(side_by_side, "_is_capturing", lambda device: True)
        capturing.setattr(side_by_side, "_indices", lambda *given: map(torch.zeros_like, indices(*given)))
        pooled_penalty(pool, tensors, backend="torch")
    value, *_ = pooled_penalty(pool, tensors, backend="torch")
    assert_same_gradients(value, two_layers_by_hand(tensors), tensors)
