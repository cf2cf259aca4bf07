"""Checking that a reading by folders explains everything else in the source.

Whatever pairs with the images or names them may hold the true labels. It has to agree with the
folders, or else the command stops and asks.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import fold
from fedsap_app.config.keys import Columns
from fedsap_app.data.formats.files import RAW_SUFFIXES, split_name
from fedsap_app.data.sources.columns import (
    Locator,
    guess_columns,
    guess_template,
    image_column,
    split_of,
)
from fedsap_app.data.sources.entries import Listing
from fedsap_app.data.sources.manifest import Unclear, open_table
from fedsap_app.data.sources.masks import (
    look_like_masks,
    names_masks,
    original_of,
    stem_of,
    words_of,
)
from fedsap_app.data.sources.tables import MAX_BYTES, TABLE_SUFFIXES, Table, read_sidecars
from fedsap_app.data.table import SPLIT_WORDS

MOST_FILES = 60  # That are looked into, apart from those that pair with an image.
TEXTS = (*TABLE_SUFFIXES, ".xml", ".yaml", ".yml", ".dat", ".data", ".tab", ".labels", ".ann")
CHECKSUMS = re.compile("md5|sha\\d|checksum", re.IGNORECASE)
WRITE_A_TABLE = "Write a table with the columns path and label, and name it in data.labels."
# Cameras, editors and maps keep these beside an image. They say nothing of its class.
COMPANIONS = {*RAW_SUFFIXES, ".xmp", ".aae", ".thm", ".mov", ".pp3", ".dop", ".md5", ".sha256"}


@dataclass(frozen=True)
class Mention:
    """A table, and the images that it names."""

    table: Table
    locator: Locator

    @cached_property
    def image(self) -> int | None:
        return image_column(self.table, self.locator)

    @cached_property
    def roles(self) -> dict[str, list[int]]:
        return guess_columns(self.table, self.image)

    @cached_property
    def rows(self) -> dict[Path, list[str]]:
        if self.image is None:
            return {}
        folder = self.table.path.parent
        split = split_of([self.table.path.stem])
        found = ((self.locator.find(r[self.image], folder, split), r) for _, r in self.table.rows)
        return {images[0]: row for images, row in found if len(images) == 1}


class OtherFiles:
    """The files of a source that are no images."""

    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self.faults: dict[Path, str] = {}  # Why a file that was tried is no table.
        self._mentions: dict[Path, Mention | None] = {}

    @cached_property
    def paired(self) -> dict[str, dict[Path, Path]]:
        """The file of each image's name, beside it or elsewhere, by the files' ending."""
        others = self.locator.tree.others
        by_stem = defaultdict(list)
        for image in self.locator.images if others else ():
            by_stem[stem_of(image)].append(image)
        found: dict[str, dict[Path, Path]] = defaultdict(dict)
        for path in others:
            stem = split_name(path.stem)[0]
            if images := by_stem.get(stem) or by_stem.get(original_of(stem)):
                nearest = max(images, key=lambda image: _nearness(image, path))
                found[path.suffix.lower()][nearest] = path
        return found

    @cached_property
    def files(self) -> list[Path]:
        """The files that may be tables, the likelier first."""
        paired = {path for each in self.paired.values() if len(each) > 1 for path in each.values()}
        texts = (path for path in self.locator.tree.others if path.suffix.lower() in TEXTS)
        paths = [path for path in texts if not (path in paired or CHECKSUMS.search(path.name))]
        paths.sort(key=lambda p: (p.stem != "metadata", len(p.parts), "train" not in p.name))
        return paths[:MOST_FILES]

    def mentions(self, among: Sequence[Path] | None = None) -> list[Mention]:
        """Return a mention for each of the files that can be read as a table."""
        for path in (paths := self.files if among is None else among):
            if path not in self._mentions:
                self._mentions[path] = self._mention(path)
        return [mention for path in paths if (mention := self._mentions[path])]

    def _mention(self, path: Path) -> Mention | None:
        try:
            table = open_table(path, Columns())
        except (InputError, OSError) as error:
            self.faults[path] = str(error)
            return None
        is_corrections = table.header == ["path", "sha256", "label"]
        return None if is_corrections else Mention(table, self.locator)


def _nearness(image: Path, other: Path) -> tuple[int, int]:
    shared = set(image.parts[:-1]) & set(other.parts[:-1])
    return len(shared), -len(image.parts)


COMPANIONS |= {".tfw", ".jgw", ".pgw", ".wld", ".prj", ".ovr"}
ARRAYS = (".mat", ".npy", ".npz", ".h5", ".hdf5", ".pkl", ".pickle", ".pt", ".pth", ".rds", ".bin")
ABOUT_LABELS = re.compile(r"label|anno|target|truth|class|\bgt\b|\by\b")
SAMPLED_FILES, SAMPLED_BYTES, FEWEST_MIRRORED, MOST_FOLDERS = 300, 20_000, 10, 200
WORDS = re.compile(rb"""[^\s,;:|"'<>=/\\\[\]{}()]+""")
Labels = Mapping[Path, str]  # Each image's, by its folder.


