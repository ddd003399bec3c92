"""Likelihoods, hyperpriors, added sites and label terms, beyond the table in `test_pairs.py`."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from planted import StudentT, blank, counted, halves, measured, painted
from pyro import distributions as dist
from pyro import poutine
from pyro.infer import SVI
from pyro.ops.indexing import Vindex
from scipy.special import betaln, softmax

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.guides import DPYGuide
from dpyseg.inference import FastELBO, NaturalGradient
from dpyseg.inference.measuring import beliefs
from dpyseg.inference.options import Options
from dpyseg.inference.search.race import Search
from dpyseg.inference.search.starts import Labelling
from dpyseg.models import (
    DPY,
    HPY,
    Appearance,
    Gaussian,
    KnownLabels,
    Learned,
    Likelihood,
    Matern,
    MultiImageDPY,
    PitmanYor,
    Poisson,
    Potentials,
    Potts,
    PottsMixture,
    SquaredExponential,
    ThesisDPY,
)
from dpyseg.models.isolation import isolated
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import Data, Graph, Scene

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*possibly invalid dependency", "ignore::dpyseg.FitWarning"
)

MODEL = DPY(kernel=SquaredExponential(0.5, rank=6), truncation=3, detail=None)
TRUTH = halves(6, 8)


def settled_elbo(fit, repeats=50):
    loss = FastELBO(structure=fit.guide.structure(fit.data))
    return -np.mean([loss.loss(fit.model, fit.guide, fit.data) for _ in range(repeats)])


def test_a_site_that_nothing_uses_changes_nothing(photo_data):
    def model(data):
        with pyro.plate("spares", 50):
            pyro.sample("spare", dist.Cauchy(0.0, 1.0))
        return DPY()(data)

    fit, plain = dpyseg.fit(model, photo_data), dpyseg.fit(DPY(), photo_data)
    assert fit.elbo == pytest.approx(plain.elbo)
    assert fit.routes == plain.routes | {"spare": "prior"}
    assert fit.sample(2)["spare"].shape == (2, 50)


def test_each_site_takes_its_own_route():
    sticks = PitmanYor(Learned(0.3), dist.Gamma(2.0, 1.0))
    terms, own = [KnownLabels({0: 0})], {"colour": StudentT()}
    model = MultiImageDPY(
        kernel=MODEL.kernel, truncation=3, sticks=sticks, likelihoods=own, label_terms=terms
    )
    assert dpyseg.fit(model, measured(TRUTH), steps=8).routes == {
        "thresholds": "natural gradient",
        "weights": "natural gradient",
        "category_sticks": "conjugate",
        "categories": "summed out",
        "labels": "summed out",
        "colour": "gradient",
        "colour_loc": "gradient",
        "colour_scale": "gradient",
        "region_discount": "Newton",
        "region_concentration": "Newton",
        "label_potentials": "fixed term",
    }
    stock = dpyseg.fit(MODEL, painted(TRUTH), optim=pyro.optim.Adam({}), steps=1)
    assert set(stock.routes.values()) == {"stock optimiser"}


def test_gradient_steps_end_where_a_long_run_of_adam_does():
    model = replace(MODEL, likelihoods={"colour": StudentT()})
    fit = dpyseg.fit(model, measured(TRUTH, tails=4), tolerance=1e-4)
    adam = pyro.optim.ClippedAdam({"lr": 0.02, "lrd": 0.99, "clip_norm": 1e6})
    loss = FastELBO(structure=fit.guide.structure(fit.data))
    longer = dpyseg.fit(model, fit.data, init=fit.params, optim=adam, loss=loss, steps=200)
    assert settled_elbo(fit) == pytest.approx(settled_elbo(longer), abs=0.7)
    means = fit.sample(50)["colour_loc"].mean(0)[fit.assignments[0][[0, -1]]]
    np.testing.assert_allclose(means, [[10, 10], [13, 13]], atol=0.25)


def test_a_gaussian_written_by_hand_ends_alike_for_any_seed():
    def model(data):
        x = data[0].values["colour"]
        with pyro.plate("regions", 3):
            loc = pyro.sample("loc", dist.Normal(x.mean(0), x.std(0)).to_event(1))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        regions, _ = MODEL.region_prior("", data[0])
        with pyro.plate("superpixels", len(x)):
            labels = pyro.sample("labels", regions)
            pyro.sample("x", dist.Normal(Vindex(loc)[..., labels, :], noise).to_event(1), obs=x)

    data = measured(TRUTH)
    fits = [dpyseg.fit(model, data, seed=seed) for seed in range(3)]
    assert all(fit.notes == [] and adjusted_rand(fit.labels[0], TRUTH) == 1 for fit in fits)
    assert np.ptp([settled_elbo(fit) for fit in fits]) < 1
    assert fits[0].sample(50)["noise"].mean() == pytest.approx(0.32, abs=0.06)


def test_a_stock_fit_whose_steps_have_only_grown_short_has_not_converged():
    def far(data):
        pyro.sample(
            "seen", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 100.0)), 3.0), obs=goal
        )

    data, fits = painted(TRUTH), {}
    for distance in (1.0, 80.0):
        goal, optim = torch.tensor(distance), pyro.optim.ClippedAdam({"lr": 0.3, "lrd": 0.98})
        fits[distance] = dpyseg.fit(far, data, optim=optim, steps=400)
    assert fits[1].converged and not fits[80].converged


def test_the_parameters_of_a_model_that_are_many_take_adam_steps_beside_the_rest():
    def model(data):
        values, x = MODEL(data), data[0].graph.centres[:, 1]
        means = pyro.param("means", torch.zeros(3))
        with values["superpixels"]:
            pyro.sample("x", dist.Normal(means[values["labels"]], 0.3), obs=torch.tensor(x).float())

    fit = dpyseg.fit(model, painted(TRUTH))
    assert fit.routes["means"] == "Adam" and fit.routes["weights"] == "natural gradient"
    centres = fit.data[0].graph.centres[:, 1].reshape(6, 8)
    expected = [centres[:, :4].mean(), centres[:, 4:].mean()]
    np.testing.assert_allclose(fit.params["means"][fit.labels[0][0, [0, -1]]], expected, atol=0.1)


def sticks_data():
    """Labels that are known, so that the discount's likelihood has a closed form."""
    sizes = np.array([40, 15, 9, 6, 4, 3, 2, 2, 1, 1, 1, 1, 1, 1, 1])
    labels, discounts = np.repeat(np.arange(15), sizes), np.linspace(0.0005, 0.9995, 1000)
    a, b = 1 - discounts[:, None], 1 + discounts[:, None] * np.arange(1, 15)
    later = sizes[::-1].cumsum()[::-1][1:]
    log_likelihood = (betaln(a + sizes[:-1], b + later) - betaln(a, b)).sum(1)
    model = PottsMixture(label_terms=[KnownLabels(labels)], truncation=15)
    return model, blank((1, len(labels))), discounts, log_likelihood


