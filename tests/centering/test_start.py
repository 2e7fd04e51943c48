import copy
import pickle

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ebr_lightning import CenteringCallback, EBRCallback, StepLimit, center_hyperplanes
from tests.tracing.test_masks import Tokens, padded
from tests.trainer.harness import (
    Net,
    assert_same_weights,
    assert_untouched,
    dataset,
    loader,
    make_trainer,
    weights,
)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *middle, nn.Linear(8, 3))


def assert_moments(z, dims, mean, spread):
    for actual, expected in zip(torch.std_mean(z, dims), (spread, mean), strict=True):
        torch.testing.assert_close(actual, torch.full_like(actual, expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("activation", "mean", "spread"),
    [
        (nn.Tanh(), 0, 0.3),
        (nn.Sigmoid(), 0, 0.6),
        (nn.Hardtanh(0, 4), 2, 0.6),
        (nn.ReLU(inplace=True), 1, 1),
        (nn.GELU(), 1, 1),
    ],
)
def test_every_hidden_layer_of_a_deep_net_ends_up_in_the_data(activation, mean, spread):
    hidden = [each for _ in range(20) for each in (nn.Linear(6, 6), activation)]
    model, x = nn.Sequential(*hidden, nn.Linear(6, 1), nn.Sigmoid()), 5 + torch.randn(4, 16, 6)
    head = weights(model[-2])
    assert center_hyperplanes(model, x) == [str(index) for index in range(0, 40, 2)]
    for index in range(0, 40, 2):
        assert_moments(model[: index + 1](x), (0, 1), mean, spread)
        directions = F.normalize(model[index].weight, dim=1)
        torch.testing.assert_close(directions @ directions.T, torch.eye(6))
    assert torch.equal(weights(model[-2]), head)
    assert_untouched(model)


class TwoHeads(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv1d(6, 32, 1), activation, nn.Conv1d(32, 32, 1), activation)
        self.values, self.aside = nn.Conv1d(32, 2, 1), nn.Conv1d(6, 2, 1)
        self.neck, self.plain = nn.Linear(32, 32), nn.Linear(32, 4, bias=False)

    def forward(self, x):
        hidden = self.trunk(x)
        return self.values(hidden), self.plain(self.neck(hidden.mean(2))), self.aside(x)


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([0.01, -0.02], 0.02),
        ([0.01, torch.nan], 0.01),
        ([0.0, 1.0], 1),
        ([0.0, 0.0], 1),
        ([0.1, 9], 1),
        ([0, 3], 1),
    ],
)
def test_the_heads_are_scaled_down_with_small_targets(values, scale):
    model, x = TwoHeads(nn.ReLU()), torch.randn(64, 6, 2)
    twin = copy.deepcopy(model)
    center_hyperplanes(twin, x)
    center_hyperplanes(model, x, targets=torch.tensor(values).repeat(32))
    for found, plain, factor in zip(model(x), twin(x), (scale, scale, 1), strict=True):
        torch.testing.assert_close(found / factor, plain)
    assert_same_weights(model.neck, twin.neck, tolerance=0)


def test_an_output_that_the_model_scales_down_itself_is_not_scaled_twice():
    model, x = mlp(), torch.randn(64, 6)
    head = weights(model[-1])
    center_hyperplanes(model, lambda: 0.01 * model(x), targets=0.01 * torch.randn(64, 3))
    assert torch.equal(weights(model[-1]), head)


@pytest.mark.parametrize("kind", ["frozen", "tied", "trained"])
def test_a_head_that_is_not_centerings_to_change_stays(kind):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)), torch.randn(64, 16)
    head = model[2].requires_grad_(kind != "frozen")
    if kind == "tied":
        model[1].table = head.weight
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100 * (kind == "trained")):
        optimizer.zero_grad()
        F.mse_loss(model(x), x).backward()
        optimizer.step()
    before = copy.deepcopy(head)
    assert center_hyperplanes(model, x, layers="0", targets=x / 100) == ["0"]
    assert_same_weights(head, before, tolerance=0)


