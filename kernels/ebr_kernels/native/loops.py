"""The functions that Numba compiles: they share tasks among threads, and cut each into strips."""

from typing import Any

from numba import float32, float64, int64

from ebr_kernels.native import strips
from ebr_kernels.native.intrinsics import call_function, emitted, pointer, reader
from ebr_kernels.native.records import Buffers, Call, Task, packer
from ebr_kernels.native.vectors import LANES

# A strip is summed in float32, and only then added to a float64 total, so its length bounds the error.
_LONGEST_PLANE_STRIP = 128 * LANES
_TASK_BYTES, _CALL_BYTES = packer(Task).size, packer(Call).size

read_task, read_call = reader(Task), reader(Call)
penalty_strip = emitted(strips.penalty, results=3)
strip: Any = None  # `compiler` replaces this with the inner loop for each variant of `walk`.


def run(address: int) -> None:
    """The entry point: carries out the `Call` at `address`. A single share runs on the calling thread."""
    call = read_call(address)
    call_function(call.parallel_for, (0, call.shares, 1, call.work, address))
    # The shares are added in a fixed order, so a result repeats exactly.
    totals = pointer(call.table, float64)
    for share in range(1, call.shares):
        for index in range(call.size):
            totals[index] += pointer(call.table + share * call.share_bytes, float64)[index]
    for index in range(call.size if call.sums else 0):
        pointer(call.sums, float32)[index] = totals[index]
    if call.value:
        value = shortfall = seen = 0.0
        for first in range(0, call.columns, LANES):
            found = penalty_strip(call, first)
            value, shortfall, seen = value + found[0], shortfall + found[1], seen + found[2]
        pointer(call.value, float32)[0] = value
        pointer(call.shortfall, float32)[0] = shortfall / max(seen, 1.0)


def work(first_share: int, end_share: int, address: int) -> None:
    """Does some shares of a `Call`'s tasks. PyTorch's thread pool calls this."""
    call = read_call(address)
    count, tensors = call.task_count, pointer(address + _CALL_BYTES, int64)
    for share in range(first_share, end_share):
        table = call.table + share * call.share_bytes
        for index in range(count):
            task = call.tasks + index * _TASK_BYTES
            source, mask, out = tensors[index], tensors[count + index], tensors[2 * count + index]
            call_function(
                read_task(task).kernel,
                (
                    task,
                    share,
                    call.shares,
                    source,
                    mask,
                    out,
                    call.incoming,
                    table,
                    call.columns,
                    call.factor,
                ),
            )


def walk(
    address: int, share: int, shares: int,
    source: int, mask: int, out: int, incoming: int, table: int, columns: int, factor: float,
) -> None:  # fmt: skip
    """The kernel for a part with rows: runs one thread's share of its strips, in the order of memory."""
    task, buffers = read_task(address), Buffers(source, mask, out, incoming, table, columns, factor)
    across = (task.neurons + task.strip_neurons - 1) // task.strip_neurons
    count = (task.outer + task.strip_outer - 1) // task.strip_outer * across
    first = count * share // shares
    outer, neuron = first // across * task.strip_outer, first % across * task.strip_neurons
    for _ in range(first, count * (share + 1) // shares):
        rows = task.inner * min(task.strip_outer, task.outer - outer)
        for inner in range(0, task.inner, _LONGEST_PLANE_STRIP):
            strip(task, buffers, outer, neuron, inner, min(rows - inner, _LONGEST_PLANE_STRIP))
        neuron += task.strip_neurons
        if neuron >= task.neurons:
            outer, neuron = outer + task.strip_outer, 0


def pass_sums(
    address: int, share: int, shares: int,
    source: int, mask: int, out: int, incoming: int, table: int, columns: int, factor: float,
) -> None:  # fmt: skip
    """The kernel for a part that is sums already: adds them to the totals, or copies out their gradient."""
    task = read_task(address)
    for row in range(3 if share == 0 else 0):
        for neuron in range(task.neurons):
            here, there = row * task.neurons + neuron, row * columns + task.column + neuron
            if out:
                pointer(out, float32)[here] = pointer(table, float32)[there] * factor
            else:
                pointer(table, float64)[there] += pointer(source, float32)[here]
