"""The bound on categories, its moves, and the minibatch step."""

import numpy as np
import pyro
import pytest
import torch
from planted import halves, painted

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.inference import FastELBO, routes
from dpyseg.inference.bounds.categories import SharedFactors
from dpyseg.inference.minibatch.global_step import Schedule, TrainingState
from dpyseg.inference.minibatch.local_step import check_shareable, local_statistics, shared_prior
from dpyseg.inference.search import race
from dpyseg.inference.search.category_moves import RegionMixture
from dpyseg.inference.search.starts import Labelling
from dpyseg.models import HPY, Appearance, Learned, MultiImageDPY, PitmanYor
from dpyseg.models.likelihoods.base import Blocks
from dpyseg.preprocessing import Data

MODEL = HPY(
    detail=None, truncation=4, category_truncation=6, appearance=Appearance(1.0, data_share=0.01)
)
DATA = painted(halves(4, 6), halves(5, 4) + 1, 2 * halves(3, 6))


@pytest.fixture(scope="module")
def fit():
    return dpyseg.fit(MODEL, DATA, tolerance=1e-8)


def parts(fit):
    structure = check_shareable(MODEL, DATA)
    totals = sum(scene.counts["colour"].sum(0) for scene in DATA)
    shared = SharedFactors.of(structure, fit.params)
    return shared_prior(structure, totals), shared


def test_the_mixture_has_the_terms_of_the_full_elbo_that_categories_touch(fit):
    prior, shared = parts(fit)
    counts = [scene.counts["colour"] for scene in DATA]
    regions = torch.cat(
        [torch.from_numpy(r).T @ x for r, x in zip(fit.responsibilities, counts, strict=True)]
    )
    occupied = regions.sum(1) > 1e-4
    bound = (
        RegionMixture(prior, regions[occupied], int((~occupied).sum()), scale=1).given(shared).elbo
    )
    coefficients = sum(
        float((x.sum(1) + 1).lgamma().sum() - (x + 1).lgamma().sum()) for x in counts
    )
    touched = sum(
        fit.terms[name] for name in ("likelihood", "categories", "category sticks", "appearance")
    )
    assert bound + coefficients == pytest.approx(touched, abs=0.02)


def test_local_and_shared_terms_add_up_to_the_full_elbo(fit):
    prior, shared = parts(fit)
    local = -FastELBO(local=True).loss(fit.model, fit.guide, DATA)
    assert local - shared.divergence(prior) == pytest.approx(fit.elbo, abs=1e-3)


def test_a_minibatch_of_every_image_reaches_the_batch_optimum(fit):
    prior, optimum = parts(fit)
    pyro.clear_param_store()
    schedule = Schedule(images=3, batch_size=3, batches=99, seed=0)
    state = TrainingState(prior, optimum.towards(prior, 0.8), {})
    for number in range(4):
        batch = [
            local_statistics(MODEL, state.shared, Data([DATA[j]]), 0)
            for j in schedule.batch(number)[1]
        ]
        state = state.advanced(batch, MODEL.truncation, schedule)
    torch.testing.assert_close(state.shared.appearance, optimum.appearance, atol=1.0, rtol=0.01)
    assert state.history[-1] == pytest.approx(fit.elbo, abs=1.5)
    assert state.history[-1] > state.history[0] + 5
    assert not list(pyro.get_param_store())


def test_an_epoch_visits_each_image_once_and_steps_shrink():
    schedule = Schedule(images=1000, batch_size=32, batches=64, seed=0)
    first, second = (
        [i for n in batches for i in schedule.batch(n)[1]] for batches in (range(32), range(32, 64))
    )
    assert sorted(first) == sorted(second) == list(range(1000))
    assert first != second
    assert schedule.step_size(0) > schedule.step_size(20) > 0


@pytest.mark.parametrize("start", [1, 3, 12])
def test_moves_find_the_number_of_categories_from_too_few_or_too_many(start):
    rng = np.random.default_rng(start)
    truth = rng.integers(5, size=200)
    regions = torch.from_numpy(rng.multinomial(60, 0.7 * np.eye(10)[truth] + 0.03)).float()
    sticks = torch.tensor([[1.0, 1.0]] * 11).double()
    # Under this prior a category with no counts attracts nothing, so only a move can open one.
    prior = SharedFactors(
        torch.full((12, 10), 0.02).double(), sticks, Blocks((Appearance(),), (10,))
    )
    mixture = RegionMixture(prior, regions, empty=0, scale=1)
    wrong = truth % start if start < 5 else truth + 5 * (np.arange(200) % 2)
    before = mixture.settle(torch.eye(12)[wrong], 1)
    assert len(before.probs.argmax(1).unique()) != 5
    after = mixture.search(before, rng)
    assert adjusted_rand(after.probs.argmax(1).numpy(), truth) == 1
    assert after.elbo > before.elbo


@pytest.mark.parametrize("model", [HPY, MultiImageDPY])
@pytest.mark.parametrize("fault", ["merged", "split"])
def test_a_fit_mends_its_categories_by_the_moves_of_discover(model, fault, monkeypatch):
    truths = [halves(6, 8) + 2 * (number % 2) for number in range(4)]
    data, truth = painted(*truths, total=30), np.concatenate([t.ravel() for t in truths])
    wrong = [[0, 1], [2, 1]] * 2 if fault == "merged" else [[0, 1], [2, 3], [4, 1], [2, 5]]
    start = Labelling([halves(6, 8).ravel()] * 4, list(np.array(wrong)))
    monkeypatch.setattr(routes, "find_starts", lambda *arguments: [start])
    monkeypatch.setattr(race, "SIMPLIFICATIONS", 0)
    # Under this prior a category with no counts attracts nothing, so only a move can open one.
    model = model(detail=None, truncation=3, category_truncation=8, appearance=Appearance(0.02))

    def fitted():
        fit = dpyseg.fit(model, data)
        return adjusted_rand(np.concatenate([c.ravel() for c in fit.categories]), truth), fit.elbo

    score, elbo = fitted()
    monkeypatch.setattr(race, "moved_categories", lambda *arguments: {})
    stuck_score, stuck_elbo = fitted()
    assert score == 1 and stuck_score < 0.9 and elbo > stuck_elbo + 5


def test_models_that_tie_images_further_are_refused():
    with pytest.raises(ValueError, match="Learned"):
        check_shareable(HPY(sticks=PitmanYor(Learned(0.3))), DATA)
