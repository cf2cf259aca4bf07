"""Each family of transformers' encoders, as a small model with random weights."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from fedsap_app import InputError
from fedsap_app.models.backbones import Backbone, feature_width, load_backbone
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.weights import locate_weights
from tests.pictures import picture

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
TOWERS = {"vision_config": VISION, "text_config": SMALL | {"vocab_size": 50}}
SEGFORMER = {"hidden_sizes": [8, 8, 8, 24], "num_attention_heads": [1] * 4, "depths": [1] * 4}
MOBILE = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 6 + [40], "image_size": 32}


def saved(folder, family, settings, size=32, processor=None):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **settings)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    usual = {"image_mean": [0.4] * 3, "image_std": [0.2] * 3, "size": 32, "crop_size": 32}
    usual = {"size": 32, "crop_size": 32} if family == "mobilevit" else usual
    (folder / "preprocessor_config.json").write_text(json.dumps(processor or usual))
    return model, load_backbone(f"hf/a/{family}", locate_weights("hf/a/b", folder), size)


@pytest.mark.parametrize(
    ("family", "settings", "width", "expected"),
    [
        ("clip", TOWERS, 16, lambda model, x: model.vision_model(x).pooler_output),
        ("siglip", TOWERS, 16, lambda model, x: model.vision_model(x).pooler_output),
        ("segformer", SEGFORMER, 24, lambda model, x: model(x).last_hidden_state.mean((2, 3))),
        ("mobilevit", MOBILE, 40, lambda model, x: model(x.flip(1)).pooler_output),
        ("ijepa", VISION, 16, lambda model, x: model(x).last_hidden_state.mean(1)),
        ("vit_mae", VISION | {"mask_ratio": 0.75}, 16, None),
    ],
)
def test_a_family_gives_its_own_features(tmp_path, family, settings, width, expected):
    model, backbone = saved(tmp_path, family, settings)
    assert feature_width(family, backbone) == width
    assert backbone.mean == ((0.0,) if family == "mobilevit" else (0.4,)) * 3
    images = torch.rand(2, 3, 32, 32)
    if expected:
        torch.testing.assert_close(backbone.module(images), expected(model, images))
    else:
        model.config.mask_ratio = 0.0
        torch.testing.assert_close(backbone.module(images), model(images).last_hidden_state[:, 0])
    assert torch.equal(backbone.module(images), backbone.module(images))
    assert feature_width(family, saved(tmp_path, family, settings, size=64)[1]) == width


EFFICIENT = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}


def test_size_and_normalisation_are_the_processors_own(tmp_path):
    settings = {"size": {"height": 64, "width": 64}, "crop_size": {"height": 48, "width": 48}}
    settings |= {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.478, 0.473, 0.474]}
    _, backbone = saved(tmp_path, "efficientnet", EFFICIENT, None, settings | {"include_top": True})
    image = picture(0, side=64).convert("RGB")
    theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt")
    ours = (np.asarray(image) / 255 - backbone.mean) / backbone.std
    assert backbone.size == 64
    assert np.allclose(ours.transpose(2, 0, 1), theirs["pixel_values"][0], atol=1e-3)


def test_preprocessing_that_cannot_be_followed_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot follow"):
        saved(
            tmp_path, "vit", VISION, processor={"image_processor_type": "Pix2StructImageProcessor"}
        )


def test_a_stored_model_keeps_the_feature_that_it_learned_from(tmp_path):
    model, _ = saved(tmp_path, "ijepa", VISION)
    planned = Blueprint(name="hf/a/b", shape=(32, 32, 3), mean=(0.4,), std=(0.2,))
    module = load_backbone("hf/a/b", locate_weights("hf/a/b", tmp_path), 32, planned).module
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(module(images), model(images).last_hidden_state[:, 0])


def test_another_kind_of_model_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="is a bert model"):
        saved(tmp_path, "bert", SMALL)


class Noisy(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) + torch.rand(len(images), 3)


@pytest.mark.parametrize(("module", "why"), [(Noisy(), "each time"), (nn.Identity(), "vector")])
def test_any_encoder_is_tried_twice(module, why):
    with pytest.raises(InputError, match=why):
        feature_width("timm/x", Backbone(module, 8, (0,), (1,)))
