"""`LoopRegularizer` in loops that know nothing of it, against the same loops with a hand-written penalty."""

import contextlib
import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EvidenceRegularizer, LoopRegularizer, paused
from tests.trainer.harness import (
    SETTINGS,
    Net,
    assert_same_weights,
    assert_untouched,
    by_hand,
    loader,
    treat_layers_as_large,
    weights,
)


def fit(model, optimizer, accumulate=1, scaler=None, batches=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for at, batch in enumerate(batches or loader(), start=1):
        scaler.scale(model.loss(batch) / accumulate).backward()
        if at % accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model


def with_optimizer(model):
    return model, model.configure_optimizers()


@pytest.mark.parametrize("is_large", [False, True])
def test_equals_a_hand_written_loss_and_leaves_nothing_behind(is_large, monkeypatch):
    treat_layers_as_large(monkeypatch, is_large)
    (model, optimizer), backward = with_optimizer(Net()), torch.autograd.backward
    with LoopRegularizer(model, optimizer, **SETTINGS):
        fit(model, optimizer)
    assert_same_weights(model, fit(*with_optimizer(Net(hand_written=True))))
    assert_untouched(model)
    assert not optimizer._optimizer_step_post_hooks
    assert torch.autograd.backward is backward


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    model, optimizer = with_optimizer(Net())
    model.run_block = lambda block, x: checkpoint(block, x.requires_grad_(), use_reentrant=is_reentrant)
    with LoopRegularizer(model, optimizer, **SETTINGS):
        fit(model, optimizer)
    assert_same_weights(model, fit(*with_optimizer(Net(hand_written=True))))


def test_a_compiled_model():
    model, optimizer = with_optimizer(Net())
    model.compile(backend="aot_eager")
    with LoopRegularizer(model, optimizer, **SETTINGS):
        fit(model, optimizer, batches=list(loader(32)))
    assert_same_weights(model, fit(*with_optimizer(Net(hand_written=True)), batches=list(loader(32))))


def test_an_activation_outside_forward_is_refused_until_it_is_watched():
    def run(model, optimizer):
        model.run_block = lambda block, x: block.act(block.second(F.relu(block.first(x))))
        model.loss = lambda batch: F.cross_entropy(Net.forward(model, batch[0]), batch[1])
        fit(model, optimizer)

    model, optimizer = with_optimizer(Net())
    with pytest.raises(RuntimeError, match="watching"), LoopRegularizer(model, optimizer):
        run(model, optimizer)
    with LoopRegularizer(model, optimizer, **SETTINGS) as regularizer, regularizer.watching():
        run(model, optimizer)
    assert_same_weights(model, fit(*with_optimizer(Net(hand_written=True))))


def test_two_regularizers_and_a_plain_thread_keep_apart():
    first, second, plain = (with_optimizer(Net()) for _ in range(3))
    with LoopRegularizer(*first, **SETTINGS), LoopRegularizer(*second, **SETTINGS):
        thread = threading.Thread(target=fit, args=plain)
        thread.start()
        for each in (first, second):
            fit(*each)
        thread.join()
    assert_same_weights(plain[0], fit(*with_optimizer(Net())), tolerance=0)
    for model, _ in (first, second):
        assert_same_weights(model, fit(*with_optimizer(Net(hand_written=True))))


def test_a_known_scale_serves_accumulation_and_loss_scaling():
    def scaler():
        return torch.amp.GradScaler("cpu", growth_interval=1)

    (model, optimizer), ours = with_optimizer(Net()), scaler()
    with LoopRegularizer(model, optimizer, loss_scale=lambda: ours.get_scale() / 2, **SETTINGS):
        fit(model, optimizer, 2, ours)
    assert_same_weights(model, fit(*with_optimizer(Net(hand_written=True)), 2, scaler()))


@pytest.mark.parametrize("loop", [{"accumulate": 2}, {"scaler": torch.amp.GradScaler("cpu")}])
def test_an_unknown_scale_is_refused_before_any_step(loop):
    model, optimizer = with_optimizer(Net())
    with pytest.raises(RuntimeError, match="loss_scale"), LoopRegularizer(model, optimizer):
        fit(model, optimizer, **loop)
    assert_same_weights(model, Net(), tolerance=0)
    assert_untouched(model)


def test_a_backward_pass_on_another_thread_is_refused():
    model, optimizer = with_optimizer(Net())
    with LoopRegularizer(model, optimizer):
        thread = threading.Thread(target=model.loss(next(iter(loader()))).backward)
        thread.start()
        thread.join()
        with pytest.raises(RuntimeError, match="on this thread"):
            optimizer.step()


def test_the_schedule_and_the_interval_go_on_after_a_resume():
    options = {"every_n_steps": 2, "schedule": lambda step: 1 / (1 + step), **SETTINGS}
    (model, optimizer), state = with_optimizer(Net()), None
    expected, their_optimizer = with_optimizer(Net(hand_written=True))
    for step, batch in enumerate(loader()):
        regularizer = LoopRegularizer(model, optimizer, **options)
        regularizer.load_state_dict(state or regularizer.state_dict())
        with regularizer:
            fit(model, optimizer, batches=[batch])
        state = regularizer.state_dict()
        expected.weigh = lambda block, step=step: 0 if step % 2 else 2 / (1 + step)
        fit(expected, their_optimizer, batches=[batch])
    assert_same_weights(model, expected)


def test_logs_are_means_since_they_were_last_read():
    model, expected = Net(), Net(hand_written=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with LoopRegularizer(model, optimizer, **SETTINGS) as regularizer:
        fit(model, optimizer)
        with paused():
            fit(model, optimizer)
    mean = sum(expected.loss(batch) - model.loss(batch) for batch in loader()).item() / len(loader())
    assert regularizer.logs()["ebr/penalty"] == pytest.approx(mean, abs=1e-5)
    assert regularizer.logs() == {}


def test_passes_that_reach_no_loss_neither_count_nor_pile_up():
    model, optimizer = with_optimizer(Net())
    with LoopRegularizer(model, optimizer, **SETTINGS) as regularizer:
        for batch in loader():
            model(batch[0] + 1)
            fit(model, optimizer, batches=[batch])
            assert not regularizer._engine.tracer.watcher.tape.entries
    assert_same_weights(model, fit(*with_optimizer(Net(hand_written=True))))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.actor = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
        self.target = copy.deepcopy(self.critic)
        self.optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (self.critic, self.actor)]

    def learn(self, hand_written=(), order=(0, 1), critic_size=1):
        for x, y in loader():
            # The actor's pass comes first and has to wait for its loss, as in SAC.
            taken, stored = torch.cat([x, self.actor(x)], 1), torch.cat([x, x[:, :2]], 1)
            for turn in order:
                if turn == 0:
                    loss = critic_size * F.mse_loss(self.critic(stored), y[:, None] + self.target(stored))
                    loss = loss + (by_hand(self.critic[0](stored)) if "critic" in hand_written else 0)
                else:
                    loss = -self.critic(taken).mean() + (
                        by_hand(self.actor[0](x)) if "actor" in hand_written else 0
                    )
                self.optimizers[turn].zero_grad()
                loss.backward()
                self.optimizers[turn].step()
        return self


@pytest.mark.parametrize("layers", [["actor", "critic"], ["actor"], ["critic"]])
def test_each_network_gets_its_own_penalty_and_no_other(layers):
    agent = Agent()
    with LoopRegularizer(agent, agent.optimizers, layers=layers, **SETTINGS):
        agent.learn()
    assert_same_weights(agent, Agent().learn(hand_written=layers))


def test_each_networks_default_strength_follows_its_own_loss():
    def learned(critic_size):
        agent = Agent()
        agent.optimizers[0].param_groups[0]["lr"] /= critic_size
        with LoopRegularizer(agent, agent.optimizers, threshold_fraction=0.4):
            return agent.learn(critic_size=critic_size)

    assert_same_weights(learned(1e-4), learned(1))
    for name in ("actor", "critic"):
        assert (weights(getattr(learned(1), name)) - weights(getattr(Agent().learn(), name))).norm() > 1e-5


def test_a_critic_whose_optimizer_is_not_given_is_left_alone():
    agent = Agent()
    with LoopRegularizer(agent, agent.optimizers[1], **SETTINGS):
        agent.learn()
    assert_same_weights(agent, Agent().learn(hand_written=["actor"]))


def test_a_critic_that_is_passed_through_before_its_own_loss_is_refused():
    agent = Agent()
    with pytest.raises(RuntimeError, match="such as a critic"), LoopRegularizer(agent, agent.optimizers):
        agent.learn(order=(1, 0))


def test_a_model_with_nothing_to_penalize_is_refused():
    model = nn.Linear(6, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with LoopRegularizer(model, optimizer):
        model(torch.randn(8, 6)).sum().backward()
        with pytest.raises(RuntimeError, match="nothing to regularize"):
            optimizer.step()


def test_bad_arguments_are_named():
    model, optimizer = with_optimizer(Net())
    with pytest.raises(TypeError, match="optimizers must be"):
        LoopRegularizer(model, model)
    with pytest.raises(ValueError, match="None of the optimizers"):
        LoopRegularizer(Net(), optimizer)
    with pytest.raises(ValueError, match="loss_scale"):
        LoopRegularizer(model, optimizer, loss_scale=0)
    with pytest.raises(ValueError, match="with 1 optimizer"):
        LoopRegularizer(model, optimizer).load_state_dict({"steps": [3, 3]})


def test_a_gradient_of_the_inputs_alone_carries_no_penalty():
    def attacked(model, optimizer, loss_of):
        for x, y in loader():
            F.cross_entropy(model(x.requires_grad_()), y).backward(inputs=x)
            loss_of((x.detach() + x.grad, y)).backward(inputs=list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
        return model

    (model, optimizer), (expected, theirs) = with_optimizer(Net()), with_optimizer(Net(hand_written=True))
    with LoopRegularizer(model, optimizer, **SETTINGS):
        attacked(model, optimizer, model.loss)
    assert_same_weights(model, attacked(expected, theirs, expected.loss))


def test_an_optimizer_that_is_listed_twice_counts_its_steps_once():
    model, optimizer = with_optimizer(Net())
    with LoopRegularizer(model, [optimizer, optimizer]) as regularizer:
        fit(model, optimizer)
    assert regularizer.state_dict()["steps"] == [len(loader())]


def test_a_block_that_failed_to_open_can_be_opened_later():
    model, optimizer = with_optimizer(Net())
    regularizer = LoopRegularizer(model, optimizer, **SETTINGS)
    with EvidenceRegularizer(model), pytest.raises(RuntimeError, match="count twice"), regularizer:
        pass
    with regularizer:
        fit(model, optimizer)
    assert_same_weights(model, fit(*with_optimizer(Net(hand_written=True))))


def warm_up_the_critic(agent, steps, actor_runs_every, hand_written=False):
    """The critic alone steps, on detached actions. Returns the last inputs and actions of the actor."""
    for step in range(steps):
        if step % actor_runs_every == 0:
            x = torch.randn(16, 6, generator=torch.Generator().manual_seed(step))
            taken = torch.cat([x, agent.actor(x)], 1)
        agent.optimizers[0].zero_grad()
        loss = agent.critic(taken.detach()).square().mean()
        (loss + by_hand(agent.critic[0](taken.detach())) if hand_written else loss).backward()
        agent.optimizers[0].step()
    return x, taken


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("actor_runs_every", [1, 3, 1000])
def test_a_network_that_waits_for_its_loss_gets_its_penalty_and_nothing_piles_up(
    actor_runs_every, is_watched
):
    agent, expected, lengths = Agent(), Agent(), []
    x, taken = warm_up_the_critic(expected, 48, actor_runs_every, hand_written=True)
    (by_hand(expected.actor[0](x)) - expected.critic(taken).mean()).backward()
    regularizer = LoopRegularizer(agent, agent.optimizers, **SETTINGS)
    with regularizer, regularizer.watching() if is_watched else contextlib.nullcontext():
        tracer = regularizer._engine.tracer
        agent.optimizers[0].register_step_post_hook(
            lambda *_: lengths.append(len(tracer.watcher.tape.entries))
        )
        (-agent.critic(warm_up_the_critic(agent, 48, actor_runs_every)[1]).mean()).backward()
    for each in (agent, expected):
        each.optimizers[1].step()
    assert_same_weights(agent, expected)
    assert max(lengths[24:]) <= max(lengths[:24])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_loss_on_a_pass_that_was_forgotten_is_refused(is_compiled):
    agent = Agent()
    torch.compiler.reset()
    actor = torch.compile(agent.actor, backend="aot_eager") if is_compiled else agent.actor
    with LoopRegularizer(agent, agent.optimizers):
        action = actor(torch.randn(16, 6))
        warm_up_the_critic(agent, 16, 1)
        with pytest.raises(RuntimeError, match="optimizer steps ago"):
            action.sum().backward()


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_only_the_forgotten_pass_of_a_reentrant_checkpoint_is_refused(is_forgotten):
    agent, expected, x = Agent(), Agent(), torch.randn(16, 6, requires_grad=True)
    with LoopRegularizer(agent, agent.optimizers, **SETTINGS):
        actions = []
        for _ in range(2):
            actions.append(checkpoint(agent.actor, x + len(actions), use_reentrant=True))
            for _ in range(8):
                agent.optimizers[0].zero_grad()
                agent.critic(torch.randn(16, agent.critic[0].in_features)).sum().backward()
                agent.optimizers[0].step()
        if is_forgotten:
            with pytest.raises(RuntimeError, match="optimizer steps ago"):
                actions[0].sum().backward()
            return
        actions[1].sum().backward()
    (expected.actor(x + 1).sum() + by_hand(expected.actor[0](x + 1))).backward()
    torch.testing.assert_close(agent.actor[0].weight.grad, expected.actor[0].weight.grad)
