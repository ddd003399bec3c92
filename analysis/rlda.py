"""What a fitted topic model says of documents, and checks on it."""

from collections.abc import Iterable, Sequence

import torch
from pyro.distributions import Dirichlet
from torch import Tensor

from dpyseg.analysis.diagnosis import restarts_finding, stopping_finding, terms_finding
from dpyseg.analysis.findings import Advice, Diagnosis, Finding
from dpyseg.analysis.pointwise import Pointwise, Summary
from dpyseg.analysis.predictive import Replay, observations
from dpyseg.guides import RLDAGuide
from dpyseg.guides.base import dirichlet_mean, prior_concentration
from dpyseg.guides.topic_table import TopicTable, geometric_mean
from dpyseg.inference.record import Fit
from dpyseg.models.isolation import isolated
from dpyseg.models.rlda import Tokens, expansions
from dpyseg.models.tracing.rlda import TopicStructure
from dpyseg.preprocessing import Corpus

CERTAIN = 1e9  # the pseudo-count that stands for a topic which was given
UNUSED = 0.01  # of an even share of the tokens
ALIKE = 0.25  # mean total variation from the mean topic
SWAMPED = 0.25  # the prior's share of a layer's pseudo-counts
ITERATIONS = 30


def _structure(fit: Fit) -> TopicStructure:
    assert isinstance(fit.guide, RLDAGuide)
    with isolated():
        return fit.guide.structure(fit.data.batch(slice(1)))


@torch.no_grad()
def layers_of(fit: Fit) -> tuple[list[Tensor], Tensor]:
    """The Dirichlet parameters of each layer's topics, and (T_L,) alpha."""
    structure = _structure(fit)
    layers = [
        CERTAIN * site.value + 1e-9 if site.observed else fit.params[f"{site.name}.concentration"]
        for site in structure.layers
    ]
    return layers, prior_concentration(structure.mixtures)[0].detach()


def mixtures_of(layers: Sequence[Tensor], alpha: Tensor | float, corpus: Corpus) -> Tensor:
    """(D, T_L): the posterior mean of each document's theta."""
    table = TopicTable([geometric_mean(layer) for layer in layers])
    parts = corpus.counts.flatten(1).split(1024)
    counts = alpha + torch.cat([table.top_counts(part, alpha, ITERATIONS) for part in parts])
    return dirichlet_mean(counts)


def perplexity(
    layers: Sequence[Tensor], alpha: Tensor | float, seen: Corpus, hidden: Corpus
) -> float:
    """exp(-mean ln p) of the hidden tokens, under the mixtures that the seen ones give."""
    if not hidden.counts.any():
        raise ValueError("the corpus has too few tokens to hold any out")
    means = TopicTable([*map(dirichlet_mean, layers)])
    total = means.log_evidence(hidden.counts.flatten(1), mixtures_of(layers, alpha, seen))
    return (-total / hidden.counts.sum(dtype=torch.float64)).exp().item()


def score_documents(fit: Fit, replays: Iterable[Replay], corpus: Corpus) -> Pointwise:
    """Half of each document's tokens, given the other half, as for `perplexity`.

    A document's own mixture has seen all its tokens, and no reweighting of draws could undo that.
    The halves depend on no seed, so that all fits of a corpus are scored on the same tokens.
    """
    (layers, alpha), name = layers_of(fit), _structure(fit).tokens.name
    seen, hidden = corpus.split(0.5)
    means, counts = mixtures_of(layers, alpha, seen), hidden.counts
    mixtures = Dirichlet(means * (alpha.sum() + seen.counts.flatten(1).sum(1, keepdim=True)))
    summary, parts = Summary([counts.flatten(1)], [True]), []
    for replay in replays:
        topics = replay.sites[name].prior.layers
        scores = Tokens(means, topics, counts).log_prob(counts)[None]
        new = summary([Tokens(mixtures.sample(), topics, counts).sample().flatten(1)])[None]
        whole = {site.name: replay.replicate(site) for site in observations(replay.structure)}
        parts.append(Pointwise(scores, scores, summary.observed, new, whole))
    return Pointwise.in_turn(parts)


def topic_dimensions(fit: Fit) -> dict[str, tuple[str, ...]]:
    """The names of each site's axes, for ArviZ."""
    structure = _structure(fit)
    positions = [f"position{n}" for n in reversed(range(fit.data.counts.ndim - 2))]
    dims = {structure.tokens.name: ("document", *positions, "word")}
    for number, layer in enumerate(structure.layers):
        dims[layer.name] = (f"topic{number}", f"position_and_symbol{number}")
    return dims | {structure.mixtures.name: ("document", f"topic{number}")}


def diagnose_topics(fit: Fit) -> Diagnosis:
    layers = layers_of(fit)[0]
    tokens = [(layer - layer.amin(1, keepdim=True)).sum(1) for layer in layers]
    unused = [int((each < UNUSED * each.mean()).sum()) for each in tokens]
    message = f"The unused topics in each layer, from the bottom, are {unused}."
    usage = Finding("topics", "ok", message)
    if any(unused):
        usage = Finding(
            "topics", "note", f"{message} Lower topics to save time.", "topics", "lower"
        )
    top = expansions([*map(dirichlet_mean, layers)])[-1]
    shares = tokens[-1] / tokens[-1].sum()
    if len(top) > 1 and shares @ (top - shares @ top).abs().sum(1) / 2 < ALIKE:
        usage = Finding.problem("topics", "The top topics are all alike.", _parting(fit, layers))
    findings = stopping_finding(fit), terms_finding(fit), usage, restarts_finding(fit, ())
    return Diagnosis(findings)


def _parting(fit: Fit, layers: Sequence[Tensor]) -> Advice:
    """What keeps the topics alike: the start, a prior that swamps the tokens, or the corpus."""
    if fit.options.init is not None:
        return Advice.to("set", "init", "=None, which starts them apart")
    for site, layer in zip(_structure(fit).layers, layers, strict=True):
        if not site.observed and prior_concentration(site).sum() > SWAMPED * layer.sum():
            return Advice.to("lower", "smoothing")
    return Advice.to("lower", "topics", " of the top layer, since the documents hardly differ")
