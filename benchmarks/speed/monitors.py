"""What each monitor adds to a run at its default interval, and how `diagnose` grows with depth.

    python -m benchmarks.speed.monitors [--quick] [--device cuda] [--rounds 40] [--out FOLDER]

The runs have TensorBoard and CSV loggers.
Two whole runs differ by more than the monitors cost. So one run takes, in shuffled order, plain steps, steps
on which a monitor waits and steps on which it measures; the overhead is one interval of those, over plain.
"""

import functools
import logging
import random
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from operator import sub
from statistics import median

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import Tensor, nn

from benchmarks.harness.flags import base_parser, positive
from benchmarks.harness.tables import publish
from benchmarks.harness.timing import environment, interleaved
from ebr_lightning import FisherMonitor, HealthMonitor, diagnose

MONITORS = (HealthMonitor, FisherMonitor)
# A waiting step is weighed hundreds of times as much as a measuring one, and so is timed more often.
_WAITING_STEPS = 10


class Classifier(LightningModule):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)


def models() -> Iterator[tuple[str, Classifier, Tensor]]:
    def mlp(*widths: int) -> Classifier:
        hidden = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
        return Classifier(*hidden, nn.Linear(widths[-1], 10))

    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, 0, "gelu", batch_first=True), 2)
    yield "30 x 10 MLP, batch 1000", mlp(784, *[10] * 30), torch.randn(1000, 784)
    yield "784-512-256-128 MLP, batch 128", mlp(784, 512, 256, 128), torch.randn(128, 784)
    cnn = Classifier(block(3, 16), block(16, 32), block(32, 64), nn.Flatten(), nn.Linear(1024, 10))
    yield "3-layer CNN, batch 32", cnn, torch.randn(32, 3, 32, 32)
    yield (
        "2-layer transformer, 16 x 16 tokens",
        Classifier(encoder, nn.Flatten(), nn.Linear(1024, 10)),
        torch.randn(16, 16, 64),
    )


class TimedSteps:
    """A loader that sets the Trainer's callbacks before each batch, and times the step that follows."""

    def __init__(self, trainer: Trainer, x: Tensor, rounds: int) -> None:
        self.trainer, self.batch = trainer, (x, torch.randint(10, (len(x),), device=x.device))
        self.callbacks = {"plain": []}
        for monitor in MONITORS:
            self.callbacks[monitor, "waiting"] = [monitor(every_n_steps=10**9)]
            self.callbacks[monitor, "measuring"] = [monitor(every_n_steps=1)]
        self.callbacks["recovering"] = []  # measuring leaves the caches cold for one more step
        quiet = ["plain", *((monitor, "waiting") for monitor in MONITORS)]
        shuffler = random.Random(0)
        self.order: list[object] = []
        for _ in range(rounds):
            self.order += [key for _ in range(_WAITING_STEPS) for key in shuffler.sample(quiet, len(quiet))]
            self.order += [key for monitor in MONITORS for key in ((monitor, "measuring"), "recovering")]
        self.seconds: dict[object, list[float]] = defaultdict(list)

    def __len__(self) -> int:  # with a length, Lightning fetches no batch ahead
        return len(self.order) + 1

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for key in self.order:
            self.trainer.callbacks = self.callbacks[key]
            start = self._now()
            yield self.batch
            if "measuring" in key:  # the loggers' deferred writing is the monitor's cost too
                self.trainer.loggers[0].experiment.flush()
                self.trainer.loggers[1].save()
            self.seconds[key].append(self._now() - start)
        yield self.batch

    def _now(self) -> float:
        if not self.batch[0].is_cuda:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()


def measure(name: str, model: Classifier, x: Tensor, rounds: int) -> Iterator[dict[str, object]]:
    with tempfile.TemporaryDirectory() as folder:
        quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        loggers = [TensorBoardLogger(folder), CSVLogger(folder, "csv")]
        trainer = Trainer(accelerator=x.device.type, devices=1, max_epochs=1, logger=loggers, **quiet)
        steps = TimedSteps(trainer, x, rounds)
        trainer.fit(model, steps)
    plain, recovering = median(steps.seconds["plain"]), steps.seconds["recovering"]
    for index, monitor in enumerate(MONITORS):
        # Neighbouring steps are subtracted, so that drift in the machine cancels.
        waiting = median(map(sub, steps.seconds[monitor, "waiting"], steps.seconds["plain"]))
        measuring = median(steps.seconds[monitor, "measuring"]) + median(recovering[index::2]) - 2 * plain
        interval = monitor.default_interval
        yield {
            "model": name,
            "monitor": monitor.__name__,
            "step_ms": round(plain * 1e3, 2),
            "waiting_adds_ms": round(waiting * 1e3, 3),
            "measuring_adds_ms": round(measuring * 1e3, 1),
            "interval": interval,
            "overhead_percent": round(100 * ((interval - 1) * waiting + measuring) / (interval * plain), 1),
        }


def by_depth(depths: tuple[int, ...], device: torch.device) -> Iterator[dict[str, object]]:
    """A shallow model is diagnosed several times in a row, so that each timing covers as many layers.

    Python collects all its garbage once enough new objects have piled up, which takes a pause of tenths of a
    second. A single short call would nearly always leave its share of that pause to a longer one.
    """
    x, runs = torch.randn(256, 16, device=device), {}
    calls = {depth: max(depths) // depth for depth in depths}

    def diagnose_repeatedly(model: nn.Module, count: int) -> list[str]:
        return [diagnose(model, [x], verbose=False).verdict for _ in range(count)]

    for depth in depths:
        blocks = [part for _ in range(depth) for part in (nn.Linear(16, 16), nn.ReLU())]
        model = nn.Sequential(*blocks, nn.Linear(16, 1)).to(device)
        runs[depth] = functools.partial(diagnose_repeatedly, model, calls[depth])
    for depth, times in interleaved(runs, 5, device).items():
        seconds = times.mean().item() / calls[depth]  # Unlike the median, the mean counts the pauses.
        yield {"layers": depth, "seconds": round(seconds, 2), "ms_a_layer": round(1e3 * seconds / depth, 2)}


def main() -> None:
    parser = base_parser(__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=positive, default=40)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", ".*(LeafSpec|Fisher information leaves out)")
    torch.manual_seed(0)
    rows = [
        row
        for name, model, x in models()
        for row in measure(name, model, x.to(arguments.device), 5 if arguments.quick else arguments.rounds)
    ]
    publish(rows, environment(arguments.device), arguments.out / "monitors.csv")
    rows = list(by_depth((30, 100) if arguments.quick else (300, 1000, 3000), arguments.device))
    publish(rows, environment(arguments.device), arguments.out / "diagnose_depth.csv")


if __name__ == "__main__":
    main()
