"""One object, chosen by clicks or a box."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.ndimage import label
from scipy.special import expit
from torch.nn import functional as F

from dpyseg.inference.selection import best_question, posterior_log_odds
from dpyseg.models.isolation import single_threaded
from dpyseg.models.selection import FRAME_POINTS, SURE, Clicks, ObjectLayer
from dpyseg.preprocessing import Scene
from dpyseg.preprocessing.canvas import Canvas
from dpyseg.preprocessing.exclusion import lazy_property

MOST_CLICKS = 10**6  # painted strokes may be given as their pixels
REACH = 5  # pixels at the working size, within which a click can move a border
STRAY = 0.5  # the log odds against a piece that the layer takes in, but no click
CLEAR = 1.0  # the least log odds at a click


class Request(NamedTuple):
    """What a person has said, checked."""

    clicks: Clicks
    points: np.ndarray  #: (M, 2) rows and columns of the input
    sides: np.ndarray  #: (M,): 1 inside and -1 outside
    box: tuple[slice, slice] | None  #: of the input


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The posterior of one object, which `Segmentation.select` returns."""

    _layer: ObjectLayer
    _request: Request
    _log_odds: torch.Tensor  # of the canvas's superpixels
    _rgb: np.ndarray | None

    @classmethod
    def of(cls, layer: ObjectLayer, request: Request, rgb: np.ndarray | None) -> Self:
        """Fit the layer. Enlarged borders follow the edges in the input's pixels, `rgb`."""
        with single_threaded():
            clicks = request.clicks
            log_odds = posterior_log_odds(layer, clicks)
            if clicks.beyond is not None and log_odds.max() <= 0:
                # A box says that it holds something, so its likeliest part counts as clicked.
                free = (clicks.beyond <= clicks.beyond.min() + 0.25).index_fill(
                    0, clicks.superpixels, False
                )
                if free.any():
                    best = log_odds.masked_fill(~free, -torch.inf).argmax()[None]
                    superpixels, sides = (
                        torch.cat([clicks.superpixels, best]),
                        F.pad(clicks.sides, (0, 1), value=1.0),
                    )
                    clicks = replace(clicks, superpixels=superpixels, sides=sides)
                    log_odds = posterior_log_odds(layer, clicks)
            return cls(layer, request._replace(clicks=clicks), log_odds, rgb)

    @lazy_property
    def mask(self) -> np.ndarray:
        """(H, W) at the input's size: True on the object. Each click is on its own side."""
        request = self._request
        mask = self._scene.enlarged((self._working > 0).view(np.int8), self._rgb) == 1
        if request.box:
            mask &= self._in_box(mask.shape, request.box)
            if not mask.any():  # the box is smaller than the superpixels
                mask[request.box] = (
                    True if self._scene.mask is None else self._scene.mask[request.box]
                )
        mask[*request.points.T] = request.sides > 0
        return mask

    @lazy_property
    def probability(self) -> np.ndarray:
        """(H, W) `float32`: the chance that a pixel is the object's. It is over 0.5 on `mask`."""
        chances = self._scene.place(expit(self._working), 0)
        # Enlarging moves the mask's border by a pixel or two.
        np.copyto(chances, np.where(self.mask, 0.501, 0.499), where=self.mask != (chances > 0.5))
        if self._request.box:
            chances *= self._in_box(chances.shape, self._request.box)
        chances[*self._request.points.T] = self._request.sides > 0
        return chances

    @lazy_property
    def next_click(self) -> tuple[int, int]:
        """The row and column at which an answer, inside or outside, is expected to help most."""
        scene, layer = self._scene, self._layer
        probs = torch.from_numpy(scene.graph.means(expit(self._working)[..., None])[:, 0]).float()
        with single_threaded():
            chosen = best_question(layer, self._request.clicks, probs)
        window = self._request.box or np.s_[0:, 0:]
        index = scene.place(scene.graph.index, -1)[window]
        # A mask or a small box can leave that superpixel no pixel.
        pixels = np.argwhere(index == chosen if (index == chosen).any() else index >= 0)
        pixels += [side.start for side in window]
        row, column = pixels[np.square(pixels - pixels.mean(0)).sum(1).argmin()].tolist()
        return row, column

    @property
    def _scene(self) -> Scene:
        return self._request.clicks.canvas.scene

    @staticmethod
    def _in_box(shape: tuple[int, ...], box: tuple[slice, slice]) -> np.ndarray:
        within = np.zeros(shape, bool)
        within[box] = True
        return within

    @lazy_property
    def _working(self) -> np.ndarray:
        """(h, w) log odds. A click near a border, or near one of the other kind, moves it."""
        scene, request, layer = self._scene, self._request, self._layer
        blended = request.clicks.canvas.blend @ self._log_odds.numpy()
        grid = ((blended + layer.rim) / layer.temperature).reshape(scene.graph.index.shape)
        points, sides = scene.working_pixels(request.points), request.sides
        lacking = (CLEAR - sides * grid[*points.T]).clip(0, SURE)
        if lacking.any():
            offsets = np.arange(-REACH, REACH + 1)
            bump = np.exp(-4 * (offsets**2 + offsets[:, None] ** 2) / REACH**2)
            pulls = np.zeros((2, *np.add(grid.shape, 2 * REACH)), np.float32)
            firsts = np.unique(np.c_[points, sides][lacking > 0], axis=0, return_index=True)[1]
            for click in np.flatnonzero(lacking)[firsts]:
                (row, column), pull = points[click], pulls[int(sides[click] > 0)]
                window = pull[row : row + len(bump), column : column + len(bump)]
                np.maximum(window, lacking[click] * bump, out=window)
            grid += (pulls[1] - pulls[0])[REACH:-REACH, REACH:-REACH]
            grid[*points.T] = sides * np.maximum(sides * grid[*points.T], CLEAR)
        if not request.box:  # a piece with no click is another thing that looks alike
            pieces, count = label(grid > 0, np.ones((3, 3)))
            strays = np.arange(count + 1) > 0
            strays[pieces[*points[sides > 0].T]] = False
            if strays.any():  # it stays doubtful, so that it may be suggested
                grid[strays[pieces]] = -STRAY
        return grid

    def __repr__(self) -> str:
        return f"Selection({self.mask.mean():.1%} of the image)"


