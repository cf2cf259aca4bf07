"""Accuracy from predictions [images] and labels [images]. Each is None without images."""

from torch import Tensor


def accuracy(predictions: Tensor, labels: Tensor) -> float | None:
    return int((predictions == labels).sum()) / len(labels) if len(labels) else None


def balanced_accuracy(predictions: Tensor, labels: Tensor) -> float | None:
    """Mean recall over the classes that occur in `labels`, which must be two at least."""
    if len(labels.unique()) < 2:
        return None
    counts = labels.bincount()
    hits = labels[predictions == labels].bincount(minlength=len(counts))
    return float((hits[counts > 0].double() / counts[counts > 0]).mean())


def confusion(predictions: Tensor, labels: Tensor, num_classes: int) -> list[tuple[int, int, int]]:
    """The non-zero cells of the confusion matrix, as (true, predicted, count)."""
    cells, counts = (labels * num_classes + predictions).unique(return_counts=True)
    return [
        (*divmod(cell, num_classes), count)
        for cell, count in zip(cells.tolist(), counts.tolist(), strict=True)
    ]


def silhouette(features: Tensor, labels: Tensor) -> float | None:
    """The mean silhouette of features [images, dim]; None with fewer than two classes."""
    from sklearn.metrics import silhouette_score

    if (classes := len(labels.unique())) < 2 or not features.isfinite().all():
        return None
    if classes == len(labels):
        return 0.0
    return float(silhouette_score(features.cpu().double().numpy(), labels.cpu().numpy()))
