import pytest
import torch
from safetensors.torch import load_file, save_file

from fedsap_app import InputError, load_settings
from fedsap_app.config.keys import ARCHITECTURES
from fedsap_app.config.registry import traits_of
from fedsap_app.federation.client.restored import Snapshots
from fedsap_app.federation.messages import to_record, to_tensors
from fedsap_app.models import backbones
from fedsap_app.models.backbones import PooledEncoder, load_model
from fedsap_app.models.network import build_network, plan_model
from fedsap_app.models.weights import locate_weights
from tests.support import RESNET, same


def network(name, shape, weights=None, **overrides):
    settings = load_settings(None, {"model.name": name, **overrides})
    return build_network(
        plan_model(settings.model, settings.data, traits_of(settings.method), name, weights, shape),
        10,
        weights,
    )


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_state_round_trips_through_a_message_and_a_snapshot(tmp_path, name):
    model = network(name, (32, 32, 3))
    model(torch.rand(2, 3, 32, 32))
    state = model.state_dict()
    snapshots = Snapshots(tmp_path)
    restored = snapshots.load(snapshots.save(1, to_tensors(to_record(state))))
    assert same(state, restored)
    assert all(restored[key].dtype == tensor.dtype for key, tensor in state.items())


@pytest.mark.parametrize(
    ("name", "count"), [("cnn", 21_840), ("cnn-wide", 582_026), ("lenet", 44_470)]
)
def test_published_architectures_have_their_parameter_counts(name, count):
    assert sum(p.numel() for p in network(name, (28, 28, 1)).parameters()) == count


def test_fine_tuning_starts_from_the_pretrained_weights():
    weights = locate_weights(RESNET)
    model = network(RESNET, None, weights, **{"model.frozen": False, "data.image-size": 32})
    assert torch.equal(next(model.parameters()), load_file(weights.tensors)["conv1.weight"])


@pytest.mark.parametrize("name", [RESNET, "hf/facebook/dinov2-small"])
def test_incomplete_weights_are_an_error_never_a_random_start(tmp_path, name):
    real = locate_weights(name)
    real.copy_to(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    save_file(dict(list(load_file(real.tensors).items())[:5]), tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="does not fit"):
        network(name, None, locate_weights(name, tmp_path))


@pytest.mark.parametrize("size", [56, 60])
def test_dinov2_in_timm_equals_dinov2_in_transformers(size):
    weights = locate_weights("hf/facebook/dinov2-small")
    ours = backbones.load_backbone("hf/facebook/dinov2-small", weights, size).module
    model = load_model("", weights.read("config.json"), load_file(weights.tensors))
    theirs = PooledEncoder(model, {}, size, None)
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours.eval()(images), theirs.eval()(images), atol=1e-3, rtol=1e-3)


def test_another_transformers_model_from_a_local_folder(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).eval()
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    backbone = backbones.load_backbone("hf/my/vit", locate_weights("hf/my/vit", tmp_path), None)
    images = torch.rand(2, 3, backbone.size, backbone.size)
    expected = model.vit(images).last_hidden_state[:, 0]
    torch.testing.assert_close(backbone.module.eval()(images), expected)


def test_pickled_and_missing_weights_are_refused(tmp_path):
    torch.save({}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="never opened"):
        locate_weights(RESNET, tmp_path / "w.pth")
    with pytest.raises(InputError, match="there is no"):
        locate_weights(RESNET, tmp_path / "absent.safetensors")
    with pytest.raises(InputError, match="timm has no model"):
        locate_weights("timm/resnet18x")
