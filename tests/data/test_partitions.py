import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

from fedsap_app import InputError, load_settings
from fedsap_app.data.partitions import partition
from fedsap_app.data.sources.opening import open_source
from fedsap_app.data.table import TEST, TRAIN, ImageTable
from fedsap_app.training.batches import augment
from tests.support import digits


def synthetic(train, test=20):
    labels = np.concatenate([np.repeat(np.arange(len(train)), n) for n in (train, test)])
    splits = np.where(np.arange(len(labels)) < sum(train), TRAIN, TEST)
    sites = (np.arange(len(labels)) % 7).astype(str)
    classes, rows = {str(c): str(c) for c in range(len(train))}, np.arange(len(labels))
    return ImageTable(
        classes,
        sites,
        rows.astype(str),
        labels,
        splits,
        sites,
        np.full(len(rows), ""),
        rows,
        rows,
        rows,
        rows < 0,
        store=Path("array.npy"),
    )


def divide(dataset, **overrides):
    settings = load_settings(None, {k.replace("_", "."): v for k, v in overrides.items()})
    return partition(dataset or open_source(settings.data), settings)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["iid", "dirichlet", "natural"])
def test_no_image_is_lost_and_official_test_images_stay_test_images(kind, seed):
    dataset = synthetic([200] * 5)
    divided = divide(dataset, data_partition=kind, clients=7, seed=seed)
    rows = np.concatenate([divided.rows(client) for client in range(7)])
    assert sorted(rows) == list(range(1100))
    assert ((divided.splits == TEST) == (dataset.splits == TEST)).all()
    assert divided.counts[..., TRAIN].sum(1).min() >= 10


def test_data_without_a_split_is_divided_70_10_20():
    counts = divide(None, data_partition="iid").counts.sum((0, 1))
    assert counts / counts.sum() == pytest.approx([0.7, 0.1, 0.2], abs=0.005)


@pytest.mark.parametrize("seed", range(5))
def test_n_way_on_the_default(seed):
    counts = divide(None, seed=seed).counts
    held = counts[counts.sum(2) > 0]
    assert ((counts.sum(2) > 0).sum(1) == 3).all()
    assert (held[:, TRAIN] == 16).all()
    assert (held[:, 1:] >= 1).all()
    assert (held[:, 1:] <= [15, 40]).all()


def test_spread_varies_the_number_of_classes():
    counts = divide(synthetic([900] * 10), data_spread=2, clients=60).counts
    assert set((counts[..., TRAIN] > 0).sum(1)) == {2, 3, 4, 5}


@pytest.mark.parametrize("seed", range(60))
def test_n_way_succeeds_exactly_when_a_split_exists(seed):
    supply = np.random.default_rng(seed).integers(3, 16, 4)
    pairs = [np.isin(range(4), pair) for pair in itertools.combinations(range(4), 2)]
    draws = itertools.combinations_with_replacement(pairs, 4)
    settings = {"clients": 4, "data_ways": 2, "data_shots": 4, "seed": seed}
    if any((4 * np.sum(draw, 0) <= supply).all() for draw in draws):
        train = divide(synthetic(supply.tolist()), **settings).counts[..., TRAIN]
        assert np.sort(train).tolist() == [[0, 0, 4, 4]] * 4
    else:
        with pytest.raises(InputError, match=r"data\.shots"):
            divide(synthetic(supply.tolist()), **settings)


def test_the_remedy_for_an_impossible_split_works():
    with pytest.raises(InputError, match=r"data\.shots=23 or clients=3"):
        divide(None, data_shots=100)
    assert divide(None, data_shots=23).counts[..., TRAIN].sum() == 20 * 3 * 23
    with pytest.raises(InputError):
        divide(None, data_shots=24)


def test_a_large_alpha_resembles_iid_and_a_small_one_does_not():
    def largest_class_share(alpha):
        train = divide(synthetic([1000] * 5), data_partition="dirichlet", data_alpha=alpha).counts[
            ..., 0
        ]
        return (train.max(1) / train.sum(1)).mean()

    assert largest_class_share(1000) < 0.23
    assert largest_class_share(0.05) > 0.7


def test_a_clients_train_and_test_histograms_agree():
    counts = divide(synthetic([800] * 5, test=700), data_partition="dirichlet").counts
    assert np.abs(counts[..., TRAIN] - counts[..., TEST]).max() <= 1


def test_augmentation_draws_for_each_image_and_only_moves_pixels():
    torch.manual_seed(0)
    image = torch.from_numpy(digits()[0][3])[..., None]
    results = {
        x.numpy().tobytes()
        for x in augment(image.expand(400, 8, 8, 1), "flip-shift", torch.rand(400, 3))
    }
    padded = np.pad(image.numpy()[..., 0], 1, "edge")
    shifts = [padded[r : r + 8, c : c + 8] for r in range(3) for c in range(3)]
    assert results == {x.tobytes() for shift in shifts for x in (shift, shift[:, ::-1])}
