"""Results from version 0.1 and 0.2 have figures by rule, and none under `model`."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from fedsap_app.results.measures import ClassMeasures, Estimate, Gain, Measures
from fedsap_app.results.pooling import mean_model, per_class
from fedsap_app.results.scores import Scores


def with_model(scores: Scores, classes: Sequence[str], rule: str) -> Scores:
    """`rule` is the stored model's default. Those versions counted images and kept no scores, so
    each image is a group here, and the measures of ranking are undefined."""
    result, alone = scores.rules.get(rule), scores.alone
    if scores.model or result is None or result.accuracy is None:
        return scores
    images, totals, right = scores.test_images, Counter[int](), Counter[int]()
    for true, named, count in result.confusion:
        totals[true] += count
        right[true] += count * (true == named)
    model = Measures.of(
        {"accuracy": Estimate(result.accuracy, images)},
        balanced_accuracy=result.balanced_accuracy if len(totals) > 1 else None,
        baseline=max(totals.values()) / images if totals else None,
        test_images=images,
        test_groups=images,
        per_class={
            classes[label]: ClassMeasures.of(
                {"sensitivity": Estimate(right[label] / n, n)}, images=n
            )
            for label, n in totals.items()
        },
    )
    changes: dict[str, Any] = {"model": model, "confusion": result.confusion}
    if alone and alone.accuracy.head is not None:
        theirs = Measures.of({"accuracy": Estimate(alone.accuracy.head, images)})
        changes["alone"] = alone.model_copy(update={"model": theirs})
        if rule != "head" or not scores.gain:  # The stored gain is the head's.
            changes["gain"] = Gain.unpaired(result.accuracy, alone.accuracy.head, images)
    return scores.model_copy(update=changes)


def summary_with_model(summary: dict[str, Any], is_frozen: Callable[[], bool]) -> dict[str, Any]:
    if "model" in summary:
        return summary
    classes, rule = summary["classes"], "all_classes" if is_frozen() else "head"
    scores = {
        name: with_model(Scores.model_validate(site), classes, rule)
        for name, site in summary["per_client"].items()
        if "accuracy" in site
    }
    each = list(scores.values())
    alone = {"model": mean_model(site.alone for site in each if site.alone)}
    added = {
        name: site.model_dump(include={"model", "alone", "gain"}) for name, site in scores.items()
    }
    return summary | {
        "model": mean_model(each),
        "alone": summary["alone"] and summary["alone"] | alone,
        "per_class": per_class(classes, each),
        "histograms": {},
        "warnings": [],
        "per_client": {n: site | added.get(n, {}) for n, site in summary["per_client"].items()},
    }
