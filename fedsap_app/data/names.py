"""The keys by which classes, sites and groups are matched, however a source has written them."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.names import fold, tidy
from fedsap_app.config.keys import DataSettings, TargetSettings
from fedsap_app.data.table import UNLABELLED_WORDS

FLOAT = re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30}|,0)?([eE]\+?[0-9]{1,2})?")


def whole_number(text: str) -> str:
    """Return `7` for `7.0`, `7,0` and `7E+00`, as pandas and Excel write it. Other text stays."""
    if text.isdecimal() or not FLOAT.fullmatch(text):
        return text
    number = Decimal(text.replace(",", "."))
    return str(int(number)) if number == int(number) else text


def site_key(name: str) -> str:
    return whole_number(fold(name))


def group_key(name: str) -> str:
    """Return a `site_key` without leading zeros, which a spreadsheet drops from an id."""
    key = site_key(name)
    return (key.lstrip("0") or "0") if key.isdecimal() else key


def class_key(name: str, data: DataSettings) -> str:
    """The key under which sites agree on a class."""
    return _matched(spelling(name, data), data)


def _matched(name: str, data: DataSettings) -> str:
    return tidy(name) if data.match_case else whole_number(fold(name))


def spelling(name: str, data: DataSettings) -> str:
    """A class's name after `data.aliases`."""
    aliases = {_matched(alias, data): target for alias, target in data.aliases.items()}
    while _matched(name, data) in aliases:
        name = aliases.pop(_matched(name, data))
    return tidy(name)


def idle_aliases(labels: Iterable[str], data: DataSettings) -> list[str]:
    """A note on the aliases that name none of the `labels`, if there are any."""
    names = {_matched(name, data) for name in (*labels, *data.aliases.values())}
    idle = [
        alias
        for alias, target in data.aliases.items()
        if _matched(alias, data) not in names and fold(target) not in UNLABELLED_WORDS
    ]
    return [f"data.aliases names no class that is here: {listing(idle)}."] if idle else []


def aimed_classes(
    target: TargetSettings, data: DataSettings, classes: Mapping[str, str]
) -> list[int]:
    """The numbers of the classes that the target is for. `classes` are from key to spelling."""
    if not target.level:
        return []
    found = {_class_number("target.class", name, data, classes) for name in target.classes}
    return sorted(found) or list(range(len(classes)))


def normal_class(
    target: TargetSettings, data: DataSettings, classes: Mapping[str, str]
) -> int | None:
    """The number of the class that means "nothing found"."""
    if target.normal is None:
        return None
    return _class_number("target.normal", target.normal, data, classes)


def _class_number(setting: str, name: str, data: DataSettings, classes: Mapping[str, str]) -> int:
    if (key := name if name in classes else class_key(name, data)) not in classes:
        raise InputError(f"{setting}={name} is no class here. {suggest(name, classes.values())}")
    return list(classes).index(key)
