"""What a report is about: groups of runs that differ only in their seed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from fedsap_app.common.errors import InputError, suggest
from fedsap_app.common.files import FORMAT, read_stored
from fedsap_app.common.names import MODEL
from fedsap_app.report.chart import shown
from fedsap_app.results.folder import RunFolder

COMPARISON = "comparison.json"
PROBE = "linear_probe"
PRESET = "preset"  # The axis along which a comparison spans several presets.


class Entry(BaseModel):
    method: str
    varied: dict[str, str] = Field(default_factory=dict)
    tuned: dict[str, str] = Field(default_factory=dict)
    trials: int = 1
    runs: list[str]  # Folders relative to the comparison's, one per seed.


class Comparison(BaseModel):
    format: int = FORMAT
    rule: str
    entries: list[Entry] = Field(default_factory=list)
    failures: dict[str, str] = Field(default_factory=dict)


def rule_for(summary: Mapping[str, Any], rule: str) -> str:
    """A method that lacks the rule is scored by its head."""
    return "head" if figure(summary, rule) is None else rule


def figure(summary: Mapping[str, Any], rule: str, measure: str = "accuracy") -> float | None:
    """Return a run's `measure`, which is `accuracy` on test images, or `validation`."""
    if rule == PROBE:
        key = PROBE if measure == "accuracy" else f"{PROBE}_{measure}"
        probed: float | None = (summary.get("representation") or {}).get(key)
        return probed
    scored: float | None = (
        (summary[MODEL] or {}).get(measure) if rule == MODEL else summary[measure][rule]
    )
    return scored


@dataclass
class Group:
    entry: Entry
    runs: dict[int, RunFolder]  # The finished ones, by their place among the seeds.
    wanted_rule: str
    names: Mapping[str, str] = field(default_factory=dict)  # What to show for a method.

    @property
    def label(self) -> str:
        return self.label_without("")

    @property
    def title(self) -> str:
        """The label, for a figure."""
        return shown(self.label, 80)

    def label_without(self, axis: str) -> str:
        values = [(key, value) for key, value in self.entry.varied.items() if key != axis]
        varied = ", ".join(f"{key.removeprefix('method.')}={value}" for key, value in values)
        name = self.names.get(self.entry.method, self.entry.method)
        return f"{name} ({varied})" if varied else name

    @cached_property
    def summaries(self) -> dict[int, dict[str, Any]]:
        return {seed: run.read_summary() for seed, run in self.runs.items()}

    @cached_property
    def metrics(self) -> list[list[dict[str, Any]]]:
        return [run.read_metrics() for run in self.runs.values()]

    @property
    def first(self) -> RunFolder:
        return next(iter(self.runs.values()))

    @property
    def rule(self) -> str:
        return rule_for(next(iter(self.summaries.values())), self.wanted_rule)

    @property
    def curve_rule(self) -> str:
        """The rule of its curves. Only the head and the prototypes are scored round by round."""
        return "prototype" if self.rule == "prototype" else "head"

    @property
    def preset(self) -> str:
        return self.entry.varied.get(PRESET, "")


@dataclass(frozen=True)
class Subject:
    folder: Path
    groups: list[Group]
    failures: dict[str, str]
    is_comparison: bool

    @classmethod
    def open(cls, folder: Path) -> "Subject":
        if is_comparison := (folder / COMPARISON).is_file():
            unfinished = "Run the same `fedsap compare` again."
            study = read_stored(folder / COMPARISON, Comparison, unfinished)
        else:
            settings = RunFolder(folder).settings()
            rule = MODEL if settings.data.partition == "auto" else "head"
            study = Comparison(rule=rule, entries=[Entry(method=settings.method, runs=["."])])
            unfinished = f"Finish it with: fedsap resume {folder}"
        groups = []
        for entry in study.entries:
            runs = enumerate(RunFolder(folder / name) for name in entry.runs)
            groups.append(Group(entry, {n: r for n, r in runs if r.summary.exists()}, study.rule))
        if not (study.failures or any(group.runs for group in groups)):
            raise InputError(f"{folder} has no finished run. {unfinished}")
        return cls(folder, groups, study.failures, is_comparison)

    def renamed(self, names: Mapping[str, str]) -> "Subject":
        methods = list(dict.fromkeys(group.entry.method for group in self.groups))
        for name in set(names) - set(methods):
            raise InputError(f"{self.folder} has no method {name!r}. {suggest(name, methods)}")
        return replace(self, groups=[replace(group, names=names) for group in self.groups])

    @property
    def distinct(self) -> list[Group]:
        """The groups with results, without those that an axis left unchanged."""
        by_run: dict[Path, Group] = {}
        for group in self.groups:
            if group.runs:
                by_run.setdefault(group.first.path, group)
        shared = [g.first.path for g in self.groups if g.runs]
        distinct = []
        for path, group in by_run.items():
            if shared.count(path) > 1:
                varied = {PRESET: group.preset} if group.preset else {}
                group = replace(group, entry=group.entry.model_copy(update={"varied": varied}))
            distinct.append(group)
        return distinct

    def peer(self, group: Group, method: str) -> Group | None:
        """Find the group of `method` at the same point of the shared axes, if there is one."""
        ours = group.entry.varied
        same = [
            g
            for g in self.groups
            if g.entry.method == method and g.runs
            if all(ours.get(key, value) == value for key, value in g.entry.varied.items())
        ]
        return same[0] if len({g.first for g in same}) == 1 else None
