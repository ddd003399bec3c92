"""The measurements of each segment of an image."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from dpyseg.analysis.runs import Runs
from dpyseg.preprocessing import Scene

if TYPE_CHECKING:
    import pandas as pd

PIXELS_AT_ONCE = 2**18  # whose colours are summed, so that no copy of a large image is made


def segment_table(
    scene: Scene,
    assignments: np.ndarray,
    labels: np.ndarray,
    rgb: np.ndarray | None,
    draws: np.ndarray,
    names: Mapping[int, str] | None = None,
) -> pd.DataFrame:
    """A row for each id in `labels`, measured in the pixels of the input.

    Parameters
    ----------
    scene, assignments
        The superpixels, and the (N,) id of each.
    labels, rgb
        The (H, W) ids and the (H, W, 3) pixels at the input's size. Without pixels, the colours
        are NaN.
    draws
        (D, N) plausible segmentations. A segment's `certainty` is its intersection over union
        with the segment most like it in a draw, averaged over them.
    names
        Of some ids. They add a column.
    """
    import pandas as pd  # here, so that `segment` starts without it

    runs = Runs.of(labels)
    columns = {"id": runs.ids.astype(int), "area": runs.areas}
    columns["share"] = runs.areas / runs.areas.sum()
    columns |= zip(("left", "top", "width", "height"), runs.boxes.T, strict=True)
    columns |= zip(("centre_x", "centre_y"), runs.centres.T, strict=True)
    sums = np.full((3, 1), np.nan) if rgb is None else _colour_sums(labels, rgb)[:, runs.ids]
    columns |= zip(("red", "green", "blue"), sums / runs.areas, strict=True)
    ids, own = np.unique(assignments, return_inverse=True)
    overlaps = [_best_overlaps(own, draw, scene.graph.areas) for draw in draws]
    columns["certainty"] = np.mean(overlaps, 0)[np.searchsorted(ids, runs.ids)]
    table = pd.DataFrame(columns)
    if names:
        table.insert(1, "name", table["id"].map(names).astype("str"))
    return table


def _colour_sums(labels: np.ndarray, rgb: np.ndarray) -> np.ndarray:
    """(3, the largest id + 1): the sum of each channel over each id."""
    size, rows = int(labels.max()) + 2, max(PIXELS_AT_ONCE // labels.shape[1], 1)
    sums = np.zeros((3, size))
    for first in range(0, len(labels), rows):
        ids, colours = labels[first : first + rows].ravel(), rgb[first : first + rows]
        starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
        bins = ids[starts].astype(int) + 1  # the first is for pixels in no segment
        for total, channel in zip(sums, colours.reshape(-1, 3).T, strict=True):
            total += np.bincount(bins, np.add.reduceat(channel, starts, dtype=int), size)
    return sums[:, 1:]


def _best_overlaps(own: np.ndarray, draw: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """For each of the segments `own`, its greatest intersection over union with one of a draw."""
    pairs = np.unique(own * (int(draw.max()) + 1) + draw, return_inverse=True)[1]
    mine, theirs, common = (np.bincount(ids, areas)[ids] for ids in (own, draw, pairs))
    best = np.zeros(own.max() + 1)
    np.maximum.at(best, own, common / (mine + theirs - common))
    return best
