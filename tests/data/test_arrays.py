import gzip
import json
import subprocess
import sys

import datasets
import numpy as np
import pytest
from PIL import Image

from fedsap_app import InputError
from fedsap_app.config.keys import DataSettings
from fedsap_app.data.sources.arrays import hub_id
from fedsap_app.data.sources.opening import open_source
from fedsap_app.data.table import TEST, TRAIN, UNLABELLED, VALIDATION
from tests.support import NAMES, digits

X, Y = (array[:60] for array in digits())


def opened(path, **settings):
    dataset = open_source(DataSettings(source=str(path), **settings))
    return dataset, np.load(dataset.store)[..., 0], np.array(list(dataset.classes))[dataset.labels]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    for part, rows in ("train", slice(40)), ("t10k", slice(40, 60)):
        for kind, array in ("images-idx3", X[rows]), ("labels-idx1", Y[rows].astype(np.uint8)):
            raw = (
                bytes([0, 0, 8, array.ndim])
                + np.array(array.shape, ">u4").tobytes()
                + array.tobytes()
            )
            (tmp_path / f"{part}-{kind}-ubyte{suffix}").write_bytes(
                gzip.compress(raw) if suffix else raw
            )
    dataset, pixels, labels = opened(tmp_path)
    assert (pixels == X).all()
    assert (labels == Y.astype(str)).all()
    assert dataset.splits.tolist() == [TRAIN] * 40 + [TEST] * 20
    assert dataset.origins[41] == "test:1"
    (tmp_path / f"t10k-labels-idx1-ubyte{suffix}").unlink()
    with pytest.raises(InputError, match=r"t10k-labels.* is missing"):
        opened(tmp_path)


def test_keras_npz_with_names_and_writers(tmp_path):
    names, writers = list("Aabcdefghi"), np.array(["w1", "w2"] * 30)
    np.savez(tmp_path / "k.npz", x_train=X, y_train=Y, class_names=names, writer_train=writers)
    dataset, pixels, labels = opened(tmp_path / "k.npz", aliases={"i": "h"})
    assert (pixels == X).all()
    assert labels[:10].tolist() == list("Aabcdefghh")
    assert (dataset.sites == writers).all()


def test_medmnist_npz(tmp_path):
    parts = {"train": slice(40), "val": slice(40, 50), "test": slice(50, 60)}
    arrays = {f"{k}_images": X[s] for k, s in parts.items()}
    np.savez(tmp_path / "m.npz", **arrays, **{f"{k}_labels": Y[s, None] for k, s in parts.items()})
    dataset, pixels, _ = opened(tmp_path / "m.npz")
    assert (pixels == X).all()
    assert dataset.splits.tolist() == [TRAIN] * 40 + [VALIDATION] * 10 + [TEST] * 10


def test_leaf(tmp_path):
    for split, rows in ("train", slice(40)), ("test", slice(40, 60)):
        samples = {"x": (X[rows].reshape(-1, 64) / 255).tolist(), "y": Y[rows].tolist()}
        (tmp_path / split).mkdir()
        (tmp_path / split / "all.json").write_text(
            json.dumps({"users": ["f1"], "user_data": {"f1": samples}})
        )
    dataset, pixels, _ = opened(tmp_path)
    assert (pixels[dataset.splits == TRAIN] == X[:40]).all()
    assert (pixels[dataset.splits == TEST] == X[40:]).all()
    assert set(dataset.sites) == {"f1"}


def test_a_hub_data_set_through_flwr_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    features = datasets.Features(
        image=datasets.Image(),
        character=datasets.ClassLabel(names=NAMES),
        writer_id=datasets.Value("string"),
    )
    for split, rows in ("train", slice(40)), ("test", slice(40, 60)):
        columns = {"image": [Image.fromarray(x) for x in X[rows]], "character": Y[rows].tolist()}
        columns["writer_id"] = ["w"] * len(X[rows])
        datasets.Dataset.from_dict(columns, features).to_parquet(
            tmp_path / "set" / f"{split}.parquet"
        )
    dataset, pixels, labels = opened(f"hf:{tmp_path / 'set'}")
    assert (pixels == X).all()
    assert labels.tolist() == [NAMES[y] for y in Y]
    assert (dataset.splits == TEST).sum() == 20
    assert dataset.has_sites


