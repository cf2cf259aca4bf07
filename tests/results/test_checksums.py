"""A stored file that has lost its checksum is refused. The first release's had none."""

import json
import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fedsap_app
from fedsap_app import Classifier, InputError
from tests.support import small_run


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return small_run(tmp_path_factory.mktemp("checksums") / "run", {"clients": 2}).folder


@pytest.mark.parametrize("pattern", ["checkpoint.safetensors", "state/0/snapshots/3-*"])
def test_a_tensor_file(finished, tmp_path, pattern):
    (path,) = (run := shutil.copytree(finished, tmp_path / "run")).glob(pattern)
    with safe_open(path, "pt") as file:
        metadata = {key: value for key, value in file.metadata().items() if key != "checksum"}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)
    with pytest.raises(InputError, match=f"{path.name} has lost its checksum"):
        fedsap_app.resume(run, ["rounds=4"], quiet=True)


@pytest.mark.parametrize(
    "change", [lambda card: card.pop("checksums"), lambda card: card["checksums"].clear()]
)
def test_a_model(finished, tmp_path, change):
    path = shutil.copytree(finished / "clients/0", tmp_path / "model") / "model.json"
    change(card := json.loads(path.read_text()))
    path.write_text(json.dumps(card))
    with pytest.raises(InputError, match=r"model\.json is damaged, or was edited"):
        Classifier(path.parent)
