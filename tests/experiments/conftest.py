import gzip
import struct

import numpy as np
import pytest


def idx_bytes(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


@pytest.fixture(scope="session")
def arrays():
    """By file name. An image's label is the row that is brightest."""
    random, found = np.random.default_rng(0), {}
    for split, count in (("train", 120), ("t10k", 40)):
        labels = random.integers(10, size=count, dtype=np.uint8)
        images = random.integers(128, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(count), labels] = 255
        found |= {f"{split}-images-idx3-ubyte": images, f"{split}-labels-idx1-ubyte": labels}
    return found


@pytest.fixture
def folder(tmp_path, arrays):
    (tmp_path / "data").mkdir()
    for name, array in arrays.items():
        (tmp_path / "data" / f"{name}.gz").write_bytes(gzip.compress(idx_bytes(array)))
    return tmp_path / "data"
