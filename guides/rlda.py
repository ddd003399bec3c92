"""The guide of recursive LDA."""

import pyro
from pyro.distributions import Dirichlet
from torch import Tensor

from dpyseg.guides.base import BaseGuide, SiteSampler, prior_concentration
from dpyseg.guides.topic_table import TopicTable, geometric_mean
from dpyseg.models.rlda import documents_plate
from dpyseg.models.tracing.rlda import TopicStructure, topics_of
from dpyseg.preprocessing.corpus import Corpus


class RLDAGuide(BaseGuide):
    """A Dirichlet for each topic, and one for each document's mixture.

    Only the topics have parameters, as in ``topics0.concentration``. A document's Dirichlet is
    worked out from them and its counts, so the guide serves any minibatch, and new documents.
    """

    iterations = 10  #: of the fixed point that gives a document its Dirichlet

    def structure(self, corpus: Corpus) -> TopicStructure:
        structure = topics_of(self.model, corpus) if isinstance(corpus, Corpus) else None
        if structure is None:
            raise ValueError("RLDAGuide does not suit this model: it needs Tokens of a Corpus")
        return structure

    def __call__(self, corpus: Corpus) -> None:
        structure, sample = self.structure(corpus), SiteSampler(enumerate_choices=False)
        for site in structure.layers:
            if not site.observed:
                sample(site, Dirichlet(self.concentration(site)))
        if not structure.mixtures.observed:
            mixtures = self.mixtures(structure, self.table(structure), corpus)
            with documents_plate(corpus):
                pyro.sample(structure.mixtures.name, Dirichlet(mixtures))
        self.sample_others(structure.others, sample)

    def table(self, structure: TopicStructure) -> TopicTable:
        return TopicTable(
            [
                site.value if site.observed else geometric_mean(self.concentration(site))
                for site in structure.layers
            ]
        )

    def mixtures(self, structure: TopicStructure, table: TopicTable, corpus: Corpus) -> Tensor:
        """(D, T_L): the parameters of each document's Dirichlet."""
        alpha = prior_concentration(structure.mixtures).detach()
        return alpha + table.top_counts(corpus.counts.flatten(1), alpha, self.iterations)
