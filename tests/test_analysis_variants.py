"""Held-out scores, comparison, diagnosis, export and plots, for values and the other variants."""

from dataclasses import replace
from functools import cache

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from planted import halves, painted
from pyro import distributions as dist
from scipy import stats

import dpyseg
from dpyseg import plots
from dpyseg.analysis import held_out
from dpyseg.analysis.arviz_export import to_arviz
from dpyseg.analysis.diagnosis import _histograms, _values
from dpyseg.analysis.importance import log_importance_weights
from dpyseg.analysis.predictive import replays
from dpyseg.analysis.scoring import score_replays
from dpyseg.models import (
    DPY,
    HPY,
    Gaussian,
    KnownLabels,
    Learned,
    Likelihood,
    Matern,
    MultiImageDPY,
    PitmanYor,
    Poisson,
    PottsMixture,
    ThesisDPY,
)
from dpyseg.preprocessing import Data, Graph, Scene

pytestmark = pytest.mark.filterwarnings("ignore")
TRUTH = halves(6, 8).ravel()
SMALL = {"detail": None, "truncation": 4}
LAYERED = SMALL | {"kernel": Matern(rank=8)}


class StudentT(Likelihood):
    def priors(self, x):
        return {"loc": dist.Normal(x.mean(0), x.std(0)), "scale": dist.LogNormal(-0.5, 1.0)}

    def density(self, loc, scale):
        return dist.StudentT(2.0, loc, scale)


class NegativeBinomial(Likelihood):
    def priors(self, x):
        return {"mean": dist.LogNormal(x.mean(0).log(), 1.0), "shape": dist.LogNormal(1.0, 1.0)}

    def density(self, mean, shape):
        return dist.GammaPoisson(shape, shape / mean)


def bands(noise="independent", shape=(6, 8), gap=6, seed=0):
    """Two halves, whose three bands have unit noise about 0 and about `gap`."""
    rng, truth = np.random.default_rng(seed), halves(*shape).reshape(-1, 1)
    size = len(truth), 3
    x = rng.standard_t(2, size) if noise == "heavy" else rng.normal(size=size)
    x = 0.3 * x + 0.95 * rng.normal(size=truth.shape) if noise == "correlated" else x
    return Data([Scene(Graph.grid(*shape), values={"bands": x + gap * truth})])


def photons(spread=0.0):
    """Two halves that differ only in their totals."""
    rng = np.random.default_rng(0)
    rates = np.where(TRUTH, 40, 8)[:, None] * rng.lognormal(0, spread, (48, 1)) * np.ones(3)
    return Data([Scene(Graph.grid(6, 8), {"photons": rng.poisson(rates)})])


VALUES = bands()
MIXED = Data([replace(painted(halves(6, 8), words=4)[0], values=VALUES[0].values)])
PAIR = Data([VALUES[0], bands(shape=(4, 6), seed=1)[0]])
HYPER = DPY(
    sticks=PitmanYor(dist.Beta(2.0, 4.0), Learned(1.0)),
    kernel=Matern(dist.LogNormal(-1.0, 0.5), rank=8),
    **SMALL,
)
VARIANTS = {
    "diagonal": (DPY(**LAYERED), VALUES),
    "mixed": (ThesisDPY(likelihoods={"bands": Gaussian("full")}, **LAYERED), MIXED),
    "poisson": (DPY(likelihoods={"photons": Poisson()}, **LAYERED), photons()),
    "student": (DPY(likelihoods={"bands": StudentT()}, **LAYERED), VALUES),
    "hyperpriors": (HYPER, VALUES),
    "known": (DPY(label_terms=[KnownLabels({0: 0})], **LAYERED), VALUES),
    "potts": (PottsMixture(**SMALL), VALUES),
    "hpy": (HPY(likelihoods={"bands": StudentT()}, category_truncation=4, **SMALL), PAIR),
    "multi": (MultiImageDPY(category_truncation=4, **LAYERED), PAIR),
}


@cache
def fitted(name, switched=False):
    """From the truth, or from the truth with its labels switched."""
    model, data = VARIANTS[name]
    truth = [halves(*scene.graph.index.shape).ravel() for scene in data]
    return dpyseg.fit(model, data, init=[1 - x for x in truth] if switched else truth)


