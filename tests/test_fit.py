"""How a fit behaves: what it says, what it repeats, and what it leaves alone."""

import numpy as np
import pyro
import pytest
import torch
from planted import halves, painted

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.guides import ThesisGuide
from dpyseg.inference import FastELBO
from dpyseg.inference.bounds import dpy
from dpyseg.models import DPY, HPY, MultiImageDPY, SquaredExponential, ThesisDPY
from dpyseg.preprocessing import Data, Graph, Scene

MODEL = DPY(kernel=SquaredExponential(), detail=None, truncation=8)
DATA = painted(halves(8, 10))
STRIPES = painted(np.arange(12).repeat(8).reshape(12, 8) // 3)


def test_a_fit_that_is_cut_short_says_so():
    with pytest.warns(dpyseg.FitWarning, match="did not converge in 3 steps"):
        fit = dpyseg.fit(MODEL, DATA, steps=3)
    assert not fit.converged
    assert len(fit.history) == 3


def test_adam_that_only_crawls_has_not_converged():
    with pytest.warns(dpyseg.FitWarning, match="did not converge"):
        dpyseg.fit(MODEL, DATA, optim=pyro.optim.Adam({"lr": 1e-5}), steps=60)


def test_a_fit_stops_when_it_has_converged():
    fit = dpyseg.fit(MODEL, DATA, steps=10_000)
    assert fit.converged
    assert len(fit.history) < 100


def test_running_out_of_layers_or_categories_is_reported():
    with pytest.warns(dpyseg.FitWarning, match="ran out of layers: all 3"):
        dpyseg.fit(DPY(kernel=SquaredExponential(), detail=None, truncation=3), STRIPES)
    with pytest.warns(dpyseg.FitWarning, match="ran out of categories: all 2"):
        dpyseg.fit(HPY(detail=None, category_truncation=2), STRIPES)


def test_the_start_with_the_best_elbo_wins(photo_data):
    fit = dpyseg.fit(DPY(), photo_data)
    assert len(fit.start_elbos) > 1
    assert np.mean(fit.history[-2:]) == pytest.approx(max(fit.start_elbos))


def test_counting_unused_layers_as_one_leaves_the_elbo_unchanged(monkeypatch):
    fit = dpyseg.fit(MODEL, DATA)
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 0.7))
    in_use, count = [], dpy.layers_in_use
    monkeypatch.setattr(dpy, "layers_in_use", lambda x: in_use.append(count(x)) or in_use[-1])
    short = FastELBO().loss(fit.model, fit.guide, DATA)
    assert 2 <= in_use[0] <= 3  # of 7
    assert FastELBO().differentiable_loss(fit.model, fit.guide, DATA).item() == pytest.approx(
        short, abs=1e-3
    )


def test_the_dpy_treats_each_image_on_its_own():
    data = Data([DATA[0], STRIPES[0]])
    both, alone = dpyseg.fit(MODEL, data), [dpyseg.fit(MODEL, each) for each in (DATA, STRIPES)]
    assert both.elbo == pytest.approx(alone[0].elbo + alone[1].elbo)
    assert all((mine == fit.labels[0]).all() for mine, fit in zip(both.labels, alone, strict=True))
    loss = np.mean([FastELBO().loss(both.model, both.guide, data) for _ in range(50)])
    assert -loss == pytest.approx(both.elbo, abs=5 * both.elbo_error + 1)


def test_one_setting_gives_the_experiment_of_the_thesis(photo_data):
    with pytest.warns(dpyseg.FitWarning, match="ran out of layers"):
        fit = dpyseg.fit(ThesisDPY(), photo_data)
    spelled_out = DPY(kernel=SquaredExponential(), detail=None, truncation=5, borders=None)
    with pytest.warns(dpyseg.FitWarning):
        assert (
            fit.history
            == dpyseg.fit(spelled_out, photo_data, guide=ThesisGuide, init="kmeans").history
        )


def test_a_fit_can_be_continued():
    first = dpyseg.fit(MODEL, STRIPES)
    for options in ({"init": first.params}, {"guide": first.guide}):
        assert dpyseg.fit(MODEL, STRIPES, **options).history[0] == pytest.approx(first.elbo, abs=6)


def test_fits_leave_each_other_and_the_callers_state_alone():
    pyro.param("weights.loc", torch.ones(3))
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    first = dpyseg.fit(MODEL, DATA)
    second = dpyseg.fit(MODEL, STRIPES)
    draws = first.sample(3)["labels"]
    dpyseg.compare({"first": first}, seeds=2)
    assert list(pyro.get_param_store()) == ["weights.loc"]
    assert pyro.param("weights.loc").tolist() == [1, 1, 1]
    assert torch.get_rng_state().equal(state)
    assert torch.get_num_threads() == threads

    second.guide(STRIPES)  # by hand, its parameters do go into the store
    assert FastELBO().loss(first.model, first.guide, DATA) == pytest.approx(-first.elbo, abs=6)
    assert first.sample(3)["labels"].equal(draws)


@pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
@pytest.mark.parametrize("seed", range(12))
def test_random_valid_settings_give_a_finite_fit(seed):
    rng = np.random.default_rng(seed)
    graphs = [Graph.grid(*rng.integers(1, 6, 2)) for _ in range(rng.integers(1, 3))]
    rate = rng.choice([0, 0.3, 5, 3000])
    data = Data([Scene(graph, {"words": rng.poisson(rate, (len(graph), 3))}) for graph in graphs])
    settings = {
        "truncation": int(rng.choice([1, 2, 9])),
        "detail": [None, 0.01, 1.0][rng.integers(3)],
    }
    shared = {"category_truncation": int(rng.choice([1, 2, 5]))}
    models = [DPY(**settings), MultiImageDPY(**settings, **shared), HPY(**settings, **shared)]
    for model, guide in [
        *((model, None) for model in models),
        *((model, ThesisGuide) for model in models[:2]),
    ]:
        fit = dpyseg.fit(model, data, guide=guide, seed=seed)
        assert -np.inf < fit.elbo < 0.5
        for probs in fit.responsibilities:
            np.testing.assert_allclose(probs.sum(1), 1, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps"),
        ({"seed": -1}, "seed"),
        ({"init": "random"}, "init must be one of"),
        ({"init": np.zeros(3, int)}, "one label per superpixel"),
        ({"init": np.full(80, 8)}, "from 0 to 7"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        dpyseg.fit(MODEL, DATA, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("model", "guide"), [(MODEL, None), (MODEL, ThesisGuide), (HPY(detail=None), None)]
)
def test_a_gpu_finds_what_the_cpu_finds(model, guide):
    fits = [dpyseg.fit(model, DATA, guide=guide, device=device) for device in ("cpu", "cuda")]
    assert adjusted_rand(fits[0].labels[0], fits[1].labels[0]) == 1
    assert fits[0].elbo == pytest.approx(fits[1].elbo, abs=5)
