"""Differential privacy for moments: the scale, the sensitivity, and that noise is really added."""

import pytest
import torch
import torch.nn.functional as F

from fedsap_app.privacy.noise import (
    contribution,
    denoised,
    epsilon_of,
    noise_scale,
    release,
    scales,
)
from fedsap_app.prototypes.discriminant import Moments, fit_discriminants
from tests.support import digits


@pytest.mark.parametrize(
    ("epsilon", "sigma"), [(0.5, 7.03), (1, 3.73), (2, 1.99), (4, 1.08), (8, 0.6)]
)
def test_the_analytic_gaussian_scale(epsilon, sigma):
    assert noise_scale(epsilon, 1e-5) == pytest.approx(sigma, abs=0.005)
    assert epsilon_of([2 * noise_scale(epsilon, 1e-5)] * 4, 1e-5) == pytest.approx(epsilon)


@pytest.mark.parametrize("with_matrix", [False, True])
@pytest.mark.parametrize("length", [0.5, 1, 40, float("inf"), float("nan")])
def test_one_image_more_moves_the_release_by_at_most_one(with_matrix, length):
    features = F.normalize(torch.randn(9, 12, generator=torch.Generator().manual_seed(0)), dim=1)
    features[0] *= length
    labels = torch.arange(9) % 3
    moved = contribution(features, labels, torch.arange(9), 3, with_matrix)
    moved -= contribution(features[1:], labels[1:], torch.arange(8), 3, with_matrix)
    assert moved.norm() <= 1 + 1e-6
    if length in (1, 40):
        assert moved.norm() == pytest.approx(1)


@pytest.mark.parametrize("seed", range(20))
def test_so_does_a_patient_with_any_images_or_one_image_of_a_patient(seed):
    random = torch.Generator().manual_seed(seed)
    features = torch.randn(30, 6, generator=random) * (seed % 3) + 3
    labels = torch.randint(1 + seed % 3, [30], generator=random)
    patients = torch.randint(4, [30], generator=random)
    whole = contribution(features, labels, patients, 3, True)
    for rest in patients != patients[0], torch.arange(30) > 0:
        moved = whole - contribution(features[rest], labels[rest], patients[rest], 3, True)
        assert moved.norm() <= 1 + 1e-6


def test_neighbouring_data_sets_are_told_apart_no_better_than_epsilon_allows():
    """The best test for the image is right with probability Φ(1 / 2σ): 55% at ε = 1."""
    image, label, sigma = torch.tensor([[30.0, 40.0]]), torch.tensor([0]), noise_scale(1, 1e-5)
    a, b, c = scales(True)

    def says_present(count):
        noisy = release(image[:count], label[:count], label[:count], 1, True, sigma)
        unit = torch.tensor([0.6, 0.8]).double()
        along = c**2 * noisy.counts[0] + b**2 * noisy.sums[0] @ unit
        return bool(along + a**2 * unit @ noisy.full_scatter() @ unit > 0.5)

    right = sum(says_present(count) == count for count in (0, 1) * 500)
    assert 450 < right < 650  # Six standard deviations each way. Without noise, 1,000.


def test_each_part_gets_its_scale_and_no_seed_repeats_it():
    def noise():
        torch.manual_seed(0)
        return release(torch.zeros(0, 60), *[torch.zeros(0, dtype=torch.int64)] * 2, 300, True, 2.0)

    (a, b, c), first = scales(True), noise()
    assert a**2 + b**2 + c**2 == pytest.approx(1)
    assert first.counts.std() == pytest.approx(2 / c, rel=0.25)
    assert first.sums.std() == pytest.approx(2 / b, rel=0.04)
    assert first.scatter.std() == pytest.approx(2 / a / 2**0.5, rel=0.12)
    assert not torch.equal(first.sums, noise().sums)


@pytest.mark.parametrize(("sigma", "least"), [(1e-4, 0.94), (1.08, 0.8)])
def test_denoised_moments_still_classify(sigma, least):
    images, labels = map(torch.tensor, digits())
    features = F.normalize(images.flatten(1).float(), dim=1)
    moments = denoised(release(features, labels, torch.arange(len(labels)), 10, True, sigma))
    (matrix,) = fit_discriminants(moments, [None])
    weight, bias = matrix[:, :-1], matrix[:, -1]
    assert ((features @ weight.T + bias).argmax(1) == labels).float().mean() > least
    assert torch.linalg.eigvalsh(moments.full_scatter() - moments.sums.T @ moments.means)[0] > 0
    assert (moments.counts - Moments.of(features, labels, 10).counts).abs().max() <= 25 * sigma
