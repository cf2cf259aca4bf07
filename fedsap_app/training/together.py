"""One round's training for several clients at once, equal within rounding to each one's own."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fedsap_app.models.stack import Stack
from fedsap_app.training.descent import Draw, batch_sizes, into_batches, minimise
from fedsap_app.training.examples import Examples
from fedsap_app.training.learner import Learner
from fedsap_app.training.loop import Fit, PseudoLabels, Supervised, draw_epoch


def train_together(
    learners: Sequence[Learner], weights: Mapping[str, float], seeds: Sequence[int]
) -> list[dict[str, float]]:
    """`Learner.train` for each. They must be alike in their network, losses and image count."""
    first = learners[0]
    settings, count = first.training(), len(first.data.train)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    guesses = [learner.guess(weights) for learner in learners]
    examples, starts = _joined([learner.data.train for learner in learners])
    pooled = None
    if guesses[0]:
        pool, pool_starts = _joined([each.examples for each in guesses if each])
        pooled = PseudoLabels(pool, guesses[0].ratio)

    def epoch() -> list[Draw]:
        each = [draw_epoch(count, settings, *own) for own in zip(guesses, generators, strict=True)]
        columns = [torch.stack(column) for column in zip(*each, strict=True)]
        columns[0] += starts[:, None]
        if pooled:
            columns[2] += pool_starts[:, None, None]
        return into_batches(columns, settings, first.device, dim=1)

    stack = Stack([learner.network for learner in learners], generators)
    objective = Supervised(stack, examples, settings, first.losses, pooled, dim=1)
    epochs = (epoch() for _ in range(settings.epochs))
    weights = {"cross_entropy": 1.0, **weights}
    descent = minimise(objective, epochs, stack.parameters(), settings, weights)
    stack.unstack(settings.epochs * len(batch_sizes(count, settings)))
    features, labels = objective.seen(descent)
    metrics = [
        {name: float(values[index]) for name, values in descent.metrics.items()}
        for index in range(len(learners))
    ]
    for index, learner in enumerate(learners):
        learner.last_fit = Fit(metrics[index], features[index], labels[index])
    return metrics


def _joined(parts: Sequence[Examples]) -> tuple[Examples, Tensor]:
    """All the examples as one set, and the row at which each part starts."""
    inputs, labels = torch.cat([p.inputs for p in parts]), torch.cat([p.labels for p in parts])
    return Examples(inputs, labels), torch.tensor([0, *accumulate(map(len, parts[:-1]))])
