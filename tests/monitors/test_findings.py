"""The benchmark's untrained networks on random data, and what a finding says."""

import copy

import pytest
import torch
from torch import nn

import ebr_lightning
from benchmarks.experiments import findings as benchmark
from benchmarks.experiments.findings_networks import BROKEN, HEALTHY, altered, filled, he, mlp
from ebr_lightning import diagnose


def each_of(networks):
    chosen = [each for each in networks if not (each.trained_at or each.pretrained or each.held_out)]
    return pytest.mark.parametrize("network", chosen, ids=lambda network: network.name)


def follow_advice(model, x):
    diagnosis = diagnose(model, [x], verbose=False)
    names = {"model": model, "x": x, "diagnosis": diagnosis, "callbacks": [], "nn": nn, **vars(ebr_lightning)}
    for finding in diagnosis.findings:
        exec(finding.code, names)
    return diagnosis.findings, names


@each_of(HEALTHY)
def test_a_healthy_network_has_no_finding(network):
    diagnosis = diagnose(network.build(), [network.inputs(torch.randn(64, 196))], verbose=False)
    assert (diagnosis.findings, diagnosis.verdict) == ([], "Nothing stands out.")


@each_of(BROKEN)
def test_the_fault_is_named_and_the_code_removes_it(network):
    findings, names = follow_advice(network.build(), network.inputs(torch.randn(64, 196)))
    assert [finding.fault for finding in findings] == [network.fault]
    if names["callbacks"]:
        assert isinstance(*names["callbacks"], ebr_lightning.EBRCallback)
    else:
        assert diagnose(names["model"], [names["x"]], verbose=False).findings == []


@pytest.mark.parametrize("depth", [4, 12])
def test_a_fault_starts_where_it_was_put_and_the_cure_spares_the_layers_before(depth):
    model = altered(he(mlp(depth, 32)), bias=filled(-20), which=slice(2, 3))
    earlier = [each.clone() for each in model[:4].parameters()]
    (finding,), names = follow_advice(model, torch.randn(64, 196))
    assert (finding.fault, finding.layers[0]) == ("dead", "4")
    assert finding.cause == "Its biases, of about 20, outweigh its inputs."
    torch.testing.assert_close(list(model[:4].parameters()), earlier, rtol=0, atol=0)
    assert diagnose(model, [names["x"]], verbose=False).findings == []


def test_a_gradual_collapse_is_traced_back_to_where_the_rank_was_sound():
    model = he(mlp(12, 32, nn.Tanh))
    for layer in model[6:-1:2]:  # Each of these halves all directions but one.
        layer.weight.data = 0.5 * torch.eye(32) + 0.7 / 32
    x = torch.randn(256, 196)
    ranks = {layer.name: layer.effective_rank for layer in diagnose(model, [x], verbose=False).layers}
    (finding,), _ = follow_advice(model, x)
    assert finding.fault == "collapsed_rank"
    assert ranks[finding.layers[0]] > 5
    assert diagnose(model, [x], verbose=False).findings == []


def test_layers_without_biases_get_a_cure_that_runs():
    model, x = mlp(16, 32, bias=False), torch.randn(64, 196)
    (finding,), _ = follow_advice(model, x)
    assert finding.fault == "vanishing"
    assert diagnose(model, [x], verbose=False).findings == []


def test_faults_with_a_sound_layer_between_are_both_named(capsys):
    model = he(mlp(6, 32))
    model[0].weight.data[16:] = model[0].weight.data[:16]
    model[8].bias.data[:] = -20
    diagnosis = diagnose(model, [torch.randn(64, 196)])
    assert [(each.fault, each.layers[0]) for each in diagnosis.findings] == [
        ("duplicate", "0"),
        ("dead", "8"),
    ]
    assert diagnosis.verdict == " ".join(each.summary for each in diagnosis.findings)
    printed = capsys.readouterr().out
    assert all(text in printed for each in diagnosis.findings for text in each[2:])