def test_a_discount_has_the_exact_posterior_and_optimum():
    model, data, discounts, log_likelihood = sticks_data()
    fit = dpyseg.fit(replace(model, sticks=PitmanYor(dist.Beta(2.0, 2.0))), data)
    shares = softmax(log_likelihood + np.log(discounts * (1 - discounts))).cumsum()
    exact = discounts[np.searchsorted(shares, [0.05, 0.95])]
    assert fit.intervals()["region_discount"] == pytest.approx(exact, abs=0.04)
    for start in (0.05, 0.7):
        learned = dpyseg.fit(replace(model, sticks=PitmanYor(Learned(start))), data)
        best = discounts[log_likelihood.argmax()]
        assert learned.params["region_discount"].item() == pytest.approx(best, abs=0.01)


def test_intervals_lie_apart_for_simulated_discounts_and_cover_them():
    kernel = SquaredExponential(0.3, rank=24, least_noise=0.05)
    model = DPY(kernel=kernel, appearance=Appearance(0.3), detail=None)
    # With half as many images, the intervals would overlap for one simulation in five.
    data, found = blank(*[(16, 16)] * 24, words=15), {}
    for discount in (0.05, 0.6):
        drawn = replace(model, sticks=PitmanYor(discount)).simulate(data).data
        fit = dpyseg.fit(replace(model, sticks=PitmanYor(dist.Beta(1.0, 1.5))), drawn)
        found[discount] = low, high = fit.intervals()["region_discount"]
        assert low < discount < high
    assert found[0.05][1] < found[0.6][0]


