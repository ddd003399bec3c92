"""Reading a topic model from its trace, as `reading.py` does a segmentation model."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from pyro.distributions import Dirichlet

from dpyseg.models.rlda import RLDA, Tokens
from dpyseg.models.tracing.structure import Program, Site, trace_sites
from dpyseg.preprocessing.corpus import Corpus, check_corpus


@dataclass(frozen=True, eq=False)
class TopicStructure:
    layers: list[Site]  #: from the bottom up; one that is observed is held as it is
    mixtures: Site
    tokens: Site
    others: list[Site]  #: sites that play no known part
    #: Why the closed-form bound would not be this model's. Empty if it is.
    fallback_reasons: list[str]


def topics_of(model: Program, corpus: Corpus) -> TopicStructure | None:
    """None if the model does not observe `Tokens` through sites of its own."""
    check_corpus(corpus)
    if type(model) is RLDA:
        model.shapes(corpus)  # its refusals read better from outside a trace
        return _declared(model, corpus.counts.shape[1:], corpus.counts.device)
    return _read(model, corpus)


@lru_cache(maxsize=4)
def _declared(model: RLDA, shape: torch.Size, device: torch.device) -> TopicStructure | None:
    """A declaration treats all documents alike, so one of them shows all there is to read."""
    return _read(model, Corpus(torch.zeros(1, *shape, device=device)))


def _read(model: Program, corpus: Corpus) -> TopicStructure | None:
    sites, params = trace_sites(model, corpus, seed=0)
    by_value = {id(site.value): site for site in sites.values()}
    tokens = next((s for s in sites.values() if type(s.prior) is Tokens and s.observed), None)
    sources = [*tokens.prior.layers, tokens.prior.mixtures] if tokens else []
    if tokens is None or not all(id(value) in by_value for value in sources):
        return None
    *layers, mixtures = known = [by_value[id(value)] for value in sources]
    others = [site for site in sites.values() if site not in (*known, tokens)]
    fallback_reasons = [f"the model has the added site {site.name!r}" for site in others]
    for site in (*known, tokens):
        expected = 1.0 if site in layers else corpus.size / len(corpus)
        if not math.isclose(site.scale, expected, rel_tol=1e-6):
            fallback_reasons.append(f"{site.name!r} is scaled or masked")
    fallback_reasons += [
        f"the prior of {site.name!r} is not a Dirichlet"
        for site in known
        if type(site.prior) is not Dirichlet
    ]
    if not fallback_reasons and type(model) is not RLDA:
        again = trace_sites(model, corpus, seed=1)[0]
        fallback_reasons += [
            f"the prior of {site.name!r} depends on another site"
            for site in known
            if not torch.equal(site.prior.concentration, again[site.name].prior.concentration)
        ]
    if params:
        fallback_reasons.append("the model has parameters")
    if mixtures.observed or tokens.value is not corpus.counts:
        fallback_reasons.append("the documents are conditioned on other values")
    return TopicStructure(layers, mixtures, tokens, others, fallback_reasons)
