"""`segment`, and the object that it returns."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from dpyseg.fitting import Fit, fit
from dpyseg.inference.options import check_seed
from dpyseg.models import DPY, Model
from dpyseg.preprocessing import Scene, Superpixels, Watershed, preprocess
from dpyseg.preprocessing.merging import connected_segments
from dpyseg.preprocessing.reading import ImageSource

SMALLEST_SEGMENT = 0.003  # as a share of the image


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
        """(count, H, W): segmentations drawn from the variational posterior.

        They vary around one mode, and so understate how much people would disagree.
        """
        draws = self.fit.sample(count, seed)["labels"].cpu().numpy()
        return np.stack(
            [self.fit.data[0].paint(segments_of(self.fit.data[0], labels)) for labels in draws]
        )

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
