"""Finding the images that a user gives, and naming them with a client's saved model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.classifier.assessment import Assessment, read_labelled
from fedsap_app.classifier.folder import IMAGES, TrainingImages
from fedsap_app.classifier.stored_model import StoredModel, export_onnx
from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import printable
from fedsap_app.config.keys import Columns
from fedsap_app.config.loading import Overrides
from fedsap_app.data.name_groups import NamePart, names_repeat
from fedsap_app.data.sources.accounting import OtherFiles
from fedsap_app.data.sources.columns import Locator, with_groups
from fedsap_app.data.sources.entries import Entry, Listing, Tree, walk
from fedsap_app.data.sources.manifest import open_table
from fedsap_app.data.sources.tables import SEVERAL, TABLE_SUFFIXES, Table
from fedsap_app.data.sources.tabulating import OpenedFiles
from fedsap_app.data.window import as_text
from fedsap_app.prototypes.rules import KEPT
from fedsap_app.results.predictions import Predictions
from fedsap_app.training.site_classifier import Readout


@dataclass
class FoundImages:
    files: list[Path]
    groups: list[str]  # Each file's, if groups were asked for.
    others: dict[Path, str]  # Why each is no image.


def find_images(
    paths: Iterable[str | Path], readout: Readout, channels: tuple[int, ...]
) -> FoundImages:
    """Find the image files among `paths`, and their groups if the model answers groups."""
    by_group = readout.pooling is not None
    entries, others = find_entries(paths, by_group, readout.group_column)
    groups = _named(entries, readout, channels) if by_group else []
    return FoundImages([entry.path for entry in entries], groups, others)


def find_entries(
    paths: Iterable[str | Path], by_group: bool, column: str | None
) -> tuple[list[Entry], dict[Path, str]]:
    """List the images with the groups that tables give them, and the files that are no images."""
    entries: list[Entry] = []
    others: dict[Path, str] = {}
    for path in map(Path, paths):
        if not (path.is_symlink() or path.exists()):
            raise InputError(f"There is no {path.absolute()}. Give image files or folders.")
        if by_group and path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
            entries += _listed_in(open_table(path, Columns()), column)
            continue
        tree = walk(path) if path.is_dir() else Tree(path, [path])
        if not tree.images:
            raise InputError(
                f"{path.absolute()} holds no image. {listing(tree.skipped, 1)}".strip()
            )
        locator = Locator(path, tree=tree)
        tables = [mention.table for mention in OtherFiles(locator).mentions()] if by_group else []
        grouped = _from_tables(tree.images, tables, locator, column)
        used = {table.path for table in tables if any(entry.group for entry in grouped)}
        entries += grouped
        others |= {other: why for other, why in tree.others.items() if other not in used}
    return entries, others


def _listed_in(table: Table, column: str | None) -> list[Entry]:
    locator = Locator(table.path.parent)
    entries = _from_tables(locator.images, [table], locator, column)
    if not (listed := [entry for entry in entries if entry.group]):
        raise InputError(
            f"{table.path} gives no image in {locator.root.absolute()} a group. It needs a column "
            f"of file names, and one named {column or 'group'}."
        )
    return listed


def _from_tables(
    files: list[Path], tables: list[Table], locator: Locator, column: str | None
) -> list[Entry]:
    def has(name: str | None) -> bool:
        return bool(name and any(table.column(name) is not None for table in tables))

    bare = Listing([Entry(path, "") for path in files], [], "")
    entries = with_groups(bare, tables, locator, column if has(column) else None).entries
    if not (has("site") and any(entry.group for entry in entries)):
        return entries
    sites = [entry.group for entry in with_groups(bare, tables, locator, "site").entries]
    return [  # A name holds within its site.
        replace(entry, group=f"{site}/{entry.group}")
        if entry.group and len(set(sites)) > 1
        else entry
        for entry, site in zip(entries, sites, strict=True)
    ]


def _named(entries: list[Entry], readout: Readout, channels: tuple[int, ...]) -> list[str]:
    """Name each entry's group.

    A group is what a table says, or else a DICOM patient or a file of frames, or else what the
    file's name says, as in training, or else a folder. A patient is named after one of their files,
    so that no id is printed.
    """
    files = OpenedFiles.of([entry for entry in entries if not entry.group], channels)
    inside = dict(zip(files.entries, files.group_names()[0], strict=True))
    first_with: dict[str, str] = {}
    groups = {}
    by_folder = defaultdict(list)
    for entry in entries:
        if entry.group:
            groups[entry] = entry.group
        elif inside.get(entry):
            groups[entry] = first_with.setdefault(inside[entry], str(entry.path))
        else:
            by_folder[entry.path.parent].append(entry)
    for folder, own in by_folder.items():
        names = _groups_in(folder, [entry.path for entry in own], readout)
        groups |= dict(zip(own, names, strict=True))
    return [groups[entry] for entry in entries]


def _groups_in(folder: Path, files: list[Path], readout: Readout) -> list[str]:
    """Name the group of each of a folder's files.

    Raises `InputError` if the folder seems to hold several groups that cannot be told apart.
    """
    if readout.group_in_name:
        names = [NamePart(*readout.group_in_name).of(path) for path in files]
        if all(names) and 1 < len(set(names)) < len(names):
            return [str(folder / name) for name in names]
    if (readout.largest_group and len(files) > 2 * readout.largest_group) or names_repeat(files):
        raise InputError(
            f"This model gives one answer for a group, and the {len(files)} images in "
            f"{folder.absolute()} seem to be several. Put each group in a folder of its own, or "
            "give a table with the columns path and group."
        )
    return [str(folder)] * len(files)


@dataclass(frozen=True)
class Prediction:
    """The answer for one image, or for one group.

    For a file that cannot be read, `label` and `confidence` are None and `problem` says why.
    `distance` is to the nearest known class, and `unknown` says that it is past the model's
    threshold. `ranking` holds the `top` likeliest classes, each with its confidence.
    `outside_window` marks an image of over 8 bits on another scale than the training images.

    With several labels, `labels` are those that are present, `label` joins them with `|`, and
    `confidence` is that of the least certain label. For a `group`, `path` is the one of its
    `images` that decided.
    """

    path: Path
    label: str | None
    confidence: float | None
    problem: str | None = None
    distance: float | None = None
    unknown: bool = False
    ranking: tuple[tuple[str, float], ...] = ()
    outside_window: bool = False
    probabilities: tuple[float, ...] = ()  # In the order of the classifier's `classes`.
    labels: tuple[str, ...] = ()
    group: str | None = None
    images: int = 1
    frame: int | None = None  # From 1, in a file with several.


def unknown_note(unknown: int, total: int) -> str:
    """Say how many images are unknown, and whether that is unusual.

    The threshold is itself an estimate, so a share must be clearly above what it allows.
    """
    from scipy.stats import binom

    text = f"{unknown} of {total} images are far from every known class"
    usual = 1 - KEPT
    if unknown > 1.5 * usual * total and binom.sf(unknown - 1, total, usual) < 0.01:
        return (
            f"{text}. That is {unknown / total:.0%}, where about {usual:.0%} is usual, so the "
            "images may have changed, and `fedsap drift` can test that. "
            "Add --reject to leave their labels empty."
        )
    return f"{text}, as about 1 in 20 known images is. Add --reject to leave their labels empty."


class Classifier:
    """The classifier in `RUN/clients/ID`, which is the one that the run's figures describe.

    `rule` takes another of a paper's rules instead: `head`, `prototype` or `all-classes`. `trust`
    repeats the import path of a user's own architecture, which is called only if it is given.
    With `classes` (a list, or a text like "A,B") it chooses among those only.
    Raises `InputError` if `folder` is no model, or is damaged.

        [each.label for each in Classifier("runs/first/clients/north").predict("new-photos")]
    """

    def __init__(
        self,
        folder: str | Path,
        rule: str | None = None,
        device: str = "auto",
        trust: str | None = None,
        classes: str | Sequence[str] = (),
    ) -> None:
        self._model = model = StoredModel(folder, rule, device, trust, classes)
        self._card = model.card
        self._readout = model.readout
        self._task = model.task
        self.classes = list(model.card.classes)
        self.rule = model.classifier.rule.replace("_", "-")
        self.calibrated = model.card.temperatures[model.classifier.rule] is not None
        self.threshold = model.card.unknown_beyond  # None if the model cannot tell unknown images.
        # The probability from which a class is named, where a target has set one.
        self.class_thresholds = {self.classes[n]: p for n, p in model.readout.thresholds.items()}
        self.answers_groups = model.readout.pooling is not None

    def predict(self, *paths: str | Path, reject: bool = False, top: int = 1) -> list[Prediction]:
        """Return a prediction for each file or frame, also for those anywhere below a folder.

        With `reject`, an image of no known class has the label None. A model that
        `answers_groups` gives one for each group, and also takes a table that names the groups.
        """
        if reject:
            self._check_can_reject()
        self._check_top(top)
        found = find_images(paths, self._readout, self._card.rendering.channels)
        scored = self._model.of_files(found.files)
        names = found.groups or [""] * len(found.files)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        groups = torch.tensor([numbers[names[row]] for row in scored.rows])
        shares, deciding, places = self._readout.answers(scored.outputs.scores, groups)
        named = {
            (n, 0): Prediction(found.files[n], None, None, why)
            for n, why in scored.problems.items()
        }
        each = shares, self._readout.calls(shares), deciding.tolist(), places.bincount().tolist()
        for probabilities, calls, image, size in zip(*each, strict=True):
            row = scored.rows[image]
            ranking = self._ranking(probabilities, calls)[:top]
            far = (
                None
                if self._model.pipeline.centres is None
                else float(scored.outputs.distances[image])
            )
            unknown = far is not None and self.threshold is not None and far > self.threshold
            is_rejected = reject and unknown
            named[row, image] = Prediction(
                found.files[row],
                label=None if is_rejected else ranking[0][0],
                confidence=ranking[0][1],
                distance=far,
                unknown=unknown,
                ranking=ranking,
                outside_window=scored.outside_window[image],
                probabilities=tuple(probabilities.tolist()),
                labels=() if is_rejected else tuple(compress(self.classes, calls)),
                group=names[row] or None,
                images=size,
                frame=scored.frames[image],
            )
        others = [Prediction(path, None, None, reason) for path, reason in found.others.items()]
        return [named[row] for row in sorted(named)] + others

    def probabilities(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Class probabilities [images, classes] for 8-bit arrays, H×W or H×W×3, of any size.

        A model that `answers_groups` takes them as one group, and gives one row.
        """
        scores = self._model.of_arrays(images).scores
        return self._readout.answers(scores, torch.zeros(len(scores))).probabilities.numpy()

    def distances(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Return each array's distance to the nearest known class, to compare with `threshold`."""
        self._check_can_reject()
        return self._model.of_arrays(images).distances.numpy()

    def evaluate(
        self,
        source: str | Path,
        split: str | None = None,
        overrides: Overrides = (),
        include_training: bool = False,
    ) -> Assessment:
        """Score a labelled folder or a table: all of it, or one of its splits.

        `overrides` say how to read it, as for a run: `data.labels`, `data.columns.*` and so on.
        The images that the model trained on, their copies and the rest of their groups are left
        out unless `include_training` is set. Raises `InputError` if no image is left.
        """
        seen = TrainingImages.of(self._model.folder, self._card)
        found = read_labelled(self._card, Path(source), split, overrides, seen)
        rows = np.flatnonzero(include_training | ~found.trained_on)
        if not len(rows):
            raise InputError(
                f"The model trained on every image in {Path(source).absolute()}, on a copy or on "
                "its group. Give other images, or add --include-training to score them anyway."
            )
        images = found.images
        paths = list(map(Path, found.images.origins))
        scored = self._model.of_files([paths[row] for row in rows])
        skipped = [f"{paths[rows[n]]}: {why}" for n, why in scored.problems.items()]
        rows = rows[scored.rows]
        trained = int(found.trained_on.sum())
        targets, groups, units = (
            torch.from_numpy(each[rows]).long()
            for each in (found.targets, images.groups, images.units)
        )
        classes = found.classes
        known = len(self.classes)
        is_there = (self._task.marks(targets, len(classes)) == 1).any(0)
        unknown = list(compress(classes[known:], is_there[known:]))
        if not self._task.is_exclusive:
            classes = self.classes
            targets = targets[:, :known]
        predictions = Predictions.of(self._readout, scored.outputs.scores, targets, groups, units)
        shares = F.pad(predictions.probabilities, (0, len(classes) - known))
        return Assessment.of_predictions(
            replace(predictions, probabilities=shares),
            classes,
            self._readout.normal,
            rule=self.rule,
            unknown_classes=unknown,
            training_images_left_out=0 if include_training else trained,
            skipped=[*images.skipped, *skipped],
            outside_window=[paths[row] for row in compress(rows, scored.outside_window)],
            notes=(*images.notes, *self._about_training(seen, trained, include_training)),
        )

    def _about_training(self, seen: TrainingImages | None, count: int, included: bool) -> list[str]:
        if seen is None:
            return [f"The model's {IMAGES} is not here, so any training images were scored too."]
        what = f"{count} images that the model trained on, or their copies or groups"
        notes = []
        if count and included:
            notes.append(f"These figures are flattered by {what}.")
        elif count:
            notes.append(f"Left out {what}. --include-training scores them too.")
        if seen.lacks_other_sites:
            notes.append(
                "This model is not in its run's folder, so any training images of the run's other "
                "sites were scored too, and flatter it."
            )
        return notes

    def window_note(self, outside: Sequence[Path]) -> list[str]:
        """What to tell the user about these images, which are outside the window."""
        window = self._card.rendering.window
        cause = (
            f"lie outside this model's window, {as_text(window)}, or fill almost none of it"
            if window
            else "have a depth that this model was not trained on"
        )
        note = (
            f"{len(outside)} images {cause}, so their labels may be wrong: "
            f"{listing(map(str, outside), 3)}. Convert them to the training images' scale."
        )
        return [printable(note)] if outside else []

    def export_onnx(self, path: str | Path) -> None:
        """Write one ONNX file with the class names and the preprocessing in its metadata."""
        export_onnx(
            self._model.pipeline,
            self._card,
            self.rule,
            Path(path),
            self._model.device,
        )

    def _ranking(self, shares: Tensor, calls: Tensor) -> tuple[tuple[str, float], ...]:
        if not self._task.is_exclusive:
            sure = float(torch.where(calls, shares, 1 - shares).min())
            return ((SEVERAL.join(compress(self.classes, calls)), sure),)
        order = shares.masked_fill(calls, 2).argsort(descending=True, stable=True).tolist()
        return tuple(zip((self.classes[n] for n in order), shares[order].tolist(), strict=True))

    def _check_top(self, top: int) -> None:
        if top > 1 and not self._task.is_exclusive:
            raise InputError("A model with several labels has no top few. Use --probabilities.")
        if not 1 <= top <= len(self.classes):
            raise InputError(f"Cannot list the top {top}. Give 1 to {len(self.classes)} classes.")

    def _check_can_reject(self) -> None:
        if self.threshold is None:
            raise InputError(
                "This model cannot reject unknown images, since it has no threshold for them. "
                "`fedsap resume RUN` writes it anew, with one if its site has enough images."
            )
