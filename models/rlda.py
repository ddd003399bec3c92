"""Recursive LDA (Karayev, Fritz, Fidler and Darrell 2011)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions import Dirichlet, constraints
from pyro.distributions.util import broadcast_shape
from torch import Tensor

from dpyseg.models.base import Simulation, Values
from dpyseg.models.distributions import LazyDistribution, draw_counts, log_multinomial_coefficient
from dpyseg.models.isolation import isolated
from dpyseg.preprocessing.checks import check_count, check_positive, make_plain
from dpyseg.preprocessing.corpus import Corpus, check_corpus
from dpyseg.preprocessing.exclusion import public

MAX_TOPICS = 4096
MAX_TABLE = 2**25  # top topics times the counts in a document


def expansions(layers: Sequence[Tensor]) -> list[Tensor]:
    """Each layer's topics as distributions over (x_l, ..., x_0, w), with lower topics summed out.

    Layer l is (..., T_l, X_l T_l-1), and the first is (..., T_0, X_0 V).
    """
    expanded = [layers[0]]
    for layer in layers[1:]:
        below = expanded[-1]
        rows = layer.unflatten(-1, (-1, below.shape[-2])).flatten(-3, -2)
        expanded.append((rows @ below).unflatten(-2, (layer.shape[-2], -1)).flatten(-2))
    return expanded


def documents_plate(corpus: Corpus) -> pyro.plate:
    """The plate of documents, which scales a minibatch up to its corpus."""
    rows = torch.arange(len(corpus), device=corpus.counts.device)
    return pyro.plate("documents", corpus.size, subsample=rows, dim=-1)


class Tokens(LazyDistribution):
    """A document's counts of (x_L, ..., x_0, w): multinomial, once its topics are summed out."""

    def __init__(self, mixtures: Tensor, layers: Sequence[Tensor], counts: Tensor) -> None:
        self.mixtures, self.layers, self.totals = mixtures, layers, counts.flatten(1).sum(1)
        batch = broadcast_shape(mixtures.shape[:-1], *((*x.shape[:-2], 1) for x in layers))
        super().__init__(batch, counts.shape[1:])

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.nonnegative_integer, self.event_dim)

    @property
    def probs(self) -> Tensor:
        return self.mixtures @ expansions(self.layers)[-1]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size((*sample_shape, *self.batch_shape, self.event_shape.numel()))
        return draw_counts(self.totals, self.probs, shape).unflatten(-1, self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        counts = value.flatten(-self.event_dim)
        words = (counts * self.probs.clamp(min=1e-37).log()).sum(-1)
        return words + log_multinomial_coefficient(counts).to(words.dtype)


@dataclass(frozen=True)
class RLDA:
    """Layers of topics, each a distribution over positions and the topics of the layer below.

    With two layers, a token of document d comes from::

        theta_d ~ Dirichlet(alpha)           phi_l[t] ~ Dirichlet(beta_l)
        z_1     ~ theta_d
        x_1     ~ chi_1[z_1]                 z_0      ~ phi_1[z_1, x_1]
        x_0     ~ chi_0[z_0]                 w        ~ phi_0[z_0, x_0]

    Each phi is one distribution over (position, symbol), and chi is its sum over symbols. One
    layer is LDA. If the corpus has more position axes than there are layers, the top layer's
    position takes in all that are left.

    The sites are ``topics0`` (T_0, X_0 V), ``topics1`` (T_1, X_1 T_0) and so on, ``mixtures``
    (D, T_L), and the observed ``tokens``. ``positions0`` (T_0, X_0) and so on record chi.
    """

    topics: tuple[int, ...] = (128, 128)  #: their number in each layer, from the bottom up
    concentration: float = 1.0  #: alpha, for each top topic
    smoothing: float | tuple[float, ...] = 0.1  #: beta, for all layers or for each

    def __post_init__(self) -> None:
        topics = (self.topics,) if isinstance(self.topics, Integral) else tuple(self.topics)
        object.__setattr__(self, "topics", topics)
        if isinstance(self.smoothing, Sequence | np.ndarray):
            object.__setattr__(self, "smoothing", tuple(self.smoothing))
        make_plain(self)
        if not topics or len(self.smoothings) != len(topics):
            raise ValueError("topics needs a number for each layer, and smoothing one or as many")
        check_positive("concentration", self.concentration)
        for count, smoothing in zip(topics, self.smoothings, strict=True):
            check_count("topics", count, MAX_TOPICS)
            check_positive("smoothing", smoothing)

    @property
    def smoothings(self) -> tuple[float, ...]:
        own = self.smoothing
        return own if isinstance(own, tuple) else (own,) * len(self.topics)

    def shapes(self, corpus: Corpus) -> list[tuple[int, int, int]]:
        """Each layer's topics, positions and symbols, from the bottom up."""
        check_corpus(corpus)
        words, *axes = reversed(corpus.counts.shape[1:])
        top = len(self.topics) - 1
        if top >= max(len(axes), 1):
            raise ValueError(
                f"{top + 1} layers need as many position axes, and the corpus has {len(axes)}: "
                "give DenseSIFT one of its groups for each layer above the first"
            )
        positions = [*axes[:top], math.prod(axes[top:])]
        shapes = list(zip(self.topics, positions, (words, *self.topics), strict=False))
        if max(self.topics[-1] * corpus.counts[0].numel(), *map(math.prod, shapes)) > MAX_TABLE:
            raise ValueError(f"a layer would have over {MAX_TABLE:,} entries: use fewer topics")
        return shapes

    def __call__(self, corpus: Corpus) -> Values:
        values: Values = {}
        for number, (topics, positions, symbols) in enumerate(self.shapes(corpus)):
            beta = corpus.counts.new_full((positions * symbols,), self.smoothings[number])
            with pyro.plate(f"layer{number}", topics, dim=-1):
                values[f"topics{number}"] = phi = pyro.sample(f"topics{number}", Dirichlet(beta))
                chi = phi.unflatten(-1, (positions, symbols)).sum(-1)
                pyro.deterministic(f"positions{number}", chi, event_dim=1)
        layers = list(values.values())
        alpha = corpus.counts.new_full((self.topics[-1],), self.concentration)
        with documents_plate(corpus):
            values["mixtures"] = mixtures = pyro.sample("mixtures", Dirichlet(alpha))
            pyro.sample("tokens", Tokens(mixtures, layers, corpus.counts), obs=corpus.counts)
        return values

    @public
    def simulate(self, corpus: Corpus, seed: int = 0) -> Simulation:
        """Run forward: draw topics, and documents as long as those of `corpus`."""
        with isolated(seed), torch.no_grad():
            sites: Any = poutine.trace(poutine.uncondition(self)).get_trace(corpus).nodes
        drawn = replace(corpus, counts=sites["tokens"]["value"])
        return Simulation(drawn, sites["_RETURN"]["value"])
