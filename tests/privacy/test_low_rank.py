"""What can be isolated of a small site does not tell with certainty which images took part."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from fedsap_app.data.table import TRAIN
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.weights import locate_weights
from fedsap_app.privacy.low_rank import low_rank, low_rank_patches
from fedsap_app.prototypes.discriminant import Moments
from fedsap_app.prototypes.parts import SUMMARIES, TokenSums
from fedsap_app.results.migrations.images import read_images
from fedsap_app.training.examples import load_inputs
from tests.privacy.sites import LDA, allowing, serve
from tests.support import checkpoint


@pytest.mark.parametrize(
    ("groups", "expected"), [(19, [4, 4, 4]), (20, [9, 1.5, 1.5]), (40, [9, 2, 1]), (99, [9, 2, 1])]
)
def test_by_hand(groups, expected):
    means = torch.tensor([[1.0, 2, 3], [0, 0, 0]]).double()
    exact = Moments.around(torch.tensor([5, 0]), means, torch.tensor([9.0, 2, 1]).double().diag())
    sent = low_rank(exact, groups)
    torch.testing.assert_close(sent.within(), torch.tensor(expected).double().diag())
    assert torch.equal(sent.sums, exact.sums) and torch.equal(sent.counts, exact.counts)


def test_directions_are_counted_by_patients_and_not_by_images(nodes, sites, tmp_path):
    files = sorted(sites.glob("a/*/*.png"))
    rows = [f"{path},{path.parent.name} {number % 6}" for number, path in enumerate(files)]
    (sites / "a/patients.csv").write_text("\n".join(["path,patient", *rows]))
    lone = allowing(nodes[:1], {"single-uploads": True})
    run = serve(lone, tmp_path / "run", LDA | {"privacy.secure-sum": False})
    sent = Moments.read(checkpoint(run.path))
    values = torch.linalg.eigvalsh(sent.within())
    assert sent.counts.sum() >= 40 and values[-1] == pytest.approx(values[0].item())


def membership_auc(run, state):
    """Of a site's images, from the total that the server has and every site gets."""
    state /= run.progress().experiment
    images = read_images(state / "share.json")
    blueprint = Blueprint.model_validate_json((state / "blueprint.json").read_text())
    features = load_inputs(images, blueprint, locate_weights(blueprint.name), torch.device("cpu"))[
        0
    ]
    values, vectors = torch.linalg.eigh(Moments.read(checkpoint(run.path)).full_scatter())
    along = (F.normalize(features, dim=1).double() @ vectors).square()
    inside = [split == TRAIN for split in images.splits]
    return max(roc_auc_score(inside, -(along / (values.abs() + r)).sum(1)) for r in (1e-6, 0.1))


def test_two_small_sites_allow_no_certain_test_unless_their_owners_do(nodes, tmp_path):
    default = serve(nodes[:2], tmp_path / "default", LDA)
    assert membership_auc(default, tmp_path / "state/a") < 0.8
    lenient = allowing(nodes[:2], {"whole-matrix": True})
    whole = serve(lenient, tmp_path / "whole", LDA | {"privacy.whole-matrix": True})
    assert membership_auc(whole, tmp_path / "state/a") == 1


def test_the_spread_between_images_keeps_fewer_directions_than_that_within_them():
    """Four images of two patches: their means vary along one axis, their patches along another."""
    means = torch.tensor([[3.0, 0, 0], [-3, 0, 0]]).repeat(2, 1)
    patches = torch.stack([means + torch.tensor([0, side, 0]) for side in (2.0, -2.0)], 1)
    tokens = torch.cat([torch.zeros(4, SUMMARIES, 3), patches], 1)
    sent = low_rank_patches(TokenSums.of(tokens), TokenSums.of_means(tokens), groups=4)
    # Between images, 4 · 9 is spread over three axes. Within them, 4 · 4 stays on its own.
    torch.testing.assert_close(sent.scatter, torch.tensor([12.0, 28, 12]).diag().double())
