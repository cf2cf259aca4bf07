"""Figures as wide as a paper's column."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import numpy as np
from matplotlib.artist import Artist
from matplotlib.ticker import MaxNLocator

from fedsap_app.report.chart import BELOW, Chart, colour, shown
from fedsap_app.report.subject import PRESET, Group, Subject, figure

COLUMN = 3.3, 2.4  # Inches.
SPREAD = "The mean over seeds, with one standard deviation."
LEGEND_ROW = 0.17


def paper_charts(subject: Subject) -> Iterator[Chart]:
    groups = [group for group in subject.groups if group.runs]
    for key in dict.fromkeys(key for group in groups for key in group.entry.varied):
        if key != PRESET:
            yield _by_setting(groups, key)
    if groups:
        yield _by_round(subject.distinct)


def _spread(values: list[float]) -> tuple[float, float]:
    return 100 * float(np.mean(values)), 100 * float(np.std(values, ddof=len(values) > 1))


def _by_round(groups: list[Group]) -> Chart:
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
        axes, tint = panels[group.preset], colour(list(dict.fromkeys(labels)).index(label))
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