@pytest.mark.parametrize("rows", [1, 4, 16, 64])
def test_rarely_firing_neurons_are_not_taken_for_dead(rows):
    model = altered(mlp(1, 1024), bias=filled(-1.7))
    diagnosis = diagnose(model, [torch.randn(rows, 196)], verbose=False)
    assert diagnosis.total("dead") > 0.8
    assert diagnosis.findings == []


def test_the_benchmark_counts_a_rescue(monkeypatch):
    monkeypatch.setattr(benchmark, "EPOCHS", 1)
    y = torch.randint(10, (benchmark.TRAIN_SAMPLES + benchmark.TEST_SAMPLES,))
    x = torch.randn(10, 196)[y] + torch.randn(len(y), 196)
    dead = next(each for each in BROKEN if each.fault == "dead")
    rows = [benchmark.judge(each, x, y, seed=0, follows_advice=True) for each in (dead, HEALTHY[0])]
    assert benchmark.summary(rows) == "the right fault alone 1 of 1; false alarms 0 of 1; rescued 1 of 1"


class Tokens(nn.Sequential):
    def __init__(self, size):
        super().__init__(nn.Embedding(50, 16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 3))
        nn.init.normal_(self[0].weight, std=size)


@pytest.mark.parametrize(("size", "faults"), [(1e-3, []), (30, []), (1e3, ["exploding"])])
def test_token_ids_are_never_blamed_for_the_size_of_their_embedding(size, faults):
    findings = diagnose(Tokens(size), [torch.randint(50, (64,))], verbose=False).findings
    assert [finding.fault for finding in findings] == faults


def test_the_data_is_not_blamed_for_what_happens_before_the_chosen_layers():
    model, x = he(mlp(4, 32)), torch.randn(64, 196)
    model[2].weight.data *= 1e3
    assert [each.fault for each in diagnose(model, [x], layers="4", verbose=False).findings] == ["exploding"]
    model[2].weight.data[0, 0] = torch.nan
    (finding,) = diagnose(model, [x], layers="4", verbose=False).findings
    assert (finding.fault, finding.code) == ("nan", None)


def test_the_code_runs_for_a_module_that_feeds_two_activations():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.head = nn.Linear(196, 16), nn.Linear(32, 3)
            nn.init.constant_(self.first.weight, 0.05)

        def forward(self, x):
            z = self.first(x)
            return self.head(torch.cat([z.tanh(), z.relu()], 1))

    (finding,), names = follow_advice(Gated(), torch.randn(64, 196))
    assert finding.layers == ("first (tanh)", "first (relu)")
    assert diagnose(names["model"], [names["x"]], verbose=False).findings == []


def test_a_batch_that_is_tiled_still_has_a_signal():
    x = torch.randn(8, 5, 196).repeat(4, 1, 1)
    assert diagnose(he(mlp(3, 32)), [x], verbose=False).findings == []


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.SyncBatchNorm(16),
        nn.LazyBatchNorm1d,
        lambda: nn.InstanceNorm1d(16, affine=True, track_running_stats=True),
    ],
    ids=["synchronised", "lazy", "instance"],
)
def test_every_new_normalisation_normalises_and_is_left_new(norm):
    blocks = [part for _ in range(14) for part in (nn.Conv1d(16, 16, 1, bias=False), norm(), nn.ReLU())]
    model = nn.Sequential(*blocks, nn.Conv1d(16, 2, 1))
    diagnosis = diagnose(model, [torch.randn(8, 16, 20)], verbose=False)
    assert diagnosis.findings == []
    assert [layer.magnitude for layer in diagnosis.layers] == pytest.approx([1] * 14, abs=0.01)
    assert (model[1].training, model[1].track_running_stats, "forward" in vars(model[1])) == (
        True,
        True,
        False,
    )
    assert not model[1].running_mean.any()


def test_a_grid_that_all_samples_share_is_read_by_position():
    model, grid = he(mlp(3, 32)), torch.randn(32, 196)
    shared, alone = (diagnose(model, [x], verbose=False) for x in (grid.expand(8, 32, 196), grid))
    assert shared.findings == []
    assert shared.total("scale") == pytest.approx(alone.total("scale"), rel=1e-5)


