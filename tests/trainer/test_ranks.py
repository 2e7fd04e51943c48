"""Two gloo processes on loopback must equal one process that sees both halves of each batch."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EBRCallback, EBRMixin, EvidenceRegularizer
from tests.trainer.harness import SETTINGS, Net, assert_same_weights, loader, make_trainer, trained, weights

pytestmark = pytest.mark.needs("gloo")

TIMEOUT = datetime.timedelta(seconds=60)
BATCHES = loader(batch_size=14)


class Halves(Net):
    """Rank 0 takes the first `cut` rows of each batch, and rank 1 the rest. By hand, one takes all."""

    cut = 7

    def share(self, rank):
        return slice(self.cut, None) if rank else slice(self.cut)

    def training_step(self, batch, batch_idx):
        if self.hand_written:
            return self.loss(batch)
        x, y = (each[self.share(self.global_rank)] for each in batch)
        return F.cross_entropy(self(x), y, reduction="sum") * 2 / len(batch[0])


class Uneven(Halves):
    cut = 1


class OneRankSkips(Halves):
    """The second block first runs at step 1, and only ever on rank 1."""

    def forward(self, x):
        x = self.blocks[0](x)
        return self.head(self.blocks[1](x) if self.global_rank and self.global_step else x)

    def loss(self, batch):
        x, penalty = self.blocks[0].with_penalty(batch[0])
        if self.global_step:
            deeper, more = self.blocks[1].with_penalty(x[self.cut :])
            x, penalty = torch.cat([x[: self.cut], deeper]), penalty + more
        return F.cross_entropy(self.head(x), batch[1]) + penalty

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class OneRankCallsTwice(Halves):
    def run_block(self, block, x):
        return torch.cat([block(x[:3]), block(x[3:])]) if self.global_rank else block(x)


class Reentrant(Halves):
    def run_block(self, block, x):
        return checkpoint(block, x.requires_grad_(), use_reentrant=True)


class Unfreezes(Halves):
    def on_train_epoch_start(self):
        self.blocks[0].requires_grad_(self.current_epoch > 0)


class PerRank(Halves):
    def loss(self, batch):
        return sum(Net.loss(self, [each[self.share(rank)] for each in batch]) for rank in range(2)) / 2


class OneRankTakesIt(EBRMixin, Halves):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss + self.ebr_penalty() if self.global_rank else loss


class Sharded(Halves):
    def configure_model(self):
        for part in [] if self.hand_written else [*self.blocks, self.head]:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def by_hand(module_type, **arguments):
    module = module_type(hand_written=True)
    make_trainer(**arguments).fit(module, BATCHES)
    return module


def on_two_ranks(module_type, strategy, options=None, **arguments):
    module, callback = module_type(), EBRCallback(**SETTINGS | (options or {}), verbose=False)
    make_trainer(
        devices=2, strategy=strategy, callbacks=[callback], use_distributed_sampler=False, **arguments
    ).fit(module, BATCHES)
    return module


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ, {"MASTER_ADDR": "127.0.0.1"}):
        yield


def test_spawn():
    ours = on_two_ranks(Halves, DDPStrategy(start_method="spawn", timeout=TIMEOUT))
    assert_same_weights(ours, by_hand(Halves))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.needs("fork")
@pytest.mark.parametrize(
    ("module_type", "ddp", "options", "arguments"),
    [
        (Halves, {"static_graph": True}, {}, {}),
        (Halves, {}, {}, {"accumulate_grad_batches": 2}),
        (Uneven, {}, {}, {}),
        (OneRankSkips, {"find_unused_parameters": True}, {}, {}),
        (OneRankCallsTwice, {}, {}, {}),
        (Reentrant, {}, {}, {}),
        (Unfreezes, {"find_unused_parameters": True}, {}, {}),
        (PerRank, {}, {"sync_ranks": False}, {}),
    ],
)
def test_fork(module_type, ddp, options, arguments):
    ours = on_two_ranks(
        module_type, DDPStrategy(start_method="fork", timeout=TIMEOUT, **ddp), options, **arguments
    )
    assert_same_weights(ours, by_hand(module_type, **arguments))


@pytest.mark.needs("fork")
def test_only_one_rank_adds_the_penalty_by_hand():
    ours = on_two_ranks(OneRankTakesIt, DDPStrategy(start_method="fork", timeout=TIMEOUT))
    assert_same_weights(ours, by_hand(Halves))


@pytest.mark.needs("fork")
def test_the_default_strength_is_that_of_one_process():
    ours = on_two_ranks(Uneven, DDPStrategy(start_method="fork", timeout=TIMEOUT), {"strength": None})
    assert_same_weights(ours, trained(Net, "callback", BATCHES, strength=None))


def shard_and_count_collectives(rank, port):
    os.environ.update(
        MASTER_PORT=str(port), WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0"
    )
    expected = weights(by_hand(Sharded, devices=1))
    module = on_two_ranks(Sharded, ModelParallelStrategy(2, 1, timeout=TIMEOUT))
    actual = torch.cat([parameter.full_tensor().flatten() for parameter in module.parameters()])
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-6)

    model = Net()
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        for step, (x, _) in enumerate(BATCHES):
            with (
                mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
                mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as all_gather,
            ):
                model(x)
                regularizer.penalty()
            assert step == 0 or (all_reduce.call_count, all_gather.call_count) == (1, 0)
    dist.barrier()
    os._exit(0)  # gloo can hang while it shuts down


def test_fsdp_and_one_collective_a_step():
    from lightning.fabric.plugins.environments.lightning import find_free_network_port

    torch.multiprocessing.spawn(shard_and_count_collectives, (find_free_network_port(),), nprocs=2)
