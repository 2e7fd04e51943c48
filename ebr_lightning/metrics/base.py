"""A torchmetrics base class for metrics whose state is a set of sums."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypedDict, Unpack

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from ebr_lightning._core.ranks import check_same_shape, summed_over_ranks


class MetricKeywords(TypedDict, total=False):
    """The options of any torchmetrics `Metric`."""

    compute_on_cpu: bool
    compute_with_cache: bool
    dist_sync_on_step: bool
    sync_on_compute: bool
    process_group: Any
    dist_sync_fn: Callable[..., Any] | None
    distributed_available_fn: Callable[[], bool] | None


def device_for_sums(device: torch.device) -> torch.device:
    """Where the float64 sums of data on `device` can live. Apple's MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


class AdditiveMetric(Metric):
    """A metric whose `update` hands named tensors to `accumulate`, and whose `compute` reads `self.sums`.

    The sums are kept apart from `add_state`, so that

    - their names and shapes may be unknown before the first batch, and a rank may lack some or all of them;
    - casting the module, as `bf16-true` does, leaves their dtype alone;
    - a `MetricCollection` never mistakes two metrics for one because their states happen to agree.

    They live on the device of the data. `self.sums` is empty if no rank saw a batch.
    """

    is_differentiable = False
    full_state_update = False

    def __init__(self, **kwargs: Unpack[MetricKeywords]) -> None:
        # A rank that returned a cached value would leave the others waiting in the reduction.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self.sums: dict[str, Tensor] = {}
        self._sums_persist = False

    def accumulate(self, terms: Mapping[str, Tensor]) -> None:
        """Add all of `terms` or, on an error, none. The tensors are taken over: do not use them again."""
        for name, term in terms.items():
            if name in self.sums:
                check_same_shape(name, self.sums[name].shape, term.shape)
        # The old sum may be part of a saved state, so it is never written to. The total goes into the term.
        self.sums = dict(self.sums)
        for name, term in terms.items():
            term = term.detach()
            if name in self.sums:
                earlier = self.sums[name].to(term.device)
                in_place = term.dtype == earlier.dtype and not term.is_inference()
                term = term.add_(earlier) if in_place else term + earlier
            self.sums[name] = term

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch and return the value of that batch alone. A batch that fails loses nothing."""
        earlier, self.sums = self.sums, {}
        self._to_sync = self.dist_sync_on_step
        try:
            self.update(*args, **kwargs)
            self._forward_cache = self.compute()
        finally:
            batch, self.sums = self.sums, earlier
            self._to_sync, self._computed = self.sync_on_compute, None
        self.accumulate(batch)
        return self._forward_cache

    def reset(self) -> None:
        super().reset()
        self.sums = {}

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a result or a sequence of results, by default `compute()`. Returns the figure and axes."""
        return self._plot(val, ax)

    @property
    def metric_state(self) -> dict[str, Any]:
        return dict(self.sums)

    def persistent(self, mode: bool = False) -> None:
        self._sums_persist = mode

    # The methods below are those through which torchmetrics merges, syncs, moves and stores its own state.

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        self.accumulate({name: value.clone() for name, value in incoming_state.items()})
        self._update_count += bool(incoming_state)

    def _copy_state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums}

    def _sync_dist(self, dist_sync_fn: Callable = gather_all_tensors, process_group: Any = None) -> None:
        group = process_group or self.process_group

        def by_gathering(local: Tensor) -> Tensor:
            return torch.stack(dist_sync_fn(local, group=group)).sum(0)

        # Gathering holds a copy for every rank, so it is only for a function that the user chose.
        is_default = dist_sync_fn is gather_all_tensors
        self.sums = summed_over_ranks(self.sums, group, None if is_default else by_gathering)

    def _apply(self, fn: Callable, *args: Any, **kwargs: Any) -> Self:
        super()._apply(fn, *args, **kwargs)
        # `fn` may also cast, so it is only asked where it would put a tensor.
        self.sums = {
            name: value.to(device_for_sums(fn(value.new_empty(0, dtype=torch.float32)).device))
            for name, value in self.sums.items()
        }
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._sums_persist:
            destination.update({f"{prefix}sums.{name}": value for name, value in self.sums.items()})

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any) -> None:
        start = f"{prefix}sums."
        if keys := [key for key in state_dict if key.startswith(start)]:
            self.reset()
            device = device_for_sums(self.device)
            self._reduce_states({key.removeprefix(start): state_dict.pop(key).to(device) for key in keys})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
