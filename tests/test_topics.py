"""The maths of recursive LDA: the sampler against enumeration, the bound against stock Pyro."""

import itertools
from collections import Counter
from dataclasses import replace

import arviz as az
import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.distributions import Normal
from pyro.infer import SVI, Trace_ELBO, TraceMeanField_ELBO
from pyro.optim import Adam
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln, logsumexp

import dpyseg
from dpyseg.guides import RLDAGuide
from dpyseg.guides.topic_table import TopicTable
from dpyseg.inference import NaturalGradient, TopicELBO
from dpyseg.inference.rlda.gibbs import GibbsSampler
from dpyseg.models import RLDA
from dpyseg.models.rlda import expansions
from dpyseg.preprocessing import Corpus

pytestmark = pytest.mark.filterwarnings("ignore:did not converge")

# Each token is (document, x_L, ..., x_0, w), in the order in which the sampler holds them.
TINY = {
    "one layer": (RLDA((3,), 0.5, 0.3), [(0, 0, 1), (0, 0, 1), (0, 1, 0), (1, 0, 1)]),
    "two layers": (RLDA((2, 2), 0.5, (0.3, 0.6)), [(0, 0, 1, 1), (0, 0, 1, 1), (1, 1, 0, 1)]),
    "three layers": (RLDA((2, 2, 2), 0.7, (0.3, 0.2, 0.5)), [(0, 0, 1, 0, 1), (0, 1, 1, 0, 1)]),
    "uneven layers": (RLDA((3, 2), 0.4, 0.2), [(0, 0, 1, 0), (0, 1, 1, 0)]),
    "two blocks of topics": (RLDA((18,), 0.05, 0.1), [(0, 0, 1), (0, 0, 1)]),
}


def corpus_of(tokens):
    counts = torch.zeros((2,) * len(tokens[0]))
    for token in tokens:
        counts[token] += 1
    return Corpus(counts)


def urn_log_joint(model, tokens, topics):
    """The joint as a product of Polya urn draws, which shares nothing with the sampler."""
    seen, total = Counter(), 0.0

    def draw(urn, ball, prior, kinds):
        chance = (seen[urn, ball] + prior) / (seen[urn] + kinds * prior)
        seen.update([urn, (urn, ball)])
        return np.log(chance)

    for (document, *place, word), z in zip(tokens, zip(*topics, strict=True), strict=True):
        total += draw(("theta", document), z[-1], model.concentration, model.topics[-1])
        for layer, beta in enumerate(model.smoothings):
            symbol, kinds = (z[layer - 1], model.topics[layer - 1]) if layer else (word, 2)
            total += draw((layer, z[layer]), (place[-1 - layer], symbol), beta, 2 * kinds)
    return total


def all_states(model, tokens):
    layers = (itertools.product(range(count), repeat=len(tokens)) for count in model.topics)
    return list(itertools.product(*layers))


@pytest.mark.parametrize("case", TINY)
def test_the_sampler_visits_states_as_often_as_enumeration_says(case):
    model, tokens = TINY[case]
    states = all_states(model, tokens)
    exact = np.array([urn_log_joint(model, tokens, state) for state in states])
    exact = np.exp(exact - logsumexp(exact))
    sampler, visits, sweeps = GibbsSampler(model, corpus_of(tokens)), Counter(), 12_000
    for _ in range(sweeps):
        sampler.sweep()
        visits[tuple(tuple(layer.tolist()) for layer in sampler.topics)] += 1
    distance = np.abs([visits[state] / sweeps for state in states] - exact).sum() / 2
    noise = np.sqrt(exact / (2 * np.pi * sweeps)).sum()  # that of independent draws
    assert distance < 2 * noise < np.abs(exact - 1 / len(states)).sum() / 2


@pytest.mark.parametrize("case", TINY)
def test_each_conditional_is_the_ratio_of_joints(case):
    model, tokens = TINY[case]
    sampler = GibbsSampler(model, corpus_of(tokens))
    for _ in range(5):
        assert sampler.sweep() == pytest.approx(urn_log_joint(model, tokens, sampler.topics))
        for layer, token in itertools.product(range(len(model.topics)), range(len(tokens))):
            conditional, joints = sampler.conditional(layer, token), []
            for topic in range(model.topics[layer]):
                sampler.topics[layer][token] = topic
                joints.append(urn_log_joint(model, tokens, sampler.topics))
                assert sampler.log_joint() == pytest.approx(joints[-1])
            assert conditional == pytest.approx(np.exp(joints - logsumexp(joints)), rel=1e-5)


