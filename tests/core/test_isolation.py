import threading

import pytest
import torch
from torch import nn

from ebr_lightning._core.isolation import in_eval_mode, isolated, uncompiled, unfused_attention
from ebr_lightning._core.isolation import unfused_recurrence as recurrence
from ebr_lightning.geometry import fisher_trace_penalty
from tests.fisher.models import Net


def compiles():
    graphs = []
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    return bool(graphs)


@pytest.mark.parametrize(
    ("switch", "is_on"),
    [
        (uncompiled, compiles),
        (unfused_attention, torch.backends.cuda.flash_sdp_enabled),
        (lambda: recurrence(nn.GRU(1, 1)), lambda: torch.backends.cudnn.enabled),
    ],
)
def test_threads_that_overlap_hold_a_switch_until_the_last_leaves(switch, is_on):
    has_entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with switch():
            has_entered.set()
            may_leave.wait(60)

    thread = threading.Thread(target=hold)
    try:
        with switch():
            thread.start()
            has_entered.wait(60)
        assert not is_on()
    finally:
        may_leave.set()
        thread.join()
    assert is_on()


@pytest.mark.parametrize("rewrites_weights", [False, True])
def test_only_deliberate_changes_outlast_an_isolated_pass(rewrites_weights):
    model = nn.Sequential(nn.Embedding(4, 3, max_norm=0.1), nn.BatchNorm1d(3), nn.Dropout())
    weight, random_state = model[0].weight.clone(), torch.get_rng_state()
    with isolated(model, seed=1, rewrites_weights=rewrites_weights):
        model(torch.arange(4))
        with in_eval_mode(model, dropout=True):
            assert [each.training for each in model] == [True, False, True]
    assert torch.equal(model[0].weight, weight) != rewrites_weights
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model[1].training
    assert model[1].num_batches_tracked == 0


def test_a_recurrent_penalty_when_cudnn_has_a_precision_for_each_operation(request):
    model, x = Net(lambda m, x: m.gru(x)[0][:, -1], gru=nn.GRU(2, 3, batch_first=True)), torch.randn(4, 2, 2)
    expected = fisher_trace_penalty(model, x, generator=torch.Generator())
    conv, before = torch.backends.cudnn.conv, torch.backends.cudnn.conv.fp32_precision
    request.addfinalizer(lambda: setattr(conv, "fp32_precision", before))
    conv.fp32_precision = "ieee"
    assert fisher_trace_penalty(model, x, generator=torch.Generator()) == expected
