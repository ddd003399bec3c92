"""Segmentations that vary as people's do: the model, fitted again for observers drawn at random.

One variational mode is far surer than people are, because it holds the hyperparameters at one
value. `Observers` is the model's prior on those. A draw takes an observer from it, and finds the
partition that the model then favours.
"""

import numpy as np
import torch
from pyro import poutine

from dpyseg.guides import Guide
from dpyseg.inference.bounds.elbo import FastELBO, has_fast_bound
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.measuring import beliefs
from dpyseg.inference.pairing import reading
from dpyseg.inference.record import Fit
from dpyseg.inference.run import Run, empty_store
from dpyseg.inference.search.known_labels import respecting
from dpyseg.inference.search.partitions import Partitions
from dpyseg.inference.search.race import started
from dpyseg.inference.search.starts import partition_starts, with_categories
from dpyseg.inference.segments import Pieces, fitted_structure, without_specks
from dpyseg.models.isolation import isolated, single_threaded
from dpyseg.models.observers import Observers
from dpyseg.preprocessing.superpixels.merging import by_area

REGIONS_AT_ONCE = 2**15  # the cells of all the draws in one batch
SETTLING_STEPS = 3
SHARING_LAYERS = 16  # are enough to tell each of any number of segments from its neighbours
ATTEMPTS = 3  # at an observer who finds more than one region


class ObserverDraws:
    """Draws for the first image of a fit."""

    def __init__(self, fit: Fit, found: np.ndarray) -> None:
        """`found` is the fit's own (N,) labelling, whose borders every draw is free to take."""
        self._fit, self._graph = fit, fit.data[0].graph
        self._blank = not np.ptp(found)
        self._observers = getattr(poutine.unwrap(fit.declared), "observers", Observers())
        images = fitted_structure(fit).images
        if not images:
            raise ValueError("draws need a model that is assembled from dpyseg's parts")
        self._image = images[0]
        with isolated(), torch.no_grad(), single_threaded():
            self._structure = reading(fit.model, fit.guide, fit.data)
            self._search = Partitions(self._image, self._graph, found)
        # Where the fit has more segments than layers by sharing them, so may a draw.
        shared = found.max() >= self._image.size >= SHARING_LAYERS and not self._rough
        self._most = None if shared else self._image.size

    def draws(self, count: int, seed: int) -> np.ndarray:
        """(count, N) regions, without specks."""
        rng, search = np.random.default_rng(seed), self._search
        batches = -(-count * len(search.cells) // REGIONS_AT_ONCE)
        with isolated(seed), single_threaded():
            sizes = [len(part) for part in np.array_split(np.arange(count), min(batches, count))]
            regions = np.vstack([self._drawn(size, rng) for size in sizes])
            if not self._rough:
                return regions
            pieces = Pieces(self._graph, search.superpixels)
            return np.stack([pieces.tidied(self._settled(z, rng)) for z in regions])

    def rivals(self, count: int) -> list[np.ndarray]:
        """(N,) starts that the model itself likes best, of which a fit runs only two."""
        found = partition_starts(self._image, self._graph, count, np.random.default_rng(0))
        return [respecting(self._image, self._graph, labels) for labels in found]

    def _drawn(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Nobody draws one region over a picture of several, so such an observer is replaced."""
        search, todo = self._search, np.arange(count)
        areas = np.bincount(search.cell_of, self._graph.areas)
        regions = np.empty((count, len(self._graph)), int)
        for _ in range(ATTEMPTS):
            cells = search.drawn(self._observers, len(todo), rng, self._most)
            cells = without_specks(search.cells.grouped(cells), areas)
            regions[todo] = cells[:, search.cell_of]
            if not len(todo := todo[cells.max(1) == 0]) or self._blank:
                break
        return regions

    @property
    def _rough(self) -> bool:
        """Whether the layers decide where borders lie, or a likelihood does not integrate out."""
        fast = has_fast_bound(self._fit.guide) and len(self._fit.data) == 1
        return fast and bool(self._image.random_terms or not self._image.borders)

    def _settled(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The labels after a few steps of SVI."""
        fit, image, optim = self._fit, self._image, NaturalGradient()
        labels = by_area(labels, self._graph.areas).clip(max=image.size - 1)
        start = with_categories(self._structure, [respecting(image, self._graph, labels)], rng)
        loss = FastELBO(optim, approximate=True, structure=self._structure)
        assert isinstance(fit.guide, Guide)
        guide = started(fit.guide, fit.data, start, {}, empty_store())
        run = Run(fit.model, guide, fit.data, optim, loss, fit.options.tolerance)
        run.advance(SETTLING_STEPS)
        return beliefs(run, self._structure)[0][0].argmax(1)
