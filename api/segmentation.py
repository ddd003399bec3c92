"""`segment`, and the object that it returns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from dpyseg.analysis.metrics import agreement, disputed_share
from dpyseg.analysis.pictures import borders
from dpyseg.api.fitting import fit
from dpyseg.api.segmentation_fit import SegmentationFit
from dpyseg.inference.observer_draws import ObserverDraws
from dpyseg.models import DPY, Model
from dpyseg.models.isolation import serial_blas, single_threaded
from dpyseg.preprocessing import NO_SEGMENT, Scene, Superpixels, Watershed, preprocess
from dpyseg.preprocessing.checks import check_count, check_seed
from dpyseg.preprocessing.exclusion import lazy_property, public
from dpyseg.preprocessing.images.reading import ImageSource, read_pixels
from dpyseg.preprocessing.superpixels.merging import SMALLEST_SEGMENT, connected_segments

DRAWS = 128  # behind each calibrated summary
PAIRS_AT_ONCE = 2**14  # in `same_segment`, each of which is compared in every draw
RIVALS, RIVAL_GAP = 12, 0.3  # further starts, and the nats per superpixel by which one may trail
DISTINCT = 0.1  # bits of variation of information between two alternatives


def segments_of(scene: Scene, regions: np.ndarray) -> np.ndarray:
    """(N,): regions cut into connected segments, with the tiny ones absorbed."""
    return connected_segments(scene.graph, regions, SMALLEST_SEGMENT).astype(np.int32)


def _narrowed(ids: np.ndarray) -> np.ndarray:
    """In the narrowest type that holds `NO_SEGMENT` and `ids.max() + 1`, the count of segments."""
    return ids.astype(np.min_scalar_type(-int(ids.max()) - 2))


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    """The segments of one image, and the fit behind them."""

    fit: SegmentationFit  #: a fit of one image
    rgb: np.ndarray | None = None  #: the input's pixels, whose edges enlarged borders follow

    @lazy_property
    def labels(self) -> np.ndarray:
        """(H, W) at the input's size: connected segments, numbered from 0, the largest first.

        Masked and fully transparent pixels have `NO_SEGMENT`, which is -1.
        """
        return self.fit.data[0].paint(self.assignments, self.rgb)

    @lazy_property
    def assignments(self) -> np.ndarray:
        """(N,): the segment of each superpixel."""
        return segments_of(self.fit.data[0], self.fit.assignments[0])

    @property
    def count(self) -> int:
        """The number of segments."""
        return int(self.assignments.max()) + 1

    @public
    def sample(self, count: int, seed: int = 0) -> np.ndarray:
        """(count, H, W): segmentations that the model finds for observers drawn at random.

        The type is the narrowest signed integer that holds the number of segments, which is
        nearly always `int8`. Widen it before you multiply or add ids.
        """
        check_count("count", count, 10**5)
        check_seed(seed)
        scene, draws = self.fit.data[0], _narrowed(self._drawn(count, seed))
        painted = np.empty((count, *scene.input_size), draws.dtype)
        for labels, draw in zip(painted, draws, strict=True):
            labels[:] = scene.paint(draw, self.rgb)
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
        scene, own = self.fit.data[0], self.assignments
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
        segments = np.ascontiguousarray(_narrowed(self._draws).T)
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
            other = Segmentation(restart, self.rgb)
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
        return ObserverDraws(self.fit, self.assignments)

    @lazy_property
    def _draws(self) -> np.ndarray:
        return self._drawn(DRAWS, seed=0)

    def _drawn(self, count: int, seed: int) -> np.ndarray:
        """(count, N) connected segments."""
        scene = self.fit.data[0]
        return np.stack([segments_of(scene, each) for each in self._observers.draws(count, seed)])

    def __repr__(self) -> str:
        return f"Segmentation({self.count} segments, {self.fit!r})"


def segment(
    image: ImageSource,
    *,
    mask: np.ndarray | None = None,
    detail: float | None = None,
    model: Model = DPY(),
    superpixels: Superpixels = Watershed(),
    pretrained: bool | str = False,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Segmentation:
    """Segment one image. The number of segments is inferred.

    Parameters
    ----------
    image
        A path, an array, a PIL image, or a tensor with its channels first. It is not modified.
    mask
        (H, W). Pixels where it is False, like fully transparent ones, get `NO_SEGMENT` and affect
        nothing.
    detail
        From about 0.2 (coarse) to 3 (fine). The default is the model's, which is 0.7 for ``DPY()``.
    model, superpixels
        The declaration to fit, and the method that makes its superpixels.
    pretrained
        True lets DINOv2-small guide the contour network, and adds its words. The name or folder of
        another vision transformer adds that one's words.
    device
        Where to fit.
    seed
        The same seed gives the same labels.

    Raises
    ------
    ImageError
        If the image cannot be read.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> result = dpyseg.segment(skimage.data.coffee())
    >>> result.labels.shape, result.sample(3).shape
    ((400, 600), (3, 400, 600))
    """
    check_seed(seed)
    if detail is not None:
        model = replace(model, detail=detail)
    pixels = read_pixels(image, mask)
    with serial_blas():
        data = preprocess(pixels, superpixels=superpixels, pretrained=pretrained, seed=seed)
    with single_threaded():  # one image's matrices are too small to gain from threads
        return Segmentation(fit(model, data, device=device, seed=seed), pixels.rgb)
