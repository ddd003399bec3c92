"""Visual words from a pretrained vision transformer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpyseg.preprocessing.checks import check_count, plain
from dpyseg.preprocessing.contours.maps import GUIDE_PATCHES
from dpyseg.preprocessing.contours.model_files import model_name
from dpyseg.preprocessing.contours.transformer import DEFAULT_MODEL
from dpyseg.preprocessing.exclusion import exclusive
from dpyseg.preprocessing.features import KINDS, Embedding, Feature, Mean, directions
from dpyseg.preprocessing.images.picture import Picture
from dpyseg.preprocessing.superpixels.base import Superpixels
from dpyseg.preprocessing.superpixels.watershed import Watershed


@dataclass(frozen=True)
class Pretrained(Feature):
    """The patch features of a transformer, named as on Hugging Face or by its folder."""

    words: int | tuple[int, ...] = KINDS
    model: str = DEFAULT_MODEL
    patches: int = 324  #: about this many cover an image

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("patches", self.patches, 10**6)
        object.__setattr__(self, "model", model_name(self.model))

    @exclusive()
    def describe(self, picture: Picture) -> np.ndarray:
        return directions(picture.patch_features(self.model, self.patches))


def pretrained_features(choice: bool | str) -> tuple[Pretrained, ...]:
    """None for False, the default model's for True, or those of a model's name or folder."""
    name: Any = DEFAULT_MODEL if plain(choice) is True else choice
    return (Pretrained(model=name),) if choice else ()


def with_pretrained(
    superpixels: Superpixels, features: Sequence[Feature], choice: bool | str
) -> tuple[Superpixels, tuple[Feature, ...]]:
    """The methods that make the most of a transformer. Only the default one guides contours."""
    if choice not in (True, DEFAULT_MODEL) or type(superpixels) is not Watershed:
        return superpixels, (*features, *pretrained_features(choice))
    guided = [_guided(feature) for feature in features]
    # The guided embedding says far more than its words keep.
    if Embedding(pretrained=True) in guided and Mean(Embedding(pretrained=True)) not in guided:
        guided.append(Mean(Embedding(pretrained=True)))
    return replace(superpixels, pretrained=True), (*guided, Pretrained(32, patches=GUIDE_PATCHES))


def _guided(feature: Feature) -> Feature:
    if type(feature) is Mean:
        return Mean(_guided(feature.feature))
    return replace(feature, pretrained=True) if type(feature) is Embedding else feature
