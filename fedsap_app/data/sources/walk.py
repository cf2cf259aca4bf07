"""Finding the image files below a folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import fold
from fedsap_app.data.formats.files import REMEDY_FOR, is_image, split_name, why_no_image

MAX_FILES, MAX_DEPTH = 2_000_000, 100
CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r", "dicomdir"}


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
        images, empty, is_cut = len(tree.images), len(tree.empty), False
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
