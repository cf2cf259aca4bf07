"""Each family of transformers' encoders, as a small model with random weights."""

import json

import pytest
import torch
import transformers
from torch import nn

from fedsap_app import InputError
from fedsap_app.models.backbones import Backbone, feature_width, load_backbone
from fedsap_app.models.weights import locate_weights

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


def saved(folder, family, settings, size=32):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **settings)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    processor = {} if family == "mobilevit" else {"image_mean": [0.4] * 3, "image_std": [0.2] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"size": 32}))
    return model, load_backbone(f"hf/a/{family}", locate_weights("hf/a/b", folder), size)


@pytest.mark.parametrize(
    ("family", "settings", "width", "expected"),
    [
        ("clip", TOWERS, 16, lambda model, x: model.vision_model(x).pooler_output),
        ("siglip", TOWERS, 16, lambda model, x: model.vision_model(x).pooler_output),
        ("segformer", SEGFORMER, 24, lambda model, x: model(x).last_hidden_state.mean((2, 3))),
        ("mobilevit", MOBILE, 40, lambda model, x: model(x.flip(1)).pooler_output),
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
