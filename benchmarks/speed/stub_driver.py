"""A CUDA driver that does nothing, so that Triton's real binder, compiler and launcher run with no GPU.

Tensors stay on the CPU and kernels compute nothing. Use it in a process of its own, with TRITON_INTERPRET
unset. It needs a C compiler, as Triton does.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

H100_PROCESSORS = 132

# Every other function that Triton names just reports success.
_BODIES = {
    "cuCtxGetCurrent": "(long *context) { *context = 1; return 0; }",
    "cuDeviceGetAttribute": "(int *value) { *value = 49152; return 0; }",
    "cuFuncGetAttribute": "(int *value, int which) { *value = which ? 0 : 1024; return 0; }",
    "cuModuleGetFunction": "(long *f) { static long n; *f = __sync_add_and_fetch(&n, 1); return 0; }",
    "cuPointerGetAttribute": "(long *address, int which, long pointer) { *address = pointer; return 0; }",
    "cuLaunchKernelEx": "(void *config, void *f, void *args) { return hook ? hook(config, f, args) : 0; }",
}
_SCALARS = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block_and_memory", ctypes.c_uint * 4),
        ("stream", ctypes.c_long),
    )


_Hook = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_Config), ctypes.c_long, ctypes.POINTER(ctypes.c_void_p)
)


class Received(NamedTuple):
    """A launch as the driver sees it."""

    kernel: Any
    loaded_on: int
    """The device that was current when the binary was loaded."""
    grid: tuple[int, ...]
    device: int
    stream: int
    arguments: dict[str, Any]
    """By name: addresses and numbers as read from the call, and the constants that the binary has."""


class _Current(threading.local):
    device = -1  # what `get_device` says of a CPU tensor
    stream = 0


class StubDriver:
    """Installs itself for the rest of the process, as GPUs of `arch`, but for those in `architectures`."""

    def __init__(self, arch: int = 90) -> None:
        self.current = _Current()
        self.architectures: dict[int, int] = {}
        self._kernels: dict[int, tuple[Any, int]] = {}
        self._folder = tempfile.TemporaryDirectory()
        self._library = _build(Path(self._folder.name))
        triton.knobs.nvidia.libcuda_path = triton.knobs.cache.dir = self._folder.name
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: self.current.device,
            get_device_capability=lambda device: divmod(self.architectures.get(device, arch), 10),
            get_device_properties=lambda device: SimpleNamespace(multi_processor_count=H100_PROCESSORS),
            _exchange_device=self._exchange_device,
            _maybe_exchange_device=self._exchange_device,
        ).start()
        driver = nvidia.CudaDriver()
        driver.get_current_stream = lambda device: self.current.stream
        triton.runtime.driver.set_active(driver)
        self._note_loaded_kernels()

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Received]]:
        """Yields the launches that reach the driver."""
        received = []

        def note(config: Any, function: int, addresses: Any) -> int:
            kernel, loaded_on = self._kernels[function]
            names = list(kernel.src.signature)
            arguments = {names[position]: value for (position,), value in kernel.src.constants.items()}
            for position, name in enumerate([name for name in names if name not in arguments]):
                kind = _SCALARS.get(kernel.src.signature[name], ctypes.c_uint64)
                arguments[name] = kind.from_address(addresses[position]).value
            grid, stream = tuple(config[0].grid), config[0].stream
            received.append(Received(kernel, loaded_on, grid, self.current.device, stream, arguments))
            return 0

        callback, slot = _Hook(note), ctypes.c_void_p.in_dll(self._library, "hook")
        slot.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            yield received
        finally:
            slot.value = None

    def _exchange_device(self, device: int) -> int:
        previous, self.current.device = self.current.device, device
        return previous

    def _note_loaded_kernels(self) -> None:
        load = triton.compiler.CompiledKernel._init_handles

        def load_and_note(kernel: Any) -> None:
            if kernel.module is None:
                load(kernel)
                self._kernels[kernel.function] = kernel, self.current.device

        triton.compiler.CompiledKernel._init_handles = load_and_note


def _build(folder: Path) -> ctypes.CDLL:
    sources = "".join(path.read_text() for path in Path(nvidia.__file__).parent.glob("driver.*"))
    names = set(re.findall(r"\bcu[A-Z][A-Za-z0-9]+\b", sources))
    functions = [f"int {name}{_BODIES.get(name, '() { return 0; }')}" for name in sorted(names)]
    source = "\n".join(["int (*hook)(void *, void *, void *);", *functions])
    library = folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", str(library)]
    subprocess.run([os.environ.get("CC", "cc"), *flags], input=source, text=True, check=True)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
