"""The command-line flags that every benchmark shares."""

import argparse
from pathlib import Path

from benchmarks.harness.datasets import FASHION_MNIST


def base_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="do far less, to check that everything runs")
    parser.add_argument("--out", type=Path, default=Path("outputs"), help="folder for the results")
    return parser


def experiment_parser(description: str | None) -> argparse.ArgumentParser:
    parser = base_parser(description)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="the data set's folder")
    parser.add_argument("--seeds", type=positive, help="seeds a row, in place of the counts that suit a CPU")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)