@pytest.mark.parametrize("case", ["one layer", "two layers", "three layers"])
def test_the_elbo_lies_between_the_mean_field_bound_and_the_evidence(case):
    model, tokens = TINY[case]
    corpus = corpus_of(tokens)
    counts = corpus.counts.flatten(1).numpy()
    orders = (gammaln(counts.sum(1) + 1) - gammaln(counts + 1).sum(1)).sum()
    evidence = orders + logsumexp(
        [urn_log_joint(model, tokens, s) for s in all_states(model, tokens)]
    )
    fit = dpyseg.fit(model, corpus)
    stock = TraceMeanField_ELBO(num_particles=4000, vectorize_particles=True, max_plate_nesting=1)
    assert fit.history[-1] < -stock.loss(fit.model, fit.guide, corpus) < evidence


def test_expected_counts_match_a_sum_over_every_path():
    bottom, middle, top = torch.rand(3, 2, 5), torch.rand(4, 3, 3), torch.rand(2, 2, 4)
    theta, counts = torch.rand(6, 2), torch.randint(4, (6, 2, 3, 2, 5)).float()
    paths = torch.einsum("dc,czb,bya,axw->dzyxwcba", theta, top, middle, bottom)
    tokens = paths * (counts / paths.sum((-1, -2, -3)))[..., None, None, None]
    table = TopicTable([layer.flatten(1) for layer in (bottom, middle, top)])
    found = table.statistics(counts.flatten(1), theta) + table.activations(counts.flatten(1), theta)
    for own, kept in zip(found, ("axw", "bya", "czb", "dzya", "dzb", "dc"), strict=True):
        expected = torch.einsum(f"dzyxwcba->{kept}", tokens)
        torch.testing.assert_close(own.flatten(), expected.flatten())


@pytest.fixture(scope="module")
def planted():
    """Four bottom topics, of two cells and words each, and three arrangements of them."""
    bottom, top = torch.full((4, 4, 4), 0.002), torch.full((3, 4, 4), 0.002)
    for topic in range(4):
        bottom[topic, topic, topic] = bottom[topic, (topic + 1) % 4, topic] = 0.5
    for topic, arrangement in enumerate([(0, 1, 2, 3), (1, 2, 3, 0), (3, 3, 0, 1)]):
        top[topic, range(4), arrangement] = 0.25
    layers = [x.flatten(1) / x.flatten(1).sum(1, keepdim=True) for x in (bottom, top)]
    model = RLDA((4, 3), concentration=0.2)
    truth = poutine.condition(model, {"topics0": layers[0], "topics1": layers[1]})
    torch.manual_seed(0)
    trace = poutine.trace(poutine.uncondition(model)).get_trace(Corpus(torch.ones(1, 4, 4, 4)))
    assert trace.nodes["positions1"]["value"].sum(-1) == pytest.approx(1, abs=1e-5)
    tokens = poutine.trace(truth).get_trace(Corpus(torch.ones(300, 4, 4, 4))).nodes["tokens"]
    return model, Corpus(tokens["fn"].sample()), layers


def errors(params, layers):
    """The worst total variation from a planted topic to its match, for each layer."""
    found = [params[f"topics{n}.concentration"] for n in range(2)]
    worst = []
    found = expansions([x / x.sum(1, keepdim=True) for x in found])
    for own, truth in zip(found, expansions(layers), strict=True):
        distances = torch.cdist(own, truth, p=1).numpy() / 2
        worst.append(distances[linear_sum_assignment(distances)].max())
    return worst


def test_svi_recovers_planted_topics(planted):
    model, corpus, layers = planted
    fit = max((dpyseg.fit(model, corpus, seed=seed) for seed in range(3)), key=lambda f: f.elbo)
    assert fit.converged
    assert max(errors(fit.params, layers)) < 0.06
    assert fit.positions[1] == pytest.approx(0.25, abs=0.03)


def test_gibbs_recovers_planted_topics(planted):
    model, corpus, layers = planted
    chains = [dpyseg.gibbs(model, corpus, 400, seed=seed) for seed in range(3)]
    assert max(errors(max(chains, key=lambda c: c.log_joint[-1]).params, layers)) < 0.06


def test_minibatches_reach_the_same_topics(planted):
    model, corpus, layers = planted
    fit = dpyseg.fit(model, Corpus(corpus.counts.repeat(10, 1, 1, 1)))
    assert len(set(np.round(fit.history[-5:]))) > 1
    assert errors(fit.params, layers)[1] < 0.06


def test_the_reported_elbo_is_the_stock_one_and_minibatches_add_up_to_it(planted):
    model, corpus, _ = planted
    fit = dpyseg.fit(model, corpus)
    stock = -Trace_ELBO(num_particles=50).loss(fit.model, fit.guide, corpus)
    assert fit.elbo == pytest.approx(stock, abs=40)
    assert sum(fit.terms.values()) == pytest.approx(fit.elbo)
    whole = TopicELBO().loss(fit.model, fit.guide, corpus)
    parts = [TopicELBO().loss(fit.model, fit.guide, batch) for batch in corpus.batches(100)]
    assert np.mean(parts) == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("loss", [Trace_ELBO, TraceMeanField_ELBO, TopicELBO, "natural"])
