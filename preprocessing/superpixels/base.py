"""What every superpixel method has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from dpyseg.preprocessing.checks import check_count, make_plain
from dpyseg.preprocessing.features import Colour, Embedding, Feature, Texture
from dpyseg.preprocessing.graph import MAX_SUPERPIXELS, Graph
from dpyseg.preprocessing.images.picture import Picture


@dataclass(frozen=True)
class Superpixels(ABC):
    """A method that makes about `count` superpixels, or fewer on a very small image."""

    count: int = 1000
    #: The histograms that `preprocess` counts unless it is told otherwise.
    features: ClassVar[tuple[Feature, ...]] = (Colour(), Texture(), Embedding())

    def __post_init__(self) -> None:
        make_plain(self)
        check_count("count", self.count, MAX_SUPERPIXELS)

    @abstractmethod
    def __call__(self, picture: Picture) -> Graph: ...