def account_for_files(found: Listing, others: OtherFiles) -> Listing:
    """Raise `InputError` unless the folders are the only reading that the files allow."""
    labels = {entry.path: fold(entry.label) for entry in found.entries}
    remedy = ""
    if len(set(labels.values()) - SPLIT_WORDS.keys()) > 1:
        layout = "site-class" if found.guesses_sites else "class"
        remedy = f" To go by the folders, set data.layout={layout}."
    for ending, paired in others.paired.items():
        if _may_hold_labels(ending, paired, labels, found.has_classes):
            raise _about_paired(others, ending, remedy)
    found = _check_tables(found, others, labels, remedy)
    for path, fault in _unread_labels(others, has_classes=bool(remedy)).items():
        raise InputError(
            f"{path} may hold the labels, and cannot be used. {fault}{remedy} To do without it, "
            f"set data.exclude={path.name}"
        )
    if found.has_classes:
        _check_paired_folders(labels, remedy)
    return found


def _lie_among_masks(paths: Iterable[Path]) -> bool:
    folders = {name for path in paths for name in path.parts[-3:-1]}
    return any(names_masks(name) and "label" not in fold(name) for name in folders)


def _may_hold_labels(
    ending: str, paired: Mapping[Path, Path], labels: Labels, has_classes: bool
) -> bool:
    """Whether the files that pair with the images say something that their folders do not."""
    if ending in COMPANIONS or 10 * len(paired) < len(labels) or len(paired) < 2:
        return False
    images = [image for image in paired if image in labels]
    sample = images[:: len(images) // SAMPLED_FILES + 1]
    contents = {image: _start_of(paired[image]) for image in sample}
    if any(b"\0" in content for content in contents.values()):
        return not _lie_among_masks(paired.values())
    words = {image: set(WORDS.findall(content.lower())) for image, content in contents.items()}
    shares = Counter(word for each in words.values() for word in each)
    telling = {
        word for word, n in shares.items() if max(2, len(words) / 50) <= n < 0.9 * len(words)
    }
    return bool(telling) and not (has_classes and _words_name_folders(words, telling, labels))


def _start_of(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(SAMPLED_BYTES)
    return b""


def _words_name_folders(
    words: Mapping[Path, set[bytes]], telling: set[bytes], labels: Labels
) -> bool:
    """Whether most classes have a word that is in their own files and in few others."""
    sizes = Counter(labels[image] for image in words)
    totals = Counter[bytes]()
    counts: dict[str, Counter[bytes]] = defaultdict(Counter)
    for image, own in words.items():
        counts[labels[image]].update(own & telling)
        totals.update(own & telling)
    named = sum(
        size
        for label, size in sizes.items()
        if any(n >= 0.8 * max(size, totals[word]) for word, n in counts[label].items())
    )
    return 2 * named > len(words)


def _about_paired(others: OtherFiles, ending: str, remedy: str) -> InputError:
    paired = others.paired[ending]
    root = others.locator.root
    image, example = next(iter(paired.items()))
    text = (
        f"In {root}, {len(paired)} *{ending} files pair with the images, as "
        f"{example.relative_to(root)} with {image.relative_to(root)}. They may hold the labels."
    )
    with suppress(InputError, OSError):
        table = read_sidecars(root, paired)
        roles = Mention(table, others.locator).roles
        columns = roles["label"] or roles["candidates"]
        has_boxes = any(
            re.search(r"\d\s+-?\d*\.\d", row[n]) for n in columns for _, row in table.rows
        )
        if any(_is_few(table, [n]) for n in columns) and not has_boxes:
            return Unclear(text + remedy, [table])
    return InputError(
        f"{text} {WRITE_A_TABLE}{remedy} To do without them, set 'data.exclude=*{ending}'"
    )


def _check_tables(found: Listing, others: OtherFiles, labels: Labels, remedy: str) -> Listing:
    """Stop if a table may label the images otherwise than their folders do."""
    images = others.locator.images
    rivals = []
    for mention in others.mentions():
        table = mention.table
        choices = _label_columns(mention)
        if not choices:
            continue
        if _is_rival(mention, choices, labels, found.has_classes):
            rivals.append(mention)
        elif (
            mention.roles["site"]
            and not found.guesses_sites
            and 2 * len(mention.rows) > len(images)
        ):
            text = f"{table.path} also names sites, and data.labels does not name it."
            raise Unclear(text + remedy, [table])
        elif mention.image is not None and not labels.keys() & mention.rows.keys():
            found = found.noting(f"The table {table.path} is not used. Set data.labels for that.")
    name_most = 2 * len({image for mention in rivals for image in mention.rows}) > len(images)
    if tables := [m.table for m in rivals if name_most or m.roles["label"] or m.image is None]:
        text = f"{tables[0].path} looks like a table of labels, and data.labels does not name it."
        raise Unclear(text + remedy, [t for t in tables if t.header == tables[0].header])
    return found


def _label_columns(mention: Mention) -> list[list[int]]:
    """Return each choice of columns that could hold the labels."""
    roles = mention.roles
    choices = [roles["label"]] if roles["label"] else [[n] for n in roles["candidates"]]
    return [columns for columns in choices if _is_few(mention.table, columns)]


def _is_few(table: Table, columns: list[int]) -> bool:
    """Whether the columns have few values. Captions and checksums are all different."""
    values = {tuple(row[n] for n in columns) for _, row in table.rows}
    return len(values) <= max(len(table.rows) / 2, 3)


def _is_rival(
    mention: Mention, choices: list[list[int]], labels: Labels, has_classes: bool
) -> bool:
    table = mention.table
    locator = mention.locator
    if mention.image is not None:
        return not (has_classes and any(_agree(mention, each, labels) for each in choices))
    has_a_row_each = len(table.rows) == len(locator.images) > 9 and table.has_titles
    return has_a_row_each and not (has_classes and guess_template(table, locator) is None)


def _agree(mention: Mention, columns: list[int], labels: Labels) -> bool:
    rows = ((labels[image], row) for image, row in mention.rows.items() if image in labels)
    pairs = {(label, tuple(fold(row[n]) for n in columns)) for label, row in rows}
    return len(pairs) == len(dict(pairs)) == len({cells for _, cells in pairs})


def _unread_labels(others: OtherFiles, has_classes: bool) -> dict[Path, str]:
    """The files that are no table of ours, yet name most images or are called labels."""
    faults = {m.table.path: WRITE_A_TABLE for m in others.mentions() if m.image is None}
    faults |= others.faults
    images = others.locator.images if faults else []
    names = Counter(path.name.lower().encode(errors="ignore") for path in images)
    unread = {p: why for p, why in faults.items() if 2 * _count_named(p, names) > len(images)}
    paired = {path for each in others.paired.values() for path in each.values()}
    for path in others.locator.tree.others.keys() - paired:
        if ABOUT_LABELS.search(" ".join(words_of(path.stem))) and (
            path.suffix.lower() in ARRAYS or (path in faults and not has_classes)
        ):
            unread.setdefault(path, WRITE_A_TABLE)
    return dict(sorted(unread.items()))


def _count_named(path: Path, names: Counter[bytes]) -> int:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            words = set(WORDS.findall(path.read_bytes().replace(b"\0", b"").lower()))
            return sum(names[word] for word in words)
    return 0


def _check_paired_folders(labels: Labels, remedy: str) -> None:
    """Stop at two class folders with the same file names, unless those are running numbers."""
    folders: dict[Path, dict[str, Path]] = defaultdict(dict)
    for image in labels:
        folders[image.parent][stem_of(image)] = image
    first_with: dict[frozenset[str], dict[str, Path]] = {}
    for own in list(folders.values())[:MOST_FOLDERS]:
        first = first_with.setdefault(frozenset(own), own)
        one = min(own.values())
        other = min(first.values())
        if len(own) < FEWEST_MIRRORED or labels[one] == labels[other]:
            continue
        pairs = [(own[stem], first[stem]) for stem in own]
        if (
            look_like_masks(pairs)
            or look_like_masks([(b, a) for a, b in pairs])
            or not _count_up(own)
        ):
            raise InputError(
                f"The images in {one.parent} pair by name with those in {other.parent}, so one may "
                f"hold masks or another form of the other. Leave it out with data.exclude.{remedy}"
            )


def _count_up(stems: Mapping[str, Path]) -> bool:
    numbers = [int(found[-1]) for stem in stems if (found := re.findall(r"[0-9]{1,18}", stem))]
    return len(numbers) == len(stems) and max(numbers) - min(numbers) < 2 * len(numbers)
