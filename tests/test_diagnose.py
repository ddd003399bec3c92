import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from brute_force import Posterior
from planted import halves, outlined, painted
from test_declared_model import mixture

import dpyseg
from dpyseg.analysis.importance import pareto_k
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.guides import DPYGuide, ThesisGuide
from dpyseg.models import (
    DPY,
    HPY,
    Appearance,
    Borders,
    MultiImageDPY,
    Potts,
    PottsMixture,
    SquaredExponential,
)
from dpyseg.preprocessing import Data

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
MODEL = DPY(kernel=SquaredExponential(), detail=None, truncation=8)
THIRDS = np.arange(12).repeat(10).reshape(12, 10) // 4
DATA = painted(THIRDS, total=20)


@pytest.fixture(scope="module")
def good():
    return dpyseg.fit(MODEL, DATA)


def problems(diagnosis):
    return {finding.check for finding in diagnosis.problems}


def test_a_good_fit_of_planted_data_passes_whatever_its_pareto_k(good):
    diagnosis = good.diagnose()
    assert diagnosis.ok, diagnosis
    assert diagnosis["importance"].status == "problem" and diagnosis.ok
    assert diagnosis._repr_html_().count("<tr>") == 7


@pytest.mark.parametrize(
    "model", [HPY(detail=None, truncation=8), MultiImageDPY(kernel=MODEL.kernel, detail=None)]
)
def test_good_hierarchical_fits_have_no_problems(model):
    assert not problems(dpyseg.fit(model, DATA).diagnose())


NOISY = painted(THIRDS, total=7, purity=0.4)
LIGHT = {"detail": None, "truncation": 8, "appearance": Appearance(1.0)}
OUTLINED = outlined(THIRDS, total=3, purity=0.3)
PHOTO = DPY(kernel=MODEL.kernel, truncation=8)


def clumped(data, times):
    """Each word comes several times over, as the pixels of a superpixel do."""
    return data.with_measurements([{"colour": times * data[0].counts["colour"]}])


def followed(model, finding):
    """The model that a finding asks for."""
    factor = {"raise": 4, "lower": 1 / 4}.get(finding.direction)
    match finding.setting, finding.direction:
        case "borders", "set":
            return replace(model, borders=Borders())
        case "borders", direction:
            shift = float(re.search(r"by ([\d.]+)\.", finding.message)[1])
            own, shift = model.borders, shift if direction == "raise" else -shift
            return replace(model, borders=Borders(own.inside + shift, own.between + shift))
        case "kernel", _:
            return replace(model, kernel=SquaredExponential(factor**2 * model.kernel.length_scale))
        case "label_terms", "set":
            return replace(model, label_terms=[Potts()])
        case "label_terms", _:
            return replace(model, label_terms=[Potts(factor * model.label_terms[0].strength)])
        case "appearance", _:
            return replace(model, appearance=Appearance(factor**4 * model.appearance.concentration))
        case name, _:
            return replace(model, **{name: factor * getattr(model, name)})


@pytest.mark.parametrize(
    ("model", "data", "check", "advice"),
    [
        (replace(MODEL, truncation=2), DATA, "truncation", "raise truncation"),
        (replace(MODEL, truncation=1), DATA, "sizes", "raise truncation"),
        (HPY(detail=None, category_truncation=2), DATA, "truncation", "raise category_truncation"),
        (replace(PHOTO, detail=0.06), DATA, "sizes", "raise detail"),
        (
            replace(PHOTO, detail=0.05),
            clumped(painted(THIRDS, total=4), 9),
            "histograms",
            "raise detail",
        ),
        (
            replace(PHOTO, detail=6),
            clumped(painted(THIRDS, total=4), 9),
            "histograms",
            "lower detail",
        ),
        (replace(PHOTO, borders=Borders(-5, 13)), OUTLINED, "sizes", "lower borders"),
        (replace(PHOTO, borders=Borders(-5, 13)), OUTLINED, "contours", "lower borders"),
        (replace(PHOTO, borders=Borders(-12, 6)), OUTLINED, "sizes", "raise borders"),
        (replace(PHOTO, borders=None, detail=0.1), OUTLINED, "contours", "set borders"),
        (DPY(kernel=SquaredExponential(0.02), **LIGHT), NOISY, "sizes", "raise kernel"),
        (HPY(**LIGHT), NOISY, "sizes", "set label_terms"),
        (PottsMixture(label_terms=[Potts(0.1)], **LIGHT), NOISY, "sizes", "raise label_terms"),
        (replace(MODEL, appearance=Appearance(5e4)), DATA, "sizes", "lower appearance"),
    ],
)
def test_following_the_advice_gives_better_segments(model, data, check, advice):
    def quality(fit):
        return adjusted_rand(fit.class_probs()[0].argmax(1), THIRDS.ravel())

    fit = dpyseg.fit(model, data)
    diagnosis = fit.diagnose()
    finding = diagnosis[check]
    assert not diagnosis.ok and finding in diagnosis.problems
    assert f"{finding.direction} {finding.setting}" == advice
    assert finding.setting in finding.message and finding.direction in finding.message.lower()
    assert quality(dpyseg.fit(followed(model, finding), data)) > quality(fit) + 0.05


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"steps": 2}, "raise steps"), ({"tolerance": 100.0}, "lower tolerance")],
)
def test_following_the_advice_on_convergence_gives_a_higher_elbo(options, advice):
    fit = dpyseg.fit(MODEL, DATA, init="kmeans", **options)
    finding = fit.diagnose()["convergence"]
    assert f"{finding.direction} {finding.setting}" == advice
    better = dpyseg.fit(MODEL, DATA, init="kmeans")
    assert better.elbo > fit.elbo + 5 and better.diagnose()["convergence"].status == "ok"


def test_a_start_that_ends_higher_is_recommended(good):
    stuck = dpyseg.fit(MODEL, DATA, init=(THIRDS > 0).ravel().astype(int), steps=1)
    stuck = replace(stuck, other_starts=[(good.params, good.history)])
    assert stuck.diagnose()["restarts"].setting == "init"
    best = max(stuck.restarts, key=lambda each: each.elbo)
    assert dpyseg.fit(MODEL, DATA, init=best.params).elbo > stuck.elbo + 50


def test_one_region_is_a_fault_of_a_photograph_and_not_of_noise(photo_data):
    fit = dpyseg.fit(DPY(borders=None, detail=0.05), photo_data)
    assert len(np.unique(fit.assignments[0])) == 1
    assert problems(fit.diagnose()) >= {"sizes", "histograms", "contours"}
    noise = dpyseg.fit(MODEL, painted(0 * THIRDS))
    assert len(np.unique(noise.assignments[0])) == 1 and noise.diagnose().ok


def test_the_default_passes_on_a_photograph(photo_data):
    diagnosis = dpyseg.fit(DPY(), photo_data).diagnose()
    assert diagnosis.ok, diagnosis


def test_a_finding_names_the_image_that_fails():
    data = Data([painted(0 * THIRDS)[0], DATA[0]])
    message = dpyseg.fit(replace(MODEL, truncation=1), data).diagnose()["sizes"].message
    assert message.startswith("1 of 2 images fail. Image 1: One region")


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


def test_what_cannot_be_checked_is_no_all_clear():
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
