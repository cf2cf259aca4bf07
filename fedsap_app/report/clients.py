"""Figures and tables about the clients: their classes, their classifiers and their gains."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from safetensors import safe_open

from fedsap_app.common.errors import counted
from fedsap_app.common.files import RESTORE, read_stored
from fedsap_app.config.registry import BASELINE
from fedsap_app.data.table import TEST
from fedsap_app.report.chart import Chart, colour, shown
from fedsap_app.report.results import Results
from fedsap_app.report.subject import Group, Subject
from fedsap_app.results.folder import ANSWERS, IMAGES
from fedsap_app.results.measures import Gain
from fedsap_app.results.migrations.images import read_images
from fedsap_app.results.predictions import calibration_error, measure_gain
from fedsap_app.results.tables import (
    FOUND_LEGEND,
    class_rows,
    found_rows,
    gain_rows,
    gains,
    legend,
    score_rows,
    site_models,
    threshold_rows,
)
from fedsap_app.training.tasks import TASKS

MOST_LABELS = 40
MOST_PANELS = 6
MOST_NUMBERED = 20  # Rows or columns of a heat map whose numbers can still be read.
VERDICTS = {
    "gains": "clearly better",
    "may gain": "better, but that may be chance",
    "names more": "worse, but mostly by naming classes that it could not name alone",
    "even": "the same",
    "may lose": "worse, but that may be chance",
    "loses": "clearly worse",
}
MOST_CURVES = 20


def client_charts(subject: Subject) -> Iterator[Chart]:
    if subject.distinct:
        yield _holdings(subject.distinct[0])
        yield _similarity(subject.distinct)


def _gains_of(subject: Subject, group: Group) -> dict[str, Gain]:
    """Against the comparison's `local` run where there is one, and else as the run measured it."""
    seed, summary = next(iter(group.summaries.items()))
    local = subject.peer(group, BASELINE)
    found = {} if local else gains(summary)
    for number, name in enumerate(summary["per_client"]):
        if local and seed in local.runs and local.runs[seed] != group.first:
            paths = [run.client_state(number) / ANSWERS for run in (group.first, local.runs[seed])]
            answers = [read_stored(p, list[bool], RESTORE) for p in paths if p.exists()]
            is_by_image = not group.first.settings().has_special_task
            if is_by_image and len(answers) == 2 and len(answers[0]) == len(answers[1]) > 0:
                images = read_images(paths[0].with_name(IMAGES))
                groups = torch.tensor(images.groups)[torch.tensor(images.splits) == TEST]
                found[name] = measure_gain(
                    torch.tensor(answers[0]), torch.tensor(answers[1]), groups
                )
            elif gain := _unpaired(name, summary, local.summaries[seed]):
                found[name] = gain
    return dict(sorted(found.items(), key=lambda item: item[1].difference))


def _unpaired(client: str, *summaries: dict[str, Any]) -> Gain | None:
    """Return the gain of a run that kept no answers to pair."""
    ours, alone = (summary["per_client"].get(client, {}).get("model") for summary in summaries)
    if not (ours and alone and ours["test_groups"] and alone["test_groups"]):
        return None
    return Gain.unpaired(ours["accuracy"], alone["accuracy"], ours["test_groups"])


def gains_chart(subject: Subject) -> Chart:
    chart = Chart(
        "gains",
        "Each client's gain over training alone",
        "Points of accuracy on the client's own test images, worst first, for the first seed. "
        "Each client is scored by the classifier that it ends with. "
        "A line is the 95% interval: where it crosses zero, the difference may be chance.",
    )
    found = [
        (index, group, gained)
        for index, group in enumerate(subject.distinct)
        if (gained := _gains_of(subject, group))
    ]
    if any(gain.is_balanced for *_, gained in found for gain in gained.values()):
        chart.caption = chart.caption.replace("accuracy", "balanced accuracy")
    longest = max((len(shown(name)) for *_, gained in found for name in gained), default=0)
    panels = chart.panels(len(found), per_row=2, height=2.3 + longest / 15) if found else []
    for axes, (index, group, gained) in zip(panels, found, strict=True):
        points = 100 * np.array([[g.difference, g.low, g.high] for g in gained.values()])
        axes.bar(range(len(gained)), points[:, 0], color=colour(index))
        axes.vlines(range(len(gained)), points[:, 1], points[:, 2], color="0.2", linewidth=0.8)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set(title=group.title, xlabel="client", ylabel="points")
        _label(axes, list(gained), [])
        if axes is not panels[0]:
            axes.sharey(panels[0])
        chart.numbers += [
            {"run": group.label, "client": name, "gain": gain, "low": low, "high": high}
            for name, (gain, low, high) in zip(gained, points.tolist(), strict=True)
        ]
    if panels:
        panels[0].autoscale(axis="y")
    return chart


