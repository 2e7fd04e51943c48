"""The time of a Stable-Baselines3 update with the penalty, as a multiple of a plain one.

python -m benchmarks.speed.trainers
"""

import functools

import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import configure

from benchmarks.harness.tables import Row, publish
from benchmarks.harness.timing import common_arguments, environment, interleaved, rounds_within
from ebr_lightning.integrations.stable_baselines3 import EBRCallback

# Each with its default networks and batch size, and the arguments with which `learn` calls `train`.
CASES = {
    "PPO": (functools.partial(PPO, env="CartPole-v1", n_steps=128), {}),
    "DQN": (functools.partial(DQN, env="CartPole-v1"), {"gradient_steps": 1, "batch_size": 32}),
    "SAC": (functools.partial(SAC, env="Pendulum-v1"), {"gradient_steps": 1, "batch_size": 256}),
}


def measure(name: str, seconds: float, device: torch.device) -> Row:
    build, arguments = CASES[name]
    model: BaseAlgorithm = build("MlpPolicy", seed=0, device=device)
    model.set_logger(configure(format_strings=[]))
    callback = EBRCallback()
    model.learn(128, callback=callback)

    def penalized() -> None:
        callback.on_rollout_end()
        model.train(**arguments)

    runs = {"plain": lambda: model.train(**arguments), "penalized": penalized}
    times = interleaved(runs, rounds_within(seconds, runs, device), device)
    return {
        "algorithm": name,
        "plain ms": round(1e3 * times["plain"].median().item(), 2),
        "times a plain update": round((times["penalized"] / times["plain"]).median().item(), 2),
    }


def main() -> None:
    arguments = common_arguments(__doc__).parse_args()
    torch.set_num_threads(1)
    rows = [measure(name, 0.5 if arguments.quick else arguments.seconds, arguments.device) for name in CASES]
    publish(rows, environment(arguments.device), arguments.out / "trainers.csv")


if __name__ == "__main__":
    main()
