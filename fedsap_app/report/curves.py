"""Figures of what changed from round to round. Each line is the mean over seeds."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from fedsap_app.report.chart import Chart, colour, shown
from fedsap_app.report.subject import Group, Subject

Row = dict[str, Any]
Read = Callable[[Group, Row], float | None]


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
