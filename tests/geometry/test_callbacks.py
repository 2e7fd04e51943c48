"""With a callback, training ends at the same weights as with a hand-written `loss + penalty`."""

import copy
import csv
import gc
import inspect
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ebr_lightning import CenteringCallback, EBRCallback, FisherMonitor, geometry
from tests.fisher.models import Net
from tests.geometry.harness import PENALTIES, Classifier, callback_for
from tests.monitors.test_fisher import from_yaml
from tests.reference import DEVICE
from tests.trainer.harness import (
    SETTINGS,
    assert_same_weights,
    assert_untouched,
    by_hand,
    loader,
    make_trainer,
    treat_layers_as_large,
    weights,
)
from tests.trainer.test_setups import scaler


def fit(module, callbacks=(), **arguments):
    make_trainer(**{"max_epochs": 1, **arguments}, callbacks=list(callbacks)).fit(module, loader())
    return module


def all_callbacks(**changes):
    return [callback_for(name, **changes) for name in PENALTIES]


class Manual(Classifier):
    def build(self):
        self.automatic_optimization = False
        return super().build()

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(*batch))
        self.optimizers().step()


class CallsForward(Classifier):
    def forward(self, x):
        return self.net(x)

    def loss(self, x, y):
        with torch.no_grad():
            self(3 * x)
        self(2 * x)
        return F.cross_entropy(self.forward(x), y) + self.penalties(x)


class SkipsBatches(Classifier):
    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        return {"loss": loss} if batch_idx % 2 else None


class WithBatchNorm(Classifier):
    def build(self):
        return super().build().insert(1, nn.BatchNorm1d(8))


@pytest.mark.parametrize("name", PENALTIES)
def test_each_penalty_matches_and_matters(name):
    module = fit(Classifier(), [callback_for(name)])
    assert_same_weights(module, fit(Classifier([name])))
    assert (weights(module) - weights(fit(Classifier()))).abs().max() > 1e-3
    assert_untouched(module)


SETUPS = {
    "accumulation": (Classifier, lambda: {"accumulate_grad_batches": 3}, 2e-6),
    "16-mixed": (Classifier, scaler, 1e-3),
    "bf16-mixed": (Classifier, lambda: {"precision": "bf16-mixed"}, 5e-3),
    "bf16-true": (Classifier, lambda: {"precision": "bf16-true"}, 2e-2),
    "64-true": (Classifier, lambda: {"precision": "64-true"}, 1e-12),
    "manual": (Manual, dict, 2e-6),
    "manual with a scaler": (Manual, scaler, 1e-3),
    "other calls of forward": (CallsForward, dict, 2e-6),
    "skipped batches": (SkipsBatches, dict, 2e-6),
    "batch norm": (WithBatchNorm, dict, 1e-5),
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_all_penalties_together_match(setup):
    kind, arguments, tolerance = SETUPS[setup]
    actual, expected = fit(kind(), all_callbacks(), **arguments()), fit(kind(list(PENALTIES)), **arguments())
    assert_same_weights(actual, expected, tolerance)
    torch.testing.assert_close(list(actual.buffers()), list(expected.buffers()))


@pytest.mark.parametrize(("kind", "accumulate"), [(Classifier, 1), (Classifier, 2), (Manual, 1)])
def test_every_n_steps(kind, accumulate):
    arguments = {"accumulate_grad_batches": accumulate}
    assert_same_weights(
        fit(kind(), all_callbacks(every_n_steps=3), **arguments), fit(kind(list(PENALTIES), 3), **arguments)
    )


class WithEvidence(Classifier):
    def loss(self, x, y):
        return super().loss(x, y) + by_hand(self.net[:1](x)) + by_hand(self.net[:3](x))


@pytest.mark.parametrize("evidence_first", [True, False])
@pytest.mark.parametrize("backend", ["unfused", "auto", "triton"])
def test_with_the_evidence_penalty_and_its_fused_activations(backend, evidence_first, monkeypatch):
    if backend != "unfused":
        treat_layers_as_large(monkeypatch)
    arguments = {"max_steps": 2, "accelerator": DEVICE, "devices": 1}
    evidence = EBRCallback(**SETTINGS, backend="auto" if backend == "unfused" else backend, verbose=False)
    module, nodes = Classifier(), set()
    module.net[1].register_forward_hook(lambda layer, args, output: nodes.add(output.grad_fn.name()))
    fit(module, [evidence, *all_callbacks()] if evidence_first else [*all_callbacks(), evidence], **arguments)
    assert ("_SumsBackward" in nodes) == (backend != "unfused")
    assert_same_weights(module, fit(WithEvidence(list(PENALTIES)), **arguments))


class Checkpointed(Classifier):
    def build(self):
        return Net(lambda m, x: checkpoint(m.layers, x, use_reentrant=False), layers=super().build())


@pytest.mark.parametrize("evidence", ["none", "first", "last"])
@pytest.mark.parametrize("is_large", [False, True])
def test_the_trace_goes_through_checkpoints(evidence, is_large, monkeypatch):
    treat_layers_as_large(monkeypatch, is_large)
    callbacks = [callback_for("trace")] + [EBRCallback(**SETTINGS, verbose=False)] * (evidence != "none")
    expected = fit((Classifier if evidence == "none" else WithEvidence)(["trace"]))
    assert_same_weights(fit(Checkpointed(), callbacks[:: -1 if evidence == "first" else 1]), expected)


def test_a_compiled_module_runs_its_penalized_steps_eagerly():
    torch.compiler.reset()
    module, graphs = CallsForward(), []
    compiled = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    module.penalties = lambda x: 0
    fit(compiled, all_callbacks(every_n_steps=2), max_steps=3)
    assert graphs
    assert_same_weights(module, fit(CallsForward(list(PENALTIES), 2), max_steps=3))


class TwoViews(Classifier):
    def loss(self, x, y):
        return F.cross_entropy(torch.cat([self.net(x[:5]), self.net(x[5:])]), y)


def test_several_calls_count_as_one_batch():
    names = ["kfac", "dropout", "distillation"]
    assert_same_weights(fit(TwoViews(), map(callback_for, names)), fit(Classifier(names)))


class OneLayer(Classifier):
    def build(self):
        return nn.Linear(6, 3)


def test_a_model_of_one_layer():
    names = ["trace", "kfac", "perturbation"]
    assert_same_weights(fit(OneLayer(), map(callback_for, names)), fit(OneLayer(names)))


class Gan(Manual):
    def build(self):
        self.generator = nn.Linear(6, 6)
        return super().build()

    def training_step(self, batch, batch_idx):
        (x, y), (for_critic, for_generator) = batch, self.optimizers()
        for optimizer in (for_critic, for_generator):
            optimizer.zero_grad()
            if optimizer is for_critic:
                penalty = 2 * self.penalty("trace", x) if self.by_hand and batch_idx % 2 == 0 else 0
                self.manual_backward(F.cross_entropy(self.net(x), y) + penalty)
            else:
                self.manual_backward(-F.cross_entropy(self.net(self.generator(x)), y))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), lr=0.1) for each in (self.net, self.generator)]


