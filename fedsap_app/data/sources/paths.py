"""Reading labels, sites, groups and splits from paths: by their folders, or by a pattern."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path

from fedsap_app.common.errors import listing
from fedsap_app.common.names import fold
from fedsap_app.config.section import FIELD, MOST_WILDCARDS
from fedsap_app.data.formats.files import split_name
from fedsap_app.data.sources.columns import Locator
from fedsap_app.data.sources.entries import Entry, Listing, Tree
from fedsap_app.data.sources.masks import (
    Folders,
    children_of,
    is_wrapper,
    look_like_ids,
    named_split,
    without_structure,
)
from fedsap_app.data.table import SPLIT_WORDS, TRAIN, UNLABELLED_WORDS

Place = tuple[int, Folders] | None  # The split and the other folders; None beside the splits.
MANY = 5  # Folders inside a class, from which they are taken for groups.
DEPTHS = {"class": 1, "site-class": 2}
LABEL_LAST = re.compile(r"[^\W\d_]*\d+([_ -])([^\W\d].*)")  # study1_negative
LABEL_FIRST = re.compile(r"([^\W\d_]+(?:[_ ][^\W\d_]+)*)([._ -])\d+")  # cat.17


def read_tree(
    locator: Locator, layout: str = "auto", expects_sites: bool = False, by_group: bool = False
) -> Listing:
    """Read `[site/][split/]class/image`. Folders below a class are its groups if they are many
    or look like ids, and `by_group` always.

    Under the layout `auto`, most images decide whether there is a level of sites, and `doubt`
    says if another reading is as likely. Images without labels lie in `[site/]unlabelled/`; in a
    tree without any folder, all are taken as such.
    """
    tree = locator.tree
    written = {path: tree.folders_of(path) for path in locator.images}
    levels = _Levels(Counter(written.values()), layout, by_group)
    meanings = {parts: levels.meaning(parts) for parts in levels.plain}
    entries = []
    skipped = tree.skipped
    for path, parts in written.items():
        if isinstance(meaning := meanings[parts], str):
            skipped.append(f"{path}: {meaning}")
        else:
            entries.append(Entry(path, *meaning))
    doubt = None
    if layout == "auto":
        doubt = (
            _doubt_about_names(tree, entries, locator.masks.doubtful, levels.plain)
            or _doubt_about_sites(tree.root, entries, levels.depths, expects_sites)
            or _doubt_about_ids(tree.root, entries, levels.unexplained, levels.depth)
        )
    notes = (f"Folders without images: {listing(map(str, tree.empty), 3)}.",) if tree.empty else ()
    left_out = len(written) - len(entries) + tree.unread
    return Listing(
        entries, skipped, _describe(locator, entries, levels), notes, doubt, True, left_out
    )


class _Levels:
    """What each level of a tree means, given how many images each folder holds."""

    def __init__(self, sizes: Counter[Folders], layout: str, by_group: bool) -> None:
        plain = _plain(set(sizes), DEPTHS.get(layout, 0))
        if not any(plain.values()):
            plain = dict.fromkeys(plain, UNLABELLED_WORDS[:1])
        self.plain = plain
        self.bare = {
            p: found for p, names in self.plain.items() if (found := _above_unlabelled(names))
        }
        self.places = _places({p: names for p, names in self.plain.items() if p not in self.bare})
        self.depths: Counter[int] = Counter()
        for parts, place in self.places.items():
            self.depths[min(len(place[1]), 3) if place else 0] += sizes[parts]
        self.depth = DEPTHS.get(layout, 1 + self._has_sites())
        below = {
            p: place[1] for p, place in self.places.items() if place and place[1][self.depth :]
        }
        self.groups = {p: "/".join(p) for p in below} if by_group else _groups(below, self.depth)
        self.unexplained = [] if by_group else list(below.values())

    def _has_sites(self) -> bool:
        if self.places:
            return self.depths[2] + self.depths[3] > self.depths[1]
        return any(above for _, above in self.bare.values())

    def meaning(self, parts: Folders) -> tuple[str, int, str, str] | str:
        """Return the label, split, site and group of a folder's images, or why they have none."""
        if parts in self.bare:
            split, above = self.bare[parts]
            return UNLABELLED_WORDS[0], split, above[0] if self.depth == 2 and above else "", ""
        if (place := self.places[parts]) is None:
            return "beside train/, but not in train/, val/ or test/"
        split, names = place
        if len(names) < self.depth:
            return "not inside a class folder"
        site = names[0] if self.depth == 2 else ""
        return names[self.depth - 1], split, site, self.groups.get(parts, "")


