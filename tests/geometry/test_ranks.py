"""Two gloo processes on loopback must equal one process that sees both halves of each batch."""

import gc
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from ebr_lightning import EBRCallback
from ebr_lightning.geometry import ForwardPass, kfac_norm_penalty
from ebr_lightning.geometry.kfac import pooled_kfac_norm
from tests.fisher.models import Net, build
from tests.geometry.harness import PENALTIES, Classifier, callback_for
from tests.geometry.reference import gradient
from tests.trainer.harness import SETTINGS, assert_same_weights, by_hand, loader, make_trainer

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning"),
    pytest.mark.needs("fork"),
]


class Halves(Classifier):
    """Each rank takes its rows of the batch. By hand, K-FAC sees all rows, and the others each rank's."""

    shares = (slice(7), slice(7, None))

    def training_step(self, batch, batch_idx):
        if self.by_hand:
            return self.loss(*batch)
        x, y = (each[self.shares[self.global_rank]] for each in batch)
        return F.cross_entropy(self.net(x), y, reduction="sum") * 2 / len(batch[0])

    def penalty(self, name, x):
        if name == "kfac":
            return super().penalty(name, x)
        if name == "evidence":
            return by_hand(self.net[:1](x)) + by_hand(self.net[:3](x))
        total = 0
        for rank, share in enumerate(self.shares):
            with mock.patch.object(type(self.trainer), "global_rank", rank):
                total = total + super().penalty(name, x[share]) / 2
        return total


class Uneven(Halves):
    shares = (slice(2), slice(2, None))


class OneRankSkipsALayer(Halves):
    def build(self):
        return Net(self.route, first=nn.Linear(6, 6), extra=nn.Linear(6, 6), head=nn.Linear(6, 3))

    def route(self, net, x):

        x = net.first(x).tanh()
        return net.head(net.extra(x) if self.global_rank else x)

    def loss(self, x, y):
        net, (mine, theirs) = self.net, self.shares
        hidden = net.first(x)
        deeper = net.extra(hidden[theirs].tanh())
        features = torch.cat([hidden[mine].tanh(), deeper])
        logits = net.head(features)
        layers = [(x, hidden), (hidden[theirs].tanh(), deeper), (features, logits)]
        return F.cross_entropy(logits, y) + PENALTIES["kfac"][1] * kfac_norm(layers, logits)


def kfac_norm(layers, logits):
    """From the definition, given each linear layer's inputs and outputs."""
    log_p, squares = logits.log_softmax(1), 0
    for inputs, outputs in layers:
        a = F.pad(inputs, (0, 1), value=1.0)
        g_factor = 0
        for column in log_p.T:
            g = torch.autograd.grad(column.sum(), outputs, create_graph=True)[0]
            g_factor = g_factor + g.T @ (g * column.exp()[-len(g) :, None]) / len(logits)
        squares = squares + (a.T @ a / len(a)).square().sum() * g_factor.square().sum()
    return squares.sqrt()


@pytest.mark.parametrize(
    ("kind", "names", "every_n_steps", "ddp", "arguments"),
    [
        (Halves, ["evidence", *PENALTIES], 1, {}, {"accumulate_grad_batches": 2}),
        (Halves, list(PENALTIES), 3, {}, {}),
        (Halves, ["trace", "kfac", "perturbation"], 2, {"static_graph": True}, {}),
        (Uneven, ["kfac", "evidence"], 1, {}, {}),
        (OneRankSkipsALayer, ["kfac"], 1, {"find_unused_parameters": True}, {}),
    ],
)
def test_two_ranks_match_one_process(kind, names, every_n_steps, ddp, arguments):
    batches, actual, expected = loader(batch_size=14), kind(), kind(names, every_n_steps)
    callbacks = [
        EBRCallback(**SETTINGS, verbose=False)
        if name == "evidence"
        else callback_for(name, every_n_steps=every_n_steps)
        for name in names
    ]
    strategy = DDPStrategy(start_method="fork", timeout=timedelta(seconds=60), **ddp)
    with mock.patch.dict(os.environ, {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}):
        make_trainer(
            max_epochs=1,
            devices=2,
            strategy=strategy,
            callbacks=callbacks,
            use_distributed_sampler=False,
            **arguments,
        ).fit(actual, batches)
    make_trainer(max_epochs=1, **arguments).fit(expected, batches)
    assert_same_weights(actual, expected)


def check_plain_ddp(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    model, x = build("mlp", samples=8)
    expected = gradient(model(x).mean() + kfac_norm_penalty(model, x, sync_ranks=False), model)
    wrapped = nn.parallel.DistributedDataParallel(model, static_graph=True)
    for _ in range(2):
        model.zero_grad()
        forward = ForwardPass(wrapped, x.chunk(2)[rank])
        (forward.returned.mean() + kfac_norm_penalty(wrapped, forward)).backward()
        torch.testing.assert_close(torch.cat([each.grad.flatten() for each in model.parameters()]), expected)

    # A rank with nothing to add still takes its turn, and so does a world of them.
    alone = pooled_kfac_norm([ForwardPass(model, x)] * rank, x.device)
    torch.testing.assert_close(alone, kfac_norm_penalty(model, x, sync_ranks=False) if rank else None)
    assert pooled_kfac_norm([], x.device) is None
    # As the group's last owner, DDP would join gloo's threads while holding the GIL that they wait for.
    del wrapped, forward
    gc.collect()
    dist.destroy_process_group()


def test_the_functions_under_plain_ddp(tmp_path):
    torch.multiprocessing.start_processes(
        check_plain_ddp, (tmp_path / "store",), nprocs=2, start_method="fork"
    )