def test_a_critic_is_penalized_by_its_own_loss_only():
    assert_same_weights(
        fit(Gan(), [callback_for("trace", model="net", every_n_steps=2)]), fit(Gan(["trace"]))
    )


def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path):
    unbroken = fit(Classifier(), all_callbacks(every_n_steps=3), max_epochs=2)
    fit(Classifier(), all_callbacks(every_n_steps=3)).trainer.save_checkpoint(tmp_path / "half.ckpt")
    resumed = Classifier()
    torch.manual_seed(123)
    trainer = make_trainer(callbacks=pickle.loads(pickle.dumps(all_callbacks(every_n_steps=3))))
    trainer.fit(resumed, loader(), ckpt_path=tmp_path / "half.ckpt")
    assert_same_weights(resumed, unbroken, tolerance=0)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize("kind", [Classifier, Manual])
@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.filterwarnings("ignore:Using ModelCheckpoint with manual optimization")
def test_a_run_resumed_within_an_epoch_does_too(kind, tmp_path):
    batches, unbroken, resumed = DataLoader([next(iter(loader()))] * 5, batch_size=None), kind(), kind()
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    callbacks = [callback_for("perturbation", every_n_steps=2)]
    make_trainer(callbacks=[*callbacks, saver], enable_checkpointing=True).fit(unbroken, batches)
    make_trainer(callbacks=callbacks).fit(resumed, batches, ckpt_path=tmp_path / "step=3.ckpt")
    assert_same_weights(resumed, unbroken, tolerance=0)


def test_trained_weights_are_not_taken_for_a_prior(tmp_path):
    fit(Classifier()).trainer.save_checkpoint(tmp_path / "trained.ckpt")
    trainer = make_trainer(callbacks=[callback_for("pac_bayes")])
    with pytest.raises(RuntimeError, match="no valid prior"):
        trainer.fit(Classifier(), loader(), ckpt_path=tmp_path / "trained.ckpt")


class WithDropout(Classifier):
    def build(self):
        return super().build().insert(2, nn.Dropout())


def test_the_global_generator_is_left_alone_and_each_batch_draws_afresh():
    callback, seeds = callback_for("trace"), set()
    watch = LambdaCallback(
        on_train_batch_start=lambda trainer, *_: seeds.add(callback.generator(trainer).initial_seed())
    )
    fit(WithDropout(), [*all_callbacks(), watch], max_epochs=2, accumulate_grad_batches=2)
    after = torch.get_rng_state()
    fit(WithDropout(), max_epochs=2)
    assert torch.equal(after, torch.get_rng_state())
    assert len(seeds) == 8


def test_no_activation_outlives_its_step():
    module, alive, counts = Classifier(), [], []
    module.net[1].register_forward_hook(
        lambda layer, args, output: alive.append(weakref.ref(output.untyped_storage()))
    )
    count = LambdaCallback(
        on_train_batch_start=lambda *_: counts.append(sum(each() is not None for each in alive))
    )
    gc.disable()
    try:
        fit(module, [*all_callbacks(), count])
    finally:
        gc.enable()
    assert counts == [0] * 4
    assert len(alive) > 4


