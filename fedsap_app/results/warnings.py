"""Saying what is wrong with a result that looks plausible."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fedsap_app.common.errors import listing
from fedsap_app.common.names import percent
from fedsap_app.results.measures import Measures, Scores

MANY_COPIES = 0.1  # Of a site's images. Public sets of photographs have a few percent.
LEAST_SKILL = 1 / 3  # Of the way from chance to perfect, for a lead that may still be chance.
COINCIDENCE = 0.9
NOT_NAMED = "class-not-named"
ABOUT_THE_DATA = ("copies", "untested-class", "site-is-class")
NAMED = 12  # The warnings of one kind that are shown in full.


class ResultWarning(NamedTuple):
    kind: str
    site: str | None
    text: str


def site_warnings(site: str, scores: Scores, classes: Sequence[str]) -> Iterator[ResultWarning]:
    """Yield what is wrong with one site's results. `site` is what the texts call it."""
    if scores.model and scores.model.named is not None and len(scores.model.named) < len(classes):
        yield ResultWarning(
            NOT_NAMED, site, f"{site}'s classifier {_not_named(scores.model, classes)}"
        )
    if scores.model and (text := without_skill(scores.model)):
        yield ResultWarning("no-skill", site, f"{site}'s classifier {text}")
    if scores.untested:
        yield ResultWarning(
            "untested-class",
            site,
            f"{site} has no test result for {listing(classes[n] for n in scores.untested)}, so "
            "its figures do not show how often that is missed. Add images of it from more cases.",
        )
    for first, second in ((classes[a], classes[b]) for a, b in scores.exchanged):
        yield ResultWarning(
            "labels-disagree",
            site,
            f"{site}'s images of {first} look like the other sites' {second}, and its {second} "
            f"like their {first}. Check whether the two names are exchanged.",
        )
    if scores.copies >= MANY_COPIES:
        yield ResultWarning(
            "copies",
            site,
            f"{scores.copies:.0%} of {site}'s images have a copy. Those that were found count as "
            "one. Any that were missed would flatter the figures, so name the groups if you know "
            "them. `fedsap inspect` lists the copies.",
        )
    points = scores.operating_points.items()
    if weak := {classes[n]: point for n, point in points if point.cases < point.needed}:
        each = listing(f"{name} ({point.cases:.0f})" for name, point in weak.items())
        yield ResultWarning(
            "few-positives",
            site,
            f"{site}'s threshold rests on too few held-out cases for {each}, so it may miss the "
            f"target by far. It needs {next(iter(weak.values())).needed}. Add cases or sites.",
        )
    if scores.gain and scores.gain.verdict == "loses":
        yield ResultWarning(
            "worse-than-alone",
            site,
            f"{site} does worse than alone on its own test images: {scores.gain} points. That is "
            "more than chance.",
        )


def _not_named(model: Measures, classes: Sequence[str]) -> str:
    lacking = [name for name in classes if name not in (model.named or ())]
    each = [
        f"{name} (found in {found.share:.0%} of {found.groups:.0f} cases)"
        if (found := model.found.get(name))
        else f"{name} (not measured)"
        for name in lacking
    ]
    remedy = "Add images of such a class, from more cases."
    if model.classes_named is not None and model.classes_named < len(classes):
        remedy = (
            f"It can answer with only {model.classes_named} of the {len(classes)} classes. With "
            "the own-images preset, a site can give every class that another site shares."
        )
    return f"is not shown to name {listing(each, 6)}. {remedy}"


def without_skill(model: Measures) -> str | None:
    """The end of a sentence, if the classifier is no better than naming the commonest class."""
    if model.sensitivity is not None:  # Thresholds move accuracy, whatever the skill.
        area = model.estimate("auroc")
        if area is None or area.interval[0] > 0.5 or area.value > 0.5 + LEAST_SKILL / 2:
            return None
        return (
            f"is not shown to be better than chance: an AUROC of {model.text('auroc')}, where "
            "chance gives 0.5. Check the labels, or add images."
        )
    balanced = model.estimate("balanced_accuracy")
    accuracy = model.accuracy
    baseline = model.baseline
    if balanced is None or accuracy is None or baseline is None:
        return None
    chance = 1 / max(2, model.classes_tested)
    is_promising = accuracy > baseline and balanced.value > chance + LEAST_SKILL * (1 - chance)
    if is_promising or balanced.interval[0] > chance:
        return None
    return (
        f"is not shown to be better than always naming the commonest class: {percent(accuracy)} "
        f"against {percent(baseline)}, and {percent(balanced.value)} balanced, where chance gives "
        f"{percent(chance)}. Check the labels, or add images."
    )


def classes_that_are_sites(holdings: Mapping[str, Mapping[str, int]]) -> Iterator[ResultWarning]:
    """Warn of the classes that the site alone would give away, from each site's images by class."""
    totals = sum(map(Counter, holdings.values()), Counter[str]())
    for name, images in totals.items():
        homes = [s for s, held in holdings.items() if 2 * held.get(name, 0) > sum(held.values())]
        there = sum((Counter(holdings[site]) for site in homes), Counter[str]())
        strays = there.total() - there[name]
        rest = totals.total() - images
        is_only_there = there[name] >= COINCIDENCE * max(images, there.total())
        if rest and is_only_there and strays <= (1 - COINCIDENCE) * rest:
            yield ResultWarning(
                "site-is-class",
                homes[0] if len(homes) == 1 else None,
                f"Nearly all images of {name}, and hardly any others, come from {listing(homes)}. "
                "A classifier may have learned the site and not the class, and no score here can "
                "tell. Add images of several classes from one site.",
            )


def in_short(warnings: Sequence[Mapping[str, str]], by_site: bool = True) -> list[str]:
    """The texts of `summary.json`'s warnings, or as many as a reader would read.

    Classes that are not named come first. Clients that were drawn by lot share one such warning.
    """
    texts = []
    for kind in dict.fromkeys([NOT_NAMED, *(warning["kind"] for warning in warnings)]):
        same = [warning["text"] for warning in warnings if warning["kind"] == kind]
        if kind == NOT_NAMED and len(same) > 1 and not by_site:
            same = [
                f"{len(same)} classifiers cannot be shown to find every class, which is usual if "
                "clients lack classes and keep their own models. A run's summary.json lists them."
            ]
        texts += same[:NAMED]
        if len(same) > NAMED:
            texts.append(f"summary.json has {len(same) - NAMED} more like that.")
    return texts
