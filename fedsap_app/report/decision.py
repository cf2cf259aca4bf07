"""What the owners of the images need first: did each site gain, and what does the model miss?"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedsap_app.common.errors import listing
from fedsap_app.geometry.calibration import calibration_error
from fedsap_app.report.chart import Chart, colour
from fedsap_app.report.results import Results
from fedsap_app.runs.closing import class_rows, gains, site_rows

VERDICTS = {
    "gains": "clearly better",
    "may gain": "better, but that may be chance",
    "even": "the same",
    "may lose": "worse, but that may be chance",
    "loses": "clearly worse",
}


def decision_tables(summary: Mapping[str, Any]) -> list[Results]:
    if summary["accuracy"]["head"] is None:
        return []
    (header, *sites), (columns, *classes) = site_rows(summary), class_rows(summary)
    verdicts = Counter(gain.verdict for gain in gains(summary).values())
    told = [f"at {verdicts[key]} {words}" for key, words in VERDICTS.items() if verdicts[key]]
    notes = [f"Against training alone, on each site's own test images: {'; '.join(told)}."]
    notes = notes if told else ["This run has no gains over training alone: it needs alone=true."]
    notes.append("Head is accuracy on those images, and all classes is on every site's together.")
    if "trust" in header:
        notes.append("Trust is what one of the others' images counts for; the site chose it.")
    untested = summary["untested_classes"]
    rare = [f"Too rare to test: {listing(untested, most=100)}." if untested else ""]
    rare.append("A recall from a handful of images says little.")
    return [
        Results(list(header), [list(row) for row in sites], notes, title="Did each site gain?"),
        Results(columns, classes, rare, title="Recall of each class"),
    ]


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
