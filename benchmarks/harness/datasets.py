"""Loaders for Fashion-MNIST, MNIST, CIFAR-10 and CIFAR-10N, from a folder that the user names.

Nothing is downloaded. The folder may be the one that holds the files or one up to three levels above it.
"""

import gzip
import math
import pickle
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_IDX_SOURCE = (
    "Fashion-MNIST comes from https://github.com/zalandoresearch/fashion-mnist or Debian's package "
    "dataset-fashion-mnist, and MNIST from https://yann.lecun.com/exdb/mnist"
)
_CIFAR_SOURCE = (
    "CIFAR-10 comes from https://www.cs.toronto.edu/~kriz/cifar.html: unpack the binary or the Python version"
)
_CIFAR_N_SOURCE = "CIFAR-10N's CIFAR-10_human.pt comes from https://github.com/UCSC-REAL/cifar-10-100n"
_CIFAR_BATCH_SIZE = 10_000
_SEARCH_DEPTH = 3

# All that a pickled NumPy array needs, under the module names of NumPy 1 and 2.
_ARRAY_GLOBALS: dict[str, Any] = {
    "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
    "numpy._core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
}


class DatasetError(ValueError):
    """A data file is missing, ambiguous or damaged."""


class Splits(NamedTuple):
    """Images are float32 in [-1, 1], and labels are int64."""

    train_images: torch.Tensor
    train_labels: torch.Tensor
    test_images: torch.Tensor
    test_labels: torch.Tensor


def load_idx_folder(folder: str | Path = FASHION_MNIST) -> Splits:
    """Fashion-MNIST or MNIST, gzipped or unpacked. Images are [n, 28, 28]."""
    tensors = []
    for split in ("train", "t10k"):
        images = _read_idx(folder, f"{split}-images", dims=3)
        labels = _read_idx(folder, f"{split}-labels", dims=1)
        if len(images) != len(labels):
            raise DatasetError(
                f"{folder} has {len(images)} {split} images but {len(labels)} labels. {_IDX_SOURCE}."
            )
        tensors += [_scaled(images), torch.tensor(labels, dtype=torch.int64)]
    return Splits(*tensors)


def load_cifar10(folder: str | Path) -> Splits:
    """CIFAR-10, in its binary or its Python version. Images are [n, 3, 32, 32]."""
    tensors = []
    for names in ([f"data_batch_{number}" for number in range(1, 6)], ["test_batch"]):
        paths = [_find(folder, [f"{name}.bin", name], _CIFAR_SOURCE) for name in names]
        records = np.concatenate([_read_cifar_batch(path) for path in paths])
        tensors += [_scaled(records[:, 1:]).view(-1, 3, 32, 32), torch.tensor(records[:, 0]).long()]
    return Splits(*tensors)


def load_cifar10n(folder: str | Path) -> Splits:
    """CIFAR-10 with CIFAR-10N's "worse" training labels (Wei et al., 2022). Test labels stay clean."""
    path = _find(folder, ["CIFAR-10_human.pt"], _CIFAR_N_SOURCE)
    allowed: list[Any] = [(value, name) for name, value in _ARRAY_GLOBALS.items()]
    allowed += [type(np.dtype(code)) for code in np.typecodes["AllInteger"]]
    try:
        with torch.serialization.safe_globals(allowed):
            labels = torch.load(path, weights_only=True)
        clean, worse = (torch.as_tensor(labels[key]).long() for key in ("clean_label", "worse_label"))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DatasetError(f"{path} is truncated or is not a label file. {_CIFAR_N_SOURCE}.") from error
    splits = load_cifar10(folder)
    if not torch.equal(clean, splits.train_labels) or worse.shape != clean.shape:
        raise DatasetError(f"{path} does not list these CIFAR-10 images in their order. {_CIFAR_N_SOURCE}.")
    return splits._replace(train_labels=worse)


def _scaled(pixels: np.ndarray) -> torch.Tensor:
    return torch.tensor(pixels, dtype=torch.float32).div_(127.5).sub_(1)


def _find(folder: str | Path, names: list[str], source: str) -> Path:
    """The shallowest file under `folder` with one of these names. Earlier names win within one folder."""
    root = Path(folder).expanduser()
    for depth in range(_SEARCH_DEPTH + 1):
        paths = [path for name in names for path in root.glob("*/" * depth + name) if path.is_file()]
        parents = sorted({str(path.parent) for path in paths})
        if len(parents) > 1:
            raise DatasetError(f"{names[0]} is in several folders: {', '.join(parents)}. Name one of them.")
        if paths:
            return paths[0]
    raise DatasetError(f"Found no {' or '.join(names[:2])} in {root}. {source}.")


def _read_idx(folder: str | Path, stem: str, dims: int) -> np.ndarray:
    # The official archives unpack to a name with a dot when the name stored inside them is used.
    names = [f"{stem}{joint}idx{dims}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    path = _find(folder, names, _IDX_SOURCE)
    content = path.read_bytes()
    try:
        if content.startswith(b"\x1f\x8b"):  # Some browsers unpack a download and keep its .gz name.
            content = gzip.decompress(content)
        magic, *shape = struct.unpack_from(f">{1 + dims}I", content)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise DatasetError(f"{path} is truncated or damaged. {_IDX_SOURCE}.") from error
    if magic != 0x800 + dims:
        raise DatasetError(f"{path} is not an IDX file of {dims}-dimensional bytes. {_IDX_SOURCE}.")
    values = np.frombuffer(content, np.uint8, offset=4 * (1 + dims))
    if values.size != math.prod(shape):
        raise DatasetError(
            f"{path} is truncated or damaged: it holds {values.size} values, and its header says "
            f"{math.prod(shape)}. {_IDX_SOURCE}."
        )
    return values.reshape(shape)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds plain containers and NumPy arrays, and refuses every other object."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ARRAY_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a CIFAR-10 batch")
        return _ARRAY_GLOBALS[f"{module}.{name}"]


def _read_cifar_batch(path: Path) -> np.ndarray:
    """One row an image: its label, then its 3,072 pixel values."""
    try:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8)
        else:
            with path.open("rb") as file:
                batch = _ArrayUnpickler(file, encoding="latin1").load()
            records = np.column_stack([np.array(batch["labels"], np.uint8), batch["data"]])
        return records.reshape(_CIFAR_BATCH_SIZE, 1 + 3 * 32 * 32)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DatasetError(f"{path} is truncated or is not a CIFAR-10 batch. {_CIFAR_SOURCE}.") from error
