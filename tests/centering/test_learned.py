"""Centering takes new layers of every usual initialisation, and never what has learned."""

import copy
import functools
import itertools
import operator

import jsonargparse
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn import init

from ebr_lightning import CenteringCallback, StepLimit, center_hyperplanes
from tests.trainer.harness import assert_same_weights, make_trainer

WEIGHTS = {
    "default": lambda weight: weight,
    "He normal": init.kaiming_normal_,
    "He uniform": init.kaiming_uniform_,
    "Glorot normal": init.xavier_normal_,
    "Glorot uniform": init.xavier_uniform_,
    "orthogonal": init.orthogonal_,
    "small normal": functools.partial(init.normal_, std=0.02),
    "standard normal": init.normal_,
    "truncated": functools.partial(init.trunc_normal_, std=0.1, a=-0.2, b=0.2),
    "positive": init.uniform_,
    "sparse": functools.partial(init.sparse_, sparsity=0.5),
    "identity": init.eye_,
    "five times": lambda weight: weight.mul_(5),
}
BIASES = {
    "default": lambda bias: bias,
    "zero": init.zeros_,
    "dead": functools.partial(init.constant_, val=-3),
}
SMALL, WIDE, DEEP = (6, 8, 3), (20, 64, 64, 10), (64, *[10] * 8, 1)
KEEPS = "keep their weights"


@torch.no_grad()
def mlp(widths, weights=WEIGHTS["default"], biases=BIASES["default"]):
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    for layer in layers:
        weights(layer.weight), biases(layer.bias)
    return nn.Sequential(*[each for layer in layers for each in (layer, nn.ReLU())][:-1])


def rows_for(model):
    return torch.randn(64, model[0].in_features).to(model[0].weight)


def train(model, steps):
    x, optimizer = rows_for(model), torch.optim.Adam(model.parameters(), 0.01)
    y = (x @ torch.randn(x.shape[1], model[-1].out_features)).sin()
    for _ in range(steps):
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_kept(model, x, **options):
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match=KEEPS):
        assert center_hyperplanes(model, x, **options) == []
    assert_same_weights(model, before, tolerance=0)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_fresh_nets_are_centered(weights):
    for widths, biases in itertools.product((SMALL, WIDE, DEEP), BIASES.values()):
        model = mlp(widths, WEIGHTS[weights], biases)
        assert len(center_hyperplanes(model, rows_for(model))) == len(widths) - 2


@pytest.mark.parametrize("draw", ["standard normal", "five times"])
def test_a_fresh_net_with_all_parameters_drawn_alike_is_centered(draw):
    model = mlp(WIDE, WEIGHTS[draw], WEIGHTS[draw])
    assert center_hyperplanes(model, rows_for(model)) == ["0", "2"]


def test_fresh_weights_stay_fresh_when_copied_loaded_or_cast():
    loaded = mlp(WIDE)
    loaded.load_state_dict(mlp(WIDE).state_dict())
    for model in (loaded, copy.deepcopy(mlp(WIDE, init.kaiming_normal_)), mlp(WIDE).bfloat16()):
        assert center_hyperplanes(model, rows_for(model)) == ["0", "2"]


@pytest.mark.parametrize("weights", ["default", "He normal", "Glorot uniform", "orthogonal", "small normal"])
@pytest.mark.parametrize("steps", [1, 40])
def test_trained_nets_are_kept_on_any_data_whether_stepped_or_loaded(weights, steps):
    for widths, biases in itertools.product((SMALL, WIDE, DEEP), ("default", "zero")):
        trained, loaded = (mlp(widths, WEIGHTS[weights], BIASES[biases]) for _ in range(2))
        loaded.load_state_dict(train(trained, steps).state_dict())
        for model in (trained, loaded):
            assert_kept(model, 3 + rows_for(model))


@pytest.mark.parametrize("weights", ["default", "He normal"])
def test_a_copy_of_a_trained_net_is_kept(weights):
    model = copy.deepcopy(train(mlp(WIDE, WEIGHTS[weights]), 20))
    assert_kept(model, rows_for(model))


def test_learned_weights_under_zero_biases_are_kept():
    model = train(mlp(WIDE), 40)
    for layer in model[::2]:
        init.zeros_(layer.bias)
    assert_kept(model, rows_for(model))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.filterwarnings(f"ignore:.*{KEEPS}")
