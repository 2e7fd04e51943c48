"""Models with several heads, hidden activations, lazy layers or state that a forward pass rewrites."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ebr_lightning import FisherMonitor, HealthMonitor, diagnose
from tests.fisher.models import Net as Wired
from tests.trainer.harness import Net, assert_same_weights, loader, make_trainer


def wired(wiring, *names):
    return Wired(wiring, **{name: nn.Linear(6, 6) for name in names})


def test_no_head_passes_for_a_hidden_layer():
    def heads(m, x):
        hidden = m.trunk(x).relu()
        return m.done(hidden).sigmoid(), m.action(hidden).tanh(), m.value(hidden)

    model = wired(heads, "trunk", "done", "action", "value")
    diagnosis = diagnose(model, loader(), verbose=False)
    assert [(layer.name, layer.rows) for layer in diagnosis.layers] == [("trunk", 56)]
    assert list(diagnosis.unseen) == ["done", "action"]
    assert [layer.name for layer in diagnose(model, loader(), layers="done").layers] == ["done"]


def test_a_model_that_differentiates_itself():
    def forces(m, x):
        with torch.enable_grad():
            return torch.autograd.grad(m.head(m.trunk(x.requires_grad_()).tanh()).sum(), x)

    diagnosis = diagnose(wired(forces, "trunk", "head"), loader(), verbose=False)
    assert [(layer.name, layer.rows) for layer in diagnosis.layers] == [("trunk", 56)]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_an_activation_out_of_sight_is_named():
    scripted = torch.jit.trace(lambda x: F.gelu(x), torch.randn(2, 6))

    class Scripted(Net):
        def run_block(self, block, x):
            return scripted(block.second(block.first(x).relu()))

    missed, monitor = ["blocks.0.second", "blocks.1.second"], HealthMonitor()
    assert list(diagnose(Scripted(), loader(), verbose=False).unseen) == missed
    with pytest.warns(UserWarning, match="Not measured: blocks.0.second"):
        make_trainer(callbacks=[monitor]).fit(Scripted(), loader())
    assert list(monitor.diagnosis.unseen) == missed


def test_diagnose_puts_back_what_a_forward_pass_rewrites():
    def counting(m, x):
        m.calls += 1
        return m.head(m.trunk(m.table(x)).relu())

    model = wired(counting, "trunk", "head")
    model.table, model.calls = nn.Embedding(5, 6, max_norm=0.1), nn.Buffer(torch.zeros(()))
    before = copy.deepcopy(model.state_dict())
    diagnose(model, [torch.arange(5)], verbose=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_lazy_layers_train_as_without_the_fisher_monitor():
    class Lazy(Net):
        def build(self):
            super().build()
            self.head = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(3))

    monitor, modules = FisherMonitor(4), []
    for callbacks in ([monitor], []):
        modules.append(Lazy())
        make_trainer(callbacks=callbacks).fit(modules[-1], loader())
    assert_same_weights(*modules, 0)
    assert monitor.history.steps == [0, 4]
    assert monitor.history.series("trace", "head.1").min() > 0


def test_a_fisher_monitor_for_each_network():
    monitors = [FisherMonitor(model=f"blocks.{index}", likelihood="gaussian") for index in range(2)]
    trainer = make_trainer(callbacks=monitors)
    trainer.fit(Net(), loader())
    for monitor in monitors:
        assert trainer.callback_metrics[f"fisher/trace/{monitor.model}"] == monitor.history.series("trace")[0]


def test_compiling_a_child_changes_no_name():
    module, monitor = Net(), FisherMonitor()
    module.blocks[0] = torch.compile(module.blocks[0], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        make_trainer(callbacks=[monitor], max_steps=1).fit(module, loader())
    assert monitor.history.layers("trace")[:2] == ["blocks.0.first", "blocks.0.second"]
