"""The fit of a topic model."""

import math
import os
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from dpyseg.analysis.arviz_export import check_export, to_arviz
from dpyseg.analysis.findings import Diagnosis
from dpyseg.analysis.held_out import HIDDEN_SHARE
from dpyseg.analysis.rlda import (
    diagnose_topics,
    layers_of,
    mixtures_of,
    perplexity,
    score_documents,
    topic_dimensions,
)
from dpyseg.analysis.tables import fit_table
from dpyseg.api.features.extractor import Extractor
from dpyseg.api.files.saved_fits import save_fit
from dpyseg.guides.base import dirichlet_mean
from dpyseg.inference.options import Options
from dpyseg.inference.record import Fit
from dpyseg.inference.rlda.solve import solve_topics
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing import Corpus
from dpyseg.preprocessing.corpus import check_corpus
from dpyseg.preprocessing.exclusion import lazy_property, public

ARVIZ_DOCUMENTS = 256


class TopicFit(Fit):
    """A fit of `RLDA`."""

    _repr_html_ = fit_table

    @classmethod
    def _optimise(cls, model: Program, data: Corpus, options: Options) -> Self:
        return solve_topics(cls, model, data, options)

    @lazy_property
    def topics(self) -> list[np.ndarray]:
        """For each layer from the bottom, (T, positions, symbols): the mean of phi."""
        means = [dirichlet_mean(x).cpu().numpy() for x in layers_of(self)[0]]
        symbols = [self.data.counts.shape[-1], *map(len, means)]
        return [mean.reshape(len(mean), -1, n) for mean, n in zip(means, symbols, strict=False)]

    @property
    def positions(self) -> list[np.ndarray]:
        """For each layer, (T, positions): the mean of chi."""
        return [layer.sum(-1) for layer in self.topics]

    @public
    def mixtures(self, corpus: Corpus | None = None) -> np.ndarray:
        """(D, T_L): the mean of theta for the fit's own documents, or for new ones."""
        return mixtures_of(*layers_of(self), self._alike(corpus or self.data)).cpu().numpy()

    @public
    def perplexity(self, corpus: Corpus, seed: int = 0) -> float:
        """Of half the tokens of new documents, given the other half. Lower is better."""
        return perplexity(*layers_of(self), *self._alike(corpus).split(0.5, seed))

    @lazy_property
    def extractor(self) -> Extractor:
        """The topics alone, to describe new images with."""
        if self.data.sift is None:
            raise ValueError("these counts have no DenseSIFT with which to read a new image")
        layers, alpha = layers_of(self)
        return Extractor(self.data.sift, layers, alpha.mean().item())

    @public
    def to_arviz(self, draws: int = 100, seed: int = 0) -> Any:
        """As for any fit, with the first 256 documents standing for the corpus."""
        check_export(draws, seed)
        few = replace(self, data=self.data.select(slice(ARVIZ_DOCUMENTS)))
        return to_arviz([few], draws, seed, topic_dimensions(few), partial(score_documents, few))

    @public
    def held_out_score(self, histogram: str = "tokens", seed: int = 0) -> float:
        seen, hidden = self.data.split(HIDDEN_SHARE, seed)
        return -math.log(perplexity(*layers_of(self.refit(seed, seen)), seen, hidden))

    def save(self, path: str | os.PathLike) -> None:
        save_fit(self, path)

    @public
    def diagnose(self, seed: int = 0) -> Diagnosis:
        return diagnose_topics(self)

    def _alike(self, corpus: Corpus) -> Corpus:
        check_corpus(corpus)
        if corpus.counts.shape[1:] != self.data.counts.shape[1:]:
            raise ValueError(f"{corpus!r} has other positions or words than {self.data!r}")
        return corpus.to(self.data.counts.device)
