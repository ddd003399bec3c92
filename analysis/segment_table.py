"""The measurements of each segment of an image."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dpyseg.analysis.runs import Runs
from dpyseg.preprocessing import Scene
from dpyseg.preprocessing.images.reading import Pixels
from dpyseg.preprocessing.images.stores import strips

if TYPE_CHECKING:
    import pandas as pd

LATER_COLUMNS = ("name", "certainty", "checksum")  # whose names no band may take


def segment_table(
    scene: Scene,
    assignments: np.ndarray,
    labels: np.ndarray,
    image: np.ndarray | Pixels | None,
    draws: np.ndarray,
    names: Mapping[int, str] | None = None,
) -> pd.DataFrame:
    """A row for each id in `labels`, measured in the pixels of the input.

    Parameters
    ----------
    scene, assignments
        The superpixels, and the (N,) id of each.
    labels, image
        The (H, W) ids and the (H, W, 3) pixels at the input's size. Without pixels, the colours
        are NaN. `Pixels` with samples give a column for each band in place of the colours, and
        ``attrs["bands"]`` lists those.
    draws
        (D, N) plausible segmentations. A segment's `certainty` is its intersection over union
        with the segment most like it in a draw, averaged over them.
    names
        Of some ids. They add a column.
    """
    bands: Sequence[str] = ()
    if isinstance(image, Pixels):
        bands, image = image.band_names, image.samples
    table = measurements(labels, None if image is None else sums_by_id(labels, image), bands)
    ids, firsts = np.unique(assignments, return_index=True)
    certainty = certainties(scene, assignments, draws)[firsts]
    table["certainty"] = certainty[np.searchsorted(ids, table["id"])]
    if names:
        table.insert(1, "name", table["id"].map(names).astype("str"))
    return table


def measurements(
    labels: np.ndarray, sums: np.ndarray | None, band_names: Sequence[str] = ()
) -> pd.DataFrame:
    """The columns that need no fit, given the `sums_by_id` of the colours or the named bands."""
    import pandas as pd  # here, so that `segment` starts without it

    runs = Runs.of(labels)
    columns = {"id": runs.ids.astype(int), "area": runs.areas}
    columns["share"] = runs.areas / runs.areas.sum()
    columns |= zip(("left", "top", "width", "height"), runs.boxes.T, strict=True)
    columns |= zip(("centre_x", "centre_y"), runs.centres.T, strict=True)
    bands = _unique(band_names, {*columns, *LATER_COLUMNS})
    sums = np.full((3, 1), np.nan) if sums is None else sums[:, runs.ids]
    columns |= zip(bands or ("red", "green", "blue"), sums / runs.areas, strict=True)
    table = pd.DataFrame(columns)
    if bands:
        table.attrs["bands"] = bands
    return table


def certainties(scene: Scene, assignments: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """(N,): the `certainty` of each superpixel's segment."""
    own = np.unique(assignments, return_inverse=True)[1]
    return np.mean([_best_overlaps(own, draw, scene.graph.areas) for draw in draws], 0)[own]


def _unique(names: Sequence[str], taken: set[str]) -> list[str]:
    """A band whose name is another column's gets its place among the bands after that name."""
    columns = []
    for number, name in enumerate(names, 1):
        while name in taken:
            name = f"{name} ({number})"
        taken = taken | {name}
        columns.append(name)
    return columns


def sums_by_id(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(B, the largest id + 1): the sum of each band over each id."""
    size = int(labels.max()) + 2
    sums = np.zeros((values.shape[2], size))
    for rows in strips(values):  # so that no copy of a large image is made
        ids = labels[rows].ravel()
        starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
        bins = ids[starts].astype(int) + 1  # the first is for pixels in no segment
        for total, band in zip(sums, values[rows].reshape(len(ids), -1).T, strict=True):
            with np.errstate(all="ignore"):  # masked pixels may hold anything
                total += np.bincount(bins, np.add.reduceat(band, starts, dtype=float), size)
    return sums[:, 1:]


def _best_overlaps(own: np.ndarray, draw: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """For each of the segments `own`, its greatest intersection over union with one of a draw."""
    pairs = np.unique(own * (int(draw.max()) + 1) + draw, return_inverse=True)[1]
    mine, theirs, common = (np.bincount(ids, areas)[ids] for ids in (own, draw, pairs))
    best = np.zeros(own.max() + 1)
    np.maximum.at(best, own, common / (mine + theirs - common))
    return best
