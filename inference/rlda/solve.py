"""Fitting a topic model to a corpus, and measuring its ELBO."""

from collections.abc import Mapping
from statistics import fmean

import numpy as np
import torch
from pyro.distributions import Dirichlet
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch import Tensor

from dpyseg.guides import RLDAGuide
from dpyseg.guides.base import prior_concentration
from dpyseg.guides.topic_table import TopicTable
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.bounds.terms import dirichlet_kl
from dpyseg.inference.options import Options
from dpyseg.inference.pairing import pair
from dpyseg.inference.record import Fit
from dpyseg.inference.rlda.elbo import TopicELBO, topic_fallback_reasons, topics_kl
from dpyseg.inference.rlda.svi import (
    SHARP_TOPICS,
    TopicRun,
    TopicSchedule,
    batch_size,
    initial_topics,
)
from dpyseg.models.distributions import log_multinomial_coefficient
from dpyseg.models.tracing.structure import Program, Site
from dpyseg.preprocessing.corpus import Corpus

STEPS = 300
REPEATS = 4


def solve_topics[FitT: Fit](
    record: type[FitT], model: Program, corpus: Corpus, options: Options
) -> FitT:
    model, guide = pair(model, options.guide or RLDAGuide, corpus.batch(slice(2)))
    run = optimise_topics(model, guide, corpus, options, SHARP_TOPICS)
    elbos, terms = _measure(run)
    return record._of_runs(run, [run], options, elbos.tolist(), terms=terms)


def optimise_topics(
    model: Program, guide: RLDAGuide, corpus: Corpus, options: Options, schedule: TopicSchedule
) -> TopicRun:
    structure = guide.structure(corpus.batch(slice(2)))
    init = guide.initial if options.init is None else options.init
    if not isinstance(init, Mapping):
        raise ValueError("init for a topic model must be the params of a fit or of a Gibbs chain")
    rng = np.random.default_rng(options.seed)
    init = init or initial_topics(structure, corpus, schedule, rng)
    for site in structure.layers:
        given = init.get(f"{site.name}.concentration")
        if given is not None and given.shape != site.value.shape:
            raise ValueError(f"init needs {site.name!r} of shape {tuple(site.value.shape)}")
    reasons, steps = topic_fallback_reasons(structure, guide), options.steps or STEPS
    # Analytic KL terms cut the noise, but are right only if no prior depends on an added site.
    stock = Trace_ELBO() if any(not s.observed for s in structure.others) else TraceMeanField_ELBO()
    adam = {"lr": 0.1, "lrd": 0.1 ** (1 / steps), "clip_norm": 1e9}
    natural = None if reasons else NaturalGradient(step_size=1)
    optim, loss = options.optimiser_and_loss(TopicELBO, stock, adam, natural)
    parts = model, guide.starting_at(init), corpus, optim, loss
    run = TopicRun(*parts, options.tolerance, options.callback, schedule=schedule)
    run.fallback = options.fallback("ELBO", reasons)
    run.advance(steps)
    return run


@torch.no_grad()
def _measure(run: TopicRun) -> tuple[np.ndarray, dict[str, float]]:
    """Estimates of the stock ELBO of the pair on the whole corpus, and their terms."""
    model, guide, corpus = run.model, run.guide, run.data
    batches = corpus.batches(4 * batch_size(corpus))
    with run.scope():
        structure = guide.structure(corpus.batch(slice(2)))
        if topic_fallback_reasons(structure, guide):
            losses = [
                [Trace_ELBO().loss(model, guide, b) * len(b) / len(corpus) for _ in range(REPEATS)]
                for b in batches
            ]
            return -np.sum(losses, 0), {}

        def topics(site: Site) -> Tensor:
            return site.value if site.observed else Dirichlet(guide.concentration(site)).sample()

        likelihoods, mixtures_kl, table = np.zeros(REPEATS), 0.0, guide.table(structure)
        drawn = [TopicTable([*map(topics, structure.layers)]) for _ in range(REPEATS)]
        for batch in batches:
            own, documents = guide.structure(batch), batch.counts.flatten(1)
            mixtures = guide.mixtures(own, table, batch)
            mixtures_kl += dirichlet_kl(mixtures, prior_concentration(own.mixtures)).item()
            likelihoods += log_multinomial_coefficient(documents).sum().item()
            likelihoods += [
                each.log_evidence(documents, Dirichlet(mixtures).sample()).item() for each in drawn
            ]
        costs = {"mixtures": -mixtures_kl, "topics": -topics_kl(structure, guide).item()}
    return likelihoods + sum(costs.values()), {"likelihood": fmean(likelihoods), **costs}
