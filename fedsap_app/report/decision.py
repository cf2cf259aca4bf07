"""What the owners of the images need first: how good each site's classifier is, and its gain."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedsap_app.report.chart import Chart, colour, shown
from fedsap_app.report.results import Results
from fedsap_app.results.counts import calibration_error
from fedsap_app.results.site_tables import (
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

VERDICTS = {
    "gains": "clearly better",
    "may gain": "better, but that may be chance",
    "names more": "worse, but mostly by naming classes that it could not name alone",
    "even": "the same",
    "may lose": "worse, but that may be chance",
    "loses": "clearly worse",
}
MOST_CURVES = 20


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
    told = [f"at {verdicts[key]} {words}" for key, words in VERDICTS.items() if verdicts[key]]
    notes = [f"Against training alone, on each site's own test images: {'; '.join(told)}."]
    meanings = {
        "trust": "Trust is what one of the others' images counts for; the site chose it.",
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
    chart, found = Chart("roc", "ROC curves", caption), summary["histograms"]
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
        hits, alarms = 100 * hits / hits[-1], 100 * alarms / alarms[-1]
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
