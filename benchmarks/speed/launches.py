"""Times the host's share of the Triton kernels, through a driver that does nothing. Needs no GPU.

    python -m benchmarks.speed.launches [--against CHECKOUT]

Tensors are tiny and on the CPU, so a real driver and allocator would add a few microseconds to each side.
`--against` times the kernels of another checkout in the same run.
"""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import triton

from benchmarks.harness.tables import publish
from benchmarks.harness.timing import common_arguments, environment, interleaved, rounds_within
from benchmarks.speed.machine_code import H100_BYTES_PER_SECOND
from benchmarks.speed.stub_driver import StubDriver

CPU = torch.device("cpu")
CALLS = 100

# Beside its activation, a layer is read again in each pass and its gradient is written; then autograd adds
# two gradients, which is two reads and a write.
PASSES_SAVED_BY_FUSING = 6


def calls_into(checkout: Path) -> dict[str, Callable[[], object]]:
    """Imports that checkout's kernels under their usual name, and then forgets the name."""
    with mock.patch.object(sys, "path", [str(checkout / "kernels"), *sys.path]):
        for name in [name for name in sys.modules if name.startswith("ebr_kernels")]:
            del sys.modules[name]
        spec, ops, launch = (
            importlib.import_module(f"ebr_kernels.{n}") for n in ("spec", "ops", "fused.launch")
        )
    if not Path(launch.__file__).resolve().is_relative_to(checkout.resolve()):
        raise SystemExit(f"{checkout} is not a checkout of this project: it has no kernels/ebr_kernels.")
    ops.select = lambda *_: launch  # it would refuse CPU tensors

    relu = spec.Activation("relu")
    job = spec.Job(1, relu.squash, relu)
    z, grad_y = (torch.zeros(4, 32, dtype=torch.bfloat16) for _ in range(2))
    leaf, grad_sums, table = z.clone().requires_grad_(), torch.zeros(3, 32), torch.ones(6, 32)
    rules = spec.Rules(table, False, False) if hasattr(spec, "Rules") else table
    return {
        "forward": lambda: launch.forward(z, None, job),
        "backward": lambda: launch.backward(z, None, grad_y, grad_sums, job),
        "penalty": lambda: launch.penalty(grad_sums, rules, 1.0),
        "fused layer": lambda: torch.autograd.grad(
            ops.activate_with_sums(leaf, 1, relu), leaf, (grad_y, grad_sums)
        ),
        "bare layer": lambda: torch.autograd.grad(leaf.relu(), leaf, grad_y),
    }


def costs(times: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    launchers = {name: times[name] for name in ("forward", "backward", "penalty")}
    added = times["fused layer"] - times["bare layer"]
    return {**launchers, "all three": sum(launchers.values()), "added by a fused layer": added}


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--against", type=Path, help="the root of another checkout")
    arguments = parser.parse_args()
    StubDriver()
    checkouts = {"ours": Path(__file__).parents[2], "theirs": arguments.against}
    calls = {side: calls_into(path) for side, path in checkouts.items() if path}
    runs = {f"{side} {name}": call for side in calls for name, call in calls[side].items()}
    rounds_within(0, runs, CPU)  # compiles
    times = interleaved(runs, rounds_within(arguments.seconds, runs, CPU, CALLS), CPU, CALLS)

    sides = {side: costs({name: times[f"{side} {name}"] for name in calls[side]}) for side in calls}
    rows = []
    for name, ours in sides["ours"].items():
        rows.append(
            {"call": name, **{f"{s} us": round(sides[s][name].median().item() * 1e6, 1) for s in sides}}
        )
        if arguments.against:
            rows[-1]["ours / theirs"] = round((ours / sides["theirs"][name]).median().item(), 2)
    details = environment(CPU)
    details["versions"] += f", triton {triton.__version__}"
    publish(rows, details, arguments.out / "launches.csv")

    seconds = sides["ours"]["added by a fused layer"].median().item()
    elements = seconds * H100_BYTES_PER_SECOND / (PASSES_SAVED_BY_FUSING * torch.bfloat16.itemsize)
    print(
        f"On an H100, fusing a 16-bit layer saves that much time from {elements / 2**20:.1f} x 2^20 elements."
    )


if __name__ == "__main__":
    main()
