"""Superpixels for any number of bands, with no trained weights."""

from dataclasses import dataclass, replace
from typing import ClassVar

from dpyseg.preprocessing.checks import check_positive
from dpyseg.preprocessing.components import WIDEST, steps_of
from dpyseg.preprocessing.features import Components, Feature
from dpyseg.preprocessing.graph import MAX_SUPERPIXELS, Graph
from dpyseg.preprocessing.images.picture import Picture
from dpyseg.preprocessing.superpixels.base import Superpixels
from dpyseg.preprocessing.superpixels.watershed import basins_of


@dataclass(frozen=True)
class StepWatershed(Superpixels):
    """Compact watershed on the steps in an image's `Components`, which also give the contours.

    There are more than `count` if they would be over `widest` pixels across, or if plain steps
    enclose more things than that.
    """

    widest: float = WIDEST
    contrast: float = 1.5  #: the slope over the noise at which a border's contour is one half
    features: ClassVar[tuple[Feature, ...]] = (Components(),)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("widest", self.widest)
        check_positive("contrast", self.contrast)

    def __call__(self, picture: Picture) -> Graph:
        steps = steps_of(picture)
        count = max(self.count, min(int(steps.slopes.size / self.widest**2), MAX_SUPERPIXELS // 2))
        graph = Graph.from_superpixels(basins_of(steps, steps.relief, count))
        return replace(graph, contours=steps.contours(graph, self.contrast))
