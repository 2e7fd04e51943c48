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


class Call(NamedTuple):
    """Tasks that run together. In memory, the sources, masks and outputs of all tasks follow it."""

    tasks: int
    task_count: int
    shares: int
    """The number of threads. Each does its share of every task."""
    incoming: int
    table: int
    columns: int
    share_bytes: int
    """How far apart the shares' tables are."""


def packer(record: Any) -> struct.Struct:
    return struct.Struct("".join("d" if kind is float else "q" for kind in record.__annotations__.values()))
