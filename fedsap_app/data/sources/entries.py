"""Finding a source's image files, and what the source says of each before it is opened."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import fold
from fedsap_app.data.formats.files import REMEDY_FOR, is_image, split_name, why_no_image
from fedsap_app.data.table import TRAIN, UNLABELLED_WORDS

MAX_FILES, MAX_DEPTH = 2_000_000, 100
CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r", "dicomdir"}


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str = UNLABELLED_WORDS[0]
    split: int = TRAIN
    site: str = ""
    group: str = ""
    # With several labels. If `absent` is None, it is every other label of the image's site.
    present: tuple[str, ...] | None = None
    absent: tuple[str, ...] | None = None

    @property
    def class_names(self) -> tuple[str, ...]:
        """The classes that it says anything about."""
        if self.present is None:
            return (self.label,) if self.is_labelled else ()
        return (*self.present, *(self.absent or ()))

    @property
    def is_labelled(self) -> bool:
        return fold(self.label) not in UNLABELLED_WORDS


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    skipped: list[str]
    layout: str  # One sentence on how it was read.
    notes: tuple[str, ...] = ()
    doubt: str | None = None  # Why that may be the wrong reading, and which setting decides.
    is_of_folders: bool = False
    left_out: int = 0  # Of the `skipped`, the files that hold images.

    @property
    def guesses_sites(self) -> bool:
        return self.is_of_folders and len({entry.site for entry in self.entries}) > 1

    @property
    def has_classes(self) -> bool:
        names = {name for entry in self.entries for name in entry.class_names}
        return not self.doubt and len(names) > 1

    def using(self, how: str, *files: Path) -> "Listing":
        """Add a sentence on how it was read, and count these files as used."""
        used = tuple(f"{path}: " for path in files)
        skipped = [line for line in self.skipped if not line.startswith(used)]
        return replace(self, layout=f"{self.layout} {how}", skipped=skipped)

    def noting(self, note: str) -> "Listing":
        return replace(self, notes=(*self.notes, note))


@dataclass
class Tree:
    root: Path
    images: list[Path] = field(default_factory=list)  # In order.
    others: dict[Path, str] = field(default_factory=dict)  # Each with why it is of no use.
    empty: list[Path] = field(default_factory=list)  # The topmost folders without any image.
    used_patterns: set[str] = field(default_factory=set)

    @property
    def unread(self) -> int:
        """The files that hold images in another form, and stand beside no image of their name."""
        foreign = [path for path in self.others if path.suffix.lower() in REMEDY_FOR]
        stems = {split_name(path.name)[0] for path in self.images} if foreign else set()
        return sum(path.stem not in stems for path in foreign)

    @property
    def skipped(self) -> list[str]:
        return [f"{path}: {reason}" for path, reason in self.others.items()]

    def folders_of(self, path: Path) -> tuple[str, ...]:
        return path.parts[len(self.root.parts) : -1]


def matching(parts: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """The patterns that match any stretch of a relative path: `masks`, `*.tif`, `north/old`."""
    if not patterns:
        return set()
    names = [fold(part) for part in parts]
    stretches = ["/".join(names[a:b]) for b in range(len(names) + 1) for a in range(b)]
    return {p for p in patterns if any(fnmatchcase(text, _bare(p)) for text in stretches)}


def _bare(pattern: str) -> str:
    text = fold(pattern).replace("\\", "/").removeprefix("./").removeprefix("**/")
    return text.removesuffix("/**").strip("/")


def walk(root: Path, exclude: Sequence[str] = ()) -> Tree:
    tree = Tree(root)

    def visit(folder: Path, above: frozenset[Path]) -> None:
        if (real := folder.resolve()) in above:  # A link back up the tree.
            return
        try:
            if len(above) > MAX_DEPTH:
                raise OSError(0, f"over {MAX_DEPTH} folders deep")
            children = sorted(os.scandir(folder), key=lambda child: child.name)
        except OSError as error:
            tree.others[folder] = str(error.strerror)
            return
        images = len(tree.images)
        empty = len(tree.empty)
        is_cut = False
        for child in children:
            path = folder / child.name
            if child.name.startswith(".") or child.name.lower() in CLUTTER:
                continue
            if patterns := matching(path.parts[len(root.parts) :], exclude):
                tree.used_patterns |= patterns
                is_cut = True
            elif os.path.isdir(child):  # noqa: PTH112 (a link to itself raises in `is_dir`)
                visit(path, above | {real})
            elif is_image(path):
                tree.images.append(path)
            else:
                tree.others[path] = why_no_image(path)
        if len(tree.images) == images and above and not is_cut:
            tree.empty[empty:] = [folder]
        if len(tree.images) + len(tree.others) > MAX_FILES:
            raise InputError(f"{root} has over {MAX_FILES:,} files, the limit. Use a part of it.")

    visit(root, frozenset())
    return tree


def holds_images(root: Path) -> bool:
    return any(is_image(Path(at, name)) for at, _, names in os.walk(root) for name in names)
