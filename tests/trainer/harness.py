"""A LightningModule that can add the reference penalty by hand, and a way to compare it with ours."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ebr_lightning import EBRCallback, EBRMixin
from ebr_lightning.regularizer import recorder
from ebr_lightning.tracing import exports
from tests.reference import reference_penalty

SETTINGS = {"strength": 2.0, "threshold_fraction": 0.2}


def by_hand(z, **changes):
    return reference_penalty(z, **{**SETTINGS, **changes}).to(torch.promote_types(z.dtype, torch.float32))


def treat_layers_as_large(monkeypatch, is_large=True):
    for module in (recorder, exports):
        monkeypatch.setattr(module, "worth_fusing", lambda z: is_large)


class Block(nn.Module):
    """A functional and a module activation."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.act = nn.Linear(6, 6), nn.Linear(6, 6), nn.Tanh()

    def forward(self, x):
        return self.act(self.second(F.relu(self.first(x))))

    def with_penalty(self, x, **changes):
        first = self.first(x)
        second = self.second(F.relu(first))
        return torch.tanh(second), by_hand(first, **changes) + by_hand(second, **changes)


class Steps:
    """The module's methods, apart from any one LightningModule class."""

    def __init__(self, hand_written=False):
        super().__init__()
        self.hand_written = hand_written
        self.build()

    def build(self):
        torch.manual_seed(0)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(6, 3)

    def run_block(self, block, x):
        return block(x)

    def forward(self, x):
        for block in self.blocks:
            x = self.run_block(block, x)
        return self.head(x)

    def loss(self, batch):
        x, y = batch
        if not self.hand_written:
            return F.cross_entropy(self(x), y)
        total = 0
        for block in self.blocks:
            x, penalty = block.with_penalty(x)
            total = total + self.weigh(block) * penalty
        return F.cross_entropy(self.head(x), y) + total

    def weigh(self, block):
        return float(block.first.weight.requires_grad)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class Net(Steps, pl.LightningModule):
    pass


def dataset(rows=56):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(
        torch.randn(rows, 6, generator=generator), torch.randint(3, (rows,), generator=generator)
    )


def loader(rows=56, batch_size=16):
    """By default the last batch is short."""
    return DataLoader(dataset(rows), batch_size=batch_size)


def make_trainer(package=pl, **arguments):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return package.Trainer(**{"accelerator": "cpu", "max_epochs": 2, **quiet, **arguments})


def build(module_type, interface, **options):
    """The module and its callbacks for "hand", "callback", "mixin" or "both"."""
    options = {**SETTINGS, **options}
    if interface in ("mixin", "both"):
        module = type(module_type.__name__, (EBRMixin, module_type), {})()
        module.configure_ebr(**options)
        return module, [EBRCallback()] if interface == "both" else []
    module = module_type(hand_written=interface == "hand")
    return module, [EBRCallback(**options)] if interface == "callback" else []


def weights(module):
    return torch.cat([parameter.detach().flatten().double().cpu() for parameter in module.parameters()])


def assert_same_weights(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=tolerance)


def assert_untouched(module):
    for each in module.modules():
        assert "forward" not in vars(each)
        assert not each._forward_hooks
        assert not each._forward_pre_hooks
    assert "training_step" not in vars(module)


def trained(module_type, interface, data=None, trainer=None, **options):
    module, callbacks = build(module_type, interface, **options)
    make_trainer(callbacks=callbacks, **(trainer or {})).fit(module, data or loader())
    return module
