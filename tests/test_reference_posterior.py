"""The reference sampler against the declared program, brute force, and data of known truth."""

import os
from dataclasses import replace

import arviz as az
import numpy as np
import pyro
import pytest
import torch
from brute_force import Posterior, log_choices, log_joints
from planted import StudentT, blank, counted, halves, measured, outlined, painted
from pyro import distributions as dist
from pyro import poutine
from scipy import stats
from scipy.special import logsumexp, softmax

import dpyseg
from dpyseg.analysis.convergence import Mixing, pair_mixing
from dpyseg.analysis.predictive import fitted_structure
from dpyseg.inference.reference import run
from dpyseg.inference.reference.regions import move_clusters
from dpyseg.inference.reference.target import used_categories
from dpyseg.models import (
    DPY,
    HPY,
    Appearance,
    Borders,
    Gaussian,
    KnownLabels,
    Learned,
    Matern,
    MultiImageDPY,
    PitmanYor,
    Poisson,
    PottsMixture,
    SquaredExponential,
    ThesisDPY,
)

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")

#: For a longer check: DPYSEG_REPLICATES=1000 pytest -s -k "calibration or simulated"
REPLICATES = int(os.environ.get("DPYSEG_REPLICATES", 30))
LINE = SquaredExponential(0.5, rank=1, least_noise=0.4)  # the brute force needs layers of rank 1
FAINT = Borders(-1.0, 1.0, 1.5)
TINY = {"truncation": 3, "feature_weights": (), "detail": None, "appearance": Appearance(1.0)}
ONE, TWO = [halves(3, 4)], [halves(3, 4), halves(2, 3)]


