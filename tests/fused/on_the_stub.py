"""The real compiler and launcher over a driver that does nothing. `test_compiled` runs this file."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.speed import sass
from benchmarks.speed.machine_code import HARDEST, WITHIN_BUDGET, Case, launches, measure
from benchmarks.speed.stub_driver import StubDriver
from ebr_kernels import Activation, Squash, maths, signed_sums
from ebr_kernels.fused import binding, launch, precise, quick, support
from ebr_kernels.fused.sums import sums_forward
from ebr_kernels.spec import Job

RELU = Job(1, Squash(), Activation("relu"))


@pytest.fixture(scope="module")
def driver():
    return StubDriver()


@pytest.fixture
def stub(driver):
    yield driver
    driver.current.device, driver.current.stream = -1, 0
    driver.architectures.clear()


def on_device(index, tensor):
    """A CPU tensor that claims to be on this GPU."""
    tensor.get_device = lambda: index
    return tensor


@pytest.mark.parametrize("case", WITHIN_BUDGET, ids=str)
def test_machine_code_keeps_up_with_memory(case, stub):
    for received in launches(stub, case):
        row = measure(case, received)
        assert 0.2 < row["budget used"] <= 1, row
        assert row["spilled bytes"] == 0, row
        assert row["warp bytes"] >= 64, row
        assert "atom." not in received.kernel.asm["ptx"]
        assert "\tred." not in received.kernel.asm["ptx"]


@pytest.mark.parametrize("case", HARDEST, ids=str)
def test_the_hardest_cases_do_not_spill(case, stub):
    assert [sass.resources(each.kernel)[1] for each in launches(stub, case)] == [0, 0]


@pytest.mark.parametrize(
    "shape",
    [(512, 1024), (8, 64, 56, 56), (128, 512, 7, 7), (4, 64, 4096), (4096, 1001), (100_000, 10)],
    ids=str,
)
def test_common_shapes_load_16_bytes_at_a_time(shape, stub):
    assert [sass.widest_load(each.kernel) for each in launches(stub, Case("relu", shape))] == [16, 16]


@pytest.mark.parametrize(("arch", "has_tanh"), [(90, True), (80, True), (75, True), (70, False)])
def test_every_kernel_compiles_for_each_architecture(arch, has_tanh, stub):
    stub.architectures[arch] = arch
    z, mask = on_device(arch, torch.empty(64, 1024, dtype=torch.float16)), torch.ones(64, 1, dtype=torch.bool)
    job = Job(1, Squash(), Activation("gelu"))
    with stub.recording() as received:
        y, sums = launch.forward(z, None, job)
        launch.backward(z, None, y, sums, job)
        launch.statistics(z, mask, Job(1, Squash()), 0.9)
        launch.penalty(on_device(arch, sums), torch.empty(6, 1024), 1.0)
    assert {each.kernel.metadata.target.arch for each in received} == {arch}
    assert ["tanh.approx" in each.kernel.asm["ptx"] for each in received] == [
        has_tanh,
        has_tanh,
        False,
        False,
    ]
    assert [sass.resources(each.kernel)[1] for each in received] == [0] * 4
    assert [sass.widest_load(each.kernel) for each in received[:3]] == [16] * 3


@pytest.mark.parametrize(
    ("dim", "shape_of", "most"),
    [
        pytest.param(2, lambda batch, length: (batch, length, 1024), 1, id="tokens"),
        pytest.param(2, lambda batch, length: (batch, length, 1001), 3, id="tokens of odd width"),
        pytest.param(1, lambda batch, length: (batch, 64, 7, 7), 3, id="images"),
        pytest.param(1, lambda batch, length: (batch, 64, length), 8, id="Conv1d"),
    ],
)
def test_batch_sizes_and_lengths_share_a_few_binaries(dim, shape_of, most, stub):
    with stub.recording() as received:
        for batch in (1, 2, 7, 16, 33, 128):
            for length in (1, 2, 15, 16, 64, 100, 257, 512):
                z = torch.empty(shape_of(batch, length), dtype=torch.bfloat16)
                launch.forward(z, None, RELU._replace(neuron_dim=dim))
    assert len({each.kernel.hash for each in received}) <= most


def test_other_maths_is_never_served_from_tritons_disk_cache(monkeypatch):
    keys = {binding.kernel(sums_forward, primitives).cache_key for primitives in (precise, quick)}
    monkeypatch.setattr(binding, "_maths", binding._maths.__wrapped__)
    monkeypatch.setattr(maths, "GELU_CUBIC", 0.5)
    assert len({*keys, binding.kernel.__wrapped__(sums_forward, precise).cache_key}) == 3


def test_the_driver_gets_each_calls_own_arguments(stub):
    job = Job(1, Squash("clamp", 0.5, 0.25), Activation("leaky_relu", 0.125))
    for _ in range(3):
        z, grad_y, grad_sums = torch.empty(6, 48)[:, :40], torch.empty(6, 40), torch.empty(41, 3)[1:].T
        mask = torch.ones(6, 1, dtype=torch.bool)
        with stub.recording() as received:
            grad_z = launch.backward(z, mask, grad_y, grad_sums, job)
        tensors = {"saved": z, "dy": grad_y, "dz": grad_z, "mask": mask, "dsums": grad_sums}
        expected = {f"{name}_ptr": tensor.data_ptr() for name, tensor in tensors.items()}
        expected |= {"outers": 1, "rows": 6, "columns": 40, "saved_row": 48, "dy_row": 40, "dz_row": 40}
        expected |= {"gain": 0.5, "center": 0.25, "parameter": 0.125, "dsums_row": 1, "dsums_neuron": 3}
        assert {name: received[0].arguments[name] for name in expected} == expected


def test_a_new_scale_or_width_reaches_the_one_penalty_binary(stub):
    with stub.recording() as received:
        for neurons, scale in [(16, 1), (1, 0.5), (33, 0.25)]:
            launch.penalty(torch.empty(3 * neurons + 1)[1:].view(3, -1), torch.empty(6, neurons), scale)
    assert [(r.arguments["neurons"], r.arguments["scale"]) for r in received] == [
        (16, 1),
        (1, 0.5),
        (33, 0.25),
    ]
    assert len({each.kernel.hash for each in received}) == 1


def test_a_scale_on_the_device_is_read_by_the_kernel(stub):
    scales = torch.ones(2)
    with stub.recording() as received:
        for scale in scales:
            launch.penalty(torch.empty(3, 16), torch.empty(6, 16), scale)
    assert [each.arguments["scale_ptr"] for each in received] == [each.data_ptr() for each in scales]


@pytest.mark.parametrize("moved", ["saved", "grad_y", "mask", "grad_sums"])
def test_a_kept_launch_is_the_one_that_triton_would_choose(moved, stub):
    """A binary that was compiled for aligned pointers would fault on others."""
    shapes = {"saved": (2, 16, 128), "grad_y": (2, 16, 128), "mask": (2, 1, 128), "grad_sums": (3, 16)}
    starts, start = [], launch.start
    for offset in (0, 1, 0, 1):
        tensors = {}
        for name, shape in shapes.items():
            flat = torch.empty(4100, dtype=torch.bool if name == "mask" else torch.float32)
            tensors[name] = flat[offset * (name == moved) :][: torch.Size(shape).numel()].view(shape)
        with stub.recording() as received, pytest.MonkeyPatch.context() as patch:
            patch.setattr(launch, "start", lambda *arguments: (starts.append(arguments), start(*arguments)))
            launch.backward(**tensors, job=RELU)
            kept, *changing = starts[-1]
            kept.kernel[(kept.programs,)](*changing, *kept.arguments, **kept.options)
        assert received[0] == received[1]


def test_a_tensor_on_another_device_is_launched_there(stub):
    stub.current.device = 0
    with stub.recording() as received:
        for device in (0, 1, 0, 1):
            launch.forward(on_device(device, torch.empty(64, 128)), None, RELU)
            assert stub.current.device == 0
    assert [each.device for each in received] == [each.loaded_on for each in received] == [0, 1, 0, 1]


def test_each_launch_goes_to_its_threads_current_stream_with_buffers_of_its_own(stub):
    """A CUDA graph records by making its own stream the current one."""
    together = threading.Barrier(4)

    def work(stream):
        stub.current.stream = stream
        z = torch.empty(77, 128)
        together.wait()
        return z, [launch.forward(z, None, RELU)[0] for _ in range(20)]

    with stub.recording() as received, ThreadPoolExecutor(4) as threads:
        results = dict(enumerate(threads.map(work, range(4))))
    expected = [(stream, z.data_ptr(), y.data_ptr()) for stream, (z, ys) in results.items() for y in ys]
    assert sorted((r.stream, r.arguments["z_ptr"], r.arguments["y_ptr"]) for r in received) == sorted(
        expected
    )


def test_a_working_triton_is_no_obstacle_and_asking_launches_nothing(stub):
    with stub.recording() as received:
        assert support.obstacle(0) is None
    assert not received


def test_an_old_gpu_is_an_obstacle(stub):
    stub.architectures[61] = 61
    assert "compute capability is 6.1" in support.obstacle(61)


def test_a_cpu_tensor_is_refused(stub):
    with pytest.raises(ValueError, match="needs a CUDA tensor"):
        signed_sums(torch.ones(2, 2), 1, Squash(), backend="triton")
