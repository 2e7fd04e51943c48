"""Trains PPO, DQN or SAC from Stable-Baselines3 with the penalty.

python -m examples.stable_baselines [--algorithm PPO] [--steps N]
"""

import argparse

from stable_baselines3 import DQN, PPO, SAC

from ebr_lightning.integrations.stable_baselines3 import EBRCallback

ALGORITHMS = {"PPO": (PPO, "CartPole-v1"), "DQN": (DQN, "CartPole-v1"), "SAC": (SAC, "Pendulum-v1")}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="PPO")
    parser.add_argument("--steps", type=int, default=10_000, help="in the environment")
    options = parser.parse_args(arguments)

    algorithm, environment = ALGORITHMS[options.algorithm]
    callback = EBRCallback()
    algorithm("MlpPolicy", environment, seed=0, verbose=1).learn(options.steps, callback=callback)
    print(callback.summary())


if __name__ == "__main__":
    main()
