"""Times what the penalty adds to a whole training step, through each interface and for each peer.

    python -m benchmarks.speed.steps [--only 30x10] [--mlp 784-256-256:relu:128] [--compiled] [--threads 2]

Every contender has a model and a Trainer of its own, with a CSV logger, and they take turns step by step.
"""

import argparse
import contextlib
import contextvars
import copy
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from greenlet import greenlet
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from tqdm import tqdm

from benchmarks.harness.tables import publish
from benchmarks.harness.timing import added, common_arguments, environment, interleaved, rounds_within
from benchmarks.speed import peers
from benchmarks.speed.models import Chain, Mlp, Network, ResNet, Transformer
from benchmarks.speed.plots import plot_added_time
from ebr_lightning import EBRCallback, EBRMixin, EvidenceRegularizer

# "defaults" is the callback with no options, whose strength follows the task. The others match the peers.
OURS = ("callback", "mixin", "regularizer", "defaults")
ACTIVATIONS = {"relu": F.relu, "tanh": torch.tanh, "gelu": F.gelu, "silu": F.silu}


class Case(NamedTuple):
    build: Callable[[], Network]
    input_shape: tuple[int, ...]
    precision: Any = "32-true"


def mlp(sizes: list[int], activation: str, batch: int, precision: str = "32-true") -> Case:
    return Case(lambda: Mlp(sizes, ACTIVATIONS[activation]), (batch, sizes[0]), precision)


def cases(device: torch.device) -> dict[str, Case]:
    launch_bound = {
        "5x10 relu": mlp([784] + [10] * 5, "relu", 1000),
        "30x10 relu": mlp([784] + [10] * 30, "relu", 1000),
        "30x10 tanh": mlp([784] + [10] * 30, "tanh", 1000),
        "512-256-128-64-32 tanh": mlp([784, 512, 256, 128, 64, 32], "tanh", 1000),
        "20x37 silu, batch 32": mlp([50] + [37] * 20, "silu", 32),
        "2x256 nn.ReLU, batch 256": Case(lambda: Mlp([17, 256, 256], nn.ReLU()), (256, 17)),
        "2x64 nn.Tanh, batch 64": Case(lambda: Mlp([11, 64, 64], nn.Tanh()), (64, 11)),
        "7x96 relu, batch 200": mlp([40] + [96] * 7, "relu", 200),
        "Sequential 12x48 GELU, batch 64": Case(lambda: Chain([30] + [48] * 12, nn.GELU), (64, 30)),
        "Sequential 3x128 ReLU, batch 128": Case(lambda: Chain([60] + [128] * 3, nn.ReLU), (128, 60)),
    }
    if device.type == "cpu":
        return launch_bound | {
            "8x256 relu, batch 4096": mlp([256] * 9, "relu", 4096),
            "ResNet-14, batch 8": Case(lambda: ResNet((1, 1, 1, 1)), (8, 3, 112, 112)),
            "transformer 6x128": Case(lambda: Transformer(6, 128), (16, 77, 128)),
        }
    return launch_bound | {
        "8x1024 tanh, batch 131072": mlp([1024] * 9, "tanh", 131072, "bf16-true"),
        "ResNet-50, batch 128": Case(lambda: ResNet((3, 4, 6, 3)), (128, 3, 224, 224), "bf16-mixed"),
        "transformer 6x1024": Case(lambda: Transformer(6, 1024), (64, 512, 1024), "bf16-mixed"),
    }


class Module(LightningModule):
    regularizer: EvidenceRegularizer | None = None

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = self.network(*batch)
        return loss if self.regularizer is None else loss + self.regularizer.penalty()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-5)


class MixedIn(EBRMixin, Module):
    pass


def contender(name: str, network: Network, compiled: bool) -> tuple[Module, list[EBRCallback]]:
    network = copy.deepcopy(network)
    module = MixedIn(network) if name == "mixin" else Module(network)
    if isinstance(module, MixedIn):
        module.configure_ebr(**peers.OPTIONS)
    elif name == "regularizer":
        module.regularizer = EvidenceRegularizer(network, **peers.OPTIONS)
    elif name not in ("bare", "callback", "defaults"):
        network.peer = name.removeprefix("compiled ")
        if name.startswith("compiled"):
            network.layer_penalty = torch.compile(peers.penalty, dynamic=False)
            network.cat_penalty = torch.compile(peers.one_cat, dynamic=False)
    if compiled:
        network.compile(dynamic=False)
    options = {"callback": peers.OPTIONS, "defaults": {}}
    return module, [EBRCallback(**options[name])] if name in options else []


