"""Scoring a saved model on labelled images: reading them, and the results of `evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedsap_app.classifier.folder import ModelCard, TrainingImages
from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.names import csv_text, natural_order, percent, table
from fedsap_app.config.keys import DataSettings
from fedsap_app.config.loading import Overrides, load_settings, override
from fedsap_app.data.cache import cache_problem
from fedsap_app.data.names import class_key
from fedsap_app.data.sources.advice import list_files
from fedsap_app.data.sources.entries import Entry, Listing
from fedsap_app.data.sources.listings import Reading
from fedsap_app.data.sources.opening import corrected
from fedsap_app.data.sources.paths import read_tree
from fedsap_app.data.sources.tabulating import OpenedFiles, tabulate
from fedsap_app.data.table import NOT_KNOWN, SPLIT_WORDS, Flags, ImageTable
from fedsap_app.prototypes.metrics import confusion
from fedsap_app.results.measures import Measures
from fedsap_app.results.predictions import Predictions, calibration_error, measure, reliability

WIDEST_MATRIX = 30
ERRORS = {"missed": "Findings missed", "false_alarms": "False alarms"}


@dataclass(frozen=True)
class Labelled:
    images: ImageTable  # A row for each file.
    classes: list[str]  # The model's, and then any others.
    targets: np.ndarray
    trained_on: Flags  # The image itself, a copy of it, or another image of its group.


def read_labelled(
    card: ModelCard,
    source: Path,
    split: str | None,
    overrides: Overrides,
    seen: TrainingImages | None,
) -> Labelled:
    source = source.expanduser().absolute()
    if not source.exists():
        raise InputError(f"There is no {source}. Give a class/image folder or a CSV manifest.")
    if split is not None and split not in SPLIT_WORDS:
        raise InputError(f"Unknown split {split!r}. {suggest(split, SPLIT_WORDS)}")
    data = _as_the_model_reads(card, source, overrides)
    # The first is how images.csv spells it.
    known = {
        class_key(each, data): name for name in card.classes for each in (csv_text(name), name)
    }
    found = _listing(Reading.of(source, data), known)
    labelled = [entry for entry in found.entries if entry.is_labelled]
    wanted = [e for e in labelled if split is None or e.split == SPLIT_WORDS[split]]
    everything, unreadable = _with_training_images(labelled, seen, data)
    skipped = [*found.skipped, *(f"{e.path}: {unreadable[e]}" for e in wanted if e in unreadable)]
    rows = _first_rows(everything, wanted)
    if not rows:
        raise InputError(
            f"{source} holds no readable, labelled {split + ' ' if split else ''}image. Arrange "
            f"them as class/image. {listing(skipped, most=3)}"
        )
    notes = *filter(None, [cache_problem()]), *found.notes
    images = replace(everything.subset(rows), skipped=tuple(skipped), notes=notes)
    classes, targets = _by_the_models_classes(images, card, known, source)
    if card.readout.pooling:
        _check_groups(source, images, targets)
    return Labelled(images, classes, targets, _trained_on(everything, seen)[rows])


def _as_the_model_reads(card: ModelCard, source: Path, overrides: Overrides) -> DataSettings:
    stored = {
        "data.source": str(source),
        "data.classes": card.classes,
        "data.aliases": card.aliases,
        "data.match-case": card.match_case,
        "data.task": card.readout.task,
        "data.channels": card.rendering.channels,
        "data.unit": "group" if card.readout.pooling else "image",
    }
    return override(load_settings(None, stored), overrides).data


def _listing(reading: Reading, known: dict[str, str]) -> Listing:
    found = list_files(reading)
    data = reading.data

    def known_labels(each: Listing) -> int:
        return sum(class_key(entry.label, data) in known for entry in each.entries)

    if found.is_of_folders and data.layout == "auto":
        layouts = "class", "site-class"  # The model's class names settle which it is.
        each = (read_tree(reading.locator, n, by_group=data.unit == "group") for n in layouts)
        found = reading.with_groups(reading.with_splits(max(each, key=known_labels), []))
    return corrected(found, data, reading.locator.root)


def _with_training_images(
    entries: list[Entry], seen: TrainingImages | None, data: DataSettings
) -> tuple[ImageTable, dict[Entry, str]]:
    """Training images that are still in their place join the search for copies and groups."""
    listed = {entry.path for entry in entries}
    trained = [Entry(p) for p in (seen.paths if seen else ()) if p not in listed and p.is_file()]
    files = OpenedFiles.of([*entries, *trained], data.channels)
    return tabulate(files, data), files.unreadable


def _first_rows(images: ImageTable, entries: list[Entry]) -> list[int]:
    """The first frame of each readable file, in the order in which the files were listed."""
    firsts = dict(zip(*np.unique(images.origins, return_index=True), strict=True))
    return [firsts[str(entry.path)] for entry in entries if str(entry.path) in firsts]


def _trained_on(images: ImageTable, seen: TrainingImages | None) -> Flags:
    pairs = zip(images.origins.tolist(), images.refs.tolist(), strict=True)
    is_trained = np.array([bool(seen and seen.has(Path(path), ref)) for path, ref in pairs])
    return np.isin(images.groups, images.groups[is_trained])


def _by_the_models_classes(
    images: ImageTable, card: ModelCard, known: dict[str, str], source: Path
) -> tuple[list[str], np.ndarray]:
    """The model's classes followed by any others that occur, and the targets by those."""
    keys = np.array(list(images.classes))
    if images.marks is None:
        occurring = keys[np.unique(images.labels)].tolist()
    else:
        occurring = keys[(images.marks != NOT_KNOWN).any(0)].tolist()
    if not known.keys() & occurring:
        raise InputError(
            f"No class in {source} is one of the model's: {listing(card.classes)}. "
            "Name each folder after its class."
        )
    names = {known.get(key, images.classes[key]): key for key in occurring}
    classes = [*card.classes, *sorted(names.keys() - {*card.classes}, key=natural_order)]
    return classes, images.targets([names.get(name, f"\n{name}") for name in classes])


