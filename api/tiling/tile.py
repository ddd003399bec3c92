"""Fitting one tile, in whichever process, and the little that is kept of its fit."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from dpyseg.analysis.segment_table import certainties
from dpyseg.api.presets import Preset
from dpyseg.api.segmentation import Segmentation
from dpyseg.api.single_image import segment_whole
from dpyseg.inference.record import FitWarning
from dpyseg.preprocessing.exclusion import exclusive
from dpyseg.preprocessing.graph import Graph, crossings
from dpyseg.preprocessing.images.enlarging import bounds
from dpyseg.preprocessing.images.reading import Pixels
from dpyseg.preprocessing.marks import Marks


@dataclass(frozen=True, eq=False)
class Tile:
    """The S segments of a window. One that is wholly masked has none."""

    labels: np.ndarray  #: (h, w) from 0 to S - 1, or -1 where it is masked
    #: (h, w) uint8: 0 within a superpixel, and from 1 to 255 for the contour on its border.
    contours: np.ndarray
    markers: np.ndarray  #: (S,) the id that is marked in each segment, or 0
    #: (3, h, w) float16: the boundary probability, the uncertainty, and the segments' certainty.
    #: None unless they were asked for.
    doubts: np.ndarray | None = None
    elbo: float = 0.0
    converged: bool = True
    notes: list[str] = field(default_factory=list)


class Task(NamedTuple):
    read: Callable[[], Pixels | None]
    shape: tuple[int, int]
    markers: np.ndarray | None  #: (h, w)


@dataclass(frozen=True)
class TileFitter:
    preset: Preset
    zoom: float  #: by which each side is shrunk
    pretrained: bool | str
    device: str | torch.device | None
    seed: int
    doubts: bool = False  #: whether tiles get those, which takes about a third longer

    def __call__(self, task: Task) -> Tile:
        if (pixels := task.read()) is None:
            doubts = np.zeros((3, *task.shape), np.float16) if self.doubts else None
            nothing = np.full(task.shape, -1, np.int8), np.zeros(task.shape, np.uint8)
            return Tile(*nothing, np.zeros(0, int), doubts)
        shown = None if task.markers is None else task.markers * _inside(pixels)
        marks = Marks.on(pixels, shown) if shown is not None and shown.any() else None
        size = round(_inside(pixels)[bounds(pixels.mask)].size / self.zoom**2)
        # A tile sees only parts of things, so `smallest` must wait until they are joined.
        preset = self.preset.changed(working_size=max(size, 64), smallest=0)
        with exclusive():
            result = self.segmented(pixels, preset, marks)
            return self._kept(result, marks)

    def segmented(self, pixels: Pixels, preset: Preset, marks: Marks | None = None) -> Segmentation:
        with exclusive(), warnings.catch_warnings(action="ignore", category=FitWarning):
            options = self.pretrained, self.device, self.seed
            return segment_whole(pixels, preset, marks, False, *options)

    def _kept(self, result: Segmentation, marks: Marks | None) -> Tile:
        fit, scene, shown = result.fit, result.fit.data[0], result.labels >= 0
        ids = np.unique(result.labels[shown])
        labels = np.where(shown, ids.searchsorted(result.labels), -1)
        doubts = None
        if self.doubts:
            certainty = scene.paint(certainties(scene, result.assignments, result._draws))
            doubts = np.array([result.boundary_probability, result.uncertainty, certainty], "f2")
        return Tile(
            labels.astype(np.min_scalar_type(-len(ids) - 1)),
            scene.place(_painted_contours(scene.graph), 0),
            ids * np.isin(ids, marks.pixels if marks else []),
            doubts,
            float(fit.elbo),
            bool(fit.converged),
            list(fit.notes),
        )


def _inside(pixels: Pixels) -> np.ndarray:
    return np.ones(pixels.rgb.shape[:2], bool) if pixels.mask is None else pixels.mask


def _painted_contours(graph: Graph) -> np.ndarray:
    painted = np.zeros(graph.index.shape, np.uint8)
    strengths = graph.adjacency(1 + 254 * graph.contours)
    for near, far, apart in crossings(graph.index):
        if apart.any():
            own = strengths[graph.index[near][apart], graph.index[far][apart]]
            painted[near][apart] = painted[far][apart] = own
    return painted
