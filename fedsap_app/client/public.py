"""Under `privacy.epsilon`: nothing but the noisy release may depend on a site's images."""

from dataclasses import replace

import numpy as np

from fedsap_app.common.errors import InputError, PublicError, listing
from fedsap_app.config.privacy import CLASSES_MUST_BE_PUBLIC
from fedsap_app.config.schema import Settings
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.partitioning.partitions import Partition
from fedsap_app.data.sources.catalogue import class_key, spelling
from fedsap_app.data.window import Rendering
from fedsap_app.protocol.events import warn
from fedsap_app.protocol.messages import Request, Task


def public_classes(settings: Settings) -> dict[str, str]:
    data = settings.data
    return {class_key(name, data): spelling(name, data) for name in sorted(data.classes)}


def check_public_classes(request: Request) -> None:
    classes = public_classes(request.settings)
    if not classes or (isinstance(request, Task) and request.classes.keys() != classes.keys()):
        raise PublicError(CLASSES_MUST_BE_PUBLIC)


def public_images(own: Partition, settings: Settings) -> ClientImages:
    """The site's images of the classes that the run lists, under all of those classes."""
    dataset, classes = own.dataset, public_classes(settings)
    if dataset.rendering.window and not dataset.rendering.is_set and not dataset.store:
        warn("Without a set window, each image of over 8 bits is scaled by itself.")
        own = replace(own, dataset=replace(dataset, rendering=Rendering(crop=settings.data.crop)))
    elif dataset.rendering.window and not dataset.rendering.is_set:
        raise InputError(
            "Under privacy.epsilon, no image may change how another is scaled. Set window: "
            "LOW,HIGH in site.yaml, or have the run set data.window."
        )
    keys = {key: class_key(name, settings.data) for key, name in dataset.classes.items()}
    if others := [dataset.classes[key] for key in keys if keys[key] not in classes]:
        warn(f"Left out the classes that the run does not list: {listing(others)}.")
    listed = [number for number, key in enumerate(keys.values()) if key in classes]
    images = ClientImages.of(
        own, np.flatnonzero(np.isin(dataset.labels, listed) & (own.owners == 0))
    )
    return replace(images, classes=classes, labels=[keys[label] for label in images.labels])
