"""Times what an attached penalty adds where it has nothing to do.

    python -m benchmarks.speed.idle

One case is a pass of one row without gradients, as an agent makes to act. The other is a training step
between those that `every_n_steps` picks.
"""

import contextlib
import copy
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.harness.tables import publish
from benchmarks.harness.timing import added, common_arguments, environment, interleaved, rounds_within
from benchmarks.speed.models import Mlp
from benchmarks.speed.steps import Module, quieten_lightning, stepper
from ebr_lightning import EBRCallback, EvidenceRegularizer

NETWORKS = {"2x64": [11, 64, 64], "2x256": [17, 256, 256], "20x37": [50] + [37] * 20}
RARELY = 10**6


def share_added(
    runs: dict[str, Callable[[], object]], seconds: float, device: torch.device, calls: int = 1
) -> dict:
    interleaved(runs, 3, device)
    times = interleaved(runs, rounds_within(seconds, runs, device, calls), device, calls)
    bare = times["bare"].median().item()
    return {"bare us": round(bare * 1e6, 1)} | {
        name: round(time / bare, 3) for name, time in added(times, "bare").items()
    }


def acting(sizes: list[int], seconds: float, device: torch.device) -> dict:
    layers = [each for linear in Mlp(sizes, nn.ReLU()).hidden for each in (linear, nn.ReLU())]
    bare = nn.Sequential(*layers, nn.Linear(sizes[-1], 4)).to(device)
    watched, row = copy.deepcopy(bare), torch.randn(1, sizes[0], device=device)
    with EvidenceRegularizer(watched), torch.no_grad():
        runs = {"bare": lambda: bare(row), "regularizer": lambda: watched(row)}
        return share_added(runs, seconds, device, calls=20) | {"callback": ""}


def between_turns(sizes: list[int], seconds: float, device: torch.device) -> dict:
    network = Mlp(sizes, nn.ReLU()).to(device)
    batch = torch.randn(256, sizes[0], device=device), torch.randint(10, (256,), device=device)
    modules = {name: Module(copy.deepcopy(network)) for name in ("bare", "regularizer", "callback")}
    modules["regularizer"].regularizer = EvidenceRegularizer(
        modules["regularizer"].network, every_n_steps=RARELY
    )
    callbacks = {"callback": [EBRCallback(every_n_steps=RARELY)]}
    with contextlib.ExitStack() as stack:
        runs = {
            name: stack.enter_context(
                stepper(module, callbacks.get(name, []), batch, accelerator=device.type)
            )
            for name, module in modules.items()
        }
        return share_added(runs, seconds, device)


def main() -> None:
    arguments = common_arguments(__doc__).parse_args()
    torch.set_num_threads(1)
    quieten_lightning()
    rows = [
        {"case": f"{name}, {label}", **measure(sizes, arguments.seconds / 3, arguments.device)}
        for label, measure in (("one row without gradients", acting), ("between turns", between_turns))
        for name, sizes in NETWORKS.items()
    ]
    publish(rows, environment(arguments.device), arguments.out / f"idle_{arguments.device.type}.csv")


if __name__ == "__main__":
    main()
