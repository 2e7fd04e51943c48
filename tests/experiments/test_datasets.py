import gzip
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.harness import datasets
from benchmarks.harness.datasets import DatasetError, load_cifar10, load_cifar10n, load_idx_folder

IMAGES = "train-images-idx3-ubyte.gz"
BATCHES = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("rename", "unpack"),
    [
        (str, False),
        (str, True),
        (lambda name: name.removesuffix(".gz"), True),
        (lambda name: name.removesuffix(".gz").replace("-idx", ".idx"), True),
        (lambda name: f"FashionMNIST/raw/{name}", False),
        (lambda name: f"{name[:-3]}/{name[:-3]}", True),
    ],
)
def test_idx_files_load_however_they_were_saved(folder, arrays, tmp_path, rename, unpack):
    for path in folder.iterdir():
        target = tmp_path / "saved [1]" / rename(path.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(gzip.decompress(path.read_bytes()) if unpack else path.read_bytes())
    for loaded, array in zip(load_idx_folder(tmp_path / "saved [1]"), arrays.values(), strict=True):
        expected = (array / 255 * 2 - 1).astype(np.float32) if array.ndim == 3 else array.astype(np.int64)
        torch.testing.assert_close(loaded, torch.tensor(expected))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "truncated"),
        (lambda content: gzip.decompress(content)[:-1], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: b"<html>404 Not Found</html>", "not an IDX file"),
    ],
)
def test_a_damaged_idx_file_is_named_with_its_source(folder, damage, message):
    (folder / IMAGES).write_bytes(damage((folder / IMAGES).read_bytes()))
    with pytest.raises(DatasetError, match=f"{IMAGES} is {message}.*zalandoresearch"):
        load_idx_folder(folder)


def test_missing_mismatched_and_ambiguous_idx_files(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "mnist")
    with pytest.raises(DatasetError, match="several folders"):
        load_idx_folder(tmp_path)
    shutil.copy(folder / "t10k-images-idx3-ubyte.gz", folder / IMAGES)
    with pytest.raises(DatasetError, match="40 train images but 120 labels"):
        load_idx_folder(folder)
    (folder / IMAGES).unlink()
    with pytest.raises(DatasetError, match=r"Found no train-images.*dataset-fashion-mnist"):
        load_idx_folder(folder)


@pytest.fixture(params=["bin", "py"])
def cifar(request, tmp_path, monkeypatch):
    """Six batches of four images, one level below `tmp_path`. Returns their records."""
    monkeypatch.setattr(datasets, "_CIFAR_BATCH_SIZE", 4)
    records = np.random.default_rng(0).integers(256, size=(6, 4, 3073), dtype=np.uint8)
    records[..., 0] %= 10
    (tmp_path / "batches").mkdir()
    for name, batch in zip(BATCHES, records, strict=True):
        if request.param == "bin":
            batch.tofile(tmp_path / "batches" / f"{name}.bin")
        else:
            content = pickle.dumps({"labels": batch[:, 0].tolist(), "data": batch[:, 1:].copy()}, protocol=3)
            (tmp_path / "batches" / name).write_bytes(content.replace(b"numpy._core", b"numpy.core"))
    return records.reshape(24, -1)


def test_cifar10_is_channels_first(cifar, tmp_path):
    splits = load_cifar10(tmp_path)
    assert splits.train_labels.tolist() + splits.test_labels.tolist() == cifar[:, 0].tolist()
    assert splits.test_images[1, 2, 3, 4].item() == pytest.approx(
        cifar[21, 1 + 2048 + 96 + 4] / 127.5 - 1, abs=1e-6
    )


def test_a_cifar10_batch_cut_between_images_is_refused(cifar, tmp_path):
    [path] = tmp_path.glob("*/data_batch_3*")
    path.write_bytes(path.read_bytes()[: 3 * 3073])
    with pytest.raises(DatasetError, match=r"data_batch_3.* is truncated.*toronto"):
        load_cifar10(tmp_path)


def test_cifar10n_replaces_only_training_labels_and_checks_their_order(cifar, tmp_path):
    with pytest.raises(DatasetError, match="UCSC-REAL"):
        load_cifar10n(tmp_path)
    clean = cifar[:20, 0].astype(np.int64)
    torch.save({"clean_label": clean, "worse_label": (clean + 1) % 10}, tmp_path / "CIFAR-10_human.pt")
    splits = load_cifar10n(tmp_path)
    assert splits.train_labels.tolist() == ((clean + 1) % 10).tolist()
    assert splits.test_labels.tolist() == cifar[20:, 0].tolist()
    torch.save({"clean_label": clean[::-1].copy(), "worse_label": clean}, tmp_path / "CIFAR-10_human.pt")
    with pytest.raises(DatasetError, match="in their order"):
        load_cifar10n(tmp_path)


def test_no_code_in_a_pickle_runs(tmp_path):
    marker = tmp_path / "marker"
    for name in BATCHES:
        (tmp_path / name).write_bytes(pickle.dumps(TouchesAFile(marker)))
    torch.save(TouchesAFile(marker), tmp_path / "CIFAR-10_human.pt")
    for load in (load_cifar10, load_cifar10n):
        with pytest.raises(DatasetError, match="is not a"):
            load(tmp_path)
    assert not marker.exists()
