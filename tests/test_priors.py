"""The models' parts, and what they draw."""

import itertools
from dataclasses import dataclass

import numpy as np
import pyro
import pytest
import torch
from brute_force import log_choices
from planted import blank
from pyro import poutine
from pyro.distributions import Multinomial
from scipy import stats
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv, log_ndtr

from dpyseg.models import (
    DPY,
    HPY,
    Appearance,
    ContourKernel,
    DirichletProcess,
    Independent,
    Kernel,
    Learned,
    Matern,
    MultiImageDPY,
    PitmanYor,
    SquaredExponential,
)
from dpyseg.models.likelihoods.observing import ClassConditional, Measurement
from dpyseg.models.probit import log_probit
from dpyseg.preprocessing import Data, Graph, Scene


def prior_labels(model, data, count, **fixed):
    with pyro.plate("draws", count, dim=-3):
        return poutine.condition(model, fixed)(data)["labels"].reshape(count, -1).numpy()


def test_log_probit_and_its_gradient_hold_far_into_the_tails():
    x = torch.tensor([-1000, -40, -12.5, -11.5, -6, -1, 0, 1, 6, 40], requires_grad=True)
    low, high = log_probit(x)
    exact = x.detach().double().numpy()
    np.testing.assert_allclose(low.detach(), log_ndtr(exact), rtol=1e-5, atol=0.007)
    np.testing.assert_allclose(high.detach(), log_ndtr(-exact), rtol=1e-5, atol=0.007)
    slope = np.exp(stats.norm.logpdf(exact) - log_ndtr(exact))
    np.testing.assert_allclose(torch.autograd.grad(low.sum(), x)[0], slope, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("sticks", [PitmanYor(0.6, 3.0), DirichletProcess(concentration=0.05)])
def test_thresholds_are_the_sticks_moved_to_probits(sticks):
    prior = sticks.thresholds(3, "region")
    grid = torch.linspace(-30, 30, 60_001)[:, None]
    distribution = (prior.log_prob(grid).double().exp() * 0.001).cumsum(0)
    draws = prior.sample((20_000,))
    assert draws.isfinite().all()
    for k, point in itertools.product(range(3), (-2, 0, 1, 6)):
        a, b = 1 - sticks.discount, sticks.concentration + (k + 1) * sticks.discount
        expected = stats.beta.sf(stats.norm.sf(point), b, a)
        assert distribution[30_000 + 1000 * point, k] == pytest.approx(expected, abs=1e-3)
        assert (draws[:, k] < point).float().mean() == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    "kernel", [ContourKernel(rank=6), SquaredExponential(rank=6), Matern(rank=6), Independent()]
)
def test_prior_draws_have_the_stick_breaking_weights_as_marginals(kernel, explicit):
    model, data = DPY(kernel=kernel, truncation=4, explicit_layers=explicit), blank((3, 4))
    sticks = torch.tensor([0.3, 0.6, 0.2])
    given = prior_labels(model, data, 10_000, thresholds=torch.special.ndtri(sticks))
    expected = np.array([0.3, 0.7 * 0.6, 0.7 * 0.4 * 0.2, 0.7 * 0.4 * 0.8])
    assert np.abs(np.eye(4)[given].mean(0) - expected).max() < 0.02

    means = [np.exp(log_choices(model.sticks, 4, [k])) for k in range(4)]
    assert np.abs(np.eye(4)[prior_labels(model, data, 10_000)].mean(0) - means).max() < 0.02


@pytest.mark.parametrize(
    "model", [DPY(kernel=Independent(), truncation=3), HPY(truncation=3, category_truncation=2)]
)
def test_without_correlation_the_prior_is_plain_pitman_yor(model):
    draws = prior_labels(model, blank((1, 3)), 100_000)
    for labels in itertools.product(range(3), repeat=3):
        expected = np.exp(log_choices(model.sticks, 3, labels))
        assert (draws == labels).all(1).mean() == pytest.approx(
            expected, abs=4.5 * np.sqrt(expected / len(draws))
        )


def test_a_smooth_kernel_groups_neighbours_more_than_distant_superpixels():
    draws = prior_labels(DPY(kernel=SquaredExponential(0.3), truncation=6), blank((8, 8)), 2000)
    assert (draws[:, 0] == draws[:, 1]).mean() > (draws[:, 0] == draws[:, -1]).mean() + 0.25


@pytest.mark.parametrize("smoothness", [0.5, 1.5, 2.5, None])
def test_distance_kernels_at_full_rank_match_their_formulas(smoothness):
    graph, settings = Graph.grid(5, 6), {"rank": 30, "least_noise": 1e-4}
    distance = cdist(graph.centres, graph.centres) / 0.3
    if smoothness is None:
        kernel, expected = SquaredExponential(0.3, **settings), np.exp(-(distance**2) / 2)
    else:
        x = np.sqrt(2 * smoothness) * distance + 1e-9
        kernel = Matern(0.3, smoothness, **settings)
        expected = 2 ** (1 - smoothness) / gamma(smoothness) * x**smoothness * kv(smoothness, x)
    np.testing.assert_allclose(kernel.basis(graph).covariance(), expected, atol=1e-3)