def _describe(locator: Locator, entries: list[Entry], levels: _Levels) -> str:
    names = ["site", "class"][-levels.depth :] + (["group"] if levels.groups else [])
    text = f"Read {locator.root} as {'/'.join(names)}/image"
    if not any(entry.is_labelled for entry in entries):
        text = f"Read {locator.root} as images without labels"
    if any(entry.split != TRAIN for entry in entries):
        text += ", with its own splits"
    if masks := locator.masks.files:
        text += f", leaving out {len(masks)} masks such as {min(masks).relative_to(locator.root)}"
    return f"{text}."


def _groups(below: dict[Folders, Folders], depth: int) -> dict[Folders, str]:
    """Find the groups among the folders below the classes.

    An id means the same in every class, and any other name only in its own.
    """
    for level in range(depth, max(map(len, below.values()), default=0)):
        deep = {parts: names[: level + 1] for parts, names in below.items() if len(names) > level}
        if look_like_ids({names[-1] for names in deep.values()}):
            return {parts: names[-1] for parts, names in deep.items()}
        if len(set(deep.values())) >= MANY * len({names[:depth] for names in deep.values()}):
            return {parts: "/".join(names) for parts, names in deep.items()}
    return {}


def _plain(folders: set[Folders], levels: int) -> dict[Folders, Folders]:
    """Drop the folders that only arrange the data.

    Where `data.layout` asks for more `levels` than are left, `part_1` is a class after all.
    """
    plain = without_structure(folders)
    siblings = children_of(folders)
    for parts, kept in plain.items():
        splits = sum(fold(name) in SPLIT_WORDS for name in kept)
        if len(kept) - splits < levels:
            telling = tuple(
                name
                for level, name in enumerate(parts)
                if name in kept or len(siblings[parts[:level]]) > 1
            )
            plain[parts] = telling if len(telling) > len(kept) else kept
    return plain


def _above_unlabelled(parts: Folders) -> Place:
    """Return the split and the other folders above a folder named unlabelled, if there is one."""
    words = [fold(part) for part in parts]
    level = next((n for n, word in enumerate(words) if word in UNLABELLED_WORDS), None)
    if level is None:
        return None
    split = next((SPLIT_WORDS[word] for word in words[:level] if word in SPLIT_WORDS), TRAIN)
    return split, tuple(part for part in parts[:level] if fold(part) not in SPLIT_WORDS)


def _places(plain: dict[Folders, Folders]) -> dict[Folders, Place]:
    nested = [parts for parts in plain.values() if parts]
    if nested and all(len(parts) > 1 and parts[-1].lower() in SPLIT_WORDS for parts in nested):
        # It is class/split/image: put the split first.
        plain = {written: (*parts[-1:], *parts[:-1]) for written, parts in plain.items()}
    # The folders whose children are splits. A `train` that holds only images is a class.
    above_classes = children_of(parts[:-1][:2] for parts in plain.values())
    splits = {p: {SPLIT_WORDS.get(name.lower()) for name in c} for p, c in above_classes.items()}
    parents = {parent for parent, found in splits.items() if TRAIN in found or None not in found}
    return {written: _place(parts, parents) for written, parts in plain.items()}


def _place(parts: Folders, above_splits: set[Folders]) -> Place:
    for level in range(min(2, len(parts))):
        if parts[:level] in above_splits:
            split = SPLIT_WORDS.get(parts[level].lower())
            return None if split is None else (split, parts[:level] + parts[level + 1 :])
    return TRAIN, parts


def _are_splits(classes: list[str]) -> bool:
    """Whether supposed classes are called like `train1` and `test`."""
    splits = [
        each for each in map(named_split, classes) if each and not each[1].strip("_0123456789")
    ]
    return bool(splits) and (len(splits) == len(classes) or len({word for word, _ in splits}) > 1)


def _doubt_about_names(
    tree: Tree, entries: list[Entry], maybe_masks: list[Path], plain: dict[Folders, Folders]
) -> str | None:
    root = tree.root
    classes = sorted({entry.label for entry in entries if entry.is_labelled})
    settle = "to leave it out, or else data.layout=class or site-class."
    if maybe_masks:
        folder = maybe_masks[0]
        return f"{folder} may hold masks, or be a class. Set data.exclude={folder.name} {settle}"
    if _are_splits(classes):
        return (
            f"The images in {root} lie directly in {listing(classes)}, so nothing names their "
            "classes. Give a table with data.labels=FILE, or set data.layout=class if those are "
            "the classes."
        )
    if copy := _second_copy(root, plain):
        relative = copy.relative_to(root).as_posix()
        return f"{copy} may be a second copy. Set data.exclude={relative} {settle}"
    for parts, as_class in _plain(set(plain), 1).items():
        if classes and as_class != plain[parts]:
            folder = root.joinpath(*parts)
            return f"{folder} may or may not be a class. Set data.exclude={parts[-1]} {settle}"
    return None


