"""Where the topics of a fit begin."""

import numpy as np
import torch
from torch import Tensor

from dpyseg.preprocessing.corpus import Corpus

EXAMPLES = 20  # documents for each topic, among which its centre is found
KMEANS_STEPS = 3
SAME_SHAPE = 1e-5  # a squared distance below this is rounding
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
    roots = (chosen / chosen.sum(1, keepdim=True).clamp(min=1)).sqrt()
    centres = np.resize(_centres(roots, count, rng).cpu().numpy(), (count, documents.shape[1]))
    # The flat part is uneven, so that topics with the same centre can part.
    flat = rng.uniform(0.5, 1.5, centres.shape) * FLATNESS / centres.shape[1]
    sharp = centres.astype(float) ** (2 * sharpness)
    sharp *= (centres**2).sum(1, keepdims=True) / sharp.sum(1, keepdims=True).clip(min=1e-300)
    shapes = torch.from_numpy(sharp + flat).to(documents)
    return shapes * (totals.sum() * corpus.size / len(corpus) / shapes.sum())


def _centres(points: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """What `preprocessing.clustering.kmeans` finds, by matrix products on the points' device.

    That function passes over all the points for each seed, which is too slow for a thousand
    seeds of thousands of counts each.
    """
    products = points @ points.T
    squares = products.diagonal()
    seeds, distances = [int(rng.integers(len(points)))], np.full(len(points), np.inf)
    while len(seeds) < count:
        to_seed = squares + squares[seeds[-1]] - 2 * products[seeds[-1]]
        distances = np.minimum(distances, to_seed.clamp(min=0).cpu().numpy())
        if distances.max() < SAME_SHAPE:
            break
        cumulative = distances.cumsum()
        seeds.append(int(cumulative.searchsorted(rng.random() * cumulative[-1])))
    centres = points[seeds]
    for _ in range(KMEANS_STEPS):
        closest = torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)
        # A product, since `index_add` on a GPU would not repeat its rounding for the same seed.
        members = (closest == torch.arange(len(centres), device=points.device)[:, None]).float()
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ points / sizes, centres)
    return centres
