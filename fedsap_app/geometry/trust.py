"""How far a site should trust the others, by cross-validation on its own training images."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedsap_app.geometry.discriminant import Moments, fit_discriminant
from fedsap_app.geometry.rules import RULED_OUT

TRUSTS = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0)  # What one of the others' images counts for.
SHRINKAGES = (0.9, 0.6, 0.3, 0.1, 0.02)
TEMPERATURES = torch.logspace(-0.5, 2.5, 13).tolist()
FOLDS = 5
FLOOR = 1e-3  # On a label's probability, so that one wrong label cannot decide.
EVIDENCE = 1.0  # Standard errors by which the others must help.


class Choice(NamedTuple):
    trust: float
    shrinkage: float
    temperature: float  # A discriminant's scores are far too sure to be added to a prior.


def log_prior(counts: Tensor) -> Tensor:
    """The site's class frequencies. A class that it lacks is ruled out."""
    return torch.where(counts > 0, (counts / counts.sum()).log(), RULED_OUT).float()


def fit_trusting(own: Moments, others: Moments | None, trust: float, shrinkage: float) -> Tensor:
    """Weights, then the bias [classes, dim + 1], from own moments plus `trust` × the others'."""
    moments = own + others * trust if others and trust else own
    return torch.column_stack(fit_discriminant(moments, shrinkage))


def choose_trust(
    features: Tensor,
    labels: Tensor,
    num_classes: int,
    others: Moments | None,
    trust: float | None = None,
    shrinkage: float | None = None,
) -> Choice:
    """The choice with the least held-out loss, for what is not given.

    The best without the others stands unless another beats it by `EVIDENCE`, image by image.
    """
    trusts = (0.0,) if others is None else TRUSTS if trust is None else (trust,)
    grid = [(w, gamma) for w in trusts for gamma in ((shrinkage,) if shrinkage else SHRINKAGES)]
    own = Moments.of(features, labels, num_classes)
    fold = labels.argsort(stable=True).argsort() % FOLDS  # Each class is spread over the folds.
    scored = own.counts[labels] > 1  # A lone image has no class left when it is held out.
    scores = features.new_zeros(len(grid), len(labels), num_classes)
    for rows in ((fold == number) & scored for number in range(FOLDS)):
        rest = own + Moments.of(features[rows], labels[rows], num_classes) * -1
        for index, candidate in enumerate(grid if rows.any() else ()):
            fitted = fit_trusting(rest, others, *candidate)
            scores[index, rows] = features[rows] @ fitted[:, :-1].T + fitted[:, -1]
    losses: dict[Choice, Tensor] = {}
    for candidate, held_out in zip(grid, scores[:, scored], strict=True):
        for temperature in TEMPERATURES:
            shares = (held_out / temperature + log_prior(own.counts)).softmax(1)
            of_label = shares.gather(1, labels[scored, None]).flatten()
            losses[Choice(*candidate, temperature)] = -(of_label.double() + FLOOR).log()

    def best(choices: list[Choice]) -> Choice:
        return min(choices, key=lambda choice: float(losses[choice].sum()))

    cautious = best([choice for choice in losses if choice.trust == trusts[0]])
    leads = {c: losses[cautious] - loss for c, loss in losses.items() if c.trust != trusts[0]}
    return best([cautious, *(choice for choice, lead in leads.items() if _is_clear(lead))])


def _is_clear(lead: Tensor) -> bool:
    return len(lead) > 1 and bool(lead.mean() > EVIDENCE * lead.std() / len(lead) ** 0.5)