def _second_copy(root: Path, folders: Iterable[Folders]) -> Path | None:
    """A folder with its parent's name, which holds folders like those beside it."""
    children = children_of(folders)
    for parent, names in children.items():
        own = (root.name, *parent)[-1]
        if own in names and children.get((*parent, own), set()) & names:
            return root.joinpath(*parent, own)
    return None


def _doubt_about_sites(
    root: Path, entries: list[Entry], depths: Counter[int], expects_sites: bool
) -> str | None:
    holdings = {(entry.site, fold(entry.label)) for entry in entries if entry.is_labelled}
    sites, classes = (sorted({pair[n] for pair in holdings}) for n in (0, 1))
    either = (
        "Set data.layout=class if the top folders are the classes, or data.layout=site-class if "
        "they are sites with the classes inside."
    )
    if len(sites) > 1 and len(classes) == len(holdings) and not expects_sites:
        return (
            f"In {root}, the top folders ({listing(sites, 4)}) have no folder's name in common "
            f"({listing(classes, 4)}), so they may be classes or sites. {either}"
        )
    if len(sites) == 1 and sites[0] and depths[3] > depths[2]:
        text = f"All images in {root} lie deep in {sites[0]}."
        if len(classes) > 1:
            text += f" If the classes are {listing(classes, 4)}, set data.layout=site-class."
        return text
    if sites and sites[0] and 4 * depths[1] > depths[2] + depths[3]:
        return f"The images in {root} lie partly one folder deep, and partly more. {either}"
    return None


def _doubt_about_ids(
    root: Path, entries: list[Entry], below: Iterable[Folders], depth: int
) -> str | None:
    layout = "data.layout=site-class" if depth == 2 else "data.layout=class"
    labelled = [e for e in entries if e.is_labelled]
    classes = sorted({e.label for e in labelled})
    sites = sorted({e.site for e in labelled})
    for what, names, is_id in (
        ("classes", classes, look_like_ids(classes)),
        ("sites", sites, look_like_ids(sites, ())),
    ):
        if is_id:
            return (
                f"In {root}, the {what} would be {listing(names, 3)}, which look like ids. If they "
                f"are the {what}, set {layout}."
            )
    inside = defaultdict(set)
    for parts in below:
        inside[parts[:depth]].add("/".join(parts[depth:]))
    if several := [sorted(names) for names in inside.values() if len(names) > 1]:
        return (
            f"In {root}, the classes hold further folders, such as {listing(several[0], 3)}. If "
            "each is a patient or the like, its images must not be both trained and tested on. If "
            f"those folders mean nothing, set {layout}."
        )
    return None


def read_by_pattern(locator: Locator, pattern: str, labelled: Listing | None = None) -> Listing:
    """Read paths by a pattern. To entries that are `labelled` already, it adds what it names."""
    tree = locator.tree
    entries = []
    given = labelled.entries if labelled else [Entry(path, "") for path in locator.images]
    skipped = list(labelled.skipped if labelled else tree.skipped)
    for entry in given:
        if (fields := _fields(entry.path, locator.root, pattern)) is None:
            skipped.append(f"{entry.path}: does not fit data.layout")
        else:
            entries.append(replace(entry, **fields))  # type: ignore[arg-type]
    lost = len(given) - len(entries)
    if labelled:
        how = f"{labelled.layout} Paths are read as {pattern}."
        return replace(
            labelled,
            entries=entries,
            skipped=skipped,
            layout=how,
            left_out=labelled.left_out + lost,
        )
    how = f"Read {tree.root} as {pattern}"
    masks = len(tree.images) - len(locator.images)
    how += f", leaving out {masks} masks" if masks else ""
    return Listing(entries, skipped, f"{how}.", left_out=lost + tree.unread)


def _fields(path: Path, root: Path, pattern: str) -> dict[str, str | int] | None:
    if path.parts[: len(root.parts)] != root.parts:
        return None
    whole = "/".join(path.parts[len(root.parts) :])
    expression = _expression(pattern)
    if not (found := expression.fullmatch(split_name(whole)[0]) or expression.fullmatch(whole)):
        return None
    values: dict[str, str] = {}
    for field, value in zip(FIELD.findall(pattern), found.groups(), strict=True):
        values[field] = f"{values[field]}/{value}" if field in values else value
    if "split" not in values:
        return {**values}
    split = named_split(values["split"])
    return {**values, "split": SPLIT_WORDS[split[0]]} if split else None


