"""What a source says of its files, before any of them is opened."""

from dataclasses import dataclass, replace
from pathlib import Path

from fedsap_app.common.names import fold
from fedsap_app.data.table import TRAIN, UNLABELLED_WORDS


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
        """Those that it says anything about."""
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
        """With a further sentence on how it was read, and these files no longer left out."""
        used = tuple(f"{path}: " for path in files)
        skipped = [line for line in self.skipped if not line.startswith(used)]
        return replace(self, layout=f"{self.layout} {how}", skipped=skipped)

    def noting(self, note: str) -> "Listing":
        return replace(self, notes=(*self.notes, note))
