"""Where the topics of a fit begin."""

import numpy as np
import torch
from torch import Tensor

from dpyseg.preprocessing.clustering import kmeans
from dpyseg.preprocessing.corpus import Corpus

EXAMPLES = 20  # documents for each topic, among which its centre is found
KMEANS_STEPS = 3
FLATNESS = 0.05  # the share of a topic that starts out uniform


def clustered_topics(
    corpus: Corpus, count: int, sharpness: float, rng: np.random.Generator
) -> Tensor:
    """(count, S) pseudo-counts that share out the corpus's tokens, in the shapes of its documents.

    The shapes are k-means centres under the Hellinger distance, raised to the power `sharpness`.
    """
    documents = corpus.counts.flatten(1)
    totals = documents.sum(1)
    chances = totals.cpu().double().numpy() + 1e-9
    chosen = documents[
        rng.choice(len(totals), min(EXAMPLES * count, 8192), p=chances / chances.sum())
    ]
    roots = (chosen / chosen.sum(1, keepdim=True).clamp(min=1)).sqrt().cpu().numpy()
    centres = np.resize(kmeans(roots, count, rng, KMEANS_STEPS), (count, documents.shape[1]))
    # The flat part is uneven, so that topics with the same centre can part.
    flat = rng.uniform(0.5, 1.5, centres.shape) * FLATNESS / centres.shape[1]
    sharp = centres.astype(float) ** (2 * sharpness)
    sharp *= (centres**2).sum(1, keepdims=True) / sharp.sum(1, keepdims=True).clip(min=1e-300)
    shapes = torch.from_numpy(sharp + flat).to(documents)
    return shapes * (totals.sum() * corpus.size / len(corpus) / shapes.sum())