@cache
def _expression(pattern: str) -> re.Pattern[str]:
    """Compile a pattern, which may end above the file.

    A field that ends it by itself is a folder.
    """
    wild = {"*": "[^/]*?", "{": "([^/]+)"}
    text = ""
    names = pattern.split("/")
    for name in names:
        pieces = filter(None, re.split(r"(\{\w+\}|\*+)", name))
        piecewise = "".join(wild.get(piece[0]) or re.escape(piece) for piece in pieces)
        text += "(?:[^/]+/)*" if name == "**" else f"{piecewise}/"
    is_folder = names[-1] == "**" or FIELD.fullmatch(names[-1])
    return re.compile(
        f"{text}.+" if is_folder else f"{text[:-1]}(?:/.+)?", re.IGNORECASE | re.DOTALL
    )


def pattern_for_groups(locator: Locator, names: Mapping[Path, str]) -> str | None:
    """A pattern that puts the files in the groups that these `names` do, if one is found."""
    commonest = Counter(names.values()).most_common(1)[0][0]
    stem = next(split_name(file.name)[0] for file, name in names.items() if name == commonest)
    pieces = re.split(r"([\W_]+)", stem)
    sample = list(names)[:: len(names) // 2000 + 1]
    pieces[::2] = ["*"] * len(pieces[::2])
    for start, stop in combinations(range(0, min(len(pieces), 2 * MOST_WILDCARDS) + 2, 2), 2):
        pattern = "**/" + "".join([*pieces[:start], "{group}", *pieces[stop - 1 :]])
        found = [(_fields(file, locator.root, pattern) or {}).get("group") for file in sample]
        pairs = {(group, names[file]) for group, file in zip(found, sample, strict=True)}
        is_same = len(pairs) == len(set(found)) == len({name for _, name in pairs})
        if all(found) and is_same and pattern.count("*") <= MOST_WILDCARDS + 1:
            return pattern
    return None


def proposed_patterns(locator: Locator) -> Iterator[str]:
    """Propose a pattern for each level of the tree that could name the classes, likelier first."""
    tree = _UsualTree(locator)
    for level in tree.free:
        if all(tails := [LABEL_LAST.fullmatch(name) for name in tree.levels[level]]) and tails[0]:
            yield tree.pattern(level, f"*{tails[0][1]}{{label}}")
    for level in tree.classes:
        if len(tree.levels[level]) <= len(locator.images) / 8 or level == tree.classes[0]:
            yield tree.pattern(level, "{label}", tree.site_above(level))
    heads = (LABEL_FIRST.fullmatch(split_name(path.name)[0]) for path in locator.images)
    if not tree.classes and (head := next(filter(None, heads), None)):
        folders = ["{group}" if [n] == tree.ids[:1] else name for n, name in enumerate(tree.plain)]
        yield "/".join([*folders, f"{{label}}{head[2]}*"])


class _UsualTree:
    """The levels of the folders that lie as deep as most images do."""

    def __init__(self, locator: Locator) -> None:
        folders = Counter(map(locator.tree.folders_of, locator.images))
        depth = Counter(map(len, folders.elements())).most_common(1)[0][0]
        self.paths = [parts for parts in folders if len(parts) == depth]
        self.levels = levels = [set(names) for names in zip(*self.paths, strict=True)]
        self.plain = ["{split}" if all(map(named_split, names)) else "*" for names in levels]
        self.free = [  # Those that could be classes, sites or groups.
            n
            for n, names in enumerate(levels)
            if self.plain[n] == "*" and len(names) > 1 and not all(map(is_wrapper, names))
        ]
        self.ids = [n for n in self.free if look_like_ids(levels[n])]
        self.classes = sorted(set(self.free) - set(self.ids), key=lambda n: (len(levels[n]), n))

    def site_above(self, level: int) -> int | None:
        top = self.free[0]
        is_site = self.free[1:2] == [level] and top in self.classes
        return top if is_site and _are_shared(self.paths, top, level) else None

    def pattern(self, label: int, form: str, site: int | None = None) -> str:
        levels = self.levels
        rest = [n for n in self.free if n not in (label, site)]
        finer = [n for n in rest if n > label or len(levels[n]) > 2 * len(levels[label])]
        largest = sorted(finer, key=lambda n: -len(levels[n]))
        group = next((n for n in [*self.ids, *largest] if n in rest), None)
        roles = {site: "{site}", group: "{group}", label: form}
        return "/".join(roles.get(n, name) for n, name in enumerate(self.plain)).rstrip("*/")


def _are_shared(paths: Sequence[Folders], above: int, level: int) -> bool:
    """Whether a name at `level` occurs under several folders `above`."""
    return len({(p[above], p[level]) for p in paths}) > len({p[level] for p in paths})