def test_the_posterior_of_a_length_scale_leaves_a_prior_that_is_far_off():
    model = replace(MODEL, kernel=SquaredExponential(0.4), appearance=Appearance(0.3))
    data = model.simulate(blank((20, 20), (20, 20), words=16), 1).data
    unknown = replace(model, kernel=SquaredExponential(dist.LogNormal(np.log(0.12), 1.0)))
    low, high = dpyseg.fit(unknown, data).intervals()["length_scale"]
    assert 0.22 < low < high < 0.7


def test_learned_discounts_agree_from_any_start(photo_data):
    fits = [dpyseg.fit(DPY(sticks=PitmanYor(Learned(x))), photo_data) for x in (0.05, 0.3, 0.7)]
    assert all(fit.converged for fit in fits)
    assert np.ptp([fit.params["region_discount"].item() for fit in fits]) < 0.05


@pytest.mark.filterwarnings("ignore:did not converge")
def test_the_starts_do_not_follow_a_learned_discounts_initial_value(photo_data):
    models = [DPY(sticks=PitmanYor(Learned(x))) for x in (0.05, 0.95)]
    first, second = (dpyseg.fit(model, photo_data, steps=3).start_elbos for model in models)
    assert first == pytest.approx(second, abs=1e-3)


def test_images_that_share_a_setting_each_keep_their_best_start():
    model, data = replace(MODEL, sticks=PitmanYor(Learned(0.3))), painted(TRUTH, TRUTH)
    good, poor = TRUTH.ravel(), 0 * TRUTH.ravel()
    starts = [Labelling([good, poor]), Labelling([poor, good])]
    with isolated():
        search = Search(model, data, structure_of(model, data), Options())
        winner = search.best(DPYGuide(model), starts, simplify=False)
        found = beliefs(winner, search.structure)[0]
    assert [adjusted_rand(probs.argmax(1), good) for probs in found] == [1, 1]


def test_a_learned_discount_does_not_stay_at_one():
    model = replace(MODEL, truncation=32, detail=0.7, sticks=PitmanYor(Learned(0.99)))
    assert dpyseg.fit(model, painted(halves(12, 16))).params["region_discount"] < 0.1


def test_hyperparameters_move_in_a_hand_written_loop():
    model, optim = replace(MODEL, sticks=PitmanYor(Learned(0.9))), NaturalGradient()
    svi, data = SVI(model, DPYGuide(model), optim, FastELBO(optim)), painted(TRUTH)
    for _ in range(30):
        svi.step(data)
    assert pyro.param("region_discount") < 0.6


def test_a_potts_term_leaves_fewer_cut_borders():
    data = painted(halves(12, 16), total=2, purity=0.5)
    first, second = data[0].graph.edges.T

    def cuts(model):
        labels = dpyseg.fit(model, data).assignments[0]
        return (labels[first] != labels[second]).sum(), adjusted_rand(
            labels, halves(12, 16).ravel()
        )

    given = {"colour_appearance": torch.tensor(0.5 * np.eye(8)[:2] + 0.5 / 8).float()}
    plain, smooth = (
        cuts(poutine.condition(PottsMixture(label_terms=terms, truncation=2, detail=None), given))
        for terms in ((), [Potts(0.8)])
    )
    assert smooth[0] < plain[0] / 3
    assert smooth[1] > plain[1] + 0.25


def test_starts_respect_known_labels_in_the_image_that_they_name():
    terms = [KnownLabels({0: 2, 47: 1}, image=1), Potentials(np.eye(3)[TRUTH.ravel()], image=0)]
    fit = dpyseg.fit(replace(MODEL, label_terms=terms), painted(TRUTH, TRUTH), steps=1)
    assert (fit.labels[0] == TRUTH).all()
    assert (fit.labels[1] == 2 - TRUTH).all()


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_the_units_of_values_only_shift_the_elbo(covariance):
    model, data = replace(MODEL, likelihoods={"colour": Gaussian(covariance)}), measured(TRUTH)
    scaled = data[0].values["colour"] * torch.tensor([1e-3, 50.0]) + torch.tensor([0, 1e4])
    fit, other = (
        dpyseg.fit(model, data),
        dpyseg.fit(model, data.with_measurements([{"colour": scaled}])),
    )
    assert other.elbo == pytest.approx(fit.elbo - TRUTH.size * np.log(0.05), abs=0.5)
    assert adjusted_rand(other.labels[0], TRUTH) == 1