def from_truth(data, **settings):
    truth = halves(*data[0].graph.index.shape).ravel()
    return dpyseg.fit(DPY(**(LAYERED | settings)), data, init=truth)


def replace_values(x):
    return VALUES.with_measurements([{"bands": x}])


@pytest.fixture(autouse=True)
def _few_draws(monkeypatch):
    monkeypatch.setattr("dpyseg.analysis.diagnosis.VALUE_REPLICATES", (15, 15))
    monkeypatch.setattr(held_out, "DRAWS", 20)
    yield
    plt.close("all")


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_is_diagnosed_scored_and_exported(name):
    fit = fitted(name)
    scene, prefix = fit.data[0], "image0_" * (len(fit.data) > 1)
    status = {finding.check: finding.status for finding in fit.diagnose().findings}
    assert status.get("values") == ("ok" if scene.values else None)
    assert status.get("histograms") == ("ok" if scene.counts else None)
    assert status["sizes"] == "ok"

    table = "bands" if scene.values else "photons"
    truth = stats.norm.entropy() if scene.values else stats.poisson.entropy([8, 40]).mean()
    assert -3 * truth - 2.5 < fit.held_out_score(table) < -3 * truth + 1

    exported = to_arviz([fit, fitted(name, switched=True)], 15, 0)
    posterior, observed = exported.posterior, exported.constant_data
    assert not any("label" in variable for variable in observed)
    assert (prefix + "labels" in exported.prior) == (name not in ("known", "potts"))
    scores = az.loo(exported, pointwise=True).elpd_i
    assert len(scores) == fit.data.size * (2 if name == "poisson" else 1)
    assert name == "mixed" or scores[-48:].median() == pytest.approx(-3 * truth, abs=1.5)
    assert 0.3 < az.loo_pit(exported)["measurements" if scene.values else "counts"].mean() < 0.7
    predicted = exported.predictions[prefix + table].median(("chain", "draw"))
    assert predicted.dims == (f"{prefix}superpixel", table + ("_column", "_word")[not scene.values])
    assert np.corrcoef(predicted.values.ravel(), scene.measurements[table].ravel())[0, 1] > 0.85

    means = posterior[f"{table}_loc" if f"{table}_loc" in posterior else f"{table}_appearance"]
    means = means.isel(bands_moment=0, missing_dims="ignore").mean("draw")
    assert means.dims[1:] == ("category" if prefix else "region", predicted.dims[1])
    used = np.unique(fit.class_probs()[0].argmax(1))
    np.testing.assert_allclose(*means.values[:, used], atol=1, rtol=0.1)


@pytest.mark.parametrize(
    ("noise", "best", "fault"),
    [("correlated", "full", "correlated columns"), ("heavy", "student", "heavier tails")],
)
def test_the_true_likelihood_predicts_best_and_the_check_names_the_fault(noise, best, fault):
    data = bands(noise, (12, 12), gap=12, seed=1)
    likelihoods = {"diagonal": Gaussian(), "full": Gaussian("full"), "student": StudentT()}
    fits = {name: from_truth(data, likelihoods={"bands": x}) for name, x in likelihoods.items()}
    table = dpyseg.compare(fits, seeds=1, held_out="bands")
    assert (table[0].name, table.unit) == (best, "superpixel")
    assert fault in _values(fits["diagonal"], 0)[0].message
    assert _values(fits[best], 0)[0].status == "ok"
    assert az.compare({name: fit.to_arviz(30) for name, fit in fits.items()}).index[0] == best


def test_values_that_scatter_too_widely_need_more_spread():
    def fit_with(spread):
        return from_truth(VALUES, likelihoods={"bands": Gaussian("diagonal", spread, 500.0)})

    narrow, wider = fit_with(0.03), fit_with(0.12)
    finding = _values(narrow, 0)[0]
    assert (finding.setting, finding.direction) == ("likelihoods", "raise")
    assert "spread" in finding.message and _values(wider, 0)[0].status == "ok"
    assert wider.held_out_score("bands") > narrow.held_out_score("bands") + 0.3


