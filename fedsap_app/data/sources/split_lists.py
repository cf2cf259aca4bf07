"""Official splits that stand in files of their own, such as `test_list.txt`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import fold
from fedsap_app.data.sources.entries import Listing
from fedsap_app.data.sources.mentions import Mention, OtherFiles
from fedsap_app.data.sources.structure import words_of
from fedsap_app.data.table import SPLIT_WORDS, TEST, TRAIN, VALIDATION

Splits = dict[Path, int]


class RivalLists(InputError):
    """`choices` are the sets of files that belong together."""

    def __init__(self, text: str, choices: list[list[Path]]) -> None:
        super().__init__(text)
        self.choices = choices


def splits_named(path: Path) -> set[int]:
    words = words_of(path.stem.lower().replace("trainval", "train_val").replace("list", "_"))
    return {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}


def with_listed_splits(found: Listing, lists: Sequence[Mention], others: OtherFiles) -> Listing:
    """A source that has splits already keeps them."""
    if any(entry.split != TRAIN for entry in found.entries):
        return found
    images = {entry.path for entry in found.entries}
    given = {m.table.path: each for m in lists if images & (each := _splits_in(m, others)).keys()}
    splits = _combined(given)
    if all(splits.get(image, TRAIN) == TRAIN for image in images):
        return found
    entries = [replace(entry, split=splits.get(entry.path, TRAIN)) for entry in found.entries]
    how = f"Splits are from {listing((path.name for path in given), 4)}."
    return replace(found, entries=entries).using(how, *given)


def _combined(given: dict[Path, Splits]) -> Splits:
    """The splits of all lists. `trainval` gives way to the lists of its two parts."""
    splits: Splits = {}
    for path in sorted(given, key=lambda path: len(splits_named(path))):
        is_both = splits_named(path) == {TRAIN, VALIDATION}
        for image, split in given[path].items():
            if splits.setdefault(image, split) != split and not (is_both and splits[image] != TEST):
                raise RivalLists(
                    f"{listing(map(str, given), 3)} put {image.name} in different splits. Name the "
                    "lists to use in data.labels, or leave them out with data.exclude.",
                    list(_families(list(given))),
                )
    return splits


def _splits_in(mention: Mention, others: OtherFiles) -> Splits:
    """By a column of splits, by the file's name, or by 1 for training in `train_test_split`."""
    table, named = mention.table, splits_named(mention.table.path)
    if columns := mention.roles["split"]:
        cells = {image: fold(row[columns[0]]) for image, row in mention.rows.items()}
        if mention.image is None and len(table.header) == 2:
            cells = {image: fold(row[1]) for image, row in _joined(mention, others).items()}
        return {image: SPLIT_WORDS[cell] for image, cell in cells.items() if cell in SPLIT_WORDS}
    if named == {TRAIN, TEST} and {row[-1] for _, row in table.rows} == {"0", "1"}:
        rows = mention.rows or _joined(mention, others)
        return {image: TRAIN if row[-1] == "1" else TEST for image, row in rows.items()}
    is_one = len(named) == 1 or named == {TRAIN, VALIDATION}
    return dict.fromkeys(mention.rows, min(named)) if is_one else {}


def _joined(mention: Mention, others: OtherFiles) -> dict[Path, list[str]]:
    """Its rows begin with ids, which another list gives to the images."""
    rows = {row[0]: row for _, row in mention.table.rows}
    for index in others.mentions():
        if index.image and {row[0] for row in index.rows.values()} == rows.keys():
            return {image: rows[row[0]] for image, row in index.rows.items()}
    return {}


def _families(paths: list[Path]) -> Iterator[list[Path]]:
    """`train1` goes with `test1`."""
    families = defaultdict(list)
    for path in paths:
        families[
            path.parent, path.suffix, *(w for w in words_of(path.stem) if w not in SPLIT_WORDS)
        ].append(path)
    return (families[key] for key in sorted(families))
