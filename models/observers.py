"""The hyperprior on how one person's segmentation differs from another's."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from dpyseg.preprocessing.checks import make_plain


class Views(NamedTuple):
    """What each of B observers makes of the evidence at M places, and on the E borders between."""

    weights: np.ndarray  #: (B, M, F): factors on the weights of F histograms or values
    shifts: np.ndarray  #: (B, M): added to the strengths of the contours
    errors: np.ndarray | float = 0.0  #: (B, E): added to them too


@dataclass(frozen=True)
class Observers:
    """People differ in how finely they cut, and in what they attend to.

    Each observer sees the model with hyperparameters of their own::

        fineness(x)   = N(mean, 1) + locality * f(x),   f a smooth random function, less its mean
        ln weight     = the model's + detail * fineness(x) + N(0, attention^2)
        strength      = the image's + contours * fineness(x) + N(0, noise^2)

    A fit is that of an observer whose fineness is 0. Each draw of a segmentation takes a new one.
    """

    detail: float = 1.8  #: the standard deviation of the logarithm of `detail`
    contours: float = 0.8  #: that of the strength at which a border is cut
    attention: float = 0.5  #: that of the logarithm of each feature's weight
    #: People cut more finely than the one segmentation that agrees best with them all.
    mean: float = 0.1
    locality: float = 0.8  #: how much fineness varies within an image, against between observers
    noise: float = 0.8  #: the standard deviation with which each border's strength is misjudged

    def __post_init__(self) -> None:
        make_plain(self)
        for name in (each.name for each in fields(self)):
            least = -5 if name == "mean" else 0
            if not isinstance(x := getattr(self, name), int | float) or not least <= x <= 5:
                raise ValueError(f"the observers' {name} must lie in [{least}, 5], not {x!r}")

    def sample(
        self, count: int, places: np.ndarray, borders: int, features: int, rng: np.random.Generator
    ) -> Views:
        """`count` observers, at (M, 2) places. They span the range of each quantity evenly."""
        strata = rng.permuted(np.tile(np.arange(count), (1 + features, 1)), axis=1)
        overall, *own = ndtri((strata + rng.uniform(0.001, 0.999, strata.shape)) / count)
        phases = places @ rng.normal(0, 4, (count, 2, 4)) + rng.uniform(0, 2 * np.pi, (count, 1, 4))
        waves = np.cos(phases).sum(-1) / np.sqrt(2)
        local = self.locality * (waves - waves.mean(1, keepdims=True))
        fineness = self.mean + overall[:, None] + local
        attention = self.attention * np.transpose(own)[:, None]
        weights = np.exp(self.detail * fineness[..., None] + attention)
        errors = rng.normal(0, self.noise, (count, borders)) if self.noise else 0.0
        return Views(weights, self.contours * fineness, errors)
