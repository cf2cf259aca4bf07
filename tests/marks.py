"""Images with a small defect at a known place."""

import numpy as np
from PIL import Image

from fedsap_app.classifier.explain import explain
from tests.support import digits

SIDE, MARK = 112, 8


def write_marked(folder, numbers):
    """Every second image gets a mark, whichever digit it shows. Returns the marks' centres."""
    images, centres = np.random.default_rng(0).permutation(digits()[0]), {}
    for number in numbers:
        image = np.array(Image.fromarray(images[number]).resize((SIDE, SIDE)).convert("RGB"))
        path = folder / ("good", "marked")[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number % 2:
            y, x = corner = np.random.default_rng(number).integers(0, SIDE - MARK, 2)
            image[y : y + MARK, x : x + MARK] = 200, 60, 60
            centres[path] = corner + MARK // 2
        Image.fromarray(image).save(path)
    return centres


def marks_found(model, centres):
    """How many of the explanations are strongest within about a patch of the mark."""
    found = 0
    for path, centre in centres.items():
        evidence = explain(model, path, "marked").evidence
        found += np.abs(np.unravel_index(evidence.argmax(), evidence.shape) - centre).max() < 16
    return found
