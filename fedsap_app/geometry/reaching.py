"""Fitting a `Reach`: joining a site's classifier of its own classes to the federation's."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fedsap_app.common.names import MODEL
from fedsap_app.geometry.calibration import fit_temperature
from fedsap_app.geometry.discriminant import Moments, fit_discriminant, fit_to_means
from fedsap_app.geometry.reach import CLOSED, Reach, choose_advantage, mixed
from fedsap_app.geometry.rules import RULED_OUT, HeldOut, Rules, odds_of_first
from fedsap_app.geometry.trust import Choice, CrossValidation, choose_trust

GATE_SHRINKAGE = 0.9


def beside_own_classes(
    folds: CrossValidation, choice: Choice, others: Moments, shrinkage: float | None
) -> Rules:
    def fit(own: Moments) -> list[Tensor]:
        return [torch.column_stack(fit_discriminant(own + others, shrinkage))]

    def fit_gate(own: Moments) -> list[Tensor]:
        counts, means = torch.cat([own.counts, others.counts]), torch.cat([own.means, others.means])
        return fit_to_means(counts, means, own.within() + others.within(), [GATE_SHRINKAGE])

    own, classes = folds.own, len(others.counts)
    (pooled,), (gate,), prior = folds.run(fit), folds.run(fit_gate), folds.log_prior
    pooled = folds.calibrated(pooled, pooled.held_out)
    gate = folds.calibrated(gate, gate.held_out.unflatten(1, (2, classes)).amax(1))
    home, alone = choice.fitted.held_out + prior, choice.alone.held_out + prior
    ours, theirs = gate.held_out.chunk(2, 1)
    is_new = (own.counts == 0) & (others.counts > 0)
    # The others' style of the site's own classes needs one advantage, and their classes another.
    odds = odds_of_first(ours, theirs.masked_fill(is_new, RULED_OUT))
    advantage = for_style = choose_advantage(
        (home, pooled.held_out, odds), folds.labels, False, alone
    )
    matrices = gate.matrix.unflatten(0, (2, classes))
    if is_new.any():
        parts = home, pooled.held_out, odds_of_first(ours, theirs[:, is_new])
        advantage = choose_advantage(parts, folds.labels, True, alone, settled=odds + for_style)
        shift = advantage - for_style if advantage < CLOSED else 0
        matrices[1, ~is_new, -1] += shift
        odds = odds_of_first(ours, theirs + shift * ~is_new)
    held_out = mixed(home, pooled.held_out, odds + advantage).clamp(min=1e-37).log()
    everyone = own + others
    return Rules(
        own.counts > 0,
        log_prior=prior,
        pooled=pooled.matrix,
        styles=torch.stack([own.means, others.means]).float(),
        reach=Reach(torch.ones(2), torch.tensor(advantage), matrices),
        centres=everyone.means[everyone.counts > 0],
        default=MODEL,
        is_calibrated=True,
        held_out=HeldOut(held_out, folds.rows),
    )


def beside_head(rules: Rules, folds: CrossValidation, trained: Callable[[Tensor], Tensor]) -> Rules:
    """For the own classes, a discriminant on the same features stands in for a head that is worse.

    The head has trained on most of these images, so it must also keep up on the validation ones.
    """
    features, labels = torch.cat([part.features for part in folds.parts]), folds.labels
    logits = trained(features)
    plain = Reach(torch.ones(2), torch.tensor(0.0))
    head, general, _ = replace(rules, reach=plain).parts(features, logits)
    fitted, prior = choose_trust(folds, None).fitted, folds.log_prior
    scores = fitted.held_out + prior
    lead = (head.argmax(1) == labels).long() - (scores.argmax(1) == labels).long()
    validated = len(folds.parts[-1].labels)
    keeps_head = bool(validated and lead.sum() >= 0 and lead[-validated:].sum() >= 0)
    temperatures = [fit_temperature(each, labels, folds.groups) or 1.0 for each in (head, general)]
    reach = replace(plain, temperatures=torch.tensor(temperatures))
    if not keeps_head:
        home = torch.column_stack([fitted.matrix[:, :-1], fitted.matrix[:, -1] + prior])
        reach = replace(reach, temperatures=torch.tensor([1.0, temperatures[1]]), home=home)
    in_sample, general, odds = replace(rules, reach=reach).parts(features, logits)
    parts = in_sample if keeps_head else scores, general, odds
    advantage = choose_advantage(parts, labels, for_classes=not rules.own.all())
    return replace(rules, reach=replace(reach, advantage=torch.tensor(advantage)), default=MODEL)
