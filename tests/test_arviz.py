from dataclasses import replace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import torch
from planted import counted, halves, measured, outlined, painted
from pyro import distributions as dist
from scipy import stats
from test_declared_model import mixture

import dpyseg
from dpyseg.analysis.arviz_export import posterior_dataset, to_arviz
from dpyseg.analysis.held_out import exact_densities
from dpyseg.analysis.predictive import Replay, fitted_structure, replays
from dpyseg.analysis.scoring import score_replays
from dpyseg.guides import ThesisGuide
from dpyseg.guides.segmentation import appearance_params
from dpyseg.inference import draws
from dpyseg.models import DPY, HPY, MultiImageDPY, Poisson, Potts, SquaredExponential
from dpyseg.preprocessing import Data, Graph, Scene

pytestmark = pytest.mark.filterwarnings("ignore")
SETTINGS = {"detail": None, "truncation": 4}
LAYERED = SETTINGS | {"kernel": SquaredExponential(rank=8)}
ONE, TWO = painted(halves(4, 6), words=4), painted(halves(4, 6), halves(3, 4), words=4)
GROUPS = ("posterior", "prior", "posterior_predictive", "log_likelihood", "observed_data")
GROUPS += ("predictions", "constant_data")


@pytest.mark.parametrize(
    ("model", "guide", "data", "variable"),
    [
        (DPY(**LAYERED), None, ONE, "thresholds"),
        (DPY(**LAYERED), ThesisGuide, ONE, "thresholds"),
        (DPY(**LAYERED), None, TWO, "image1_labels_shares"),
        (HPY(category_truncation=4, **SETTINGS), None, TWO, "category_sticks"),
        (MultiImageDPY(category_truncation=4, **LAYERED), None, TWO, "colour_appearance"),
        (mixture, None, ONE, "appearance"),
    ],
)
def test_summary_forest_plots_and_loo_work(model, guide, data, variable):
    fit = dpyseg.fit(model, data, guide=guide, steps=150)
    exported = fit.to_arviz(draws=40)
    assert all(hasattr(exported, group) for group in GROUPS)
    assert exported.log_likelihood["counts"].shape[1:] == (40, sum(map(len, data)))
    if model is not mixture:
        assert not any("_dim_" in dim for dim in exported.posterior.dims)
    assert np.isfinite(az.summary(exported, var_names=[variable])["mean"].astype(float)).all()
    az.plot_forest(exported, var_names=[variable])
    assert plt.get_fignums()
    plt.close("all")
    loo = az.loo(exported)
    per_superpixel = loo.elpd / sum(map(len, data))
    entropy = stats.entropy([0.775, 0.075, 0.075, 0.075])
    if isinstance(model, HPY):  # which has no neighbours to tell a label by
        entropy = stats.entropy([0.425, 0.425, 0.075, 0.075])
    assert -entropy - 0.35 < per_superpixel < -entropy + 0.1
    assert az.loo_pit(exported)["counts"].shape == (fit.data.size,)
    name = "colour" if len(data) == 1 else "image0_colour"
    predicted = exported.predictions[name].mean(("chain", "draw")).values
    assert (predicted.argmax(1) == exported.constant_data[name].values.argmax(1)).all()


@pytest.mark.parametrize("model", [DPY(**LAYERED), HPY(category_truncation=4, **SETTINGS)])
def test_chains_with_switched_labels_are_aligned(model):
    truth = halves(4, 6).ravel()
    first, second = (dpyseg.fit(model, ONE, init=labels) for labels in (truth, 1 - truth))
    assert (first.assignments[0] != second.assignments[0]).all()
    posterior = to_arviz([first, second], 60, 0).posterior
    labels = np.median(posterior["labels"].values, 1)
    assert (labels[0] == labels[1]).all()
    used = np.unique(first.class_probs()[0].argmax(1))
    words = posterior["colour_appearance"].mean("draw").values[:, used]
    np.testing.assert_allclose(words[0], words[1], atol=0.05)


def with_start(fit, other):
    return replace(fit, other_starts=[(other.params, other.history)])


@pytest.mark.parametrize(("across", "chains"), [(10, 2), (9, 1), (11, 1)])
def test_a_chain_is_another_segmentation_with_about_the_same_elbo(across, chains):
    """Two words tell left from right and two tell top from bottom, and there are two regions."""
    columns, rows = halves(6, 6).ravel(), halves(6, 6).T.ravel()
    counts = np.hstack([10 * np.eye(2)[columns], across * np.eye(2)[rows]]).astype(int)
    data = Data([Scene(Graph.grid(6, 6), {"colour": counts})])
    model = DPY(**LAYERED | {"truncation": 2})
    first, second, same = (dpyseg.fit(model, data, init=z) for z in (columns, rows, 1 - columns))
    assert (second.assignments[0] == rows).all()
    assert with_start(first, second).to_arviz(2).posterior.sizes["chain"] == chains
    assert with_start(first, same).to_arviz(2).posterior.sizes["chain"] == 1
    finding = with_start(first, second).diagnose()["restarts"]
    assert finding.status == {10: "note", 9: "ok", 11: "problem"}[across]