def test_the_latest_unweighted_value_is_logged(tmp_path):
    module, (x, _) = Classifier(), next(iter(loader()))
    expected = geometry.kfac_norm_penalty(module.net, x).item()
    logger = CSVLogger(tmp_path)
    fit(module, [callback_for("kfac", every_n_steps=4)], logger=logger, log_every_n_steps=2)
    with open(logger.experiment.metrics_file_path) as file:
        assert [float(row["geometry/kfac_norm"]) for row in csv.DictReader(file)] == pytest.approx(
            [expected] * 2
        )


class TwoParts(Classifier):
    def build(self):
        self.head = nn.Linear(3, 3)
        return super().build()

    def loss(self, x, y):
        return F.cross_entropy(self.head(self.net(x)), y)


def test_mistakes_are_named():
    with pytest.raises(RuntimeError, match="Pass model='name'"):
        fit(TwoParts(), [callback_for("trace")])
    with pytest.raises(TypeError, match=r"PerturbationKLCallback.* missing .*'spread'"):
        geometry.PerturbationKLCallback()
    with pytest.raises(TypeError, match="'probs'"):
        geometry.FisherTraceCallback(0.1, probs=2)
    with pytest.raises(ValueError, match="strength"):
        geometry.FisherTraceCallback(-1)
    with pytest.raises(ValueError, match="every_n_steps"):
        geometry.FisherTraceCallback(0.1, every_n_steps=0)
    with pytest.raises(RuntimeError, match="Use DDP"):
        callback_for("trace").setup(Net(None, strategy=FSDPStrategy()), Classifier(), "fit")


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("trace", "likelihood", "categorial"),
        ("trace", "probes", 0),
        ("kfac", "class_dim", "last"),
        ("dropout", "rate", {"0": 1.0}),
        ("perturbation", "spread", -1),
        ("distillation", "teacher", "teacher.pt"),
        ("curvature", "seed", None),
        ("curvature", "probes", None),
        ("curvature", "orthonormal", "no"),
        ("kfac", "sync_ranks", "False"),
        ("dropout", "rate", {0: 0.1}),
        ("pac_bayes", "epsilon", 5),
    ],
)
def test_options_are_checked_at_construction(name, option, value):
    kind, strength, options = PENALTIES[name]
    with pytest.raises((TypeError, ValueError), match=option):
        kind(strength, **options | {option: value})


def test_numpy_scalars_and_whole_floats_become_plain_numbers():
    given = {"probes": 2.0, "iterations": np.int64(3), "damping": np.float32(0.5), "class_dim": np.int8(1)}
    callback = geometry.CurvatureCallback(
        np.float32(0.25), every_n_steps=np.int32(2), seed=np.int64(1), **given
    )
    found = [callback.strength, callback.every_n_steps, callback.seed, *map(callback.options.get, given)]
    assert repr(found) == "[0.25, 2, 1, 2, 3, 0.5, 1]"


@pytest.mark.parametrize("name", PENALTIES)
def test_a_callback_takes_its_functions_options_with_the_same_defaults(name):
    kind, _, given = PENALTIES[name]
    parameters = inspect.signature(kind.function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert callback_for(name).options == {
        key: value for key, value in (defaults | given).items() if key != "generator"
    }


@pytest.mark.parametrize("name", PENALTIES)
def test_a_callback_is_set_up_from_yaml(name):
    kind, strength, options = PENALTIES[name]
    teacher = {"class_path": "torch.nn.Linear", "init_args": {"in_features": 6, "out_features": 3}}
    given = options | ({"teacher": teacher} if "teacher" in options else {})
    callback = from_yaml(
        f"ebr_lightning.geometry.{kind.__name__}", strength=strength, every_n_steps=3, **given
    )
    assert (callback.strength, callback.every_n_steps) == (strength, 3)
    assert repr(callback.options) == repr(callback_for(name).options)


@pytest.mark.parametrize("name", ["trace", "pac_bayes", "monitor"])
def test_a_misspelt_model_is_named(name):
    callback = FisherMonitor(model="nett") if name == "monitor" else callback_for(name, model="nett")
    with pytest.raises(ValueError, match=r"model='nett' names no submodule.*\['net'\]"):
        fit(Classifier(), [callback], max_steps=1)


def test_a_prior_is_set_from_yaml_as_a_file(tmp_path):
    prior, path = Classifier().state_dict(), str(tmp_path / "prior.pt")
    torch.save(prior, path)
    callback = from_yaml("ebr_lightning.geometry.PacBayesCallback", spread=0.1, samples=56, prior=path)
    torch.testing.assert_close(callback.prior, prior, rtol=0, atol=0)


def test_the_prior_is_taken_before_centering_lets_the_data_in():
    module, callback = CallsForward(), callback_for("pac_bayes")
    start = copy.deepcopy(module.state_dict())
    fit(module, [CenteringCallback(), callback], max_steps=1)
    torch.testing.assert_close(callback.prior, start, rtol=0, atol=0)
