"""Whether a real site's new model replaces the one in use."""

import csv
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fedsap_app.client.site import IMAGES, Site
from fedsap_app.common.names import escaped, fold
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.dataset import SPLITS, TEST, TRAIN, VALIDATION
from fedsap_app.geometry.metrics import clearly_better
from fedsap_app.inference import folder as model_files
from fedsap_app.inference.classifier import Classifier
from fedsap_app.inference.shelf import LATEST, Shelf, Shelved
from fedsap_app.protocol.events import say, warn


def offer(site: Site, shelf: Shelf, classes: dict[str, str]) -> bool:
    """Shelve the run's model, and put it in use unless the present one is clearly better.

    Returns whether it is in use. A closing that is repeated leaves the owner's choice alone.
    """
    present = shelf.in_use
    if not (new := shelf.find(site.model_folder)):
        comparison, keep = _compare(site, shelf, present, classes) if present else ("", False)
        new = shelf.add(site.model_folder, comparison, use=not keep)
    elif not present:
        shelf.promote(new.number)
    if present and shelf.in_use != new:
        warn(
            f"Model {present.number} stays in use, and not the new model {new.number}. "
            f"{new.comparison} To change that: fedsap deploy models FOLDER --promote {new.number}"
        )
    else:
        say(f"Model {new.number} is in use, as {shelf.state / LATEST}. {new.comparison}".rstrip())
    return shelf.in_use == new


def _compare(
    site: Site, shelf: Shelf, present: Shelved, classes: dict[str, str]
) -> tuple[str, bool]:
    """A sentence for the owner, and whether to keep the present model."""
    old = shelf.folder(present.number)
    if not (site.model_folder / model_files.CARD).exists():
        return "It is an encoder without a classifier.", (old / model_files.CARD).exists()
    try:
        images = _unseen(site.images(), old, shelf.state / present.experiment / IMAGES)
        if not images.refs:
            return f"Model {present.number} trained on all of its held-out images.", False
        ours, theirs = (
            _right(site, folder, images, classes) for folder in (site.model_folder, old)
        )
    except Exception as error:  # An earlier model, whatever its state, must not hold up the new.
        return f"It could not be compared with model {present.number}: {error}", False
    text = (
        f"Of {len(ours)} held-out images it names {int(ours.sum())} rightly, and model "
        f"{present.number} names {int(theirs.sum())}."
    )
    return text, clearly_better(theirs, ours)


def _unseen(images: ClientImages, model: Path, its_list: Path) -> ClientImages:
    """The held-out images, without those that `model` trained on, by path or by content."""
    with (model / model_files.IMAGES).open(newline="", encoding="utf-8") as file:
        paths = {row[0] for row in csv.reader(file) if row[2:] == [SPLITS[TRAIN]]}
    contents = set()
    if its_list.exists():
        earlier = ClientImages.read(its_list)
        pairs = zip(earlier.origins, earlier.refs, strict=True)
        contents = {ref for origin, ref in pairs if escaped(origin) in paths}
    return images.subset(
        position
        for position, split in enumerate(images.splits)
        if split in (VALIDATION, TEST)
        and escaped(images.origins[position]) not in paths
        and images.refs[position] not in contents
    )


def _right(site: Site, folder: Path, images: ClientImages, classes: dict[str, str]) -> Tensor:
    trust = site.model_name if site.model_name in site.settings.plugins else None
    classifier, card = Classifier(folder, None, site.device, trust), model_files.read_card(folder)
    as_it_knows = replace(images, rendering=card.rendering, white_level=card.white_level)
    spell = str if card.match_case else fold
    return torch.tensor(
        [
            spell(named) in (spell(classes[key]), spell(images.classes[key]))
            for named, key in zip(classifier._name(as_it_knows), images.labels, strict=True)
        ]
    )