def test_a_given_variance_is_not_asked_to_describe_the_values():
    narrow = Gaussian(concentration=500.0, variance=1e-3)
    assert not _values(from_truth(VALUES, likelihoods={"bands": narrow}), 0)


def test_overdispersed_totals_are_a_fault_of_poisson_counts_only():
    data = photons(spread=0.5)
    poisson = from_truth(data, likelihoods={"photons": Poisson()}, truncation=2)
    assert _histograms(poisson, 0)[0].status == "problem"
    assert _histograms(from_truth(data), 0)[0].status == "ok"
    wide = from_truth(data, likelihoods={"photons": NegativeBinomial()}, truncation=2)
    assert _histograms(wide, 0)[0].status == "ok"
    table = dpyseg.compare({"poisson": poisson, "wide": wide}, seeds=1, held_out="photons")
    assert (table[0].name, table.unit) == ("wide", "superpixel")


@pytest.mark.parametrize("name", ["mixed", "poisson", "multi"])
def test_the_closed_form_of_the_predictive_density_agrees_with_draws(name, monkeypatch):
    monkeypatch.setattr(held_out, "DRAWS", 150)
    fit, table = fitted(name), "photons" if name == "poisson" else "bands"
    tables = [scene.measurements[table] for scene in fit.data]
    exact = torch.cat(held_out.exact_densities(fit, table, tables))
    drawn = torch.cat(held_out.drawn_densities(fit, table, tables, 0))
    assert (exact - drawn).abs().mean() < 0.06


@pytest.mark.parametrize("kind", ["kernel on the values", "poisson"])
def test_nothing_of_the_hidden_rows_reaches_the_refit(kind, monkeypatch):
    poisson = kind == "poisson"
    fit = fitted(kind) if poisson else from_truth(VALUES, kernel=Matern(1.0, on="bands", rank=8))
    ((name, x),) = fit.data[0].measurements.items()
    hidden = held_out.hidden_superpixels(fit.data, 0)[0]
    moved = fit.data.with_measurements([{name: x + 50 * torch.from_numpy(hidden)[:, None]}])
    refits, refit = [], dpyseg.Fit.refit
    monkeypatch.setattr(dpyseg.Fit, "refit", lambda *a: refits.append(refit(*a)) or refits[-1])
    assert fit.held_out_score(name) > replace(fit, data=moved).held_out_score(name) + 10
    assert refits[0].elbo == refits[1].elbo
    assert (refits[0].data[0].visible == ~hidden).all()


def test_superpixels_that_are_already_hidden_are_not_scored_checked_or_exported():
    visible = np.arange(48) % 5 > 0
    junk = VALUES[0].values["bands"] + 100 * torch.from_numpy(~visible)[:, None]
    fit = from_truth(Data([replace(VALUES[0], values={"bands": junk}, visible=visible)]))
    assert fit.held_out_score("bands") > -7
    assert _values(fit, 0)[0].status == "ok"
    assert fit.to_arviz(2).log_likelihood.sizes["observation"] == visible.sum()
    with pytest.raises(ValueError, match="different superpixels of 'bands'"):
        dpyseg.compare({"some": fit, "all": from_truth(replace_values(junk))})


def test_poisson_and_multinomial_fits_compare_only_by_their_words():
    fits = {"poisson": fitted("poisson"), "multinomial": from_truth(fitted("poisson").data)}
    with pytest.raises(ValueError, match="only one of them is multinomial"):
        dpyseg.compare(fits)
    table = dpyseg.compare(fits, seeds=1, held_out="photons")
    assert table.unit == "word"
    assert [row.held_out for row in table] == pytest.approx([-np.log(3)] * 2, abs=0.02)


def test_values_are_not_scored_without_a_likelihood():
    blind = from_truth(MIXED, histograms=["colour"])
    with pytest.raises(ValueError, match="needs a Likelihood"):
        blind.held_out_score("bands")
    with pytest.raises(ValueError, match="cannot score 'blind'"):
        dpyseg.compare({"mixed": fitted("mixed"), "blind": blind}, held_out="bands")


