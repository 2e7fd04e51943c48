"""In every Trainer set-up, training ends at the same weights as a hand-written `loss + penalty`.

They run on a GPU if there is one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.reference import DEVICE
from tests.trainer.harness import (
    Block,
    Net,
    Steps,
    assert_same_weights,
    build,
    loader,
    make_trainer,
    treat_layers_as_large,
    weights,
)


class DictOutput(Net):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "index": batch_idx}


class SkipsBatches(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss if batch_idx % 2 else None


class IteratorStep(Net):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Lbfgs(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.05, max_iter=2, history_size=1)


class Manual(Net):
    def build(self):
        super().build()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.zero_grad()
        self.manual_backward(loss)
        for optimizer in self.trainer.strategy._lightning_optimizers:
            optimizer.step()


class ManualClosure(Lbfgs, Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            self.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        self.optimizers().step(closure=closure)


class SplitOptimizers(Manual):
    def configure_optimizers(self):
        parameters = list(self.parameters())
        return torch.optim.SGD(parameters[:4], lr=0.1), torch.optim.SGD(parameters[4:], lr=0.05)


class Gan(Manual):
    def build(self):
        super().build()
        self.blocks = self.head = None
        self.generator = nn.Sequential(Block(), nn.Linear(6, 6), nn.Tanh())
        self.critic = nn.Sequential(Block(), nn.Linear(6, 1), nn.Sigmoid())

    def run(self, network, x, penalized):
        if self.hand_written and penalized:
            x, penalty = network[0].with_penalty(x)
            return network[1:](x), penalty
        return network(x), 0

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def critic_loss(self, real, fake):
        if self.hand_written:  # a layer's two calls pool their evidence
            scores, penalty = self.run(self.critic, torch.cat([real, fake]), True)
            return scores[len(real) :].mean() - scores[: len(real)].mean() + penalty
        return self.critic(fake).mean() - self.critic(real).mean()

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake, penalty = self.run(self.generator, batch[0].flip(1), True)
        self.update(for_critic, self.critic_loss(batch[0], fake.detach()))
        self.update(for_generator, penalty - self.critic(fake).mean())

    def configure_optimizers(self):
        return [torch.optim.SGD(network.parameters(), lr=0.1) for network in (self.generator, self.critic)]


class ToggledGan(Gan):
    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        with self.toggled_optimizer(for_generator):
            fake, penalty = self.run(self.generator, batch[0].flip(1), True)
            self.update(for_generator, penalty - self.critic(fake).mean())
        with self.toggled_optimizer(for_critic):
            self.update(for_critic, self.critic_loss(batch[0], self.generator(batch[0].flip(1))))


class ToggledGanInOneModule(ToggledGan):
    def build(self):
        super().build()
        networks = {name: self._modules.pop(name) for name in ("generator", "critic")}
        self.networks = nn.ModuleDict(networks)
        vars(self).update(networks)


class Checkpointed(Net):
    def run_block(self, block, x):
        return checkpoint(block, x, use_reentrant=False)


class Reentrant(Net):
    def run_block(self, block, x):
        return checkpoint(block, x.requires_grad_(), use_reentrant=True)


class CheckpointedFunction(Net):
    def run_block(self, block, x):
        return checkpoint(lambda x: block.act(block.second(F.relu(block.first(x)))), x, use_reentrant=False)


class ManualReentrant(Reentrant, Manual):
    pass


class LateModel(Net):
    def build(self):
        pass

    def configure_model(self):
        super().build()


class Unfreezes(Net):
    def on_train_epoch_start(self):
        self.blocks[0].requires_grad_(self.current_epoch > 0)


class FrozenMiddle(Net):
    def build(self):
        super().build()
        self.blocks[1].requires_grad_(False)


class Teacher(Net):
    def loss(self, batch):
        with torch.no_grad():
            soft = self(batch[0] * 2)
        return super().loss(batch) + soft.mean() + self(batch[0] + 1).detach().mean()


class InEvalMode(Net):
    """Hugging Face models arrive in eval mode, and Lightning leaves them so."""

    def build(self):
        super().build()
        self.eval()


class OldImport(Steps, pytorch_lightning.LightningModule):
    pass


class Interrupted(Net):
    has_failed = False

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx == 2 and not self.has_failed:
            self.has_failed = True
            raise ZeroDivisionError
        return loss


def fit(trainer, module):
    trainer.fit(module, loader())


def fit_twice(trainer, module):
    fit(trainer, module)
    trainer.fit_loop.max_epochs += 1
    fit(trainer, module)


def fail_then_fit(trainer, module):
    with pytest.raises(ZeroDivisionError):
        fit(trainer, module)
    fit(trainer, module)


def tune_then_fit(trainer, module):
    found = Tuner(trainer).lr_find(module, loader(), num_training=5, update_attr=False)
    fit(trainer, module)
    module.head.bias.data += sum(found.results["loss"])  # so the finder's losses are compared too


def fit_compiled(trainer, module):
    fit(
        trainer, module if module.hand_written else torch.compile(module, backend="aot_eager", fullgraph=True)
    )


def fit_compiled_blocks(trainer, module):
    for block in module.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    module.to(DEVICE)(torch.randn(16, 6, device=DEVICE))  # a graph is cached before the callback arrives
    fit(trainer, module)


def scaler():
    return {"plugins": MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=256))}


@dataclass
class Case:
    module: type = Net
    trainer: Callable[[], dict] = dict
    run: Callable = fit
    tolerance: float = 2e-6
    options: dict = field(default_factory=dict)


CASES = {
    "plain": Case(),
    "accumulation": Case(trainer=lambda: {"accumulate_grad_batches": 3}),
    "clipping": Case(trainer=lambda: {"gradient_clip_val": 0.05}),
    "16-mixed": Case(trainer=scaler, tolerance=2e-3),
    "bf16-mixed": Case(trainer=lambda: {"precision": "bf16-mixed"}, tolerance=1e-2),
    "bf16-true": Case(trainer=lambda: {"precision": "bf16-true"}, tolerance=2e-2),
    "64-true": Case(trainer=lambda: {"precision": "64-true"}, tolerance=1e-12),
    "dict output": Case(DictOutput),
    "None output": Case(SkipsBatches),
    "dataloader_iter": Case(IteratorStep),
    "LBFGS": Case(Lbfgs, lambda: {"precision": "64-true", "max_epochs": 1}),
    "manual": Case(Manual),
    "manual with a scaler": Case(Manual, scaler, tolerance=2e-3),
    "manual closure": Case(ManualClosure, lambda: {"precision": "64-true", "max_epochs": 1}),
    "two optimizers, one loss": Case(SplitOptimizers),
    "GAN": Case(Gan),
    "toggled GAN": Case(ToggledGan),
    "toggled GAN in one module": Case(ToggledGanInOneModule),
    "checkpointing": Case(Checkpointed),
    "checkpointed function": Case(CheckpointedFunction),
    "reentrant checkpointing": Case(Reentrant, lambda: {"accumulate_grad_batches": 2}),
    "manual reentrant checkpointing": Case(ManualReentrant),
    "SWA": Case(trainer=lambda: {"max_epochs": 3, "callbacks": [StochasticWeightAveraging(0.05, 1)]}),
    "weight averaging": Case(trainer=lambda: {"callbacks": [EMAWeightAveraging(decay=0.5)]}),
    "Tuner": Case(run=tune_then_fit, tolerance=1e-5),
    "configure_model": Case(LateModel),
    "unfreezing": Case(Unfreezes),
    "frozen middle": Case(FrozenMiddle),
    "teacher": Case(Teacher),
    "eval mode": Case(InEvalMode),
    "fit twice": Case(run=fit_twice),
    "exception": Case(Interrupted, run=fail_then_fit),
    "pytorch_lightning": Case(OldImport, lambda: {"package": pytorch_lightning}),
    "triton": Case(options={"backend": "triton"}),
}
COMPILED = {
    "compiled": Case(run=fit_compiled),
    "compiled blocks": Case(run=fit_compiled_blocks),
    "compiled checkpointing": Case(Checkpointed, run=fit_compiled),
    "compiled checkpointed function": Case(CheckpointedFunction, run=fit_compiled),
    "compiled teacher": Case(Teacher, run=fit_compiled),
}


def train(case, interface, directory):
    module, callbacks = build(case.module, interface, **case.options)
    arguments = {"package": pl, "accelerator": DEVICE, "devices": 1, "default_root_dir": directory}
    arguments |= case.trainer()
    arguments["callbacks"] = [*arguments.get("callbacks", []), *callbacks]
    case.run(make_trainer(**arguments), module)
    return module


@pytest.mark.parametrize(
    ("interface", "layer_size"), [("callback", "small"), ("callback", "large"), ("mixin", "small")]
)
@pytest.mark.parametrize("name", CASES)
def test_matches_a_hand_written_loss(name, interface, layer_size, tmp_path, monkeypatch):
    if layer_size == "large":
        treat_layers_as_large(monkeypatch)
    case = CASES[name]
    assert_same_weights(train(case, interface, tmp_path), train(case, "hand", tmp_path), case.tolerance)


@pytest.mark.parametrize(
    ("name", "interface"), [*((name, "callback") for name in COMPILED), ("compiled", "mixin")]
)
def test_compiled_models_match_too(name, interface, tmp_path):
    torch.compiler.reset()
    assert_same_weights(*(train(COMPILED[name], each, tmp_path) for each in (interface, "hand")))


def test_mixin_and_callback_together_count_once(tmp_path):
    assert_same_weights(*(train(Case(), each, tmp_path) for each in ("both", "hand")))


def test_the_penalty_moves_weights_far_more_than_any_tolerance(tmp_path):
    difference = weights(train(Case(), "none", tmp_path)) - weights(train(Case(), "hand", tmp_path))
    assert difference.abs().max() > 10 * max(case.tolerance for case in CASES.values())