def test_a_grey_first_image_turns_no_set_grey_and_every_split_is_accounted_for(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    coloured = np.stack([X, X // 2, 255 - X], -1)
    for split, start in ("train", 0), ("dev", 20), ("test", 40), ("extra", 50):
        pictures = [Image.fromarray(x) for x in (X[start], *coloured[start + 1 : start + 10])]
        rows = datasets.Dataset.from_dict({"image": pictures, "label": Y[:10].tolist()}, features)
        rows.to_parquet(tmp_path / f"set/data/{split}-00000-of-00001.parquet")
    images = opened(tmp_path / "set")[0]
    assert (np.load(images.store)[1:10] == coloured[1:10]).all()
    assert np.bincount(images.splits).tolist() == [10, 10, 10]
    assert images.notes[0].endswith("are not used: extra.")


def parquet_folder(folder, images=X, test_labels=None):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    for split, rows, labels in ("train", slice(40), None), ("test", slice(40, 60), test_labels):
        pictures = [Image.fromarray(x) for x in images[rows]]
        columns = {"image": pictures, "label": labels or Y[rows].tolist()}
        datasets.Dataset.from_dict(columns, features).to_parquet(folder / f"{split}.parquet")
    return folder


def test_a_split_labelled_minus_one_is_unlabelled_and_deep_rows_share_a_window(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    deep = X.astype(np.uint16) * 16
    deep[0] //= 16
    dataset, pixels, _ = opened(parquet_folder(tmp_path / "set", deep, [-1] * 20))
    assert dataset.splits.tolist() == [TRAIN] * 40 + [UNLABELLED] * 20
    assert (dataset.labels[40:] == -1).all()
    assert dataset.rendering.window == (0, 4095)
    assert pixels[0].max() <= 16 and np.abs(pixels[1:] - X[1:].astype(int)).max() <= 1


def test_reading_parquet_sends_nothing(tmp_path):
    """With a clean environment, and every way out replaced by one that takes note."""
    script = """
import socket, sys, urllib.request
def note(*what, **more):
    print("SENT", what, flush=True)
    raise OSError("stubbed")
urllib.request.urlopen = socket.getaddrinfo = socket.socket.connect = note
import fedsap_app
print(len(fedsap_app.inspect("own-images", {"data.source": sys.argv[1]}).counts["0"]))
"""
    command = [sys.executable, "-c", script, parquet_folder(tmp_path / "set")]
    done = subprocess.run(command, env={"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.stdout == "10\n", done.stderr


@pytest.mark.parametrize(
    ("scale", "shift", "dtype", "window"),
    [(1 / 255, 0, "f4", (0, 1)), (16, 0, "u2", (0, 4095)), (4, -1020, "i2", (-1020, 0))],
)
def test_deep_arrays_get_one_window(tmp_path, scale, shift, dtype, window):
    values = (X.astype(float) * scale + shift).astype(dtype)
    values[0, 0, 0] = values.max() * 1.02
    np.savez(tmp_path / "deep.npz", x_train=values, y_train=Y)
    dataset, pixels, _ = opened(tmp_path / "deep.npz")
    assert dataset.rendering.window == window
    assert np.abs(pixels[1:] - X[1:].astype(int)).max() <= 1


def test_flat_arrays_are_pointed_out_and_take_a_window(tmp_path):
    np.savez(tmp_path / "dim.npz", x_train=X // 16, y_train=Y)
    assert "nearly flat" in opened(tmp_path / "dim.npz")[0].notes[0]
    dataset, pixels, _ = opened(tmp_path / "dim.npz", window="0,15")
    assert (pixels.max(), dataset.notes) == (255, ())


def test_hub_names():
    assert hub_id("CIFAR-10") == hub_id("uoft-cs/cifar10") == "uoft-cs/cifar10"
    assert hub_id("fashion_mnist") == "zalando-datasets/fashion_mnist"
    assert hub_id("data/mnist") is None


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"x_train": np.array([{}], object), "y_train": [0]}, "allow_pickle=False"),
        ({"images": X}, "needs x_train"),
        ({"x_train": X, "y_train": Y[:5]}, "one label each"),
        ({"x_train": X.astype(str), "y_train": Y}, "not numbers"),
        ({"x_train": X, "y_train": Y, "class_names": ["a"]}, "one for each class name"),
    ],
)
def test_a_bad_npz_is_explained(tmp_path, arrays, expected):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=f"bad.npz.*{expected}"):
        opened(tmp_path / "bad.npz")
