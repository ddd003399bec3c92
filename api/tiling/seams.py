"""Laying tiles together along seams that wind through their overlaps.

Where two tiles agree a seam cannot be seen. So it goes round what they dispute, and where it must
cross that, it follows the strongest contours, as a border would.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import ndimage
from skimage.graph import MCP_Geometric

from dpyseg.api.tiling.grid import Grid

#: The costs of a disputed pixel on no contour and on the faintest. The strongest is nearly free.
PLAIN, FAINT = 4.0, 1.0
#: The costs of any pixel in the middle of an overlap and at its sides, where a tile knows least.
MIDDLE, SIDE = 0.01, 0.1

#: Maps with one shape: the labels, the contours, and any others.
Layers = Sequence[np.ndarray]


def mosaic(grid: Grid, layers_of: Callable[[int], Layers]) -> list[np.ndarray]:
    """The layers of the scene, from those of each tile, whose ids must be the scene's."""
    kinds = [layer.dtype for layer in layers_of(0)]
    whole = [np.empty(grid.shape, kind) for kind in kinds]
    for row, rows in enumerate(grid.rows):
        band = [np.empty((rows.stop - rows.start, grid.shape[1]), kind) for kind in kinds]
        for number, columns in enumerate(grid.columns, row * len(grid.columns)):
            overlap = grid.overlap * (columns.start > 0)
            _lay([x[:, columns] for x in band], layers_of(number), overlap)
        _lay([x[rows].T for x in whole], [x.T for x in band], grid.overlap * (row > 0))
    return whole


def _lay(under: Layers, over: Layers, overlap: int) -> None:
    """In place. The first `overlap` columns of `under` have been filled already."""
    taken = np.ones(over[0].shape, bool)
    if overlap:
        contours = np.maximum(under[1][:, :overlap], over[1][:, :overlap])
        disputed = under[0][:, :overlap] != over[0][:, :overlap]
        taken[:, :overlap] = _beyond_seam(disputed, contours)
    for old, new in zip(under, over, strict=True):
        np.copyto(old, new, where=taken)


def _beyond_seam(disputed: np.ndarray, contours: np.ndarray) -> np.ndarray:
    """(length, width): True to the right of the cheapest path from the top to the bottom."""
    length, width = disputed.shape
    # With its rim, since a seam that only grazes a dispute cuts a crumb off it.
    disputed = ndimage.binary_dilation(disputed)
    costs = disputed * np.where(contours, FAINT * (1 - contours / 255), PLAIN)
    costs += MIDDLE + (SIDE - MIDDLE) * np.linspace(-1, 1, width) ** 2
    paths = MCP_Geometric(costs)
    totals = paths.find_costs([(0, column) for column in range(width)])[0]
    sides = np.ones((length, width + 1), bool)
    rows, columns = np.transpose(paths.traceback((length - 1, int(totals[-1].argmin()))))
    sides[rows, columns + 1] = False
    pieces = ndimage.label(sides)[0]
    return pieces[:, 1:] != pieces[0, 0]
