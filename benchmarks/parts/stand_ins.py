"""Images and encoders of real sizes that need no download: enlarged digits, and random weights."""

import json

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits

DINOV2_SMALL = {
    "model_type": "dinov2",
    "hidden_size": 384,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "mlp_ratio": 4,
    "patch_size": 14,
}


def digits(count, size):
    """Each is one of scikit-learn's, turned a little."""
    source, random = load_digits(), np.random.default_rng(0)
    for row in np.arange(count) % len(source.target):
        image = Image.fromarray((source.images[row] * 15).astype(np.uint8)).resize(size)
        yield image.rotate(random.uniform(-15, 15)), source.target[row]


def write_arrays(path, count, side, mode):
    images, labels = zip(*digits(count, (side, side)), strict=True)
    x, y, cut = (
        np.stack([image.convert(mode) for image in images]),
        np.array(labels),
        count * 4 // 5,
    )
    np.savez(path, x_train=x[:cut], y_train=y[:cut], x_test=x[cut:], y_test=y[cut:])
    return path


def write_photos(root, count):
    for number, (image, label) in enumerate(digits(count, (500, 375))):
        folder = root / f"site{number // 10 % 2}" / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        image.convert("RGB").save(folder / f"{number}.jpg", quality=90)
    return root


def write_resnet(path):
    save_file(timm.create_model("resnet18").state_dict(), path)
    return path


def write_dinov2(folder):
    """Under the names that its Hub checkpoint has."""
    dim, random = DINOV2_SMALL["hidden_size"], torch.Generator().manual_seed(0)
    shapes = {
        "embeddings.cls_token": (1, 1, dim),
        "embeddings.position_embeddings": (1, 257, dim),
        "embeddings.patch_embeddings.projection.weight": (dim, 3, 14, 14),
        "layernorm.weight": (dim,),
    }
    block = {f"attention.attention.{name}.weight": (dim, dim) for name in ("query", "key", "value")}
    block |= {"attention.output.dense.weight": (dim, dim)}
    block |= {"mlp.fc1.weight": (4 * dim, dim), "mlp.fc2.weight": (dim, 4 * dim)}
    block |= dict.fromkeys(
        ("norm1.weight", "norm2.weight", "layer_scale1.lambda1", "layer_scale2.lambda1"), (dim,)
    )
    for layer in range(DINOV2_SMALL["num_hidden_layers"]):
        shapes |= {f"encoder.layer.{layer}.{name}": shape for name, shape in block.items()}
    tensors = {}
    for name, shape in shapes.items():
        tensors[name] = 0.02 * torch.randn(shape, generator=random) + (len(shape) == 1)
        if name.endswith(".weight"):
            tensors[name.replace(".weight", ".bias")] = torch.zeros(shape[0])
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(DINOV2_SMALL))
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": 0.5, "image_std": 0.25})
    )
    return folder
