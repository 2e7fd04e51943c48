"""Each example runs, and its table shows every hidden layer with a penalty."""

import pytest

from examples import single_file_sac, stable_baselines, transformers_trainer


@pytest.mark.parametrize(
    ("example", "arguments", "layers"),
    [
        (stable_baselines, ["--algorithm", "DQN", "--steps", "120"], 2),
        (stable_baselines, ["--algorithm", "SAC", "--steps", "104"], 6),
        (transformers_trainer, ["--steps", "5"], 2),
        (single_file_sac, ["--steps", "140"], 6),
    ],
)
def test_the_example_runs(example, arguments, layers, capsys):
    example.main(arguments)
    assert capsys.readouterr().out.count("threshold") == layers
