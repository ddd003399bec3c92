"""Spreading values from superpixels to pixels, so that borders follow the image between them."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from dpyseg.preprocessing.graph import Graph

SOURCES = 7  # of each pixel: its own superpixel, and the neighbours with the longest borders
NEARNESS = 1.2  # nats for a squared distance of one superpixel's side
LIKENESS = 0.09  # nats for each unit of distance in CIELAB
OWN = 0.5  # nats in favour of the pixel's own superpixel
PIXELS_AT_ONCE = 2**13  # so that the work stays in the processor's cache


def blending(graph: Graph, lab: np.ndarray) -> sparse.csr_array:
    """(h w, N): each pixel's weights on the superpixels around it, given (h, w, D) colours.

    The colours are in CIELAB's units. A pixel follows those that are near it and like it in colour.
    Its weights sum to 1.
    """
    sources, known = _sources(graph)
    owners = torch.from_numpy(graph.index.ravel().clip(min=0))
    side = np.sqrt(graph.areas.mean())
    places = np.indices(graph.index.shape, np.float32).reshape(2, -1) + 0.5
    pixels = torch.from_numpy(
        np.vstack([places, lab.reshape(-1, lab.shape[2]).T], dtype=np.float32)
    )
    centres = graph.centres * np.sqrt(graph.index.size)
    means = torch.from_numpy(np.hstack([centres, graph.means(lab)], dtype=np.float32))
    favour = torch.where(known, 0.0, -50.0)
    favour[:, 0] = OWN
    table = torch.cat([means[sources].mT, favour[:, None]], 1)  # (N, D + 3, SOURCES)
    weights = torch.empty(len(owners), SOURCES)
    for start in range(0, len(owners), PIXELS_AT_ONCE):
        part = slice(start, start + PIXELS_AT_ONCE)
        # With the pixels along the last axis, each operation runs over long rows.
        around = table.flatten(1).index_select(0, owners[part]).T.contiguous()
        around = around.view(*table.shape[1:], -1)
        gaps = around[:-1].sub_(pixels[:, None, part]).square_()
        costs = gaps[:2].sum(0).mul_(NEARNESS / side**2) + gaps[2:].sum(0).sqrt_().mul_(LIKENESS)
        weights[part] = (around[-1] - costs).softmax(0).T
    columns = sources.int().index_select(0, owners).numpy().ravel()
    rows = np.arange(0, weights.numel() + 1, SOURCES, dtype=np.int32)
    return sparse.csr_array((weights.numpy().ravel(), columns, rows), (len(owners), len(graph)))


def _sources(graph: Graph) -> tuple[Tensor, Tensor]:
    """(N, SOURCES) superpixels, each first among its own, and which of the places are filled."""
    own = np.arange(len(graph))
    here = np.concatenate([own, *graph.edges.T])
    there = np.concatenate([own, *graph.edges.T[::-1]])
    lengths = np.concatenate([np.full(len(own), np.inf), graph.lengths, graph.lengths])
    order = np.lexsort((-lengths, here))
    here, there = here[order], there[order]
    ranks = np.arange(len(here)) - np.searchsorted(here, here)
    sources = own.repeat(SOURCES).reshape(-1, SOURCES)
    known, kept = np.zeros(sources.shape, bool), ranks < SOURCES
    sources[here[kept], ranks[kept]], known[here[kept], ranks[kept]] = there[kept], True
    return torch.from_numpy(sources), torch.from_numpy(known)
