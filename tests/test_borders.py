"""The likelihood of the contours on borders, and all that a fit does with it."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from brute_force import log_borders, log_joints
from planted import halves, outlined, painted
from pyro import poutine
from pyro.contrib.autoname import scope
from pyro.distributions import Uniform
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from scipy import stats
from scipy.special import logsumexp

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.guides import DPYGuide, HPYGuide, ThesisGuide
from dpyseg.inference import FastELBO
from dpyseg.models import (
    DPY,
    HPY,
    Appearance,
    Borders,
    ContourKernel,
    MultiImageDPY,
    Observers,
    PitmanYor,
    Potts,
    PottsMixture,
    SquaredExponential,
    ThesisDPY,
)
from dpyseg.models.borders import BorderConditional, contours_of, strengths_of
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import Data, Graph

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning", "error::RuntimeWarning")

BORDERS = Borders(-1.0, 1.0, 1.5)  # weak, so that the labels stay uncertain
SETTINGS = {"detail": None, "appearance": Appearance(1.0), "truncation": 3, "borders": BORDERS}
KERNEL = SquaredExponential(0.5, rank=4, least_noise=0.1)
MODEL = DPY(kernel=KERNEL, **SETTINGS)
PAIRS = {
    "dpy": (MODEL, DPYGuide),
    "thesis": (replace(MODEL, explicit_layers=True), ThesisGuide),
    "hpy": (HPY(category_truncation=3, **SETTINGS), HPYGuide),
}
TRUTH = halves(4, 6)
DATA = outlined(TRUTH)
each_pair = pytest.mark.parametrize(("model", "guide"), PAIRS.values(), ids=PAIRS)


@pytest.fixture(scope="module")
def fit():
    return dpyseg.fit(MODEL, DATA)


def elbo_and_error(loss, fit, repeats):
    elbos = [-loss.loss(fit.model, fit.guide, fit.data) for _ in range(repeats)]
    return np.mean(elbos), np.std(elbos) / np.sqrt(repeats)


def assert_equal_elbos(first, second, most_error=0.2):
    assert (error := np.hypot(first[1], second[1])) < most_error
    assert first[0] == pytest.approx(second[0], abs=4 * error + 1e-3)


def in_parallel(kind, particles):
    return kind(particles, max_plate_nesting=2, vectorize_particles=True)


@pytest.mark.parametrize("labels", [(0, 0, 0), (0, 1, 1), (2, 0, 1)])
def test_the_density_integrates_to_one(labels):
    graph = Graph.from_superpixels(np.array([[0, 1, 1], [0, 1, 1], [0, 1, 2]]))
    assert len(set(graph.lengths)) == len(graph.edges) == 2
    density = BorderConditional(BORDERS, graph, torch.tensor(labels), "labels")
    axis = torch.linspace(-15, 15, 301)
    total = density.log_prob(torch.cartesian_prod(axis, axis)).sum(1).exp().sum() * 0.1**2
    assert total.item() == pytest.approx(1, abs=1e-3)
    graph = replace(graph, contours=np.array([0.1, 0.7]))
    assert density.log_prob(
        torch.tensor(strengths_of(graph)).float()
    ).sum().item() == pytest.approx(log_borders(BORDERS, graph, np.array(labels)), abs=1e-4)


def test_strengths_and_contours_are_each_others_reverse():
    graph = DATA[0].graph
    assert contours_of(strengths_of(graph)) == pytest.approx(graph.contours)
    assert np.isfinite(strengths_of(replace(graph, contours=np.array([0.0, 1.0])))).all()


def test_simulate_draws_the_contours_from_the_density(photo_data):
    scores, cuts = [], []
    for seed in range(4):
        drawn = replace(MODEL, truncation=8).simulate(photo_data, seed)
        graph = drawn.data[0].graph
        cuts.append(np.not_equal(*drawn.latents["labels"].numpy()[graph.edges.T]))
        means = np.where(cuts[-1], BORDERS.between, BORDERS.inside)
        scores.append((strengths_of(graph) - means) * graph.relative_lengths**0.5 / BORDERS.spread)
    scores, cuts = np.concatenate(scores), np.concatenate(cuts)
    assert min(cuts.sum(), (~cuts).sum()) > 100
    assert all(stats.kstest(scores[own], "norm").pvalue > 1e-3 for own in (cuts, ~cuts))
    unobserved = replace(MODEL, borders=None).simulate(photo_data).data[0].graph
    assert (unobserved.contours == photo_data[0].graph.contours).all()


@each_pair
@pytest.mark.filterwarnings("ignore:(?s).*you need to use TraceEnum_ELBO")
def test_the_fast_elbo_equals_the_enumerated_and_the_sampled_one(model, guide):
    data = outlined(halves(2, 4), contrast=0.1, total=2, words=4)
    fit = dpyseg.fit(model, data, guide=guide, steps=3)
    assert fit.responsibilities[0].max(1).min() < 0.98  # or any average over labels would do
    assert "stock optimiser" not in fit.routes.values()
    fast = elbo_and_error(FastELBO(), fit, 200)
    assert_equal_elbos(fast, elbo_and_error(in_parallel(TraceEnum_ELBO, 400), fit, 20), 0.1)
    assert_equal_elbos(fast, elbo_and_error(in_parallel(Trace_ELBO, 1000), fit, 20), 0.1)
    assert sum(fit.terms.values()) == pytest.approx(fit.elbo)
    assert (fit.elbo_error > 0) == (guide is not HPYGuide)


@pytest.mark.parametrize("guide", [DPYGuide, ThesisGuide, HPYGuide])
def test_the_elbo_lies_under_the_brute_force_evidence(guide):
    settings, data = SETTINGS | {"truncation": 2}, outlined(halves(1, 3))
    model = DPY(kernel=replace(KERNEL, rank=1, least_noise=0.4), **settings)
    model = PottsMixture(label_terms=(), **settings) if guide is HPYGuide else model
    joints = list(log_joints(model, data).values())
    fit = dpyseg.fit(model, data, guide=guide, tolerance=1e-4)
    elbo, error = elbo_and_error(FastELBO(), fit, 100)
    assert max(joints) - 2.5 < elbo < logsumexp(joints) - 3 * error


@each_pair
def test_a_fresh_guide_trains_with_adam(model, guide):
    loss = TraceEnum_ELBO(max_plate_nesting=2)
    svi = SVI(model, guide(model), pyro.optim.Adam({"lr": 0.1}), loss)
    losses = [svi.step(DATA) for _ in range(100)]
    assert np.mean(losses[-20:]) < np.mean(losses[:5]) - 10


@each_pair
def test_borders_alone_part_regions_that_look_alike(model, guide):
    data = outlined(halves(6, 8), contrast=0.45, purity=0)
    fit = dpyseg.fit(replace(model, borders=Borders(-4.0, 4.0, 1.5)), data, guide=guide)
    assert adjusted_rand(fit.labels[0], halves(6, 8)) == 1


@pytest.mark.parametrize("model", [DPY(), MultiImageDPY()], ids=["dpy", "multi"])
def test_the_default_kernel_does_not_depend_on_the_contours(model, photo_data):
    graph = photo_data[0].graph
    expected = model.kernel.covariance(graph)
    for contours in (1 - graph.contours, 0 * graph.contours):
        assert model.kernel.covariance(replace(graph, contours=contours)).equal(expected)
    assert not structure_of(model, photo_data).images[0].basis.uses_contours


def test_a_feature_weight_is_a_factor_on_detail():
    model = replace(MODEL, borders=replace(BORDERS, per_detail=0.0))
    weighted = replace(model, detail=2.0, feature_weights={"colour": 3.0, "texture": 5.0})
    plain = replace(model, detail=6.0, feature_weights=())
    assert dpyseg.fit(weighted, DATA).elbo == pytest.approx(dpyseg.fit(plain, DATA).elbo)


def test_only_images_with_contours_have_borders():
    fit = dpyseg.fit(MODEL, Data([painted(TRUTH)[0], DATA[0], painted(TRUTH)[0]]))
    assert [name for name in fit.routes if "borders" in name] == ["image1/borders"]
    assert fit.routes["image1/borders"] == "fixed term"
    assert "borders" in fit.terms and sum(fit.terms.values()) == pytest.approx(fit.elbo)


@pytest.mark.parametrize("parallel", [False, True])
@each_pair
def test_predictive_draws_the_borders(model, guide, parallel):
    fit = dpyseg.fit(model, DATA, guide=guide)
    predictive = Predictive(
        poutine.uncondition(fit.model), guide=fit.guide, num_samples=200, parallel=parallel
    )
    cut = np.not_equal(*TRUTH.ravel()[DATA[0].graph.edges.T])
    means = predictive(DATA)["borders"].reshape(200, len(cut)).mean(0).numpy()
    assert means == pytest.approx(np.where(cut, BORDERS.between, BORDERS.inside), abs=0.5)


def test_conditioning_replaces_the_contours():
    other = outlined(TRUTH, contrast=0.1)
    strengths = torch.tensor(strengths_of(other[0].graph)).float()
    given = dpyseg.fit(poutine.condition(MODEL, {"borders": strengths}), DATA, init=TRUTH.ravel())
    assert given.terms == pytest.approx(dpyseg.fit(MODEL, other, init=TRUTH.ravel()).terms)


def test_known_labels_count_their_borders_once_for_each_particle():
    fit = dpyseg.fit(poutine.condition(MODEL, {"labels": torch.tensor(TRUTH.ravel())}), DATA)
    assert fit.terms["borders"] == pytest.approx(log_borders(BORDERS, DATA[0].graph, TRUTH.ravel()))
    stock = elbo_and_error(in_parallel(Trace_ELBO, 200), fit, 20)
    assert_equal_elbos(elbo_and_error(FastELBO(), fit, 200), stock)


@pytest.mark.parametrize("scale", [0.5, None], ids=["scaled", "masked"])
def test_scaled_or_masked_borders_fall_back_to_the_stock_elbo(scale, fit):
    every_other = torch.arange(len(DATA[0].graph.edges)) % 2 == 0

    class Reweighted(DPY):
        def observe_label_terms(self, *arguments):
            with poutine.scale(scale=scale) if scale else poutine.mask(mask=every_other):
                super().observe_label_terms(*arguments)

    other = dpyseg.fit(Reweighted(kernel=KERNEL, **SETTINGS), DATA, steps=100)
    assert "'borders' is scaled or masked" in other.notes[0]
    assert other.elbo == pytest.approx(fit.elbo - fit.terms["borders"] / 2, abs=4)


def test_densities_that_read_another_draw_are_not_taken_as_fixed():
    def wavering(data):
        spread = pyro.sample("spread", Uniform(1.0, 2.0)).item()
        return replace(MODEL, borders=Borders(-1.0, 1.0, spread))(data)

    assert "'borders' depends on other draws" in structure_of(wavering, DATA).fallback_reasons[0]


@pytest.mark.parametrize(
    "model",
    [
        replace(MODEL, sticks=PitmanYor(Uniform(0.05, 0.7))),
        replace(MODEL, label_terms=[Potts(0.7)]),
        scope(MODEL, prefix="mine"),
    ],
    ids=["hyperprior", "potts", "renamed"],
)
@pytest.mark.filterwarnings("ignore:Found plate statements", "ignore:TraceEnum_ELBO found no")
def test_borders_go_with_other_parts(model):
    fit = dpyseg.fit(model, outlined(halves(2, 4)))
    assert adjusted_rand(fit.labels[0], halves(2, 4)) == 1
    stock = elbo_and_error(TraceEnum_ELBO(max_plate_nesting=2), fit, 100)
    assert_equal_elbos(elbo_and_error(FastELBO(), fit, 60), stock, 0.5)


@pytest.mark.parametrize("make", [lambda: AutoNormal, lambda: AutoNormal(MODEL)])
def test_an_autoguide_gains_a_factor_for_the_labels(make, fit, tmp_path):
    auto = dpyseg.fit(MODEL, DATA, guide=make(), steps=200)
    assert adjusted_rand(auto.labels[0], TRUTH) == 1
    assert fit.elbo - 20 < auto.elbo < fit.elbo + 2
    assert dpyseg.compare({"auto": auto, "own": fit}, seeds=1)["auto"].guide == "AutoNormal"
    auto.save(tmp_path / "auto.npz")
    loaded = dpyseg.load(tmp_path / "auto.npz", guide=make())
    assert loaded.params["labels.logits"].equal(auto.params["labels.logits"])


def test_an_autoguide_fits_a_photograph(photo_data):
    fit = dpyseg.fit(DPY(), photo_data, guide=AutoNormal, steps=30)
    assert np.isfinite(fit.elbo) and len(np.unique(fit.assignments[0])) > 2


def test_summing_the_labels_out_by_hand_is_refused_with_advice():
    guide = AutoNormal(poutine.block(MODEL, hide=["labels"]))
    loss = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
    with pytest.raises(ValueError, match="borders=None"):
        loss.loss(config_enumerate(MODEL), guide, DATA)


def test_compare_says_how_to_rank_fits_of_which_one_observes_borders(fit):
    fits = {"with": fit, "without": dpyseg.fit(replace(MODEL, borders=None), DATA)}
    with pytest.raises(ValueError, match=r"observes 'borders' \(declare both with borders=None"):
        dpyseg.compare(fits)
    held_out = dpyseg.compare(fits, seeds=1, held_out="colour")
    assert [row.name for row in held_out if row.conditional] == ["with"]


def test_compare_marks_a_kernel_that_reads_the_contours_again(fit):
    twice = dpyseg.fit(replace(MODEL, kernel=ContourKernel()), DATA)
    wider = dpyseg.fit(replace(MODEL, borders=Borders(-1.0, 1.0, 5.0)), DATA)
    table = dpyseg.compare({"once": fit, "twice": twice, "wider": wider}, seeds=1)
    assert {row.name: row.marks for row in table} == {"once": "", "twice": "*", "wider": ""}
    assert "twice if the borders are observed" in repr(table)


def test_the_export_and_the_checks_cover_the_borders(fit):
    exported = fit.to_arviz(draws=5)
    assert exported.constant_data["borders"].values == pytest.approx(strengths_of(DATA[0].graph))
    assert exported.predictions["borders"].dims == ("chain", "draw", "border")
    assert "labels" in exported.prior
    assert fit.diagnose()["sizes"].status == "ok"


@pytest.mark.parametrize(
    "changes",
    [
        {"borders": None},
        {"feature_weights": ()},
        {"feature_weights": {"colour": np.float32(2.5)}, "observers": Observers(detail=0.1)},
    ],
    ids=["no borders", "no weights", "own"],
)
def test_the_settings_survive_saving(changes, tmp_path):
    fit = dpyseg.fit(replace(MODEL, detail=3.0, **changes), DATA)
    fit.save(tmp_path / "fit.npz")
    loaded = dpyseg.load(tmp_path / "fit.npz")
    assert loaded.declared == fit.declared and loaded.routes == fit.routes
    assert loaded.refit(0).elbo == pytest.approx(fit.elbo)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Borders(spread=0), "spread"),
        (lambda: Borders(spread=Uniform(1.0, 2.0)), "spread"),
        (lambda: Borders(inside=np.nan), "inside"),
        (lambda: Borders(between="strong"), "between"),
        (lambda: Borders(inside=1, between=0), "between must be at least inside"),
        (lambda: DPY(borders=True), "borders must"),
        (lambda: ThesisDPY(borders=Borders), "borders must"),
        (lambda: Observers(detail=-1), "detail"),
        (lambda: Observers(contours=np.inf), "contours"),
        (lambda: Observers(attention=None), "attention"),
        (lambda: Observers(locality=np.nan), "locality"),
        (lambda: HPY(observers=None), "observers"),
        (lambda: DPY(feature_weights={"colour": 0}), r"feature_weights\['colour'\]"),
        (lambda: DPY(feature_weights={"colour": "2"}), r"feature_weights\['colour'\]"),
        (lambda: DPY(feature_weights={0: 1.0}), "feature_weights"),
        (lambda: DPY(feature_weights=[1.0, 2.0]), "feature_weights"),
        (lambda: DPY(feature_weights="colour"), "feature_weights"),
        (lambda: DPY(feature_weights=None), "feature_weights"),
    ],
)
def test_bad_settings_are_refused_by_name(make, name):
    with pytest.raises((TypeError, ValueError), match=name):
        make()


@pytest.mark.parametrize("detail", [0.2, 0.7, 3.0])
def test_more_detail_takes_fainter_contours_for_borders(detail):
    model = replace(MODEL, detail=detail, borders=replace(BORDERS, per_detail=2.0))
    site = poutine.trace(model).get_trace(DATA).nodes["borders"]
    fall = 2 * np.log(detail / 0.7)
    expected = log_borders(
        Borders(-1 - fall, 1 - fall, 1.5), DATA[0].graph, site["fn"].labels.numpy()
    )
    assert site["fn"].log_prob(site["value"]).sum().item() == pytest.approx(expected, rel=1e-4)


def test_a_misspelt_feature_weight_is_refused():
    with pytest.raises(ValueError, match=r"feature_weights names 'color'.*\['colour'\]"):
        dpyseg.fit(replace(MODEL, feature_weights={"color": 2.0}), DATA)
