"""The segments of one image, and all that can be asked of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from dpyseg.analysis.metrics import agreement, disputed_share
from dpyseg.analysis.pictures import borders
from dpyseg.analysis.segment_table import segment_table
from dpyseg.api.marking import Marking
from dpyseg.api.segmentation_fit import SegmentationFit
from dpyseg.api.selection import Selection, checked, gather
from dpyseg.inference.nested_levels import nested_levels
from dpyseg.inference.observer_draws import ObserverDraws
from dpyseg.inference.segments import Pieces
from dpyseg.models.isolation import serial_blas
from dpyseg.models.object_layers import GUIDED_LAYER, PLAIN_LAYER
from dpyseg.preprocessing import NO_SEGMENT, Picture, Scene
from dpyseg.preprocessing.canvas import Canvas
from dpyseg.preprocessing.checks import check_count, check_seed
from dpyseg.preprocessing.exclusion import lazy_property, public
from dpyseg.preprocessing.images.picture import WORKING_PIXELS
from dpyseg.preprocessing.images.reading import Pixels
from dpyseg.preprocessing.superpixels.merging import SMALL_SHARE, connected_segments

if TYPE_CHECKING:
    import pandas as pd

DRAWS = 128  # behind each calibrated summary
PAIRS_AT_ONCE = 2**14  # in `same_segment`, each of which is compared in every draw
RIVALS, RIVAL_GAP = 12, 0.3  # further starts, and the nats per superpixel by which one may trail
DISTINCT = 0.1  # bits of variation of information between two alternatives


def segments_of(scene: Scene, regions: np.ndarray) -> np.ndarray:
    """(N,): regions cut into connected segments, with no model to say which small ones stay."""
    return connected_segments(scene.graph, regions, SMALL_SHARE).astype(np.int32)


def _narrowest(largest: int) -> np.dtype:
    """The type that just holds `NO_SEGMENT` and `largest + 1`, the count of segments."""
    return np.min_scalar_type(-int(largest) - 2)


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    """The segments of one image, and the fit behind them."""

    fit: SegmentationFit  #: a fit of one image
    rgb: np.ndarray | None = None  #: the input's pixels, whose edges enlarged borders follow
    _marking: Marking | None = None
    _picture: Picture | None = None  # with the networks' maps, which `select` uses again
    _pixels: Pixels | None = None  # with every band at the input's size
    _smallest: int = 0  # pixels of the input in a segment

    @lazy_property
    def labels(self) -> np.ndarray:
        """(H, W) at the input's size: connected segments, numbered from 0, the largest first.

        Masked and fully transparent pixels have `NO_SEGMENT`, which is -1. With markers, a marked
        segment has its marker's id, and the others follow the largest of those.
        """
        return self._painted(self.assignments)

    @lazy_property
    def assignments(self) -> np.ndarray:
        """(N,): the segment of each superpixel."""
        return self._ids(self._segments)

    @property
    def count(self) -> int:
        """The number of segments."""
        return int(self._segments.max()) + 1

    @public
    def select(
        self, inside: ArrayLike = (), outside: ArrayLike = (), box: ArrayLike | None = None
    ) -> Selection:
        """One object, from clicks on it and beside it, a box around it, or both.

        Each call takes all the clicks so far. The first prepares the image, and the others are
        quick. The object need not be made of this result's segments.

        Parameters
        ----------
        inside, outside
            Lists of (row, column) in the input.
        box
            (top, left, bottom, right), as in scikit-image: the bottom and the right lie just
            outside it. Nothing outside the box is selected.

        Examples
        --------
        >>> import dpyseg, skimage.data
        >>> result = dpyseg.segment(skimage.data.coffee())
        >>> cup = result.select(inside=[(150, 290)], outside=[(330, 240)])
        >>> bool(cup.mask[150, 290]), bool(cup.mask[330, 240]), cup.probability.shape
        (True, False, (400, 600))
        """
        said = checked(self.fit.data[0], inside, outside, box)
        layer = GUIDED_LAYER if "patches" in self._canvas.scene.values else PLAIN_LAYER
        return Selection.of(layer, gather(self._canvas, *said), self.rgb)

    @public
    def levels(self, details: Iterable[float]) -> np.ndarray:
        """(L, H, W): the segments at each of some values of `detail`, nested in one another.

        Each segment of a finer level lies within one segment of each coarser level. The level at
        this result's own detail is `labels`, and the segments of the others count from 0.
        """
        return nested_levels(
            self.fit, self.assignments, self.labels, self.rgb, details, self._least_share
        )

    @public
    def table(self) -> pd.DataFrame:
        """A row for each segment: its area, box, centre, mean colour or bands, and certainty."""
        image = self._pixels if self._pixels and self._pixels.measured else self.rgb
        return segment_table(self.fit.data[0], self.assignments, self.labels, image, self._draws)

    @public
    def sample(self, count: int, seed: int = 0) -> np.ndarray:
        """(count, H, W): segmentations that the model finds for observers drawn at random.

        The type is the narrowest signed integer that holds the number of segments, which is
        nearly always `int8`. Widen it before you multiply or add ids.
        """
        check_count("count", count, 10**5)
        check_seed(seed)
        draws = self._ids(self._drawn(count, seed))
        largest = max(draws.max(), self._marking.marks.pixels.max() if self._marking else 0)
        painted = np.empty((count, *self.fit.data[0].input_size), _narrowest(largest))
        for labels, draw in zip(painted, draws, strict=True):
            labels[:] = self._painted(draw)
        return painted

    @lazy_property
    def boundary_probability(self) -> np.ndarray:
        """(H, W): on the borders between superpixels, the share of draws with a boundary."""
        scene = self.fit.data[0]
        times = sum(borders(scene.graph.spread(draw)).astype(np.float32) for draw in self._draws)
        return scene.place(np.asarray(times) / len(self._draws), 0)

    @lazy_property
    def uncertainty(self) -> np.ndarray:
        """(H, W), from 0 to 1: the calibrated chance that `labels` is wrong about whether this
        pixel shares a segment with a random other."""
        scene, own = self.fit.data[0], self._segments
        disputes = [disputed_share(own, draw, scene.graph.areas) for draw in self._draws]
        return scene.paint(np.mean(disputes, 0).astype(np.float32))

    def same_segment(self, first: ArrayLike, second: ArrayLike) -> np.ndarray:
        """The calibrated chance that two pixels, or (..., 2) arrays of them, share a segment.

        The arrays are broadcast against each other, and give an array of `float32`.
        """
        index, axes = self._superpixels, []
        for pixels in map(np.asarray, (first, second)):
            if (
                pixels.shape[-1:] != (2,)
                or pixels.dtype.kind not in "iu"
                or pixels.min(initial=0) < 0
                or any(int(pixels[..., n].max(initial=0)) >= index.shape[n] for n in (0, 1))
            ):
                raise ValueError(f"a pixel is a whole (row, column) within {index.shape}")
            axes += [pixels[..., 0], pixels[..., 1]]
        segments = np.ascontiguousarray(self._draws.T, _narrowest(self._draws.max()))
        chances = np.empty(np.broadcast(*axes).shape, np.float32)  # exact, for shares of DRAWS
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        done = 0
        for chunk in np.nditer(axes, flags, order="C", buffersize=PAIRS_AT_ONCE):
            one, other = index[chunk[:2]], index[chunk[2:]]
            shares = (segments[one] == segments[other]).sum(1, np.int16) / DRAWS
            chances.reshape(-1)[done : done + len(one)] = shares * (np.minimum(one, other) >= 0)
            done += len(one)
        return chances if chances.ndim else chances.astype(float)[()]

    @lazy_property
    def count_distribution(self) -> dict[int, float]:
        """For each number of segments, its share of the calibrated draws."""
        counts, times = np.unique(self._draws.max(1) + 1, return_counts=True)
        return dict(zip(counts.tolist(), (times / times.sum()).tolist(), strict=True))

    @lazy_property
    def alternatives(self) -> list[Segmentation]:
        """This segmentation, then the other distinct modes that the search finds, by their ELBO."""
        areas, distinct = self.fit.data[0].graph.areas, [self]
        for restart in sorted(
            [*self.fit.restarts[1:], *self._rivals()], key=lambda each: -each.elbo
        ):
            other = replace(self, fit=restart)
            pixels = other.assignments.repeat(areas)
            if all(agreement(pixels, s.assignments.repeat(areas)).vi > DISTINCT for s in distinct):
                distinct.append(other)
        return distinct

    def _rivals(self) -> list[SegmentationFit]:
        """Under observed borders the starts are few and alike, so further ones are fitted."""
        own = self.fit
        if "borders" not in own.terms or len(own.data) > 1:
            return []
        options = replace(own.options.for_repeat(), guide=own.guide)
        starts = self._observers.rivals(RIVALS)
        fits = [own.solve(own.model, own.data, replace(options, init=z)) for z in starts]
        return [each for each in fits if each.elbo > own.elbo - RIVAL_GAP * own.data.size]

    @lazy_property
    def _superpixels(self) -> np.ndarray:
        return self.fit.data[0].place(self.fit.data[0].graph.index, NO_SEGMENT)

    @lazy_property
    def _observers(self) -> ObserverDraws:
        return ObserverDraws(self.fit, self._segments)

    @lazy_property
    def _draws(self) -> np.ndarray:
        return self._drawn(DRAWS, seed=0)

    def _drawn(self, count: int, seed: int) -> np.ndarray:
        """(count, N) connected segments."""
        return np.stack([self._segments_of(each) for each in self._observers.draws(count, seed)])

    @lazy_property
    def _segments(self) -> np.ndarray:
        """(N,), numbered from 0 with none missing, whatever the markers' ids are."""
        regions = self.fit.assignments[0]
        if not (self._marking and self._marking.exhaustive):
            regions = Pieces.of(self.fit)(regions)
        return self._segments_of(regions)

    def _segments_of(self, pieces: np.ndarray) -> np.ndarray:
        graph = self.fit.data[0].graph
        if self._marking:
            return self._marking.segments(graph, pieces, self._least_share).astype(np.int32)
        return connected_segments(graph, pieces, self._least_share).astype(np.int32)

    @property
    def _least_share(self) -> float:
        scene = self.fit.data[0]
        pixels = np.prod(scene.spanned_size) * scene.graph.areas.sum() / scene.graph.index.size
        return float(self._smallest / pixels)

    def _ids(self, segments: np.ndarray) -> np.ndarray:
        return self._marking.ids_of(segments) if self._marking else segments

    def _painted(self, ids: np.ndarray) -> np.ndarray:
        labels = self.fit.data[0].paint(ids, self.rgb)
        return self._marking.marks.drawn_on(labels) if self._marking else labels

    @lazy_property
    def _canvas(self) -> Canvas:
        scene, vocabulary = self.fit.data[0], self.fit.data.vocabulary
        if self.rgb is None or self.rgb.shape != (*scene.input_size, 3):
            raise ValueError(
                "select needs the pixels that were fitted, which a fit does not keep: use "
                "Segmentation(fit, dpyseg.preprocessing.read_image(image))"
            )
        guided = bool(vocabulary and getattr(vocabulary.superpixels, "pretrained", False))
        with serial_blas():
            pixels = self._pixels or Pixels(self.rgb, scene.mask, "image")
            usual = not vocabulary or vocabulary.working_size == WORKING_PIXELS
            return Canvas.of((usual and self._picture) or Picture.read(pixels), guided)

    def __repr__(self) -> str:
        return f"Segmentation({self.count} segments, {self.fit!r})"
