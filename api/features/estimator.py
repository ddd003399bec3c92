"""Topic features for scikit-learn."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dpyseg.api.features.extractor import PYRAMID
from dpyseg.api.features.learning import learn_features
from dpyseg.preprocessing import DenseSIFT
from dpyseg.preprocessing.images.reading import ImageSource


def _images(X: Any) -> list[ImageSource]:
    """One image is iterable too, and would pass for a batch of its rows."""
    shape: Any = getattr(X, "shape", ())
    if isinstance(X, str) or len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4):
        raise ValueError("X must be a sequence of images: put a single image in a list")
    return list(X)


class TopicFeatures(TransformerMixin, BaseEstimator):
    """Images to pyramid-pooled topic activations. The settings are those of `learn_features`.

    `X` is a sequence of images, of any sizes. After `fit`, `extractor_` holds the topics.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> images = [skimage.data.camera(), skimage.data.coins()]
    >>> dpyseg.TopicFeatures(topics=8, documents=200).fit_transform(images).shape
    (2, 168)
    """

    def __init__(
        self,
        topics: int | Sequence[int] = (128, 128),
        method: str = "svi",
        steps: int | None = None,
        documents: int | None = None,
        sift: DenseSIFT | None = None,
        seed: int = 0,
    ) -> None:
        self.topics, self.method, self.steps = topics, method, steps
        self.documents, self.sift, self.seed = documents, sift, seed

    def fit(self, X: Iterable[ImageSource], y: Any = None) -> Self:
        self.extractor_ = learn_features(_images(X), **self.get_params(deep=False))
        return self

    def fit_transform(self, X: Iterable[ImageSource], y: Any = None, **options: Any) -> np.ndarray:
        images = _images(X)  # a generator can be read only once
        return self.fit(images, y, **options).transform(images)

    def transform(self, X: Iterable[ImageSource]) -> np.ndarray:
        check_is_fitted(self)
        return self.extractor_.transform(_images(X))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        names = [
            f"layer{layer}_grid{side}_cell{cell}_topic{topic}"
            for layer, count in enumerate(self.extractor_.sizes)
            for side in PYRAMID
            for cell in range(side**2)
            for topic in range(count)
        ]
        return np.array(names, object)
