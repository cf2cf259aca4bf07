"""Showing a site's owner what has left the site."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from rich.filesize import decimal

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import read_stored
from fedsap_app.common.names import printable
from fedsap_app.config.loading import as_keys
from fedsap_app.config.schema import Settings
from fedsap_app.deploy import layout
from fedsap_app.privacy.policy import Policy
from fedsap_app.privacy.records import LOG, AuditEntry, read_log
from fedsap_app.results.migrations.early_files import audit_folders

SHOWN_ARRAYS = 8
KINDS = {
    "Enrolment": "enrolment",
    "Outcome": "result",
    "Problem": "refusal or failure",
    "SealKey": "the key to its seal",
}


def audit_lines(folder: Path, as_json: bool) -> Iterator[str]:
    site = layout.read_site(folder)
    places = audit_folders(site.paths(folder)[1], folder / layout.RECORDS)
    for records in places:
        yield from _lines(records, as_json)
    if not as_json:
        if not any((place / LOG).exists() for place in places):
            yield "The log has no entries."
        yield from _spending(folder / layout.RECORDS, site.policy)


def _lines(records: Path, as_json: bool) -> Iterator[str]:
    heading = None
    for number, entry in enumerate(read_log(records), 1):
        if entry is None:
            damaged = f"Line {number} of {records / LOG} is damaged."
            yield json.dumps({"damaged": number}) if as_json else damaged
        elif as_json:
            yield json.dumps(
                entry.model_dump(mode="json") | {"settings": _settings(records, entry)}
            )
        else:
            run = entry.experiment, entry.code, entry.settings
            if run != heading:
                heading = run
                yield from map(printable, _heading(records, entry))
            yield from map(printable, _reply(entry))


def _settings(records: Path, entry: AuditEntry) -> dict[str, object] | None:
    if entry.settings is None:
        return None
    return read_stored(records / entry.settings, dict[str, object], "Restore it from a copy.")


def _heading(records: Path, entry: AuditEntry) -> list[str]:
    lines = ["", f"Run {entry.experiment}, code {entry.code}"]
    if entry.settings:
        try:
            given = as_keys(Settings.model_validate(_settings(records, entry)))
            usual = as_keys(Settings())
            shown = [key for key in given if key == "method" or given[key] != usual.get(key)]
            lines.append("  " + " ".join(f"{key}={_word(given[key])}" for key in shown))
        except (ValueError, InputError):
            lines.append("  Its settings are not valid here.")
        lines.append(f"  All settings: {records / entry.settings}")
    return lines


def _word(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _reply(entry: AuditEntry) -> Iterator[str]:
    when = f"round {entry.round}, " if entry.round else ""
    size = decimal(len(entry.text.encode()))
    yield f"  {entry.time:%F %T} UTC  {when}{KINDS.get(entry.kind, entry.kind)}, {size} of text"
    if entry.kind not in ("Enrolment", "Outcome", "SealKey") and entry.text:
        yield f"    {json.loads(entry.text)['text'] if entry.kind == 'Problem' else entry.text}"
    for array in entry.arrays[:SHOWN_ARRAYS]:
        what = f"{array.name} {array.shape} {array.dtype}"
        yield f"    {what}, {array.bytes} bytes, SHA-256 {array.sha256}"
    if rest := entry.arrays[SHOWN_ARRAYS:]:
        yield f"    and {len(rest)} more, {decimal(sum(a.bytes for a in rest))}; --json lists all."


def _spending(records: Path, policy: Policy) -> Iterator[str]:
    from fedsap_app.privacy.noise import Ledger

    ledger = Ledger(records, policy)
    if releases := ledger.releases():
        budget = f" of {ledger.budget:g}" if math.isfinite(ledger.budget) else ""
        yield ""
        yield f"Noisy releases: {len(releases)}. They spent ε = {ledger.spent():.3g}{budget}."
