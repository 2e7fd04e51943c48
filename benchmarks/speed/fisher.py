"""Speed of the Fisher information beside curvlinops, BackPACK and ASDL, on one CPU thread.

python -m benchmarks.speed.fisher            # speed
python -m benchmarks.speed.fisher --memory   # ResNet-50 and distilgpt2, which it downloads
"""

import copy
import itertools
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.harness.flags import base_parser, positive
from benchmarks.harness.tables import Row, publish
from benchmarks.harness.timing import environment, interleaved
from benchmarks.speed import fisher_memory
from ebr_lightning.fisher import onednn

CLASSES = 10
WORK = ["kfac-mc", "kfac-exact", "trace-exact", "diagonal-mc"]
PACKAGES = ["curvlinops-for-pytorch", "backpack-for-pytorch", "asdfghjkl"]
OURS, PORTABLE, PASSES = "ebr-lightning", "without oneDNN", "model's passes"
CPU = torch.device("cpu")


def mlp() -> nn.Module:
    hidden = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, CLASSES))


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, CLASSES)),
    )


class Transformer(nn.Module):
    """Takes an image's rows as tokens. Only `Linear`s have weights, so that the peers leave none out."""

    def __init__(self, width: int = 128, depth: int = 2) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(28, width), nn.Linear(width, CLASSES)
        shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self.blocks = nn.ModuleList(nn.ModuleList(nn.Linear(*each) for each in shapes) for _ in range(depth))

    def forward(self, images: Tensor) -> Tensor:
        x = self.embed(images.flatten(1, 2))
        for project, merge, up, down in self.blocks:
            heads = project(functional.layer_norm(x, x.shape[-1:])).unflatten(-1, (3, 4, -1))
            attended = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
            x = x + merge(attended.transpose(1, 2).flatten(2))
            x = x + down(functional.gelu(up(functional.layer_norm(x, x.shape[-1:]))))
        return self.head(x.mean(1))


# Each model, its number of batches, and their size.
MODELS = {"MLP": (mlp, 16, 256), "CNN": (cnn, 4, 256), "transformer": (Transformer, 2, 64)}


def own_passes(model: nn.Module, batches: list[tuple[Tensor, Tensor]], backward_passes: int) -> None:
    """What any method needs, in plain PyTorch: a forward pass, and backward passes to the first layer."""
    first = next(module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d))
    hidden: list[Tensor] = []
    with first.register_forward_hook(lambda module, args, output: hidden.append(output)):
        for inputs, _ in batches:
            outputs, first_output = model(inputs), hidden.pop()
            for _ in range(backward_passes):
                torch.autograd.grad(outputs, first_output, torch.ones_like(outputs), retain_graph=True)


def compare(name: str, work: str, rounds: int) -> list[Row]:
    """Median milliseconds of each library, once their results are seen to agree."""
    from benchmarks.speed import fisher_peers as peers  # The memory check runs without them.

    torch.manual_seed(0)
    (make, count, size), (structure, fisher_type) = MODELS[name], work.split("-")
    model = make()
    batches = [(torch.rand(size, 1, 28, 28), torch.randint(CLASSES, (size,))) for _ in range(count)]
    runs: dict[str, Callable] = {
        library: partial(run, peers.prepared(library, copy.deepcopy(model)), batches, structure, fisher_type)
        for library, run in peers.LIBRARIES.items()
        if peers.supports(library, model, structure)
    }
    results = {library: run() for library, run in runs.items()}
    # For K-FAC, BackPACK and ASDL treat the bias and a layer's positions in their own ways.
    for library in results.keys() & ({"curvlinops"} if structure == "kfac" else results):
        tolerance = 0.05 if fisher_type == "mc" else 1e-4
        torch.testing.assert_close(results[OURS].trace(), results[library].trace(), rtol=tolerance, atol=0)
    runs[PORTABLE] = mock.patch.object(onednn, "ENABLED", False)(partial(runs[OURS]))
    runs[PASSES] = partial(own_passes, model, batches, 1 if fisher_type == "mc" else CLASSES - 1)
    rows = [{"model": name, "work": work} | _timed(runs, rounds)]
    if work == WORK[0]:
        # BackPACK's blocks for biases are not factored.
        norms = {library: result.norms for library, result in results.items() if library != "BackPACK"}
        rows.append({"model": name, "work": "norms of the factors"} | _timed(norms, rounds))
    return rows


def _timed(runs: dict[str, Callable], rounds: int) -> dict[str, float]:
    times = {name: 1e3 * seconds.median().item() for name, seconds in interleaved(runs, rounds, CPU).items()}
    fastest = min(ms for name, ms in times.items() if name not in (OURS, PORTABLE, PASSES))
    row = {f"{name} ms": round(ms, 1) for name, ms in times.items()}
    row["speed-up"] = round(fastest / times[OURS], 2)
    if PORTABLE in times:
        row[f"speed-up {PORTABLE}"] = round(fastest / times[PORTABLE], 2)
        row["passes' share of that"] = round(times[PASSES] / times[PORTABLE], 2)
    return row


def main() -> None:
    parser = base_parser(__doc__)
    parser.add_argument("--memory", action="store_true", help="measure peak memory instead of speed")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--rounds", type=positive, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    details = environment(CPU)
    if arguments.memory:
        publish(fisher_memory.peaks(), details, arguments.out / "fisher_memory.csv")
        return
    warnings.filterwarnings("ignore", ".*backward hook")  # PyTorch's remarks on the peers' hooks.
    details["hardware"] += f", {torch.backends.cpu.get_cpu_capability()}"
    details["versions"] += "".join(f", {package} {version(package)}" for package in PACKAGES)
    if arguments.quick:
        arguments.rounds, arguments.work = 1, arguments.work[:1]
    cases = itertools.product(arguments.models, arguments.work)
    rows = [row for name, work in cases for row in compare(name, work, arguments.rounds)]
    publish(rows, details, arguments.out / "fisher.csv")


if __name__ == "__main__":
    main()
