"""Encoders that train from scratch. Each takes the image shape and, optionally, a feature width."""

from collections.abc import Callable

import torch
from torch import nn

from fedsap_app.data.pixels import Shape


def output_width(module: nn.Module, shape: Shape) -> int:
    height, width, channels = shape
    with torch.no_grad():
        features = module.eval()(torch.zeros(1, channels, height, width))
    module.train()
    return int(features.shape[1])


def _then_dense(layers: list[nn.Module], shape: Shape, *widths: int) -> nn.Sequential:
    encoder = nn.Sequential(*layers, nn.Flatten())
    inputs = output_width(encoder, shape)
    for width in widths:
        encoder.extend([nn.Linear(inputs, width), nn.ReLU()])
        inputs = width
    return encoder


def _block(convolution: nn.Conv2d, *between: nn.Module) -> list[nn.Module]:
    # Pooling before ReLU gives the same result for a quarter of the activations.
    return [convolution, *between, nn.MaxPool2d(2), nn.ReLU()]


def cnn_bn(shape: Shape, features: int | None) -> nn.Module:
    """Two batch-norm blocks; more for images over 44 pixels, and smaller kernels under 16."""
    side = min(shape[:2])
    channels = shape[2]
    kernel, padding = (5, 0) if side >= 16 else (3, 1)
    layers: list[nn.Module] = []
    width = 16
    while width <= 32 or side > 8:
        convolution = nn.Conv2d(channels, width, kernel, padding=padding, bias=False)
        layers += _block(convolution, nn.BatchNorm2d(width))
        side = (side - kernel + 1 + 2 * padding) // 2
        channels = width
        width = min(2 * width, 128)
    return _then_dense(layers, shape, features or 50)


def cnn(shape: Shape, features: int | None) -> nn.Module:
    """FedProto's MNIST network. Its second dropout sits before the head."""
    layers = _block(nn.Conv2d(shape[2], 10, 5)) + _block(nn.Conv2d(10, 20, 5), nn.Dropout2d(0.5))
    return _then_dense(layers, shape, features or 50)


def cnn_wide(shape: Shape, features: int | None) -> nn.Module:
    """The network of McMahan et al. 2017, with PFLlib's unpadded convolutions."""
    layers = _block(nn.Conv2d(shape[2], 32, 5)) + _block(nn.Conv2d(32, 64, 5))
    return _then_dense(layers, shape, features or 512)


def lenet(shape: Shape, features: int | None) -> nn.Module:
    """LeNet-5 with batch norm."""
    layers = _block(nn.Conv2d(shape[2], 6, 5), nn.BatchNorm2d(6))
    layers += _block(nn.Conv2d(6, 16, 5), nn.BatchNorm2d(16))
    return _then_dense(layers, shape, 120, features or 84)


def resnet18(shape: Shape, features: int | None) -> nn.Module:
    """ResNet-18. Images of up to 64 pixels get the usual small stem: 3×3, without pooling."""
    import torchvision

    model: nn.Module = torchvision.models.resnet18()
    if min(shape[:2]) <= 64:
        model.conv1 = nn.Conv2d(shape[2], 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    else:
        model.conv1 = nn.Conv2d(shape[2], 64, 7, stride=2, padding=3, bias=False)
    model.fc = projection(512, features)
    return model


def projection(inputs: int, features: int | None) -> nn.Module:
    if features is None or features == inputs:
        return nn.Identity()
    return nn.Sequential(nn.Linear(inputs, features), nn.ReLU())


ENCODERS: dict[str, Callable[[Shape, int | None], nn.Module]] = {
    "cnn-bn": cnn_bn,
    "cnn": cnn,
    "cnn-wide": cnn_wide,
    "lenet": lenet,
    "resnet18": resnet18,
}
HEAD_DROPOUT = {"cnn": 0.5}
SMALLEST_SIDE = {"cnn-bn": 4, "cnn": 16, "cnn-wide": 16, "lenet": 16}
