"""Figures of what changed from round to round, also as wide as a paper's column."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from fedsap_app.report.chart import BELOW, Chart, colour, shown
from fedsap_app.report.subject import PRESET, Group, Subject, figure

Row = dict[str, Any]
Read = Callable[[Group, Row], float | None]
COLUMN = 3.3, 2.4  # Inches.
SPREAD = "The mean over seeds, with one standard deviation."
LEGEND_ROW = 0.17


def curves(subject: Subject) -> Iterator[Chart]:
    groups = subject.distinct
    if not any(len(group.metrics[0]) > 1 for group in groups):
        return
    yield _accuracy(groups)
    rows = [row for group in groups for row in group.metrics[0]]
    yield from _both_rules(groups, rows)
    yield from _loss_terms(groups, rows)
    yield from _features(groups)


def _both_rules(groups: list[Group], rows: list[Row]) -> Iterator[Chart]:
    first = groups[0].first
    has_prototypes = any(row.get("accuracy", {}).get("prototype") is not None for row in rows)
    if has_prototypes and (progress := first.progress()) and progress.shows_rules(first.settings()):
        caption = (
            "Test accuracy on each client's own images, when the model's last layer names the "
            "class (head), and when the nearest prototype does."
        )
        rules = {f"{rule} (%)": _percent(rule) for rule in ("head", "prototype")}
        yield _by_round(Chart("rules", "Accuracy by both rules", caption), groups, rules)


def _loss_terms(groups: list[Group], rows: list[Row]) -> Iterator[Chart]:
    weighted = sorted({name for row in rows for name in row["loss_weights"]})
    terms = sorted({k.removeprefix("loss/") for r in rows for k in r["train"] if "loss/" in k})
    weights = {name.replace("_", "-"): _field("loss_weights", name) for name in weighted}
    chart = Chart("curriculum", "Curriculum", "The weight that the server gave each loss term.")
    yield _by_round(chart, groups, weights)

    losses = {name.replace("_", "-"): _field("train", f"loss/{name}") for name in terms}
    chart = Chart("losses", "Loss terms", "Each term before weighting, as the mean over clients.")
    yield _by_round(chart, groups, losses)

    gradients = {
        "cross-entropy": _field("train", "gradient/cross_entropy"),
        "alignment, weighted": _weighted_alignment,
        "alignment, unweighted": _field("train", "gradient/alignment"),
    }
    caption = (
        "Gradient norms at the features, on each client's first batch of a round. Where "
        "weighted alignment outweighs cross-entropy early, immature prototypes steer training."
    )
    chart = Chart("gradients", "The maturity gap", caption)
    yield _by_round(chart, groups, gradients if "alignment" in weighted else {})


def _features(groups: list[Group]) -> Iterator[Chart]:
    """The silhouette, and the pseudo-labels that depend on it."""
    starts = set()
    for group in groups:
        guessing = [row["round"] for row in group.metrics[0] if "count/accepted" in row["train"]]
        starts |= set(guessing[:1])
    caption = "How well each client's validation features cluster by class, from −1 to 1."
    caption += " Pseudo-labelling starts at the dashed line." if starts else ""
    chart = Chart("silhouette", "Silhouette", caption)
    yield _by_round(chart, groups, {"silhouette": lambda _, row: row.get("silhouette")}, starts)

    shares = {
        "accepted (%)": _share("count/accepted", "count/unlabelled"),
        "right (%)": _share("count/right", "count/accepted"),
    }
    caption = (
        "The share of unlabelled images that passed the threshold and, where a simulation hid "
        "the true labels, the share of those that were right."
    )
    yield _by_round(Chart("pseudo-labels", "Pseudo-labels", caption), groups, shares)


def _percent(rule: str) -> Read:
    def read(group: Group, row: Row) -> float | None:
        share = row.get("accuracy", {}).get(rule)
        return None if share is None else 100 * share

    return read


def _share(part: str, whole: str) -> Read:
    def read(group: Group, row: Row) -> float | None:
        train = row["train"]
        return 100 * train[part] / train[whole] if part in train and train.get(whole) else None

    return read


def _field(section: str, name: str) -> Read:
    return lambda group, row: row[section].get(name)


def _weighted_alignment(group: Group, row: Row) -> float | None:
    norm = row["train"].get("gradient/alignment")
    return None if norm is None else norm * row["loss_weights"]["alignment"]


def _series(group: Group, read: Read) -> dict[int, float]:
    values: dict[int, list[float]] = {}
    for row in (row for rows in group.metrics for row in rows):
        if (value := read(group, row)) is not None:
            values.setdefault(row["round"], []).append(value)
    return {number: fmean(each) for number, each in sorted(values.items())}


def _by_round(
    chart: Chart, groups: Sequence[Group], quantities: dict[str, Read], marks: Iterable[int] = ()
) -> Chart:
    quantities = {
        n: read for n, read in quantities.items() if any(_series(g, read) for g in groups)
    }
    if not quantities:
        return chart
    for axes, (name, read) in zip(chart.panels(len(quantities)), quantities.items(), strict=True):
        for index, group in enumerate(groups):
            series = _series(group, read)
            _line(axes, list(series), list(series.values()), group.title, index)
            chart.numbers += [
                {"run": group.label, "quantity": name, "round": number, "value": value}
                for number, value in series.items()
            ]
        for number in marks:
            axes.axvline(number, color="0.5", linestyle="--", linewidth=0.8)
        axes.set(title=name, xlabel="round")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    chart.legend()
    return chart


def _accuracy(groups: Sequence[Group]) -> Chart:
    chart = Chart(
        "accuracy",
        "Accuracy by round and by bytes sent",
        "Test accuracy on each client's own images, as the mean over clients. Bytes count both "
        "directions and all clients.",
    )
    by_round, by_bytes = chart.panels(2, height=3.4)
    for index, group in enumerate(groups):
        rule = group.curve_rule
        series = _series(group, lambda _, row, rule=rule: row.get("accuracy", {}).get(rule))  # type: ignore[misc]
        per_round = _series(group, lambda _, row: sum(row["bytes"].values()) / 1e6)
        sent = dict(zip(per_round, accumulate(per_round.values()), strict=True))
        sent |= _series(group, _megabytes_so_far)  # Right also where earlier lines were lost.
        percent = [100 * value for value in series.values()]
        label = f"{group.title}, by {rule}"
        _line(by_round, list(series), percent, label, index)
        if any(sent.values()):
            _line(by_bytes, [sent[number] for number in series], percent, label, index)
        elif percent:
            by_bytes.axhline(percent[-1], color=colour(index), linestyle=":")
        chart.numbers += [
            {"run": group.label, "rule": rule, "round": n, "megabytes": sent[n], "accuracy": value}
            for n, value in zip(series, percent, strict=True)
        ]
    if not chart.numbers:
        return chart
    by_round.set(xlabel="round", ylabel="accuracy (%)")
    by_round.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    by_bytes.set(xlabel="megabytes sent; dotted: final accuracy with none", xscale="log")
    by_bytes.sharey(by_round)
    by_bytes.xaxis.set_major_formatter("{x:g}")
    by_bytes.xaxis.set_minor_formatter(NullFormatter())
    low, high = by_bytes.get_xlim()
    if high < 100 * low:
        by_bytes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    chart.legend()
    return chart


def _megabytes_so_far(_: object, row: Mapping[str, Any]) -> float | None:
    return sum(row["bytes_so_far"].values()) / 1e6 if "bytes_so_far" in row else None


def _line(axes: Axes, x: Sequence[float], y: Sequence[float], label: str, index: int) -> None:
    if x:
        axes.plot(x, y, color=colour(index), label=label, marker="." if len(x) < 12 else "")


def tally_charts(subject: Subject) -> Iterator[Chart]:
    tallies: dict[str, dict[str, dict[tuple[str, int], float]]] = {}
    for group in subject.distinct:
        for row in group.metrics[0]:
            for key, count in row["train"].items():
                if found := re.fullmatch(r"count/(\w+)/(.+)", key):
                    cells = tallies.setdefault(found[1], {}).setdefault(group.label, {})
                    cells[found[2], row["round"]] = count
    for what, runs in tallies.items():
        chart = Chart(what, f"{what.capitalize()} by round", "The sum over each round's clients.")
        choices = sorted({choice for cells in runs.values() for choice, _ in cells})
        for axes, (label, cells) in zip(chart.panels(len(runs)), runs.items(), strict=True):
            below = dict.fromkeys(sorted({number for _, number in cells}), 0.0)
            for index, choice in enumerate(choices):
                counts = [cells.get((choice, number), 0) for number in below]
                bottom = list(below.values())
                axes.bar(
                    list(below), counts, bottom=bottom, color=colour(index), label=shown(choice)
                )
                for number, count in zip(below, counts, strict=True):
                    below[number] += count
                    chart.numbers.append(
                        {"run": label, "round": number, "for": choice, what: count}
                    )
            axes.set(title=shown(label, 80), xlabel="round", ylabel=what)
            for axis in axes.xaxis, axes.yaxis:
                axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        chart.legend()
        yield chart


def paper_charts(subject: Subject) -> Iterator[Chart]:
    groups = [group for group in subject.groups if group.runs]
    for key in dict.fromkeys(key for group in groups for key in group.entry.varied):
        if key != PRESET:
            yield _by_setting(groups, key)
    if groups:
        yield _values_by_round(subject.distinct)


def _spread(values: list[float]) -> tuple[float, float]:
    return 100 * float(np.mean(values)), 100 * float(np.std(values, ddof=len(values) > 1))


def _values_by_round(groups: list[Group]) -> Chart:
    """A row of panels, with one for each preset."""
    chart = Chart("paper-rounds", "Accuracy by round, for a paper", f"{SPREAD} On own images.")
    presets = list(dict.fromkeys(group.preset for group in groups))
    labels = [f"{shown(g.label_without(PRESET), 80)}, by {g.curve_rule}" for g in groups]
    panels = {}
    for number, preset in enumerate(presets, 1):
        axes = chart.figure.add_subplot(1, len(presets), number, xlabel="round")
        axes.set(title=shown(preset), ylabel="accuracy on own images (%)" if number == 1 else "")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        panels[preset] = axes
    for group, label in zip(groups, labels, strict=True):
        seeds = _accuracies_by_round(group)
        if len(seeds) < 2:
            continue
        axes = panels[group.preset]
        tint = colour(list(dict.fromkeys(labels)).index(label))
        mean, deviation = np.array([_spread(values) for values in seeds.values()]).T
        axes.plot(list(seeds), mean, color=tint, label=label, linewidth=1)
        band = mean - deviation, mean + deviation
        axes.fill_between(list(seeds), *band, color=tint, alpha=0.2, linewidth=0)
        chart.numbers += [
            {"run": group.label, "rule": group.curve_rule, "round": number, "accuracy": m, "sd": d}
            for number, m, d in zip(seeds, mean.tolist(), deviation.tolist(), strict=True)
        ]
    return _finished(chart)


def _accuracies_by_round(group: Group) -> dict[int, list[float]]:
    seeds: dict[int, list[float]] = {}
    for row in chain(*group.metrics):
        if (value := row.get("accuracy", {}).get(group.curve_rule)) is not None:
            seeds.setdefault(row["round"], []).append(value)
    return seeds


def _by_setting(groups: list[Group], key: str) -> Chart:
    setting = key.removeprefix("method.")
    caption = f"{SPREAD} A dotted line is a method without that setting."
    chart = Chart(
        "paper-by-" + re.sub(r"[^\w.-]", "-", setting), f"Accuracy against {setting}", caption
    )
    values = list(dict.fromkeys(g.entry.varied[key] for g in groups if key in g.entry.varied))
    with suppress(ValueError):
        values = sorted(values, key=float)
    lines: dict[tuple[str, str], dict[str | None, tuple[float, float]]] = {}
    for group in groups:
        scores = [figure(summary, group.rule) for summary in group.summaries.values()]
        if found := [score for score in scores if score is not None]:
            line = lines.setdefault((group.label_without(key), group.rule), {})
            line[group.entry.varied.get(key)] = _spread(found)
    axes = chart.figure.add_subplot(xlabel=setting, ylabel="accuracy (%)")
    for index, ((label, rule), line) in enumerate(lines.items()):
        legend = f"{shown(label, 80)}, by {rule.replace('_', ' ')}"
        if None in line:
            axes.axhline(line[None][0], color=colour(index), linestyle=":", label=legend)
        else:
            places = [place for place, value in enumerate(values) if value in line]
            mean, deviation = np.array([line[values[place]] for place in places]).T
            axes.errorbar(
                places,
                mean,
                deviation,
                fmt=".-",
                color=colour(index),
                label=legend,
            )
        chart.numbers += [
            {"run": label, setting: value, "accuracy": m, "sd": d} for value, (m, d) in line.items()
        ]
    axes.set_xticks(range(len(values)), map(shown, values))
    return _finished(chart)


def _finished(chart: Chart) -> Chart:
    """Size the figure for one column, or for two if it has several panels, and add the legend."""
    lines: dict[str, Artist] = {}
    for axes in chart.figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        lines |= dict(zip(labels, handles, strict=True))
    width = min(len(chart.figure.axes), 2)
    columns = width * (1 if max(map(len, lines), default=0) > 22 else 2)
    height = COLUMN[1] + LEGEND_ROW * math.ceil(len(lines) / columns)
    chart.figure.set_size_inches(width * COLUMN[0], height)
    if lines:
        chart.figure.legend(list(lines.values()), list(lines), loc=BELOW, ncols=columns, fontsize=7)
    return chart
