"""The model of one object, given clicks: a single thresholded layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import pyro
import torch
from pyro.distributions import Bernoulli, Dirichlet, MultivariateNormal, constraints
from torch import Tensor
from torch.nn import functional as F

from dpyseg.models.distributions import LazyDistribution
from dpyseg.models.probit import log_probit
from dpyseg.preprocessing.canvas import Canvas

FRAME_POINTS = 24
MOST_LANDMARKS = 192  # clicked superpixels on which the layer is conditioned; strokes cover more
SURE = 40.0  # the log odds of a superpixel that is clicked, or that lies outside the box
JITTER = 3e-3

#: A number or, while `training/learn_selection.py` learns it, a tensor.
Number = Any

#: The latest layer and frame, and the (F, N) ties to it, which stay the same from click to click.
_FRAMES: WeakKeyDictionary[Canvas, tuple[Any, Tensor, Tensor]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Clicks:
    """What a person has said about the superpixels of a canvas."""

    canvas: Canvas
    superpixels: Tensor  #: (M,), each once
    sides: Tensor  #: (M,): 1 inside the object, -1 outside, and 0 if it has clicks of both kinds
    frame: Tensor  #: (F,): the superpixels at even steps around the box or, without one, the image
    beyond: Tensor | None = None  #: (N,): with a box, the share of each that lies outside it

    @property
    def size(self) -> int:
        return len(self.canvas.scene)


@dataclass(frozen=True)
class Closeness:
    """One term of the layer's covariance: ``variance * exp(-sum of rate * distance)``."""

    variance: Number
    frame: Number  #: how far the layer's mean falls where this term ties it to the frame
    place: Number = 0.0  #: on the squared distance in the image, whose area is 1
    embedding: Number = 0.0  #: on the squared distance in the contour network's embedding
    colour: Number = 0.0  #: on the distance in CIELAB, over 50
    patches: Number = 0.0  #: on the cosine distance between DINOv2's features, if there are any


class Words(LazyDistribution):
    """(N, V) counts, each row from the words of its side, to the power `weight`.

    The multinomial coefficient, which no site changes, is left out.
    """

    support = constraints.real_vector

    def __init__(self, appearance: Tensor, inside: Tensor, weight: Number) -> None:
        self.appearance, self.inside, self.weight = appearance, inside, weight
        super().__init__(inside.shape, appearance.shape[-1:])

    def log_prob(self, value: Tensor) -> Tensor:
        outside, inside = (self.appearance.clamp(min=1e-37).log() @ value.T).split(1, -2)
        return self.weight * (outside + (inside - outside) * self.inside)