def _holdings(group: Group) -> Chart:
    summary = next(iter(group.summaries.values()))
    chart = Chart(
        "holdings", "Who holds which class", "Labelled training images, for the first seed."
    )
    clients = list(summary["per_client"])
    classes = summary["classes"]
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
                task = TASKS[group.first.settings().data.task]
                summary = group.first.read_summary()
                names = np.array(task.output_names(summary["classes"]))[present].tolist()
                banks[group.label] = names, file.get_tensor("prototypes")[present]
    first = list(banks.items())[:MOST_PANELS]
    panels = chart.panels(len(first), per_row=2, height=3.6) if first else []
    for axes, (label, (names, rows)) in zip(panels, first, strict=True):
        unit = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
        _matrix(chart, axes, unit @ unit.T, names, names, label, cmap="RdBu_r", vmin=-1, vmax=1)
        axes.set(title=shown(label, 80), aspect="equal")
    return chart


def confusion_chart(summary: dict[str, Any]) -> Chart:
    chart = Chart("confusion", "Confusion matrix", "All sites' own test images together.")
    if tested := summary["per_class"]["model"]:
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
    picture = axes.imshow(values, aspect="auto", interpolation="nearest", **look)
    are_counts = values.dtype.kind == "i"
    chart.figure.colorbar(picture, ticks=MaxNLocator(integer=True) if are_counts else None)
    for row, column in np.argwhere(values) if max(values.shape) <= MOST_NUMBERED else ():
        value = values[row, column]
        text = str(value) if are_counts else f"{value:.2f}".replace("0.", ".").replace("1.00", "1")
        is_dark = np.dot(picture.to_rgba(value)[:3], (0.3, 0.6, 0.1)) < 0.5
        size = min(9, 80 / max(values.shape) + 1.5)
        ink = "white" if is_dark else "black"
        axes.text(column, row, text, ha="center", va="center", size=size, color=ink)
    _label(axes, columns, rows)
    chart.numbers += [
        {"quantity": what, "row": rows[r], "column": columns[c], "value": values[r, c].item()}
        for r, c in np.argwhere(values)
    ]


