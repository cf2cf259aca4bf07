"""Which class names may leave a real site: those that the run lists, or its owner approved.

A folder's name can be a person's, so the images under any other name take no part.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fedsap_app.common.errors import InputError, PublicError, listing
from fedsap_app.config.keys import DataSettings
from fedsap_app.config.schema import CLASSES_MUST_BE_PUBLIC
from fedsap_app.data.names import class_key, spelling
from fedsap_app.data.partitions import Partition
from fedsap_app.data.table import NO_LABEL, NOT_KNOWN, UNLABELLED, ImageTable, rarest_labels
from fedsap_app.data.window import Rendering
from fedsap_app.privacy.policy import ANY, Policy


def spelt_by_key(names: Collection[str], data: DataSettings) -> dict[str, str]:
    return {class_key(name, data): spelling(name, data) for name in sorted(names)}


def allowed_classes(images: ImageTable, data: DataSettings, policy: Policy) -> dict[str, str]:
    """Return the site's classes that may leave, as the run or the owner spells them."""
    approved = images.classes.values() if ANY in policy.classes else policy.classes
    allowed = spelt_by_key(approved, data) | spelt_by_key(data.classes, data)
    held = {class_key(name, data) for name in images.classes.values()}
    return {key: name for key, name in allowed.items() if key in held}


def under_classes(
    own: Partition, classes: dict[str, str], data: DataSettings, keeps_rest: bool = False
) -> tuple[ImageTable, list[str]]:
    """The site's images of `classes`, and the names of its other classes.

    If it `keeps_rest`, those images stay without their labels.
    """
    images = own.table_of(own.rows(0))
    keys = [class_key(name, data) for name in images.classes.values()]
    others = [n for key, n in zip(keys, images.classes.values(), strict=True) if key not in classes]
    is_bare = images.labels == NO_LABEL
    images = replace(images, classes=dict.fromkeys(keys, ""))
    if images.marks is None:
        position = {key: number for number, key in enumerate(classes)}
        labels = np.array([*(position.get(key, NO_LABEL) for key in keys), NO_LABEL])[images.labels]
        marks = None
    else:
        marks = images.targets(list(classes)).astype(np.int8).reshape(len(images), len(classes))
        labels = np.where((marks != NOT_KNOWN).any(1), rarest_labels(marks), NO_LABEL)
    splits = np.where(labels == NO_LABEL, UNLABELLED, images.splits)
    images = replace(images, classes=classes, labels=labels, marks=marks, splits=splits)
    return images.subset(np.flatnonzero((labels != NO_LABEL) | is_bare | keeps_rest)), others


def left_out_note(names: Collection[str]) -> str:
    """Tell the owner, and only them, which classes were left out."""
    return (
        f"Left out the classes that the run does not list: {listing(names)}. If such a name may "
        "leave this site, add it to classes in the site's policy."
    )


def check_public_classes(data: DataSettings, task_classes: Collection[str] | None) -> None:
    """Refuse a noisy run that does not list its classes.

    Under `privacy.epsilon` a site sends every class that the run lists, held or not.
    """
    classes = spelt_by_key(data.classes, data)
    if not classes or (task_classes is not None and set(task_classes) != set(classes)):
        raise PublicError(CLASSES_MUST_BE_PUBLIC)


def scaled_one_by_one(own: Partition, data: DataSettings) -> Partition | None:
    """Scale each deep image by itself, or return None if none affects another's scale."""
    images = own.images
    if not images.rendering.window or images.rendering.is_set:
        return None
    if images.store:
        raise InputError(
            "Under privacy.epsilon, no image may change how another is scaled. Set window: "
            "LOW,HIGH in site.yaml, or have the run set data.window."
        )
    return replace(
        own, images=replace(images, rendering=Rendering(crop=data.crop, channels=data.channels))
    )
