"""The time of a training step with each geometry penalty, as a multiple of a plain step's.

python -m benchmarks.speed.geometry_cost
"""

import copy
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.flags import base_parser, positive
from benchmarks.harness.tables import Row, publish
from benchmarks.harness.timing import environment, interleaved
from benchmarks.speed.fisher import cnn, mlp
from ebr_lightning import geometry

BATCH_SIZE = 128

Penalty = Callable[[nn.Module, geometry.ForwardPass], Tensor]


def penalties(model: nn.Module) -> dict[str, Penalty]:
    prior = copy.deepcopy(model.state_dict())
    return {
        "fisher_trace_penalty": geometry.fisher_trace_penalty,
        "perturbation_kl": functools.partial(geometry.perturbation_kl, spread=0.01),
        "distillation_kl": functools.partial(geometry.distillation_kl, teacher=copy.deepcopy(model)),
        "pac_bayes_penalty": lambda model, _: geometry.pac_bayes_penalty(
            model, prior, spread=0.1, samples=60_000
        ),
        "dropout_penalty, probes=1": functools.partial(geometry.dropout_penalty, rate=0.2, probes=1),
        "dropout_penalty": functools.partial(geometry.dropout_penalty, rate=0.2),
        "kfac_norm_penalty": geometry.kfac_norm_penalty,
        "curvature_penalty": geometry.curvature_penalty,
    }


def training_step(model: nn.Module, penalty: Penalty | None, x: Tensor, y: Tensor) -> Callable[[], Tensor]:
    """As the callbacks do it, the loss and the penalty share one forward pass."""
    model = copy.deepcopy(model)
    # With a learning rate of 0 the optimizer does all its work, and every round meets the same weights.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0)

    def step() -> Tensor:
        optimizer.zero_grad()
        if penalty is None:
            loss = F.cross_entropy(model(x), y)
        else:
            forward = geometry.ForwardPass(model, x)
            loss = F.cross_entropy(forward.returned, y) + 0.01 * penalty(model, forward)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def measure(
    name: str, model: nn.Module, only: list[str] | None, rounds: int, device: torch.device
) -> list[Row]:
    x, y = torch.randn(BATCH_SIZE, 1, 28, 28, device=device), torch.randint(10, (BATCH_SIZE,), device=device)
    chosen = {key: penalty for key, penalty in penalties(model).items() if not only or key in only}
    steps = {key: training_step(model, penalty, x, y) for key, penalty in {"plain": None, **chosen}.items()}
    seconds = interleaved(steps, rounds, device)
    return [
        {
            "model": name,
            "penalty": key,
            "ms": round(1e3 * times.median().item(), 2),
            "times a plain step": round((times / seconds["plain"]).median().item(), 2),
        }
        for key, times in seconds.items()
    ]


def main() -> None:
    parser = base_parser(__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--only", nargs="+", choices=list(penalties(nn.Identity())), metavar="PENALTY")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rounds = 1 if arguments.quick else arguments.rounds
    rows: list[Row] = []
    for name, model in {"MLP": mlp(), "CNN": cnn()}.items():
        rows += measure(name, model.to(arguments.device), arguments.only, rounds, arguments.device)
    publish(rows, environment(arguments.device), arguments.out / "geometry_cost.csv")


if __name__ == "__main__":
    main()
