"""Listing a source's files, or else saying which settings would. Each suggestion is tried first."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import natural_order
from fedsap_app.config.keys import DataSettings, Description
from fedsap_app.config.loading import load_settings
from fedsap_app.data.names import class_key, group_key, site_key
from fedsap_app.data.sources.accounting import Mention
from fedsap_app.data.sources.classes import SeveralLabels
from fedsap_app.data.sources.columns import guess_template
from fedsap_app.data.sources.entries import Listing
from fedsap_app.data.sources.listings import Reading, RivalLists
from fedsap_app.data.sources.manifest import Unclear
from fedsap_app.data.sources.paths import pattern_for_groups, proposed_patterns
from fedsap_app.data.sources.tables import Table

TRIED_ROWS, MOST_PATTERNS, MOST_CANDIDATES = 5000, 4, 20
ABOUT_READING = {*Description.model_fields, "layout", "channels", "task", "unit", "classes"}
ABOUT_READING |= {"match_case", "aliases"}
Changes = Mapping[str, str]


def list_files(reading: Reading) -> Listing:
    try:
        return reading.listing()
    except Unclear as error:
        raise InputError(f"{error} {_about_tables(reading, error.tables)}") from None
    except SeveralLabels as error:
        advice = _offer(reading, {"task": "multi-label"}, "To learn each label by itself")
        raise SeveralLabels(f"{error}{advice}") from None
    except RivalLists as error:
        given = [reading.data.labels] if reading.data.labels else []
        names = ([*given, *(_named(reading, path) for path in each)] for each in error.choices)
        offers = (_offer(reading, {"labels": ",".join(each)}) for each in names)
        raise InputError(f"{error}{next(filter(None, offers), '')}") from None


def about_paths(reading: Reading) -> str:
    """The patterns that read the source, each with what it gives."""
    if reading.source.is_file() or not reading.locator.images:
        return ""
    offers = (
        _offer(reading, {"layout": each})
        for each in dict.fromkeys(proposed_patterns(reading.locator))
    )
    return "".join(islice(filter(None, offers), MOST_PATTERNS))


def about_groups(reading: Reading, names: Mapping[Path, str]) -> str:
    """How to make groups of these parts of the file names."""
    pattern = pattern_for_groups(reading.locator, names) if reading.data.layout == "auto" else None
    offer = _offer(reading, {"layout": pattern}, "If they do, try") if pattern else ""
    return offer or " If they do, give a table with the columns path and group."


def _about_tables(reading: Reading, tables: Sequence[Table]) -> str:
    table = tables[0]
    locator = reading.locator
    roles = Mention(table, locator).roles
    header = table.header
    text = f"Its columns are {listing(filter(None, header), 40)}."
    if not (path := header[roles["path"][0]] if roles["path"] else guess_template(table, locator)):
        return (
            f"{text} None names the images in {locator.root}. Set data.columns.path to a template "
            "such as 'FOLDER/{COLUMN}.png'."
        )
    names = ",".join(_named(reading, each.path) for each in tables)
    base = {"source": str(locator.root), "labels": names, "columns.path": path}
    for role in "site", "group", "split":
        if roles[role] or table.column(role) is not None:
            base[f"columns.{role}"] = "".join(header[n] for n in roles[role])
    reading = replace(reading, source=locator.root)
    if roles["label"] and (offer := _offer(reading, _labelled(base, header, roles["label"]))):
        return text + offer
    return text + _about_candidates(reading, base, header, roles)


def _about_candidates(
    reading: Reading, base: Changes, header: list[str], roles: dict[str, list[int]]
) -> str:
    """The columns that could be the label, each with what it gives."""
    trials = {
        header[n]: _tried(reading, _labelled(base, header, [n]))
        for n in roles["candidates"][:MOST_CANDIDATES]
    }
    text = ""
    if working := {title: found for title, found in trials.items() if isinstance(found, Listing)}:
        text = f" Nothing marks the label. With\n  {shlex.join(_words(reading, base))}\n"
        text += "add one of these:"
        for title, found in working.items():
            setting = shlex.quote(f"data.columns.label={title}")
            text += f"\n  {setting}  ({listing(_classes(found, reading.data), 4)})"
    elif roles["label"]:
        return f" {_tried(reading, _labelled(base, header, roles['label']))}"
    if roles["flags"]:
        several = {**_labelled(base, header, roles["flags"]), "task": "multi-label"}
        text += _offer(reading, several, "If each column of 0 and 1 is a label")
    return text


def _labelled(base: Changes, header: list[str], columns: list[int]) -> Changes:
    return {**base, "columns.label": ",".join(header[n] for n in columns)}


def _offer(reading: Reading, changes: Changes, lead: str = "Try") -> str:
    """Return two lines with the command and its result, or nothing if it fails."""
    found = _tried(reading, changes)
    if isinstance(found, SeveralLabels) and "task" not in changes:
        return _offer(reading, {**changes, "task": "multi-label"}, lead)
    if isinstance(found, InputError):
        return ""
    data = reading.data.model_copy(
        update={"match_case": reading.data.match_case or "match-case" in changes}
    )
    classes = _classes(found, data)
    entries = found.entries
    written = {name for entry in entries for name in entry.class_names}
    if len(written) > len(classes) and not data.match_case and {len(n) for n in written} == {1}:
        return _offer(reading, {**changes, "match-case": "true"}, lead)  # They are letters.
    at_least = "at least " if len(entries) >= TRIED_ROWS / 2 else ""  # A trial skips rows.
    gives = [f"{at_least}{len(classes)} classes ({listing(classes, 4)})"]
    if sites := {site_key(entry.site) for entry in entries} - {""}:
        gives.append(f"{len(sites)} sites")
    if groups := {group_key(entry.group) for entry in entries} - {""}:
        gives.append(f"{at_least}{len(groups)} groups")
    command = f"fedsap inspect own-images {shlex.join(_words(reading, changes))}"
    return f"\n{lead}, for {', '.join(gives)}:\n  {command}"


def _tried(reading: Reading, changes: Changes) -> Listing | InputError:
    """List the source under these changes, through the very words that would be printed."""
    try:
        data = load_settings(None, _words(reading, changes)).data
        found = replace(reading, data=data, most_rows=TRIED_ROWS).listing()
    except InputError as error:
        return error
    names = _classes(found, data)
    is_plausible = found.has_classes or (data.is_multi_label and names)
    sizes = Counter(name for entry in found.entries for name in entry.class_names)
    is_plausible = is_plausible and 2 * sum(size == 1 for size in sizes.values()) <= len(sizes)
    if not is_plausible or len(found.entries) < max(found.left_out, len(names) + 1):
        return InputError(found.doubt or f"That would give the classes {listing(names, 4)}.")
    return found


def _words(reading: Reading, changes: Changes) -> list[str]:
    """The settings that were given for reading, and these `changes`."""
    values, usual = (d.model_dump(include=ABOUT_READING) for d in (reading.data, DataSettings()))
    given = {f"columns.{k}": v for k, v in values.pop("columns").items() if v not in (None, ())}
    given |= {f"aliases.{name}": target for name, target in values.pop("aliases").items()}
    given = {k.replace("_", "-"): v for k, v in values.items() if v != usual[k]} | given
    texts = {k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in given.items()}
    return [
        f"data.{k}={v}" for k, v in ({"source": str(reading.source)} | texts | {**changes}).items()
    ]


def _classes(found: Listing, data: DataSettings) -> list[str]:
    """Return one spelling for each class that the command would give."""
    names = sorted({name for entry in found.entries for name in entry.class_names})
    return sorted({class_key(name, data): name for name in names}.values(), key=natural_order)


def _named(reading: Reading, path: Path) -> str:
    root = reading.locator.root
    return str(path.relative_to(root) if path.is_relative_to(root) else path)
