"""Rounding off the borders that follow no contour, and so have the shapes of superpixels."""

import numpy as np
from PIL import Image, ImageFilter

from dpyseg.preprocessing.graph import Graph, crossings
from dpyseg.preprocessing.superpixels.cutting import CERTAIN

REACH = 0.5  # the standard deviation of a pixel's neighbourhood, in sides of a superpixel
FIRM = 0.35  # the contour at which a border stays exactly where it is


def smoothed(graph: Graph, ids: np.ndarray) -> np.ndarray:
    """(h, w): away from contours, each pixel takes the commonest of the (N,) ids around it."""
    present, own = np.unique(ids, return_inverse=True)
    grid = graph.spread(own.astype(np.int16))
    blur = ImageFilter.GaussianBlur(REACH * float(np.sqrt(graph.areas.mean())))

    def blurred(shares: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(shares).filter(blur)).astype(np.int16)

    # The pixels on either side of each border, and how firmly its contour holds it.
    firmness, (on_border, held) = graph.adjacency(graph.contours), np.zeros((2, *grid.shape), "u1")
    for near, far, apart in crossings(grid) if len(present) > 1 else ():
        if apart.any():
            contours = firmness[graph.index[near][apart], graph.index[far][apart]]
            for side in (near, far):
                on_border[side][apart], held[side][apart] = 255, 255 * (contours / FIRM).clip(0, 1)
    if on_border.any():
        lead = (255 * (blurred(held) / np.maximum(blurred(on_border), 1)) ** 2).astype(np.int16)
        best, votes = grid.copy(), np.zeros(grid.shape, np.int16)
        for number in range(len(present)):
            mine = grid == number
            found = blurred(mine * np.uint8(255)) + mine * (lead + 1)
            np.copyto(best, number, where=(found > votes) & (grid >= 0))
            np.maximum(votes, found, out=votes)
        # Near a border that moves, the vote would also wear away small things of another kind.
        ends = own[graph.edges[graph.contours >= CERTAIN]].T
        apart = np.zeros((len(present), len(present)), bool)
        apart[*ends] = apart[*ends[::-1]] = True
        grid = np.where(apart[grid, best], grid, best)
    return np.append(present, -1).astype(np.int32)[grid]