@dataclass(frozen=True)
class ObjectLayer:
    """An object is where one Gaussian-process layer lies above zero.

    For superpixels i, the clicked ones c, and the two sides s::

        u         ~ GP(mean, kernel)
        u_c       = +1 or -1                  a click lies well inside or outside the object
        inside_i  ~ Bernoulli(Phi(E[u_i | u_c] / sqrt(noise + doubt * Var[u_i | u_c])))
        theta_s   ~ Dirichlet(concentration)                              for each histogram
        x_i       ~ Mult(theta[inside_i]) ** weight
        each border that is cut costs bond * its length * exp(-sharpness * its contour)

    The kernel is the sum of the `terms` and of `groups`, by which superpixels are correlated as far
    as weak borders join them. The mean is lower wherever the kernel ties a superpixel to the
    frame, or its groups reach out of the box. What the clicks leave open of the layer is
    taken as independent noise, as in `Basis`, and the borders tie neighbours together in its place.

    The sites are the observed ``clicks`` (M,), ``inside`` (N,), ``cuts``, and for each histogram,
    say colour, ``colour_words_appearance`` (2, V) and the observed ``colour_words`` (N, V).
    """

    terms: tuple[Closeness, ...]
    groups: tuple[Number, ...]  #: the variance that each level of `Canvas.levels` adds
    group_frame: Number  #: as `Closeness.frame`, for the groups
    mean: Number
    box_mean: Number  #: in place of `mean`, within a box
    box_frame: Number  #: a factor on the ties to the frame, when that is a box's
    box_leak: Number  #: how far that falls for a group which lies wholly outside the box
    noise: Number
    doubt: Number
    weights: Mapping[str, Number]  #: by histogram, the draws that an average superpixel is worth
    concentration: Number
    bond: Number
    sharpness: Number
    #: Added to the log odds of pixels, since people count the blur at an edge as the object's.
    rim: Number
    #: The log odds of pixels are divided by this, since a mean-field posterior is too sure.
    temperature: Number

    def __call__(self, clicks: Clicks) -> None:
        scene, graph = clicks.canvas.scene, clicks.canvas.scene.graph
        prior = Bernoulli(logits=self._log_odds(clicks))
        appearances = {}
        with pyro.plate("sides", 2, dim=-2):
            for name, counts in scene.counts.items():
                flat = Dirichlet(self.concentration * torch.ones(counts.shape[1]))
                appearances[name] = pyro.sample(f"{name}_appearance", flat)
        with pyro.plate("superpixels", len(scene), dim=-1):
            inside = pyro.sample("inside", prior)
            for name, counts in scene.counts.items():
                weight = self.weights[name] / graph.areas.mean()
                pyro.sample(name, Words(appearances[name][..., 0, :], inside, weight), obs=counts)
        lengths, contours = (
            torch.tensor(x).float() for x in (graph.relative_lengths, graph.contours)
        )
        costs = self.bond * lengths * torch.exp(-self.sharpness * contours)
        ends = torch.from_numpy(graph.edges).T
        with pyro.plate("image", 1, dim=-1):
            pyro.sample("cuts", CutCosts(ends, costs, inside), obs=costs)

    def covariances(self, canvas: Canvas, chosen: Tensor) -> Tensor:
        """(terms + 1, M, N): each term's between some superpixels and all, and the groups'."""
        values = canvas.scene.values
        places = torch.from_numpy(canvas.scene.graph.centres).float()
        distances = {"place": _squared(places, chosen)}
        distances["embedding"] = _squared(values["embedding"], chosen)
        distances["colour"] = _squared(values["colour"], chosen).sqrt()
        if "patches" in values:
            distances["patches"] = 1 - values["patches"][chosen] @ values["patches"].T
        rates = torch.stack([_vector(getattr(t, name) for name in distances) for t in self.terms])
        parts = torch.tensordot(-rates, torch.stack([*distances.values()]), 1).exp()
        parts = parts * _vector(term.variance for term in self.terms)[:, None, None]
        # Groups are nested, so two superpixels share all the levels from some level on.
        shared = (canvas.levels[:, chosen, None] == canvas.levels[:, None]).sum(0)
        return torch.cat(
            [parts, F.pad(_vector(self.groups).flip(0).cumsum(0), (1, 0))[shared[None]]]
        )

    @property
    def variance(self) -> Number:
        """That of the layer at any superpixel, before the clicks."""
        return sum(term.variance for term in self.terms) + sum(self.groups)

    def _mean(self, clicks: Clicks) -> Tensor:
        canvas, graph = clicks.canvas, clicks.canvas.scene.graph
        known = _FRAMES.get(canvas)
        if not (known and known[0] is self and known[1].equal(clicks.frame)):
            weights = _vector([*(term.frame for term in self.terms), self.group_frame])
            ties = torch.tensordot(weights, self.covariances(canvas, clicks.frame), 1)
            known = _FRAMES[canvas] = self, clicks.frame, ties / FRAME_POINTS
        # Where hardly any border parts it from a click, as in a sky, the object reaches the frame.
        finest = canvas.levels[0]
        apart = ~torch.isin(finest[clicks.frame], finest[clicks.superpixels[clicks.sides > 0]])
        fall = apart.float() @ known[2]
        if clicks.beyond is None:
            return self.mean - fall
        areas, leak = torch.from_numpy(graph.areas).float(), torch.zeros(len(graph))
        for variance, level in zip(self.groups, canvas.levels, strict=True):
            shares = level.bincount(areas * clicks.beyond) / level.bincount(areas)
            leak = leak + variance * shares.sqrt()[level]
        return self.box_mean - self.box_frame * fall - self.box_leak * leak

    def _log_odds(self, clicks: Clicks) -> Tensor:
        """Observe the layer at the clicks, and return the (N,) prior log odds of being inside."""
        mean, left = self._mean(clicks), torch.ones(clicks.size)
        if count := len(clicks.superpixels):
            kept = slice(None, None, -(-count // MOST_LANDMARKS))
            chosen, sides = clicks.superpixels[kept], clicks.sides[kept]
            columns = self.covariances(clicks.canvas, chosen).sum(0)
            inner = columns[:, chosen] + JITTER * torch.eye(len(chosen))
            root = torch.linalg.cholesky(inner.double()).float()
            pyro.sample("clicks", MultivariateNormal(mean[chosen], scale_tril=root), obs=sides)
            table = torch.cat([(sides - mean[chosen])[:, None], columns], 1)
            white = torch.linalg.solve_triangular(root, table, upper=False)
            mean = mean + white[:, 0] @ white[:, 1:]
            left = (1 - white[:, 1:].square().sum(0) / self.variance).clamp(min=0)
        margins = mean * (self.noise + self.doubt * left).rsqrt()
        log_odds = torch.sub(*log_probit(margins)).clamp(-SURE, SURE)
        if clicks.beyond is not None:
            log_odds = log_odds.masked_fill(clicks.beyond == 1, -SURE)
        return log_odds.index_put((clicks.superpixels,), SURE * clicks.sides)


class CutCosts(LazyDistribution):
    """A factor: minus the cost of each border whose (2, E) ends lie on different sides."""

    support = constraints.real_vector

    def __init__(self, ends: Tensor, costs: Tensor, inside: Tensor) -> None:
        self.ends, self.costs, self.inside = ends, costs, inside
        super().__init__(torch.Size((*inside.shape[:-1], 1)), costs.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        cut = self.inside[..., self.ends[0]] != self.inside[..., self.ends[1]]
        return -(self.costs * cut).sum(-1, keepdim=True)


def _squared(points: Tensor, chosen: Tensor) -> Tensor:
    """(M, N) squared distances. Differences are exact near zero, where a product is not."""
    return torch.cdist(points[chosen], points, compute_mode="donot_use_mm_for_euclid_dist").square()


def _vector(numbers: Any) -> Tensor:
    return torch.stack([torch.as_tensor(x) for x in numbers])
