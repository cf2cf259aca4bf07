"""Whether a real site's new model replaces the one in use."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedsap_app.classifier import folder as model_files
from fedsap_app.classifier.history import LATEST, ModelHistory, NumberedModel
from fedsap_app.classifier.stored_model import StoredModel
from fedsap_app.classifier.training_images import TrainingImages
from fedsap_app.common.errors import listing
from fedsap_app.common.events import say, warn
from fedsap_app.common.names import fold
from fedsap_app.common.tables import percent
from fedsap_app.config.keys import TargetSettings
from fedsap_app.data.names import aimed_classes
from fedsap_app.data.table import TEST, TRAIN, UNLABELLED, VALIDATION, ImageTable
from fedsap_app.federation.client.site import Site
from fedsap_app.federation.messages import Task
from fedsap_app.prototypes.groups import clearly_better
from fedsap_app.results.folder import IMAGES
from fedsap_app.results.measures import Measures
from fedsap_app.results.migrations.images import read_images
from fedsap_app.results.predictions import Predictions

OTHER = "\n"  # The key of no class.


def offer(site: Site, history: ModelHistory, task: Task) -> bool:
    """Add the run's model, and put it in use unless the present one names classes that it does
    not, or is clearly better. Neither keeps one that has learned from a removed site.

    Returns whether it is in use. A closing that is repeated leaves the owner's choice alone.
    """
    present = history.in_use
    if not (new := history.find(site.model_folder)):
        comparison, keep = "", False
        if present and (gone := present.may_hold(task.removed)):
            comparison = (
                f"Model {present.number} may hold what {listing(gone)} sent before leaving."
            )
        elif present:
            comparison, keep = _compare(site, history, present, task.classes)
        new = history.add(site.model_folder, comparison, not keep, task.sites)
    elif not present:
        history.promote(new.number)
    if present and history.in_use != new:
        warn(
            f"Model {present.number} stays in use, and not the new model {new.number}. "
            f"{new.comparison} To change that: fedsap deploy models FOLDER --promote {new.number}"
        )
    else:
        say(f"Model {new.number} is in use, as {history.state / LATEST}. {new.comparison}".rstrip())
    return history.in_use == new


def _compare(
    site: Site, history: ModelHistory, present: NumberedModel, classes: dict[str, str]
) -> tuple[str, bool]:
    """A sentence for the owner, and whether to keep the present model."""
    old, new = history.folder(present.number), site.model_folder
    if not (new / model_files.CARD).exists():
        return "It is an encoder without a classifier.", (old / model_files.CARD).exists()
    try:
        if lost := _lost_classes(old, new):
            return f"It cannot name {listing(lost)}, and model {present.number} can.", True
        if _purpose(old) != _purpose(new):
            return f"Model {present.number} has another task or target.", False
        if gained := _gained_classes(old, new):
            return f"It names {listing(gained)}, and model {present.number} is not shown to.", False
        if not site.images().has_labels:
            return f"Without labels it cannot be compared with model {present.number}.", False
        images = _unseen(site.images(), old, history.state / present.experiment / IMAGES)
        if not len(images):
            return f"Model {present.number} trained on all of its held-out images.", False
        ours, theirs = (_predictions(site, folder, images, classes) for folder in (new, old))
    except Exception as error:  # An earlier model, whatever its state, must not hold up the new.
        return f"It could not be compared with model {present.number}: {error}", False
    what = "groups" if ours.images else "images"
    what = what if ours.task.is_exclusive else f"labels of {what}"
    text = (
        f"Of {len(ours.right)} held-out {what} it names {int(ours.right.sum())} rightly, and model "
        f"{present.number} names {int(theirs.right.sum())}."
    )
    is_worse = clearly_better(theirs.right, ours.right, ours.truth, ours.decision_groups)
    if not (target := site.settings.target).level:
        return text, is_worse
    aimed = aimed_classes(target, site.settings.data, classes)
    reached = [_reached(each, aimed, target) for each in (ours, theirs)]
    text += " Their {} is {} and {}.".format(target.measure, *map(percent, reached))
    # Whichever misses the target names more cases rightly, so that must not count for it.
    return text, is_worse and reached[1] >= min(reached[0], target.level)


def _purpose(folder: Path) -> tuple[object, ...]:
    readout = model_files.read_card(folder).readout
    return readout.task, readout.pooling is None, readout.target.model_dump(exclude={"normal"})


def _reached(predictions: Predictions, aimed: list[int], target: TargetSettings) -> float:
    mark = int(bool(target.sensitivity))
    cases = predictions.marks[:, aimed] == mark
    return int((predictions.calls[:, aimed][cases] == mark).sum()) / max(int(cases.sum()), 1)


def _gained_classes(old: Path, new: Path) -> list[str]:
    """Those that only the other sites have, so that this site's images cannot speak for them."""
    earlier, later = (model_files.read_card(each).scores.model or Measures() for each in (old, new))
    known = set(map(fold, earlier.named or ()))
    return [
        name
        for name in later.named or ()
        if later.found[name].where == "elsewhere" and fold(name) not in known
    ]


def _lost_classes(old: Path, new: Path) -> list[str]:
    spell = str if all(model_files.read_card(each).match_case for each in (old, new)) else fold
    kept = set(map(spell, model_files.nameable_classes(new)))
    return [name for name in model_files.nameable_classes(old) if spell(name) not in kept]


def _unseen(images: ImageTable, model: Path, its_list: Path) -> ImageTable:
    """The held-out images, without the groups that `model` trained on an image of."""
    seen, contents = TrainingImages.of(model, model_files.read_card(model)), set()
    if its_list.exists():
        earlier = read_images(its_list)
        contents = set(earlier.refs[earlier.rows_in(TRAIN, UNLABELLED)])
    pairs = zip(images.origins, images.refs, strict=True)
    is_trained = [ref in contents or bool(seen and seen.has(Path(at), ref)) for at, ref in pairs]
    rows = images.rows_in(VALIDATION, TEST)
    return images.subset(rows[~np.isin(images.groups[rows], images.groups[is_trained])])


def _predictions(
    site: Site, folder: Path, images: ImageTable, classes: dict[str, str]
) -> Predictions:
    """The model's answers as probabilities of 0 and 1, for this run's classes and one further."""
    trust = site.model_name if site.model_name in site.settings.plugins else None
    model = StoredModel(folder, None, site.device, trust)
    card = model.card
    as_it_knows = replace(images, rendering=card.rendering)
    facts = images.targets([*classes, OTHER]), images.groups, images.units
    found = Predictions.of(
        card.readout, model.of_listed(as_it_knows).scores, *map(torch.tensor, facts)
    )
    spell = str if card.match_case else fold
    place = {
        spell(n): i for i, k in enumerate(classes) for n in (classes[k], images.classes.get(k, k))
    }
    columns = torch.tensor([place.get(spell(name), len(classes)) for name in card.classes])
    calls = card.readout.calls(found.probabilities).float()
    ours = torch.zeros(len(found), len(classes) + 1).index_add_(1, columns, calls)
    return replace(found, probabilities=ours, thresholds={})
