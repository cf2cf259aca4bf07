"""The sites' results together, as `summary.json` has them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from fedsap_app.common.names import MODEL
from fedsap_app.results.measures import RULES, ClassMeasures, Estimate, Figures, Measures, Scores

WITH_INTERVALS: tuple[str, ...] = ("accuracy", "balanced_accuracy", "auroc", "average_precision")
WITH_INTERVALS += ("sensitivity", "specificity", "missed", "false_alarms", "overall")
Cells = Iterable[tuple[int, int, int]]


def mean_model(scores: Iterable[Scores], field: str = "model") -> dict[str, Any] | None:
    """Return each measure's mean over the sites at which it is defined."""
    sites = [(model, s.sites_per_group) for s in scores if (model := getattr(s, field))]
    if not sites:
        return None
    estimates = {
        name: _mean([(m, spread, 1) for m, spread in sites], name) for name in WITH_INTERVALS
    }
    others: dict[str, float] = {}
    for name in "baseline", "validation", "all_classes":
        if values := [value for m, _ in sites if (value := getattr(m, name)) is not None]:
            others[name] = fmean(values)
    others["test_images"] = sum(model.test_images for model, _ in sites)
    others["test_groups"] = round(sum(model.test_groups / spread for model, spread in sites))
    if cases := sum(model.test_cases or 0 for model, _ in sites):
        others["test_cases"] = cases
    return Measures.of(estimates, **others).model_dump(
        exclude={"per_class", "classes_named", "classes_tested", "named", "found"}
    )


def per_class(classes: Sequence[str], scores: Sequence[Scores]) -> dict[str, dict[str, Any]]:
    """Pool each class over the sites' test images, for the classifier in use and for each rule."""
    found = {MODEL: _rows(classes, (cell for each in scores for cell in each.confusion))}
    sites = [(each.model, each.sites_per_group) for each in scores if each.model]
    for name in classes:
        here = [(m.per_class[name], s, m.test_images) for m, s in sites if name in m.per_class]
        if not here:
            continue
        # With several labels there is no confusion matrix.
        images = sum(c.images for c, *_ in here)
        correct = round(sum(c.images * (c.sensitivity or 0) for c, *_ in here))
        counted = {"images": images, "correct": correct, "recall": correct / max(images, 1)}
        row = found[MODEL].setdefault(name, counted | {"predicted_as": {}})
        positives = [(c, spread, c.images) for c, spread, _ in here]
        estimates = {
            key: _mean(positives, key) for key in ("sensitivity", "auroc", "average_precision")
        }
        estimates["specificity"] = _specificity(name, classes.index(name), scores)
        row |= ClassMeasures.of(estimates, images=row["images"]).model_dump(exclude={"negatives"})
    return found | _rows_by_rule(classes, scores)


def _rows_by_rule(classes: Sequence[str], scores: Sequence[Scores]) -> dict[str, dict[str, Any]]:
    found = {}
    for rule in RULES:
        if results := [each.rules[rule] for each in scores if rule in each.rules]:
            found[rule] = _rows(classes, (cell for each in results for cell in each.confusion))
    return found


def _specificity(name: str, label: int, scores: Sequence[Scores]) -> Estimate | None:
    """A class's specificity over all sites. A site without the class can still name it wrongly."""
    holders = []
    others = []
    for each in scores:
        if each.model is None:
            continue
        if own := each.model.per_class.get(name):
            count = each.model.test_images - own.images if own.negatives is None else own.negatives
            holders.append((own, each.sites_per_group, count))
            continue
        cases = each.model.test_cases or each.test_images
        if cases and cases == sum(count for *_, count in each.confusion):
            others.append((_never_present(each, label, cases), each.sites_per_group, cases))
    return _mean(holders + others, "specificity")


def pooled_histograms(classes: Sequence[str], scores: Iterable[Scores]) -> dict[str, Any]:
    each = defaultdict(list)
    for label, pair in (item for score in scores for item in score.histograms.items()):
        each[label].append(pair)
    return {
        classes[label]: dict(zip(("own", "others"), np.sum(pairs, 0).tolist(), strict=True))
        for label, pairs in sorted(each.items())
    }


def _mean(parts: Sequence[tuple[Figures, float, int]], name: str) -> Estimate | None:
    """Return a measure's weighted mean.

    Each part has the sites over which its groups are spread, and its weight.
    """
    known = [
        (Estimate(estimate.value, estimate.groups / spread), weight)
        for figures, spread, weight in parts
        if weight > 0 and (estimate := figures.estimate(name))
    ]
    return Estimate.mean([e for e, _ in known], [w for _, w in known]) if known else None


def _never_present(scores: Scores, label: int, cases: int) -> ClassMeasures:
    overall = scores.model.estimate("accuracy") if scores.model else None
    wrong = sum(count for _, named, count in scores.confusion if named == label)
    specificity = overall and Estimate(1 - wrong / cases, overall.groups)
    return ClassMeasures.of({"specificity": specificity}, images=0)


def _rows(classes: Sequence[str], cells: Cells) -> dict[str, dict[str, Any]]:
    """Return each class's recall, and its row of the confusion matrix."""
    predicted: dict[int, Counter[str]] = defaultdict(Counter)
    for true, named, count in cells:
        predicted[true][classes[named]] += count
    return {
        classes[true]: {
            "images": row.total(),
            "correct": row[classes[true]],
            "recall": row[classes[true]] / row.total(),
            "predicted_as": dict(row.most_common()),
        }
        for true, row in sorted(predicted.items())
    }
