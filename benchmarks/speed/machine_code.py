"""Compiles the kernels that real calls would launch, with no GPU, and reads their machine code.

    python -m benchmarks.speed.machine_code [--arch 90] [--only gelu] [--out FOLDER]

Counts are instructions in the main loop for each element of the tensor, so idle lanes count against a case.
"Budget used" is the time that the busiest pipe needs, over the time that an H100 needs to move the bytes: up
to 1, memory is the limit. "Warp bytes" are the adjacent bytes that a warp touches in one load or store.
"""

import math
from typing import Any, NamedTuple, get_args

import torch
import triton

from benchmarks.harness.flags import base_parser
from benchmarks.harness.tables import publish
from benchmarks.speed import sass
from benchmarks.speed.stub_driver import H100_PROCESSORS, Received, StubDriver
from ebr_kernels.fused import launch
from ebr_kernels.spec import Activation, ActivationName, Job, Squash

H100_BYTES_PER_SECOND = 3.35e12
_CYCLES_PER_BYTE = H100_PROCESSORS * 1.7e9 / H100_BYTES_PER_SECOND
_LANES_PER_CYCLE = sass.Instructions(issued=128, alu=64, sfu=16)
_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


class Case(NamedTuple):
    """Neurons are on the second axis. An activation of "none" gives the sums alone."""

    activation: str
    shape: tuple[int, ...]
    traits: str = ""
    """Any of: masked, channels-last, crossed (the gradient has the other layout), summed, misaligned."""
    dtype: str = "bf16"

    def __str__(self) -> str:
        return f"{self.activation} {'x'.join(map(str, self.shape))} {self.dtype} {self.traits}".strip()


WITHIN_BUDGET = [
    *(Case(name, (512, 1024)) for name in (*get_args(ActivationName), "none")),
    Case("gelu", (512, 1024), dtype="f32"),
    Case("mish", (512, 1024), dtype="f32"),
    Case("gelu", (512, 1024), "masked"),
    Case("gelu", (512, 1024), "summed"),
    Case("relu", (8, 64, 56, 56)),
    Case("relu", (8, 64, 56, 56), "channels-last"),
    Case("relu", (8, 64, 56, 56), "crossed"),
    Case("relu", (128, 512, 7, 7)),
    Case("relu", (128, 512, 7, 7), "crossed"),
    Case("relu", (4, 64, 4096)),
    Case("gelu", (4, 64, 4096), "masked"),
    Case("gelu", (4, 384, 1500), "crossed"),
    Case("silu", (4096, 1001), dtype="f16"),
    # Nothing was tuned to these.
    Case("gelu", (3, 80, 2999)),
    Case("silu", (96, 250, 173)),
    Case("relu", (5, 96, 1501), "masked"),
    Case("hardswish", (200, 72, 5, 5)),
    Case("leaky_relu", (40, 125, 13, 13), dtype="f16"),
    Case("gelu", (1023, 50257)),
    Case("gelu", (100_000, 10)),
    Case("tanh", (99_991, 3)),
    Case("silu", (65_536, 72)),
    Case("selu", (777, 1111), "misaligned"),
]

# The costliest activations, and elements that load one at a time beside a mask or idle lanes.
HARDEST = [
    Case("gelu", (128, 512, 7, 7), "crossed"),
    Case("mish", (128, 512, 7, 7), "crossed"),
    Case("mish", (48, 255, 13, 13), dtype="f16"),
    Case("softplus", (5, 96, 1501), "masked"),
    Case("softplus", (512, 1024), dtype="f32"),
    Case("celu", (4, 100, 36, 36), "misaligned", "f32"),
    Case("hardswish", (119, 128, 79), "masked"),
    Case("gelu", (100_000, 10), "masked"),
]


def launches(stub: StubDriver, case: Case) -> list[Received]:
    """What reaches the driver in a forward and a backward pass."""
    offset = int("misaligned" in case.traits)
    z = torch.empty(math.prod(case.shape) + offset, dtype=_DTYPES[case.dtype])[offset:].view(case.shape)
    transposed = torch.empty(z.movedim(1, -1).shape, dtype=z.dtype).movedim(-1, 1)
    z = transposed if "channels-last" in case.traits else z
    grad = (
        transposed
        if "crossed" in case.traits
        else z.new_empty(()).expand_as(z)
        if "summed" in case.traits
        else z
    )
    mask = torch.ones(z[:, :1].shape, dtype=torch.bool) if "masked" in case.traits else None
    activation = None if case.activation == "none" else Activation(case.activation, 1.0)
    job = Job(1, activation.squash if activation else Squash(), activation)
    with stub.recording() as received:
        _, sums = launch.forward(z, mask, job)
        launch.backward(z, mask, grad if activation else None, sums, job)
    return received


def measure(case: Case, received: Received) -> dict[str, Any]:
    kernel, arguments = received.kernel, received.arguments
    tile, itemsize = arguments["TILE"], _DTYPES[case.dtype].itemsize
    tiles = arguments["outers"] * math.ceil(arguments["rows"] / tile.rows)
    tiles *= math.ceil(arguments["columns"] / tile.columns)
    threads = kernel.metadata.num_warps * 32
    counts = [count * threads * tiles / math.prod(case.shape) for count in sass.main_loop(kernel)]

    runs = [run for name, run in arguments.items() if name.endswith("_RUN")]
    cycles = (len(runs) - (case.activation == "none")) * itemsize * _CYCLES_PER_BYTE
    adjacent_axes = {("rows", "columns").index(run) for run in runs if run != "none"}
    # A gradient that is one number for all elements is read from the cache, in any order.
    spread = [
        each for each in sass.warp_runs(kernel, case.dtype) if "none" not in runs or each[0] in adjacent_axes
    ]
    is_coalesced = {axis for axis, _ in spread} == adjacent_axes
    registers, spilled = sass.resources(kernel)
    return {
        "case": str(case),
        "pass": kernel.name.removeprefix("sums_"),
        **{name: round(count, 1) for name, count in zip(("instructions", "ALU", "SFU"), counts, strict=True)},
        "budget used": round(
            max(n / lanes for n, lanes in zip(counts, _LANES_PER_CYCLE, strict=True)) / cycles, 2
        ),
        "widest load": sass.widest_load(kernel),
        "warp bytes": min(length for _, length in spread) * itemsize if is_coalesced else itemsize,
        "registers": registers,
        "spilled bytes": spilled,
    }


def main() -> None:
    parser = base_parser(__doc__)
    parser.add_argument("--arch", type=int, default=90)
    parser.add_argument("--only", default="", help="keep the cases whose name holds this")
    arguments = parser.parse_args()
    stub = StubDriver(arguments.arch)
    cases = [case for case in (*WITHIN_BUDGET, *HARDEST) if arguments.only in str(case)]
    cases = cases[:1] if arguments.quick else cases
    rows = [measure(case, received) for case in cases for received in launches(stub, case)]
    details = {"target": f"sm_{arguments.arch}", "versions": f"triton {triton.__version__}"}
    publish(rows, details, arguments.out / "machine_code.csv")


if __name__ == "__main__":
    main()
