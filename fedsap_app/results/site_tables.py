"""The rows that the closing table and the report share. All are of the classifier in use."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedsap_app.common.errors import counted, listing
from fedsap_app.common.names import MODEL, site_label
from fedsap_app.common.tables import percent
from fedsap_app.results.measures import ClassMeasures, Gain, Measures

Rows = list[list[str]]  # The first is the header.
MEAN = "Mean"
FOUND_LEGEND = (
    "Found is the share of a class's cases that get its name, on test images and by "
    "cross-validation, here or elsewhere. (!) marks a share that may be chance."
)


def gains(summary: Mapping[str, Any]) -> dict[str, Gain]:
    return {name: Gain(**s["gain"]) for name, s in summary["per_client"].items() if s.get("gain")}


def score_rows(summary: Mapping[str, Any], by_site: bool = True, in_full: bool = False) -> Rows:
    """A row for each site that has test images, and one for their mean."""
    sites = [
        (site_label(name, summary["clients"]), site.get("model"), site.get("unseen"))
        for name, site in summary["per_client"].items()
    ]
    tested = [site for site in sites if site[1] and site[1]["test_images"]]
    shown = list(tested) if by_site else []
    if len(tested) > 1 or not by_site:
        shown.append((MEAN, summary["model"], summary.get("unseen")))
    measures = {"balanced": "balanced_accuracy"}
    if has_thresholds(summary):
        measures = {"sensitivity": "sensitivity", "specificity": "specificity"}
    if summary.get("normal") is not None:
        measures |= {"missed": "missed", "false alarms": "false_alarms"}
    measures |= {"accuracy": "accuracy", "AUROC": "auroc"}
    if in_full and "missed" not in measures:  # The page has no room for both.
        measures["average precision"] = "average_precision"
    # Thresholds move accuracy, so there it is the ranking that compares two classifiers.
    compared = "auroc" if has_thresholds(summary) else "balanced_accuracy"
    rows = [["Site", "test images", *measures, "commonest class", "unseen"]]
    for name, figures, elsewhere in shown:
        model, unseen = Measures(**figures), (elsewhere or {}).get(compared)
        images, groups = model.test_images, model.test_cases or model.test_groups
        tests = f"{images} in {counted(groups, 'group')}" if groups < images else str(images)
        last = _area(unseen) if has_thresholds(summary) else percent(unseen)
        rows.append(
            [name, tests, *map(model.text, measures.values()), percent(model.baseline), last]
        )
    return _filled(rows, only="unseen")


def site_models(summary: Mapping[str, Any]) -> dict[str, Measures]:
    """Those that say how often they find each class, by what the texts call their sites."""
    return {
        site_label(name, summary["clients"]): Measures(**site["model"])
        for name, site in summary["per_client"].items()
        if site.get("model") and site["model"].get("found")
    }


def found_rows(models: Mapping[str, Measures], classes: Sequence[str]) -> Rows:
    """A row for each class and one for their mean, with a column for each site."""

    def cell(model: Measures, name: str) -> str:
        if not (found := model.found.get(name)):
            return "not measured"
        text = f"{found.share:.0%} of {found.groups:.0f} {found.where}"
        return text if name in (model.named or ()) else f"{text} (!)"

    rows = [["Found", *models], *([n, *(cell(m, n) for m in models.values())] for n in classes)]
    if any(model.overall is not None for model in models.values()):
        rows.append([MEAN, *(model.text("overall") for model in models.values())])
    return rows


def has_thresholds(summary: Mapping[str, Any]) -> bool:
    return bool(summary.get("target")) or summary.get("task") == "multi-label"


def legend(summary: Mapping[str, Any]) -> list[str]:
    """What the columns of `score_rows` mean."""
    lines = ["Commonest class is the accuracy of always giving that answer."]
    if not has_thresholds(summary):
        lines.insert(0, "Balanced is the accuracy when every class counts the same.")
    if (normal := summary.get("normal")) is not None:
        lines += [f"Missed are findings called {normal}, and false alarms are the reverse."]
    if summary.get("task") == "multi-label":
        lines += ["Accuracy counts each known label of each image. The rest are means over labels."]
    if target := summary.get("target"):
        measure = "sensitivity" if target["sensitivity"] else "specificity"
        classes = listing(target["class"]) or "each label"
        lines += [f"Thresholds aim at a {measure} of {100 * target[measure]:g}% for {classes}."]
    if summary.get("unseen"):
        measure = "AUROC" if has_thresholds(summary) else "balanced accuracy"
        lines += [f"Unseen is the {measure} of a classifier from the other sites alone."]
    return lines


def threshold_rows(summary: Mapping[str, Any]) -> Rows:
    rows = [["Site", "class", "threshold", "set from", "sensitivity", "specificity"]]
    for name, site in summary["per_client"].items():
        for label, point in site.get("thresholds", {}).items():
            figures = ClassMeasures(**site["model"]["per_class"].get(label, {"images": 0}))
            threshold = "none" if point["threshold"] is None else f"{point['threshold']:.3g}"
            source = f"{point['cases']:.0f} {point['source']} cases"
            shown = site_label(name, summary["clients"])
            rows.append([shown, label, threshold, source, *map(figures.text, rows[0][-2:])])
    return rows if rows[1:] else []


def gain_rows(summary: Mapping[str, Any]) -> Rows:
    """A row for each site that was compared with training alone. Empty columns are left out."""
    is_balanced = all(gain.is_balanced for gain in gains(summary).values())
    measure = "balanced_accuracy" if is_balanced else "accuracy"
    rows = [["Site", measure.removesuffix("_accuracy"), "alone", "gain in points", "verdict"]]
    rows[0] += ["AUROC", "AUROC alone", "trust", "all sites' images", "the same alone"]
    for name, gain in gains(summary).items():
        site = summary["per_client"][name]
        both, trust = (site["model"], site["alone"]["model"]), site["choices"].get("trust")
        row = [site_label(name, summary["clients"])]
        # With one class, balanced accuracy is the plain one.
        row += [percent(each[measure] or each["accuracy"]) for each in both]
        row += [str(gain), gain.verdict]
        row += [_area(each["auroc"]) if has_thresholds(summary) else "-" for each in both]
        row.append(f"{trust:.2g}" if isinstance(trust, float) else "-")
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
