"""Compact watershed (Neubert and Protzel 2014), with a bucket queue in place of a heap."""

from dataclasses import dataclass, replace

import numpy as np

from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.compiling import compiled
from dpyseg.preprocessing.contours.maps import GUIDE_PATCHES
from dpyseg.preprocessing.contours.steps import EDGE, Steps
from dpyseg.preprocessing.graph import MAX_SUPERPIXELS, Graph
from dpyseg.preprocessing.images.enlarging import can_leave
from dpyseg.preprocessing.images.picture import Picture
from dpyseg.preprocessing.superpixels.base import Superpixels

SMALLEST_SPACING = 3  # pixels between superpixel centres
COMPACTNESS = 0.01  # the height that a flood gains over one spacing
LEVELS = 8192  # buckets for each unit of height
EVEN_CONTRAST = 2.5  # of a plain image's step whose contour is one half


@dataclass(frozen=True)
class Watershed(Superpixels):
    """Compact watershed on the network's contours. This is the default.

    The network has seen only photographs, and takes many like things for a texture. So where most
    of an image's edges are plain steps, those are contours too, and each thing that they enclose
    has a superpixel of its own.
    """

    pretrained: bool = False  #: whether DINOv2-small guides the network
    patches: int = GUIDE_PATCHES  #: about how many it then sees; fewer are quicker
    steps: bool = True  #: whether plain steps are contours too

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("patches", self.patches, 10**6)

    def __call__(self, picture: Picture) -> Graph:
        contours = picture.maps(self.pretrained, self.patches).contours
        steps = Steps.plain(picture.rgb, 1.0, picture.inside) if self.steps else None
        if not (steps and (trust := steps.trust)):
            return Graph.from_superpixels(flood(contours, self.count), contours)
        # The network's ridges are broad, and round off the corners that the steps have exactly.
        relief = np.maximum(contours * (1 - 0.9 * trust), trust * steps.relief)
        graph = Graph.from_superpixels(basins_of(steps, relief, self.count), contours)
        own = trust * steps.contours(graph, EVEN_CONTRAST)
        return replace(graph, contours=np.maximum(graph.contours, own))


def basins_of(steps: Steps, relief: np.ndarray, count: int) -> np.ndarray:
    """As `flood`, with a basin in each flat area, and borders that lie exactly on the steps."""
    flats, seeds = steps.flats, _grid_seeds(relief, count)
    spacing, extra = (relief.size / len(seeds)) ** 0.5, []
    # A seed on a blurred edge would make a ring of it.
    if steps.trust and (level := flats * ~steps.flanks).any():
        flats, seeds, extra = level, seeds[level[tuple(seeds.T)] > 0], [steps.summits(level)]
    extra.append(_missing_seeds(flats, seeds))
    basins = _flooded(relief, np.vstack([seeds, *extra])[:MAX_SUPERPIXELS], spacing)
    planes = np.ascontiguousarray(steps.planes, np.float32)
    levels = steps.levels(Graph.from_superpixels(basins))
    _snap(basins, planes, levels, steps.slopes * (steps.contrasts > EDGE))
    return basins


def flood(contours: np.ndarray, count: int) -> np.ndarray:
    """(h, w): about `count` compact basins, numbered from 0, whose borders follow the contours."""
    seeds = _grid_seeds(contours, count)
    return _flooded(contours, seeds, (contours.size / len(seeds)) ** 0.5)


def _grid_seeds(contours: np.ndarray, count: int) -> np.ndarray:
    height, width = contours.shape
    spacing = max((height * width / count) ** 0.5, SMALLEST_SPACING)
    rows = min(max(1, round(height / spacing)), count)
    columns = min(max(1, round(width / spacing)), max(1, round(count / rows)))
    return _seeds(np.array(contours, np.float32, order="C"), rows, columns)


def _flooded(contours: np.ndarray, seeds: np.ndarray, spacing: float) -> np.ndarray:
    relief, slope = np.array(contours, np.float32, order="C"), COMPACTNESS / spacing
    return _flood(
        relief, seeds, slope, int(LEVELS * (relief.max() + slope * sum(relief.shape))) + 2
    )


