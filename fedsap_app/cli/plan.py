"""From methods, seeds and axes to the settings of every run."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

from fedsap_app.common.errors import InputError
from fedsap_app.config.loading import override, to_yaml
from fedsap_app.config.plugins import is_import_path
from fedsap_app.config.registry import BASELINE, load_method
from fedsap_app.config.schema import Settings

Axes = Mapping[str, Sequence[str]]
OWN_SECTION, CUSTOM = "method.", "custom."
MAX_RUNS = 10_000


@dataclass(frozen=True)
class Trial:
    tuned: dict[str, str]
    runs: list[Settings]  # One per seed.


@dataclass(frozen=True)
class Cell:
    """One row of the result: a method at one point of the varied axes."""

    method: str
    varied: dict[str, str]
    trials: list[Trial]


def parse_axes(words: Sequence[str]) -> dict[str, list[str]]:
    axes = {}
    for word in words:
        key, _, values = word.partition("=")
        if not values or key in axes:
            raise InputError(f"Cannot use the axis {word!r}. Write KEY=A,B once per key.")
        axes[key] = list(dict.fromkeys(values.split(",")))
    return axes


def run_name(settings: Settings) -> str:
    """Named by content, so that runs with equal settings are one run, now or after a restart."""
    # A run stores the plain way of running where it chose that, so the name cannot tell them apart.
    train = settings.pinned().train
    plain = {
        "report": False,
        "tensorboard": False,
        "together": settings.together or 1,
        "checkpoint_seconds": settings.checkpoint_seconds or 0.0,
        "train": train.model_copy(update={"graphs": bool(train.graphs)}),
    }
    essence = settings.pinned().with_secure_sum(False).model_copy(update=plain)
    digest = hashlib.sha256(to_yaml(essence).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9-]', '-', settings.method)}-seed{settings.seed}-{digest}"


def plan(
    base: Settings,
    methods: Sequence[str],
    seeds: int,
    vary: Axes,
    tune: Axes,
    listed: Sequence[dict[str, str]] = (),
) -> list[Cell]:
    """Return a cell for each method at each point of `vary`.

    A method's trials are the points of `tune`, each with each of the `listed` ones.
    """
    methods = list(dict.fromkeys([*methods, BASELINE]))
    _check_axes(vary, tune, listed, runs_per_point=len(methods) * seeds)
    candidates = [point | trial for point in _points(tune) for trial in listed or [{}]]
    _check_some_method_has([*vary, *chain(*candidates)], methods)
    if any(map(is_import_path, methods)):
        _check_some_method_has([f"{CUSTOM}{name}" for name in base.custom], methods)
    cells: list[Cell] = []
    for point, method in product(_points(vary), methods):
        others = _groups_of_others(method, methods)
        varied = {
            key: value
            for key, value in point.items()
            if key.partition(".")[0] not in others and _keyed({key: value}, method)
        }
        if not any((cell.method, cell.varied) == (method, varied) for cell in cells):
            cells.append(Cell(method, varied, _trials(base, method, seeds, varied, candidates)))
    return cells


def _check_axes(
    vary: Axes, tune: Axes, listed: Sequence[dict[str, str]], runs_per_point: int
) -> None:
    for key, values in (*vary.items(), *tune.items()):
        if not values:
            raise InputError(f"The axis {key} has no values. List some, or remove it.")
    tuned_keys = {*tune, *chain(*listed)}
    if both := set(vary) & tuned_keys:
        raise InputError(f"{both.pop()} is both varied and tuned. Choose one.")
    points = math.prod(map(len, [*vary.values(), *tune.values()])) * (len(listed) or 1)
    if runs_per_point * points > MAX_RUNS:
        raise InputError(f"That is over {MAX_RUNS:,} runs, the limit. Use fewer values or seeds.")
    for key in (*vary, *tuned_keys):
        if key in ("method", "seed"):
            raise InputError(f"{key} cannot be an axis. Use --methods and --seeds.")


def _check_some_method_has(keys: Sequence[str], methods: Sequence[str]) -> None:
    for key in dict.fromkeys(keys):
        if key.startswith((OWN_SECTION, CUSTOM)) and not any(_keyed({key: ""}, m) for m in methods):
            name = key.removeprefix(OWN_SECTION)
            raise InputError(f"None of the methods has the setting {name}.")


def _trials(
    base: Settings,
    method: str,
    seeds: int,
    varied: dict[str, str],
    candidates: list[dict[str, str]],
) -> list[Trial]:
    """Return one trial for each candidate.

    Those that differ only in another method's settings are one.
    """
    custom = {f"{CUSTOM}{name}": value for name, value in base.custom.items()}
    plain = base.model_copy(update={"custom": {}})
    fixed: dict[str, object] = {
        "method": method,
        "engine": "inline",
        "alone": False,
        "report": False,
        "threads": base.num_threads,  # The cores are filled with runs instead.
    }
    trials: dict[str, Trial] = {}
    for tuned in candidates:
        axes = {key: None if value == "null" else value for key, value in (varied | tuned).items()}
        settings = override(plain, fixed | _keyed(custom | axes, method))
        runs = [override(settings, {"seed": base.seed + n}).pinned() for n in range(seeds)]
        trials.setdefault(run_name(runs[0]), Trial(_keyed(tuned, method), runs))
    return list(trials.values())


def _groups_of_others(method: str, methods: Sequence[str]) -> set[str]:
    """Return the groups of settings that belong to a method's rivals.

    A user's method may read any group of settings, except those of its rivals.
    """
    if not is_import_path(method):
        return set()
    own = load_method(method)
    return set(methods) - {own.Options.key, own.learner.Options.key}


def _points(axes: Axes) -> list[dict[str, str]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _keyed(values: Mapping[str, Any], method: str) -> dict[str, Any]:
    """The values that concern `method`, with `method.KEY` spelt as its own KEY if it has one."""
    options = load_method(method).Options if is_import_path(method) else None
    section = options.key if options else method
    own = {leaf: f"{section}.{leaf}" for leaf in Settings().model_dump().get(section, {})}
    added = {field.alias for field in options.model_fields.values()} - set(own) if options else ()
    own |= {leaf: f"{CUSTOM}{leaf}" for leaf in added}
    unused = Settings().model_copy(update={"method": method}).unused_sections
    keyed: dict[str, Any] = {}
    for key, value in values.items():
        group, _, leaf = key.partition(".")
        leaf = leaf.replace("_", "-")
        if key.startswith(OWN_SECTION):
            keyed |= {own[leaf]: value} if leaf in own else {}
        elif key.startswith(CUSTOM):
            keyed |= {key: value} if options and (leaf in added or not options.typed_custom) else {}
        elif group not in unused:
            keyed[key] = value
    return keyed