def _check_groups(source: Path, images: ImageTable, targets: np.ndarray) -> None:
    units = np.unique(images.units)
    has_frames = any(":" in ref for ref in images.refs)
    if len(images) == len(units) > 1 and not has_frames:
        raise InputError(
            f"This model answers groups, and {source} names none with two images. Give a table "
            "with a group column, or a folder for each group inside its class's."
        )
    pairs = np.unique(np.column_stack([images.units, targets]), axis=0)
    if targets.ndim == 1 and len(pairs) > len(units):
        raise InputError(
            f"This model answers groups, and some in {source} have several labels. Give every "
            "image its group's label, or choose a finer column with data.columns.group."
        )


class Assessment(Measures):
    """The measures of `summary.json`'s `model`, and what else is known of these images."""

    rule: str
    images: int
    recall: dict[str, float]
    confusion: dict[str, dict[str, int]]  # [true class][predicted class]
    calibration_error: float  # The mean gap between confidence and accuracy, in ten bins.
    unknown_classes: list[str]  # Not among the model's; with one label, they count as wrong.
    training_images_left_out: int = 0
    skipped: list[str]
    outside_window: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of_predictions(
        cls, predictions: Predictions, classes: Sequence[str], normal: int | None, **facts: object
    ) -> "Assessment":
        measures = measure(predictions, classes, normal)
        names = sorted(measures.per_class, key=natural_order)
        rows: dict[str, dict[str, int]] = {n: {} for n in names if predictions.task.is_exclusive}
        cells = confusion(predictions.named, predictions.truth, len(classes)) if rows else []
        for true, named, count in cells:
            rows[classes[true]][classes[named]] = count
        figures = {
            "images": measures.test_images,
            "recall": {name: measures.per_class[name].sensitivity for name in names},
            "confusion": rows,
            "calibration_error": calibration_error(reliability(predictions)),
        }
        return cls.model_validate(dict(measures) | figures | facts)

    def __str__(self) -> str:
        cases = self.test_cases or self.test_groups
        groups = f" in {cases} groups" if cases < self.images else ""
        lines = table(
            [
                ["Images", f"{self.images}{groups}"],
                ["Balanced accuracy", self.text("balanced_accuracy")],
                *(
                    [title, self.text(name)]
                    for name, title in ERRORS.items()
                    if self.estimate(name)
                ),
                ["Accuracy", self.text("accuracy")],
                ["Always the commonest class", percent(self.baseline)],
                ["AUROC", self.text("auroc")],
                ["Average precision", self.text("average_precision")],
                ["Calibration error", percent(self.calibration_error)],
            ]
        )
        rows = [["Class", "correct", "sensitivity", "specificity"]]
        for name in self.recall:
            each = self.per_class[name]
            hits = f"{round(self.recall[name] * each.images)}/{each.images}"
            rows.append([name, hits, each.text("sensitivity"), each.text("specificity")])
        lines += ["", *table(rows), "", "In brackets are 95% intervals."]
        lines += ["", *self._matrix()] if self.confusion else []
        if self.unknown_classes:
            fate = "all wrong" if self.confusion else "not scored"
            lines.append(f"Unknown to the model, so {fate}: {listing(self.unknown_classes)}.")
        return "\n".join(lines)

    def _matrix(self) -> list[str]:
        predicted = {name for row in self.confusion.values() for name in row}
        names = sorted(predicted | set(self.confusion), key=natural_order)
        if len(names) > WIDEST_MATRIX:
            return ["--json gives the confusion matrix."]
        numbers = {name: f"({number})" for number, name in enumerate(names, 1)}
        rows: list[list[object]] = [["True class, named as", *numbers.values()]]
        for name, number in numbers.items():
            row = self.confusion.get(name, {})
            rows.append([f"{number} {name}", *(row.get(other, ".") for other in names)])
        return table(rows)
