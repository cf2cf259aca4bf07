"""Ranking a site's labels by how likely they are wrong."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fedsap_app.classifier.site_images import SiteImages, labels_text
from fedsap_app.classifier.stored_model import StoredModel
from fedsap_app.common.errors import InputError
from fedsap_app.common.tensors import load_tensors
from fedsap_app.data.table import UNLABELLED
from fedsap_app.prototypes.adaptation import Samples
from fedsap_app.prototypes.calibration import fit_temperature
from fedsap_app.prototypes.rules import RULED_OUT, is_possible
from fedsap_app.results.folder import OTHERS_SCORES
from fedsap_app.training.tasks.task import LearningTask, group_targets


@dataclass(frozen=True)
class Suspect:
    """An image, or a group that has one label. `doubt` runs from 0 to 1."""

    path: str
    label: str
    suggested: str
    doubt: float
    doubted_by: str  # `this site`, `other sites`, `both`, or empty.
    rows: tuple[int, ...]  # Among the site's images. The first is the one at `path`.


def review(folder: str | Path, device: str = "auto", trust: str | None = None) -> list[Suspect]:
    """The labelled images of a model's site, with the likeliest mistakes first.

    `folder` must still be in its run folder or its site's state folder. Raises `InputError`.

        [(each.path, each.suggested) for each in review("runs/first/clients/north")[:10]]
    """
    return suspects(site_of(StoredModel(folder, None, device, trust)))


def site_of(model: StoredModel) -> SiteImages:
    if not (site := SiteImages.of(model)):
        raise InputError(
            f"{model.folder} is not beside its site's list of images. Give the model where its run "
            "wrote it: RUN/clients/ID, or state/latest at a real site."
        )
    return site


def suspects(site: SiteImages) -> list[Suspect]:
    """Two classifiers judge each label: the site's own without that group, and the others'."""
    model, images, task = site.model, site.images, site.model.task
    splits = torch.tensor(images.splits)
    rows = splits.argsort(stable=True)[: int((splits != UNLABELLED).sum())]
    if not len(rows):
        raise InputError(f"The site of {model.folder} has no labels to review.")
    targets, groups, units = (
        each[rows]
        for each in (site.targets(), torch.tensor(images.groups), torch.tensor(images.units))
    )
    features, parts = site.outputs(rows.tolist()).features, model.pipeline.parts
    everything = Samples(parts.without_matches(features) if parts else features, targets, groups)
    views = [_out_of_fold(task, everything, task.outputs(len(model.card.classes)))]
    if (path := site.state / OTHERS_SCORES).exists():
        views.append(_tempered(task, load_tensors(path)["scores"], everything))
    answers = [model.readout.answers(scores, units) for scores in views]
    places, cases = answers[0].places, group_targets(targets, answers[0].places)
    marks = task.marks(cases, len(model.card.classes))
    shares = torch.stack([each.probabilities for each in answers])
    # A classifier that has never seen the given class has no say.
    is_judge = torch.stack([_knows(task, scores, targets, places) for scores in views])
    weights = (is_judge + 1e-6) / (is_judge + 1e-6).sum(0)
    belief = (weights[..., None] * shares).sum(0)
    doubts, calls = _doubt(task, belief, marks) * is_judge.any(0), task.calls(belief, {})
    objects = torch.stack([_doubt(task, each, marks) > 0.5 for each in shares]) & is_judge
    members = places.argsort(stable=True).split(places.bincount().tolist())
    found = []
    for case in doubts.argsort(descending=True, stable=True).tolist():
        shown = int(rows[answers[0].deciding[case]])
        who = [
            name
            for name, does in zip(("this site", "other sites"), objects[:, case], strict=False)
            if does
        ]
        found.append(
            Suspect(
                path=site.name(shown),
                label=labels_text(model, marks[case]),
                suggested=labels_text(model, calls[case] & (marks[case] >= 0)),
                doubt=float(doubts[case]),
                doubted_by="both" if len(who) > 1 else "".join(who),
                rows=tuple(dict.fromkeys([shown, *rows[members[case]].tolist()])),
            )
        )
    return found


def _out_of_fold(task: LearningTask, samples: Samples, outputs: int) -> Tensor:
    """An image whose class has no other group gets no score."""
    nothing = samples.rows(torch.zeros(len(samples.labels), dtype=torch.bool))
    held_out = task.fit_site(samples, nothing, outputs, None, None).rules.held_out
    assert held_out is not None
    scores = torch.full((len(samples.labels), outputs), RULED_OUT)
    return scores.index_copy(0, held_out.rows, held_out.scores.clamp(min=RULED_OUT))


def _tempered(task: LearningTask, scores: Tensor, samples: Samples) -> Tensor:
    """The less the others' classifier agrees with this site, the less sure it becomes."""
    choices, known = task.choices(scores, samples.labels)
    rows = is_possible(choices.gather(1, known.answers[:, None]).flatten())
    groups = samples.groups[known.rows][rows]
    return scores / (fit_temperature(choices[rows], known.answers[rows], groups) or 1.0)


def _knows(task: LearningTask, scores: Tensor, targets: Tensor, places: Tensor) -> Tensor:
    known = task.decisions(targets)
    is_known = is_possible(scores[known.rows, known.outputs])
    return torch.isin(torch.arange(int(places.max()) + 1), places[known.rows[is_known]])


def _doubt(task: LearningTask, shares: Tensor, marks: Tensor) -> Tensor:
    """[cases]: above a half where another answer is likelier than the given one."""
    if not task.is_exclusive:
        return ((shares - marks).abs() * (marks >= 0)).amax(1)
    return (1 + (shares * (1 - marks)).amax(1) - (shares * marks).sum(1)) / 2
