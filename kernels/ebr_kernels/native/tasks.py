"""Packs passes over tensors for the compiled code, and runs them in one call."""

import ctypes
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ebr_kernels.native import loops, threads
from ebr_kernels.native.compiler import compiled, kernel
from ebr_kernels.native.layout import Layout
from ebr_kernels.native.records import Call, Stage, Task, Variant, packer
from ebr_kernels.native.vectors import LANES
from ebr_kernels.spec import Job

_TASK = packer(Task)
_BLOCK_ELEMENTS = 2048
_FEWEST_ROWS, _MOST_ROWS = 8, 128


def task_for(
    stage: Stage, layout: Layout, dtype: torch.dtype, is_masked: bool, job: Job, limit: float | None = None
) -> Task:
    has_planes, (curve, gain, center) = layout.inner > 1, job.squash
    variant = Variant(stage, job.activation_name, curve, dtype, has_planes, is_masked, job.saves_output)
    # More rows repay a strip's start and end, and fewer keep a block of them in the first-level cache.
    rows = min(max(_BLOCK_ELEMENTS // max(layout.neurons, 1), _FEWEST_ROWS), _MOST_ROWS)
    strip = (1, 1) if has_planes else (rows, LANES)
    parameter = 0.0 if job.activation is None else job.activation.parameter
    return Task(
        kernel(variant).address,
        *layout[:5],
        *strip,
        0,
        gain,
        center,
        parameter,
        math.inf if limit is None else limit,
    )


def task_for_sums(width: int) -> Task:
    return Task(compiled(loops.pass_sums).address, 0, width, 0, 0, 0, 0, 0, 0)


class Tasks:
    """Tasks over one table of `columns` neurons. Holds no tensor, and any number of threads may share it.

    `tensors` are addresses: all the tasks' sources, then masks, then outputs, with 0 for none.
    """

    def __init__(self, tasks: Sequence[Task], columns: int) -> None:
        self._packed = ctypes.create_string_buffer(b"".join(_TASK.pack(*task) for task in tasks))
        self._head = ctypes.addressof(self._packed), len(tasks)
        self._pack_call = struct.Struct(f"{len(Call._fields) + 3 * len(tasks)}q").pack
        self._columns, self._elements = columns, sum(task.outer * task.neurons * task.inner for task in tasks)

    def add_up(self, tensors: Sequence[int], rows: int, sums: Tensor | None) -> ctypes.Array:
        """Runs forward tasks. Returns the [rows, columns] float64 totals, and copies them to any `sums`."""
        size = rows * self._columns
        # Each thread has totals of its own, which must not outweigh the input.
        shares = min(threads.shares_for(self._elements), self._elements // (2 * size + 1) + 1)
        share_bytes = 8 * (size + LANES)
        totals = (ctypes.c_char * (shares * share_bytes))()
        address = ctypes.addressof(totals)
        threads.run(
            self._pack_call(*self._head, shares, 0, address, self._columns, share_bytes, *tensors), shares
        )
        compiled(loops.gather).ctypes(
            address, shares, share_bytes, size, 0 if sums is None else sums.data_ptr()
        )
        return totals

    def differentiate(self, tensors: Sequence[int], grad_sums: Tensor, incoming: int = 0) -> None:
        """Runs backward tasks."""
        shares, table = threads.shares_for(self._elements), grad_sums.float().contiguous()
        call = self._pack_call(*self._head, shares, incoming, table.data_ptr(), self._columns, 0, *tensors)
        threads.run(call, shares)
