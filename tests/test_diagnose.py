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


def errors_against_enumeration(guide, detail, data):
    """The largest error in the chance that two superpixels share a region, and in that of a label.

    A guide keeps to one order of depths, so the third figure is the error in a label's chance
    against the exact posterior given the two outer superpixels' labels.
    """
    kernel = SquaredExponential(0.5, rank=1, least_noise=0.3)
    model = DPY(
        kernel=kernel, truncation=3, detail=detail, appearance=Appearance(1.0), feature_weights=()
    )
    posterior = Posterior(model, data).log_discrete
    labellings = np.array([key[0][0] for key in posterior])
    chances = np.exp(list(posterior.values()))
    fit = dpyseg.fit(model, data, guide=guide, tolerance=1e-5)
    draws = fit.sample(1500)["labels"].numpy()
    first, second = np.triu_indices(4, 1)
    together = [(each[:, first] == each[:, second]) for each in (labellings, draws)]
    same_order = (labellings[:, [0, -1]] == fit.assignments[0][[0, -1]]).all(1)

    def label_error(weights):
        exact = np.average(np.eye(3)[labellings], 0, weights)
        return np.abs(exact - np.eye(3)[draws].mean(0)).max()

    pair_error = np.abs(chances @ together[0] - together[1].mean(0)).max()
    return pair_error, label_error(chances), label_error(chances * same_order)


@pytest.mark.parametrize("guide", [DPYGuide, ThesisGuide])
def test_on_clear_evidence_a_guide_is_close_to_the_exact_posterior(guide):
    data = painted(halves(1, 4), words=8, total=1000)
    pairs, _, labels = errors_against_enumeration(guide, 30.0, data)
    assert pairs < 0.02 and labels < 0.02


@pytest.mark.parametrize(
    ("guide", "quoted"), [(DPYGuide, (0.16, 0.66)), (ThesisGuide, (0.54, 0.24))]
)
def test_on_weak_evidence_a_guide_is_as_far_from_the_exact_posterior_as_the_manual_says(
    guide, quoted
):
    errors = errors_against_enumeration(guide, 4.0, painted(halves(1, 4), words=3))[:2]
    print("{}: pairs are off by up to {:.2f}, labels by {:.2f}".format(guide.__name__, *errors))
    assert errors == pytest.approx(quoted, abs=0.03)
