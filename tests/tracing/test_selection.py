"""Which layers a name, a glob or a type picks."""

import pytest
import torch
from torch import nn

from ebr_lightning import EvidenceRegularizer, diagnose
from tests.tracing.harness import check, model_of


@pytest.mark.parametrize("branch", ["a", "shortcut"])
@pytest.mark.parametrize("option", ["layers", "overrides", "mask"])
def test_either_branch_picks_the_layer_where_they_meet(option, branch, size):
    """As in a ResNet's block that downsamples. The layer has the name of the branch that ran last."""
    x = torch.randn(20, 5)
    options, by_hand = {
        "layers": ({"layers": ["trunk", branch]}, {}),
        "overrides": ({"overrides": {branch: {"strength": 7.0}}}, {"strength": 7.0}),
        "mask": ({"mask": lambda x: {branch: x[:, 0] > 0}}, {"mask": x[:, 0] > 0}),
    }[option]
    model = model_of(lambda m, h, note: note(m.a(h) + m.shortcut(h), **by_hand).relu(), "a", "shortcut")
    assert check(model, x, **options).splitlines()[2].startswith("shortcut ")


@pytest.mark.parametrize(
    ("layers", "expected"),
    [("0", ["0.0"]), ("0.*", ["0.0"]), ("1", ["1.0"]), ("0.1", ["0.0", "1.0"]), (nn.ReLU, ["0.0", "1.0"])],
)
def test_a_block_does_not_pick_the_others_that_share_its_activation(layers, expected):
    shared = nn.ReLU()
    model = nn.Sequential(*[nn.Sequential(nn.Linear(5, 5), shared) for _ in range(2)], nn.Linear(5, 1))
    assert [each.name for each in diagnose(model, [torch.randn(9, 5)], layers=layers).layers] == expected


def test_a_shared_block_can_be_picked_at_any_of_its_places():
    block = nn.Sequential(nn.Linear(5, 5), nn.ReLU())
    model = nn.Sequential(nn.Sequential(block), nn.Sequential(block), nn.Linear(5, 1))
    assert [each.name for each in diagnose(model, [torch.randn(9, 5)], layers="1").layers] == ["0.0.0"]


def test_a_name_with_brackets_is_no_glob():
    model = nn.Sequential()
    for name in ("head[1]", "head1"):
        model.add_module(name, nn.Sequential(nn.Linear(5, 5), nn.ReLU()))
    model.append(nn.Linear(5, 1))
    assert [each.name for each in diagnose(model, [torch.randn(9, 5)], layers="head[1]").layers] == [
        "head[1].0"
    ]


@pytest.mark.parametrize("layers", [0, {"a": 1}, nn.ReLU()])
def test_layers_of_the_wrong_type_are_refused(layers):
    with pytest.raises(TypeError, match="layers takes names"):
        EvidenceRegularizer(nn.Linear(5, 5), layers=layers)
