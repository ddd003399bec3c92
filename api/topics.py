"""Fits of topic models, and `learn_features`, which goes from images to an `Extractor`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from dpyseg.analysis.diagnosis import Diagnosis
from dpyseg.analysis.topics import diagnose_topics, layers_of, mixtures_of, perplexity
from dpyseg.extractor import Extractor
from dpyseg.fitting import Fit
from dpyseg.guides import RLDAGuide
from dpyseg.inference.options import Options, check_device, check_seed
from dpyseg.inference.topic_run import GENTLE, feed_forward, initial_topics
from dpyseg.inference.topic_solution import optimise_topics
from dpyseg.models import RLDA
from dpyseg.models.randomness import seeded
from dpyseg.models.settings import check_count
from dpyseg.preprocessing import Corpus, DenseSIFT
from dpyseg.preprocessing.corpus import check_corpus
from dpyseg.preprocessing.reading import ImageSource

ARVIZ_DOCUMENTS = 256
#: For each method, its default number of steps or sweeps, and of documents.
METHODS = {"svi": (60, 10_000), "feed-forward": (60, 10_000), "gibbs": (20, 500)}


class TopicFit(Fit):
    """A fitted topic model."""

    @cached_property
    def topics(self) -> list[np.ndarray]:
        """For each layer from the bottom, (T, positions, symbols): the mean of phi."""
        means = [(x / x.sum(1, keepdim=True)).cpu().numpy() for x in layers_of(self)[0]]
        symbols = [self.data.counts.shape[-1], *map(len, means)]
        return [mean.reshape(len(mean), -1, n) for mean, n in zip(means, symbols, strict=False)]

    @property
    def positions(self) -> list[np.ndarray]:
        """For each layer, (T, positions): the mean of chi."""
        return [layer.sum(-1) for layer in self.topics]

    def mixtures(self, corpus: Corpus | None = None) -> np.ndarray:
        """(D, T_L): the mean of theta for the fit's own documents, or for new ones."""
        return mixtures_of(*layers_of(self), self._alike(corpus or self.data)).cpu().numpy()

    def perplexity(self, corpus: Corpus, seed: int = 0) -> float:
        """Of half the tokens of new documents, given the other half. Lower is better."""
        return perplexity(*layers_of(self), *self._alike(corpus).split(0.5, seed))

    @cached_property
    def extractor(self) -> Extractor:
        """The topics alone, to describe new images with."""
        if self.data.sift is None:
            raise ValueError("these counts have no DenseSIFT with which to read a new image")
        layers, alpha = layers_of(self)
        return Extractor(self.data.sift, layers, alpha.mean().item())

    def to_arviz(self, draws: int = 100, seed: int = 0) -> Any:
        """As for any fit, with the first 256 documents standing for the corpus."""
        few = replace(self, data=self.data.select(slice(ARVIZ_DOCUMENTS)))
        return Fit.to_arviz(few, draws, seed)

    def diagnose(self, seed: int = 0) -> Diagnosis:
        return diagnose_topics(self)

    def _alike(self, corpus: Corpus) -> Corpus:
        check_corpus(corpus)
        if corpus.counts.shape[1:] != self.data.counts.shape[1:]:
            raise ValueError(f"{corpus!r} has other positions or words than {self.data!r}")
        return corpus.to(self.data.counts.device)


def learn_features(
    images: ImageSource | Iterable[ImageSource],
    *,
    topics: int | Sequence[int] = (128, 128),
    method: str = "svi",
    steps: int | None = None,
    documents: int | None = None,
    sift: DenseSIFT | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Extractor:
    """Learn layers of topics from the SIFT descriptors of some images.

    Parameters
    ----------
    images
        Paths, arrays or PIL images.
    topics
        Their number in each layer, from the bottom up. One layer is LDA.
    method
        ``"svi"`` and ``"gibbs"`` learn the layers jointly (RLDA). ``"feed-forward"`` fits each by
        SVI to the activations of the one below (FLDA).
    steps, documents
        SVI takes up to 60 steps on 10,000 documents, and Gibbs sampling 20 sweeps on 500.
    sift
        The default groups 4×4 descriptors for the second layer, and 2×2 groups for each above.
    """
    model = RLDA(topics)  # type: ignore[arg-type]
    if method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, not {method!r}")
    steps = METHODS[method][0] if steps is None else steps
    check_count("steps", steps, 10**9)
    check_seed(seed)
    sift = sift or DenseSIFT(groups=(4, *[2] * len(model.topics))[: len(model.topics) - 1])
    if len(sift.groups) != len(model.topics) - 1:
        raise ValueError("features need one layer more than DenseSIFT has groups")
    if documents is None:  # as many descriptors, whatever a document is
        documents = METHODS[method][1] * 16 // sift.span**2
    corpus = Corpus.of(images, sift, documents, seed).to(check_device(device or "cpu"))
    model.shapes(corpus)
    with seeded(seed), pyro.get_param_store().scope():
        layers = _learn(model, corpus, method, steps, seed)
    return Extractor(sift, layers, model.concentration, joint=method != "feed-forward")


def _learn(model: RLDA, corpus: Corpus, method: str, steps: int, seed: int) -> list[Tensor]:
    guide: Any = RLDAGuide(model)
    rng = np.random.default_rng(seed)
    if method == "gibbs":
        from dpyseg.inference.gibbs import gibbs  # Numba is slow to import

        init = initial_topics(guide.structure(corpus), corpus, GENTLE, rng)
        return list(gibbs(model, corpus, steps, init=init, seed=seed).params.values())
    if method == "feed-forward":
        stages = [replace(model, topics=(count,)) for count in model.topics]
        return feed_forward(stages, corpus, [steps] * len(stages), GENTLE, rng)
    run = optimise_topics(model, guide, corpus, Options(steps=steps, seed=seed), GENTLE)[0]
    with run.scope():
        guide = run.guide
        return [guide.concentration(site).detach() for site in guide.structure(corpus).layers]
