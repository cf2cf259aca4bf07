"""Pictures large enough to be copied, cropped and compressed: mosaics of handwritten digits."""

import numpy as np
from PIL import Image

from tests.support import digits


def picture(number, digit=None, side=96):
    """Nine digits, which `number` draws. They are all `digit` if that is given."""
    images, labels = digits()
    choices = images if digit is None else images[labels == digit]
    drawn = choices[np.random.default_rng([number, digit or 10]).permutation(len(choices))[:9]]
    mosaic = drawn.reshape(3, 3, 8, 8).transpose(0, 2, 1, 3).reshape(24, 24)
    return Image.fromarray(mosaic).resize((side, side), Image.BICUBIC)


def view(image, random, most=5):
    """The same scene, a moment later."""
    left, top = random.integers(0, most + 1, 2)
    return image.crop((left, top, left + image.width - most, top + image.height - most))


def put(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def put_thrice(folder, number, image, random):
    """Saved again and resized, in other formats, or as a burst."""
    forms = [
        [(image, "jpg", 95), (image, "jpg", 70), (image.resize((70, 70)), "jpg", 90)],
        [(image, suffix, 100) for suffix in ("png", "bmp", "webp")],
        [(view(image, random), "jpg", 90 - n) for n in range(3)],
    ][number % 3]
    for index, (form, suffix, quality) in enumerate(forms):
        put(folder / f"{number}_{index}.{suffix}", form, quality=quality)
