"""Times one layer's penalty against eager PyTorch and torch.compile, after checking that all agree.

    python -m benchmarks.speed.kernels [--quick] [--shape 64x256x7x7:relu:fp16:nhwc]

An activation's row gives the time that the penalty adds to its forward and backward pass. A "none" row
times the forward pass of `evidence_penalty` alone. On a GPU the times are of CUDA graph replays.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from benchmarks.harness.tables import publish
from benchmarks.harness.timing import (
    added,
    common_arguments,
    environment,
    interleaved,
    replayable,
    rounds_within,
)
from benchmarks.speed import peers
from benchmarks.speed.plots import plot_added_time
from ebr_kernels import Activation, Part, Pool, activate_with_sums, pooled_penalty
from ebr_lightning import Options, evidence_penalty

ACTIVATIONS: dict[str, Any] = {
    "none": None,
    "tanh": torch.tanh,
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAYOUTS = {3: ["ncl"], 4: ["nhwc"]}

# The first three of each list are the quick mode. From the marked line on, nothing was tuned to them.
SHAPES = {
    "cpu": [
        *("4096x1024:tanh:fp32", "4096x1024:relu:fp32", "4096x1024:none:fp32", "32x128x1024:gelu:fp32"),
        *("32x64x56x56:relu:fp32", "3001x1001:silu:fp32", "32x4099:relu:fp32", "64x512x7x7:relu:fp32"),
        *("9x333x768:gelu:bf16", "262144x16:none:fp32"),
        # Not tuned to
        *("5000x700:relu:fp32", "20x150x1280:gelu:fp32", "10x200x1777:silu:fp32:ncl"),
        *("40x96x33x33:relu:fp32", "40x96x33x33:relu:fp32:nhwc", "7000x500:silu:bf16"),
    ],
    "cuda": [
        *("16384x4096:tanh:bf16", "16384x4096:relu:bf16", "16384x4096:none:bf16", "4096x4096:tanh:bf16"),
        *("16384x4096:tanh:fp32", "64x512x4096:gelu:bf16", "1048576x64:tanh:bf16", "1048576x64:none:bf16"),
        *("128x256x56x56:relu:bf16", "128x256x56x56:relu:bf16:nhwc", "128x256x56x56:none:bf16"),
        # Not tuned to
        *("70001x1001:silu:fp16", "32x4099:relu:fp32", "1024x2048x7x7:relu:fp16", "61x333x3072:gelu:fp16"),
    ],
}
_BEYOND_L2_BYTES = 2**28


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    activation: str
    dtype: torch.dtype
    layout: str

    @property
    def neuron_dim(self) -> int:
        return 2 if len(self.shape) == 3 and self.layout != "ncl" else 1


def parse_case(text: str) -> Case:
    """SHAPE[:ACTIVATION[:DTYPE[:LAYOUT]]]. Neurons are second in four axes or with ncl, and else last."""
    given = text.lower().split(":")
    sizes, activation, dtype, *layout = given + ["", "relu", "fp32"][len(given) :]
    shape = tuple(int(size) if size.strip().isdecimal() else 0 for size in sizes.replace(",", "x").split("x"))
    is_known = activation in ACTIVATIONS and dtype in DTYPES and layout in ([], LAYOUTS.get(len(shape)))
    if not is_known or 0 in shape or not 2 <= len(shape) <= 4:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not SHAPE[:ACTIVATION[:DTYPE[:LAYOUT]]], such as 4096x1024:relu:bf16, with two to "
            f"four axes, one of {list(ACTIVATIONS)} and one of {list(DTYPES)}. "
            "LAYOUT is ncl for a Conv1d's three axes, or nhwc for four that are channels-last"
        )
    return Case(text, shape, activation, DTYPES[dtype], "".join(layout))


def contenders(case: Case, device: torch.device) -> dict[str, Callable[[Tensor], tuple[Tensor, ...]]]:
    dim, activate = case.neuron_dim, ACTIVATIONS[case.activation]
    rule = Options(**peers.OPTIONS).rule(radial=False)
    pool = Pool([rule], [case.shape[dim]], [Part(0, dim, None)])

    def ours(z: Tensor) -> tuple[Tensor, ...]:
        if activate is None:
            return (evidence_penalty(z, neuron_dim=dim, **peers.OPTIONS),)
        y, sums = activate_with_sums(z, dim, Activation(case.activation))
        return y, pooled_penalty(pool, [sums])[0]

    def eager(z: Tensor) -> tuple[Tensor, ...]:
        if activate is None:
            return (peers.penalty(z, dim),)
        y = activate(z)
        return y, peers.penalty(z, dim, y if activate is torch.tanh else None)

    def bare(z: Tensor) -> tuple[Tensor, ...]:
        return (z.clone() if activate is None else activate(z),)

    return {"bare": bare, "ours": ours, "eager": eager, "compiled": torch.compile(eager, dynamic=False)}


def check(functions: dict[str, Callable[[Tensor], tuple[Tensor, ...]]], z: Tensor) -> None:
    """The penalty and its gradient must agree. The gradient is scaled up as a loss scaler would."""
    results = []
    for name in ("eager", "ours", "compiled"):
        value = functions[name](z)[-1]
        results.append((value.detach(), torch.autograd.grad(value * 2**15, z)[0].float()))
    tolerance = max(4 * torch.finfo(z.dtype).eps, 1e-3)
    for result in results[1:]:
        for actual, expected in zip(result, results[0], strict=True):
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def measure(case: Case, device: torch.device, budget: float) -> dict[str, object]:
    torch.manual_seed(0)
    torch.compiler.reset()
    size = math.prod(case.shape) * case.dtype.itemsize
    offset_shape = [n if dim == case.neuron_dim else 1 for dim, n in enumerate(case.shape)]
    z = (torch.randn(case.shape, device=device) + 2 * torch.randn(offset_shape, device=device)).to(case.dtype)
    z = z.contiguous(memory_format=torch.channels_last) if case.layout == "nhwc" else z
    functions = contenders(case, device)
    check(functions, z.detach().requires_grad_())

    copies = min(max(_BEYOND_L2_BYTES // size, 1), 16) if device.type == "cuda" else 1
    inputs = [z.clone() for _ in range(copies)]
    incoming = torch.randn_like(z), torch.ones((), device=device)

    def timed(function: Callable[[Tensor], tuple[Tensor, ...]]) -> Callable[[], None]:
        def run() -> None:
            for each in inputs:
                if case.activation == "none":
                    function(each)
                else:
                    outputs = function(leaf := each.detach().requires_grad_())
                    torch.autograd.grad(outputs, leaf, incoming[: len(outputs)])

        return replayable(run) if device.type == "cuda" else run

    runs = {name: timed(function) for name, function in functions.items()}
    calls = 10 if device.type == "cuda" else 1
    times = interleaved(runs, rounds_within(budget, runs, device, calls), device, calls)
    times = {name: each / copies for name, each in times.items()}
    bare = times["bare"].median().item()
    if case.activation == "none":
        extra = {name: each.median().item() for name, each in times.items() if name != "bare"}
        # A copy moves each byte twice, and the penalty reads it once.
        headline = {"share of copy bandwidth": round(bare / 2 / extra["ours"], 2)}
    else:
        extra = added(times, "bare")
        headline = {"ours / bare": round(extra["ours"] / bare, 2)}
    best = min(extra["eager"], extra["compiled"])  # below 0 if it brings a faster activation
    return {
        "case": case.name,
        "MB": round(size / 2**20, 1),
        "bare ms": round(bare * 1e3, 4),
        **{f"{name} +ms": round(time * 1e3, 4) for name, time in extra.items()},
        "ours / best peer": round(extra["ours"] / best, 2) if best > 0 else "",
        **headline,
    }


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--shape", type=parse_case, action="append", help=parse_case.__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="on a CPU")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    device = arguments.device
    cases = arguments.shape or [
        parse_case(text) for text in SHAPES[device.type][: 3 if arguments.quick else None]
    ]
    rows = [measure(case, device, arguments.seconds) for case in tqdm(cases)]
    threads = f"_{arguments.threads}_threads" if device.type == "cpu" and arguments.threads > 1 else ""
    path = arguments.out / f"kernels_{device.type}{threads}.csv"
    publish(rows, environment(device), path)
    plot_added_time(rows, "eager", environment(device), path.with_suffix(".png"))


if __name__ == "__main__":
    main()
