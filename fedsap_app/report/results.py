"""The table of results, as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from rich.filesize import decimal

from fedsap_app.common.errors import InputError, suggest
from fedsap_app.common.names import MODEL, csv_text, printable
from fedsap_app.config.registry import BASELINE, METHODS, traits_of
from fedsap_app.report.subject import PRESET, PROBE, Group, Subject, figure
from fedsap_app.results.folder import SCORES_HEADER
from fedsap_app.results.measures import REPRESENTATION
from fedsap_app.results.tables import short_findings


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds in points, their standard deviation, and half its 95% interval's width."""

    mean: float
    deviation: float | None = None
    margin: float | None = None

    @classmethod
    def of(cls, fractions: Sequence[float | None], scale: float = 100) -> "Estimate | None":
        from scipy.stats import t

        values = [scale * value for value in fractions if value is not None]
        if len(values) < 2:
            return cls(values[0]) if values else None
        deviation = stdev(values)
        margin = float(t.ppf(0.975, len(values) - 1)) * deviation / len(values) ** 0.5
        return cls(fmean(values), deviation, margin)


@dataclass(frozen=True)
class Results:
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    numbers: list[dict[str, object]] = field(default_factory=list)
    title: str = ""

    def markdown(self) -> str:
        rows = [
            [re.sub(r"([|<>\[\]*`\\])", r"\\\1", c) for c in r] for r in [self.header, *self.rows]
        ]
        widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = [" | ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)) for row in rows]
        return "\n".join([*(f"| {line} |" for line in lines), "", *self.notes]) + "\n"

    def latex(self) -> str:
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in [self.header, *self.rows])
        columns = "l" + "r" * (len(self.header) - 1)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
        return "\n".join([*lines, r"\end{tabular}", "", *map(_latex, self.notes)]) + "\n"


def booktabs(table: Results, columns: Sequence[str], names: Mapping[str, str]) -> str:
    """The first column and those named as in results.csv, or all of them."""
    keys = [title.lower().replace(" ", "_") for title in table.header]
    wanted = [column.strip().lower().replace("-", "_").replace(" ", "_") for column in columns]
    known = [key.replace("-", "_") for key in keys]
    for column in set(wanted) - set(known):
        raise InputError(f"The table has no column {column!r}. {suggest(column, known)}")
    places = list(dict.fromkeys([0, *map(known.index, wanted or known)]))
    renamed = {f"Minus {method}": f"Minus {name}" for method, name in names.items()}
    header, *rows = (
        " & ".join(_latex(row[place]) for place in places) + r" \\"
        for row in ([renamed.get(title, title) for title in table.header], *table.rows)
    )
    opening = rf"\begin{{tabular}}{{l{'r' * (len(places) - 1)}}}"
    lines = [opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*lines, *(f"% {printable(note)}" for note in table.notes)]) + "\n"


