"""The rows that the closing table and the report share. All are of the classifier in use."""

from collections.abc import Mapping
from typing import Any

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
    sites = [(name, site.get("model")) for name, site in summary["per_client"].items()]
    tested = [(name, model) for name, model in sites if model and model["test_images"]]
    shown = [*tested * by_site, *[(MEAN, summary["model"])] * (len(tested) > 1 or not by_site)]
    measures = {"balanced": "balanced_accuracy", "AUROC": "auroc"}
    measures |= {"average precision": "average_precision"} if in_full else {}
    rows = [["Site", "test images", "accuracy", "commonest class", *measures]]
    for name, model in ((name, Measures(**figures)) for name, figures in shown):
        images, groups = model.test_images, model.test_groups
        tests = (
            f"{images} in {groups} group{'s' * (groups > 1)}" if groups < images else str(images)
        )
        first = [name, tests, model.text("accuracy"), percent(model.baseline)]
        rows.append([*first, *map(model.text, measures.values())])
    return rows


def gain_rows(summary: Mapping[str, Any]) -> Rows:
    """A row for each site that was compared with training alone. Empty columns are left out."""
    rows = [["Site", "accuracy", "alone", "gain in points", "verdict", "trust", "names"]]
    rows[0] += ["all sites' images", "alone"]
    for name, gain in gains(summary).items():
        site = summary["per_client"][name]
        ours, alone, trust = site["model"], site["alone"]["model"], site["choices"].get("trust")
        named = ours["classes_named"]
        row = [name, percent(ours["accuracy"]), percent(alone["accuracy"]), str(gain), gain.verdict]
        row.append(f"{trust:.2g}" if isinstance(trust, float) else "-")
        row.append(f"{named} of {len(summary['classes'])}" if named else "-")
        rows.append([*row, percent(ours["all_classes"]), percent(alone["all_classes"])])
    filled = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    return [list(row) for row in zip(*filled, strict=True)]


def class_rows(summary: Mapping[str, Any], in_full: bool = False) -> Rows:
    measures = {"sensitivity": "sensitivity", "specificity": "specificity"}
    measures |= {"AUROC": "auroc", "average precision": "average_precision"} if in_full else {}
    rows = [["Class", "correct", *measures, "most often taken for"]]
    for name, row in summary["per_class"][MODEL].items():
        wrong = [f"{other} ({n})" for other, n in row["predicted_as"].items() if other != name]
        figures = map(ClassMeasures(**row).text, measures.values())
        rows.append([name, f"{row['correct']}/{row['images']}", *figures, (wrong or ["none"])[0]])
    return rows
