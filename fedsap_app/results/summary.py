"""A run's results: `summary.json`."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from fedsap_app.common.files import FORMAT
from fedsap_app.common.names import MODEL, site_in_a_sentence
from fedsap_app.config.schema import Settings
from fedsap_app.data.names import normal_class
from fedsap_app.privacy.noise import noise_scale
from fedsap_app.results.measures import MEASURES, RULES, Scores
from fedsap_app.results.pooling import mean_model, per_class, pooled_histograms
from fedsap_app.results.progress import Progress
from fedsap_app.results.warnings import (
    NOT_NAMED,
    ResultWarning,
    classes_that_are_sites,
    site_warnings,
)

SUMMED_UP = {"representation", "confusion", "histograms", "untested", "exchanged"}  # Not by client.
SUMMED_UP |= {"operating_points"}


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


def _privacy(settings: Settings, progress: Progress) -> dict[str, Any]:
    privacy = settings.privacy
    return {
        "secure_sum": bool(privacy.secure_sum),
        "exposure": progress.exposure.model_dump(),
        "unit": privacy.epsilon and "named group, or else per image",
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
    by_class = per_class(classes, list(scores.values()))
    probed = (s.representation.model_dump() for s in scores.values() if s.representation)
    held = {key for member in progress.members.values() for key in member.sharing}
    held_names = [name for key, name in progress.classes.items() if key in held]
    normal = normal_class(settings.target, settings.data, progress.classes)
    return {
        "format": FORMAT,
        "method": settings.method,
        "experiment": progress.experiment,
        "task": settings.data.task,
        "target": settings.target.model_dump(by_alias=True) if settings.target.level else None,
        "normal": None if normal is None else classes[normal],
        "rounds": progress.round,
        "clients": len(progress.members),
        "seconds_per_round": fmean(row["seconds"] for row in rows),
        "bytes_per_round": {way: total / progress.round for way, total in sent.items()},
        "bytes_total": sent,
        "privacy": _privacy(settings, progress),
        "warnings": _warnings(settings, progress, scores),
        "model": mean_model(scores.values()),
        **mean_scores(scores.values()),
        "alone": {"model": mean_model(alone), **mean_scores(alone)} if alone else None,
        "unseen": mean_model(scores.values(), "unseen"),
        "representation": next(probed, None),
        "sampled": _sampled(settings, rows),
        "classes": classes,
        "per_class": by_class,
        "histograms": pooled_histograms(classes, scores.values()),
        "untested_classes": [n for n in held_names if n not in by_class[MODEL]],
        "not_evaluated": [name for name in progress.members if name not in scores],
        "removed_sites": progress.removed,
        "per_client": _per_client(progress, scores),
    }


def _per_client(progress: Progress, scores: Mapping[str, Scores]) -> dict[str, dict[str, Any]]:
    classes = list(progress.classes.values())
    return {
        name: {
            "train_images": None if member.hides_counts else member.train_images,
            "unlabelled_images": member.unlabelled_images,
            "class_counts": {progress.classes[key]: n for key, n in member.counts.items()},
            **(_of_site(scores[name], classes) if name in scores else {}),
        }
        for name, member in progress.members.items()
    }


def _of_site(scores: Scores, classes: Sequence[str]) -> dict[str, Any]:
    points = {classes[n]: point.model_dump() for n, point in scores.operating_points.items()}
    return scores.model_dump(exclude=SUMMED_UP) | ({"thresholds": points} if points else {})


def _warnings(
    settings: Settings, progress: Progress, scores: Mapping[str, Scores]
) -> list[dict[str, Any]]:
    classes = list(progress.classes.values())
    found: list[ResultWarning] = []
    if progress.has_named_sites(settings) and not settings.data.is_multi_label:
        holdings = {}
        for name, member in progress.members.items():
            holdings[name] = {progress.classes[key]: n for key, n in member.counts.items()}
            if member.hides_counts and name in scores and (model := scores[name].model):
                holdings[name] = {label: each.images for label, each in model.per_class.items()}
        found += classes_that_are_sites(holdings)
    for name, each in scores.items():
        label = site_in_a_sentence(name, len(progress.members))
        found += [problem._replace(site=name) for problem in site_warnings(label, each, classes)]
        if each.model is None and settings.privacy.is_noisy:
            text = (
                f"Under privacy.epsilon no result leaves {name}, so its classifier is not shown "
                "here to name any class. Its own log says which it names."
            )
            found.append(ResultWarning(NOT_NAMED, name, text))
    return [problem._asdict() for problem in found]
