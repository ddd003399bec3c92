"""Which colours were painted, and where, given what soft and half-opaque brushes leave behind.

A pixel's *paint* is its difference from the ground or, on transparency, its premultiplied RGBA.
A brush's fringe is then a fraction of its paint, and a crossing is a weighted sum of two paints.
Only marked pixels are looked at, so a large and sparse picture costs little.
"""

from collections.abc import Collection, Iterable
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from scipy.ndimage import minimum_filter1d
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from dpyseg.api.files.names import Colour
from dpyseg.preprocessing.images.raster import ImageError

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
FAINT = 24  #: resampling leaves ripples of up to this strength around a stroke
ROUNDING = 12  #: how far a colour can move when it is stored multiplied by its opacity
TOLERANCE = 1 / 8  #: how far a fringe may stray from its stroke's hue, as a share of the paint
OVERSHOOT = 1.25  #: sharp resampling makes edges up to this much stronger than the stroke
MAX_SOFT_COLOURS = 24  #: in one group of touching soft strokes
PHOTOGRAPH = (
    "it looks like a photograph, or was once a JPEG: "
    "paint on an empty layer, and save that layer alone as a PNG"
)


class Ink(NamedTuple):
    colour: Colour
    exact: bool  #: False if the stroke is too thin or too clear to show its brush's very colour
    ground: Colour | None  #: None is transparency


class Strokes(NamedTuple):
    shape: tuple[int, ...]
    pixels: np.ndarray  #: (N,) flat indices of the marked pixels
    ink_of: np.ndarray  #: (N,) indices into `inks`
    inks: list[Ink]
    soft: bool

    def painted(self, ids: list[int]) -> np.ndarray:
        """(H, W) uint16, given an id for each ink."""
        result = np.zeros(self.shape, np.uint16)
        result.ravel()[self.pixels] = np.array(ids, np.uint16)[self.ink_of]
        return result


def true_colours(inks: Iterable[Ink], known: Iterable[Colour] = ()) -> dict[Ink, Colour]:
    """The colour that each ink stands for: an inexact one joins a colour that it is a tint of."""
    true = {ink: ink.colour for ink in inks}
    colours = sorted({*known, *(ink.colour for ink in true if ink.exact)})

    def strongest_first(ink: Ink) -> tuple[int, Colour]:
        return -np.abs(np.subtract(ink.colour, ink.ground or 128)).sum(), ink.colour

    for ink in sorted((ink for ink in true if not ink.exact), key=strongest_first):
        distance = np.abs(np.reshape(colours, (-1, 3)) - ink.colour).max(1)
        fits = distance <= ROUNDING
        if ink.ground is not None:
            paint = np.subtract([ink.colour], ink.ground)
            for i, colour in enumerate(colours):
                if colour != ink.ground:
                    weight, on_line = _tints(paint, np.subtract(colour, ink.ground))
                    fits[i] |= on_line[0] and weight[0] <= OVERSHOOT
        if fits.any():
            true[ink] = colours[np.where(fits, distance, 256).argmin()]
        else:
            colours.append(ink.colour)
    return true


