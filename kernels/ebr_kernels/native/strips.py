"""The innermost loops. Each function here runs once, while its kernel compiles, and writes the loop's code.

A strip is a run of vectors that belong to the same neurons, so that their sums, or their gradient's
coefficients, stay in registers: a few rows of `LANES` neurons, or a stretch of one neuron's plane.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from numba.core import cgutils

from ebr_kernels.maths import bind
from ebr_kernels.native import primitives as ops
from ebr_kernels.native.records import Variant
from ebr_kernels.native.vectors import (
    DOUBLE,
    FLOAT,
    LANES,
    Accumulator,
    Memory,
    Value,
    first_lanes,
    where,
    zeros,
)
from ebr_kernels.spec import Rule

maths = bind(ops)
# A float32 activation goes on into the model, so it gets the better tanh.
precise_maths = bind(SimpleNamespace(**{**vars(ops), "tanh": ops.precise_tanh}))

_AHEAD = 1024  # Memory is prefetched this many elements ahead of the one in use.


class Place(NamedTuple):
    """A vector's index in the source, in tensors without gaps and in the mask.

    `lanes` marks the lanes that lie inside the tensor, and is None if all do.
    """

    source: Value
    dense: Value
    row: Value
    lanes: Value | None


class Strip:
    """`length` rows of the neurons from `neuron` on, starting at [outer, neuron, inner]."""

    def __init__(
        self,
        variant: Variant,
        task: Any,
        buffers: Any,
        outer: Value,
        neuron: Value,
        inner: Value,
        length: Value,
    ) -> None:
        self.variant, self.builder = variant, outer.builder
        self._task, self._buffers, self._neuron, self._length = task, buffers, neuron, length
        self.source, self.incoming, self.out = (
            Memory(address, variant.dtype) for address in (buffers.source, buffers.incoming, buffers.out)
        )
        self.gain, self.center, self.parameter, self.limit, self.factor = (
            each.cast("fptrunc", FLOAT).splat()
            for each in (task.gain, task.center, task.parameter, task.limit, buffers.factor)
        )
        self._first = Place(
            outer * task.outer_stride + neuron * task.neuron_stride + inner,
            (outer * task.neurons + neuron) * task.inner + inner,
            outer * task.inner + inner,
            None,
        )
        self._column, self._width = task.column + neuron, ops.at_most(task.neurons - neuron, LANES)

    def places(self) -> Iterator[Place]:
        """Runs the caller's loop body twice, to write it for whole vectors and for partial ones."""
        return self._along_plane() if self.variant.has_planes else self._down_rows()

    def _along_plane(self) -> Iterator[Place]:
        (source, dense, row, _), whole = self._first, self._length & -LANES
        for at in _loop(whole, LANES):
            self._prefetch(source + at + _AHEAD, dense + at + _AHEAD)
            yield Place(source + at, dense + at, row + at, None)
        with self.builder.if_then((whole < self._length).ir):
            self._prefetch(source + whole + _AHEAD, dense + whole + _AHEAD)
            yield Place(source + whole, dense + whole, row + whole, first_lanes(self._length - whole))

    def _down_rows(self) -> Iterator[Place]:
        (source, dense, row, _), task = self._first, self._task
        # The CPU's own prefetching misses a walk down columns. So while the strips of one block of rows run,
        # they prefetch the next block between them, in the order of memory.
        below, fetched = row + task.strip_outer, self._neuron * task.strip_outer
        with self.builder.if_else((self._width == LANES).ir) as branches:
            for branch, is_whole in zip(branches, (True, False), strict=True):
                with branch:
                    lanes = None if is_whole else first_lanes(self._width)
                    for at in _loop(self._length, 1):
                        ahead = fetched + at * LANES
                        self._prefetch(below * task.outer_stride + ahead, below * task.neurons + ahead)
                        yield Place(
                            source + at * task.outer_stride, dense + at * task.neurons, row + at, lanes
                        )

    def _prefetch(self, source: Value, dense: Value) -> None:
        is_fused, is_backward = self.variant.activation != "none", self.variant.stage == "backward"
        self.source.prefetch(source)
        if is_fused or is_backward:
            self.out.prefetch(dense)
        if is_fused and is_backward:
            self.incoming.prefetch(dense)

    def evidence(self, saved: Value) -> Value:
        return maths.evidence_of(saved, self.gain, self.center, self.variant.curve, self.variant.activation)

    def counted(self, place: Place, value: Value) -> Value:
        """`value`, and 0 in the rows that are masked or past the end."""
        mask, has_planes = Memory(self._buffers.mask, torch.bool), self.variant.has_planes
        if self.variant.is_masked:
            flags = mask.load(place.row, place.lanes) if has_planes else mask.get(place.row).splat()
            return where(flags == 0, 0.0, value)
        return where(place.lanes, value, 0.0) if has_planes and place.lanes is not None else value

    def length(self) -> Value:
        return self._length.cast("sitofp", FLOAT)

    def coefficients(self, row: int) -> Value:
        """In backward: the gradient of one of the three sums, for the neuron in each lane."""
        table, at = Memory(self._buffers.table, torch.float32), self._column + self._buffers.columns * row
        return table.get(at).splat() if self.variant.has_planes else table.load(at, first_lanes(self._width))

    def add_to_totals(self, row: int, value: Value) -> None:
        table, at = Memory(self._buffers.table, torch.float64), self._column + self._buffers.columns * row
        if self.variant.has_planes:
            table.set(at, table.get(at) + (value.total() if value.is_vector else value).cast("fpext", DOUBLE))
        else:
            # The table is padded, so lanes past the last neuron can add their zeros.
            value = where(first_lanes(self._width), value if value.is_vector else value.splat(), 0.0)
            table.store(at, table.load(at) + value.cast("fpext", DOUBLE))


