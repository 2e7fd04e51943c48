"""The functions that Numba compiles: they share tasks among threads, and cut each into strips."""

from typing import Any

from numba import float32, float64, int64

from ebr_kernels.native import strips
from ebr_kernels.native.intrinsics import call_kernel, emitted, pointer, reader
from ebr_kernels.native.records import Buffers, Call, Task, packer
from ebr_kernels.native.vectors import LANES

# A strip is summed in float32, and only then added to a float64 total, so its length bounds the error.
_LONGEST_PLANE_STRIP = 128 * LANES
_TASK_BYTES, _CALL_BYTES = packer(Task).size, packer(Call).size

read_task, read_call = reader(Task), reader(Call)
penalty_strip = emitted(strips.penalty, results=3)
strip: Any = None  # `compiler` gives each variant of `walk` its own


def work(first_share: int, end_share: int, address: int) -> None:
    """Does some shares of the `Call` at `address`. PyTorch's thread pool calls this."""
    call = read_call(address)
    count, tensors = call.task_count, pointer(address + _CALL_BYTES, int64)
    for share in range(first_share, end_share):
        table = call.table + share * call.share_bytes
        for index in range(count):
            task = call.tasks + index * _TASK_BYTES
            source, mask, out = tensors[index], tensors[count + index], tensors[2 * count + index]
            kernel = read_task(task).kernel
            call_kernel(
                kernel, (task, share, call.shares, source, mask, out, call.incoming, table, call.columns)
            )


def walk(
    address: int, share: int, shares: int,
    source: int, mask: int, out: int, incoming: int, table: int, columns: int,
) -> None:  # fmt: skip
    """A share of a task's strips, in the order of memory."""
    task, buffers = read_task(address), Buffers(source, mask, out, incoming, table, columns)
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
    source: int, mask: int, out: int, incoming: int, table: int, columns: int,
) -> None:  # fmt: skip
    """The kernel for a part that is sums already: adds them to the totals, or copies out their gradient."""
    task = read_task(address)
    for row in range(3 if share == 0 else 0):
        for neuron in range(task.neurons):
            here, there = row * task.neurons + neuron, row * columns + task.column + neuron
            if out:
                pointer(out, float32)[here] = pointer(table, float32)[there]
            else:
                pointer(table, float64)[there] += pointer(source, float32)[here]


def gather(totals: int, shares: int, share_bytes: int, size: int, sums: int) -> None:
    """Adds up the shares' totals in a fixed order, into the first of them and, in float32, into `sums`."""
    first = pointer(totals, float64)
    for share in range(1, shares):
        for index in range(size):
            first[index] += pointer(totals + share * share_bytes, float64)[index]
    for index in range(size if sums else 0):
        pointer(sums, float32)[index] = first[index]


def penalty(
    sums: int, rules: int, neurons: int, value: int, shortfall: int, gradient: int, scale: float
) -> None:
    total = total_shortfall = total_seen = 0.0
    for first in range(0, neurons, LANES):
        strip_value, strip_shortfall, seen = penalty_strip(sums, rules, gradient, neurons, first, scale)
        total += strip_value
        total_shortfall += strip_shortfall
        total_seen += seen
    pointer(value, float32)[0] = total
    pointer(shortfall, float32)[0] = total_shortfall / max(total_seen, 1.0)
