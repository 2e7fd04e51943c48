"""Packs passes over tensors for the compiled code, and runs them in one call."""

import ctypes
import math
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
_TAKES_BYTES = ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # ctypes releases the GIL during such a call.
_NO_RESULTS = (0,) * 5
_BLOCK_ELEMENTS = 8192
_FEWEST_ROWS, _MOST_ROWS = 8, 128


def task_for(
    stage: Stage, layout: Layout, dtype: torch.dtype, is_masked: bool, job: Job, limit: float | None = None
) -> Task:
    """Describes one pass over a tensor, and compiles its kernel if this is the first of its kind."""
    has_planes, (curve, gain, center) = layout.inner > 1, job.squash
    variant = Variant(stage, job.activation_name, curve, dtype, has_planes, is_masked, job.saves_output)
    # A strip needs enough rows to repay its set-up, but few enough that two blocks of rows fit in the cache.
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
        work = compiled(loops.work).address
        self._head = threads.PARALLEL_FOR, work, ctypes.addressof(self._packed), len(tasks), columns
        self._run, self._pack = _TAKES_BYTES(compiled(loops.run).address), packer(Call, 3 * len(tasks)).pack
        self._columns, self._elements = columns, sum(task.outer * task.neurons * task.inner for task in tasks)

    def add_up(
        self, tensors: Sequence[int], rows: int, results: Sequence[int] = _NO_RESULTS, scale: float = 1.0
    ) -> ctypes.Array:
        """Runs forward tasks, and returns the [rows, columns] float64 totals.

        `results` are the last five fields of the `Call`, from `sums` on.
        """
        size = rows * self._columns
        # Each thread has totals of its own. With few rows, adding those up would cost more than it saves.
        shares = min(threads.shares_for(self._elements), self._elements // (2 * size + 1) + 1)
        share_bytes = 8 * (size + LANES)
        totals = (ctypes.c_char * (shares * share_bytes))()
        self._call(shares, ctypes.addressof(totals), share_bytes, 0, scale, size, *results, *tensors)
        return totals

    def penalty(
        self, tensors: Sequence[int], sums: Tensor, rules: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What `reference.penalty` returns for `sums`. If there are tasks, they fill it first."""
        value, shortfall, gradient = rules.new_empty(()), rules.new_empty(()), torch.empty_like(sums)
        results = [*map(Tensor.data_ptr, (sums, rules, value, shortfall, gradient))]
        self.add_up(tensors, 3 if tensors else 0, results, scale)
        return value, shortfall, gradient

    def differentiate(
        self, tensors: Sequence[int], grad_sums: Tensor, incoming: int = 0, factor: float = 1.0
    ) -> None:
        """Runs backward tasks. `grad_sums` is dense float32."""
        shares = threads.shares_for(self._elements)
        self._call(shares, grad_sums.data_ptr(), 0, incoming, factor, 0, *_NO_RESULTS, *tensors)

    def _call(self, *fields: float) -> None:
        self._run(self._pack(*self._head, *fields))
