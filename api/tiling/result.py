"""The segments of a scene that was fitted in tiles."""

from __future__ import annotations  # Sphinx would evaluate `pd`, which only type checkers import

from functools import partial
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike

from dpyseg.analysis.segment_table import measurements, sums_by_id
from dpyseg.api.segmentation import Segmentation
from dpyseg.api.selection import checked
from dpyseg.api.tiling.grid import Window
from dpyseg.api.tiling.joining import blended, joined
from dpyseg.api.tiling.run import TileRun
from dpyseg.api.tiling.selection import WindowSelection, window_around
from dpyseg.api.tiling.tile import Tile
from dpyseg.preprocessing import Graph, Scene
from dpyseg.preprocessing.exclusion import public
from dpyseg.preprocessing.images.enlarging import stretch
from dpyseg.preprocessing.images.picture import WORKING_PIXELS
from dpyseg.preprocessing.images.raster import ImageError

if TYPE_CHECKING:
    import pandas as pd

ONLY_WHOLE = {*dir(Segmentation), "fit"} - {"labels", "count"}


def needs_one_fit(what: str, most: int, option: str = "working_size") -> str:
    return (
        f"{what} needs a single fit, and a scene this large is cut into tiles: "
        f"give a {option} of at most {most}"
    )


class Doubts(NamedTuple):
    boundary_probability: np.ndarray
    uncertainty: np.ndarray
    certainty: np.ndarray  #: by id, summed over each segment's pixels