def _missing_seeds(flats: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """(M, 2): the middle pixel, in reading order, of each flat area that has no seed."""
    missed = np.arange(flats.max() + 1) > 0
    missed[flats[tuple(seeds.T)]] = False
    pixels = np.flatnonzero(missed[flats])
    owners = flats.ravel()[pixels]
    sizes = np.unique(owners, return_counts=True)[1]
    middles = pixels[owners.argsort(kind="stable")][sizes.cumsum() - sizes // 2 - 1]
    return np.stack(np.divmod(middles, flats.shape[1]), axis=1)


@compiled()
def _snap(basins: np.ndarray, planes: np.ndarray, levels: np.ndarray, slopes: np.ndarray) -> None:
    """A step is as steep on both its sides. So a pixel on it joins the basin most like it.

    It crosses only that step, or a basin would creep along the step's side.
    """
    height, width = basins.shape
    before = basins.copy()
    for row, column in np.argwhere(slopes):
        best, least = before[row, column], np.inf
        for down, right in ((0, 0), (-1, 0), (0, -1), (0, 1), (1, 0)):
            r, c = row + down, column + right
            if 0 <= r < height and 0 <= c < width and basins[r, c] == before[r, c]:
                distance = slopes[row, column] ** 2 / 2 if down or right else 0.0
                for plane in range(planes.shape[2]):
                    distance += (planes[row, column, plane] - levels[basins[r, c], plane]) ** 2
                if distance < least:
                    best, least = basins[r, c], distance
        if best != basins[row, column] and can_leave(basins, row, column):
            basins[row, column] = best


@compiled()
def _seeds(relief: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """One seed per cell of a grid, near its middle but off any contour, which it would cross."""
    height, width = relief.shape
    seeds, pull = np.empty((rows * columns, 2), np.int64), 0.2 * rows * columns / relief.size
    for cell in range(rows * columns):
        top, bottom = cell // columns * height // rows, (cell // columns + 1) * height // rows
        left, right = cell % columns * width // columns, (cell % columns + 1) * width // columns
        least = np.inf
        for row in range(top, bottom):
            for column in range(left, right):
                offset = (row - (top + bottom - 1) / 2) ** 2 + (
                    column - (left + right - 1) / 2
                ) ** 2
                if relief[row, column] + pull * offset < least:
                    least = relief[row, column] + pull * offset
                    seeds[cell, 0], seeds[cell, 1] = row, column
    return seeds


@compiled()
def _flood(relief: np.ndarray, seeds: np.ndarray, slope: float, levels: int) -> np.ndarray:
    """A pixel goes to the seed that reaches it at the lowest level, or at a tie to the first."""
    height, width = relief.shape
    labels = np.full((height, width), -1, np.int32)
    offered = np.full((height, width), levels, np.int32)
    offers = np.empty((4 * relief.size + len(seeds), 4), np.int32)  # row, column, seed, next
    heads, tails, count = np.full(levels, -1, np.int32), np.full(levels, -1, np.int32), 0

    def offer(number: int, row: int, column: int, seed: int, level: int) -> None:
        offers[number, 0], offers[number, 1] = row, column
        offers[number, 2], offers[number, 3], offered[row, column] = seed, -1, level
        if tails[level] < 0:
            heads[level] = number
        else:
            offers[tails[level], 3] = number
        tails[level] = number

    for seed in range(len(seeds)):
        row, column = seeds[seed, 0], seeds[seed, 1]
        offer(count, row, column, seed, int(LEVELS * relief[row, column]))
        offered[row, column], count = -1, count + 1
    for level in range(levels):
        number = heads[level]
        while number >= 0:
            row, column, seed = offers[number, 0], offers[number, 1], offers[number, 2]
            if labels[row, column] < 0:
                labels[row, column] = seed
                for down, right in ((-1, 0), (0, -1), (0, 1), (1, 0)):
                    r, c = row + down, column + right
                    if 0 <= r < height and 0 <= c < width and offered[r, c] > level:
                        distance = ((r - seeds[seed, 0]) ** 2 + (c - seeds[seed, 1]) ** 2) ** 0.5
                        reach = max(int(LEVELS * (relief[r, c] + slope * distance)), level)
                        if reach < offered[r, c]:
                            offer(count, r, c, seed, reach)
                            count += 1
            number = offers[number, 3]
    return labels