def _label(axes: Axes, columns: list[str], rows: list[str]) -> None:
    below, left = (list(map(shown, n)) if len(n) <= MOST_LABELS else [] for n in (columns, rows))
    upright = max(map(len, below), default=0) <= 2
    slant: dict[str, Any] = (
        {} if upright else {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    )
    axes.set_xticks(range(len(below)), below, **slant)
    if rows:
        axes.set_yticks(range(len(left)), left)


def scores_table(summary: Mapping[str, Any], by_site: bool) -> Results:
    header, *rows = score_rows(summary, by_site, in_full=True)
    notes = [
        "The classifier that predict uses, on each site's own test images. In brackets are 95% "
        "intervals, in which a patient's images or the copies of a picture count as one.",
        *legend(summary),
        "An AUROC of 0.5 is chance.",
    ]
    notes += ["A measure is undefined if one class was tested."] * any(
        "undefined" in r for r in rows
    )
    return Results(header, rows, notes, title="How good is each site's classifier?")


def found_table(summary: Mapping[str, Any]) -> list[Results]:
    if not (models := site_models(summary)):
        return []
    header, *rows = found_rows(models, summary["classes"])
    return [Results(header, rows, [FOUND_LEGEND], title="Which classes does each site name?")]


def gains_table(summary: Mapping[str, Any]) -> list[Results]:
    if not (verdicts := Counter(gain.verdict for gain in gains(summary).values())):
        return []
    header, *rows = gain_rows(summary)
    told = [
        f"at {counted(verdicts[key], 'site')} {words}"
        for key, words in VERDICTS.items()
        if verdicts[key]
    ]
    notes = [f"Against training alone, on each site's own test images: {'; '.join(told)}."]
    meanings = {
        "trust": "Trust is what one of the others' images counts for among a site's own classes.",
        "all sites' images": "On all sites' test images together, every class counts equally.",
    }
    notes += [text for column, text in meanings.items() if column in header]
    return [Results(header, rows, notes, title="Did each site gain?")]


def classes_table(summary: Mapping[str, Any]) -> list[Results]:
    header, *rows = class_rows(summary, in_full=True)
    notes = [
        "Over all sites' test images. Sensitivity is the share of a class's images that were named "
        "so, and specificity the share of the other images that were not."
    ]
    return [Results(header, rows, notes, title="Each class")] if rows else []


def thresholds_table(summary: Mapping[str, Any]) -> list[Results]:
    notes = [
        "A class is named once its probability reaches the threshold. That was set from held-out "
        "cases: the site's own, or those of all sites, pooled as counts. Sensitivity and "
        "specificity are on the site's test images, and undefined where it has none of the class."
    ]
    rows = threshold_rows(summary)
    return [Results(rows[0], rows[1:], notes, title="Operating points")] if rows else []


def roc_chart(summary: Mapping[str, Any]) -> Chart:
    caption = (
        "What each class's probability would find at other thresholds, on all sites' test images. "
        "The diagonal is chance. Sites send counts in 20 bins, so the curves have corners."
    )
    chart = Chart("roc", "ROC curves", caption)
    found = summary["histograms"]
    if not found:
        return chart
    if len(found) > MOST_CURVES:
        chart.caption += f" These are the {MOST_CURVES} classes with the lowest AUROC."
    areas = {name: summary["per_class"]["model"][name]["auroc"] or 0 for name in found}
    worst = sorted(found, key=lambda name: areas[name])[:MOST_CURVES]
    (axes,) = chart.panels(1, height=4.4)
    axes.plot([0, 100], [0, 100], color="0.6", linewidth=0.8)
    for index, name in enumerate(name for name in found if name in worst):
        hits, alarms = (np.cumsum([0, *found[name][kind][::-1]]) for kind in ("own", "others"))
        hits = 100 * hits / hits[-1]
        alarms = 100 * alarms / alarms[-1]
        axes.plot(alarms, hits, color=colour(index), label=shown(name))
        chart.numbers += [
            {"class": name, "false_alarms": x, "sensitivity": y}
            for x, y in dict.fromkeys(zip(alarms.tolist(), hits.tolist(), strict=True))
        ]
    axes.set(xlabel="false alarms: 100 − specificity (%)", ylabel="sensitivity (%)", aspect="equal")
    chart.legend()
    return chart


def calibration_chart(summary: Mapping[str, Any]) -> Chart:
    each = [
        site["calibration"] for site in summary["per_client"].values() if site.get("calibration")
    ]
    bins = [row for row in np.sum(each, 0).tolist() if row[0]] if each else []
    chart = Chart("calibration", "Can the confidence be believed?", "")
    if not bins:
        return chart
    chart.caption = (
        "All sites' test images, in tenths of the confidence that predict gives them; the numbers "
        "count the images. On the diagonal, confidence equals accuracy. The mean gap is "
        f"{100 * calibration_error(bins):.1f} points."
    )
    (axes,) = chart.panels(1, height=3.4)
    chart.numbers = [
        {"images": int(n), "confidence": 100 * sure / n, "accuracy": 100 * right / n}
        for n, sure, right in bins
    ]
    images, sure, right = np.array([list(row.values()) for row in chart.numbers], float).T
    axes.plot([0, 100], [0, 100], color="0.6", linewidth=0.8)
    axes.scatter(sure, right, 15 + 200 * images / images.sum(), color=colour(0))
    for count, x, y in zip(images, sure, right, strict=True):
        axes.annotate(f"{count:.0f}", (x, y), (0, 9), textcoords="offset points", ha="center")
    axes.set(xlabel="confidence (%)", ylabel="accuracy (%)", ylim=(-5, 115))
    axes.set_yticks(range(0, 101, 20))
    return chart
