"""The files beside the images that name them. Each is used, agrees with the folders, or stops."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import fold
from fedsap_app.config.schema import Columns
from fedsap_app.data.formats.files import split_name
from fedsap_app.data.sources.entries import Listing
from fedsap_app.data.sources.guessing import guess_columns, guess_template, image_column
from fedsap_app.data.sources.locating import Locator, split_of
from fedsap_app.data.sources.manifest import Unclear, open_table
from fedsap_app.data.sources.tables import MAX_BYTES, TABLE_SUFFIXES, Table, read_sidecars

MOST_FILES = 60  # That are looked into, apart from those beside an image of their name.
TEXTS = (*TABLE_SUFFIXES, ".xml", ".yaml", ".yml", ".dat", ".data", ".tab", ".labels", ".ann")
SIDECARS = (".cls", ".txt", ".json", ".xml", ".label", ".lbl", ".class", ".yaml")
CHECKSUMS = re.compile("md5|sha\\d|checksum", re.IGNORECASE)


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
        folder, split = self.table.path.parent, split_of([self.table.path.stem])
        found = ((self.locator.find(r[self.image], folder, split), r) for _, r in self.table.rows)
        return {images[0]: row for images, row in found if len(images) == 1}


class Evidence:
    def __init__(self, locator: Locator) -> None:
        self.locator, self.faults = locator, dict[Path, str]()
        self._mentions: dict[Path, Mention | None] = {}

    @cached_property
    def sidecars(self) -> dict[str, dict[Path, Path]]:
        """By their ending: for each image, the file of its name."""
        found: dict[str, dict[Path, Path]] = defaultdict(dict)
        others = [path for path in self.locator.tree.others if path.suffix.lower() in SIDECARS]
        images = {(p.parent, split_name(p.name)[0]): p for p in self.locator.images if others}
        for path in others:
            if image := images.get((path.parent, split_name(path.stem)[0])):
                found[path.suffix.lower()][image] = path
        return found

    @cached_property
    def files(self) -> list[Path]:
        beside = {path for each in self.sidecars.values() for path in each.values()}
        paths = [
            p for p in self.locator.tree.others if p.suffix.lower() in TEXTS and p not in beside
        ]
        paths.sort(key=lambda p: (p.stem != "metadata", len(p.parts), "train" not in p.name))
        return [path for path in paths if not CHECKSUMS.search(path.name)][:MOST_FILES]

    def mentions(self, among: Sequence[Path] | None = None) -> list[Mention]:
        """Of the files that can be read as tables."""
        for path in (paths := self.files if among is None else among):
            if path not in self._mentions:
                self._mentions[path] = None
                try:
                    table = open_table(path, Columns())
                    is_corrections = table.header == ["path", "sha256", "label"]
                    self._mentions[path] = None if is_corrections else Mention(table, self.locator)
                except (InputError, OSError) as error:
                    self.faults[path] = str(error)
        return [mention for path in paths if (mention := self._mentions[path])]

    def check_labels(self, found: Listing) -> Listing:
        """Stop if a file may label the images otherwise than their folders do."""
        images, by_folder = self.locator.images, {e.path: fold(e.label) for e in found.entries}
        remedy = f"To go by the folders, set data.layout={'site-' * found.guesses_sites}class."
        remedy *= len({entry.label for entry in found.entries}) > 1
        has_classes, open_ones = found.has_classes, []
        for mention in [*self.mentions(), *self._sidecar_mentions()]:
            table, roles = mention.table, mention.roles
            choices = [roles["label"]] if roles["label"] else [[n] for n in roles["candidates"]]
            choices = [each for each in choices if _is_few(table, each)]
            if mention.image is None:
                is_theirs = len(table.rows) == len(images) > 9 and table.has_titles
                is_linked = is_theirs and (not has_classes or guess_template(table, self.locator))
                open_ones += [mention] if choices and is_linked else []
            elif choices and not (
                has_classes and any(_agree(mention, c, by_folder) for c in choices)
            ):
                open_ones.append(mention)
            elif (
                choices
                and roles["site"]
                and not found.guesses_sites
                and len(mention.rows) > len(images) / 2
            ):
                raise Unclear(
                    f"{table.path} also names sites, and data.labels does not name it. {remedy}",
                    [table],
                )
            elif choices and not by_folder.keys() & mention.rows.keys():
                found = found.noting(
                    f"The table {table.path} is not used. Set data.labels for that."
                )
        named = {image for mention in open_ones for image in mention.rows}
        if stopping := [
            m.table
            for m in open_ones
            if 2 * len(named) > len(images) or m.roles["label"] or m.image is None
        ]:
            raise Unclear(
                f"{stopping[0].path} looks like a table of labels, and data.labels does not name "
                f"it. {remedy}".strip(),
                [table for table in stopping if table.header == stopping[0].header],
            )
        for path, fault in self._unread():
            raise InputError(f"{path} may hold the labels, and cannot be used. {fault} {remedy}")
        return found

    def _sidecar_mentions(self) -> Iterator[Mention]:
        for suffix, beside in self.sidecars.items():
            if 2 * len(beside) > len(self.locator.images):
                try:
                    if suffix in (".xml", ".yaml"):
                        raise InputError("Write a table with the columns path and label.")
                    yield Mention(read_sidecars(self.locator.root, beside), self.locator)
                except (InputError, OSError) as error:
                    self.faults[self.locator.root / f"*{suffix}"] = str(error)

    def _unread(self) -> Iterator[tuple[Path, str]]:
        """The files that name most of the images in a form that is no table."""
        unknown = "Write a table with the columns path and label."
        faults = {
            p: unknown for p, m in self._mentions.items() if m and m.image is None
        } | self.faults
        names = Counter(
            path.name.lower().encode(errors="ignore") for path in self.locator.images if faults
        )
        for path, fault in faults.items():
            words: set[bytes] = set()
            with suppress(OSError):
                if path.is_file() and path.stat().st_size <= MAX_BYTES:
                    text = path.read_bytes().replace(b"\0", b"").lower()
                    words = set(re.split(rb"""[\s,;:|"'<>=/\\\[\]{}()]+""", text))
            if path.name[0] == "*" or 2 * sum(names[word] for word in words) > names.total():
                yield path, fault


def _is_few(table: Table, columns: list[int]) -> bool:
    """Captions and checksums are all different."""
    return len({tuple(row[n] for n in columns) for _, row in table.rows}) <= max(
        len(table.rows) / 2, 3
    )


def _agree(mention: Mention, columns: list[int], by_folder: dict[Path, str]) -> bool:
    rows = ((by_folder[image], row) for image, row in mention.rows.items() if image in by_folder)
    pairs = {(label, tuple(fold(row[n]) for n in columns)) for label, row in rows}
    return len(pairs) == len(dict(pairs)) == len({cells for _, cells in pairs})