def forward(strip: Strip) -> None:
    """Writes the activation, if there is one, and adds to the sums. Statistics also count saturated rows."""
    variant = strip.variant
    activate = (precise_maths if variant.dtype == torch.float32 else maths).activate
    positive, negative, rows, beyond = (Accumulator(strip.builder) for _ in range(4))
    for place in strip.places():
        saved = strip.source.load(place.source, place.lanes)
        if variant.activation != "none":
            y = activate(saved, strip.parameter, variant.activation)
            strip.out.store(place.dense, y, place.lanes)
            saved = y if variant.saves_output else saved
        evidence = strip.counted(place, strip.evidence(saved))
        positive.add(ops.at_least(evidence, 0.0))
        negative.add(ops.at_most(evidence, 0.0))
        rows.add(strip.counted(place, evidence.like(1.0)))
        beyond.add(where(ops.abs(evidence) > strip.limit, 1.0, 0.0))
    totals = [positive.get(), 0 - negative.get(), rows.get() if variant.is_masked else strip.length()]
    for row, total in enumerate([*totals, beyond.get()] if variant.stage == "statistics" else totals):
        strip.add_to_totals(row, total)


def backward(strip: Strip) -> None:
    """Writes the gradient: the penalty's, revival, and the activation's if there is one."""
    variant = strip.variant
    positive, negative, push = (strip.coefficients(row) * strip.factor for row in range(3))
    if_positive, if_negative = positive * strip.gain, -negative * strip.gain
    for place in strip.places():
        saved = strip.source.load(place.source, place.lanes)
        grad = maths.row_gradient(strip.evidence(saved), if_positive, if_negative, push, variant.curve)
        grad = strip.counted(place, grad)
        if variant.activation != "none":
            incoming = strip.incoming.load(place.dense, place.lanes)
            grad = grad + maths.through_activation(incoming, saved, strip.parameter, variant.activation)
        strip.out.store(place.dense, grad, place.lanes)


def penalty(call: Any, first: Value) -> list[Value]:
    """Writes the gradient of `LANES` neurons. Returns their penalty, shortfall, and how many have rows."""
    neurons, scale = call.columns, call.factor.cast("fptrunc", FLOAT).splat()
    lanes = first_lanes(ops.at_most(neurons - first, LANES))

    def rows_of(table: Value, count: int) -> list[Value]:
        return [Memory(table, torch.float32).load(first + neurons * row, lanes) for row in range(count)]

    strength, *rule = rows_of(call.rules, len(Rule._fields))
    results = maths.neuron_penalty(*rows_of(call.sums, 3), strength * scale, *rule)
    for row, slope in enumerate(results[3:]):
        Memory(call.gradient, torch.float32).store(first + neurons * row, slope, lanes)
    return [where(lanes, each, zeros(first.builder)).total().cast("fpext", DOUBLE) for each in results[:3]]


def _loop(stop: Value, step: int) -> Iterator[Value]:
    with cgutils.for_range_slice(stop.builder, stop.like(0).ir, stop.ir, stop.like(step).ir) as (index, _):
        yield stop.wrap(index)
