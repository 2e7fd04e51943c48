"""What Python hands to the compiled code. Every field is 64 bits wide, and an address is an integer."""

import struct
from typing import Any, Literal, NamedTuple

import torch

Stage = Literal["forward", "backward", "statistics"]


class Variant(NamedTuple):
    """All that is compiled into a kernel. No size or stride is."""

    stage: Stage
    activation: str
    curve: str
    dtype: torch.dtype
    has_planes: bool
    """Whether a vector holds rows of one neuron, as in NCHW, or neurons of one row."""
    is_masked: bool
    saves_output: bool


class Task(NamedTuple):
    """One pass over an [outer, neurons, inner] tensor whose last axis of more than 1 has unit stride."""

    kernel: int
    outer: int
    neurons: int
    inner: int
    outer_stride: int
    neuron_stride: int
    strip_outer: int
    strip_neurons: int
    column: int
    """Of the first neuron, in the table."""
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
    """A column a neuron: float64 totals to add to or, in backward, the float32 gradient of the sums."""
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
    """How many totals each share has. They are added up into the first share's and, in float32, `sums`."""
    sums: int
    rules: int
    value: int
    """If there is one, the call ends with the penalty of `sums`, which also fills the next two."""
    shortfall: int
    gradient: int


def packer(record: Any, addresses: int = 0) -> struct.Struct:
    """Packs a record's fields, and then some addresses."""
    fields = "".join("d" if kind is float else "q" for kind in record.__annotations__.values())
    return struct.Struct(f"{fields}{addresses}q")