@contextlib.contextmanager
def stepper(
    module: Module, callbacks: list, batch: object, **arguments: Any
) -> Iterator[Callable[[], object]]:
    """Yields a function that lets a real `Trainer.fit` run for one more step."""
    caller, is_done = greenlet.getcurrent(), False

    def batches() -> Iterator[object]:
        while not is_done:
            caller.switch()
            yield batch

    with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stdout(None):
        quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = Trainer(
            max_epochs=1, devices=1, logger=CSVLogger(logs), callbacks=callbacks, **quiet, **arguments
        )
        fit = greenlet(lambda: trainer.fit(module, batches()))
        fit.gr_context = contextvars.copy_context()  # it holds the settings of torch.compile
        try:
            yield fit.switch
        finally:
            is_done = True
            while fit:
                fit.switch()
            if module.regularizer is not None:
                module.regularizer.detach()


def check(network: Network, batch: tuple[Tensor, ...]) -> None:
    """Ours and the peers must give the same gradients before their times are compared."""
    gradients = []
    for name in ("regularizer", "per layer", "one cat"):
        module, _ = contender(name, network, compiled=False)
        with (
            module.regularizer or contextlib.nullcontext(),
            torch.backends.cudnn.flags(True, allow_tf32=False),
        ):
            module.training_step(batch).backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in module.parameters()]))
    for theirs in gradients[1:]:
        torch.testing.assert_close(gradients[0], theirs, rtol=0, atol=2e-3 * theirs.abs().max().item())


def measure(name: str, case: Case, arguments: argparse.Namespace) -> dict[str, object]:
    device = arguments.device
    torch.manual_seed(0)
    torch.compiler.reset()
    network = case.build().to(device)
    batch = (
        torch.randn(case.input_shape, device=device),
        torch.randint(10, case.input_shape[:1], device=device),
    )
    check(network, tuple(each[:1000] for each in batch))
    if case.precision == "bf16-true":
        batch = batch[0].bfloat16(), batch[1]

    rivals = ["per layer", "one cat"]
    if not (arguments.quick or arguments.compiled):
        rivals += ["compiled per layer", "compiled one cat"]
    with contextlib.ExitStack() as stack:
        runs = {
            each: stack.enter_context(
                stepper(
                    *contender(each, network, arguments.compiled),
                    batch,
                    accelerator=device.type,
                    precision=case.precision,
                )
            )
            for each in ("bare", *OURS, *rivals)
        }
        for _ in range(16):  # the default strength measures each of its first steps
            runs["defaults"]()
        interleaved(runs, 3, device)
        seconds = interleaved(runs, rounds_within(arguments.seconds, runs, device), device)
    extra = added(seconds, "bare")
    return {
        "case": name,
        "step ms": round(seconds["bare"].median().item() * 1e3, 3),
        **{f"{each} +ms": round(time * 1e3, 3) for each, time in extra.items()},
        "callback / step": round(extra["callback"] / seconds["bare"].median().item(), 3),
        "callback / per layer": round(extra["callback"] / extra["per layer"], 2),
        **{f"{each} / best peer": round(extra[each] / min(map(extra.get, rivals)), 2) for each in OURS},
    }


def own_mlp(text: str) -> tuple[str, Case]:
    try:
        sizes, activation, batch = text.split(":")
        ACTIVATIONS[activation]
        return text, mlp([int(size) for size in sizes.split("-")], activation, int(batch))
    except (ValueError, KeyError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not SIZES:ACTIVATION:BATCH, such as 784-256-256:relu:128, "
            f"with one of {list(ACTIVATIONS)}"
        ) from None


def quieten_lightning() -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    parser.add_argument("--mlp", type=own_mlp, action="append", help="a network of your own")
    parser.add_argument("--compiled", action="store_true", help="put each whole network under torch.compile")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    quieten_lightning()
    torch._dynamo.config.recompile_limit = 64  # a compiled peer needs a graph for each layer shape

    chosen = dict(arguments.mlp or cases(arguments.device))
    chosen = {name: case for name, case in chosen.items() if arguments.only in name}
    if not chosen:
        parser.error(f"--only {arguments.only!r} matches none of {list(cases(arguments.device))}")
    rows = [measure(name, case, arguments) for name, case in tqdm(chosen.items())]
    threads = f"_{arguments.threads}_threads" if arguments.threads > 1 else ""
    path: Path = (
        arguments.out / f"steps_{'compiled_' * arguments.compiled}{arguments.device.type}{threads}.csv"
    )
    publish(rows, environment(arguments.device), path)
    plot_added_time(rows, "per layer", environment(arguments.device), path.with_suffix(".png"))


if __name__ == "__main__":
    main()
