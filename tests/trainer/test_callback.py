import copy
import csv
import sys

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EBRCallback, EBRMixin, EvidenceRegularizer
from tests.trainer.harness import (
    SETTINGS,
    Net,
    assert_same_weights,
    assert_untouched,
    build,
    dataset,
    loader,
    make_trainer,
    trained,
)
from tests.trainer.test_setups import Gan, Manual, Reentrant


def test_logs_penalty_and_shortfall(tmp_path):
    logger = CSVLogger(tmp_path)
    trained(Net, "callback", trainer={"logger": logger, "log_every_n_steps": 1, "max_steps": 3})
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    x, penalty, shortfalls = dataset()[:16][0], 0, []
    for block in Net().blocks:
        for z in (block.first(x), block.second(block.first(x).relu())):
            emptier = torch.minimum(z.tanh().relu().sum(0), (-z).tanh().relu().sum(0))
            shortfalls.append((1 - emptier / 3.2).relu())
        x, part = block.with_penalty(x)
        penalty += part.item()
    assert len(rows) == 3
    assert float(rows[0]["ebr/penalty"]) == pytest.approx(penalty, rel=1e-5)
    assert float(rows[0]["ebr/shortfall"]) == pytest.approx(torch.cat(shortfalls).mean().item(), rel=1e-5)


def test_says_once_what_it_attached_to(capsys):
    trained(Net, "callback")
    output = capsys.readouterr().out
    assert [line.split()[:3] for line in output.splitlines()[2:]] == [
        [f"blocks.{index}.{name}", activation, "6"]
        for index in range(2)
        for name, activation in (("first", "relu"), ("second", "tanh"))
    ]


def test_evaluation_and_the_model_are_untouched():
    class Validates(Net):
        def validation_step(self, batch, batch_idx):
            assert_untouched(self)
            self.log("loss", self.loss(batch))

    module, callbacks = build(Validates, "callback")
    trainer = make_trainer(callbacks=callbacks)
    trainer.fit(module, loader(), loader(16))
    assert (
        trainer.validate(module, loader(16), verbose=False)[0]["loss"] == module.loss(dataset(16)[:]).item()
    )
    assert_untouched(module)
    assert not {"training_step", "backward"} & set(vars(trainer.strategy))
    assert list(module.state_dict()) == list(Net().state_dict())
    assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint


def test_per_layer_settings_and_a_schedule():
    class Varied(Net):
        def loss(self, batch):
            if not self.hand_written:
                return super().loss(batch)
            x, first = self.blocks[0].with_penalty(batch[0])
            x, second = self.blocks[1].with_penalty(x, threshold=3.0, mode="min", strength=0.5)
            return F.cross_entropy(self.head(x), batch[1]) + (first + second) * self.global_step / 4

    options = {
        "overrides": {"blocks.1": {"threshold": 3.0, "mode": "min"}, "*.1.*": {"strength": 0.5}},
        "schedule": lambda step: step / 4,
    }
    assert_same_weights(trained(Varied, "callback", **options), trained(Varied, "hand"))


