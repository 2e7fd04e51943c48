"""Soft actor-critic on Pendulum in one file, as CleanRL writes it. The loop knows nothing of the penalty.

python -m examples.single_file_sac [--steps N]
"""

import argparse
import copy

import gymnasium
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ebr_lightning import LoopRegularizer

DISCOUNT, TEMPERATURE, TARGET_RATE, MAX_TORQUE, BATCH = 0.99, 0.2, 0.005, 2.0, 128


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def act(actor: nn.Module, states: Tensor) -> tuple[Tensor, Tensor]:
    """Actions from -1 to 1, and their log-probabilities."""
    mean, log_spread = actor(states).chunk(2, -1)
    normal = torch.distributions.Normal(mean, log_spread.clamp(-5, 2).exp())
    draw = normal.rsample()
    actions = draw.tanh()
    return actions, normal.log_prob(draw) - (1 - actions.square() + 1e-6).log()


def values(critics: nn.ModuleList, states: Tensor, actions: Tensor) -> Tensor:
    return torch.cat([critic(torch.cat([states, actions], 1)) for critic in critics], 1)


def train(actor: nn.Module, critics: nn.ModuleList, optimizers: list[torch.optim.Adam], steps: int) -> None:
    environment, targets, replay = (
        gymnasium.make("Pendulum-v1"),
        copy.deepcopy(critics),
        torch.empty(steps, 8),
    )
    state, score = torch.as_tensor(environment.reset(seed=0)[0]), 0.0
    for step in range(steps):
        with torch.no_grad():
            action = act(actor, state)[0]
        observed, reward, _, is_over, _ = environment.step(MAX_TORQUE * action.numpy())
        replay[step] = torch.cat([state, action, torch.tensor([reward, *observed])])
        state, score = torch.as_tensor(environment.reset()[0] if is_over else observed), score + float(reward)
        if is_over:
            print(f"step {step + 1}: return {score:.0f}")
            score = 0.0
        if step < BATCH:
            continue

        states, actions, rewards, next_states = replay[torch.randint(step, (BATCH,))].split([3, 1, 1, 3], 1)
        with torch.no_grad():
            next_actions, log_probs = act(actor, next_states)
            next_values = values(targets, next_states, next_actions).amin(1, keepdim=True)
            wanted = rewards + DISCOUNT * (next_values - TEMPERATURE * log_probs)
        critic_loss = F.mse_loss(values(critics, states, actions), wanted.expand(-1, len(critics)))
        descend(optimizers[0], critic_loss)

        actions, log_probs = act(actor, states)
        actor_loss = (TEMPERATURE * log_probs - values(critics, states, actions).amin(1, keepdim=True)).mean()
        descend(optimizers[1], actor_loss)
        for target, parameter in zip(targets.parameters(), critics.parameters(), strict=True):
            target.detach().lerp_(parameter.detach(), TARGET_RATE)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000, help="in the environment")
    steps = parser.parse_args(arguments).steps

    torch.manual_seed(0)
    actor, critics = mlp(3, 2), nn.ModuleList([mlp(4, 1), mlp(4, 1)])
    optimizers = [torch.optim.Adam(each.parameters(), 1e-3) for each in (critics, actor)]
    with LoopRegularizer(nn.ModuleDict({"actor": actor, "critics": critics}), optimizers) as regularizer:
        train(actor, critics, optimizers, steps)
    print(regularizer.summary(), regularizer.logs(), sep="\n")


if __name__ == "__main__":
    main()
