import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import fedsap_app
from fedsap_app import InputError, save_datasets
from tests.support import digits, small_run


def tensors(rows):
    images, labels = digits()
    return TensorDataset(torch.tensor(images[rows, None]) / 255, torch.tensor(labels[rows]))


def test_each_client_trains_on_its_own_data_set_and_is_tested_on_its_own(tmp_path):
    train = {"north": tensors(slice(200)), "south": tensors(slice(200, 500))}
    test = {"north": tensors(slice(500, 530)), "south": tensors(slice(600, 650))}
    data = save_datasets(tmp_path / "sites.npz", train, test=test)
    assert np.array_equal(np.load(tmp_path / "sites.npz")["x_train"][..., 0], digits()[0][:500])
    clients = small_run(tmp_path / "run", data | {"clients": None}).summary["per_client"]
    assert {name: client["test_images"] for name, client in clients.items()} == {
        "north": 30,
        "south": 50,
    }
    assert clients["north"]["train_images"] < 200 < clients["south"]["train_images"]


@pytest.mark.parametrize("transform", [None, to_tensor])
def test_image_folders_that_number_their_classes_differently_agree_by_name(
    sites, tmp_path, transform
):
    folders = [ImageFolder(sites / name, transform) for name in "ab"]
    assert folders[0].class_to_idx["two"] != folders[1].class_to_idx["two"]
    data = save_datasets(tmp_path / "sites.npz", [folders[0], Subset(folders[1], range(90))])
    held = [set(classes) for classes in fedsap_app.inspect(None, data).counts.values()]
    assert held == [{"zero", "one", "two"}, {"one", "two", "three"}]


IMAGE = torch.zeros(1, 8, 8)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"train": {"a": [(IMAGE - 1, 0)]}}, "Item 0 of a's train set.*without Normalize"),
        ({"train": {"a": [(IMAGE, 0), (IMAGE[:, :4], 1)]}}, "Item 1.*resize"),
        ({"train": {"a": [(IMAGE, 0.5)]}}, "not the number of a class"),
        ({"train": {"a": [(IMAGE, 2)]}, "classes": ["x", "y"]}, "not the number of a class"),
        ({"train": {"a": [IMAGE]}}, "pair"),
        ({"train": {"a": []}}, "a's train set is empty"),
        ({"train": {"a": [(IMAGE, 0)]}, "test": {"b": [(IMAGE, 0)]}}, "a test set for each of a"),
        ({"train": TensorDataset(IMAGE, IMAGE)}, "one data set per client"),
    ],
)
def test_a_data_set_that_cannot_be_used_is_explained(tmp_path, arguments, expected):
    with pytest.raises(InputError, match=expected):
        save_datasets(tmp_path / "sites.npz", **arguments)
    assert not list(tmp_path.iterdir())
