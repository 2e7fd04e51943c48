"""Sums over the ranks of a distributed run, which may each have seen different layers, or none."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Name = TypeVar("Name")
Report = TypeVar("Report")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def gathered(report: Report, group: Any = None) -> list[Report]:
    """Every rank's `report`, in the order of the ranks. All must call this. It waits for the GPU."""
    reports: list = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, report, group)
    return reports


def summed_over_ranks(
    sums: Mapping[Name, Tensor], group: Any = None, reduce: Callable[[Tensor], Tensor] | None = None
) -> dict[Name, Tensor]:
    """The total under each name that any rank has. Sums that require a gradient keep it.

    Args:
        reduce: Returns a tensor's sum over the ranks, if an all-reduce is not to do that.
    """
    layout: dict[Name, tuple[torch.Size, torch.dtype]] = {}
    device_types: list[str] = []
    for report in gathered({name: (s.shape, s.dtype, s.device.type) for name, s in sums.items()}, group):
        for name, (shape, dtype, device_type) in report.items():
            known_shape, known_dtype = layout.get(name, (shape, dtype))
            check_same_shape(name, known_shape, shape)
            layout[name] = shape, torch.promote_types(known_dtype, dtype)
            device_types.append(device_type)
    device = _reduction_device(device_types, [each.device for each in sums.values()], group)
    terms: dict[torch.dtype, dict[Name, Tensor]] = defaultdict(dict)
    for name, (shape, dtype) in layout.items():
        term = sums[name] if name in sums else torch.zeros(shape, dtype=dtype, device=device)
        terms[dtype][name] = term.to(device, dtype).flatten()
    totals: dict[Name, Tensor] = {}
    for named in terms.values():  # One collective for each dtype, however many names there are.
        local = torch.cat(list(named.values()))
        total = local.detach().clone() if local.requires_grad else local
        if reduce is None:
            dist.all_reduce(total, group=group)
        else:
            total = reduce(total)
        if local.requires_grad:
            total = with_gradient_of(local, total, group)
        totals.update(zip(named, total.split([len(term) for term in named.values()]), strict=True))
    home = next((each.device for each in sums.values()), device)
    return {name: totals[name].view(shape).to(home) for name, (shape, _) in layout.items()}


def with_gradient_of(local: Tensor, total: Tensor, group: Any = None) -> Tensor:
    """`total`, differentiable in this rank's part of it."""
    # Data parallelism averages the ranks' gradients, and these must add up.
    return torch.add(total, local - local.detach(), alpha=dist.get_world_size(group))


def check_same_shape(name: object, known: torch.Size, new: torch.Size) -> None:
    if known != new:
        raise ValueError(
            f"The sum {name!r} has shape {tuple(known)}, but new data gives it shape {tuple(new)}. "
            "Use one metric for each model or layer, or call reset() in between."
        )


def _reduction_device(types_in_use: list[str], own: Collection[torch.device], group: Any) -> torch.device:
    """Of one type on all ranks, which the group accepts. NCCL refuses the CPU, even for zeros."""
    accepted = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    chosen = next((each for each in types_in_use if each in accepted), accepted[0])
    return next((device for device in own if device.type == chosen), torch.device(chosen))
