"""Runs compiled code on PyTorch's own threads.

Those threads spin after each of PyTorch's operations, so a second pool would compete with them for cores.
"""

import ctypes
import os
import sys
from pathlib import Path

import torch

_ELEMENTS_A_THREAD = 2**15

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
_is_forked = False


def _find_parallel_for() -> int:
    """The address of `at::parallel_for`, from PyTorch's stable C interface. Its library is loaded already."""
    bundled = Path(torch.__file__).parent / "lib" / _LIBRARY
    library = ctypes.CDLL(str(bundled) if bundled.exists() else _LIBRARY)
    return ctypes.c_size_t.from_buffer(library.torch_parallel_for).value


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


PARALLEL_FOR = _find_parallel_for()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def shares_for(elements: int) -> int:
    """How many threads to use. A forked child uses one, or it would wait for ever for its parent's."""
    return 1 if _is_forked else max(min(torch.get_num_threads(), elements // _ELEMENTS_A_THREAD), 1)
