"""A run's results: `summary.json`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from fedsap_app.common.files import FORMAT
from fedsap_app.config.schema import Settings
from fedsap_app.evaluation.scores import MEASURES, RULES, Scores
from fedsap_app.geometry.noise import noise_scale
from fedsap_app.runs.progress import Progress


def mean_scores(scores: Iterable[Scores]) -> dict[str, dict[str, float | None]]:
    """The mean over the clients that have a figure, by measure and rule."""
    rows = [score.model_dump(include=set(MEASURES)) for score in scores]

    def mean(measure: str, rule: str) -> float | None:
        values = [row[measure][rule] for row in rows if row[measure][rule] is not None]
        return fmean(values) if values else None

    return {measure: {rule: mean(measure, rule) for rule in RULES} for measure in MEASURES}


def pooled_accuracy(scores: Sequence[Scores]) -> dict[str, float]:
    """Accuracy by rule over all these clients' test images together: large clients count more."""
    pooled = {}
    for rule in "head", "prototype":
        tested = [s for s in scores if getattr(s.accuracy, rule) is not None and s.test_images]
        if tested:
            sizes = [s.test_images for s in tested]
            pooled[rule] = fmean([getattr(s.accuracy, rule) for s in tested], sizes)
    return pooled


def _sampled(settings: Settings, rows: Sequence[Mapping[str, Any]]) -> dict[str, float] | None:
    each = [row.get("sampled", {}) for row in rows if settings.evaluates_sampled(row["round"])]
    rules = [rule for rule in RULES if any(rule in row for row in each)]
    return {rule: fmean(row[rule] for row in each if rule in row) for rule in rules} or None


def _privacy(settings: Settings) -> dict[str, Any]:
    privacy = settings.privacy
    return {
        "secure_sum": privacy.secure_sum,
        "epsilon": privacy.epsilon,
        "delta": privacy.epsilon and privacy.delta,
        "sigma": privacy.epsilon and noise_scale(privacy.epsilon, privacy.delta),
    }


def summarise(
    settings: Settings,
    progress: Progress,
    scores: Mapping[str, Scores],
    rows: Sequence[Mapping[str, Any]],
    closing_bytes: int,
) -> dict[str, Any]:
    classes = list(progress.classes.values())
    sent = dict(progress.pending["bytes_so_far"])
    sent["down"] += closing_bytes
    alone = [score.alone for score in scores.values() if score.alone]
    rules = [rule for rule in RULES if any(rule in score.rules for score in scores.values())]
    per_class = {rule: _per_class(classes, scores.values(), rule) for rule in rules}
    probed = (s.representation.model_dump() for s in scores.values() if s.representation)
    held = {key for member in progress.members.values() for key in member.counts}
    held_names = [name for key, name in progress.classes.items() if key in held]
    return {
        "format": FORMAT,
        "method": settings.method,
        "experiment": progress.experiment,
        "rounds": progress.round,
        "clients": len(progress.members),
        "seconds_per_round": fmean(row["seconds"] for row in rows),
        "bytes_per_round": {way: total / progress.round for way, total in sent.items()},
        "bytes_total": sent,
        "privacy": _privacy(settings),
        **mean_scores(scores.values()),
        "alone": mean_scores(alone) if alone else None,
        "representation": next(probed, None),
        "sampled": _sampled(settings, rows),
        "classes": classes,
        "per_class": per_class,
        "untested_classes": [n for n in held_names if n not in per_class.get("head", {})],
        "not_evaluated": [name for name in progress.members if name not in scores],
        "removed_sites": progress.removed,
        "per_client": {
            name: {
                "train_images": None if member.hides_counts else member.train_images,
                "unlabelled_images": member.unlabelled_images,
                "class_counts": {progress.classes[key]: n for key, n in member.counts.items()},
                **(scores[name].model_dump(exclude={"representation"}) if name in scores else {}),
            }
            for name, member in progress.members.items()
        },
    }


def _per_class(classes: Sequence[str], scores: Iterable[Scores], rule: str) -> dict[str, Any]:
    """Recall and the confusion matrix's row for each class, over all clients' own test images."""
    predicted: dict[int, Counter[str]] = {}
    for score in scores:
        for true, guess, count in score.rules[rule].confusion if rule in score.rules else []:
            predicted.setdefault(true, Counter())[classes[guess]] += count
    return {
        classes[true]: {
            "images": row.total(),
            "correct": row[classes[true]],
            "recall": row[classes[true]] / row.total(),
            "predicted_as": dict(row.most_common()),
        }
        for true, row in sorted(predicted.items())
    }
