import gc
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from ebr_lightning import EBRCallback
from tests.trainer.harness import (
    Net,
    assert_same_weights,
    build,
    dataset,
    loader,
    make_trainer,
    trained,
)

DATA = Path(__file__).parents[1] / "data"


class Resumable(Net):
    def training_step(self, batch, batch_idx):
        # The resumed run starts with a batch of one row.
        return self.loss([each[:1] for each in batch] if self.global_step == 4 else batch)


@pytest.mark.parametrize(("interface", "strength"), [("callback", 2.0), ("callback", None), ("mixin", None)])
def test_resuming_ends_at_the_same_weights(interface, strength, tmp_path):
    def run(epochs, checkpoint=None):
        module, callbacks = build(
            Resumable, interface, strength=strength, schedule=lambda step: 1 / (1 + step)
        )
        saver = ModelCheckpoint(tmp_path, f"after{epochs}", enable_version_counter=False)
        trainer = make_trainer(callbacks=[*callbacks, saver], enable_checkpointing=True, max_epochs=epochs)
        trainer.fit(module, loader(), ckpt_path=checkpoint, weights_only=True)
        return module

    run(1)
    assert_same_weights(run(3, tmp_path / "after1.ckpt"), run(3), tolerance=0)
    stored = torch.load(tmp_path / "after1.ckpt", weights_only=True)["callbacks"]["EBRCallback"]
    assert stored["format_version"] == 2
    with pytest.raises(ValueError, match="format version 3"):
        EBRCallback().load_state_dict({"format_version": 3})


@pytest.mark.parametrize("strength", [2.0, None])
def test_a_checkpoint_of_format_version_1_resumes(strength):
    """Release 0.1.0 wrote it after one epoch of `Resumable`."""
    path, (module, callbacks) = DATA / "callback_0.1.0.ckpt", build(Resumable, "callback", strength=strength)
    trainer = make_trainer(callbacks=callbacks)
    trainer.fit(module, loader(), ckpt_path=path, weights_only=True)
    assert callbacks[0].state_dict()["format_version"] == 2
    assert trainer.callback_metrics["ebr/strength"] > 0
    if strength is not None:
        assert_same_weights(module, trained(Resumable, "hand"))


def test_checkpoints_load_and_export_without_the_library(tmp_path):
    class Wraps(Net):
        def build(self):
            self.net = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))

        def forward(self, x):
            torch.save(self.net, tmp_path / "mid_step.pt")
            return self.net(x)

    trainer = make_trainer(callbacks=[EBRCallback()])
    trainer.fit(Wraps(), loader())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    script = """
import sys, torch
sys.modules.update(ebr_lightning=None, ebr_kernels=None, lightning=None)
net = torch.load("mid_step.pt", weights_only=False)
state = torch.load("last.ckpt", weights_only=True)["state_dict"]
net.load_state_dict({name.removeprefix("net."): value for name, value in state.items()})
x = torch.randn(4, 6)
assert torch.equal(torch.export.export(net, (x,)).module()(x), net(x))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_callback_pickles_during_fit():
    class Pickles(Callback):
        def on_train_batch_end(self, trainer, *_):
            self.copy = pickle.loads(pickle.dumps(trainer.callbacks[0]))

    make_trainer(callbacks=[EBRCallback(strength=3), pickles := Pickles()]).fit(Net(), loader())
    assert pickles.copy.options.strength == 3
    assert pickles.copy.state_dict()["batch_size_checked"]


def test_memory_is_flat_over_10000_steps():
    class Tiny(Net):
        def build(self):
            self.net = nn.Sequential(nn.Linear(6, 3), nn.ReLU(), nn.Linear(3, 3))
            self.counts = []

        def forward(self, x):
            if self.global_step in (100, 9_999):
                gc.collect()
                self.counts.append(len(gc.get_objects()))
            return self.net(x)

    module = Tiny()
    make_trainer(callbacks=[EBRCallback()], max_epochs=1).fit(
        module, (batch for batch in [dataset(8)[:]] * 10_000)
    )
    early, late = module.counts
    assert late - early < 100
