"""Fitting a topic model to a corpus, and measuring its ELBO."""

import math
from collections.abc import Mapping
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from pyro.distributions import Dirichlet
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from pyro.optim import ClippedAdam

from dpyseg.guides import RLDAGuide
from dpyseg.guides.family import prior_concentration
from dpyseg.guides.topic_table import TopicTable
from dpyseg.inference.natural_gradient import NaturalGradient
from dpyseg.inference.options import Options
from dpyseg.inference.pieces import dirichlet_kl
from dpyseg.inference.summary import Summary
from dpyseg.inference.topic_elbo import TopicELBO, topic_objections, topics_kl
from dpyseg.inference.topic_run import BOLD, Pace, TopicRun, batch_size, initial_topics
from dpyseg.models.distributions import log_multinomial_coefficient
from dpyseg.models.structure import Program
from dpyseg.models.topic_reading import TopicStructure
from dpyseg.preprocessing.corpus import Corpus

STEPS = 300
REPEATS = 4


def optimise_topics(
    model: Program, guide: RLDAGuide, corpus: Corpus, options: Options, pace: Pace = BOLD
) -> tuple[TopicRun, list[str]]:
    """The run, and why it fell back to a stock ELBO, if it did."""
    structure = guide.structure(corpus.batch(slice(2)))
    init = guide.initial if options.init is None else options.init
    if not isinstance(init, Mapping):
        raise ValueError("init for a topic model must be the params of a fit or of a Gibbs chain")
    init = init or initial_topics(structure, corpus, pace, np.random.default_rng(options.seed))
    for site in structure.layers:
        given = init.get(f"{site.name}.concentration")
        if given is not None and given.shape != site.value.shape:
            raise ValueError(f"init needs {site.name!r} of shape {tuple(site.value.shape)}")
    reasons, steps = topic_objections(structure, guide), options.steps or STEPS
    optim: Any = options.optim or getattr(options.loss, "optim", None)
    if optim is None and options.loss is None and not reasons:
        optim = NaturalGradient(step_size=1)
    loss = options.loss
    if loss is None:
        loss = TopicELBO(optim) if isinstance(optim, NaturalGradient) else _stock_elbo(structure)
    optim = optim or ClippedAdam({"lr": 0.1, "lrd": 0.1 ** (1 / steps), "clip_norm": 1e9})
    guide = guide.starting_at(init)
    run = TopicRun(
        model, guide, corpus, optim, loss, options.tolerance, options.callback, pace=pace
    )
    run.advance(steps)
    return run, reasons if options.loss is None else []


def _stock_elbo(structure: TopicStructure) -> Trace_ELBO:
    """Analytic KL terms cut the noise, but are right only if no prior depends on an added site."""
    return Trace_ELBO() if any(not s.observed for s in structure.others) else TraceMeanField_ELBO()


@torch.no_grad()
def summarise_topics(run: TopicRun) -> Summary:
    """The ELBO of the declared pair on the whole corpus, as a stock ELBO would estimate it."""
    model, guide, corpus = run.model, run.guide, run.data
    assert isinstance(guide, RLDAGuide)
    batches = corpus.batches(4 * batch_size(corpus))
    with run.scope():
        if topic_objections(guide.structure(corpus.batch(slice(2))), guide):
            losses = [
                [Trace_ELBO().loss(model, guide, b) * len(b) / len(corpus) for _ in range(REPEATS)]
                for b in batches
            ]
            return _summary(-np.sum(losses, 0), {})
        likelihoods, mixtures_kl = np.zeros(REPEATS), 0.0
        structure = guide.structure(corpus.batch(slice(2)))
        table = guide.table(structure)
        drawn = [
            TopicTable(
                [
                    site.value if site.observed else Dirichlet(guide.concentration(site)).sample()
                    for site in structure.layers
                ]
            )
            for _ in range(REPEATS)
        ]
        for batch in batches:
            own, documents = guide.structure(batch), batch.counts.flatten(1)
            mixtures = guide.mixtures(own, table, batch)
            mixtures_kl += dirichlet_kl(mixtures, prior_concentration(own.mixtures)).item()
            likelihoods += log_multinomial_coefficient(documents).sum().item()
            likelihoods += [
                each.log_evidence(documents, Dirichlet(mixtures).sample()).item() for each in drawn
            ]
        costs = {"mixtures": -mixtures_kl, "topics": -topics_kl(structure, guide).item()}
    terms = {"likelihood": fmean(likelihoods), **costs}
    return _summary(likelihoods + sum(costs.values()), terms)


def _summary(elbos: np.ndarray, terms: dict[str, float]) -> Summary:
    return Summary(fmean(elbos), stdev(elbos.tolist()) / math.sqrt(REPEATS), terms, [], [])
