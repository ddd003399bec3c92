"""Ways to cut a picture into superpixels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from dpyseg.preprocessing.features import Colour, Embedding, Feature, Texture
from dpyseg.preprocessing.flooding import flood
from dpyseg.preprocessing.graph import MAX_SUPERPIXELS, Graph
from dpyseg.preprocessing.picture import Picture


@dataclass(frozen=True)
class Superpixels(ABC):
    """A method that makes about `count` superpixels, or fewer on a very small image."""

    count: int = 1000
    #: The histograms that `preprocess` counts unless it is told otherwise.
    features: ClassVar[tuple[Feature, ...]] = (Colour(), Texture(), Embedding())

    def __post_init__(self) -> None:
        if not isinstance(self.count, int) or not 1 <= self.count <= MAX_SUPERPIXELS:
            raise ValueError(
                f"count must be a whole number from 1 to {MAX_SUPERPIXELS:,}, not {self.count!r}"
            )

    @abstractmethod
    def __call__(self, picture: Picture) -> Graph: ...


@dataclass(frozen=True)
class Watershed(Superpixels):
    """Compact watershed on the network's contours. This is the default."""

    pretrained: bool = False  #: whether DINOv2-small guides the network

    def __call__(self, picture: Picture) -> Graph:
        contours = picture.maps(self.pretrained).contours
        return Graph.from_superpixels(flood(contours, self.count), contours)
