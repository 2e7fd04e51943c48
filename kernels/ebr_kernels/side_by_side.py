"""Computes a pool's penalty and gradients on any back end, whose functions each take one tensor.

Small parts with the same rows are concatenated along their neurons, so that one call sums them all.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ebr_kernels.backends import select
from ebr_kernels.plainness import is_plain, is_traced
from ebr_kernels.pool import Pool
from ebr_kernels.spec import Backend, Job, wide

T = TypeVar("T")

# From this many elements, copying a part costs more than a call of its own.
_ALONE_FROM_ON_CPU = 2**16
_ALONE_FROM_ON_GPU = 2**23

# A CUDA graph holds only the addresses of the tables that it reads. A pool may forget those tables, or be
# deleted, while the graph is still replayed, so they are kept here for good.
_READ_BY_CUDA_GRAPHS: dict[int, object] = {}


class Group(NamedTuple):
    """Parts that are concatenated for one call. `job` is None if they hold sums, and so need no call."""

    parts: list[int]
    widths: list[int]
    job: Job | None


class Layout(NamedTuple):
    """The groups, and how their columns map to the pool's neurons.

    `sources` and `neurons` are None if the columns are the pool's neurons already, in order.
    """

    groups: list[Group]
    widths: list[int]
    sources: Tensor | None
    """[most parts of a layer, neurons]: the groups' columns that add up to each neuron, padded with -1."""
    neurons: Tensor | None
    """The neuron of each of the groups' columns."""


class SideBySide:
    """`sums`, `penalty` and `gradients` are the three stages of a step. No tensor is kept between them."""

    def __init__(
        self,
        pool: Pool,
        tensors: Sequence[Tensor],
        masks: Sequence[Tensor | None],
        backend: Backend,
        like: Tensor,
    ) -> None:
        self.pool, self.backend = pool, backend
        self.dtype, self.device = wide(like.dtype), like.device
        self.is_traced = is_traced() or not is_plain(like)
        # Only parts with the same mask can share a group. A mask's id is the first part that has it.
        first: dict[int, int] = {}
        mask_ids = [None if mask is None else first.setdefault(id(mask), at) for at, mask in enumerate(masks)]
        key = self.device, *mask_ids, *[(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        self._layout = self._once(key, _lay_out, tensors, mask_ids, self.device)
        self._masks = [job and job.broadcast(masks[parts[0]]) for parts, _, job in self._layout.groups]

    def sums(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The pool's [3, neurons] sums, and each group's concatenated tensor, which `gradients` needs."""
        blocks, joined = [], []
        for (parts, _, job), mask in zip(self._layout.groups, self._masks, strict=True):
            z = _cat([tensors[part] for part in parts], 1 if job is None else job.neuron_dim)
            joined.append(z)
            blocks.append(
                (z if job is None else select(self.backend, z).forward(z, mask, job)[1]).to(self.device)
            )
        if not blocks:
            return torch.zeros(3, self.pool.neurons, dtype=self.dtype, device=self.device), joined
        if self._layout.sources is None:
            return _cat(blocks, 1), joined
        # Each neuron gathers its columns, because `index_add` is not deterministic on a GPU.
        return torch.cat([*blocks, blocks[0].new_zeros(3, 1)], 1)[:, self._layout.sources].sum(1), joined

    def penalty(self, sums: Tensor, scale: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rules = self._once((sums.dtype, sums.device), Pool.rule_table, sums.dtype, sums.device)
        return select(self.backend, sums).penalty(sums, rules, scale)

    def gradients(
        self, tensors: Sequence[Tensor], joined: Sequence[Tensor], gradient: Tensor
    ) -> list[Tensor]:
        """Each part's gradient, from that of the pool's sums."""
        layout = self._layout
        if layout.neurons is not None:
            gradient = gradient[:, layout.neurons]
        found: dict[int, Tensor] = {}
        blocks = _split(gradient, layout.widths, 1)
        for (parts, widths, job), mask, z, block in zip(
            layout.groups, self._masks, joined, blocks, strict=True
        ):
            block = block.to(z.device, wide(z.dtype))
            if job is not None:
                block = select(self.backend, z).backward(z, mask, None, block, job)
            found.update(zip(parts, _split(block, widths, 1 if job is None else job.neuron_dim), strict=True))
        return [found[part] for part in range(len(tensors))]

    def _once(self, key: Hashable, build: Callable[..., T], *arguments: object) -> T:
        """`build(pool, *arguments)`, which the pool remembers for later steps if that is safe."""
        if self.is_traced:
            return build(self.pool, *arguments)
        if not _is_capturing(self.device):
            return self.pool.remember(key, build, *arguments)
        # What is built during a capture has no values until the graph is replayed, so only it may use that.
        found = (
            self.pool.remember(key, build, *arguments)
            if self.pool.knows(key)
            else build(self.pool, *arguments)
        )
        _READ_BY_CUDA_GRAPHS[id(found)] = found
        return found


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _lay_out(
    pool: Pool, tensors: Sequence[Tensor], mask_ids: list[int | None], device: torch.device
) -> Layout:
    pool.check(tensors)
    keys: list[object] = []
    groups: list[Group] = []
    for index, (part, z) in enumerate(zip(pool.parts, tensors, strict=True)):
        dim = part.neuron_dim % z.ndim
        job = None if part.squash is None else Job(dim, part.squash)
        key: object = z.dtype, z.device
        if job is not None:
            is_small = len(tensors) > 1 and z.numel() < (
                _ALONE_FROM_ON_CPU if z.is_cpu else _ALONE_FROM_ON_GPU
            )
            key = (key, job, z.shape[:dim], z.shape[dim + 1 :], mask_ids[index]) if is_small else index
        if key not in keys:
            keys.append(key)
            groups.append(Group([], [], job))
        groups[keys.index(key)].parts.append(index)
        groups[keys.index(key)].widths.append(pool.width_of(part))
    layers = [layer for group in groups for at in group.parts for layer in pool.parts[at].layers]
    widths = [sum(group.widths) for group in groups]
    if not layers or layers == list(range(len(pool.widths))):
        return Layout(groups, widths, None, None)
    return Layout(groups, widths, *_indices(pool, layers, device))


def _indices(pool: Pool, layers: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """`Layout.sources` and `Layout.neurons`, for parts that belong to these layers, in this order."""
    # They are built on the device, because a copy from the host would wait for the GPU.
    sources = torch.full((max(map(layers.count, set(layers))), pool.neurons), -1, device=device)
    counting = torch.arange(pool.neurons + sum(pool.widths[layer] for layer in layers), device=device)
    neurons, column = [], 0
    for position, layer in enumerate(layers):
        start, width = pool.starts[layer], pool.widths[layer]
        sources[layers[:position].count(layer), start : start + width] = counting[column : column + width]
        neurons.append(counting[start : start + width])
        column += width
    return sources, torch.cat(neurons)


def _cat(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _split(tensor: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    return [tensor] if len(sizes) == 1 else tensor.split_with_sizes(sizes, dim)