def gather(
    canvas: Canvas, points: np.ndarray, sides: np.ndarray, window: tuple[slice, slice] | None
) -> Request:
    """Find the superpixels that the result of `checked` is about."""
    scene = canvas.scene
    owners = scene.graph.index[*scene.working_pixels(points).T]
    clicked, own = np.unique(owners[owners >= 0], return_inverse=True)
    said = [np.bincount(own, sides[owners >= 0] == side, len(clicked)) > 0 for side in (1, -1)]
    beyond, within = None, scene.graph.index
    if window:
        corners = np.array([(side.start, side.stop - 1) for side in window]).T
        (top, left), (bottom, right) = scene.working_pixels(corners).clip(min=-1) + [[0], [1]]
        within = scene.graph.index[max(top, 0) : bottom, max(left, 0) : right]
        areas = np.bincount(within[within >= 0], minlength=len(scene))
        beyond = torch.from_numpy(1 - areas / scene.graph.areas).float()
    leaning = torch.from_numpy(said[0]).float() - torch.from_numpy(said[1]).float()
    ring = np.concatenate([within[0], within[:, -1], within[-1, ::-1], within[::-1, 0]])
    around = ring[(2 * np.arange(FRAME_POINTS) + 1) * len(ring) // (2 * FRAME_POINTS)]
    superpixels, frame = (torch.from_numpy(x).long() for x in (clicked, around[around >= 0]))
    clicks = Clicks(canvas, superpixels, leaning, frame, beyond)
    return Request(clicks, points, sides, window)


def checked(
    scene: Scene, inside: ArrayLike, outside: ArrayLike, box: Any
) -> tuple[np.ndarray, np.ndarray, tuple[slice, slice] | None]:
    """The clicks that matter, their sides, and the box's window. It needs no canvas."""
    size = scene.input_size
    wanted, unwanted = _points("inside", inside, size), _points("outside", outside, size)
    window = None if box is None else _window(box, size)
    if not len(wanted) and window is None:
        raise ValueError("select needs a click inside the object, or a box around it")
    for flat in np.intersect1d(*(np.ravel_multi_index(x.T, size) for x in (wanted, unwanted))):
        raise ValueError(f"the pixel {divmod(int(flat), size[1])} is both inside and outside")
    for axis, side in enumerate(window or ()):
        for point in wanted[(wanted[:, axis] < side.start) | (wanted[:, axis] >= side.stop)]:
            raise ValueError(f"the inside click {tuple(point.tolist())} lies outside the box")
    if scene.mask is not None:
        for point in wanted[~scene.mask[*wanted.T]]:
            raise ValueError(f"the inside click {tuple(point.tolist())} is on a masked pixel")
        if window and not scene.mask[window].any():
            raise ValueError("every pixel in the box is masked")
        unwanted = unwanted[scene.mask[*unwanted.T]]
    return np.vstack([wanted, unwanted]), np.repeat([1, -1], [len(wanted), len(unwanted)]), window


def _points(name: str, given: ArrayLike, size: tuple[int, ...]) -> np.ndarray:
    """(M, 2). Fractions, as viewers report them, go to the nearest pixel."""
    try:
        points = np.array([] if given is None else given, float, ndmin=2)
    except TypeError, ValueError:
        points = np.zeros((1, 1))
    points = points if points.size else points.reshape(0, 2)
    if points.shape[1:] != (2,):
        raise ValueError(f"{name} must be a list of (row, column), such as [(40, 120)]")
    if len(points) > MOST_CLICKS:
        raise ValueError(f"{name} has {len(points):,} clicks, and the limit is {MOST_CLICKS:,}")
    pixels = np.floor(points + 0.5)
    for row, column in points[~((pixels >= 0) & (pixels < size)).all(1)]:
        swapped = 0 <= column < size[0] <= row < size[1]
        raise ValueError(
            f"the {name} click ({row:g}, {column:g}) is not in the image, which has {size[0]} rows "
            f"and {size[1]} columns" + ": give the row first" * bool(swapped)
        )
    return pixels.astype(int)


def _window(box: Any, size: tuple[int, ...]) -> tuple[slice, slice]:
    """A box that is dragged past the image's frame ends there."""
    try:
        corners = np.array(box, float).reshape(2, 2)
    except TypeError, ValueError:
        corners = np.zeros((2, 2))
    if not (corners[0] < corners[1]).all():
        raise ValueError(f"box must be (top, left, bottom, right), with some area, not {box!r}")
    starts, stops = np.floor(corners + 0.5).clip(0, size).astype(int).tolist()
    if not np.less(starts, stops).all():
        raise ValueError(
            f"the box {box!r} holds no pixel of the image, which has {size[0]} rows and "
            f"{size[1]} columns"
        )
    return slice(starts[0], stops[0]), slice(starts[1], stops[1])
