"""Figures about the clients and their classes, from each method's first seed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from safetensors import safe_open

from fedsap_app.config.registry import BASELINE
from fedsap_app.report.chart import Chart, colour
from fedsap_app.report.subject import Group, Subject

MOST_LABELS = 40
MOST_PANELS = 6


def client_charts(subject: Subject) -> Iterator[Chart]:
    if subject.distinct:
        yield _gains(subject)
        yield _holdings(subject.distinct[0])
        yield _similarity(subject.distinct)
        if not subject.is_comparison:
            yield _confusion(subject.distinct[0])


def _gains_of(subject: Subject, group: Group) -> dict[str, float]:
    seed, summary = next(iter(group.summaries.items()))
    local = subject.peer(group, BASELINE)
    if local and local.first == group.first:
        return {}
    alone = local.summaries.get(seed, {}).get("per_client", {}) if local else {}
    gains = {}
    for name, client in summary["per_client"].items():
        by_itself: dict[str, Any] = alone.get(name) or client.get("alone") or {}
        ours = client.get("accuracy", {}).get(group.rule)
        theirs = by_itself.get("accuracy", {}).get(group.rule.replace("prototype", "head"))
        if ours is not None and theirs is not None:
            gains[name] = 100 * (ours - theirs)
    return dict(sorted(gains.items(), key=lambda item: item[1]))


def _gains(subject: Subject) -> Chart:
    chart = Chart(
        "gains",
        "Each client's gain over training alone",
        "Points of test accuracy, worst first, for the first seed. One client's test set is small, "
        "so a single bar is noisy.",
    )
    found = [
        (index, group, gains)
        for index, group in enumerate(subject.distinct)
        if (gains := _gains_of(subject, group))
    ]
    panels = chart.panels(len(found), per_row=2, height=2.4) if found else []
    for axes, (index, group, gains) in zip(panels, found, strict=True):
        axes.bar(range(len(gains)), list(gains.values()), color=colour(index))
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set(title=group.label, xlabel="client", ylabel="points")
        _label(axes, list(gains), [])
        if axes is not panels[0]:
            axes.sharey(panels[0])
        chart.numbers += [{"run": group.label, "client": n, "gain": g} for n, g in gains.items()]
    if panels:
        panels[0].autoscale(axis="y")
    return chart


def _holdings(group: Group) -> Chart:
    summary = next(iter(group.summaries.values()))
    chart = Chart(
        "holdings", "Who holds which class", "Labelled training images, for the first seed."
    )
    clients, classes = list(summary["per_client"]), summary["classes"]
    counts = [
        [summary["per_client"][c]["class_counts"].get(k, 0) for c in clients] for k in classes
    ]
    if not classes:
        return chart
    (axes,) = chart.panels(1, height=3.6)
    _matrix(chart, axes, np.array(counts), classes, clients, "images", cmap="Blues", vmin=0)
    axes.set(xlabel="client", ylabel="class")
    return chart


def _similarity(groups: list[Group]) -> Chart:
    chart = Chart(
        "similarity",
        "Prototype similarity",
        "Cosines between the final prototypes, for the first seed. Low means well apart.",
    )
    banks = {}
    for group in groups:
        with safe_open(group.first.checkpoint, "numpy") as file:
            if "present" in file.keys() and file.get_tensor("present").any():  # noqa: SIM118
                present = file.get_tensor("present")
                names = np.array(group.first.read_summary()["classes"])[present].tolist()
                banks[group.label] = names, file.get_tensor("prototypes")[present]
    shown = list(banks.items())[:MOST_PANELS]
    panels = chart.panels(len(shown), per_row=2, height=3.6) if shown else []
    for axes, (label, (names, rows)) in zip(panels, shown, strict=True):
        unit = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
        _matrix(chart, axes, unit @ unit.T, names, names, label, cmap="RdBu_r", vmin=-1, vmax=1)
        axes.set(title=label, aspect="equal")
    return chart


def _confusion(group: Group) -> Chart:
    summary = next(iter(group.summaries.values()))
    chart = Chart("confusion", "Confusion matrix", "The head, on all clients' own test images.")
    if tested := summary["per_class"].get("head"):
        names = summary["classes"]
        counts = [[row["predicted_as"].get(name, 0) for name in names] for row in tested.values()]
        (axes,) = chart.panels(1, height=4.6)
        _matrix(chart, axes, np.array(counts), list(tested), names, "images", cmap="Blues", vmin=0)
        axes.set(xlabel="predicted", ylabel="true")
    return chart


def _matrix(
    chart: Chart,
    axes: Axes,
    values: np.ndarray,
    rows: list[str],
    columns: list[str],
    what: str,
    **look: Any,
) -> None:
    chart.figure.colorbar(axes.imshow(values, aspect="auto", interpolation="nearest", **look))
    _label(axes, columns, rows)
    chart.numbers += [
        {"quantity": what, "row": rows[r], "column": columns[c], "value": values[r, c].item()}
        for r, c in np.argwhere(values)
    ]


def _label(axes: Axes, columns: list[str], rows: list[str]) -> None:
    shown = columns if len(columns) <= MOST_LABELS else []
    upright = max(map(len, shown), default=0) <= 2
    slant: dict[str, Any] = (
        {} if upright else {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    )
    axes.set_xticks(range(len(shown)), shown, **slant)
    if rows:
        shown = rows if len(rows) <= MOST_LABELS else []
        axes.set_yticks(range(len(shown)), shown)
