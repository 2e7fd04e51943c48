"""What changes from step to step: turns, late heads, unfreezing and odd batches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EBRCallback, EvidenceRegularizer
from tests.reference import assert_near
from tests.tracing.harness import gradients
from tests.trainer.harness import SETTINGS, Net, assert_same_weights, by_hand, loader, make_trainer, trained


class EveryThird(Net):
    def weigh(self, block):
        return 3.0 * (self.global_step % 3 == 0)


@pytest.mark.parametrize("interface", ["callback", "mixin"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_every_n_steps_in_a_trainer(interface, accumulation):
    trainer = {"accumulate_grad_batches": accumulation, "max_epochs": 2 * accumulation}
    ours = trained(EveryThird, interface, trainer=trainer, every_n_steps=3)
    assert_same_weights(ours, trained(EveryThird, "hand", trainer=trainer), 1e-5)


@pytest.mark.parametrize("gives_step", [False, True])
def test_every_n_steps_in_a_loop(gives_step):
    model = Net()
    optimizer = model.configure_optimizers()
    with EvidenceRegularizer(model, **SETTINGS, every_n_steps=3) as regularizer:
        for step, (x, y) in enumerate([*loader(), *loader()]):
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) + regularizer.penalty(step=step if gives_step else None)).backward()
            optimizer.step()
    assert_same_weights(model, trained(EveryThird, "hand"), 1e-5)


class ThawsItsHead(Net):
    """Until the head thaws, it is a separate frozen network, and the trunk's last activation an output."""

    def build(self):
        torch.manual_seed(0)
        self.trunk = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())
        self.head = nn.Sequential(nn.Linear(6, 3))

    def loss(self, batch):
        self.head.requires_grad_(is_thawed := self.global_step >= 2)
        loss = F.cross_entropy(self.head(self.trunk(batch[0])), batch[1])
        ends = (1, 3)[: 1 + is_thawed] if self.hand_written else ()
        return loss + sum(by_hand(self.trunk[:end](batch[0])) for end in ends)


def test_an_output_becomes_hidden_when_its_head_thaws():
    assert_same_weights(trained(ThawsItsHead, "callback"), trained(ThawsItsHead, "hand"))


def test_batches_of_one_row():
    data = loader(6, batch_size=1)
    assert_same_weights(trained(Net, "callback", data), trained(Net, "hand", data), 1e-5)


def test_a_step_that_penalizes_nothing_warns_once():
    module = Net()
    module.blocks.requires_grad_(False)
    with pytest.warns(UserWarning, match="penalized no layer") as caught:
        make_trainer(callbacks=[EBRCallback()]).fit(module, loader())
    assert sum("penalized no layer" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(
    ("steps", "expected"), [([None] * 10, [0, 4, 8]), ([2, 3, 4, 4, 5, 6, 7, 8], [2, 3, 7])]
)
def test_turns_survive_a_resume_and_a_repeated_step(steps, expected):
    model, (x, _), penalized = Net(), next(iter(loader())), []
    regularizer = EvidenceRegularizer(model, **SETTINGS, every_n_steps=4)
    for at, step in enumerate(steps):
        if at == 6:
            regularizer.detach()
            state, regularizer = (
                regularizer.state_dict(),
                EvidenceRegularizer(model, **SETTINGS, every_n_steps=4),
            )
            regularizer.load_state_dict(state)
        model(x)
        penalized += [at] if regularizer.penalty(step=step).requires_grad else []
    assert penalized == expected


def test_a_loss_reaches_into_a_reentrant_checkpoint_that_ends_the_model():
    class Tail(Net):
        def forward(self, x):
            return checkpoint(lambda h: self.head(self.blocks[1](h)), self.blocks[0](x), use_reentrant=True)

    model, reference, batch = Tail(), Net(hand_written=True), next(iter(loader()))
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        loss = model.loss(batch)
        assert_near(
            gradients(model, loss + regularizer.penalty(loss)), gradients(reference, reference.loss(batch))
        )


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Softplus, nn.GELU, nn.Tanh])
def test_a_loss_on_the_input_gradient_alone_reaches_every_layer(activation):
    model, x = (
        nn.Sequential(nn.Linear(3, 5), activation(), nn.Linear(5, 1)),
        torch.randn(16, 3, requires_grad=True),
    )
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        loss = torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()
        penalty = regularizer.penalty(loss)
    assert_near(gradients(model, penalty), gradients(model, by_hand(model[0](x))))