def test_infinite_inputs_get_a_cure_that_works():
    x = torch.randn(64, 196)
    x[3, 5] = torch.inf
    (finding,), names = follow_advice(he(mlp(3, 32)), x)
    assert finding.fault == "unscaled_inputs"
    assert diagnose(names["model"], [names["x"]], verbose=False).findings == []


class Towers(nn.Module):
    """Two networks side by side, which may end in a shared one."""

    def __init__(self, left, right, are_joined):
        super().__init__()
        self.left, self.right = left, right
        self.joined = he(mlp(2, 32, inputs=20)) if are_joined else nn.Identity()

    def forward(self, x):
        return self.joined(torch.cat([self.left(x[:, 0]), self.right(x[:, 1])], 1))


def found_in(model, x, tower=""):
    """The findings that start in `tower`, cut off at its end, and named as they would be without the rest."""
    return [
        (each.fault, [name.removeprefix(tower) for name in each.layers if name.startswith(tower)], each.cause)
        for each in diagnose(model, [x], verbose=False).findings
        if each.layers[0].startswith(tower)
    ]


@pytest.mark.parametrize("are_joined", [False, True], ids=["apart", "joined"])
@each_of(BROKEN)
def test_a_tower_has_the_findings_that_it_has_alone(network, are_joined):
    towers = [(network.build(), network.inputs(torch.randn(64, 196))), (he(mlp(3, 64)), torch.randn(64, 196))]
    for order in (towers, towers[::-1], towers[:1] * 2):
        (left, x_left), (right, x_right) = order
        model, x = Towers(left, copy.deepcopy(right), are_joined), torch.stack([x_left, x_right], 1)
        assert found_in(model, x, "left.") == found_in(left, x_left)
        assert found_in(model, x, "right.") == found_in(right, x_right)


def test_a_tower_of_low_rank_is_not_compared_with_its_neighbour():
    narrow = nn.Sequential(nn.AdaptiveAvgPool1d(1), *mlp(3, 64, nn.Tanh, inputs=1))
    assert found_in(Towers(he(mlp(3, 64)), narrow, are_joined=True), torch.randn(64, 2, 196)) == []


def test_the_cure_of_one_tower_spares_the_other():
    model = Towers(mlp(24, 32), he(mlp(3, 32)), are_joined=True)
    spared = copy.deepcopy(model.right.state_dict())
    (finding,), names = follow_advice(model, torch.randn(64, 2, 196))
    follows = {layer.name: layer.follows for layer in names["diagnosis"].layers}
    assert (follows["right.0"], follows["joined.0"]) == ((), ("left.46", "right.4"))
    assert finding.fault == "vanishing"
    torch.testing.assert_close(model.right.state_dict(), spared, rtol=0, atol=0)
    assert found_in(model, names["x"]) == []


def test_a_dead_second_layer_is_cured_without_the_first():
    model = altered(he(mlp(3, 32)), bias=filled(-20), which=slice(1, 2))
    spared = model[0].weight.clone()
    (finding,), names = follow_advice(model, torch.randn(64, 196))
    assert (finding.fault, finding.layers[0]) == ("dead", "2")
    assert torch.equal(model[0].weight, spared)
    assert found_in(model, names["x"]) == []


def test_the_cure_of_a_head_spares_the_trunk_and_the_other_head():
    heads = Towers(he(mlp(2, 32, inputs=32)), he(mlp(2, 32, inputs=32)), are_joined=False)
    heads.left[0].weight.data *= 1e-7
    model = nn.Sequential(nn.Linear(196, 32), nn.ReLU(), heads)
    spared = copy.deepcopy([model[0].state_dict(), heads.right.state_dict()])
    (finding,), names = follow_advice(model, torch.randn(64, 2, 196))
    assert (finding.fault, finding.layers[0]) == ("vanishing", "2.left.0")
    torch.testing.assert_close([model[0].state_dict(), heads.right.state_dict()], spared, rtol=0, atol=0)
    assert found_in(model, names["x"]) == []
