"""Figures as wide as a paper's column."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedsap_app.report import lettering
from fedsap_app.report.chart import BELOW, Chart, colour
from fedsap_app.report.subject import Group, Subject, figure

COLUMN = 3.3, 2.4  # Inches.
SPREAD = "The mean over seeds, with one standard deviation."
LEGEND_ROW = 0.17


def paper_charts(subject: Subject) -> Iterator[Chart]:
    groups = [group for group in subject.groups if group.runs]
    for key in dict.fromkeys(key for group in groups for key in group.entry.varied):
        yield _by_setting(groups, key)
    yield _by_round(subject.distinct)


def _spread(values: list[float]) -> tuple[float, float]:
    return 100 * float(np.mean(values)), 100 * float(np.std(values, ddof=len(values) > 1))


def _by_round(groups: list[Group]) -> Chart:
    caption = f"{SPREAD} On each client's own images, by the head or the prototype rule."
    chart = Chart("paper-rounds", "Accuracy by round, for a paper", caption)
    axes = chart.figure.add_subplot(xlabel="round", ylabel="accuracy on own images (%)")
    for index, group in enumerate(groups):
        rule = "prototype" if group.rule == "prototype" else "head"
        seeds: dict[int, list[float]] = {}
        for row in (row for rows in group.metrics for row in rows):
            if (value := row.get("accuracy", {}).get(rule)) is not None:
                seeds.setdefault(row["round"], []).append(value)
        if len(seeds) < 2:
            continue
        mean, deviation = np.array([_spread(values) for values in seeds.values()]).T
        axes.plot(list(seeds), mean, color=colour(index), label=group.title, linewidth=1)
        band = mean - deviation, mean + deviation
        axes.fill_between(list(seeds), *band, color=colour(index), alpha=0.2, linewidth=0)
        chart.numbers += [
            {"run": group.label, "rule": rule, "round": number, "accuracy": m, "sd": d}
            for number, m, d in zip(seeds, mean.tolist(), deviation.tolist(), strict=True)
        ]
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _finished(chart, axes)


def _by_setting(groups: list[Group], key: str) -> Chart:
    shown = key.removeprefix("method.")
    caption = f"{SPREAD} A dotted line is a method without that setting."
    chart = Chart(
        "paper-by-" + re.sub(r"[^\w.-]", "-", shown), f"Accuracy against {shown}", caption
    )
    values = list(dict.fromkeys(g.entry.varied[key] for g in groups if key in g.entry.varied))
    with suppress(ValueError):
        values = sorted(values, key=float)
    lines: dict[str, dict[str | None, tuple[float, float]]] = {}
    for group in groups:
        scores = [figure(summary, group.rule) for summary in group.summaries.values()]
        if found := [score for score in scores if score is not None]:
            line = lines.setdefault(group.label_without(key), {})
            line[group.entry.varied.get(key)] = _spread(found)
    rule = groups[0].wanted_rule.replace("_", " ")
    axes = chart.figure.add_subplot(xlabel=shown, ylabel=f"accuracy, {rule} (%)")
    for index, (label, line) in enumerate(lines.items()):
        if None in line:
            axes.axhline(
                line[None][0], color=colour(index), linestyle=":", label=lettering.shown(label, 80)
            )
        else:
            places = [place for place, value in enumerate(values) if value in line]
            mean, deviation = np.array([line[values[place]] for place in places]).T
            axes.errorbar(
                places,
                mean,
                deviation,
                fmt=".-",
                color=colour(index),
                label=lettering.shown(label, 80),
            )
        chart.numbers += [
            {"run": label, shown: value, "accuracy": m, "sd": d} for value, (m, d) in line.items()
        ]
    axes.set_xticks(range(len(values)), map(lettering.shown, values))
    return _finished(chart, axes)


def _finished(chart: Chart, axes: Axes) -> Chart:
    labels = axes.get_legend_handles_labels()[1]
    columns = 1 if max(map(len, labels), default=0) > 22 else 2
    chart.figure.set_size_inches(COLUMN[0], COLUMN[1] + LEGEND_ROW * -(-len(labels) // columns))
    if labels:
        chart.figure.legend(loc=BELOW, ncols=columns, fontsize=7)
    return chart