def with_depths(data):
    """Added sites of each kind: a vector, a factor on it, an observation by label, and a spare."""
    values = DPY(truncation=3)(data)
    means = pyro.sample("means", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
    pyro.factor("near", -means.square().sum() / 10)
    pyro.sample("spare", dist.Gamma(2.0, 1.0))
    with values["superpixels"]:
        depths = torch.from_numpy(ONE[0].ravel()).float()
        pyro.sample("depths_seen", dist.Normal(means[values["labels"]], 0.5), obs=depths)


HYPERPRIORS = PitmanYor(dist.Beta(2.0, 2.0), dist.Gamma(2.0, 1.0))
PROGRAMS = {
    "default": (DPY(), outlined(*ONE)),
    "one-region": (DPY(truncation=1), outlined(*ONE)),
    "two-images": (DPY(truncation=3, label_terms=[KnownLabels({0: 1})]), outlined(*TWO)),
    "potts": (PottsMixture(truncation=4, likelihoods={"colour": Poisson()}), counted(*ONE)),
    "hpy": (HPY(truncation=4, category_sticks=HYPERPRIORS), outlined(*TWO)),
    "multi": (
        MultiImageDPY(truncation=3, likelihoods={"colour": Gaussian("full")}),
        measured(*TWO),
    ),
    "kernel": (DPY(truncation=3, kernel=Matern(dist.Uniform(0.2, 0.9))), outlined(*ONE)),
    "learned": (DPY(truncation=3, sticks=PitmanYor(Learned(0.3))), painted(*ONE)),
    "student-t": (HPY(truncation=3, likelihoods={"colour": StudentT()}), measured(*TWO)),
    "added": (with_depths, outlined(*ONE)),
}


def sampler_of(model, data):
    fit = dpyseg.fit(model, data, steps=3)
    return fit, run.Sampler(fit, fitted_structure(fit), seed=0)


def log_sticks(site, value, choices):
    """The log posterior density of Beta sticks."""
    ranks = torch.arange(len(value))[:, None]
    stopped, passed = (torch.as_tensor(choices) == ranks), (torch.as_tensor(choices) > ranks)
    a, b = site.prior.concentration1 + stopped.sum(1), site.prior.concentration0 + passed.sum(1)
    return dist.Beta(a, b).log_prob(value).sum()


@pytest.mark.parametrize("name", PROGRAMS)
@torch.no_grad()
def test_the_target_is_the_declared_programs_density(name, monkeypatch):
    """The target, times the conditionals of all that it integrates out, is the whole joint."""
    monkeypatch.setattr(run, "GUIDE_DRAWS", 8)
    fit, sampler = sampler_of(*PROGRAMS[name])
    for start in ("the fit", "small pieces"):
        (chain := sampler.chain(start)).sweep()
        values, (*_, structure, target), total = chain.draw(), chain.point, chain.log_joint
        for number, image in enumerate(structure.images):
            labels, classes, carried = chain.state[number]
            if image.layers:
                prior = target.images[number].prior
                layers = torch.from_numpy(prior.draw(labels, carried, None)).float()
                values |= {image.sticks.name: layers[:, 0], image.layers.name: layers[:, 1:]}
                total += stats.norm.logpdf(carried.noise[:-1]).sum()
                total -= np.linalg.slogdet(prior._gaussians(labels)[1]).logabsdet.sum()
            elif image.sticks:
                total += log_sticks(image.sticks, values[image.sticks.name], labels)
            if image.categories:
                sticks = values[image.category_sticks.name]
                empty = torch.from_numpy(np.delete(classes, labels))
                total += type(image.categories.prior)(sticks).log_prob(empty).sum()
        if site := structure.category_sticks:
            total += log_sticks(site, values[site.name], used_categories(chain.state))
        for group, own in enumerate(target.appearances):
            parts = own.blocks.split(torch.from_numpy(target.natural(group, chain.state)))
            for site, (likelihood, natural) in zip(own.sites, parts, strict=True):
                posterior = likelihood.factor(likelihood.parameters(natural))
                total += posterior.log_prob(values[site.name]).sum()
        for site in sampler.added.sites:
            transform = torch.distributions.biject_to(site.prior.support)
            total += transform.inv.log_abs_det_jacobian(
                x := values[site.name], transform.inv(x)
            ).sum()
        total += sum(structure.sites[n].prior.log_prob(values[n]) for n in structure.unused)
        trace = poutine.trace(poutine.condition(fit.model, values)).get_trace(fit.data)
        assert float(total) == pytest.approx(trace.log_prob_sum().item(), abs=0.02)


def distance(labels, joints):
    """The total variation between draws of labels and the exact posterior."""
    rows, total = np.asarray(labels).reshape(-1, labels.shape[-1]), logsumexp([*joints.values()])
    return sum(abs(np.exp(x - total) - (rows == z).all(1).mean()) for z, x in joints.items()) / 2


def test_moves_of_clusters_alone_leave_the_posterior_invariant():
    """In a whole sweep, the moves of single labels would hide an error in these."""
    model = PottsMixture(**TINY | {"truncation": 4}, borders=FAINT)
    data = outlined(halves(1, 3), total=2, contrast=0.1)
    chain, draws = sampler_of(model, data)[1].chain("the fit"), []
    for _ in range(4000):
        move_clusters(chain.point.target, chain.state, 0, chain.clusters[0], chain.rng)
        draws.append(chain.state[0].labels)
    assert distance(np.array(draws), log_joints(model, data)) < 0.07


TINY_DPY = DPY(kernel=LINE, borders=FAINT, **TINY)
TINY_DATA = outlined(halves(1, 3), total=3)


@pytest.fixture(scope="module")
def tiny():
    return dpyseg.reference(dpyseg.fit(TINY_DPY, TINY_DATA))


def test_on_a_tiny_dpy_the_default_call_matches_brute_force(tiny):
    joints = log_joints(TINY_DPY, TINY_DATA)
    exact = logsumexp([*joints.values()])
    assert tiny.log_evidence == pytest.approx(exact, abs=0.1)
    assert tiny.gap > 1 and tiny.evidence_error < 0.1
    assert distance(tiny.draws["labels"], joints) < 0.08
    together = sum(np.exp(x - exact) * np.equal.outer(z, z) for z, x in joints.items())
    np.testing.assert_allclose(tiny.coassignment[0], together, atol=0.05)
    assert tiny.converged and not tiny.notes
    assert tiny.guide_distance > 2 * tiny.chain_distance


@pytest.mark.skipif(
    REPLICATES < 50, reason="repeats the test above at length: set DPYSEG_REPLICATES"
)
def test_the_evidence_of_simulated_dpys_is_within_0_3_nats():
    errors, gaps = [], []
    for seed in range(REPLICATES // 50):
        data = TINY_DPY.simulate(outlined(halves(1, 5), total=3), seed).data
        exact = logsumexp([*log_joints(TINY_DPY, data).values()])
        found = dpyseg.reference(dpyseg.fit(TINY_DPY, data), seed=seed)
        errors.append(abs(found.log_evidence - exact))
        gaps.append(exact - found.fit.elbo)
    print(f"errors: mean {np.mean(errors):.3f}, worst {max(errors):.3f}; gaps {np.round(gaps, 1)}")
    assert max(errors) < 0.3 < min(gaps)


def test_annealing_alone_finds_the_evidence(tiny, monkeypatch):
    """On a photograph it has no help from labellings that are added up one by one."""
    monkeypatch.setattr(run, "MOST_COMMON", 0)
    alone = dpyseg.reference(tiny.fit, draws=10, chains=24, annealing=80)
    assert alone.log_evidence == pytest.approx(tiny.log_evidence, abs=0.3)


def test_images_that_share_categories_match_brute_force():
    settings = TINY | {"truncation": 2, "detail": 3.0, "category_truncation": 2}
    model, data = MultiImageDPY(kernel=LINE, **settings), painted(halves(1, 2), halves(1, 2))
    exact, found = Posterior(model, data), dpyseg.reference(dpyseg.fit(model, data), draws=120)
    assert found.log_evidence == pytest.approx(exact.log_evidence, abs=0.2)
    counts = {
        key: len({own[z] for labels, own in zip(*key, strict=True) for z in labels})
        for key in exact.log_discrete
    }
    mean = sum(np.exp(x) * counts[key] for key, x in exact.log_discrete.items())
    assert found.quantities["category_count"].draws.mean() == pytest.approx(mean, abs=0.08)


def test_a_hyperparameter_has_its_brute_force_posterior():
    """All the labels are known to be the last, which a large discount makes far likelier."""
    known = [KnownLabels([2] * 3)]
    model = PottsMixture(sticks=PitmanYor(dist.Uniform(0.05, 0.9)), label_terms=known, **TINY)
    found = dpyseg.reference(dpyseg.fit(model, TINY_DATA), draws=150, chains=2, annealing=1)
    grid = np.linspace(0.05, 0.9, 17)[1::2]
    joints = [log_joints(replace(model, sticks=PitmanYor(x)), TINY_DATA)[2, 2, 2] for x in grid]
    mean = np.average(grid, weights=np.exp(joints))
    assert mean > grid.mean() + 0.1
    assert found.draws["region_discount"].mean() == pytest.approx(mean, abs=0.05)
    assert found.log_evidence == pytest.approx(logsumexp(joints, b=1 / len(grid)), abs=0.2)


def test_added_sites_have_their_exact_posterior():
    """Given the labels, the means of the depths are Gaussian."""
    model = poutine.condition(with_depths, {"labels": torch.from_numpy(ONE[0].ravel())})
    found = dpyseg.reference(dpyseg.fit(model, painted(*ONE)), draws=60, chains=2, annealing=1)
    precisions = 1 / 4 + 1 / 5 + np.array([6, 6, 0]) / 0.25
    scores = (
        found.draws["means"].flatten(0, 1).numpy() - [0, 24, 0] / precisions
    ) * precisions**0.5
    assert np.abs(scores.mean(0)).max() < 0.4
    np.testing.assert_allclose(scores.std(0), 1, atol=0.3)


@torch.no_grad()
def test_classes_take_a_users_parameters_along_when_they_trade_depths():
    """The data then has no say, and the two orders are as likely as the sticks make them."""
    settings = TINY | {"truncation": 2, "sticks": PitmanYor(0.0, 3.0)}
    model = PottsMixture(likelihoods={"colour": StudentT()}, **settings)
    chain = sampler_of(model, measured(halves(1, 3)))[1].chain("the fit")
    point, state, firsts = chain.point, chain.state, []
    orders = [state[0].labels, 1 - state[0].labels]
    for _ in range(400):
        point, state = chain.added_steps._swap(point, state, [0], ())
        firsts.append((state[0].labels == orders[0]).all())
    exact = softmax([log_choices(model.sticks, 2, labels) for labels in orders])[0]
    assert abs(exact - 0.5) > 0.15
    assert np.mean(firsts) == pytest.approx(exact, abs=0.08)


def test_the_thesis_layers_have_their_prior_if_the_data_says_nothing():
    model = ThesisDPY(kernel=LINE, truncation=3, sticks=PitmanYor(0.0, 1.0))
    data = blank((1, 3), words=1)
    draws = dpyseg.reference(dpyseg.fit(model, data), draws=300, chains=2, annealing=1).draws
    passed = (draws["layers"] >= draws["thresholds"][..., None]).cumprod(-2).sum(-2)
    assert passed.equal(draws["labels"])
    covariance = LINE.basis(data[0].graph).covariance()
    np.testing.assert_allclose(draws["layers"].reshape(-1, 3).T.cov(), covariance, atol=0.2)
    assert draws["thresholds"].std() == pytest.approx(1, abs=0.15)


def statistics(draws, data):
    """(S, 8). The last two read the data, without which the prior itself would pass."""
    labels, scene = draws["labels"], data[0]
    ends = labels[:, scene.graph.edges]
    own = draws["colour_appearance"][torch.arange(len(labels))[:, None], labels]
    columns = {
        "first threshold": draws["thresholds"][:, 0],
        "first weight": draws["weights"][:, 0, 0],
        "first label": labels[:, 0],
        "regions": torch.tensor([len(z.unique()) for z in labels]),
        "last depth": labels.amax(1),
        "first word": own[:, 0, 0],
        "log likelihood": (own.log() * scene.counts["colour"]).sum((1, 2)),
        "cut contours": (ends[..., 0] != ends[..., 1]).double()
        @ torch.tensor(scene.graph.contours - 0.5),
    }
    return {name: x.double().numpy() for name, x in columns.items()}


def test_simulation_based_calibration():
    """The truth's rank among the draws is uniform. Among the guide's draws it is not."""
    prior = Appearance(1.0, adaptation=0.0)  # so that it does not follow the data
    kernel = SquaredExponential(0.5, rank=3, least_noise=0.1)
    model = replace(TINY_DPY, kernel=kernel, appearance=prior, truncation=4)
    rng, template, ranks = np.random.default_rng(0), outlined(halves(3, 3), words=4, total=2), {}
    for seed in range(REPLICATES):
        simulated = model.simulate(template, seed)
        fit = dpyseg.fit(model, data := simulated.data, steps=5)
        found = dpyseg.reference(fit, draws=20, chains=2, warmup=20, annealing=1, seed=seed)
        truth = statistics({name: x[None] for name, x in simulated.latents.items()}, data)
        chains = {name: x[:, 3::4].flatten(0, 1) for name, x in found.draws.items()}
        for source, draws in (("sampler", chains), ("guide", fit.sample(10, seed))):
            for name, x in statistics(draws, data).items():
                tied = np.isclose(x, truth[name], rtol=0, atol=1e-9)
                rank = ((x < truth[name]) & ~tied).sum() + rng.random() * (1 + tied.sum())
                ranks.setdefault(source, {}).setdefault(name, []).append(rank / (1 + len(x)))
    least = {}
    for source, each in ranks.items():
        # The first test finds a bias, and the second finds draws that are too narrow or too wide.
        folds = {name: (x, np.abs(2 * np.array(x) - 1)) for name, x in each.items()}
        p = {name: [stats.kstest(x, "uniform").pvalue for x in two] for name, two in folds.items()}
        least[source] = np.min([*p.values()]) * 2 * len(p)
        print(source, {name: f"{min(two):.2g}" for name, two in p.items()}, least[source])
    assert least["sampler"] > 0.05 > least["guide"]


def test_chains_begin_far_apart_and_short_ones_do_not_pass(photo_data):
    found = dpyseg.reference(dpyseg.fit(DPY(), photo_data), draws=8, warmup=0)
    assert np.ptp(found.quantities["log_joint"].draws[:, 0]) > 100
    assert found.r_hat > 1.5 and not found.converged and "NOT converged" in repr(found)


def test_r_hat_ignores_the_numbering_of_regions_and_finds_one_stuck_pair():
    data, rng = painted(halves(4, 4)), np.random.default_rng(0)
    structure = fitted_structure(dpyseg.fit(DPY(truncation=4), data, steps=1))
    labels = np.tile(halves(4, 4).ravel(), (4, 200, 1))
    labels[..., 5] = rng.integers(2, size=(4, 200))
    labels[1] = 3 - labels[1]
    mixing, share = pair_mixing({"labels": torch.from_numpy(labels)}, structure, data)
    assert mixing.r_hat < 1.02 and mixing.ess > 400 and share == 0
    labels[3, :, 0] = 2  # no chain ever moves it, and one has it elsewhere
    mixing, share = pair_mixing({"labels": torch.from_numpy(labels)}, structure, data)
    assert mixing.r_hat == np.inf and 0 < share < 0.2
    assert not Mixing.of(np.ones((4, 10))).poor


def test_the_evidence_is_never_reported_below_the_elbo(tiny):
    raised = replace(tiny, fit=replace(tiny.fit, elbo=tiny.log_evidence + 2))
    assert raised.log_evidence == raised.fit.elbo and raised.gap == 0
    assert raised.annealed_evidence == tiny.log_evidence and "Raise annealing" in repr(raised)
    assert raised.evidence_error > 2


def test_an_estimate_that_still_rises_with_the_length_of_its_runs_has_a_wide_error(tiny):
    samples = replace(tiny._samples, short_log_weights=tiny._samples.log_weights - 3)
    rising = replace(tiny, _samples=samples)
    assert rising.evidence_error == pytest.approx(3, abs=0.05)
    assert "Raise annealing" in rising.notes[0]


def test_a_huge_job_is_refused_and_a_bar_counts_every_sweep(tiny, photo_data, capsys):
    with pytest.raises(ValueError, match="GB"):
        dpyseg.reference(dpyseg.fit(DPY(), photo_data), draws=10**6)
    dpyseg.reference(tiny.fit, draws=10, chains=2, progress=True)
    assert "100%" in capsys.readouterr().err.split("\r")[-1]


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_arviz_gets_the_chains_and_agrees_on_them(tiny):
    tree = tiny.to_arviz()
    np.testing.assert_array_equal(tree.posterior["labels"], tiny.draws["labels"])
    assert tree.posterior["weights"].dims == ("chain", "draw", "depth", "basis")
    own = tiny.quantities["log_joint"]
    assert az.rhat(tree, var_names="log_joint")["log_joint"] == pytest.approx(own.r_hat)
    assert az.ess(tree, var_names="log_joint")["log_joint"] == pytest.approx(own.ess)
    assert -3 * np.log(8) * 1.5 < az.loo(tree).elpd < 0
    assert "region_count" in tiny._repr_html_()


def discrete(data):
    DPY(truncation=2)(data)
    pyro.sample(
        "seen", dist.Normal(pyro.sample("coin", dist.Bernoulli(0.5)), 1), obs=torch.ones(())
    )


def nested(data):
    DPY(truncation=2)(data)
    pyro.sample("inner", dist.Uniform(0, pyro.sample("outer", dist.Uniform(1.0, 2.0))))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (discrete, "'coin' is discrete"),
        (nested, "range of 'inner'"),
        (poutine.scale(DPY(truncation=2), 0.5), "'labels' is scaled"),
        (
            poutine.condition(DPY(truncation=2), {"colour_appearance": torch.ones(2, 8) / 8}),
            "'colour_appearance' is conditioned",
        ),
    ],
)
def test_what_the_sampler_does_not_cover_is_refused_by_name(model, reason, tiny):
    with pytest.raises(ValueError, match=reason):
        dpyseg.reference(replace(tiny.fit, model=model))


@pytest.mark.parametrize(
    "wrong", [{"draws": 3}, {"chains": 1}, {"warmup": -1}, {"annealing": 0}, {"seed": 0.5}]
)
def test_bad_settings_are_named(wrong, tiny):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        dpyseg.reference(tiny.fit, **wrong)
    with pytest.raises(TypeError, match="not DPY"):
        dpyseg.reference(TINY_DPY)
