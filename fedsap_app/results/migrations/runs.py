"""Checkpoints, settings and results that an earlier version stored."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedsap_app.config.loading import read_yaml
from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.results.measures import ClassMeasures, Estimate, Gain, Measures, Scores
from fedsap_app.results.migrations.early_files import with_todays_keys
from fedsap_app.results.pooling import mean_model, per_class

REVISIONS_IN_72FD4A2 = {"fedpac": 2}  # Otherwise a checkpoint without one has the first.


def stored_progress(progress: dict[str, Any], run: Path) -> dict[str, Any]:
    if progress.get("method"):
        settings = progress.get("settings") and stored_settings(progress["settings"])
        revision = REVISIONS_IN_72FD4A2.get(progress["method"], 1)
        return {"revision": revision} | progress | {"settings": settings}
    pending = progress["pending"]
    if pending:
        pending = pending | {"bytes_so_far": _bytes_so_far(pending, run / "metrics.jsonl")}
    # Its settings gave a subclass the name of its parent.
    method = {"method": read_yaml(run / "config.yaml")["method"], "may_be_subclass": True}
    return progress | method | {"pending": pending}


def _bytes_so_far(last: dict[str, Any], metrics: Path) -> dict[str, int]:
    """Rounds that the metrics have lost are estimated from the others."""
    rounds = {last["round"]: last["bytes"]}
    for line in metrics.read_bytes().splitlines() if metrics.exists() else ():
        with suppress(ValueError, LookupError, TypeError):
            if (row := json.loads(line))["round"] < last["round"]:
                rounds[row["round"]] = row["bytes"]
    return {
        way: round(sum(sent[way] for sent in rounds.values()) * last["round"] / len(rounds))
        for way in ("up", "down")
    }


def stored_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A run that was stored without `privacy.whole-matrix` sent whole matrices, and no masks
    unless it says so."""
    values = with_todays_keys(values)
    if isinstance(pac := values.get("fedpac"), Mapping) and "head-lr" not in pac:
        # version 0.1 trained the head at the rate of the rest.
        values["fedpac"] = {**pac, "head-lr": (values.get("train") or {}).get("lr", 0.01)}
    privacy = dict(values.get("privacy") or {})
    method = values.get("method")
    if "whole-matrix" not in privacy:
        has_matrix = (
            isinstance(method, str) and method in METHODS and traits_of(method).shares_matrix
        )
        is_exact = has_matrix and privacy.get("epsilon") is None
        privacy = {"secure-sum": False, "whole-matrix": is_exact} | privacy
    return {**values, "privacy": privacy}


def with_model(scores: Scores, classes: Sequence[str], rule: str) -> Scores:
    """Add the figures under `model` to scores from version 0.1 or 0.2.

    `rule` is the stored model's default. Those versions counted images and kept no scores, so each
    image is a group here, and the measures of ranking are undefined.
    """
    result = scores.rules.get(rule)
    alone = scores.alone
    if scores.model or result is None or result.accuracy is None:
        return scores
    images = scores.test_images
    totals = Counter[int]()
    right = Counter[int]()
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
    classes = summary["classes"]
    rule = "all_classes" if is_frozen() else "head"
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
