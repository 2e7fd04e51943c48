"""What Python hands to the compiled code. Every field is 64 bits wide, and an address is an integer."""

import struct
from typing import Any, Literal, NamedTuple

import torch

Stage = Literal["forward", "backward", "statistics"]


class Variant(NamedTuple):
    """What is compiled into a kernel. It has no size or stride, so a new shape compiles nothing."""

    stage: Stage
    activation: str
    curve: str
    dtype: torch.dtype
    has_planes: bool
    """True if a vector holds several rows of one neuron, as in NCHW. False if it holds neurons of one row."""
    is_masked: bool
    saves_output: bool


class Task(NamedTuple):
    """One pass over an [outer, neurons, inner] tensor, whose innermost elements are adjacent in memory."""

    kernel: int
    outer: int
    neurons: int
    inner: int
    outer_stride: int
    neuron_stride: int
    strip_outer: int
    strip_neurons: int
    column: int
    """The column of the table that belongs to the task's first neuron."""
    gain: float = 1.0
    center: float = 0.0
    parameter: float = 0.0
    limit: float = 0.0


class Buffers(NamedTuple):
    """A task's tensors. All but `source` are dense. `mask` is [outer, inner]."""

    source: int
    mask: int
    out: int
    incoming: int
    table: int
    """Has a column for each neuron. It holds float64 totals, or in backward the sums' float32 gradient."""
    columns: int
    factor: float
    """Multiplies the table in backward."""


class Call(NamedTuple):
    """Tasks that run together. In memory, the sources, masks and outputs of all tasks follow it."""

    parallel_for: int
    work: int
    tasks: int
    task_count: int
    columns: int
    shares: int
    """The number of threads. Each does its share of every task."""
    table: int
    share_bytes: int
    """How far apart the shares' tables are."""
    incoming: int
    factor: float
    """The penalty's scale or, in backward, its gradient."""
    size: int
    """How many totals each share has. They are added to the first share's, then go to `sums` in float32."""
    sums: int
    rules: int
    value: int
    """Unless this is 0, the call ends by writing the penalty here, and fills `shortfall` and `gradient`."""
    shortfall: int
    gradient: int


def packer(record: Any, addresses: int = 0) -> struct.Struct:
    """Packs a record's fields, and then some addresses."""
    fields = "".join("d" if kind is float else "q" for kind in record.__annotations__.values())
    return struct.Struct(f"{fields}{addresses}q")
