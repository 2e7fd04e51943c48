"""Two real processes, joined by gloo on the loopback interface."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import build
from tests.fisher.reference import assert_same


def check_on_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    model, x = build("experts", samples=9)
    left = x[:, 0] > 0
    shares = {"uneven": x.split([2, 7]), "each skips a layer": (x[left], x[~left]), "one is idle": (x, None)}
    for structure in ("kfac", "diagonal", "full", "trace"):
        options = {"structure": structure, "fisher_type": "exact", "per_layer": True}
        expected = fisher_information(model, x, **options)
        for share in shares.values():
            metric = FisherInformation(**options)
            if share[rank] is not None:
                metric.update(model, share[rank])
            assert_same(metric.compute(), expected)
            # One rank alone goes on. Neither may hang, nor count the first reduction twice.
            if rank == 0:
                metric.update(model, x)
            assert_same(metric.compute(), expected)

    metric, alone = (
        FisherInformation("diagonal", "exact"),
        FisherInformation("diagonal", "exact", sync_on_compute=False),
    )
    metric.update(model, shares["each skips a layer"][rank])
    alone.update(model, x)
    for _ in range(2):
        torch.testing.assert_close(metric.diagonal(), alone.diagonal())

    model, x = build("mlp")
    expected = fisher_information(model, x, fisher_type="exact", per_layer=True)
    wrapped = nn.parallel.DistributedDataParallel(model)
    metric = FisherInformation(fisher_type="exact", per_layer=True, dist_sync_on_step=True)
    assert_same(metric(wrapped, x.chunk(2)[rank]), expected)
    assert_same(metric.compute(), expected)
    wrapped(x).sum().backward()

    metric = FisherInformation()
    metric.update(nn.Linear(3, 2 + rank), torch.ones(1, 3))
    with pytest.raises(ValueError, match="has shape"):
        metric.compute()
    dist.barrier()
    os._exit(0)  # Every check has passed. Joining the threads of gloo can deadlock.


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.needs("gloo")
def test_ranks_reduce_to_the_result_of_all_their_data(tmp_path):
    start = "spawn" if torch.cuda.is_available() else "fork"  # Forking saves importing everything again.
    torch.multiprocessing.start_processes(check_on_rank, (tmp_path / "store",), nprocs=2, start_method=start)
