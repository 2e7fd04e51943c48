"""Loss of plasticity: which remedy keeps a network learning when its data keeps changing?

    python -m benchmarks.experiments.plasticity [--part PART ...] [--quick]

permuted           the pixels are shuffled anew for each task
relabelled         the same images get new random labels
class-incremental  a small CNN meets ten new classes at a time
drifting           a regression whose inputs change slowly
cartpole           DQN at a high replay ratio
cost               the time of a step under each method

Finished runs in --out are reused, so an interrupted command carries on.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from benchmarks.experiments.plasticity import cartpole, report
from benchmarks.experiments.plasticity.learner import Learner, learn
from benchmarks.experiments.plasticity.methods import CARTPOLE_KNOBS, METHODS, OPTIMIZERS
from benchmarks.experiments.plasticity.problems import BATCH_SIZE, PROBLEMS
from benchmarks.experiments.plasticity.remedies import Trial
from benchmarks.experiments.plasticity.study import Study
from benchmarks.harness import redo
from benchmarks.harness.flags import experiment_parser
from benchmarks.harness.results import markdown, save_and_print
from benchmarks.harness.runner import without_subnormals
from benchmarks.harness.timing import interleaved

PARTS = [*PROBLEMS, "cartpole", "cost"]


def streams(study: Study, names: Sequence[str]) -> list[str]:
    grid = {
        optimizer: {
            name: {label: study.tuned(name, optimizer, label, method) for label, method in METHODS.items()}
            for name in names
        }
        for optimizer in OPTIMIZERS
    }
    report.plot(grid, study.stem.with_suffix(".png"))
    sections = [
        f"## {each}: online error, first fifth → last fifth\n\n{report.overview(grid[each])}" for each in grid
    ]
    return sections + [
        f"## {name}, {each}\n\n{report.details(grid[each][name])}" for name in names for each in grid
    ]


def reinforcement(study: Study) -> str:
    dqn, runs = cartpole.Dqn(), {}
    if study.options.quick:
        dqn = replace(dqn, steps=5, random_steps=5, replay_ratio=2, test_period=1, test_episodes=1)
    for label, knob in CARTPOLE_KNOBS.items():
        train = functools.partial(cartpole.train, dqn, METHODS[label])
        trials = [Trial(seed, dqn.learning_rate, knob) for seed in study.seeds]
        runs[label] = study.run("cartpole", dqn, label, METHODS[label], train, trials)
    return f"## CartPole\n\n{report.returns(runs)}"


def cost(study: Study) -> str:
    """Each method on one ordinary net, at the setting where its search starts."""
    # A round lasts long enough to include the remedies that act only now and then.
    rounds, calls = (1, 1) if study.options.quick else (5, redo.INTERVAL)
    columns = []
    for problem in (PROBLEMS["permuted"], PROBLEMS["class-incremental"]):
        x, y = (each[:, None] for each in next(problem.stream(study.data, BATCH_SIZE, torch.Generator())))
        steps = {}
        for label, method in METHODS.items():
            trial = Trial(0, problem.rates["Adam"], method.knob["Adam"] if method.knob else 0.0)
            learner = Learner(problem.network, "Adam", method, [trial])
            steps[label] = functools.partial(learn, learner, x, y, problem.widths[-1])
        with without_subnormals():
            seconds = interleaved(steps, rounds, x.device, calls)
        columns.append([f"{(each / seconds['nothing']).median():.2f}" for each in seconds.values()])
    table = markdown(["Method", "MLP", "CNN"], zip(METHODS, *columns, strict=True))
    return f"## Time of a step, relative to nothing\n\n{table}"


def main(arguments: Sequence[str] | None = None) -> None:
    command = experiment_parser(__doc__)
    command.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    options = command.parse_args(arguments)
    study, names = Study(options), [name for name in PROBLEMS if name in options.part]
    sections = streams(study, names) if names else []
    sections += [
        part(study) for name, part in (("cartpole", reinforcement), ("cost", cost)) if name in options.part
    ]
    save_and_print("\n\n".join(sections), study.stem.with_suffix(".md"))


if __name__ == "__main__":
    # These nets are too small to gain from more threads.
    torch.set_num_threads(1)
    main()
