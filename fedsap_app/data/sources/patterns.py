"""Reading labels, sites, groups and splits from paths by a pattern, and proposing such patterns."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fedsap_app.config.layout import FIELD
from fedsap_app.data.dataset import SPLIT_WORDS
from fedsap_app.data.formats.files import split_name
from fedsap_app.data.sources.entries import Entry, Listing
from fedsap_app.data.sources.locating import Locator
from fedsap_app.data.sources.structure import Folders, is_wrapper, look_like_ids, named_split

LABEL_LAST = re.compile(r"[^\W\d_]*\d+([_ -])([^\W\d].*)")  # study1_negative
LABEL_FIRST = re.compile(r"([^\W\d_]+(?:[_ ][^\W\d_]+)*)([._ -])\d+")  # cat.17


def read_by_pattern(locator: Locator, pattern: str, labelled: Listing | None = None) -> Listing:
    """With the entries that a table has `labelled`, the pattern adds what it names."""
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
        return replace(labelled, entries=entries, skipped=skipped, layout=how, left_out=lost)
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


def proposed_patterns(locator: Locator) -> Iterator[str]:
    """One for each level of the tree that could name the classes, the likelier first."""
    folders = Counter(map(locator.tree.folders_of, locator.images))
    depths = Counter(len(parts) for parts in folders.elements())
    paths = [parts for parts in folders if len(parts) == depths.most_common(1)[0][0]]
    levels = [set(names) for names in zip(*paths, strict=True)]
    plain = ["{split}" if all(map(named_split, names)) else "*" for names in levels]
    free = [
        n
        for n, names in enumerate(levels)
        if plain[n] == "*" and len(names) > 1
        if not all(map(is_wrapper, names))
    ]
    ids = [n for n in free if look_like_ids(levels[n])]

    def pattern(label: int, form: str, site: int | None = None) -> str:
        rest = [n for n in free if n not in (label, site)]
        finer = [n for n in rest if n > label or len(levels[n]) > 2 * len(levels[label])]
        largest = sorted(finer, key=lambda n: -len(levels[n]))
        group = next((n for n in [*ids, *largest] if n in rest), None)
        roles = {site: "{site}", group: "{group}", label: form}
        return "/".join(roles.get(n, name) for n, name in enumerate(plain)).rstrip("*/")

    for n in free:
        if all(tails := [LABEL_LAST.fullmatch(name) for name in levels[n]]) and tails[0]:
            yield pattern(n, f"*{tails[0][1]}{{label}}")
    classes = sorted((n for n in free if n not in ids), key=lambda n: len(levels[n]))
    for n in classes:
        above = next((m for m in reversed(free) if m < n), None)
        is_site = above in classes and above == free[0] and _are_shared(paths, above or 0, n)
        if len(levels[n]) <= len(locator.images) / 8 or n == classes[0]:
            yield pattern(n, "{label}", above if is_site else None)
    heads = (LABEL_FIRST.fullmatch(split_name(path.name)[0]) for path in locator.images)
    if not classes and (head := next(filter(None, heads), None)):
        roles = {ids[0]: "{group}"} if ids else {}
        yield "/".join(
            [*(roles.get(n, name) for n, name in enumerate(plain)), f"{{label}}{head[2]}*"]
        )


def _are_shared(paths: Sequence[Folders], above: int, level: int) -> bool:
    """Whether a name at `level` occurs under several folders `above`."""
    return len({(p[above], p[level]) for p in paths}) > len({p[level] for p in paths})