def test_the_weight_of_the_data_and_the_borders_do_not_enter_the_score():
    data = outlined(halves(8, 8), words=4, total=40)
    models = {
        "plain": DPY(**LAYERED),
        "tempered": DPY(**LAYERED | {"detail": 2.0}),
        "reweighted": DPY(**LAYERED | {"detail": 2.0}, feature_weights={"colour": 1.0}),
        "no borders": DPY(**LAYERED, borders=None),
        "one region": DPY(**LAYERED | {"detail": 0.01}, borders=None),
    }
    exported = {name: dpyseg.fit(model, data).to_arviz(50) for name, model in models.items()}
    elpd = az.compare(exported, round_to="none")["elpd"]
    assert np.ptp(elpd[["plain", "tempered", "reweighted"]]) < 0.1
    assert 0 < elpd["plain"] - elpd["no borders"] < 8  # the contours foretell a label
    assert elpd["one region"] < elpd["no borders"] - 10


@pytest.mark.parametrize("detail", [0.3, 1.0, 2.0])
def test_loo_of_values_agrees_with_refitting_without_each_row(detail):
    data = measured(np.zeros((3, 4), int))
    model = DPY(truncation=1, detail=detail, feature_weights=())
    fit, table = dpyseg.fit(model, data), data[0].values["colour"]
    found, exact = az.loo(fit.to_arviz(3000), pointwise=True), []
    (image,) = fitted_structure(fit).images
    (own,) = image.observations
    for row in range(12):  # the refit is conjugate, and keeps the prior that all rows set
        natural = own.prior + own.evidence.sum(0) - own.evidence[row]
        params = appearance_params(own, natural)
        refit = replace(fit, guide=fit.guide.starting_at(params))
        exact.append(exact_densities(refit, "colour", [table])[0][row].item())
    reliable = found.pareto_k.values < 0.5
    assert reliable.sum() >= 8
    np.testing.assert_allclose(found.elpd_i[reliable], np.array(exact)[reliable], atol=0.15)


def test_words_are_predicted_by_the_other_superpixels_of_a_category_in_all_images():
    fit = dpyseg.fit(MultiImageDPY(category_truncation=4, **LAYERED), TWO)
    (replay,) = replays(fit, 1, 0)
    images, counts = replay.structure.images, torch.cat([s.counts["colour"] for s in TWO])
    regions = [replay.value(image.categories)[0, :, 0] for image in images]
    classes = torch.cat(
        [k[replay.value(i.labels)[0]] for k, i in zip(regions, images, strict=True)]
    )
    scores = score_replays([replay], TWO).scores[0]
    for row, probs in enumerate(replay.label_log_probs(images[0])[0].exp()):
        others = torch.arange(len(counts)) != row
        words = torch.stack([1 + counts[others & (classes == k)].sum(0) for k in regions[0]])
        shares = probs @ (words / words.sum(1, keepdim=True))
        assert scores[row].item() == pytest.approx(
            (counts[row] @ shares.log()).item() / 10, abs=1e-4
        )


def test_an_explicit_layer_is_summed_out_at_the_superpixel_that_is_left_out():
    (replay,) = replays(dpyseg.fit(DPY(**LAYERED), ONE, guide=ThesisGuide), 1, 0)
    (image,) = replay.structure.images
    covariance, rest = image.basis.covariance().double(), torch.arange(24) != 2
    slopes = torch.linalg.solve(covariance[rest][:, rest], covariance[rest, 2])
    means = replay.value(image.layers)[0][:, rest].double() @ slopes
    spread = (covariance[2, 2] - covariance[rest, 2] @ slopes).sqrt()
    stops = np.append(stats.norm.cdf(replay.value(image.sticks)[0], means, spread), 1)
    expected = stops * np.append(1, np.cumprod(1 - stops)[:-1])
    np.testing.assert_allclose(replay.label_log_probs(image)[0, 2].exp(), expected, atol=1e-3)


def test_models_of_different_tables_are_scored_on_all_of_them():
    noise = np.random.default_rng(0).multinomial(10, [0.97, 0.01, 0.01, 0.01], 24)
    depth = {"depth": 100 + np.random.default_rng(0).normal(size=(24, 1))}
    data = Data([replace(ONE[0], counts={**ONE[0].counts, "dull": noise}, values=depth)])
    names = {"colour": ["colour"], "dull": ["dull"], "all": None}
    fits = {name: dpyseg.fit(DPY(histograms=own, **LAYERED), data) for name, own in names.items()}
    elpd = {name: az.loo(fit.to_arviz(50)).elpd for name, fit in fits.items()}
    assert elpd["colour"] > elpd["dull"] + 3  # though the dull words are the easier to predict
    assert elpd["colour"] == pytest.approx(elpd["all"], abs=8)