def test_only_the_fresh_head_of_a_pretrained_backbone_is_centered(is_frozen):
    backbone = train(mlp(WIDE), 20)[:-1].requires_grad_(not is_frozen)
    before = copy.deepcopy(backbone)
    model = nn.Sequential(*backbone, *mlp((64, 32, 2)))
    assert center_hyperplanes(model, rows_for(model)) == ["4"]
    assert_same_weights(backbone, before, tolerance=0)


def test_random_features_that_a_head_has_learned_to_read_are_kept():
    model = mlp(WIDE)
    model[:-1].requires_grad_(False)
    assert_kept(train(model, 20).requires_grad_(), rows_for(model))


def test_only_names_and_globs_give_up_what_was_learned():
    model = train(mlp(WIDE), 20)
    x = rows_for(model)
    assert_kept(model, x, layers=nn.Linear)
    assert_kept(model, x, layers=lambda name, module: True)
    with pytest.warns(UserWarning, match=f"{KEEPS}: 0\\."):
        assert center_hyperplanes(model, x, layers=[nn.Linear, "2"]) == ["2"]
    assert center_hyperplanes(model, x, layers="*") == ["0", "2"]


class Regressor(pl.LightningModule):
    def __init__(self, lr=0.0):
        super().__init__()
        self.lr, self.net = lr, mlp(WIDE, init.kaiming_normal_)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.mse_loss(self(batch[0]), batch[0][:, :10])

    def train_dataloader(self):
        return torch.utils.data.DataLoader([(row,) for row in rows_for(self.net)], batch_size=16)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def test_a_loaded_checkpoint_survives_the_recipe_that_made_it(tmp_path):
    trained, trainer = Regressor(lr=0.01), make_trainer(callbacks=[CenteringCallback()])
    trainer.fit(trained)
    trainer.save_checkpoint(tmp_path / "trained.ckpt")
    loaded = Regressor.load_from_checkpoint(tmp_path / "trained.ckpt")
    with pytest.warns(UserWarning, match=f"{KEEPS}: net.0, net.2"):
        make_trainer(callbacks=[CenteringCallback()]).fit(loaded)
    assert_same_weights(loaded, trained, tolerance=0)


def test_a_fresh_model_that_the_tuner_restored_is_centered(tmp_path):
    model = Regressor(lr=0.01)
    trainer = make_trainer(callbacks=[CenteringCallback()], default_root_dir=tmp_path)
    Tuner(trainer).lr_find(model, num_training=4, update_attr=False)
    model.lr = 0.0
    trainer.fit(model)
    assert abs(model.net[0](rows_for(model.net)).mean() - 1) < 0.2


@pytest.mark.parametrize(
    ("option", "value"), [("layers", 0), ("layers", {"a": 1}), ("step_limit", "1"), ("forward", "net")]
)
def test_a_bad_option_is_named_at_construction(option, value):
    with pytest.raises(TypeError, match=option):
        CenteringCallback(**{option: value})


def test_options_come_from_yaml():
    parser = jsonargparse.ArgumentParser()
    parser.add_class_arguments(CenteringCallback, "centering")
    text = "centering: {layers: [net.0], step_limit: null, forward: operator.call}"
    callback = CenteringCallback(**parser.parse_string(text).centering)
    assert (callback.layers, callback.step_limit, callback.forward) == (["net.0"], None, operator.call)


def test_numpy_limits_become_plain():
    model = mlp(SMALL)
    limit = StepLimit(model, torch.optim.SGD(model.parameters()), np.float32(0.5)).limit
    assert type(limit) is type(CenteringCallback(step_limit=np.float32(0.5)).step_limit) is float


@pytest.mark.parametrize("is_classifier", [False, True])
def test_a_model_that_predicts_its_targets_is_kept_though_only_its_head_was_trained(is_classifier):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 2)), torch.randn(128, 8)
    targets, fresh = x[:, :2].argmax(1) if is_classifier else x[:, :2], copy.deepcopy(model)
    with torch.no_grad():
        model[2].weight.copy_((torch.linalg.pinv(model[:2](x)) @ (x[:, :2] - model[2].bias)).T)
    with pytest.warns(UserWarning, match="keep their weights"):
        assert center_hyperplanes(model, x, targets=targets) == []
    assert center_hyperplanes(fresh, x, targets=targets) == ["0"]
