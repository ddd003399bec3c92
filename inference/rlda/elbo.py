"""The closed-form bound of recursive LDA, and its natural-gradient step (Hoffman et al. 2013)."""

import torch
from pyro.distributions import constraints
from torch import Tensor

from dpyseg.guides import RLDAGuide
from dpyseg.guides.base import prior_concentration
from dpyseg.guides.topic_table import geometric_mean
from dpyseg.inference.bounds.closed_form import ClosedFormELBO
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.bounds.terms import Assignment, dirichlet_kl
from dpyseg.models.distributions import log_multinomial_coefficient
from dpyseg.models.tracing.rlda import TopicStructure, topics_of
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing.corpus import Corpus


def topic_fallback_reasons(structure: TopicStructure | None, guide: Program) -> list[str]:
    """Why `TopicELBO` does not apply to this model and guide. Empty if it does."""
    if structure is None:
        return ["the model is not assembled from dpyseg's parts"]
    if isinstance(guide, RLDAGuide) and type(guide).__call__ is RLDAGuide.__call__:
        return structure.fallback_reasons
    return ["the guide is not one of dpyseg's"]


def topics_kl(structure: TopicStructure, guide: RLDAGuide) -> Tensor:
    """KL of the topics from their prior, less the log prior of any that are observed."""
    parts = [
        -site.prior.log_prob(site.value).sum(dtype=torch.float64)
        if site.observed
        else dirichlet_kl(guide.concentration(site), prior_concentration(site))
        for site in structure.layers
    ]
    return torch.stack(parts).sum()


class TopicELBO(ClosedFormELBO):
    """The mean-field bound of a topic model, with each token's topics at their optimal factor.

    It is exact on a minibatch, and lies a little under the stock ELBO of the same pair, which
    sums those topics out. Given a `NaturalGradient`, it works out that optimiser's steps; without
    one it computes ordinary gradients.
    """

    def differentiable_loss(self, model: Program, guide: RLDAGuide, corpus: Corpus) -> Tensor:
        return -self._bound(model, guide, corpus, None)

    def loss_and_grads(self, model: Program, guide: RLDAGuide, corpus: Corpus) -> float:
        with torch.set_grad_enabled(self.optim is None):
            loss = -self._bound(model, guide, corpus, self.optim)
        if loss.requires_grad:
            loss.backward()
        return loss.item()

    def _bound(
        self, model: Program, guide: RLDAGuide, corpus: Corpus, optim: NaturalGradient | None
    ) -> Tensor:
        structure = topics_of(model, corpus)
        if reasons := topic_fallback_reasons(structure, guide):
            raise ValueError(f"TopicELBO does not apply, because {reasons[0]}: use a stock ELBO")
        assert structure
        documents, scale = corpus.counts.flatten(1), corpus.size / len(corpus)
        table = guide.table(structure)
        mixtures = guide.mixtures(structure, table, corpus)
        weights = geometric_mean(mixtures)
        if optim is not None:
            optim.pending = []
            counted = table.statistics(documents, weights)
            for site, counts in zip(structure.layers, counted, strict=True):
                if not site.observed:
                    old = guide.concentration(site)
                    new = old.lerp(prior_concentration(site) + scale * counts, optim.step_size)
                    optim.pending.append(Assignment(old, new, constraints.positive))
        local = (
            table.log_evidence(documents, weights)
            + log_multinomial_coefficient(documents).sum()
            - dirichlet_kl(mixtures, prior_concentration(structure.mixtures))
        )
        return scale * local - topics_kl(structure, guide)
