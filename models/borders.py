"""The likelihood of the contours on the borders between superpixels."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from pyro.distributions import Normal, constraints
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from dpyseg.models.distributions import LazyDistribution
from dpyseg.preprocessing.checks import check_positive, make_plain
from dpyseg.preprocessing.graph import Graph

FAINTEST = 1e-3  # contours are measured between this and 1 less this
USUAL_DETAIL = 0.7


@dataclass(frozen=True)
class Borders:
    """Each border's contour is observed, with one density inside regions and another between them.

    A contour c from 0 to 1 is measured by its strength (2c - 1) / sqrt(c (1 - c)). That is 0 at one
    half, and falls ever faster towards no contour at all. For a border e of length l_e, in sides of
    an average superpixel::

        strength_e ~ N(`between` if its ends have different labels else `inside`, spread^2 / l_e)

    A weak contour is thus evidence that two superpixels belong together, and a strong one is
    evidence that they do not. A long border is the mean of many measurements, and so is surer. An
    image that has no contours at all has no such observation.

    Whoever cuts more finely takes fainter contours for borders. So the two means are those at the
    usual `detail` of 0.7, and both fall by ``per_detail * ln(detail / 0.7)``.
    """

    inside: float = -9.84  #: the mean strength within a region
    between: float = 8.21  #: the mean strength between two regions
    spread: float = 1.45  #: the standard deviation on a border of unit length
    per_detail: float = 0.4  #: how far the means fall when `detail` grows by a factor of e

    def __post_init__(self) -> None:
        make_plain(self)
        check_positive("spread", self.spread)
        for name in ("inside", "between", "per_detail"):
            if not isinstance(x := getattr(self, name), int | float) or not math.isfinite(x):
                raise ValueError(f"{name} must be a finite number, not {x!r}")
        if self.between < self.inside:
            raise ValueError(f"between must be at least inside ({self.inside}), not {self.between}")

    def fall(self, detail: float | None) -> float:
        """How far both means lie below `inside` and `between` in a model with this `detail`."""
        return self.per_detail * math.log(detail / USUAL_DETAIL) if detail else 0.0

    def at(self, detail: float | None) -> Self:
        """The densities in a model with this `detail`."""
        fall = self.fall(detail)
        return replace(self, inside=self.inside - fall, between=self.between - fall, per_detail=0.0)

    @property
    def slope(self) -> float:
        """The log odds of a cut gain this much per unit of strength and of length."""
        return (self.between - self.inside) / self.spread**2

    @property
    def neutral(self) -> float:
        """The strength that is no evidence either way."""
        return (self.between + self.inside) / 2


def strengths_of(graph: Graph) -> np.ndarray:
    """(E,): what `Borders` observes."""
    contours = graph.contours.clip(FAINTEST, 1 - FAINTEST)
    return (2 * contours - 1) / np.sqrt(contours * (1 - contours))


def contours_of(strengths: np.ndarray) -> np.ndarray:
    """The reverse of `strengths_of`."""
    return (1 + strengths / np.sqrt(4 + strengths**2)) / 2


class BorderConditional(LazyDistribution):
    """The contour strength on each of an image's E borders, given the labels at `source`."""

    support = constraints.real

    def __init__(
        self,
        borders: Borders,
        graph: Graph,
        labels: Tensor,
        source: str,
        detail: float | None = None,
    ) -> None:
        self.declared, self.borders = borders, borders.at(detail)
        self.graph, self.labels, self.source = graph, labels, source
        self.ends = torch.from_numpy(graph.edges).to(labels.device).T
        self._guide = _enumerated_factor(labels)
        self._enumerated = self._guide is not None or labels.shape[-1] != len(graph)
        draws = () if self._enumerated else labels.shape[:-1]
        super().__init__(torch.Size((*draws, len(graph.edges))))

    def log_densities(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """(..., E) twice: of each border, inside a region and between two."""
        return self._normal(0.0).log_prob(value), self._normal(1.0).log_prob(value)

    def log_prob(self, value: Tensor) -> Tensor:
        inside, between = self.log_densities(value)
        each = torch.lerp(inside, between, self._cut())
        # Known labels have no axis of particles, and each particle must still count the borders.
        return each.expand(torch.broadcast_shapes(each.shape, self.batch_shape))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._normal(self._cut()).expand(self._extended_shape(sample_shape)).sample()

    def _normal(self, cut: Tensor | float) -> Normal:
        own = self.borders
        lengths = self.ends.new_tensor(self.graph.relative_lengths, dtype=torch.float32)
        return Normal(own.inside + cut * (own.between - own.inside), own.spread * lengths.rsqrt())

    def _cut(self) -> Tensor:
        """Whether each border is cut or, for labels that are being enumerated, the chance of that.

        Pyro enumerates each label on its own, so no pair is ever seen together. But the ELBO needs
        only the expectation, and labels in a plate are independent under the guide.
        """
        first, second = self.ends
        if not self._enumerated:
            return (self.labels[..., first] != self.labels[..., second]).float()
        if self._guide is None:
            raise ValueError(
                f"observed borders tie the labels together, so {self.source!r} cannot be summed "
                "out of the model: enumerate it in the guide, as dpyseg.fit and dpyseg's guides "
                "do, or declare the model with borders=None"
            )
        probs = getattr(self._guide, "independent_logits", self._guide.logits).exp()
        probs = probs.expand(*probs.shape[:-2], len(self.graph), -1)
        return 1 - (probs[..., first, :] * probs[..., second, :]).sum(-1)


def _enumerated_factor(labels: Tensor) -> Any:
    """The distribution over which a guide has enumerated these labels, if one has.

    The site is found by its value, since a handler may have renamed it.
    """
    for handler in _PYRO_STACK:
        if isinstance(handler, ReplayMessenger) and handler.trace:
            for site in handler.trace.nodes.values():
                if site.get("value") is labels and "_enumerate_dim" in (site.get("infer") or ()):
                    return site["fn"]
    return None
