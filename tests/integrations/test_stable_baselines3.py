"""The callback in the real algorithms, against the same runs with the reference penalty added by hand."""

import contextlib
import functools
import itertools
import json
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from ebr_lightning.integrations.stable_baselines3 import EBRCallback
from tests.trainer.harness import SETTINGS, assert_same_weights, assert_untouched, by_hand, weights

OFF_POLICY = {
    "learning_starts": 16,
    "batch_size": 16,
    "buffer_size": 64,
    "train_freq": 8,
    "gradient_steps": 2,
}
ALGORITHMS = {
    "PPO": functools.partial(PPO, env="CartPole-v1", n_steps=16, batch_size=8, n_epochs=2),
    "A2C": functools.partial(A2C, env="CartPole-v1", n_steps=8, use_rms_prop=False),
    "DQN": functools.partial(DQN, env="CartPole-v1", **OFF_POLICY),
    "SAC": functools.partial(SAC, env="Pendulum-v1", **OFF_POLICY),
    "TD3": functools.partial(TD3, env="Pendulum-v1", **OFF_POLICY),
}


class Features(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.Space):
        super().__init__(space, 8)
        self.net = nn.Sequential(nn.Linear(int(np.prod(space.shape)), 8), nn.ReLU())

    def forward(self, observations):
        return self.net(observations)


def build(name, **policy):
    policy = {"net_arch": [8, 8], "optimizer_class": torch.optim.SGD, **policy}
    model = ALGORITHMS[name]("MlpPolicy", seed=0, learning_rate=0.01, device="cpu", policy_kwargs=policy)
    model.set_logger(configure(format_strings=[]))
    return model


@contextlib.contextmanager
def hand_written(model, monkeypatch):
    """Each optimizer's next loss gains the penalty of the latest pass through its own hidden layers."""
    latest, pending = {}, []

    def note(layer, inputs, z):
        if z.requires_grad:
            latest[layer] = z

    for net in model.policy.modules():
        for layer, after in itertools.pairwise(net) if isinstance(net, nn.Sequential) else ():
            # TD3's actor ends in a tanh that squashes its one action.
            if isinstance(after, nn.ReLU | nn.Tanh) and layer.out_features > 1:
                layer.register_forward_hook(note)

    def zero_grad(optimizer, original=torch.optim.SGD.zero_grad):
        trained = {each for group in optimizer.param_groups for each in group["params"]}
        pending.extend(by_hand(z) for layer, z in latest.items() if layer.weight in trained)
        original(optimizer)

    def backward(loss, original=torch.Tensor.backward):
        original(loss + sum(pending))
        pending.clear()

    with monkeypatch.context() as patches:
        patches.setattr(torch.optim.SGD, "zero_grad", zero_grad)
        patches.setattr(torch.Tensor, "backward", backward)
        yield


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        *((name, {}) for name in ALGORITHMS),
        *(
            (name, {"features_extractor_class": Features, "share_features_extractor": is_shared})
            for name in ("PPO", "SAC")
            for is_shared in (True, False)
        ),
    ],
)
def test_equals_a_hand_written_loss(name, policy, monkeypatch):
    model = build(name, **policy).learn(32, callback=EBRCallback(**SETTINGS))
    expected = build(name, **policy)
    with hand_written(expected, monkeypatch):
        expected.learn(32)
    assert_same_weights(model.policy, expected.policy, tolerance=1e-5)
    assert (weights(model.policy) - weights(build(name, **policy).learn(32).policy)).abs().max() > 1e-4
    assert {"ebr/penalty", "ebr/shortfall", "ebr/strength"} <= set(model.logger.name_to_value)
    assert_untouched(model.policy)
    assert "train" not in vars(model)


def test_the_critics_penalty_never_steers_the_policy():
    def actor(callback):
        model = build("SAC")
        model.critic.optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad())
        return model.learn(32, callback=callback).actor

    assert_same_weights(actor(EBRCallback(layers="critic", strength=100.0)), actor(None), tolerance=0)


class SavesAfterRollouts(BaseCallback):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.model.save(self.path)


def test_a_saved_model_holds_no_patch_and_its_schedule_goes_on(tmp_path):
    steps = []

    def callback():
        return EBRCallback(schedule=lambda step: steps.append(step) or 1.0)

    build("PPO").learn(32, callback=[callback(), SavesAfterRollouts(tmp_path / "ppo")])
    loaded = PPO.load(tmp_path / "ppo", env=gymnasium.make("CartPole-v1"), device="cpu")
    assert "train" not in vars(loaded)
    with zipfile.ZipFile(tmp_path / "ppo.zip") as file:
        assert ":serialized:" not in json.loads(file.read("data"))["ebr_state"]
    loaded.learn(16, callback=callback())
    assert steps == [*range(8), *range(4, 8)]


def test_an_error_in_training_leaves_the_model_as_it_was():
    model = build("PPO")
    with pytest.raises(ZeroDivisionError):
        model.learn(16, callback=EBRCallback(schedule=lambda step: 1 / 0))
    assert_untouched(model.policy)
    assert {"train", "_excluded_save_params"}.isdisjoint(vars(model))


def test_options_are_checked_at_construction():
    with pytest.raises(ValueError, match="mode"):
        EBRCallback(mode="max")
    with pytest.raises(ValueError, match="mask"):
        EBRCallback(mask=lambda batch: batch)