def test_centering_does_not_hurt_a_regression_with_small_targets():
    def error(is_centered):
        torch.manual_seed(0)
        x = torch.randn(1024, 6)
        y = 0.03 * (x[:, :1].sin() + x[:, 1:2] * x[:, 2:3])
        model = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 1))
        if is_centered:
            center_hyperplanes(model, x[:128], targets=y[:128])
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        for rows in torch.randint(768, (300, 128)):
            optimizer.zero_grad()
            F.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        return F.mse_loss(model(x[768:]), y[768:]).item()

    assert error(True) < 1.1 * error(False)


def test_convolutions_are_centered_by_channel_and_normalised_layers_are_left():
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Tanh()),
        *(nn.Dropout(), nn.Flatten(), nn.Linear(64, 3)),
    )
    x, before, random_state = torch.randn(4, 2, 6, 6), copy.deepcopy(model), torch.get_rng_state()
    assert center_hyperplanes(model, x) == ["3"]
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model[:3].state_dict(), before[:3].state_dict(), rtol=0, atol=0)
    assert_moments(model[:4](x), (0, 2, 3), 0, 0.3)


def test_functional_activations_selection_and_frozen_layers():
    model, x = Net(), torch.randn(32, 6)
    model.blocks[1].second.requires_grad_(False)
    assert center_hyperplanes(model, lambda: model(x), layers="blocks.1") == ["blocks.1.first"]
    assert_same_weights(model.blocks[0], Net().blocks[0], tolerance=0)
    block = nn.TransformerEncoderLayer(6, 2, 16, batch_first=True).eval()
    assert center_hyperplanes(block, torch.randn(4, 8, 6)) == ["linear1"]


def test_autocast_does_not_keep_the_old_weights():
    model, x = mlp(), torch.randn(64, 6)
    with torch.autocast("cpu", torch.bfloat16):
        model(x)
        center_hyperplanes(model, x)
        assert (model[0](x).float().std(0) - 0.3).abs().max() < 0.01


def test_a_layer_that_cannot_be_centered_is_named():
    with pytest.warns(UserWarning, match="2 has no bias"):
        assert center_hyperplanes(mlp(nn.Linear(8, 8, bias=False), nn.ReLU()), torch.randn(32, 6)) == ["0"]
    with pytest.raises(ValueError, match="nothing to center"):
        center_hyperplanes(nn.Linear(6, 3), torch.randn(32, 6))


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.randn(3, 6), "8 rows"), (torch.full((9, 6), torch.nan), "NaN"), (torch.ones(9, 6), "the same")],
)
def test_a_bad_batch_is_refused_and_the_weights_are_kept(x, message):
    model = mlp()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        center_hyperplanes(model, x)
    assert_same_weights(model, before, tolerance=0)
    assert_untouched(model)


@settings(max_examples=20)
@given(st.floats(1e-5, 10), st.floats(1e-3, 1), st.sampled_from([0, 1, 10]))
def test_step_limit_matches_its_formula(rate, limit, gain):
    layer = nn.Conv1d(2, 5, 3).double()
    layer.weight.detach().mul_(gain)
    optimizer = torch.optim.SGD(layer.parameters(), rate)
    layer.weight.grad, layer.bias.grad = torch.randn_like(layer.weight), torch.randn_like(layer.bias)
    layer.weight.grad[0], layer.bias.grad[0] = 0, 0
    expected = []
    for neuron in range(5):
        start = torch.cat([layer.weight[neuron].flatten(), layer.bias[neuron, None]])
        step = -rate * torch.cat([layer.weight.grad[neuron].flatten(), layer.bias.grad[neuron, None]])
        allowed = limit * max(start[:-1].norm(), 0.1)
        expected.append(start + (step if step.norm() <= allowed else step / step.norm() * allowed))
    with StepLimit(layer, optimizer, limit):
        optimizer.step()
    torch.testing.assert_close(
        torch.column_stack([layer.weight.flatten(1), layer.bias]), torch.stack(expected)
    )
    before = layer.bias.detach().clone()
    optimizer.step()
    torch.testing.assert_close(layer.bias, before - rate * layer.bias.grad)


def by_hand(batches):
    model = Net()
    center_hyperplanes(model, batches[0][0], sync_ranks=False)
    optimizer = model.configure_optimizers()
    with StepLimit(model, optimizer):
        for batch in batches:
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
    return model


