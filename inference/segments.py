"""From regions, which may be in many pieces, to connected segments.

A piece that shares a layer costs the model next to nothing, so a fit has specks. Here each small
piece must pay its own way: it stays only if the model would lose much by giving it to a neighbour.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import sparse

from dpyseg.guides import Guide
from dpyseg.inference.pairing import reading
from dpyseg.inference.record import Fit
from dpyseg.inference.search.collapsed import Collapsed
from dpyseg.models.isolation import isolated, single_threaded
from dpyseg.models.tracing.structure import Program, Structure
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.superpixels.merging import SMALL_SHARE, connected_segments

DOUBT = 20.0  # the nats by which a small piece must be better off on its own


def fitted_structure(fit: Fit, model: Program | None = None) -> Structure:
    """That of a fit's model, or of another form of it, at the hyperparameters that it learned."""
    with isolated(), torch.no_grad(), single_threaded():
        structure = reading(model or fit.model, fit.guide, fit.data)
        if structure.images and isinstance(fit.guide, Guide):
            return fit.guide.centred(fit.data, structure, model)
        return structure


def without_specks(pieces: Collapsed, areas: np.ndarray) -> np.ndarray:
    """(copies, M) labels, given the (M,) areas of the items."""
    return pieces.without_specks(areas / areas.sum(), SMALL_SHARE, DOUBT).labels


@dataclass(frozen=True, eq=False)
class Pieces:
    """Cuts up the regions of one image."""

    graph: Graph
    superpixels: Collapsed | None  #: None if the model is not assembled from dpyseg's parts

    @classmethod
    def of(cls, fit: Fit) -> Self:
        images, graph = fitted_structure(fit).images, fit.data[0].graph
        with torch.no_grad(), single_threaded():
            return cls(graph, Collapsed.of(images[0], graph) if images else None)

    def tidied(self, regions: np.ndarray) -> np.ndarray:
        """(N,): the same regions, with each speck in that of the neighbour which it joins."""
        pieces = self(regions)
        overlaps = sparse.coo_array((self.graph.areas, (pieces, regions)))
        return overlaps.toarray().argmax(1)[pieces]

    def __call__(self, regions: np.ndarray) -> np.ndarray:
        """(N,) from (N,). With no evidence to weigh, every small piece goes."""
        if self.superpixels is None:
            return connected_segments(self.graph, regions, SMALL_SHARE)
        with single_threaded():
            return without_specks(self.superpixels.pieces(regions[None]), self.graph.areas)[0]
