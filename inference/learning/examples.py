"""What hyperparameters are learned from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dpyseg.preprocessing.data import Data


class Example(NamedTuple):
    """One image, and the segmentations that P people made of it."""

    data: Data
    people: np.ndarray  #: (P, N) the segment of each superpixel, or -1 where a person gave none
    #: How far (N,) labels of its superpixels are from the people's segmentations.
    loss: Callable[[np.ndarray], float]


def rounded(x: float) -> float:
    """To three figures, so that a learned declaration prints well."""
    return float(f"{x:.3g}")
