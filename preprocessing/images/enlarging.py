"""From the working size back to the input's."""

import math

import numpy as np
from PIL import Image
from scipy.ndimage import binary_dilation, distance_transform_edt, find_objects, label

from dpyseg.preprocessing.compiling import compiled

NO_SEGMENT = -1  #: the id of pixels that are transparent or outside a mask
RADIUS = 3  # of the window in which pixels vote
PASSES = 3
MIN_LEAD = 0.2  # the lead that it takes to move a pixel; at a tie a whole row would unravel
COLOUR_SCALE = 20.0  # the distance in RGB levels at which a vote falls to a half
CRUMB = 16  # pixels at the working size, below which a stray piece comes from enlarging
RUN = 128
RING = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))


def stretch(grid: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample a grid of ids to `shape`, taking the nearest cell for each pixel."""
    for axis in (1, 0):
        old, new = grid.shape[axis], shape[axis]
        grid = grid.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return grid


def bounds(mask: np.ndarray | None) -> tuple[slice, slice]:
    """The smallest window that holds all of a mask."""
    if mask is None:
        return np.s_[:, :]
    rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    return np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]


def filled(grid: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Give each unknown pixel the value of the nearest known one."""
    if known.all():
        return grid
    return grid[tuple(distance_transform_edt(~known, return_distances=False, return_indices=True))]


def enlarge(labels: np.ndarray, shape: tuple[int, ...], rgb: np.ndarray | None) -> np.ndarray:
    """Labels at `shape`, with smooth borders that follow the edges in any (H, W, 3) pixels.

    The size is doubled again and again, and each time the pixels along the borders vote on them.
    """
    zoom = max(shape[0] / labels.shape[0], shape[1] / labels.shape[1])
    guide = None if rgb is None else Image.fromarray(rgb)
    levels: list[tuple[tuple[int, ...], np.ndarray | None]] = []
    for _ in range(max(math.ceil(math.log2(zoom) - 0.3), int(zoom > 1))):
        if levels and guide is not None:
            guide = guide.reduce(2)
            rgb = np.asarray(guide)
        levels.append((shape, rgb))
        shape = (-(-shape[0] // 2), -(-shape[1] // 2))
    for shape, rgb in reversed(levels):
        labels = stretch(labels, shape).astype(np.int32, copy=False)
        colours = np.zeros((0, 0, 3), np.uint8) if rgb is None else np.ascontiguousarray(rgb).view()
        colours.flags.writeable = False  # so that Numba compiles one version
        _vote(labels, colours)
    return labels


def absorb_crumbs(labels: np.ndarray, most: float) -> None:
    """In place, give away each piece of up to `most` pixels that is cut off from its segment.

    A mask's rim does that to borders which were enlarged without regard to it.
    """
    for own, box in enumerate(find_objects(labels + 1)):
        if box is None:
            continue
        window = labels[tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)]
        pieces, count = label(window == own)
        if count == 1:
            continue
        sizes = np.bincount(pieces[pieces > 0])
        for number, (rows, columns) in enumerate(find_objects(pieces), 1):
            if sizes[number] <= most and number != sizes.argmax():
                near = tuple(slice(max(x.start - 1, 0), x.stop + 1) for x in (rows, columns))
                crumb = pieces[near] == number
                around = window[near][binary_dilation(crumb) & ~crumb]
                if (around >= 0).any():
                    window[near][crumb] = np.bincount(around[around >= 0]).argmax()


@compiled()
def _vote(labels: np.ndarray, rgb: np.ndarray) -> None:
    """Let each border pixel join a neighbour's segment if more like pixels near it are in that."""
    height, width = labels.shape
    offsets = np.arange(-RADIUS, RADIUS + 1)
    nearness = np.exp(-(offsets**2) / (0.6 * RADIUS**2))
    for _ in range(PASSES):
        for row in range(height):
            above, here, below = (
                labels[max(row - 1, 0)],
                labels[row],
                labels[min(row + 1, height - 1)],
            )
            for column in _columns_near_borders(above, here, below):
                own = other = here[column]
                left, right = here[max(column - 1, 0)], here[min(column + 1, width - 1)]
                for neighbour in (above[column], below[column], left, right):
                    other = neighbour if neighbour != own else other
                if other == own or not can_leave(labels, row, column):
                    continue
                lead = 0.0
                for r in range(max(row - RADIUS, 0), min(row + RADIUS + 1, height)):
                    for c in range(max(column - RADIUS, 0), min(column + RADIUS + 1, width)):
                        distance = 0.0
                        for channel in range(3 if len(rgb) else 0):
                            gap = np.float64(rgb[r, c, channel]) - rgb[row, column, channel]
                            distance += gap * gap
                        vote = nearness[r - row + RADIUS] * nearness[c - column + RADIUS]
                        side = int(labels[r, c] == other) - int(labels[r, c] == own)
                        if r != row or c != column:
                            lead += side * vote / (1 + distance / COLOUR_SCALE**2)
                if lead > MIN_LEAD:
                    here[column] = other


@compiled()
def _columns_near_borders(above: np.ndarray, here: np.ndarray, below: np.ndarray) -> list[int]:
    """Most of a large image is far from any border, and runs of it are quick to rule out."""
    columns = [0][:0]  # Numba needs the type
    for first in range(0, len(here), RUN):
        start, stop, own, differences = max(first - 1, 0), first + RUN + 1, here[first], 0
        for line in (above[start:stop], here[start:stop], below[start:stop]):
            for place in range(len(line)):
                differences |= line[place] ^ own
        if differences:
            columns.extend(range(first, min(first + RUN, len(here))))
    return columns


@compiled(inline="always")
def can_leave(labels: np.ndarray, row: int, column: int) -> bool:
    """Whether the pixel's segment would remain, and in one piece, without it."""
    same = 0
    for place in range(8):
        r, c = row + RING[place][0], column + RING[place][1]
        inside = 0 <= r < labels.shape[0] and 0 <= c < labels.shape[1]
        same |= int(inside and labels[r, c] == labels[row, column]) << place
    same |= same << 8
    pieces = 0
    for side in range(0, 8, 2):  # a side begins a piece unless a corner joins it to the next
        pieces += (same >> side) & 1 and (same >> side) & 7 != 7
    return pieces == 1
