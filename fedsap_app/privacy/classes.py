"""Which class names may leave a real site: those that the run lists, or its owner approved.

A folder's name can be a person's, so the images under any other name take no part.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fedsap_app.common.errors import InputError, PublicError, listing
from fedsap_app.config.privacy import CLASSES_MUST_BE_PUBLIC
from fedsap_app.config.schema import DataSettings
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.dataset import NO_LABEL, UNLABELLED, Dataset
from fedsap_app.data.marks import NOT_KNOWN
from fedsap_app.data.partitioning.partitions import Partition
from fedsap_app.data.sources.catalogue import class_key, spelling
from fedsap_app.data.window import Rendering
from fedsap_app.privacy.policy import ANY, Policy


def spelt_by_key(names: Collection[str], data: DataSettings) -> dict[str, str]:
    return {class_key(name, data): spelling(name, data) for name in sorted(names)}


def allowed_classes(dataset: Dataset, data: DataSettings, policy: Policy) -> dict[str, str]:
    """Of those that the site holds, as the run or the owner spells them."""
    approved = dataset.classes.values() if ANY in policy.classes else policy.classes
    allowed = spelt_by_key(approved, data) | spelt_by_key(data.classes, data)
    held = {class_key(name, data) for name in dataset.classes.values()}
    return {key: name for key, name in allowed.items() if key in held}


def under_classes(
    own: Partition, classes: dict[str, str], data: DataSettings, keeps_rest: bool = False
) -> tuple[ClientImages, list[str]]:
    """The site's images of `classes`, and the names of its other classes.

    If it `keeps_rest`, those images stay without their labels.
    """
    dataset = own.dataset
    keys = {key: class_key(name, data) for key, name in dataset.classes.items()}
    others = [dataset.classes[key] for key in keys if keys[key] not in classes]
    listed = [n for n, key in enumerate(keys.values()) if key in classes]
    is_listed = np.isin(dataset.labels, listed)
    if dataset.marks is not None:
        is_listed = (dataset.marks[:, listed] != NOT_KNOWN).any(1)
    is_kept = is_listed | (dataset.labels == NO_LABEL) | keeps_rest
    rows = np.flatnonzero(is_kept & (own.owners == 0))
    images = ClientImages.of(own, rows)
    # An image with several labels may be filed under one that is not listed.
    labels = [
        (keys[label] if keys[label] in classes else min(classes)) if has_label else ""
        for label, has_label in zip(images.labels, is_listed[rows], strict=True)
    ]
    splits = [s if key else UNLABELLED for key, s in zip(labels, images.splits, strict=True)]
    marks = images.marks and {keys[k]: m for k, m in images.marks.items() if keys[k] in classes}
    return replace(images, classes=classes, labels=labels, splits=splits, marks=marks), others


def left_out_note(names: Collection[str]) -> str:
    """For the owner only."""
    return (
        f"Left out the classes that the run does not list: {listing(names)}. If such a name may "
        "leave this site, add it to classes in the site's policy."
    )


def check_public_classes(data: DataSettings, task_classes: Collection[str] | None) -> None:
    """Under `privacy.epsilon` a site sends every class that the run lists, held or not."""
    classes = spelt_by_key(data.classes, data)
    if not classes or (task_classes is not None and set(task_classes) != set(classes)):
        raise PublicError(CLASSES_MUST_BE_PUBLIC)


def scaled_one_by_one(own: Partition, data: DataSettings) -> Partition | None:
    """Under `privacy.epsilon` no image may change how another is scaled. None if none does."""
    dataset = own.dataset
    if not dataset.rendering.window or dataset.rendering.is_set:
        return None
    if dataset.store:
        raise InputError(
            "Under privacy.epsilon, no image may change how another is scaled. Set window: "
            "LOW,HIGH in site.yaml, or have the run set data.window."
        )
    return replace(
        own, dataset=replace(dataset, rendering=Rendering(crop=data.crop, channels=data.channels))
    )