def find_strokes(words: np.ndarray, ground: Colour | None, named: Collection[Colour]) -> Strokes:
    """The strokes in (H, W) RGBA, packed in "<u4". A `named` colour is never a crossing."""
    marked = words > 0xFFFFFF if ground is None else words != word_of(ground)
    _refuse_photograph(words, marked)
    pixels = np.flatnonzero(marked)
    values = words.ravel()[pixels]
    shades, shade_of = np.unique(values, return_inverse=True)
    rgba = _rgba(shades)
    if len(shades) < 2 or (len(shades) == 2 and (rgba[:, 3] == 255).all() and ground is None):
        return Strokes(
            words.shape, pixels, shade_of, [_ink(s, True, ground) for s in shades], False
        )

    around = _neighbours(pixels, words.shape)
    outside = around < 0
    alike = (values[around] == values) & ~outside
    solid, touching = alike.all(0), (~alike & ~outside).any(0)
    strength = np.abs(_paints(shades, ground)).max(1)[shade_of]
    groups = _groups(around) if touching.any() else np.zeros(len(pixels), int)
    # Each pixel gets the shade of its brush, or 0 if it is a fringe or a crossing.
    brush, exact = values.copy(), np.ones(len(pixels), bool)
    order = np.argsort(groups, kind="stable")
    starts = np.searchsorted(groups[order], np.arange(groups.max() + 2))
    soft = False
    for group in np.unique(groups[touching]):
        own = order[starts[group] : starts[group + 1]]
        blot = _Blot(values[own], solid[own], touching[own], ground)
        if blot.is_soft():
            soft = True
            places = np.column_stack(np.divmod(pixels[own], words.shape[1]))
            brush[own], exact[own] = blot.without_fringes(places, named)
        elif len(pixels) < words.size / 2:  # or else these are filled regions, and not strokes
            crossings = blot.crossings(list(range(len(blot.shades))), named)
            for shade in blot.shades[crossings]:
                # Where strokes cross, they hem the patch in. A label of its own meets the ground.
                patch = own[values[own] == shade]
                if outside[:4, patch].sum() <= 0.2 * (~alike[:4, patch]).sum():
                    brush[patch] = 0
    kept = (brush != 0) & ~(soft & (strength < FAINT))
    keys, ink_of = np.unique(2 * brush[kept].astype(np.int64) + exact[kept], return_inverse=True)
    inks = [_ink(key // 2, key % 2, ground) for key in keys]
    return Strokes(words.shape, pixels[kept], ink_of, inks, soft)


def word_of(colour: Colour) -> int:
    return int.from_bytes(bytes([*colour, 255]), "little")


def colour_of(word: int | np.integer) -> Colour:
    return int(word) & 255, int(word) >> 8 & 255, int(word) >> 16 & 255


class _Blot:
    """Marked pixels that touch one another, and their shades: the RGBA values among them."""

    def __init__(
        self, values: np.ndarray, solid: np.ndarray, touching: np.ndarray, ground: Colour | None
    ):
        self.shades, self.shade_of, self.counts = np.unique(
            values, return_inverse=True, return_counts=True
        )
        self.solid, self.ground = solid, ground
        self.paints = _paints(self.shades, ground)
        self.strength = np.abs(self.paints).max(1)
        self.is_grey = ground is not None and not np.ptp(self.paints, axis=1).any()
        self.has_core = np.bincount(self.shade_of, solid) > 0
        #: A fringe lies along another shade throughout, which a thin hard stroke does not.
        self.is_edge = ~self.has_core & (np.bincount(self.shade_of, touching) >= 0.8 * self.counts)

    def is_soft(self) -> bool:
        if self.ground is None:
            clear = self.is_edge & (self.strength < 255)
            if clear.any() and np.ptp(self.strength):
                return True
        edges, pixels = self.is_edge.sum(), self.counts[self.is_edge].sum()
        if edges >= 32 and not self.is_grey:
            return True
        return bool(edges >= 3 and pixels >= max(4, 0.2 * (~self.solid).sum()))

    def crossings(self, shades: list[int], named: Collection[Colour]) -> list[int]:
        """Those that are one half-opaque stroke over another: top + (1 - opacity) × bottom."""
        if self.is_grey or len(shades) > MAX_SOFT_COLOURS:
            return []
        found: set[int] = set()
        clear = [shade for shade in shades if self.strength[shade] < 240]
        for top, bottom in product(clear, shades):
            extra = self.paints[shades] - self.paints[top]
            weight = extra @ self.paints[bottom] / (self.paints[bottom] ** 2).sum()
            error = np.abs(extra - np.outer(weight, self.paints[bottom])).max(1)
            fits = (error <= 3) & (weight > 0.05) & (weight <= 1.02 - self.strength[top] / 255)
            fits &= self.counts[shades] < self.counts[[top, bottom]].min()
            if top == bottom and self.ground is None:  # which is the same colour anyway
                continue
            found.update(np.compress(fits, shades))
        return [shade for shade in found if colour_of(self.shades[shade]) not in named]

    def without_fringes(
        self, places: np.ndarray, named: Collection[Colour]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each pixel, the shade of the brush that covers half of it, and if that is exact."""
        brush, exact = np.zeros(len(places), np.uint32), np.zeros(len(places), bool)
        nearest = np.full(len(places), np.inf)
        for shade in self._brushes(named):
            weight, on_line = _tints(self.paints, self.paints[shade])
            own = np.flatnonzero(on_line[self.shade_of])
            # Black's fringe passes through every grey, so only the place can tell it from those.
            core = (self.shade_of == shade) & (self.solid | ~self.has_core[shade])
            distance, _ = KDTree(places[core]).query(places[own])
            closer = distance < nearest[own]
            own = own[closer]
            nearest[own] = distance[closer]
            brush[own] = np.where(weight[self.shade_of[own]] >= 0.5, self.shades[shade], 0)
            exact[own] = self.has_core[shade] or (self.is_grey and self.strength[shade] == 255)
        return brush, exact

    def _brushes(self, named: Collection[Colour]) -> list[int]:
        """The shades that fill an area, and then the commonest that those cannot be mixed into."""
        order = np.lexsort((-self.counts, -self.strength))
        order = order[self.strength[order] >= max(FAINT, 0.15 * self.strength.max())]
        brushes: list[int] = []
        for shade in order[self.has_core[order]]:
            if (np.abs(self.paints[brushes] - self.paints[shade]).max(1) > ROUNDING).all():
                brushes.append(shade)
        while len(brushes) <= MAX_SOFT_COLOURS:
            order = order[~self._mixed(order, brushes)]
            if not len(order):
                break
            brushes.append(self._commonest_hue(order))
        else:
            raise ImageError(PHOTOGRAPH)
        crossings = self.crossings(brushes, named)
        brushes = [shade for shade in brushes if shade not in crossings]
        # A blend can be found before one of the thin strokes that made it.
        for shade in [shade for shade in brushes[::-1] if not self.has_core[shade]]:
            others = [other for other in brushes if other != shade]
            if self._mixed(np.array([shade]), others + crossings)[0]:
                brushes = others
        self._refuse_specks(brushes)
        return brushes

    def _commonest_hue(self, shades: np.ndarray) -> int:
        """Of `shades`, which go from strong to faint, the strongest with the most paint's hue."""
        paints = self.paints[shades]
        hues = paints / np.linalg.norm(paints, axis=1, keepdims=True)
        alike = hues[:: len(hues) // 256 + 1] @ hues.T > np.cos(np.radians(1.5))
        amounts = alike @ (self.counts * self.strength)[shades]
        return shades[alike[amounts.argmax()].argmax()]

    def _refuse_specks(self, brushes: list[int]) -> None:
        """A brush fades in its own hue. JPEG scatters faint pixels of every hue around it."""
        stray = (self.strength >= 4) & (self.strength < FAINT)
        for paint in self.paints[brushes]:
            rest = self.paints - np.outer(_tints(self.paints, paint)[0], paint)
            stray &= np.abs(rest).max(1) > self.strength / 3
        if brushes and self.counts[stray].sum() > max(16, 0.1 * self.counts.sum()):
            raise ImageError(PHOTOGRAPH)

    def _mixed(self, shades: np.ndarray, brushes: list[int]) -> np.ndarray:
        """Which of the shades the brushes can make."""
        paints, mixed = self.paints[shades], np.zeros(len(shades), bool)
        most = np.inf if self.ground is None else OVERSHOOT * 255
        # Among many brushes, some three could make any colour.
        sizes = (1, 2, 3) if len(brushes) <= 6 else (1, 2)
        for parts in (parts for size in sizes for parts in combinations(brushes, size)):
            basis = self.paints[list(parts)]
            weights = (paints @ np.linalg.pinv(basis, 0.01)).clip(-0.15, None)
            error = np.abs(paints - weights @ basis).max(1)
            cover = weights @ self.strength[list(parts)]
            mixed |= (error <= TOLERANCE * np.abs(basis).max()) & (cover <= most)
        return mixed


def _tints(paints: np.ndarray, paint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How much of `paint` each of the `paints` holds, and whether it holds nothing else."""
    weight = paints @ paint / (paint @ paint)
    error = np.abs(paints - np.outer(weight, paint)).max(1)
    return weight, (weight > 0) & (error <= TOLERANCE * np.abs(paint).max())


def _rgba(shades: np.ndarray) -> np.ndarray:
    return shades.astype("<u4").view(np.uint8).reshape(-1, 4)


def _paints(shades: np.ndarray, ground: Colour | None) -> np.ndarray:
    rgba = _rgba(shades).astype(float)
    if ground is not None:
        return rgba[:, :3] - ground
    rgba[:, :3] *= rgba[:, 3:] / 255
    return rgba


def _ink(shade: np.integer, exact: bool, ground: Colour | None) -> Ink:
    return Ink(colour_of(shade), bool(exact and shade >> 24 == 255), ground)


def _neighbours(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(8, N) indices into `pixels`, the sides before the corners, and -1 where there is no mark."""
    row = shape[1] + 2
    places = pixels + 2 * (pixels // shape[1]) + row + 1
    index = np.zeros((shape[0] + 2) * row, np.int32)
    index[places] = np.arange(1, len(pixels) + 1)
    steps = (1, row, -1, -row, row - 1, row + 1, 1 - row, -1 - row)
    return np.stack([index[places + step] - 1 for step in steps])


def _groups(around: np.ndarray) -> np.ndarray:
    forward = around[[0, 1, 4, 5]]
    linked = forward >= 0
    links = np.nonzero(linked)[1], forward[linked]
    graph = coo_array((np.ones(len(links[0]), bool), links), shape=(around.shape[1],) * 2)
    return connected_components(graph, directed=False)[1]


def _refuse_photograph(words: np.ndarray, marked: np.ndarray) -> None:
    """Along a row, paint is flat or it rises and falls once. A photograph keeps turning."""
    step = max(len(words) // 64, 1)
    rows, inside = words[::step], marked[::step]
    inside = minimum_filter1d(inside, 15, axis=1)[:, 1:-1]  # a stroke's edges may ripple too
    if inside.sum() < max(256, 0.02 * inside.size) or len(np.unique(rows[:, 2:][inside])) < 32:
        return
    slope = np.sign(np.diff((rows >> 8 & 255).astype(np.int16) * (rows >> 24).astype(int)))
    turning = (slope[:, 1:] * slope[:, :-1] < 0)[inside].mean()
    uneven = (slope[:, 1:] != 0)[inside].mean()
    if inside.mean() > 0.5 and uneven > 0.3 or inside.mean() > 0.15 and turning > 0.25:
        raise ImageError(PHOTOGRAPH)