@pytest.mark.parametrize("family", [DPY, ThesisDPY, HPY, MultiImageDPY])
@pytest.mark.parametrize(
    ("likelihood", "maker"),
    [
        (Gaussian(), measured),
        (Gaussian("full"), measured),
        (Poisson(), counted),
        (StudentT(), measured),
    ],
)
def test_simulated_data_follows_the_drawn_parameters(family, likelihood, maker):
    model = family(likelihoods={"colour": likelihood}, truncation=1, detail=None)
    drawn = model.simulate(maker(halves(30, 40)), seed=1)
    x, latents = drawn.data[0].measurements["colour"], drawn.latents
    own = latents.get("colour_appearance", latents.get("colour_loc"))
    own = own[latents["categories"].item() if "categories" in latents else 0]
    mean = own[0] if isinstance(likelihood, Gaussian) else own
    assert ((x.mean(0) - mean).abs() < 4 * x.std(0) / len(x) ** 0.5).all()
    if isinstance(likelihood, Gaussian):
        covariance = own[1:].inverse() if len(own) > 2 else (1 / own[1]).diag()
        np.testing.assert_allclose(x.T.cov(), covariance, atol=0.15 * covariance.max())


class Positive(Likelihood):
    def priors(self, x):
        return {"rate": dist.Gamma(1.0, 1.0)}

    def density(self, rate):
        return dist.Exponential(rate)


def fitted(data, **settings):
    return dpyseg.fit(replace(MODEL, **settings), data)


NEGATIVE = Data([Scene(Graph.grid(2, 2), values={"x": [1.0, -1, 2, 3]})])
COUNTS = painted(TRUTH)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: Scene(Graph.grid(1, 2), values={"x": [1, np.nan]}),
            r"values\['x'\] must be finite",
        ),
        (lambda: PitmanYor(dist.Normal(0.3, 0.1)), "discount must be between 0 and 1"),
        (lambda: PitmanYor(0.3, dist.Normal(1.0, 0.1)), "concentration must be a positive"),
        (lambda: Matern(dist.Uniform(-1.0, 1.0)), "length_scale must be a positive"),
        (lambda: fitted(COUNTS, likelihoods={"colour": Gaussian()}), "'colour' holds counts"),
        (lambda: fitted(NEGATIVE, likelihoods={"x": Poisson()}), "'x' holds values"),
        (lambda: fitted(NEGATIVE, likelihoods={"x": Positive()}), "Positive.* does not suit 'x'"),
        (lambda: fitted(COUNTS, likelihoods={"color": Poisson()}), "no histogram 'color'"),
        (lambda: fitted(COUNTS, label_terms=[KnownLabels({0: 3})]), "labels below 3"),
        (lambda: fitted(COUNTS, label_terms=[Potentials(np.zeros((5, 2)))]), "each of 48"),
        (lambda: fitted(COUNTS, label_terms=[Potts(image=1)]), "names an image"),
        (lambda: Potentials([[np.nan]]), "no NaN"),
        (
            lambda: dpyseg.fit(poutine.condition(MODEL, {"label": torch.zeros(48)}), COUNTS),
            "names 'label', which is no site.*'labels'",
        ),
    ],
)
def test_an_invalid_part_is_refused_by_name(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_log_probabilities_of_some_labels_must_be_padded():
    log_probs = np.log(0.1 + 0.8 * np.eye(2)[TRUTH.ravel()])
    with pytest.raises(ValueError, match="log probabilities of 2 of the 3 labels"):
        fitted(COUNTS, label_terms=[Potentials(log_probs)])
    padded = np.pad(log_probs, ((0, 0), (0, 1)), constant_values=-np.inf)
    fit = dpyseg.fit(replace(MODEL, label_terms=[Potentials(padded)]), painted(TRUTH))
    assert (fit.assignments[0] == TRUTH.ravel()).all()


def test_label_terms_that_contradict_each_other_are_refused():
    with pytest.raises(ValueError, match="rule out every label of superpixel 5"):
        fitted(COUNTS, label_terms=[KnownLabels({5: 0}), KnownLabels({5: 1})])