class AddsItItself(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (0 if self.hand_written else self.ebr_penalty())

    def validation_step(self, batch, batch_idx):
        assert self.hand_written or self.ebr_penalty() == 0


class OnlyLooks(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if not self.hand_written:
            self.log("penalty", self.ebr_penalty())
        return loss


class AccumulatesByHand(Manual):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.manual_backward((loss + self.ebr_penalty() if isinstance(self, EBRMixin) else loss) / 2)
        if batch_idx % 2:
            self.optimizers().step()
            self.zero_grad()


class BareBackward(Manual):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        (self.loss(batch) + (self.ebr_penalty() if isinstance(self, EBRMixin) else 0)).backward()
        self.optimizers().step()


@pytest.mark.parametrize("module_type", [AddsItItself, OnlyLooks, AccumulatesByHand, BareBackward])
def test_ebr_penalty_counts_exactly_once(module_type):
    modules = []
    for interface in ("mixin", "hand"):
        modules.append(build(module_type, interface)[0])
        make_trainer().fit(modules[-1], loader(), loader(16) if module_type is AddsItItself else None)
    assert_same_weights(*modules)


def test_mixin_survives_any_base_order_and_an_override():
    class Late(Net, EBRMixin):
        def configure_callbacks(self):
            return Callback()

    module = Late()
    module.configure_ebr(**SETTINGS)
    trainer = make_trainer()
    trainer.fit(module, loader())
    assert_same_weights(module, trained(Net, "hand"))

    trainer.fit_loop.max_epochs = 4
    trainer.fit(plain := Net(), loader())
    assert_same_weights(plain, trained(Net, "none"))


class UntoggledGan(Gan):
    def training_step(self, batch, batch_idx):
        self.update(self.optimizers()[0], -self.critic(self.generator(batch[0])).mean())


class NoActivation(Net):
    def forward(self, x):
        return self.head(x)


class OnlyAnOutput(Net):
    def forward(self, x):
        return self.head(x).sigmoid()


class StopsCallingTheModel(Net):
    def forward(self, x):
        return self.head(x) if self.global_step else super().forward(x)


class ReentrantFunction(Reentrant):
    def run_block(self, block, x):
        return checkpoint(lambda x: F.relu(block.first(x)), x.requires_grad_(), use_reentrant=True)


@pytest.mark.parametrize(
    ("module_type", "arguments", "message"),
    [
        (NoActivation, {}, "No activation ran"),
        (OnlyAnOutput, {}, "no hidden activation"),
        (StopsCallingTheModel, {}, "No activation ran"),
        (Net, {"layers": "block.0"}, "'block.0' matches no layer.*'blocks.0'"),
        (Net, {"overrides": {"tail": {"strength": 1}}}, "overrides: 'tail' matches no layer"),
        (Net, {"overrides": {"head": {"strenght": 1}}}, "per-layer setting must be one of"),
        (Net, {"threshold": 9, "threshold_fraction": None}, "No batch can meet threshold=9.*16 rows"),
        (Net, {"schedule": lambda step: -1}, r"schedule\(0\) must be"),
        (Net, {"mask": lambda batch: torch.ones(5)}, "mask of shape .5,. does not fit"),
        (Net, {"mask": torch.ones(5)}, "function of the batch"),
        (AccumulatesByHand, {}, "twice with no zero_grad"),
        (BareBackward, {}, "Replace loss.backward"),
        (UntoggledGan, {}, "toggled_optimizer"),
        (ReentrantFunction, {}, "use_reentrant=False"),
    ],
)
def test_refusals_name_the_fix(module_type, arguments, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        trained(module_type, "callback", **arguments)


def test_float16_with_no_loss_scaling_is_refused():
    with pytest.raises(ValueError, match="precision='16-true' has no loss scaling"):
        make_trainer(callbacks=[EBRCallback()], precision="16-true").fit(Net(), loader())


def test_nothing_may_count_twice():
    with pytest.raises(RuntimeError, match="EBRCallback"):
        make_trainer(callbacks=[EBRCallback(), EBRCallback()]).fit(Net(), loader())
    with pytest.raises(ValueError, match="different options"):
        make_trainer(callbacks=[EBRCallback(strength=5)]).fit(build(Net, "mixin")[0], loader())
    module = Net()
    with EvidenceRegularizer(module.blocks), pytest.raises(RuntimeError, match="already has"):
        make_trainer(callbacks=[EBRCallback()]).fit(module, loader())
    assert_untouched(module)


def test_a_short_last_batch_is_never_an_error():
    class Absolute(Net):
        def loss(self, batch):
            if not self.hand_written:
                return super().loss(batch)
            x, first = self.blocks[0].with_penalty(batch[0], threshold=3.0)
            x, second = self.blocks[1].with_penalty(x, threshold=3.0)
            return F.cross_entropy(self.head(x), batch[1]) + first + second

    ours = trained(Absolute, "callback", loader(33), threshold=3.0, threshold_fraction=None)
    assert_same_weights(ours, trained(Absolute, "hand", loader(33)), 1e-4)


def test_a_model_whose_hidden_layers_are_all_frozen_trains():
    module = Net()
    module.blocks.requires_grad_(False)
    make_trainer(callbacks=[callback := EBRCallback()]).fit(module, loader())
    assert callback.summary().count("frozen") == 4


def test_no_recompilation_after_the_first_compiled_step():
    class Deep(Net):
        def build(self):
            super().build()
            self.blocks.extend(copy.deepcopy(self.blocks[0]) for _ in range(10))

        def run_block(self, block, x):
            return block(block(x.requires_grad_()))

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    graphs = []
    module, callbacks = build(Deep, "callback", schedule=lambda step: 1 / (1 + step))
    torch.compiler.reset()
    for block in module.blocks:
        block.compile(backend=count, fullgraph=True)
    make_trainer(callbacks=callbacks).fit(module, loader(48))
    assert len(graphs) == 1
    uncompiled = trained(Deep, "callback", loader(48), schedule=lambda step: 1 / (1 + step))
    assert_same_weights(module, uncompiled, 1e-4)


@pytest.mark.needs("inductor")
def test_inductor_agrees_with_the_hand_written_loss():
    class Compiled(Net):
        def build(self):
            super().build()
            if not self.hand_written:
                self.blocks[1] = torch.compile(self.blocks[1], fullgraph=True)

    torch.compiler.reset()
    assert_same_weights(*(trained(Compiled, each, loader(48)) for each in ("callback", "hand")))


class WithData(Net):
    def __init__(self, hand_written: bool = False):
        super().__init__(hand_written)

    def train_dataloader(self):
        return loader()


def test_lightning_cli_from_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train"])
    (tmp_path / "config.yaml").write_text("""
trainer:
  accelerator: cpu
  max_epochs: 2
  callbacks:
    - class_path: ebr_lightning.EBRCallback
      init_args:
        strength: 1e-1
        threshold_fraction: 0.2
        layers: ["blocks.*"]
        overrides: {torch.nn.Linear: {strength: 2}}
        every_n_steps: 1
        mode: softmin
""")
    cli = LightningCLI(WithData, args=["fit", "--config", "config.yaml"], seed_everything_default=False)
    assert_same_weights(cli.model, trained(Net, "hand"))
    (saved,) = tmp_path.glob("lightning_logs/*/config.yaml")
    again = LightningCLI(WithData, args=["fit", "--config", str(saved)], seed_everything_default=False)
    assert_same_weights(again.model, cli.model)


@pytest.mark.parametrize("with_fabric", [False, True])
def test_a_loop_of_your_own(with_fabric):
    model = module = Net()
    optimizer, backward = module.configure_optimizers(), torch.Tensor.backward
    if with_fabric:
        fabric = Fabric(accelerator="cpu")
        (model, optimizer), backward = fabric.setup(module, optimizer), fabric.backward
    with EvidenceRegularizer(model, layers="blocks.*", **SETTINGS) as regularizer:
        for x, y in [*loader(), *loader()]:
            optimizer.zero_grad()
            backward(F.cross_entropy(model(x), y) + regularizer.penalty())
            optimizer.step()
    assert_same_weights(module, trained(Net, "hand"))
    assert_untouched(module)


def test_the_batch_size_finder_may_try_batches_too_small_for_the_threshold(tmp_path):
    class Tunable(Net):
        batch_size = 2

        def train_dataloader(self):
            return loader(batch_size=self.batch_size)

    module, callbacks = build(Tunable, "callback", threshold=3.0, threshold_fraction=None)
    trainer = make_trainer(callbacks=callbacks, default_root_dir=tmp_path)
    assert Tuner(trainer).scale_batch_size(module, max_trials=3) > 6
    trainer.fit(module)
    assert trainer.callback_metrics["ebr/penalty"] != 0
