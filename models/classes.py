"""Classes that a person has taught: the top of a multi-image model, over its images' regions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyro
import torch
from pyro import poutine
from pyro.distributions import Categorical, Dirichlet, Normal, constraints
from torch import Tensor

from dpyseg.models.base import checked_weights
from dpyseg.models.distributions import LazyDistribution
from dpyseg.models.dpy import DPY
from dpyseg.preprocessing.checks import check_positive, make_plain


@dataclass(frozen=True, eq=False)
class RegionLooks:
    """The regions of some images, each as one point."""

    count: int  #: of the classes
    marked: Tensor  #: (L, D)
    classes: Tensor  #: (L,) of those
    unmarked: Tensor  #: (U, D)
    shares: Tensor  #: (U,) of their images

    @property
    def size(self) -> int:
        return len(self.marked)


class Mixture(LazyDistribution):
    """A point from one of C spherical Gaussians, with the choice of that summed out."""

    support = constraints.real_vector

    def __init__(self, frequencies: Tensor, means: Tensor, variance: float) -> None:
        self.frequencies, self.means, self.spread = frequencies, means, variance
        super().__init__(torch.Size(), means.shape[-1:])

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.frequencies.log() + log_densities(value, self.means, self.spread)).logsumexp(
            -1
        )


def log_densities(looks: Tensor, means: Tensor, variance: float) -> Tensor:
    """(M, C): of (M, D) points under spherical Gaussians at (C, D) means."""
    squares = looks.square().sum(-1, keepdim=True) - 2 * looks @ means.T + means.square().sum(-1)
    return -(squares / variance + looks.shape[-1] * math.log(2 * math.pi * variance)) / 2


@dataclass(frozen=True, kw_only=True)
class TaughtClasses:
    """Each region has a look of its own, which scatters around that of its class.

    For classes k, and the regions t that `regions` finds in each image j::

        frequencies ~ Dirichlet(1/2)
        mean_k      ~ N(0, spread / shrinkage)
        class_jt    ~ Categorical(frequencies)          observed where a region has a mark
        look_jt     ~ N(mean[class_jt], spread)

    In `MultiImageDPY` a region has exactly the appearance of its category. A large one then
    outweighs any frequency, and a class with one mark claims as much as one with twenty.

    A look is the square roots of a region's shares of words, beside its mean values, in units in
    which the collection's looks have mean 0 and a total variance of 1. The sites are
    ``frequencies`` (C,), ``means`` (C, D), and the observed ``marked_classes`` (L,),
    ``marked_looks`` (L, D) and ``unmarked_looks`` (U, D), whose classes are summed out.

    Examples
    --------
    >>> from dpyseg.models import TaughtClasses
    >>> model = TaughtClasses(spread=0.05, context=0.0)
    """

    #: The model of one image. It observes the counts, and the marks.
    regions: DPY = DPY(
        detail=4.0, feature_weights={"colour": 2.0, "pattern": 0.5, "embedding": 0.3}, truncation=24
    )
    #: The variance of a look around its class's. With more, the common classes take more.
    spread: float = 0.08
    #: How many marked regions the prior on a class's mean is worth.
    shrinkage: float = 0.5
    #: What all the unmarked regions count for, as a multiple of the marked ones. Real classes are
    #: not Gaussian, so at their full weight they would pull the means to clusters of their own.
    unmarked_weight: float = 0.5
    #: By name, a factor on a histogram's or some values' part of a look. Any other has 1.
    look_weights: Mapping[str, float] | Sequence[tuple[str, float]] = ()
    #: A look is followed by the mean look of its image, times this.
    context: float = 0.8
    #: Classes spread further along the directions in which the whole collection does: by this
    #: many times a direction's share of the variance.
    stretch: float = 0.0
    #: For the intervals of cover, the log odds of classes are divided by this.
    temperature: float = 1.1

    def __post_init__(self) -> None:
        make_plain(self)
        if not isinstance(self.regions, DPY):
            raise TypeError(f"regions must be such as DPY(detail=4), not {self.regions!r}")
        for name in ("spread", "shrinkage", "temperature"):
            check_positive(name, getattr(self, name))
        for name in ("unmarked_weight", "context", "stretch"):
            if not (isinstance(x := getattr(self, name), int | float) and 0 <= x < math.inf):
                raise ValueError(f"{name} must be a number from 0 up, not {x!r}")
        object.__setattr__(self, "look_weights", checked_weights("look_weights", self.look_weights))

    def __call__(self, regions: RegionLooks) -> None:
        count, size = regions.count, regions.marked.shape[1]
        frequencies = pyro.sample("frequencies", Dirichlet(torch.full((count,), 0.5)))
        prior = Normal(torch.zeros(count, size), (self.spread / self.shrinkage) ** 0.5)
        means = pyro.sample("means", prior.to_event(2))
        with pyro.plate("marked", len(regions.marked)):
            classes = pyro.sample("marked_classes", Categorical(frequencies), obs=regions.classes)
            own = Normal(means[classes], self.spread**0.5).to_event(1)
            pyro.sample("marked_looks", own, obs=regions.marked)
        if len(regions.unmarked) and self.unmarked_weight:
            total = self.unmarked_weight * len(regions.marked)
            weights = (total * regions.shares / regions.shares.sum()).clamp(max=1)
            with pyro.plate("unmarked", len(weights)), poutine.scale(scale=weights):
                mixture = Mixture(frequencies, means, self.spread)
                pyro.sample("unmarked_looks", mixture, obs=regions.unmarked)
