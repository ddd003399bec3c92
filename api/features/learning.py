"""`learn_features`, which goes from images to an `Extractor`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dpyseg.api.features.extractor import Extractor
from dpyseg.guides import RLDAGuide
from dpyseg.inference.options import Options
from dpyseg.inference.rlda.gibbs import gibbs
from dpyseg.inference.rlda.solve import optimise_topics
from dpyseg.inference.rlda.svi import BROAD_TOPICS, feed_forward, initial_topics
from dpyseg.models import RLDA
from dpyseg.models.isolation import isolated
from dpyseg.preprocessing import Corpus, DenseSIFT
from dpyseg.preprocessing.checks import check_count, check_device, check_seed, plain
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.reading import ImageSource

#: For each method, its default number of steps or sweeps, and of documents.
METHODS = {"svi": (60, 10_000), "feed-forward": (60, 10_000), "gibbs": (20, 500)}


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
    on_error: Callable[[ImageError], None] | None = None,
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
    on_error
        Called for each image that cannot be read, which is then left out. The default raises.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> extractor = dpyseg.learn_features(skimage.data.camera(), topics=(8, 4), documents=200)
    >>> extractor(skimage.data.coins()).shape  # 21 cells for each topic
    (252,)
    """
    model = RLDA(topics)  # type: ignore[arg-type]
    if method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, not {method!r}")
    steps = METHODS[method][0] if steps is None else plain(steps)
    check_count("steps", steps, 10**9)
    check_seed(seed)
    sift = sift or DenseSIFT(groups=(4, *[2] * len(model.topics))[: len(model.topics) - 1])
    sift.check_layers(len(model.topics))
    if documents is None:  # as many descriptors, whatever a document is
        documents = METHODS[method][1] * 16 // sift.span**2
    corpus = Corpus.of(images, sift, documents, seed, on_error).to(check_device(device or "cpu"))
    model.shapes(corpus)
    with isolated(seed):
        layers = _learn(model, corpus, method, steps, seed)
    return Extractor(sift, layers, model.concentration, joint=method != "feed-forward")


def _learn(model: RLDA, corpus: Corpus, method: str, steps: int, seed: int) -> list[Tensor]:
    guide, rng = RLDAGuide(model), np.random.default_rng(seed)
    if method == "gibbs":
        init = initial_topics(guide.structure(corpus), corpus, BROAD_TOPICS, rng)
        chain = gibbs(model, corpus, steps, init=init, seed=seed)  # which runs on the CPU
        return [layer.to(corpus.counts.device) for layer in chain.params.values()]
    if method == "feed-forward":
        stages = [replace(model, topics=(count,)) for count in model.topics]
        return feed_forward(stages, corpus, [steps] * len(stages), BROAD_TOPICS, rng)
    options = Options(steps=steps, seed=seed)
    return optimise_topics(model, guide, corpus, options, BROAD_TOPICS).topics()