class TiledSegmentation:
    """The segments of a large scene, which `segment` has fitted in overlapping tiles.

    The tiles' fits are not kept. So the first use of `uncertainty`, `boundary_probability` or
    `table` fits them again, on the same workers, and what else a `Segmentation` has is an
    `AttributeError`.

    Examples
    --------
    >>> import dpyseg, numpy as np
    >>> scene = np.random.default_rng(0).normal(size=(40, 100, 5))
    >>> scene[20:] += 20
    >>> small_tiles = dpyseg.PRESETS["bands"].changed(tiled_above=64**2 // 2, tile=64)
    >>> result = dpyseg.segment(scene, preset=small_tiles)
    >>> result
    TiledSegmentation(2 segments, 2 tiles)
    >>> result.table(certainty=False)["share"].round(1).tolist()
    [0.5, 0.5]
    """

    #: (H, W) `int32`, numbered as `Segmentation.labels` is.
    labels: np.ndarray
    count: int  #: of the segments
    #: The rows and columns of each tile.
    tiles: list[tuple[slice, slice]]
    #: The sum of the tiles' ELBOs, in which overlaps count more than once.
    elbo: float
    converged: bool  #: whether every tile's fit did
    notes: list[str]  #: on the fits that need a remark

    def __init__(self, run: TileRun, doubts: bool = False) -> None:
        self._run, self.tiles, tiles = run, run.grid.windows, run.tiles(doubts)
        self._doubts: Doubts | None = None
        self._selecting: tuple[Window, Segmentation] | None = None
        self.labels, boundaries = joined(run.grid, tiles, run.fitter.preset.smallest, run.markers)
        if (markers := run.markers) is not None:
            for hidden in np.setdiff1d(markers[markers > 0], self.labels[markers > 0]):
                raise ImageError(
                    f"{run.scene.name}: the marker {hidden} lies only on masked pixels"
                )
        if boundaries is not None:
            self._keep_doubts(tiles, boundaries)
        present = np.zeros(int(self.labels.max()) + 2, bool)
        for row in self.labels:
            present[row] = True
        self.count = int(present[:-1].sum())
        self.elbo = sum(tile.elbo for tile in tiles)
        self.converged = all(tile.converged for tile in tiles)
        noted = [number for number, tile in enumerate(tiles) if tile.notes]
        where = f"in {len(noted)} of {len(tiles)} tiles, such as"
        self.notes = [f"{where} {run.grid.name(n)}: {tiles[n].notes[0]}" for n in noted[:1]]

    @property
    def boundary_probability(self) -> np.ndarray:
        """(H, W): on the borders between superpixels, the share of draws with a boundary."""
        return self._doubted().boundary_probability

    @property
    def uncertainty(self) -> np.ndarray:
        """(H, W), from 0 to 1: the chance that a tile is wrong about whether this pixel shares a
        segment with a random other of that tile. Overlapping tiles are blended."""
        return self._doubted().uncertainty

    def table(self, certainty: bool = True) -> pd.DataFrame:
        """A row for each segment, as `Segmentation.table` gives.

        A segment's `certainty` is the mean of its parts' in the tiles. Without that column, no tile
        is fitted again.
        """
        sums: dict[tuple[str, ...], np.ndarray] = {}  # by the bands' names, which colours lack
        count = int(self.labels.max()) + 1
        with self._run.unchanged():
            for window, pixels in self._run.scene.blocks():
                if pixels:
                    values = pixels.samples if pixels.measured else pixels.rgb
                    assert values is not None
                    own = sums_by_id(self.labels[window], values)
                    names = pixels.band_names if pixels.measured else ()
                    sums.setdefault(names, np.zeros((len(own), count)))[:, : own.shape[1]] += own
        [(names, totals)] = sums.items()
        table = measurements(self.labels, totals, names)
        if certainty:
            table["certainty"] = self._doubted().certainty[table["id"]] / table["area"]
        return table

    def overview(self, pixels: int = 2048**2) -> tuple[np.ndarray, np.ndarray]:
        """For plotting: the (h, w, 3) picture and the (h, w) labels, at about so many pixels."""
        with self._run.unchanged():
            rgb = self._run.scene.overview(int(pixels), bands=False).rgb
        return rgb, stretch(self.labels, rgb.shape[:2])

    @public
    def select(
        self, inside: ArrayLike = (), outside: ArrayLike = (), box: ArrayLike | None = None
    ) -> WindowSelection:
        """As `Segmentation.select`, within a window around the box and the inside clicks.

        That is about a tile, or twice their extent. So a larger object needs a box or more clicks.
        """
        run = self._run
        outline = Scene(Graph.grid(1, 1), values={"none": torch.zeros(1)}, mask=self.labels >= 0)
        points, sides, frame = checked(outline, inside, outside, box)
        corners = np.array([(side.start, side.stop - 1) for side in frame or ()], int)
        corners = corners.T.reshape(-1, 2)
        side = int(run.fitter.preset.tile * run.grid.zoom)
        window = window_around(np.vstack([points[sides > 0], corners]), side, run.grid.shape)
        if not self._selecting or self._selecting[0] != window:
            with run.unchanged():
                pixels = run.scene.read(*window)
            assert pixels
            shrinking = run.fitter.preset.changed(working_size=WORKING_PIXELS)
            self._selecting = window, run.fitter.segmented(pixels, shrinking)
        start, stop = np.transpose([(side.start, side.stop) for side in window])
        near = ((points >= start) & (points < stop)).all(1)
        wanted, unwanted = (points[near & (sides == side)] - start for side in (1, -1))
        within = (corners - start + [[0], [1]]).ravel() if frame else None
        selection = self._selecting[1].select(wanted, unwanted, within)
        return WindowSelection(selection, window, run.grid.shape)

    def _doubted(self) -> Doubts:
        """No `lazy_property`, whose lock would stop workers that are threads."""
        if self._doubts:
            return self._doubts
        tiles = self._run.tiles(doubts=True)
        boundaries = joined(self._run.grid, tiles, 0)[1]
        assert boundaries is not None
        return self._keep_doubts(tiles, boundaries)

    def _keep_doubts(self, tiles: list[Tile], boundaries: np.ndarray) -> Doubts:
        blend = partial(blended, self._run.grid)
        maps = [tile.doubts for tile in tiles if tile.doubts is not None]
        certainty = sums_by_id(self.labels, blend([x[2] for x in maps])[..., None])[0]
        uncertainty = blend([x[1] for x in maps])
        self._doubts = Doubts(boundaries.astype(np.float32), uncertainty, certainty)
        return self._doubts

    if not TYPE_CHECKING:  # which would otherwise take any name for an attribute

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_") or name in dir(type(self)) or name not in ONLY_WHOLE:
                return object.__getattribute__(self, name)
            raise AttributeError(needs_one_fit(name, self._run.fitter.preset.tiled_above))

    def __repr__(self) -> str:
        return f"TiledSegmentation({self.count} segments, {len(self.tiles)} tiles)"
