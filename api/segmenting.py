"""`segment`, and the object that it returns."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from skimage.segmentation import find_boundaries

from dpyseg.analysis.metrics import agreement
from dpyseg.fitting import Fit, fit
from dpyseg.inference.ensemble import SMALLEST_SEGMENT, Ensemble, disputed_share, looks_of
from dpyseg.inference.options import check_seed
from dpyseg.models import DPY, Model
from dpyseg.models.settings import check_count
from dpyseg.preprocessing import Scene, Superpixels, Watershed, preprocess
from dpyseg.preprocessing.merging import connected_segments
from dpyseg.preprocessing.picture import stretch
from dpyseg.preprocessing.reading import ImageSource

DRAWS = 128  # behind each calibrated summary
DISTINCT = 0.1  # bits of variation of information between two alternatives


def segments_of(scene: Scene, regions: np.ndarray) -> np.ndarray:
    """(N,): regions cut into connected segments, with the tiny ones absorbed."""
    return connected_segments(scene.graph, regions, SMALLEST_SEGMENT).astype(np.int32)


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    """The segments of one image, and the fit behind them."""

    fit: Fit

    @cached_property
    def labels(self) -> np.ndarray:
        """(H, W) at the input's size: connected segments, numbered from 0, the largest first."""
        return self.fit.data[0].paint(self.assignments)

    @cached_property
    def assignments(self) -> np.ndarray:
        """(N,): the segment of each superpixel."""
        return segments_of(self.fit.data[0], self.fit.assignments[0])

    @property
    def count(self) -> int:
        """The number of segments."""
        return int(self.assignments.max()) + 1

    def sample(self, count: int, seed: int = 0) -> np.ndarray:
        """(count, H, W): plausible segmentations, calibrated to vary as people's do."""
        check_count("count", count, 10**5)
        check_seed(seed)
        return np.stack(
            [self.fit.data[0].paint(draw) for draw in self._ensemble.draws(count, seed)]
        )

    @cached_property
    def boundary_probability(self) -> np.ndarray:
        """(H, W): on the borders between superpixels, the calibrated chance of a boundary."""
        scene = self.fit.data[0]
        shares = np.mean([find_boundaries(draw[scene.graph.index]) for draw in self._draws], 0)
        return stretch(shares.astype(np.float32), self.labels.shape)

    @cached_property
    def uncertainty(self) -> np.ndarray:
        """(H, W), from 0 to 1: the calibrated chance that `labels` is wrong about whether this
        pixel shares a segment with a random other."""
        scene = self.fit.data[0]
        disputes = [
            disputed_share(self.assignments, draw, scene.graph.areas) for draw in self._draws
        ]
        return scene.paint(np.mean(disputes, 0).astype(np.float32))

    def same_segment(self, first: ArrayLike, second: ArrayLike) -> np.ndarray:
        """The calibrated chance that two pixels, or (..., 2) arrays of them, share a segment."""
        index, sides = self.fit.data[0].graph.index, []
        for pixels in np.broadcast_arrays(first, second):
            if (
                pixels.shape[-1:] != (2,)
                or pixels.dtype.kind not in "iu"
                or not ((pixels >= 0) & (pixels < self.labels.shape)).all()
            ):
                raise ValueError(f"a pixel is a whole (row, column) within {self.labels.shape}")
            cells = (2 * pixels.astype(int) + 1) * index.shape // (2 * np.array(self.labels.shape))
            sides.append(index[cells[..., 0], cells[..., 1]])
        return np.add.reduce(
            [draw[sides[0]] == draw[sides[1]] for draw in self._draws], dtype=int
        ) / len(self._draws)

    @cached_property
    def count_distribution(self) -> dict[int, float]:
        """For each number of segments, its share of the calibrated draws."""
        counts, times = np.unique(self._draws.max(1) + 1, return_counts=True)
        return dict(zip(counts.tolist(), (times / times.sum()).tolist(), strict=True))

    @cached_property
    def alternatives(self) -> list["Segmentation"]:
        """This segmentation, then the other distinct modes that the starts found, by their ELBO."""
        graph, distinct = self.fit.data[0].graph, [self]
        for restart in sorted(self.fit.restarts[1:], key=lambda each: -each.elbo):
            other = Segmentation(restart)
            if all(
                agreement(other.assignments[graph.index], known.assignments[graph.index]).vi
                > DISTINCT
                for known in distinct
            ):
                distinct.append(other)
        return distinct

    @cached_property
    def _ensemble(self) -> Ensemble:
        fits = self.fit.restarts
        return Ensemble(
            self.fit.data[0],
            looks_of(self.fit.data),
            [Segmentation(fit).assignments for fit in fits],
            [fit.elbo for fit in fits],
        )

    @cached_property
    def _draws(self) -> np.ndarray:
        return self._ensemble.draws(DRAWS, seed=0)

    def __repr__(self) -> str:
        return f"Segmentation({self.count} segments, {self.fit!r})"


def segment(
    image: ImageSource,
    *,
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
        A path, an array or a PIL image. It is not modified.
    detail
        From about 0.2 (coarse) to 3 (fine). The default is the model's, which is 0.7 for ``DPY()``.
    model, superpixels
        The declaration to fit, and the method that makes its superpixels.
    pretrained
        Adds the words of a vision transformer: True for DINOv2-small, or a model's name or folder.
    device
        Where to fit.
    seed
        The same seed gives the same labels.

    Raises
    ------
    ImageError
        If the image cannot be read.
    """
    if not isinstance(image, ImageSource):
        raise TypeError(f"segment takes one path, array or PIL image, not {type(image).__name__}")
    check_seed(seed)
    if detail is not None:
        model = replace(model, detail=detail)
    data = preprocess(image, superpixels=superpixels, pretrained=pretrained, seed=seed)
    return Segmentation(fit(model, data, device=device, seed=seed))
