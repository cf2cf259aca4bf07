"""What a site tells of its predictions: coarse counts that add across sites."""

from collections.abc import Sequence

import torch

from fedsap_app.results.predictions import Predictions
from fedsap_app.results.scores import ROC_BINS, TENTHS

FEWEST_FOR_A_SUM = 5  # Groups. The summed confidence of fewer would be close to one image's.

Histograms = dict[int, tuple[list[int], list[int]]]  # By class: its own images, and the others.
Tenth = tuple[int, float, int]  # Images, their summed confidence, and the right ones.


def histograms(predictions: Predictions) -> Histograms:
    """For ROC curves. With one class there is none.

    The bins end at set shares of false alarms, which lie closest where those are few. So the curve
    does not depend on the scale of the scores, and no score leaves the site.
    """
    found: Histograms = {}
    levels = 1 - torch.linspace(1, 0, ROC_BINS + 1, dtype=torch.float64)[1:-1] ** 2
    for label in predictions.classes:
        scores, marks = predictions.probabilities[:, label].double(), predictions.marks[:, label]
        if (marks == 0).any():
            edges = scores[marks == 0].quantile(levels, interpolation="higher")
            bins = torch.bucketize(scores.contiguous(), edges)
            own, rest = (bins[marks == mark].bincount(minlength=ROC_BINS) for mark in (1, 0))
            found[label] = own.tolist(), rest.tolist()
    return found


def reliability(predictions: Predictions, is_coarse: bool = False) -> list[Tenth]:
    """By tenth of confidence. If `is_coarse`, a few images stand at the middle of their tenth."""
    confidence, right, tenths = predictions.confidence, predictions.right, []
    places = (confidence * TENTHS).long().clamp(max=TENTHS - 1)
    for number in range(TENTHS):
        inside = places == number
        images, total = int(inside.sum()), float(confidence[inside].sum())
        if is_coarse:
            is_few = len(predictions.decision_groups[inside].unique()) < FEWEST_FOR_A_SUM
            total = round(images * (number + 0.5) / TENTHS, 2) if is_few else round(total, 1)
        tenths.append((images, total, int(right[inside].sum())))
    return tenths


def calibration_error(tenths: Sequence[Sequence[float]]) -> float:
    """The mean gap between confidence and accuracy, over the images in `reliability`'s tenths."""
    gaps = sum(abs(confidence - right) for _, confidence, right in tenths)
    return gaps / sum(tenth[0] for tenth in tenths)
