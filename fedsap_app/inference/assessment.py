"""Scoring a saved model on labelled images."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.names import csv_text, natural_order
from fedsap_app.common.tables import percent, table
from fedsap_app.config.loading import Overrides, load_settings, override
from fedsap_app.data.dataset import SPLIT_WORDS
from fedsap_app.data.sources.catalogue import class_key, spelling
from fedsap_app.data.sources.folders import read_tree
from fedsap_app.data.sources.listings import list_files
from fedsap_app.data.sources.walk import walk
from fedsap_app.geometry.calibration import calibration_error, reliability
from fedsap_app.inference.folder import ModelCard
from fedsap_app.inference.prediction import Prediction

WIDEST_MATRIX = 30
Predict = Callable[[list[Path]], Iterable[Prediction]]


@dataclass(frozen=True)
class Assessment:
    rule: str
    confusion: dict[str, dict[str, int]]  # [true class][predicted class]
    unknown_classes: list[str]  # Not among the model's; their images count as wrong.
    skipped: list[str]
    calibration_error: float = 0.0  # The mean gap between confidence and accuracy, in ten bins.
    outside_window: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()  # On how the source was read.

    @property
    def images(self) -> int:
        return sum(sum(row.values()) for row in self.confusion.values())

    @property
    def accuracy(self) -> float:
        return sum(row.get(name, 0) for name, row in self.confusion.items()) / self.images

    @property
    def recall(self) -> dict[str, float]:
        return {name: row.get(name, 0) / sum(row.values()) for name, row in self.confusion.items()}

    @property
    def balanced_accuracy(self) -> float:
        return fmean(self.recall.values())

    def __str__(self) -> str:
        lines = table(
            [
                ["Rule", self.rule],
                ["Images", self.images],
                ["Accuracy", percent(self.accuracy)],
                ["Balanced accuracy", percent(self.balanced_accuracy)],
                ["Calibration error", percent(self.calibration_error)],
            ]
        )
        predicted = {name for row in self.confusion.values() for name in row}
        names = sorted(predicted | set(self.confusion), key=natural_order)
        columns = names if len(names) <= WIDEST_MATRIX else []
        rows: list[list[object]] = [["Class", "correct", "recall"]]
        rows[0] += [f"({number})" for number in range(1, len(columns) + 1)]
        recall = self.recall
        for number, name in enumerate(names, 1):
            row = self.confusion.get(name, {})
            hits = f"{row.get(name, 0)}/{sum(row.values())}"
            cells = [row.get(other, ".") for other in columns]
            rows.append([f"({number}) {name}", hits, percent(recall.get(name)), *cells])
        legend = "Rows are true classes; numbered columns count the predictions."
        lines += ["", *table(rows), "", legend if columns else "--json gives the confusion matrix."]
        if self.unknown_classes:
            lines.append(f"Unknown to the model, so all wrong: {listing(self.unknown_classes)}.")
        return "\n".join(lines)


def assess(
    card: ModelCard,
    rule: str,
    source: Path,
    split: str | None,
    overrides: Overrides,
    predict: Predict,
) -> Assessment:
    source = source.expanduser().absolute()
    if not source.exists():
        raise InputError(f"There is no {source}. Give a class/image folder or a CSV manifest.")
    if split is not None and split not in SPLIT_WORDS:
        raise InputError(f"Unknown split {split!r}. {suggest(split, SPLIT_WORDS)}")
    stored = {"data.aliases": card.aliases, "data.match-case": card.match_case}
    naming = override(load_settings(None, stored | {"data.classes": card.classes}), overrides).data
    known = {
        class_key(written, naming): name
        for name in card.classes
        for written in (csv_text(name), name)  # The first is how images.csv spells it.
    }
    found = list_files(source, naming)
    if found.is_of_folders and naming.layout == "auto":
        tree = walk(source, naming.exclude)
        found = max(  # The model's class names settle which level of folders holds them.
            (read_tree(tree, layout) for layout in ("class", "site-class")),
            key=lambda each: sum(class_key(e.label, naming) in known for e in each.entries),
        )
    labelled = [entry for entry in found.entries if entry.is_labelled]
    entries = [e for e in labelled if split is None or e.split == SPLIT_WORDS[split]]
    if entries and not any(class_key(entry.label, naming) in known for entry in entries):
        raise InputError(
            f"No class in {source} is one of the model's: {listing(card.classes)}. "
            "Name each folder after its class."
        )
    confusion: dict[str, Counter[str]] = {}
    skipped = list(found.skipped)
    answers, outside = [], []
    for entry, named in zip(entries, predict([e.path for e in entries]), strict=True):
        if named.label is None:
            skipped.append(f"{entry.path}: {named.problem}")
        else:
            truth = known.get(class_key(entry.label, naming), spelling(entry.label, naming))
            confusion.setdefault(truth, Counter())[named.label] += 1
            answers.append((named.confidence, named.label == truth))
            outside += [entry.path] if named.outside_window else []
    if not confusion:
        raise InputError(
            f"{source} holds no readable, labelled {split + ' ' if split else ''}image. Arrange "
            f"them as class/image. {listing(skipped, most=3)}"
        )
    rows = {name: dict(confusion[name]) for name in sorted(confusion, key=natural_order)}
    error = calibration_error(reliability(*torch.tensor(answers).T))
    unknown = [name for name in rows if name not in card.classes]
    return Assessment(rule, rows, unknown, skipped, error, tuple(outside), found.notes)
