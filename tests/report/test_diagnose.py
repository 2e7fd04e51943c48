import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ebr_lightning import diagnose
from tests.metrics.cases import rank_of
from tests.monitors.models import SickNet, assert_health, health, mlp
from tests.trainer.harness import assert_untouched, dataset


def test_diagnose_prints_every_layer_and_leaves_no_mark(capsys):
    model = SickNet()
    model.head = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), model.head)
    model.blocks[0].eval()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = [module.training for module in model.modules()]
    diagnosis = diagnose(model, DataLoader(dataset(), batch_size=11, shuffle=True))
    assert_health(diagnosis, model.expected(dataset().tensors[0]))
    printed = capsys.readouterr().out.splitlines()
    assert printed[1].split()[:5] == [
        "blocks.0.first",
        "relu",
        "6",
        "56",
        f"{diagnosis.layers[0].one_sided:.1%}",
    ]
    assert diagnosis.verdict in printed
    assert_untouched(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert modes == [module.training for module in model.modules()]
    assert model.head[0].track_running_stats


def test_channels_in_place_activations_and_a_new_batch_norm():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 5, 1), nn.Sigmoid()]
    model, x = nn.Sequential(*layers, nn.Conv2d(5, 1, 1), nn.Sigmoid()), torch.randn(3, 2, 6, 6) + 9
    diagnosis = diagnose(model, [x])
    first, second = (model[:end](x).movedim(1, -1).flatten(0, 2).detach() for end in (2, 4))
    sigmoid = health(second, second.sigmoid(), scaled=2 * second.sigmoid() - 1)
    assert_health(diagnosis, {"1": health(first, first.relu()), "3": sigmoid})
    assert [layer.name for layer in diagnose(model, [x], layers="6").layers] == ["5"]


def test_a_stock_transformer_with_padding_and_a_dict_batch():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    batch = {"src": torch.randn(4, 5, 8), "src_key_padding_mask": torch.arange(5) > torch.arange(4)[:, None]}
    diagnosis = diagnose(model, [batch], mask=lambda batch: ~batch["src_key_padding_mask"])
    assert [layer[:4] for layer in diagnosis.layers] == [
        (f"layers.{i}.linear1", "relu", 16, 10) for i in (0, 1)
    ]


def test_a_frozen_model_keeps_its_last_hidden_layer():
    model = nn.Sequential(mlp(nn.ReLU())[:2], mlp()).requires_grad_(False)
    assert [layer.name for layer in diagnose(model, [torch.randn(9, 8)]).layers] == ["0.0"]


@pytest.mark.parametrize("batch_size", [1, 50])
def test_scale_rank_and_weights_match_their_definitions(batch_size):
    model, x = mlp(nn.GELU(), nn.Tanh()), 3 * torch.randn(100, 8) + 1
    model[0].weight.data[5:] = model[0].weight.data[0]
    diagnosis = diagnose(model, x.split(batch_size), max_batches=100.0)
    for layer, at in zip(diagnosis.layers, (0, 2), strict=True):
        z, y = model[: at + 1](x).detach().double(), model[: at + 2](x).detach()
        expected = {
            "scale": z.var(0, correction=0).mean().sqrt().item(),
            "magnitude": z.square().mean().sqrt().item(),
            "effective_rank": rank_of(y),
            "duplicate": 3 / 8 if at == 0 else 0,
            "firing": (z > 0).double().mean().item(),
            "inputs": 8,
            "gain": model[at].weight.square().sum(1).mean().sqrt().item(),
            "bias": model[at].bias.square().mean().sqrt().item(),
        }
        assert {name: getattr(layer, name) for name in expected} == pytest.approx(expected, rel=1e-4)


def test_differences_between_positions_are_no_signal():
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
    (layer,) = diagnose(model, [torch.randn(1, 1, 9, 9).repeat(6, 1, 1, 1)]).layers
    assert layer.scale == pytest.approx(0, abs=1e-6)
    assert layer.magnitude > 0.1


def test_padding_is_no_part_of_the_sample():
    model, x, mask = mlp(nn.ReLU()), torch.randn(6, 9, 8), torch.rand(6, 9) < 0.5
    padded = diagnose(model, [x.masked_fill(~mask[..., None], math.nan)], mask=lambda batch: mask)
    for name in ("scale", "magnitude", "effective_rank"):
        assert padded.total(name) == pytest.approx(diagnose(model, [x[mask]]).total(name), rel=1e-5)


def test_what_cannot_be_measured_is_named():
    assert "Not measured: 3, as" in str(diagnose(mlp(nn.ReLU(), nn.Softshrink()), [torch.randn(9, 8)]))
    for model, batches, message in [
        (mlp(nn.ReLU()), [], "dataloader is empty"),
        (mlp(nn.ReLU()), torch.ones(3, 8), "Pass a DataLoader"),
        (mlp(nn.ReLU()), lambda: [torch.ones(3, 8)], "dataloader must be batches"),
        (nn.LSTM(8, 8), [torch.ones(3, 8)], "no hidden activation(.|\n)*fused PyTorch op"),
        (nn.ModuleList([mlp()]), [torch.ones(3, 8)], "no forward method"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            diagnose(model, batches)


@pytest.mark.parametrize("option", [{"inputs": "pixel_values"}, {"report": True}, {"verbose": "no"}], ids=str)
def test_a_bad_option_is_named_before_anything_runs(option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} must be"):
        diagnose(nn.Identity(), [], **option)


def test_what_is_no_module_is_named():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not a list"):
        diagnose([nn.Linear(8, 8)], [torch.randn(4, 8)])


def test_the_model_is_freed_at_once_afterwards():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 1))
    weights = [weakref.ref(each) for each in model.parameters()]
    gc.disable()
    try:
        diagnosis = diagnose(model, [torch.randn(9, 4)], verbose=False)
        del model
        assert diagnosis.layers
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
