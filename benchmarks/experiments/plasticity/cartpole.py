"""DQN on Gymnasium's CartPole at a high replay ratio. Each net of a stack has its own world and replay."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.experiments.plasticity.learner import Learner, Method, Run
from benchmarks.experiments.plasticity.problems import mlp
from benchmarks.experiments.plasticity.remedies import Trial
from benchmarks.experiments.plasticity.stack import Stack

_WORLD = "CartPole-v1"
_STATE, _ACTIONS = 4, 2


@dataclass(frozen=True)
class Dqn:
    """The run. Periods count steps in the world, and each step is followed by `replay_ratio` updates."""

    steps: int = 3000
    random_steps: int = 500
    replay_ratio: int = 8
    batch_size: int = 32
    learning_rate: float = 0.001
    discount: float = 0.99
    exploration: float = 0.1
    target_period: int = 25
    test_period: int = 200
    test_episodes: int = 3


def network(layer_norm: bool, seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    return mlp((_STATE, 64, 64, _ACTIONS), layer_norm)


class Agent:
    """One net's world and what it has seen there: rows of state, next state, action and whether it fell."""

    def __init__(self, seed: int, capacity: int) -> None:
        self.world, self.random = gymnasium.make(_WORLD), np.random.default_rng(seed)
        self.state = self.world.reset(seed=seed)[0]
        self.replay, self.size = np.zeros((capacity, 2 * _STATE + 2), np.float32), 0

    def act(self, best_action: int, exploration: float) -> None:
        action = self.random.integers(_ACTIONS) if self.random.random() < exploration else best_action
        following, _, fell, timed_out, _ = self.world.step(action)
        self.replay[self.size] = *self.state, *following, action, fell
        self.size += 1
        self.state = self.world.reset()[0] if fell or timed_out else following

    def sample(self, rows: int) -> np.ndarray:
        return self.replay[self.random.integers(self.size, size=rows)]


def train(dqn: Dqn, method: Method, trials: Sequence[Trial]) -> list[Run]:
    """A run's curve holds the return of its greedy policy, which is at most 500."""
    learner = Learner(network, "Adam", method, trials)
    target = Stack([network(method.layer_norm, trial.seed) for trial in trials]).requires_grad_(False)
    agents, returns = [Agent(trial.seed, dqn.random_steps + dqn.steps) for trial in trials], []

    def sample(rows: int) -> Tensor:
        return torch.from_numpy(np.stack([agent.sample(rows) for agent in agents], 1))

    for step in range(1 - dqn.random_steps, dqn.steps + 1):
        actions = _best_actions(learner.model, [agent.state for agent in agents])
        for agent, action in zip(agents, actions, strict=True):
            agent.act(action, dqn.exploration if step > 0 else 1.0)
        if step <= 0:
            continue
        states, following, taken, fell = sample(dqn.replay_ratio * dqn.batch_size).split(
            [_STATE, _STATE, 1, 1], 2
        )
        # Every step earns a reward of 1.
        wanted = 1 + dqn.discount * (1 - fell) * target(following)[0].amax(2, keepdim=True)
        for x, *rest in zip(
            *(each.split(dqn.batch_size) for each in (states, taken.long(), wanted)), strict=True
        ):
            learner.step(x, functools.partial(_loss, *rest))
        if step % dqn.target_period == 0:
            target.load_state_dict(learner.model.state_dict())
        if step % dqn.test_period == 0:
            returns.append(sum(_returns(learner.model, seed) for seed in range(dqn.test_episodes)))
    return learner.runs(torch.stack(returns) / dqn.test_episodes, sample(1024)[..., :_STATE])


def _loss(taken: Tensor, wanted: Tensor, values: Tensor) -> Tensor:
    return F.huber_loss(values.gather(2, taken), wanted, reduction="sum") / len(wanted)


@torch.no_grad()
def _best_actions(model: Stack, states: Sequence[np.ndarray]) -> list[int]:
    return model(torch.from_numpy(np.stack(states))[None])[0][0].argmax(1).tolist()


def _returns(model: Stack, seed: int) -> Tensor:
    """Each net's return in one episode with no exploration."""
    worlds = {net: gymnasium.make(_WORLD) for net in range(model.nets)}
    states, totals = [world.reset(seed=seed)[0] for world in worlds.values()], [0.0] * model.nets
    while worlds:
        actions = _best_actions(model, states)
        for net, world in list(worlds.items()):
            states[net], reward, fell, timed_out, _ = world.step(actions[net])
            totals[net] += reward
            if fell or timed_out:
                del worlds[net]
    return torch.tensor(totals)
