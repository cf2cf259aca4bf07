"""The tables that lie among the images, and which images each of them names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.config.keys import Columns
from fedsap_app.data.formats.files import split_name
from fedsap_app.data.sources.columns import Locator, guess_columns, image_column, split_of
from fedsap_app.data.sources.manifest import open_table
from fedsap_app.data.sources.masks import original_of, stem_of
from fedsap_app.data.sources.tables import TABLE_SUFFIXES, Table

MOST_FILES = 60  # That are looked into, apart from those that pair with an image.
TEXTS = (*TABLE_SUFFIXES, ".xml", ".yaml", ".yml", ".dat", ".data", ".tab", ".labels", ".ann")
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


class OtherFiles:
    """The files of a source that are no images."""

    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self.faults: dict[Path, str] = {}  # Why a file that was tried is no table.
        self._mentions: dict[Path, Mention | None] = {}

    @cached_property
    def paired(self) -> dict[str, dict[Path, Path]]:
        """By their ending: for each image, the file of its name, beside it or in another folder."""
        others, by_stem = self.locator.tree.others, defaultdict(list)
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
        """Those that may be tables, the likelier first."""
        paired = {path for each in self.paired.values() if len(each) > 1 for path in each.values()}
        texts = (path for path in self.locator.tree.others if path.suffix.lower() in TEXTS)
        paths = [path for path in texts if not (path in paired or CHECKSUMS.search(path.name))]
        paths.sort(key=lambda p: (p.stem != "metadata", len(p.parts), "train" not in p.name))
        return paths[:MOST_FILES]

    def mentions(self, among: Sequence[Path] | None = None) -> list[Mention]:
        """One for each of the files that can be read as a table."""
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
