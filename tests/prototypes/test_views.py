import math

import pytest
import torch
import torch.nn.functional as F

from fedsap_app.prototypes import views
from fedsap_app.prototypes.bank import Bank
from fedsap_app.prototypes.losses import alignment_loss
from fedsap_app.results.probes import nearest_neighbours, stratified_sample
from fedsap_app.training.batches import DISTORTION_DRAWS, Distortion
from fedsap_app.training.examples import Examples

EAST, NORTH, WEST = [1.0, 0], [0.0, 1], [-1.0, 0]


def near(value):
    return pytest.approx(value, rel=1e-5, abs=1e-6)


def test_alignment_and_uniformity():
    z = torch.tensor([EAST, NORTH, WEST])
    assert float(views.view_alignment_loss(z, torch.tensor([EAST] * 3))) == near((0 + 2 + 4) / 3)
    assert float(views.uniformity_loss(z)) == near(math.log((2 * math.exp(-4) + math.exp(-8)) / 3))
    assert float(views.uniformity_loss(z[:1])) == 0


def test_uniformity_of_random_directions_is_near_its_ceiling():
    torch.manual_seed(0)
    assert 3.9 < -float(views.uniformity_loss(F.normalize(torch.randn(300, 512), dim=1))) < 4


def test_simclr():
    z = torch.tensor([EAST, NORTH])  # Each view sees its partner at cosine 1, and two others at 0.
    assert float(views.view_contrast_loss(z, z, 0.5)) == near(math.log(1 + 2 * math.exp(-2)))


def test_decorrelation():
    # Standardised with the sample deviation, equal columns have (XᵀX)_ab = batch − 1.
    assert float(views.decorrelation_loss(torch.tensor([[0.0, 0], [1, 2], [2, 4]]))) == near(4 / 3)
    crossed = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    assert float(views.decorrelation_loss(crossed)) == near(0)


def test_dimension_scaling_in_both_forms():
    z, owned = torch.tensor([[0.6, 0.8], NORTH], requires_grad=True), torch.tensor([[1.0], [0]])
    target = torch.tensor([6, 0.8]) / math.hypot(6, 0.8)
    loss = views.scaling_loss(z, owned, 10)
    assert loss.item() == near(math.dist([0.6, 0.8], target.tolist()) / 2)
    (slope,) = torch.autograd.grad(loss, z)  # The target is a constant.
    torch.testing.assert_close(slope[0], F.normalize(z[0].detach() - target, dim=0) / 2)
    assert views.squared_scaling_loss(z, owned, 10).item() == near(5.4**2 / 2)


def test_stretching_equals_the_full_scaling_matrix():
    torch.manual_seed(0)
    rotation, z = torch.nn.init.orthogonal_(torch.empty(6, 6)), torch.randn(4, 6)
    matrix = rotation @ torch.tensor([1.0, 1, 10, 10, 1, 1]).diag() @ rotation.T
    torch.testing.assert_close(views.stretched(z, rotation[:, 2:4], 10), z @ matrix)


def test_distillation_has_a_direction_and_moves_both_sides():
    first = torch.tensor([[0, math.log(3) / 2]], requires_grad=True)  # Softens to (1/4, 3/4).
    second = torch.zeros(1, 2, requires_grad=True)
    loss = views.distillation_loss(first, second)
    assert loss.item() == near(0.25 * math.log(0.5) + 0.75 * math.log(1.5))
    assert views.distillation_loss(second, first).item() == near(0.5 * math.log(2 * 2 / 3))
    assert all(slope.abs().sum() > 0 for slope in torch.autograd.grad(loss, [first, second]))


def test_effective_rank():
    assert views.effective_rank(torch.eye(5)) == near(5)
    assert views.effective_rank(torch.ones(7, 3)) == near(1)
    assert views.effective_rank(torch.tensor([3.0, 1]).diag()) == near(0.75**-0.75 * 0.25**-0.25)


def test_alignment_on_the_sphere_ignores_lengths():
    bank = Bank(torch.tensor([[0.0, 7], [0, 0]]), torch.tensor([True, False]))
    features = torch.tensor([[3.0, 0], [1, 1]])
    assert float(alignment_loss(features, torch.tensor([0, 1]), bank, on_sphere=True)) == near(
        2 / 2
    )


def test_one_close_neighbour_outvotes_two_far_ones():
    known = Examples(torch.tensor([EAST, [1.0, 1], [1, -1]]), torch.tensor([0, 1, 1]))
    assert nearest_neighbours(known, torch.tensor([[5.0, 0], [1, 0.9]]), 2).tolist() == [0, 1]


def test_a_stratified_sample_has_every_class():
    labels = torch.tensor([0] * 200 + [1] * 30 + [2] * 2)
    assert labels[stratified_sample(labels, 0.1)].bincount().tolist() == [20, 3, 1]


def test_a_distortion_follows_each_images_own_draws():
    torch.manual_seed(0)
    image = torch.rand(1, 3, 8, 8)
    distort = Distortion(0.2, True, degrees=20, colour=0.8, cutout=0.3)
    draws = torch.rand(64, DISTORTION_DRAWS)
    together = distort(image.expand(64, -1, -1, -1), draws)
    assert len({view.numpy().tobytes() for view in together}) == 64
    assert 0 <= together.min() <= together.max() <= 1
    torch.testing.assert_close(distort(image, draws[5:6]), together[5:6])


def test_crop_mirror_grey_and_hue_by_hand():
    ramp = torch.arange(4.0).expand(1, 1, 4, 4) / 4
    middle = torch.full((1, DISTORTION_DRAWS), 0.5)

    def drawn(**changes):
        places = {"area": 0, "mirror": 5, "grey": 7, "hue": 11}
        draws = middle.clone()
        draws[0, [places[name] for name in changes]] = torch.tensor([*changes.values()]).float()
        return draws

    torch.testing.assert_close(Distortion(1, True)(ramp, drawn(mirror=0)), ramp.flip(3))
    torch.testing.assert_close(Distortion(1, False)(ramp, drawn(mirror=0)), ramp)
    zoomed = Distortion(0.25, False)(ramp, drawn(area=0))[0, 0, 0]
    torch.testing.assert_close(zoomed, torch.tensor([0.75, 1.25, 1.75, 2.25]) / 4)
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1)
    tint = Distortion(1, False, colour=4 / 3)  # Hue then reaches a third of a turn.
    assert tint(red, drawn(grey=0)).flatten().tolist() == near([0.299] * 3)
    assert tint(red, drawn(hue=1)).flatten().tolist() == near([0, 1, 0])
