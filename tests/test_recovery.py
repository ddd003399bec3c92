"""Planted truth is found again."""

import numpy as np
import pytest
import torch
from planted import blank, halves, layered_picture, painted

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.guides import DPYGuide, ThesisGuide
from dpyseg.inference import FastELBO
from dpyseg.models import (
    DPY,
    HPY,
    Appearance,
    Learned,
    MultiImageDPY,
    PitmanYor,
    SquaredExponential,
)
from dpyseg.models.isolation import isolated
from dpyseg.preprocessing import Data, Graph, Scene

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")

SETTINGS = {
    "detail": None,
    "truncation": 12,
    "sticks": PitmanYor(0.1, 1.5),
    "appearance": Appearance(0.5),
}
SMOOTH = SquaredExponential(0.3)


@pytest.mark.parametrize("seed", range(3))
def test_a_layered_picture_is_recovered_with_its_number_of_segments(seed):
    pixels, truth = layered_picture(seed)
    result = dpyseg.segment(pixels, seed=seed)
    assert result.count == 4
    assert adjusted_rand(result.labels, truth) > 0.95
    assert result.fit.converged
    assert result.fit.notes == []


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_number_of_layers_is_inferred(count):
    row, column = np.mgrid[:24, :30]
    truth = np.zeros((24, 30), int)
    for k, centre in enumerate([(7, 8), (16, 12), (8, 20), (17, 23)][: count - 1], 1):
        truth[np.hypot(row - centre[0], column - centre[1]) < 6.5] = k
    fit = dpyseg.fit(DPY(kernel=SquaredExponential(), detail=None), painted(truth))
    assert len(np.unique(fit.labels[0])) == count
    assert adjusted_rand(fit.labels[0], truth) > 0.98


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("guide", [DPYGuide, ThesisGuide])
def test_a_draw_from_the_dpy_is_recovered(guide, seed):
    model = DPY(kernel=SMOOTH, **SETTINGS)
    drawn = model.simulate(blank((20, 20), words=16), seed)
    fit = dpyseg.fit(model, drawn.data, guide=guide)
    assert adjusted_rand(fit.assignments[0], drawn.latents["labels"].numpy()) >= 0.9


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "model", [HPY(**SETTINGS), MultiImageDPY(kernel=SMOOTH, **SETTINGS)], ids=["hpy", "dpy"]
)
def test_the_categories_of_a_drawn_collection_are_recovered(model, seed):
    drawn = model.simulate(blank((14, 14), (10, 16), (12, 9), words=16), seed)
    truth = [
        drawn.latents[f"image{j}/categories"][drawn.latents[f"image{j}/labels"], 0]
        for j in range(3)
    ]
    found = np.concatenate([image.ravel() for image in dpyseg.fit(model, drawn.data).categories])
    assert adjusted_rand(found, np.concatenate(truth)) >= 0.9


def test_elbos_tell_layered_data_from_shuffled_data():
    dpy, hpy = DPY(kernel=SMOOTH, **SETTINGS), HPY(**SETTINGS)
    winners = []
    for seed in range(10):
        layered = dpy.simulate(blank((20, 20), words=16), seed).data
        order = np.random.default_rng(seed).permutation(400)
        shuffled = layered.with_counts([{"colour": layered[0].counts["colour"][order]}])
        for data in (layered, shuffled):
            fits = {
                "dpy": dpyseg.fit(dpy, data, seed=seed),
                "hpy": dpyseg.fit(hpy, data, seed=seed),
            }
            winners.append(dpyseg.compare(fits, seeds=1)[0].name)
    assert winners[0::2].count("dpy") >= 9
    assert winners[1::2].count("hpy") >= 9


def exact_elbo(fit):
    """To within a nat. `fit.elbo` is the mean of 4 estimates, and may be several nats off."""
    with isolated(), torch.no_grad():
        return -np.mean([FastELBO().loss(fit.model, fit.guide, fit.data) for _ in range(100)])


@pytest.mark.parametrize(("true", "initial"), [(0.15, 0.6), (0.4, 0.12)])
def test_a_learned_length_scale_explains_the_data_as_well_as_the_true_one(true, initial):
    settings = SETTINGS | {"truncation": 3}
    data = (
        DPY(kernel=SquaredExponential(true), **settings)
        .simulate(blank(*[(20, 20)] * 4, words=16), 1)
        .data
    )
    fixed = [
        dpyseg.fit(DPY(kernel=SquaredExponential(scale), **settings), data)
        for scale in (initial, true)
    ]
    learned = dpyseg.fit(DPY(kernel=SquaredExponential(Learned(initial)), **settings), data)
    assert abs(np.log(learned.params["length_scale"].item() / true)) < 0.6
    found, at_initial, at_true = map(exact_elbo, (learned, *fixed))
    assert found > at_initial + 5
    assert found > at_true - 5


def test_a_learned_concentration_follows_the_number_of_regions():
    model = HPY(detail=None, truncation=12, sticks=PitmanYor(Learned(0.1), Learned(1.0)))
    few, many = (
        dpyseg.fit(model, painted(*[np.arange(96).reshape(8, 12) % n] * 3), tolerance=1e-5)
        for n in (1, 8)
    )
    assert few.params["region_concentration"] < 0.9 < 1.3 < many.params["region_concentration"]


def test_users_can_bring_their_own_superpixels_and_counts():
    superpixels = 7 * np.arange(24).reshape(4, 6).repeat(3, 0).repeat(3, 1) + 5  # any ids will do
    counts = painted(halves(4, 6))[0].counts["colour"].numpy().astype(np.uint16)
    data = Data([Scene(Graph.from_superpixels(superpixels), {"mine": counts})])
    assert adjusted_rand(dpyseg.fit(DPY(detail=None), data).labels[0], halves(12, 18)) == 1
