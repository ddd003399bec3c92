"""SVI on minibatches of a corpus: of a whole topic model, or of one layer after another."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpyseg.guides import RLDAGuide
from dpyseg.guides.base import prior_concentration
from dpyseg.guides.topic_table import TopicTable, geometric_mean
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.rlda.elbo import TopicELBO, topics_kl
from dpyseg.inference.rlda.starts import clustered_topics
from dpyseg.inference.run import Run
from dpyseg.models.rlda import RLDA
from dpyseg.models.tracing.rlda import TopicStructure
from dpyseg.preprocessing.corpus import Corpus

BATCH_COUNTS = 2**17  # entries in a minibatch, unless that is too few documents
LEAST_BATCH = 256
FORGETTING = 0.55
CHECK_EVERY = 20
ITERATIONS = 4  # of the fixed point, for activations; more make no better features
WARM_STEPS = 10  # of each lower layer alone, before a joint fit
STAGE_COUNTS = 2**24  # entries of the corpus on which a lower layer is fitted alone


class TopicSchedule(NamedTuple):
    sharpness: float  #: the power to which the first topics are raised
    delay: float  #: step t has the size min(1, ((t + 2) / delay) ** -FORGETTING)


#: The ELBO is highest where topics hold a few words each, and this schedule gets there soonest.
SHARP_TOPICS = TopicSchedule(6, 30)
#: Broad topics make better features, and this schedule keeps them so for longer.
BROAD_TOPICS = TopicSchedule(1, 1)


def batch_size(corpus: Corpus, topics: int = 0) -> int:
    return max(BATCH_COUNTS // corpus.counts[0].numel(), LEAST_BATCH, topics)


class TopicRun(Run):
    """Each step takes a random minibatch.

    With natural gradients, the run has converged once twenty steps gain less than `tolerance`
    nats a token on a fixed batch, and no more than the twenty before.
    """

    data: Corpus
    guide: RLDAGuide

    def __init__(self, *arguments: Any, schedule: TopicSchedule, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.tolerance *= self.data.counts.sum().item() / self.data.size
        self._schedule = schedule
        with self.scope():
            top = len(self.guide.structure(self.data.batch(slice(1))).layers[-1].value)
        self._size = batch_size(self.data, top)
        self._watched, self._level, self._gain = self._random_batch(), -math.inf, math.inf
        self._full_step = getattr(self.optim, "step_size", None)

    def topics(self) -> list[Tensor]:
        """The Dirichlet parameters of each layer, from the bottom up."""
        with self.scope():
            layers = self.guide.structure(self._watched).layers
            return [self.guide.concentration(site).detach() for site in layers]

    def _random_batch(self) -> Corpus:
        if len(self.data) <= self._size:
            return self.data
        return self.data.batch(torch.randperm(len(self.data))[: self._size])

    def _next_batch(self) -> Corpus:
        if isinstance(self.optim, NaturalGradient) and len(self.data) > self._size:
            age = max((len(self.history) + 2) / self._schedule.delay, 1)
            self.optim.step_size = self._full_step * age**-FORGETTING
        return self._random_batch()

    def _watch_plateau(self) -> None:
        if len(self.history) % CHECK_EVERY == 0:
            level = -TopicELBO().loss(self.model, self.guide, self._watched)
            with torch.no_grad():
                level += topics_kl(self.guide.structure(self._watched), self.guide).item()
            gain = level - self._level
            # Topics that are all alike gain little at first too, but ever more.
            self.converged = gain < self.tolerance and gain <= max(self._gain, 0) < math.inf
            self._level, self._gain = level, gain


def feed_forward(
    models: Sequence[RLDA],
    corpus: Corpus,
    steps: Sequence[int],
    schedule: TopicSchedule,
    rng: np.random.Generator,
) -> list[Tensor]:
    """FLDA: each one-layer model is fitted to the activations of the one below.

    Returns each layer's Dirichlet parameters, which have the shapes of a joint model's.
    """
    found: list[Tensor] = []
    stages = _stages(models, corpus, found, rng)
    for model, stage, count in zip(models, stages, steps, strict=False):
        counts = clustered_topics(stage, model.topics[0], schedule.sharpness, rng)
        start = {"topics0.concentration": model.smoothings[0] + counts}
        guide = RLDAGuide(model).starting_at(start)
        optim = NaturalGradient(step_size=1)
        run = TopicRun(model, guide, stage, optim, TopicELBO(optim), 1e-3, schedule=schedule)
        run.advance(count)
        found += run.topics()
    return found


def fed_forward(counts: Tensor, table: TopicTable, alpha: float) -> Tensor:
    """From (..., positions, symbols) counts to the (..., T) activations of one layer of topics."""
    parts = counts.reshape(-1, counts.shape[-2:].numel()).split(2048)
    active = torch.cat([table.top_counts(part, alpha, ITERATIONS) for part in parts])
    return active.view(*counts.shape[:-2], -1)


def _stages(
    models: Sequence[RLDA], corpus: Corpus, found: list[Tensor], rng: np.random.Generator
) -> Iterator[Corpus]:
    """The corpus of each layer. All the layers below must be in `found` before it is asked for."""
    for number in range(len(models)):
        top = number == len(models) - 1
        wanted = len(corpus) if top else max(STAGE_COUNTS // corpus.counts[0].numel(), 1)
        counts = corpus.counts if top else corpus.counts[rng.permutation(len(corpus))[:wanted]]
        share = len(corpus) / len(counts)
        for model, layer in zip(models, found, strict=False):
            counts = fed_forward(counts, TopicTable([geometric_mean(layer)]), model.concentration)
        if found:  # rounding at random keeps each count's expectation
            counts = (counts + torch.rand_like(counts)).floor()
        counts = counts if top else counts.reshape(-1, *counts.shape[-2:])
        yield Corpus(counts, total=round(share * len(counts)))


def initial_topics(
    structure: TopicStructure, corpus: Corpus, schedule: TopicSchedule, rng: np.random.Generator
) -> Mapping[str, Tensor]:
    """The parameters of a short feed-forward fit, whose top layer is only clustered."""

    def strength(site: Any) -> float:
        return prior_concentration(site).mean().item()

    alpha = strength(structure.mixtures)
    models = [RLDA((len(s.value),), alpha, strength(s)) for s in structure.layers]
    steps = [WARM_STEPS] * (len(models) - 1) + [0]
    pairs = zip(structure.layers, feed_forward(models, corpus, steps, schedule, rng), strict=True)
    return {f"{site.name}.concentration": value for site, value in pairs}