def test_the_pair_trains_by_hand_on_minibatches(planted, loss):
    model, corpus, _ = planted
    guide, natural = RLDAGuide(model), NaturalGradient()
    pieces = (natural, TopicELBO(natural)) if loss == "natural" else (Adam({"lr": 0.1}), loss())
    svi, before = SVI(model, guide, *pieces), TopicELBO().loss(model, guide, corpus)
    for _ in range(150):
        svi.step(corpus.batch(torch.randperm(300)[:50]))
    assert TopicELBO().loss(model, guide, corpus) < 0.6 * before


def test_a_conditioned_layer_is_held(planted):
    model, corpus, layers = planted
    fit = dpyseg.fit(poutine.condition(model, {"topics0": layers[0]}), corpus)
    assert list(fit.params) == ["topics1.concentration"] and not fit.notes
    assert errors(fit.params | {"topics0.concentration": layers[0]}, layers)[1] < 0.06


def test_what_a_user_adds_is_not_ignored(planted):
    model, corpus, _ = planted

    def wary(corpus):
        values = model(corpus)
        pyro.factor("few first words", -1e5 * values["topics0"][:, 0].sum())
        pyro.sample("extra", Normal(0.0, 1.0))

    with pytest.warns(dpyseg.FitWarning, match="stock"):
        fit = dpyseg.fit(wary, corpus, steps=100)
    assert fit.topics[0][:, 0, 0].max() < 0.05 < dpyseg.fit(model, corpus).topics[0][:, 0, 0].max()
    with pytest.raises(ValueError, match="added site"):
        TopicELBO().loss(wary, RLDAGuide(wary), corpus)
    with pytest.raises(ValueError, match="Gibbs"):
        dpyseg.gibbs(wary, corpus)


def test_a_fit_compares_saves_and_exports(planted, tmp_path):
    model, corpus, _ = planted
    fits = {"right": dpyseg.fit(model, corpus), "flat": dpyseg.fit(RLDA(1), corpus)}
    for held_out in (None, "tokens"):
        assert dpyseg.compare(fits, seeds=1, held_out=held_out)[0].name == "right"
    with pytest.raises(ValueError, match="counts of 'tokens' differ"):
        dpyseg.compare(fits | {"part": dpyseg.fit(model, corpus.select(slice(50)))})
    fits["right"].save(tmp_path / "fit.npz")
    loaded = dpyseg.load(tmp_path / "fit.npz")
    assert (loaded.mixtures() == fits["right"].mixtures()).all()
    assert loaded.perplexity(corpus) < fits["flat"].perplexity(corpus)
    assert loaded.diagnose()["convergence"].status == "ok"
    exported = loaded.to_arviz(draws=4)
    assert exported.posterior["mixtures"].dims == ("chain", "draw", "document", "topic1")
    assert exported.log_likelihood["counts"].shape == (1, 4, 256)
    assert (exported.predictions["tokens"].sum(("position1", "position0", "word")) == 64).all()


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_arviz_ranks_and_checks_topic_models_without_arguments(planted):
    model, corpus, _ = planted
    models = {"right": model, "flat": RLDA(1)}
    exported = {name: dpyseg.fit(own, corpus).to_arviz(30) for name, own in models.items()}
    table = az.compare(exported)
    assert table.loc["flat", "elpd_diff"] < -5 * table.loc["flat", "dse"]
    pits = {name: az.loo_pit(own)["counts"].values for name, own in exported.items()}
    extreme = {name: np.mean(abs(pit - 0.5) > 0.45) for name, pit in pits.items()}
    assert extreme["right"] < 0.2 < 0.3 < extreme["flat"]


def test_bad_declarations_name_their_cause(photo_data):
    for make, message in [
        (lambda: RLDA(()), "each layer"),
        (lambda: RLDA((4, 0)), "topics must be"),
        (lambda: Corpus(np.full((2, 3), 0.5)), "whole numbers"),
        (lambda: dpyseg.fit(RLDA((2, 2)), Corpus(np.ones((2, 3, 4)))), "position axes"),
        (lambda: dpyseg.fit(RLDA(), photo_data), "takes a Corpus"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            make()


def test_a_fit_that_is_stuck_on_like_topics_is_flagged(planted):
    model, corpus, layers = planted
    flat = {f"topics{n}.concentration": torch.ones_like(layer) for n, layer in enumerate(layers)}
    stuck, good = dpyseg.fit(model, corpus, init=flat), dpyseg.fit(model, corpus)
    smooth = dpyseg.fit(replace(model, smoothing=1e4), corpus)
    assert good.diagnose().ok
    for fit, advice in ((stuck, ("set", "init")), (smooth, ("lower", "smoothing"))):
        finding = fit.diagnose()["topics"]
        assert (finding.status, finding.direction, finding.setting) == ("problem", *advice)
        assert good.perplexity(corpus) < 0.9 * fit.perplexity(corpus)
