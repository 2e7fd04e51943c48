"""The training suite: does the penalty help where training is hard, and is it harmless elsewhere?

    python -m benchmarks.experiments.suite [--part PART ...] [--quick] [--seeds 16 --device cuda]

hard        tasks that go wrong in known ways
ordinary    tasks that train well as they are; fine-tuning downloads a model from Hugging Face
small-loss  precise regressions: small targets, a physics-informed net (PINN), and L1 and likelihood losses
noisy       remedies for 40% wrong labels
ablation    what each piece of the recipe contributes
"""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.experiments.suite_tasks import PARTS, Row
from benchmarks.harness.results import Grid, cell, final, markdown, small_cell
from benchmarks.harness.runner import Runner, parser
from benchmarks.harness.spec import Method


def run_grid(runner: Runner, rows: Mapping[str, Row], methods: Mapping[str, Method]) -> Grid:
    return {
        name: {
            label: runner.run((name, label), row.task, method, row.seeds)
            for label, method in methods.items()
            if row.methods is None or label in row.methods
        }
        for name, row in rows.items()
    }


def table(grid: Grid, field: str, with_mean: bool) -> str:
    labels = list(dict.fromkeys(label for runs in grid.values() for label in runs))
    values = {name: [final(runs.get(label, []), field) for label in labels] for name, runs in grid.items()}
    show = small_cell if field == "test_loss" else cell
    rows = [[name, str(max(map(len, row))), *map(show, row)] for name, row in values.items()]
    if with_mean:
        means = [
            statistics.fmean(map(statistics.fmean, column)) for column in zip(*values.values(), strict=True)
        ]
        rows.append(["**mean**", "", *(f"**{mean:.3f}**" for mean in means)])
    return markdown(["Task", "Seeds", *labels], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    command = parser(__doc__)
    command.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    command.add_argument(
        "--task", nargs="+", default=[""], help="only tasks whose name contains one of these"
    )
    command.add_argument("--method", nargs="+", help="only the methods of these names")
    options = command.parse_args(arguments)
    runner, sections = Runner("suite", options), []
    for part in options.part:
        rows, methods = PARTS[part]
        rows = {name: row for name, row in rows.items() if any(text in name for text in options.task)}
        methods = {label: each for label, each in methods.items() if label in (options.method or methods)}
        grid = {name: runs for name, runs in run_grid(runner, rows, methods).items() if runs}
        if grid and part == "small-loss":
            sections.append(f"## {part}: squared error\n\n{table(grid, 'test_loss', False)}")
        elif grid:
            sections.append(f"## {part}: score\n\n{table(grid, 'test_score', part in ('hard', 'ablation'))}")
        if grid and part == "hard":
            sections.append(f"## {part}: share of one-sided neurons\n\n{table(grid, 'one_sided', True)}")
    if not sections:
        command.error(
            "--task and --method match nothing. The names are in benchmarks/experiments/suite_tasks.py."
        )
    runner.report("\n\n".join(sections))


if __name__ == "__main__":
    main()
