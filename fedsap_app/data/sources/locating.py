"""Finding the image that a table's cell means: a path, a file name or a bare id."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from pathlib import Path

from fedsap_app.common.names import fold, unescaped
from fedsap_app.data.formats.files import split_name
from fedsap_app.data.names import whole_number
from fedsap_app.data.sources.masks import Masks, find_masks
from fedsap_app.data.sources.structure import named_split, without_structure
from fedsap_app.data.sources.walk import Tree, walk
from fedsap_app.data.table import SPLIT_WORDS, TRAIN

Key = tuple[str, ...]
MOST_RIVALS = 200  # Beyond that a cell is ambiguous, without a look at each.


class Locator:
    def __init__(self, root: Path, exclude: Sequence[str] = (), tree: Tree | None = None) -> None:
        self.root, self.exclude, self._tree = root, exclude, tree
        self._indexes: dict[bool, dict[Key, list[Path]]] = {}

    @cached_property
    def tree(self) -> Tree:
        return self._tree or walk(self.root, self.exclude)

    @cached_property
    def masks(self) -> Masks:
        return find_masks(self.tree)

    @cached_property
    def images(self) -> list[Path]:
        masks = self.masks.files
        return (
            [path for path in self.tree.images if path not in masks] if masks else self.tree.images
        )

    @cached_property
    def splits(self) -> dict[Path, int]:
        """Of the folders in `train/`, `test_images/` and the like, if one is for training."""
        found = {}
        for parts, plain in without_structure({*map(self.tree.folders_of, self.images)}).items():
            if splits := [SPLIT_WORDS[name] for name in map(fold, plain) if name in SPLIT_WORDS]:
                found[self.root.joinpath(*parts)] = splits[0]
        return found if TRAIN in found.values() else {}

    def exact(self, written: str, folder: Path) -> Path | None:
        """Allows for Windows' backslashes, and for macOS storing accents apart from letters."""
        text = written.replace("\\", "/")
        forms = (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
        for spelling in dict.fromkeys((written, unescaped(written), text, *forms)):
            for base in dict.fromkeys((folder, self.root)):
                if os.path.isfile(path := base / spelling):  # noqa: PTH113 (never raises)
                    return path
        return None

    def search(self, written: str, folder: Path, split: int | None = None) -> list[Path]:
        """The images whose path ends like `written`, give or take its extension and leading zeros.

        Of several, those below `folder` come first, and then those in a folder of that `split`.
        """
        found, ending = self._by_name(written, folder)
        if len(found) > MOST_RIVALS:
            return found
        if ending:
            found = [path for path in found if _same_format(split_name(path.name)[1], ending)]
        found = [path for path in found if path.is_relative_to(folder)] or found
        if split is None:
            return found
        return [path for path in found if split_of(self.tree.folders_of(path)) == split] or found

    def _by_name(self, written: str, folder: Path) -> tuple[list[Path], str]:
        """The images that fit the longest stretch of a path, and the path's extension."""
        names = whole_number(written).replace("\\", "/").split("/")
        parts = [name for name in names if name not in ("", ".", "..")] or [""]
        parts[-1], ending = split_name(parts[-1])
        # A path from its author's machine starts with folders that are not here.
        is_absolute = bool(re.match(r"/|\w+:[/\\]", written))
        stretches = [parts[n:] for n in range(max(1, len(parts) - 1 + is_absolute))]
        if folder.is_relative_to(self.root):
            stretches.insert(0, [self.root.name, *folder.relative_to(self.root).parts, *parts])
        for stretch, zeros in product(stretches, (True, False)):
            if paths := self._index(zeros).get(_key(stretch, zeros)):
                return paths, ending
        return [], ending

    def find(self, written: str, folder: Path, split: int | None = None) -> list[Path]:
        exact = self.exact(written, folder) if written else None
        return [exact] if exact else self.search(written, folder, split)

    def _index(self, zeros: bool) -> dict[Key, list[Path]]:
        if zeros not in self._indexes:
            index = self._indexes[zeros] = defaultdict(list)
            for path in self.images:
                stem = split_name(path.name)[0]
                key = _key([self.root.name, *self.tree.folders_of(path), stem], zeros)
                for start in range(len(key)):
                    index[key[start:]].append(path)
        return self._indexes[zeros]


def split_of(names: Sequence[str]) -> int | None:
    """The split that the first such name speaks of."""
    return next((SPLIT_WORDS[found[0]] for name in names if (found := named_split(name))), None)


def _key(parts: Sequence[str], zeros: bool) -> Key:
    return tuple(fold(p) if zeros else re.sub(r"(?<!\d)0+(?=\d)", "", fold(p)) for p in parts)


def _same_format(first: str, second: str) -> bool:
    spellings = {".jpeg": ".jpg", ".tiff": ".tif"}
    return spellings.get(first.lower(), first.lower()) == spellings.get(second, second)