def test_what_shifts_an_elbo_is_marked():
    fits = {name: fitted(name) for name in ("diagonal", "student", "hyperpriors", "known", "potts")}
    fits["on"] = from_truth(VALUES, kernel=Matern(1.0, on="bands", rank=8))
    table = dpyseg.compare(fits, seeds=1)
    assert {r.name: r.marks for r in table if r.marks} == {"known": "~", "potts": "~", "on": "+"}
    assert "potts~" in repr(table) and "not normalised" in repr(table)
    assert "on+" in [text.get_text() for text in plots.comparison(table).axes[0].get_yticklabels()]
    with pytest.raises(ValueError, match="weights of 'bands'"):
        dpyseg.compare({"on": fits["on"], "tempered": from_truth(VALUES, detail=0.5)})


def test_the_pointwise_likelihood_sums_a_label_out_given_its_neighbours():
    fit = fitted("potts")
    (replay,) = replays(fit, 1, 0)
    labels, bands, graph = replay.sites["labels"], replay.sites["bands"], fit.data[0].graph
    costs, joint = fit.declared.label_terms[0].cut_costs(fit.data[0]), []
    for label in range(4):
        changed = labels.value.clone()
        changed[11] = label
        cuts = costs @ np.not_equal(*changed.numpy()[graph.edges.T])
        joint.append(labels.prior.log_prob(changed)[11] - cuts)
    expected = torch.stack(joint).log_softmax(0) + bands.prior.by_class(bands.value)[11]
    score = score_replays([replay], fit.data).scores[0, 11].item()
    assert score == pytest.approx(expected.logsumexp(0).item(), abs=1e-4)


@pytest.mark.parametrize("likelihood", [Gaussian(), Gaussian("full"), Poisson()])
def test_the_importance_weights_of_an_exact_posterior_are_its_elbo(likelihood):
    data = photons() if likelihood.describes == "counts" else VALUES
    model = DPY(likelihoods=dict.fromkeys(data[0].measurements, likelihood), truncation=1)
    fit = dpyseg.fit(model, data)
    np.testing.assert_allclose(log_importance_weights(fit, 5, 0), fit.elbo, atol=0.01)


def test_hyperparameters_are_shown_at_their_posterior():
    fit = fitted("hyperpriors")
    low, high = fit.intervals()["region_discount"]
    assert f"{low:.3g} to {high:.3g}" in fit._repr_html_()
    assert f"{fit.params['region_concentration']:.3g}" in fit._repr_html_()
    exponent = float(plots.sticks(fit).axes[0].lines[-1].get_label().split("−")[1])
    assert 1 / exponent == pytest.approx(fit.sample(50)["region_discount"].mean().item(), abs=0.07)
    assert low < fit.to_arviz(draws=12).posterior["region_discount"].median() < high
    image = plots.layers(fit, count=1).axes[0].images[0]
    assert ((image.get_array() < np.mean(image.get_clim())) == (fit.labels[0] == 0)).all()


def test_a_scene_of_values_has_plots_and_calibrated_draws():
    fit = fitted("diagonal")
    means = [bar.lines[0].get_ydata() for bar in plots.appearance(fit).axes[0].containers]
    np.testing.assert_allclose(np.array(means, float), [[0] * 3, [6] * 3], atol=0.6)
    result = dpyseg.Segmentation(fit)
    assert result.sample(2).shape == (2, 6, 8) and result.uncertainty.max() < 0.5
    assert result.same_segment((0, 0), (5, 1)) > result.same_segment((0, 0), (0, 7)) + 0.5


def test_the_plot_of_poisson_counts_shows_their_totals():
    ax, bar = plots.appearance(fitted("poisson")).axes
    counts = photons()[0].counts["photons"].numpy()
    means = [counts[k == TRUTH].mean(0) for k in (0, 1)]
    np.testing.assert_allclose(ax.images[0].get_array(), means, rtol=0.01)
    assert bar.get_ylabel() == "Mean count" and not (ax.get_xticks() % 1).any()
    assert plots.appearance(fitted("mixed"), "colour").axes[1].get_ylabel() == "Probability"
