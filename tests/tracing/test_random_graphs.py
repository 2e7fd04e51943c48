"""Random model graphs get the penalty that their generator wrote by hand, however they are run."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EvidenceRegularizer, diagnose
from tests.reference import assert_near
from tests.tracing.harness import gradients
from tests.trainer.harness import SETTINGS, by_hand

SIZE = 6  # of the batch, the sequence and the width alike, so that no shape gives an axis away
ACTIVATIONS = [
    *((each, "tanh") for each in (F.relu, F.tanh, torch.relu_, F.gelu, F.hardswish, F.elu_, F.mish)),
    *(
        (each, "tanh")
        for each in (nn.ReLU(True), nn.SiLU(), nn.Tanh(), nn.LeakyReLU(0.2, True), nn.Softplus())
    ),
    *((each, "sigmoid") for each in (F.sigmoid, nn.Sigmoid())),
]


class Block(nn.Module):
    """Maps [batch, position, feature] to the same. `notes` gets the penalty of each layer that is trained."""

    KINDS = (
        "plain",
        "bare",
        "transposed",
        "conv",
        "normed",
        "residual",
        "gated",
        "heads",
        "ensemble",
        "excited",
    )

    def __init__(self, draw):
        super().__init__()
        self.kind, self.notes = draw.choice(self.KINDS), None
        activation, self.evidence = draw.choice(ACTIVATIONS)
        self.act = copy.deepcopy(activation)
        self.linear, self.wide = nn.Linear(SIZE, SIZE), nn.Linear(SIZE, 2 * SIZE)
        self.conv, self.norm, self.out = nn.Conv1d(SIZE, SIZE, 1), nn.LayerNorm(SIZE), nn.Linear(SIZE, SIZE)
        self.matrix, self.stack = (nn.Parameter(torch.randn(*shape, SIZE, SIZE) / 2) for shape in ((), (2,)))
        self.is_frozen = draw.random() < 0.2
        self.requires_grad_(not self.is_frozen)

    def layer(self, z, rows=None, **options):
        if self.notes is not None and not self.is_frozen:
            self.notes.append(
                by_hand((z if rows is None else rows).clone(), evidence=self.evidence, **options)
            )
        return self.act(z)

    def forward(self, x):
        match self.kind:
            case "plain":
                return self.layer(self.linear(x))
            case "bare":
                return self.layer(x @ self.matrix.T + self.linear.bias) @ self.stack[0]
            case "transposed":
                return self.layer(self.linear(x).permute(2, 0, 1).contiguous(), neuron_dim=0).movedim(0, 2)
            case "conv":
                return self.layer(self.conv(x.mT).transpose(1, 2) * 2)
            case "normed":
                return self.layer(self.norm(self.linear(x).flatten(0, 1))).view(x.shape)
            case "residual":
                return self.layer(self.out(self.layer(self.linear(x))) + x)
            case "gated":
                value, gate = self.wide(x).chunk(2, -1)
                return self.layer(gate.clone()) * value
            case "heads":
                z = self.linear(x)
                return self.layer(z.unflatten(2, (2, 3)).transpose(1, 2) + 0, z).transpose(1, 2).flatten(2)
            case "ensemble":
                z = torch.einsum("bti,eio->ebto", x, self.stack)
                return self.layer(z, torch.cat(z.unbind(), -1)).mean(0)
        return x * self.out(self.layer(self.linear(x.mean(1, keepdim=True)))).sigmoid()


class Graph(nn.Module):
    """Each block reads the sum of some earlier ones. Each head reads a block, and ends in a sigmoid."""

    def __init__(self, seed):
        super().__init__()
        draw, self.reentrant = random.Random(seed), None
        torch.manual_seed(seed)
        self.stem, self.blocks = nn.Linear(SIZE, SIZE), nn.ModuleList(Block(draw) for _ in range(4))
        self.reads = [draw.sample(range(at + 1), draw.randint(1, min(at + 1, 2))) for at in range(4)]
        self.heads = nn.ModuleList(nn.Linear(SIZE, 1) for _ in self.blocks)

    def forward(self, x):
        values = [self.stem(x)]
        for block, reads in zip(self.blocks, self.reads, strict=True):
            x = sum(values[at] for at in reads)
            values.append(
                block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return [head(value).sigmoid() for head, value in zip(self.heads, values[1:], strict=True)]

    def blocks_behind(self, heads):
        found = set(heads)
        for at in reversed(range(len(self.blocks))):
            found |= {read - 1 for read in self.reads[at] if read} if at in found else set()
        return found


def loss_of(outputs, heads):
    return sum(outputs[at].square().mean() for at in heads)


def expected_gradients(model, x, heads):
    reference, notes = copy.deepcopy(model), []
    reference.reentrant = None
    for at in reference.blocks_behind(heads):
        reference.blocks[at].notes = notes
    return gradients(reference, loss_of(reference(x), heads) + sum(notes))


@pytest.mark.filterwarnings("ignore:This step penalized no layer")
@pytest.mark.parametrize(
    ("how", "seed"),
    [(how, seed) for how in ("eager", "checkpointed", "reentrant") for seed in range(20)]
    + [(how, seed) for how in ("compiled", "compiled checkpoints", "compiled blocks") for seed in range(5)],
)
def test_matches_the_hand_written_penalty_as_heads_join_and_leave(how, seed, size):
    model = run = Graph(seed)
    model.reentrant = {"checkpointed": False, "reentrant": True, "compiled checkpoints": False}.get(how)
    x, draw = torch.randn(SIZE, SIZE, SIZE), random.Random(seed)
    steps = [range(4), *(draw.sample(range(4), draw.randint(1, 3)) for _ in range(3))]
    steps = steps[:1] * 2 if how == "reentrant" else steps  # there, a pass that the loss ignores is an error
    expected = [expected_gradients(model, x, heads) for heads in steps]
    torch.compiler.reset()
    if how == "compiled blocks":
        for block in model.blocks:
            block.compile(backend="aot_eager", fullgraph=True)
    elif how.startswith("compiled"):
        run = torch.compile(model, backend="aot_eager", fullgraph=True)
    with EvidenceRegularizer(run, **SETTINGS) as regularizer:
        for heads, wanted in zip(steps, expected, strict=True):
            loss = loss_of(run(x), heads)
            assert_near(gradients(model, loss + regularizer.penalty(loss)), wanted)


@pytest.mark.parametrize("seed", range(10))
def test_diagnose_measures_the_layers_that_are_penalized(seed):
    model, x = Graph(seed).requires_grad_(), torch.randn(SIZE, SIZE, SIZE)
    with EvidenceRegularizer(model) as regularizer:
        regularizer.penalty(loss_of(model(x), range(4)))
    rows = [line.split() for line in regularizer.summary().splitlines()[1:] if "skipped" not in line]
    measured = [[each.name, each.activation, str(each.neurons)] for each in diagnose(model, [x]).layers]
    assert measured == [row[:3] for row in rows]
