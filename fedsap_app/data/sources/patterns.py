"""Reading labels, sites, groups and splits from paths by a pattern, and proposing such patterns."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from pathlib import Path

from fedsap_app.config.layout import FIELD, MOST_WILDCARDS
from fedsap_app.data.formats.files import split_name
from fedsap_app.data.sources.columns import Locator
from fedsap_app.data.sources.entries import Entry, Listing
from fedsap_app.data.sources.masks import Folders, is_wrapper, look_like_ids, named_split
from fedsap_app.data.table import SPLIT_WORDS

LABEL_LAST = re.compile(r"[^\W\d_]*\d+([_ -])([^\W\d].*)")  # study1_negative
LABEL_FIRST = re.compile(r"([^\W\d_]+(?:[_ ][^\W\d_]+)*)([._ -])\d+")  # cat.17


def read_by_pattern(locator: Locator, pattern: str, labelled: Listing | None = None) -> Listing:
    """To entries that are `labelled` already, the pattern adds what it names."""
    tree, entries = locator.tree, []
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
    how, masks = f"Read {tree.root} as {pattern}", len(tree.images) - len(locator.images)
    how += f", leaving out {masks} masks" if masks else ""
    return Listing(entries, skipped, f"{how}.", left_out=lost + tree.unread)


def _fields(path: Path, root: Path, pattern: str) -> dict[str, str | int] | None:
    if path.parts[: len(root.parts)] != root.parts:
        return None
    whole, expression = "/".join(path.parts[len(root.parts) :]), _expression(pattern)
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
    """It may end above the file. A field that ends it by itself is a folder."""
    wild, text, names = {"*": "[^/]*?", "{": "([^/]+)"}, "", pattern.split("/")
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
    pieces, sample = re.split(r"([\W_]+)", stem), list(names)[:: len(names) // 2000 + 1]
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
    """One for each level of the tree that could name the classes, the likelier first."""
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
        levels, rest = self.levels, [n for n in self.free if n not in (label, site)]
        finer = [n for n in rest if n > label or len(levels[n]) > 2 * len(levels[label])]
        largest = sorted(finer, key=lambda n: -len(levels[n]))
        group = next((n for n in [*self.ids, *largest] if n in rest), None)
        roles = {site: "{site}", group: "{group}", label: form}
        return "/".join(roles.get(n, name) for n, name in enumerate(self.plain)).rstrip("*/")


def _are_shared(paths: Sequence[Folders], above: int, level: int) -> bool:
    """Whether a name at `level` occurs under several folders `above`."""
    return len({(p[above], p[level]) for p in paths}) > len({p[level] for p in paths})