def test_the_contour_kernel_matches_dense_algebra(photo_data):
    graph, kernel = photo_data[0].graph, ContourKernel(least_noise=0.001)
    ties = graph.lengths / np.sqrt(graph.areas.mean()) * np.exp(-kernel.sharpness * graph.contours)
    adjacency, mass = graph.adjacency(ties).toarray(), 1000 * graph.areas / graph.areas.sum()
    root = np.linalg.inv(np.diag(adjacency.sum(1) + kernel.decay * mass) - adjacency) * np.sqrt(
        mass
    )
    root /= np.linalg.norm(root, axis=1, keepdims=True)
    covariance = kernel.basis(graph).covariance().numpy()
    np.testing.assert_allclose(covariance.diagonal(), 1, atol=1e-5)
    assert np.abs(covariance - root @ root.T).mean() < 0.01


def test_a_contour_cuts_the_correlation_across_it():
    cells, line = np.arange(36).reshape(6, 6), np.tile(np.arange(6) == 2, (6, 1))
    cut, whole = (
        ContourKernel().basis(Graph.from_superpixels(cells, strength * line)).covariance()
        for strength in (1, 0.01)
    )
    assert cut[3, 4] > 0.7
    assert cut[1, 3] < 0.05 < 0.5 < whole[1, 3]


def test_without_any_contours_the_kernel_has_the_shorter_reach_of_its_least_decay():
    graph = Graph.grid(6, 6)
    adjacency = graph.adjacency(np.ones(len(graph.edges))).toarray()
    root = np.linalg.inv(np.diag(adjacency.sum(1) + 0.03 * 1000 / 36) - adjacency)
    root /= np.linalg.norm(root, axis=1, keepdims=True)
    covariance = ContourKernel(rank=36, least_noise=1e-3).basis(graph).covariance()
    np.testing.assert_allclose(covariance, root @ root.T, atol=2e-3)


def test_word_counts_are_a_tempered_multinomial_drawn_at_the_raw_totals():
    appearance, labels = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8]]), torch.tensor([1, 0])
    counts = torch.tensor([[1.0, 0, 5], [20, 7, 3]])
    measurement = Measurement(counts, torch.ones(2), weight=0.25)
    parameters = {"appearance": appearance}, {"appearance": 1}
    words = ClassConditional(Appearance(), *parameters, measurement, labels)
    expected = Multinomial(30, appearance[labels]).log_prob(counts)
    torch.testing.assert_close(words.log_prob(counts), expected / 4)
    draws = words.sample((5000,))
    assert (draws.sum(-1) == counts.sum(1)).all()
    torch.testing.assert_close(
        draws.mean(0), appearance[labels] * counts.sum(1, True), atol=0.15, rtol=0
    )


@pytest.mark.parametrize("model", [DPY(), HPY(), MultiImageDPY()])
def test_simulation_is_seeded_and_keeps_the_totals(model):
    data = blank((4, 5), (3, 3))
    first, again, other = (model.simulate(data, seed) for seed in (0, 0, 1))
    assert first.latents["image1/labels"].shape == (9,)
    assert (first.data[0].counts["colour"].sum(1) == 16).all()
    assert first.data[0].counts["colour"].equal(again.data[0].counts["colour"])
    assert not first.data[0].counts["colour"].equal(other.data[0].counts["colour"])


@dataclass(frozen=True)
class Box(Kernel):
    def covariance(self, graph):
        return (cdist(graph.centres, graph.centres) < 0.4).astype(float)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: PitmanYor(discount=1.0), "discount"),
        (lambda: PitmanYor(discount=-0.1), "discount"),
        (lambda: PitmanYor(discount=float("nan")), "discount"),
        (lambda: PitmanYor(discount=Learned(0.0)), "discount"),
        (lambda: PitmanYor(0.2, -0.2), "concentration"),
        (lambda: SquaredExponential(length_scale=0), "length_scale"),
        (lambda: Matern(smoothness=1.0), "smoothness"),
        (lambda: ContourKernel(rank=0), "rank"),
        (lambda: ContourKernel(least_noise=0), "least_noise"),
        (lambda: Appearance(concentration=-1), "concentration"),
        (lambda: DPY(detail=0), "detail"),
        (lambda: DPY(truncation=2.5), "truncation"),
        (lambda: DPY(truncation=10**6), "truncation"),
        (lambda: DPY(histograms=[]), "histograms"),
        (lambda: HPY(category_truncation=0), "category_truncation"),
        (lambda: DPY(kernel=Box()), "Box.* is not positive definite"),
        (lambda: DPY(histograms=["depth"])(blank((2, 2))), "no histogram 'depth'"),
        (lambda: Scene(Graph.grid(1, 2), {"colour": [[1, 2], [-1, 0]]}), "'colour'.*negative"),
        (lambda: Scene(Graph.grid(1, 2), {"colour": [[1, 2], [0.5, 0]]}), "whole numbers"),
        (lambda: Scene(Graph.grid(1, 2), {"colour": [[1, 2], [np.inf, 0]]}), "whole numbers"),
        (lambda: Scene(Graph.grid(1, 2), {"colour": [[1, 2]]}), "row for each of 2"),
        (lambda: Data([blank((2, 2))[0], blank((2, 2), words=3)[0]]), "image 1 has the histograms"),
    ],
)
def test_invalid_settings_are_refused_by_name(declare, message):
    with pytest.raises(ValueError, match=message):
        declare()


def test_a_part_of_the_wrong_kind_is_refused():
    with pytest.raises(TypeError, match="kernel must be an instance of Kernel"):
        DPY(kernel="matern")
