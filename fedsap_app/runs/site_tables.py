"""The rows that the closing table and the report share. All are of the classifier in use."""

from collections.abc import Mapping
from typing import Any

from fedsap_app.common.errors import listing
from fedsap_app.common.names import MODEL
from fedsap_app.common.tables import percent
from fedsap_app.evaluation.gain import Gain
from fedsap_app.evaluation.measures import ClassMeasures, Measures

Rows = list[list[str]]  # The first is the header.
MEAN = "Mean"


def gains(summary: Mapping[str, Any]) -> dict[str, Gain]:
    return {name: Gain(**s["gain"]) for name, s in summary["per_client"].items() if s.get("gain")}


def score_rows(summary: Mapping[str, Any], by_site: bool = True, in_full: bool = False) -> Rows:
    """A row for each site that has test images, and one for their mean."""
    sites = [
        (n, site.get("model"), site.get("unseen")) for n, site in summary["per_client"].items()
    ]
    tested = [site for site in sites if site[1] and site[1]["test_images"]]
    mean = MEAN, summary["model"], summary.get("unseen")
    shown = [*tested * by_site, *[mean] * (len(tested) > 1 or not by_site)]
    measures = {"balanced": "balanced_accuracy"}
    if has_thresholds(summary):
        measures = {"sensitivity": "sensitivity", "specificity": "specificity"}
    measures |= {"AUROC": "auroc"} | ({"average precision": "average_precision"} if in_full else {})
    rows = [["Site", "test images", "accuracy", "unseen", "commonest class", *measures, "unseen"]]
    for name, figures, elsewhere in shown:
        model, unseen = Measures(**figures), Measures(**elsewhere or {})
        images, groups = model.test_images, model.test_cases or model.test_groups
        tests = (
            f"{images} in {groups} group{'s' * (groups > 1)}" if groups < images else str(images)
        )
        # Thresholds move accuracy, so there it is the ranking that compares two classifiers.
        beside = (
            ["-", _area(unseen.auroc)]
            if has_thresholds(summary)
            else [percent(unseen.accuracy), "-"]
        )
        first = [name, tests, model.text("accuracy"), beside[0], percent(model.baseline)]
        rest = [model.text(measure) for measure in measures.values()]
        rows.append([*first, *rest, beside[1]])
    for row in rows if in_full else ():
        row[-2:] = row[-1], row[-2]
    return _filled(rows, only="unseen")


def has_thresholds(summary: Mapping[str, Any]) -> bool:
    return bool(summary.get("target")) or summary.get("task") == "multi-label"


def legend(summary: Mapping[str, Any]) -> list[str]:
    """What the columns of `score_rows` mean."""
    lines = ["Commonest class is the accuracy of always giving that answer."]
    if summary.get("task") == "multi-label":
        lines += ["Accuracy counts each known label of each image. The rest are means over labels."]
    if target := summary.get("target"):
        measure = "sensitivity" if target["sensitivity"] else "specificity"
        classes = listing(target["class"]) or "each label"
        lines += [f"Thresholds aim at a {measure} of {100 * target[measure]:g}% for {classes}."]
    if summary.get("unseen"):
        lines += [
            "Unseen repeats the measure to its left, for a classifier from the other sites alone."
        ]
    return lines


def threshold_rows(summary: Mapping[str, Any]) -> Rows:
    rows = [["Site", "class", "threshold", "set from", "sensitivity", "specificity"]]
    for name, site in summary["per_client"].items():
        for label, point in site.get("thresholds", {}).items():
            figures = ClassMeasures(**site["model"]["per_class"].get(label, {"images": 0}))
            threshold = "none" if point["threshold"] is None else f"{point['threshold']:.3g}"
            source = f"{point['cases']:.0f} {point['source']} cases"
            rows.append([name, label, threshold, source, *map(figures.text, rows[0][-2:])])
    return rows if rows[1:] else []


def gain_rows(summary: Mapping[str, Any]) -> Rows:
    """A row for each site that was compared with training alone. Empty columns are left out."""
    measure = "balanced_accuracy" if summary.get("target") else "accuracy"
    rows = [["Site", measure.removesuffix("_accuracy"), "alone", "gain in points", "verdict"]]
    rows[0] += ["AUROC", "alone", "trust", "names", "all sites' images", "alone"]
    for name, gain in gains(summary).items():
        site = summary["per_client"][name]
        both, trust = (site["model"], site["alone"]["model"]), site["choices"].get("trust")
        named = site["model"]["classes_named"]
        row = [name, *(percent(each[measure]) for each in both), str(gain), gain.verdict]
        row += [_area(each["auroc"]) if has_thresholds(summary) else "-" for each in both]
        row.append(f"{trust:.2g}" if isinstance(trust, float) else "-")
        row.append(f"{named} of {len(summary['classes'])}" if named else "-")
        rows.append([*row, *(percent(each["all_classes"]) for each in both)])
    return _filled(rows)


def class_rows(summary: Mapping[str, Any], in_full: bool = False) -> Rows:
    measures = {"sensitivity": "sensitivity", "specificity": "specificity"}
    is_multi_label = summary.get("task") == "multi-label"
    measures |= {"AUROC": "auroc"} if in_full or is_multi_label else {}
    measures |= {"average precision": "average_precision"} if in_full else {}
    rows = [["Class", "correct", *measures, "most often taken for"]]
    for name, row in summary["per_class"][MODEL].items():
        wrong = [f"{other} ({n})" for other, n in row["predicted_as"].items() if other != name]
        figures = map(ClassMeasures(**row).text, measures.values())
        rows.append([name, f"{row['correct']}/{row['images']}", *figures, (wrong or ["none"])[0]])
    return [row[:-1] for row in rows] if is_multi_label else rows


def _area(auroc: float | None) -> str:
    return "-" if auroc is None else f"{auroc:.3f}"


def _filled(rows: Rows, only: str | None = None) -> Rows:
    """Without the empty columns, or `only` those of them with this title."""
    columns = zip(*rows, strict=True)
    filled = [c for c in columns if set(c[1:]) - {"-"} or only not in (None, c[0])]
    return [list(row) for row in zip(*filled, strict=True)]