def test_arviz_refuses_to_rank_a_model_of_totals_against_one_that_is_given_them():
    data = counted(halves(4, 6))
    poisson = DPY(likelihoods={"colour": Poisson()}, **LAYERED)
    models = {"poisson": poisson, "one": replace(poisson, truncation=1), "given": DPY(**LAYERED)}
    exported = {name: dpyseg.fit(model, data).to_arviz(30) for name, model in models.items()}
    with pytest.raises(ValueError, match="same number of observations"):
        az.compare(exported)
    del exported["given"]
    assert az.compare(exported).loc["one", "elpd_diff"] < -50


@pytest.mark.parametrize("right", [True, False])
def test_predictive_checks_tell_the_right_likelihood_from_a_wrong_one(right):
    data = painted(halves(12, 16), words=4, total=40 if right else 4)
    if not right:  # each word comes ten times over
        data = data.with_measurements([{"colour": 10 * data[0].counts["colour"]}])
    model = DPY(**LAYERED | {"truncation": 2})
    exported = dpyseg.fit(model, data, init=halves(12, 16).ravel()).to_arviz(100)
    assert (stats.kstest(az.loo_pit(exported)["counts"], "uniform").pvalue > 0.01) == right
    observed, drawn = exported.observed_data["counts"], exported.posterior_predictive["counts"]
    assert observed.std() == pytest.approx(1, abs=0.01)
    assert (stats.ks_2samp(observed, drawn.values.ravel()).pvalue > 0.01) == right
    if right:
        az.plot_ppc_dist(exported), az.plot_loo_pit(exported), az.plot_ppc_tstat(exported)
        assert len(plt.get_fignums()) == 3
        plt.close("all")


def test_an_empty_row_does_not_stop_loo():
    counts = ONE[0].counts["colour"] * (torch.arange(24) != 5)[:, None]
    fit = dpyseg.fit(DPY(**LAYERED), ONE.with_measurements([{"colour": counts}]))
    assert az.loo(fit.to_arviz(30), pointwise=True).elpd_i[5] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("model", "guide"),
    [
        (DPY(label_terms=[Potts()], **LAYERED), None),
        (MultiImageDPY(category_truncation=3, **LAYERED), ThesisGuide),
        (HPY(category_truncation=3, **SETTINGS), None),
    ],
)
def test_draws_in_batches_agree_with_single_draws(model, guide, monkeypatch):
    monkeypatch.setattr(draws, "BATCH_ENTRIES", 2500)
    data = outlined(halves(4, 6), halves(3, 4), words=4, total=2, contrast=0.02)
    fit = dpyseg.fit(model, data, guide=guide, steps=5)
    structure, latents = fitted_structure(fit), fit.sample(400)
    given, scored = {name: x[:60] for name, x in latents.items()}, []
    for batched, runs in ((True, 3), (False, 60)):
        sites = [*draws.run_model(fit.model, data, structure, given, 60, batched=batched)]
        assert len(sites) == runs
        scored.append(score_replays([Replay(structure, own, n) for n, own in sites], data))
    np.testing.assert_allclose(scored[0].scores, scored[1].scores, atol=1e-4)
    np.testing.assert_allclose(scored[0].fitted, scored[1].fitted, atol=1e-4)
    singles = replace(fit, guide=lambda data: fit.guide(data)).sample(60)
    for name, x in latents.items():
        mean, spread = x.float().mean(0), x.float().std(0)
        assert singles[name].shape[1:] == x.shape[1:]
        assert ((singles[name].float().mean(0) - mean).abs() <= 0.7 * spread + 0.06).all(), name


def test_a_program_that_cannot_take_a_batch_is_exported_with_all_its_sites():
    model, readings = DPY(**LAYERED), torch.tensor([2.9, 3.0, 3.1])

    def program(data):
        model(data)
        level = pyro.sample("level", dist.Normal(0.0, 5.0))
        assert level.ndim == 0
        with pyro.plate("instruments", 3):
            pyro.sample("readings", dist.Normal(level, 0.1), obs=readings)

    exported = dpyseg.fit(program, ONE).to_arviz(30)
    assert exported.posterior["level"].mean() == pytest.approx(3, abs=0.2)
    assert exported.prior["level"].std() > 3
    assert exported.predictions["readings"].mean() == pytest.approx(3, abs=0.2)
    assert (exported.constant_data["readings"] == readings).all()


def test_arrays_of_chains_become_a_named_posterior():
    fit = dpyseg.fit(HPY(category_truncation=3, **SETTINGS), TWO)
    latents = {name: x.unflatten(0, (2, 3)).numpy() for name, x in fit.sample(6).items()}
    posterior = posterior_dataset(latents, fitted_structure(fit), TWO)
    assert posterior["image1_categories"].dims == ("chain", "draw", "image1_region")
    assert posterior["colour_appearance"].dims == ("chain", "draw", "category", "colour_word")
    shares = np.eye(4)[latents["image1/labels"]].mean(2)
    np.testing.assert_allclose(posterior["image1_labels_shares"], shares)


@pytest.mark.parametrize("arguments", [{"draws": 0}, {"draws": 2.5}, {"seed": -1}])
def test_a_bad_request_is_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        dpyseg.fit(DPY(truncation=1), ONE).to_arviz(**arguments)
