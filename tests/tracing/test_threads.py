"""Threads and Ctrl-C leave the gradients right, nothing attached, and torch.compile as it was."""

import contextlib
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EBRCallback, EvidenceRegularizer, HealthMonitor, paused
from tests.reference import assert_near
from tests.tracing.harness import Model, gradients
from tests.trainer.harness import (
    SETTINGS,
    Net,
    assert_same_weights,
    assert_untouched,
    dataset,
    loader,
    make_trainer,
    trained,
)

BATCH = dataset(16)[:]


class Interleaved(Net):
    """Runs `between` halfway through its forward pass, on the thread that made it."""

    def run_block(self, block, x):
        if block is self.blocks[1] and threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self.between).result()
        return block(x)


def assert_compiles():
    graphs = []
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(2))
    assert len(graphs) == 1


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad, paused])
def test_another_thread_serves_the_model_during_a_pass(context):
    def serve():
        with context():
            model(BATCH[0] + 5)

    model, reference = Interleaved(), Net(hand_written=True)
    model.between = serve
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        actual = gradients(model, model.loss(BATCH) + regularizer.penalty())
    assert_near(actual, gradients(reference, reference.loss(BATCH)))
    make_trainer(callbacks=[EBRCallback(**SETTINGS), HealthMonitor(1)]).fit(model, loader())
    assert_same_weights(model, trained(Net, "hand"))


def test_a_thread_that_serves_with_gradients_on_does_not_pile_up_its_passes():
    model, inputs = Net(), []

    def serve():
        inputs.append(weakref.ref(x := BATCH[0] + 1))
        model(x)

    with EvidenceRegularizer(model, **SETTINGS) as regularizer, ThreadPoolExecutor(1) as pool:
        for _ in range(40):
            pool.submit(serve).result()
            (model.loss(BATCH) + regularizer.penalty()).backward()
        assert sum(each() is not None for each in inputs) <= 8


def test_pausing_one_thread_leaves_the_others_watched():
    inside, done = threading.Event(), threading.Event()

    def pause():
        with paused():
            inside.set()
            done.wait(20)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(pause)
        inside.wait(20)
        try:
            assert_same_weights(trained(Net, "callback"), trained(Net, "hand"))
        finally:
            done.set()


def test_two_fits_in_two_threads():
    barrier = threading.Barrier(2, timeout=20)

    class InStep(Net):
        def run_block(self, block, x):
            barrier.wait()
            return block(x)

    def fit(module):
        make_trainer(callbacks=[EBRCallback(**SETTINGS), HealthMonitor(2)]).fit(module, loader())
        return module

    with ThreadPoolExecutor(2) as pool:
        modules = list(pool.map(fit, [InStep(), InStep()]))
    for module in modules:
        assert_same_weights(module, trained(Net, "hand"))
        assert_untouched(module)
    assert_compiles()


@contextlib.contextmanager
def ctrl_c(at):
    """Interrupts the first call from the library's `at`-th call site. Python delivers signals there."""
    sites = set()

    def interrupt(frame, event, argument):
        if "ebr_lightning" in frame.f_code.co_filename and frame.f_code.co_name != "<genexpr>":
            sites.add((frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti))
            if len(sites) > at:
                raise KeyboardInterrupt

    sys.settrace(interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            yield sites
    finally:
        sys.settrace(None)


def test_ctrl_c_at_any_moment_of_a_fit(monkeypatch):
    monkeypatch.setattr(
        "signal.signal", lambda *arguments: None
    )  # Lightning would ignore Ctrl-C from then on

    def fit(at):
        module, callbacks = Net(), [EBRCallback(**SETTINGS, verbose=False), HealthMonitor()]
        trainer = make_trainer(callbacks=callbacks, max_steps=2)
        with ctrl_c(at) as sites:
            trainer.fit(module, loader())
        assert_untouched(module)
        assert not vars(trainer.strategy).keys() & {"training_step", "backward"}, at
        assert not _get_current_function_mode_stack(), at
        return len(sites)

    for at in range(fit(10**9)):
        fit(at)
    assert_compiles()


def test_ctrl_c_at_any_moment_of_a_plain_step():
    model, reference = Net(), Net(hand_written=True)
    expected = gradients(reference, reference.loss(BATCH))
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:

        def step():
            regularizer.set_batch(BATCH)
            loss = model.loss(BATCH)
            return gradients(model, loss + regularizer.penalty(loss))

        step()
        with ctrl_c(10**9) as sites:
            step()
        for at in range(len(sites)):
            with ctrl_c(at):
                step()
            assert_near(step(), expected)
            assert not _get_current_function_mode_stack(), at
    assert_untouched(model)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_backward_on_another_thread_as_cuda_runs_it(use_reentrant, size):
    class Checkpointed(Net):
        def run_block(self, block, x):
            return checkpoint(block, x.requires_grad_(), use_reentrant=use_reentrant)

    model, reference = Checkpointed(), Net(hand_written=True)
    expected, batch = gradients(reference, reference.loss(BATCH)), [each.clone() for each in BATCH]
    with EvidenceRegularizer(model, **SETTINGS) as regularizer, ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            assert_near(
                pool.submit(gradients, model, model.loss(batch) + regularizer.penalty()).result(), expected
            )


def test_a_layer_that_forward_hands_to_another_thread_is_left_out_by_name():
    def forward(m, x, note):
        with ThreadPoolExecutor() as pool:
            return m.head(m.near(x).relu() + pool.submit(lambda: m.far(x).relu()).result())

    model = Model(forward, near=nn.Linear(3, 8), far=nn.Linear(3, 8), head=nn.Linear(8, 1))
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        regularizer.penalty(model(torch.randn(32, 3)).sum())
    rows = {line.split()[0]: line for line in regularizer.summary().splitlines()[1:]}
    assert rows.keys() == {"near", "far"}
    assert "skipped" not in rows["near"]
    assert rows["far"].endswith("skipped: its activation runs where it cannot be watched")
