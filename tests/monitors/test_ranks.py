"""Two real processes, joined by gloo on the loopback interface."""

import faulthandler
import gc
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset

from ebr_lightning import EBRCallback, FisherMonitor, HealthMonitor, diagnose
from ebr_lightning.metrics import EffectiveRank
from ebr_lightning.metrics.functional import fisher_information
from tests.metrics.cases import CASES, assert_same, data, rank_of
from tests.monitors.models import SickNet, assert_health
from tests.trainer.harness import assert_same_weights, dataset, make_trainer


class Skipping(SickNet):
    """Only rank 1 runs the last block."""

    def run_block(self, block, x):
        return x if block is self.blocks[1] and dist.get_rank() == 0 else block(x)


def check_metrics(rank):
    for case in CASES.values():
        x = data(case, 60)
        for shares in (x.split([7, 53]), (None, x)):
            metric = case.build(per_neuron=True)
            for batch in [] if shares[rank] is None else shares[rank].split(20):
                metric.update(batch)
            assert_same(metric.compute(), case.expected(x, per_neuron=True))
            assert_same(metric.compute(), case.expected(x, per_neuron=True))
        if rank == 0:
            assert_same(case.function(x, **case.options), case.expected(x))
    rank_metric = EffectiveRank()
    rank_metric.update(x.split([7, 53])[rank])
    assert rank_metric.compute() == pytest.approx(rank_of(x), rel=1e-5)


def check_monitors(rank):
    def fit(module, *monitors):
        strategy = DDPStrategy(cluster_environment=LightningEnvironment(), find_unused_parameters=True)
        callbacks = [EBRCallback(verbose=False), *monitors]
        trainer = make_trainer(
            callbacks=callbacks, devices=2, strategy=strategy, use_distributed_sampler=False
        )
        batches = DataLoader(Subset(dataset(), range(rank, 32, 2)), batch_size=8)
        trainer.fit(module, batches, batches)
        return module

    x = dataset().tensors[0][:32]
    train, validation, fisher = (
        HealthMonitor(),
        HealthMonitor(on="validation"),
        FisherMonitor(2, fisher_type="exact"),
    )
    module = fit(SickNet(), train, validation, fisher)
    assert_same_weights(module, fit(SickNet()), 0)
    assert_health(train.diagnosis, SickNet().expected(x[:16]))
    assert_health(validation.diagnosis, module.expected(x))
    expected = fisher_information(SickNet(), x[:16], fisher_type="exact")["trace"].item()
    assert fisher.history.series("trace")[0].item() == pytest.approx(expected, rel=1e-4)

    train, fisher = HealthMonitor(), FisherMonitor()
    fit(Skipping(), train, fisher)
    last = {name: each for name, each in SickNet().expected(x[1:16:2]).items() if "blocks.1" in name}
    assert_health(train.diagnosis, SickNet().expected(x[:16]) | last)
    assert "blocks.1.first" in fisher.history.layers("trace")
    if rank == 0:
        assert_health(diagnose(module, [x], verbose=False), module.expected(x))


def check_on_rank(rank, store):
    faulthandler.dump_traceback_later(180, exit=True)  # A hang fails the test, and says where.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    check_metrics(rank)
    check_monitors(rank)
    # As the group's last owner, DDP would join gloo's threads while holding the GIL that they wait for.
    gc.collect()
    assert not any(type(each) is DistributedDataParallel for each in gc.get_objects())
    dist.destroy_process_group()


@pytest.mark.needs("gloo")
def test_ranks_reduce_to_the_result_of_all_their_data(tmp_path):
    torch.multiprocessing.spawn(check_on_rank, (tmp_path / "store",), nprocs=2)
