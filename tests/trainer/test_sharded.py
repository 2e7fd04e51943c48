"""FSDP1 and DeepSpeed, on two CPU ranks joined by gloo on loopback, against a hand-written loss."""

import contextlib
import faulthandler
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp
from torch.utils.data import DataLoader, Subset

from ebr_lightning import CenteringCallback, EvidenceRegularizer, HealthMonitor, StepLimit
from tests.trainer.harness import (
    Block,
    Net,
    build,
    dataset,
    loader,
    make_trainer,
    trained,
    treat_layers_as_large,
    weights,
)
from tests.trainer.test_setups import Manual

pytestmark = [
    pytest.mark.needs("gloo"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="these strategies would take the GPUs"),
]
LAYERS = [f"blocks.{index}.{name}" for index in range(2) for name in ("first", "second")]


class OnCpu:
    """Leaves out the two places where Lightning's strategies ask for a GPU's index."""

    def barrier(self, *arguments, **options):
        dist.barrier()

    def teardown(self):
        pass


class CpuFsdp(OnCpu, FSDPStrategy):
    pass


class CpuDeepSpeed(OnCpu, DeepSpeedStrategy):
    def setup_environment(self):
        import deepspeed

        self.set_world_ranks()
        deepspeed.init_distributed("gloo")


class Flat(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.parameters(), lr=0.1, momentum=0.5)


def fit(module_type, strategy, *extra, interface="callback", is_large=False):
    module, callbacks = build(module_type, interface)
    trainer = make_trainer(
        callbacks=[*callbacks, *extra], devices=2, strategy=strategy, use_distributed_sampler=False
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        treat_layers_as_large(monkeypatch, is_large)
        trainer.fit(module, DataLoader(Subset(dataset(32), range(dist.get_rank(), 32, 2)), batch_size=8))
    return module


def check_fsdp(expected):
    def start_on_cpu(self, *arguments, start=Fsdp.__init__, **options):
        start(self, *arguments, **options | {"device_id": torch.device("cpu")})

    blocks = {"auto_wrap_policy": {Block}}
    for module_type, options, is_large in [
        (Net, {}, False),
        (Net, blocks, True),
        (Net, blocks | {"activation_checkpointing_policy": {Block}}, True),
        (Flat, blocks | {"use_orig_params": False}, False),
        (Flat, {"auto_wrap_policy": {nn.Linear}, "use_orig_params": False}, False),
    ]:
        strategy, monitor = CpuFsdp(cluster_environment=LightningEnvironment(), **options), HealthMonitor(1)
        with mock.patch.object(Fsdp, "__init__", start_on_cpu):
            module = fit(module_type, strategy, *[monitor] * (not is_large), is_large=is_large)
        with Fsdp.summon_full_params(strategy.model):
            torch.testing.assert_close(weights(module), expected, rtol=0, atol=2e-6)
        assert is_large or ([each.name for each in monitor.diagnosis.layers], monitor.diagnosis.unseen) == (
            LAYERS,
            {},
        )


def check_deepspeed(expected):
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(dist.get_rank()), WORLD_SIZE="2")
    import deepspeed

    def strategy(stage):
        sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "logging_batch_size_per_gpu": 8}
        return CpuDeepSpeed(
            stage=stage, cluster_environment=LightningEnvironment(), overlap_comm=False, **sizes
        )

    initialize = deepspeed.initialize
    with (
        mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None),  # optional, and needs compiling
        mock.patch.object(deepspeed, "initialize", lambda **options: initialize(**options | {"args": None})),
    ):
        for stage in (2, 3):
            for module_type, interface, is_large in [(Net, "mixin", True), (Manual, "callback", False)]:
                monitor = HealthMonitor(2)
                module = fit(module_type, strategy(stage), monitor, interface=interface, is_large=is_large)
                with deepspeed.zero.GatheredParameters(list(module.parameters()), enabled=stage == 3):
                    torch.testing.assert_close(weights(module), expected, rtol=0, atol=2e-6)
                assert [each.name for each in monitor.diagnosis.layers] == LAYERS
        for limit in (None, 0.01):
            with pytest.raises(ValueError, match="DeepSpeed"):
                fit(Net, strategy(2), CenteringCallback(step_limit=limit))
        with pytest.raises(ValueError, match="DeepSpeed"):
            StepLimit(Net(), module.trainer.optimizers[0])


def check_a_teacher_and_a_late_layer(expected):
    """Neither makes every step wait for the device, as reading the all-reduce's flag would."""
    model, x = nn.ModuleDict({"student": Net(), "teacher": Net(), "late": Net()}), dataset(8)[:][0]
    reads = []
    with EvidenceRegularizer(model, strength=1.0) as regularizer:
        for step in range(4):
            with torch.no_grad():
                model["teacher"](x)
            with contextlib.nullcontext() if step > 1 else torch.no_grad():
                model["late"](x)
            model["student"](x)
            reads.clear()
            with mock.patch.object(
                torch.Tensor, "__bool__", lambda flag: reads.append(1) or bool(flag.item())
            ):
                regularizer.penalty()
            assert bool(reads) == (step in (0, 2))
    assert regularizer.summary().count("strength") == 8


def on_rank(rank, store, check):
    faulthandler.dump_traceback_later(200, exit=True)  # A hang fails the test, and says where.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    expected = weights(trained(Net, "hand", loader(32, 16)))
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    check(expected)
    dist.barrier()
    os._exit(0)  # gloo can hang while it shuts down


@pytest.mark.parametrize(
    "check",
    [
        check_fsdp,
        pytest.param(check_deepspeed, marks=pytest.mark.needs("deepspeed")),
        check_a_teacher_and_a_late_layer,
    ],
)
def test_on_two_ranks(check, tmp_path):
    torch.multiprocessing.spawn(on_rank, (tmp_path / "store", check), nprocs=2)
