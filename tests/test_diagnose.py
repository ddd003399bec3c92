from dataclasses import replace

import numpy as np
import pytest
import torch
from brute_force import Posterior
from planted import halves, painted
from test_declared_model import mixture

import dpyseg
from dpyseg.analysis.importance import pareto_k
from dpyseg.guides import DPYGuide, ThesisGuide
from dpyseg.models import DPY, HPY, Appearance, MultiImageDPY, SquaredExponential

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
MODEL = DPY(kernel=SquaredExponential(), detail=None, truncation=8)
DATA = painted(np.arange(12).repeat(10).reshape(12, 10) // 4, total=20)


@pytest.fixture(scope="module")
def good():
    return dpyseg.fit(MODEL, DATA)


def problems(diagnosis):
    return {finding.check for finding in diagnosis.findings if finding.status == "problem"}


def test_a_good_fit_of_planted_data_passes_whatever_its_pareto_k(good):
    diagnosis = good.diagnose()
    assert diagnosis.ok, diagnosis
    assert replace(diagnosis, importance=replace(diagnosis.importance, status="problem")).ok
    assert "Pareto k" in repr(diagnosis)
    assert diagnosis._repr_html_().count("<tr>") == 7


@pytest.mark.parametrize(
    "model", [HPY(detail=None, truncation=8), MultiImageDPY(kernel=MODEL.kernel, detail=None)]
)
def test_good_hierarchical_fits_have_no_problems(model):
    assert not problems(dpyseg.fit(model, DATA).diagnose())


def test_a_fit_that_was_stopped_early_is_flagged():
    diagnosis = dpyseg.fit(MODEL, DATA, steps=2).diagnose()
    assert not diagnosis.ok
    assert "Raise steps" in diagnosis["convergence"].message
    assert (
        "Lower tolerance"
        in replace(dpyseg.fit(MODEL, DATA, steps=1), converged=True)
        .diagnose()["convergence"]
        .message
    )


def test_too_low_a_truncation_is_flagged():
    diagnosis = dpyseg.fit(replace(MODEL, truncation=2), DATA).diagnose()
    assert {"truncation", "histograms"} <= problems(diagnosis)
    assert (
        "category_truncation"
        in dpyseg.fit(HPY(detail=None, category_truncation=2), DATA)
        .diagnose()["truncation"]
        .message
    )


def test_heavy_tailed_importance_weights_are_flagged_apart():
    exact = dpyseg.fit(replace(MODEL, truncation=1), DATA)
    assert exact.diagnose().importance.status == "ok"
    narrow = exact.guide.starting_at({name: 30 * value for name, value in exact.params.items()})
    shifted = exact.guide.starting_at(
        {name: value * torch.linspace(0.8, 1.2, 8) for name, value in exact.params.items()}
    )
    assert replace(exact, guide=shifted).diagnose().pareto_k > 0.7
    assert replace(exact, guide=narrow).diagnose().importance.status == "problem"


@pytest.mark.parametrize("shape", [0.2, 1.2])
def test_pareto_k_recovers_a_known_tail(shape):
    assert pareto_k(-shape * torch.rand(50_000).double().log()) == pytest.approx(shape, abs=0.2)


def test_starts_that_disagree_are_flagged(good):
    rival = replace(good, responsibilities=[np.eye(8)[halves(12, 10).ravel()]])
    doubtful = replace(good)
    vars(doubtful)["restarts"] = [good, rival]
    assert problems(doubtful.diagnose()) == {"restarts"}


def test_sizes_that_the_prior_cannot_make_are_flagged():
    class Even(dpyseg.models.PitmanYor):
        def thresholds(self, count, name):
            return dpyseg.models.distributions.ProbitBeta(
                torch.distributions.Beta(torch.full((count,), 1e3), 7e3)
            )

    model = DPY(kernel=dpyseg.models.Independent(), sticks=Even(), detail=None, truncation=12)
    assert "sizes" in problems(dpyseg.fit(model, painted(halves(10, 12), total=40)).diagnose())


def test_what_cannot_be_checked_is_no_all_clear():
    assert not dpyseg.fit(MODEL, DATA, init="kmeans").diagnose().ok
    diagnosis = dpyseg.fit(mixture, painted(halves(4, 6), words=4), steps=60).diagnose()
    assert not diagnosis.ok
    assert diagnosis["histograms"].status == diagnosis.importance.status == "not checked"


@pytest.mark.parametrize(("guide", "most"), [(DPYGuide, 0.2), (ThesisGuide, 0.6)])
def test_how_far_the_guide_is_from_the_exact_posterior(guide, most):
    """The manual quotes what this prints."""
    kernel = SquaredExponential(0.5, rank=1, least_noise=0.3)
    model, data = (
        DPY(kernel=kernel, truncation=3, detail=4.0, appearance=Appearance(1.0)),
        painted(halves(1, 4), words=3),
    )
    posterior = Posterior(model, data).log_discrete
    labellings, chances = (
        np.array([key[0][0] for key in posterior]),
        np.exp(list(posterior.values())),
    )
    draws = dpyseg.fit(model, data, guide=guide, tolerance=1e-5).sample(1500)["labels"].numpy()
    first, second = np.triu_indices(4, 1)
    pairs = np.abs(
        chances @ (labellings[:, first] == labellings[:, second])
        - (draws[:, first] == draws[:, second]).mean(0)
    )
    labels = np.abs(np.tensordot(chances, np.eye(3)[labellings], 1) - np.eye(3)[draws].mean(0))
    print(
        f"{guide.__name__}: pairs are off by up to {pairs.max():.2f}, labels by {labels.max():.2f}"
    )
    assert pairs.max() < most
