"""Which classes a site's classifier is shown to name, on held-out images here or elsewhere."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsap_app.evaluation.measures import Estimate, Found, Measures
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.geometry.groups import effective_groups, even_weights

ENOUGH_HERE = 5  # Groups. With fewer of a class, a site goes by the other sites' results.


def no_calls(classes: int) -> Tensor:
    """[classes, cases without the class and with it, those named so and all of them]"""
    return torch.zeros(classes, 2, 2, dtype=torch.float64)


def count_calls(predictions: Predictions, minimum: int = 0) -> Tensor:
    """As `no_calls`. A group counts as one, and fewer than `minimum` groups are not counted."""
    counts = no_calls(predictions.probabilities.shape[1])
    for label in range(len(counts)):
        marks, calls = predictions.marks[:, label].clone(), predictions.calls[:, label]
        for side in 0, 1:
            if len(groups := predictions.groups[marks == side]):
                size = effective_groups(even_weights(groups), groups)
                share = float(calls[marks == side].double().mean())
                counts[label, side] = torch.tensor([share * size, size]) * (size > minimum - 0.5)
    return counts


def with_naming(
    measures: Measures,
    classes: Sequence[str],
    nameable: Tensor,
    here: Tensor,
    elsewhere: Tensor | None,
    takes_likeliest: bool,
) -> Measures:
    """Add `found`, `named` and `overall`, from counts of calls.

    A class is named if it is found more often than its name is given to other images, and than a
    guess among the `nameable` [classes] would find it, with 95% confidence.
    """
    found, named = {}, []
    guess = 1 / max(int(nameable.sum()), 1) if takes_likeliest else 0
    elsewhere = no_calls(len(classes)) if elsewhere is None else elsewhere
    for name, ours, theirs in zip(classes, here.tolist(), elsewhere.tolist(), strict=True):
        (wrongly, _), (found_share, is_here) = map(_better_known, ours, theirs)
        if found_share is None:
            continue
        found[name] = Found(
            share=found_share.value,
            groups=round(found_share.groups, 6),
            where="here" if is_here else "elsewhere",
            wrongly=wrongly and wrongly.value,
        )
        if found_share.interval[0] > max(guess, wrongly.value if wrongly else 0):
            named.append(name)
    measures = measures.model_copy(update={"found": found, "named": named}, deep=True)
    is_known = [name in found or not can for name, can in zip(classes, nameable, strict=True)]
    if found and all(is_known) and takes_likeliest:
        mean = Estimate.mean([Estimate(each.share, each.groups) for each in found.values()])
        measured = len(found) / len(classes)  # The other classes are never named.
        measures.overall = mean.value * measured
        measures.intervals["overall"] = mean.interval[0] * measured, mean.interval[1] * measured
        measures.effective_groups["overall"] = round(mean.groups, 6)
    return measures


def _better_known(ours: list[float], theirs: list[float]) -> tuple[Estimate | None, bool]:
    """The share that is named so, and whether it is this site's."""
    is_here = ours[1] >= min(ENOUGH_HERE, theirs[1] - 0.5)
    called, groups = ours if is_here else theirs
    return Estimate(min(called / groups, 1.0), groups) if groups > 0 else None, is_here