def to_csv(rows: Sequence[dict[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(dict.fromkeys(k for r in rows for k in r)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(
        {k: csv_text(v) if isinstance(v, str) else v for k, v in r.items()} for r in rows
    )
    return text.getvalue()


def all_scores(subject: Subject) -> str:
    """Every run's scores.csv in one, each row led by its method, varied settings and seed."""
    axes = list(dict.fromkeys(key for group in subject.distinct for key in group.entry.varied))
    parts = [_cells(["method", *axes, "seed"]), SCORES_HEADER]
    for group in subject.distinct:
        point = [group.entry.method, *(group.entry.varied.get(key, "") for key in axes)]
        for run in group.runs.values():
            lead = _cells([*point, str(run.settings().seed)])
            parts += [lead + line for line in run.read_scores()]
    return "".join(parts)


def _cells(cells: Sequence[str]) -> str:
    """The start of a line of CSV."""
    text = io.StringIO()
    csv.writer(text, lineterminator=",").writerow(map(csv_text, cells))
    return text.getvalue()


def tabulate(subject: Subject) -> Results:
    tuning = any(group.entry.trials > 1 for group in subject.groups)
    titles = ["Accuracy", *_references(subject, subject.groups[0]), "All classes"]
    header = ["Method", "Rule", *titles, "Sent per round", "Seconds per round"]
    header += ["Tuned", "Seeds"] if tuning else ["Seeds"]
    rows = []
    numbers = []
    for group in subject.groups:
        if group.summaries:
            cells, figures = _row(subject, group)
        else:
            cells = {"Method": group.label, "Rule": "failed", "Seeds": "0"}
            figures = {"seeds": 0}
        rows.append([cells.get(title, "-") for title in header])
        numbers.append({"method": group.entry.method, **group.entry.varied, **figures})
    return Results(header, _without_repeats(subject, rows), _notes(subject, tuning), numbers)


def _references(subject: Subject, group: Group) -> dict[str, Group | None]:
    """The groups from which a row's differences are taken, by the title of their column."""
    if not subject.is_comparison:
        return {}
    first = subject.groups[0].entry
    found = {f"Minus {name}": subject.peer(group, name) for name in (BASELINE, first.method)}
    if set(first.varied) - {PRESET}:  # Across the varied axes, within a preset.
        found["Minus first row"] = next(g for g in subject.groups if g.preset == group.preset)
    return found


def _row(subject: Subject, group: Group) -> tuple[dict[str, str], dict[str, object]]:
    """A group's cells by their titles, and its figures for results.csv."""
    entry = group.entry
    summaries = list(group.summaries.values())
    own = Estimate.of([figure(summary, group.rule) for summary in summaries])
    on_all = Estimate.of([_on_all_classes(summary, group.rule) for summary in summaries])
    gains = {title: _paired(group, other) for title, other in _references(subject, group).items()}
    sent = fmean(sum(summary["bytes_per_round"].values()) for summary in summaries)
    seconds = fmean(summary["seconds_per_round"] for summary in summaries)
    tuned = ", ".join(f"{key}={value}" for key, value in entry.tuned.items())
    cells = {
        "Method": group.label,
        "Rule": group.rule,
        "Accuracy": with_deviation(own),
        **{title: with_interval(gain) for title, gain in gains.items()},
        "All classes": with_deviation(on_all),
        "Sent per round": decimal(round(sent)),
        "Seconds per round": f"{seconds:.2f}",
        "Tuned": f"{tuned or 'nothing'} (best of {entry.trials})",
        "Seeds": str(len(summaries)),
    }
    figures: dict[str, object] = {"rule": group.rule}
    for title, estimate in {"Accuracy": own, **gains, "All classes": on_all}.items():
        figures |= _figures(title.lower().replace(" ", "_"), estimate)
    figures |= {"bytes_per_round": sent, "seconds_per_round": seconds, "seeds": len(summaries)}
    figures |= {"tuned": tuned, "trials": entry.trials, "note": _caveat(entry.method)}
    return cells, figures


def _figures(key: str, estimate: Estimate | None) -> dict[str, object]:
    values = (estimate.mean, estimate.margin, estimate.deviation) if estimate else (None,) * 3
    return dict(zip((key, f"{key}_95", f"{key}_sd"), values, strict=True))


def _on_all_classes(summary: Mapping[str, Any], rule: str) -> float | None:
    found: float | None = summary[MODEL if rule == MODEL else "accuracy"]["all_classes"]
    return found


def _without_repeats(subject: Subject, rows: list[list[str]]) -> list[list[str]]:
    """A method whose row is the same all along the axes stands once, at the end."""
    by_method: dict[str, set[tuple[object, ...]]] = defaultdict(set)
    for group, (_, *cells) in zip(subject.groups, rows, strict=True):
        by_method[group.entry.method].add((*group.entry.runs, *cells))
    varying = []
    constant = {}
    for group, row in zip(subject.groups, rows, strict=True):
        method = group.entry.method
        if len(by_method[method]) == 1 and len(subject.groups) > len(by_method):
            constant[method] = [group.names.get(method, method), *row[1:]]
        else:
            varying.append(row)
    return [*varying, *constant.values()]


def tabulate_encoders(subject: Subject) -> Results | None:
    """The measures of the encoders that were trained without labels, if there are any."""
    rows = []
    numbers = []
    for group in subject.distinct:
        seeds = [s["representation"] for s in group.summaries.values() if s.get("representation")]
        if not seeds:
            continue
        cells: list[str] = []
        row: dict[str, object] = {"method": group.entry.method, **group.entry.varied}
        for key, (_, is_accuracy) in REPRESENTATION.items():
            estimate = Estimate.of([seed.get(key) for seed in seeds], 100 if is_accuracy else 1)
            cells.append(with_deviation(estimate, digits=1 if is_accuracy else 2))
            row |= _figures(key, estimate)
        rows.append([group.label, *cells])
        numbers.append(row)
    header = ["Encoder", *(title for title, _ in REPRESENTATION.values())]
    note = "On all clients' test images together. Higher is better; uniformity cannot pass about 4."
    return Results(header, rows, [note], numbers) if rows else None


def _paired(group: Group, other: Group | None) -> Estimate | None:
    if other is None or other is group or (group.rule == PROBE) != (other.rule == PROBE):
        return None  # A probe is tested on all classes, and a client on its own.
    pairs = [
        (figure(summary, group.rule), figure(other.summaries[seed], other.rule))
        for seed, summary in group.summaries.items()
        if seed in other.summaries
    ]
    return Estimate.of([a - b for a, b in pairs if a is not None and b is not None])


def with_deviation(estimate: Estimate | None, digits: int = 1) -> str:
    if estimate is None:
        return "-"
    mean = f"{estimate.mean:.{digits}f}"
    return mean if estimate.deviation is None else f"{mean} ± {estimate.deviation:.{digits}f}"


def with_interval(difference: Estimate | None) -> str:
    if difference is None:
        return "-"
    mean = difference.mean
    margin = difference.margin
    if margin is None:
        return f"{mean:+.1f}"
    return f"{mean:+.1f} ({mean - margin:+.1f} to {mean + margin:+.1f})"


def _notes(subject: Subject, tuning: bool) -> list[str]:
    notes = ["Test accuracy in percent after the last round, as the mean over clients."]
    if subject.is_comparison:
        notes.append("± is the standard deviation over seeds.")
        notes.append("Differences are paired by seed, with a 95% t-interval in brackets.")
    if any(group.runs and group.rule == PROBE for group in subject.groups):
        notes.append("A linear probe is instead trained and tested on all clients' images.")
    for group in subject.distinct:
        seeds = [short_findings(summary) for summary in group.summaries.values()]
        for what in dict.fromkeys(what for seed in seeds for what in seed):
            each = ", ".join(seed.get(what, "none yet") for seed in seeds)
            by_seed = ", by seed" if len(seeds) > 1 else ""
            notes.append(f"The {what} of {group.label}{by_seed}: {each}.")
    if tuning:
        notes.append("Settings were chosen on the first seed's validation images.")
    notes += filter(None, dict.fromkeys(_caveat(group.entry.method) for group in subject.groups))
    return notes + [f"{name} failed: {reason}" for name, reason in subject.failures.items()]


def _caveat(method: str) -> str:
    """A report imports no code that a run folder names."""
    return traits_of(method).caveat if method in METHODS else ""


def _latex(text: str) -> str:
    words = {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "±": r"$\pm$"}
    return re.sub(r"[\\~^±&%$#_{}]", lambda found: words.get(found[0], f"\\{found[0]}"), text)