def test_the_callback_equals_the_plain_functions_for_each_new_model():
    callback = pickle.loads(pickle.dumps(CenteringCallback()))
    for model in (Net(), Net()):
        trainer = make_trainer(callbacks=[callback])
        trainer.fit(model, loader())
        assert_same_weights(model, by_hand(2 * list(loader())))
        assert not trainer.optimizers[0]._optimizer_step_post_hooks


def test_resuming_equals_an_unbroken_run(tmp_path):
    def fit(epochs, **arguments):
        model = Net()
        trainer = make_trainer(callbacks=[EBRCallback(verbose=False), CenteringCallback()], max_epochs=epochs)
        trainer.fit(model, loader(), **arguments)
        return model, trainer

    fit(1)[1].save_checkpoint(tmp_path / "half.ckpt")
    state = torch.load(tmp_path / "half.ckpt", weights_only=True)["callbacks"]["CenteringCallback"]
    assert state == {"version": 1, "centered": True}
    assert_same_weights(fit(2, ckpt_path=tmp_path / "half.ckpt")[0], fit(2)[0], tolerance=0)
    with pytest.raises(ValueError, match="version 2"):
        CenteringCallback().load_state_dict({"version": 2})


@pytest.mark.parametrize("resume", [True, False])
def test_a_trained_model_is_never_centered(tmp_path, resume):
    """Whether it comes from a checkpoint made without the callback, or from an earlier `fit` with it."""
    model, trainer = Net(), make_trainer(callbacks=[] if resume else [CenteringCallback()], max_epochs=1)
    trainer.fit(model, loader())
    trainer.save_checkpoint(tmp_path / "trained.ckpt")
    trained = copy.deepcopy(model)
    again = make_trainer(callbacks=[CenteringCallback(step_limit=1e-9)])
    again.fit(model, loader(), ckpt_path=tmp_path / "trained.ckpt" if resume else None)
    assert_same_weights(model, trained)


def test_a_module_without_forward_is_told_what_to_pass():
    class NoForward(Net):
        forward = pl.LightningModule.forward

        def loss(self, batch):
            return F.cross_entropy(Net.forward(self, batch[0]), batch[1])

    with pytest.raises(TypeError, match="forward=lambda"):
        make_trainer(callbacks=[CenteringCallback()]).fit(NoForward(), loader())
    model, callback = NoForward(), CenteringCallback(forward=NoForward.loss)
    make_trainer(callbacks=[callback]).fit(model, loader())
    assert_same_weights(model, by_hand(2 * list(loader())))


class ChecksRanks(Net):
    def train_dataloader(self):
        x, y = dataset(64)[:]
        return iter(list(zip(x.chunk(4), y.chunk(4), strict=True))[self.global_rank :: 2])

    def on_train_end(self):
        gathered = [weights(self) for _ in range(2)]
        dist.all_gather(gathered, weights(self))
        assert torch.equal(*gathered)


@pytest.mark.needs("fork")
def test_two_ranks_equal_one_process_centered_on_the_first_ranks_batch(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, expected = ChecksRanks(), Net()
    make_trainer(callbacks=[CenteringCallback()], strategy="ddp_fork", devices=2, max_epochs=1).fit(model)
    x, y = dataset(64)[:]
    center_hyperplanes(expected, x[:16])
    optimizer = expected.configure_optimizers()
    with StepLimit(expected, optimizer):
        for batch in zip(x.chunk(2), y.chunk(2), strict=True):
            optimizer.zero_grad()
            expected.loss(batch).backward()
            optimizer.step()
    assert_same_weights(model, expected)


def test_padding_is_left_out():
    model, (ids, mask) = Tokens(), padded(0)
    center_hyperplanes(model, lambda: model(ids * mask, mask))
    spread, mean = torch.std_mean(model.hidden(ids)[mask], 0)
    torch.testing.assert_close(torch.stack([spread, mean]), torch.ones(2, 6))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda model: center_hyperplanes(model, torch.ones(4, 2), targets=[1, 0, 1, 0]), "targets"),
        (lambda model: StepLimit(model.parameters(), torch.optim.SGD(model.parameters())), "model"),
        (lambda model: StepLimit(model, torch.optim.SGD), "optimizer"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, name):
    with pytest.raises(TypeError, match=f"{name} must be"):
        call(mlp())
