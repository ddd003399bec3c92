"""Fitting `TaughtClasses`: the looks of regions, the bound, and the image to mark next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pyro import poutine
from pyro.distributions import constraints
from torch import Tensor
from torch.nn import functional as F

from dpyseg.guides.base import expected_log
from dpyseg.guides.classes import ClassGuide
from dpyseg.inference.bounds.closed_form import ClosedFormELBO
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.bounds.terms import Assignment, dirichlet_kl, total
from dpyseg.inference.run import Run
from dpyseg.models.classes import RegionLooks, TaughtClasses, log_densities
from dpyseg.models.isolation import isolated
from dpyseg.preprocessing.features import MEAN_SPECTRUM

STEPS, TOLERANCE = 100, 1e-3
MOST_DIRECTIONS = 384
LEAST_MARKED = 0.02  # the share of its image below which a person would not mark a region
TELLING = 0.75  # the chance of one class, given a word, above which that word is the class's own
SITES = {"frequencies", "means", "marked_classes", "marked_looks", "unmarked_looks"}


class ImageRegions(NamedTuple):
    """The M regions of one image."""

    #: By name, (M, D): the square roots of their shares of words, or their mean values.
    counts: dict[str, Tensor]
    values: dict[str, Tensor]
    shares: Tensor  #: (M,) of the image
    classes: Tensor  #: (M,) numbered from 0, or -1 where there is no mark

    def table(self, context: float) -> Tensor:
        """(M, S): the tables side by side and then, with any `context`, the image's mean."""
        own = torch.cat([*self.counts.values(), *self.values.values()], 1).double()
        return torch.cat([own, (self.shares.double() @ own).expand_as(own)], 1) if context else own


@dataclass(frozen=True, eq=False)
class LookSpace:
    """The affine map from `ImageRegions.table` to looks. Every image shapes it, marked or not."""

    centre: Tensor  #: (S,)
    axes: Tensor  #: (S, D)

    @classmethod
    def of(cls, model: TaughtClasses, images: Sequence[ImageRegions]) -> Self:
        table = torch.cat([image.table(model.context) for image in images])
        shares = torch.cat([image.shares for image in images]).double() / len(images)
        centre = shares @ table
        variances, first = shares @ (table - centre).square(), images[0]
        sizes = [x.shape[1] for x in (*first.counts.values(), *first.values.values())]
        scales, factors = [], dict(model.look_weights)
        parts = (x[: sum(sizes)].split(sizes) for x in (centre, variances))
        for name, means, own in zip([*first.counts, *first.values], *parts, strict=True):
            # Roots of shares have a scale in common. Values may be in any units.
            unit = 1.0 if name in first.counts else own.sum().sqrt().item() or 1.0
            units = torch.full_like(own, unit)
            if name == MEAN_SPECTRUM:  # and each band in its own
                varies = own.sqrt() > 1e-6 * means.abs()
                units = torch.where(varies, (own * varies.sum()).sqrt(), torch.inf)
            scales.append(factors.get(name, 1.0) / units)
        scale = torch.cat(scales + [model.context * x for x in scales if model.context])
        scaled = (table - centre) * scale
        spreads, directions = torch.linalg.eigh(scaled.T @ (shares[:, None] * scaled))
        spreads, directions = (
            spreads[-MOST_DIRECTIONS:].clamp(min=0),
            directions[:, -MOST_DIRECTIONS:],
        )
        shrunk = 1 / (1 + model.stretch * spreads / spreads.sum().clamp(min=1e-12))
        unit_total = (shrunk / (shrunk @ spreads).clamp(min=1e-12)).sqrt()
        return cls(centre.float(), (scale[:, None] * directions * unit_total).float())

    def looks(self, model: TaughtClasses, image: ImageRegions) -> Tensor:
        """(M, D)."""
        return (image.table(model.context).float() - self.centre) @ self.axes


@dataclass(frozen=True, eq=False)
class ClassFactors:
    """The posterior of the classes."""

    concentration: Tensor  #: (C,) of the Dirichlet on their frequencies
    means: Tensor  #: (C, D)

    def log_joint(self, looks: Tensor, variance: float) -> Tensor:
        """(M, C): E ln p(class, look). Their softmax is the posterior of each region's class."""
        return expected_log(self.concentration) + log_densities(looks, self.means, variance)


class ClassELBO(ClosedFormELBO):
    """The bound for `TaughtClasses` and `ClassGuide`, with the best q(class) of each region.

    `Trace_ELBO` sums the classes out given drawn frequencies, which is a little tighter.
    """

    def differentiable_loss(self, model: Any, guide: ClassGuide, data: RegionLooks) -> Tensor:
        return -self._evaluate(model, guide, data)[0]

    @torch.no_grad()
    def loss_and_grads(self, model: Any, guide: ClassGuide, data: RegionLooks) -> float:
        assert self.optim
        elbo, self.optim.pending = self._evaluate(model, guide, data)
        return -elbo.item()

    def _evaluate(
        self, model: Any, guide: ClassGuide, data: RegionLooks
    ) -> tuple[Tensor, list[Assignment]]:
        with poutine.block():
            trace = poutine.util.prune_subsample_sites(poutine.trace(model).get_trace(data))
        sites: Any = {name: x for name, x in trace.nodes.items() if x["type"] == "sample"}
        if others := sorted(sites.keys() - SITES):
            raise ValueError(f"ClassELBO cannot account for {others}: use Trace_ELBO")
        own = ClassFactors(*guide.params(data))
        pseudo_counts, prior = sites["frequencies"]["fn"].concentration, sites["means"]["fn"]
        variance = sites["marked_looks"]["fn"].variance[0, 0].item()
        members = F.one_hot(data.classes, data.count).float()
        elbo = total(members * own.log_joint(data.marked, variance)) + prior.log_prob(own.means)
        elbo = elbo - dirichlet_kl(own.concentration[None], pseudo_counts[None])
        counts, sums = members.sum(0), members.T @ data.marked
        if site := sites.get("unmarked_looks"):
            joint = own.log_joint(site["value"], site["fn"].spread)
            elbo = elbo + total(site["scale"] * joint.logsumexp(1))
            members = site["scale"][:, None] * joint.softmax(1)
            counts, sums = counts + members.sum(0), sums + members.T @ site["value"]
        draws = variance / prior.variance  # that the prior is worth
        means = (sums + draws * prior.mean) / (counts[:, None] + draws)
        moves = [Assignment(own.concentration, pseudo_counts + counts, constraints.positive)]
        return elbo, [*moves, Assignment(own.means, means)]


def region_looks(
    model: TaughtClasses, space: LookSpace, images: Sequence[ImageRegions], count: int
) -> RegionLooks:
    looks = torch.cat([space.looks(model, image) for image in images])
    classes, shares = (
        torch.cat(x) for x in zip(*((i.classes, i.shares) for i in images), strict=True)
    )
    marked = classes >= 0
    return RegionLooks(count, looks[marked], classes[marked], looks[~marked], shares[~marked])


def fit_classes(model: TaughtClasses, regions: RegionLooks) -> tuple[ClassFactors, list[float]]:
    """The posterior, and the ELBO before each step."""
    with isolated():
        guide, optim = ClassGuide(), NaturalGradient(1.0)
        run = Run(model, guide, regions, optim, ClassELBO(optim), TOLERANCE)
        run.advance(STEPS)
        with run.scope():
            return ClassFactors(*(x.detach() for x in guide.params(regions))), run.history


def telling_words(
    model: TaughtClasses, space: LookSpace, factors: ClassFactors, images: Sequence[ImageRegions]
) -> Tensor:
    """(V,): for each word of the first histogram, the one class that has it, or -1.

    Such words in a region of another class are things too small for regions of their own.
    """
    if not images[0].counts:
        return torch.zeros(0, dtype=torch.long)
    roots = torch.zeros(len(factors.means), next(iter(images[0].counts.values())).shape[1])
    for image in images:
        best = factors.log_joint(space.looks(model, image), model.spread).argmax(1)
        own = image.shares[:, None].sqrt() * next(iter(image.counts.values()))
        roots.index_add_(0, torch.where(image.classes < 0, best, image.classes), own)
    chances, owners = F.normalize(F.normalize(roots).square(), 1, 0).max(0)
    return torch.where(chances > TELLING, owners, -1)


def worth_marking(
    model: TaughtClasses, space: LookSpace, images: Sequence[ImageRegions], count: int
) -> list[int]:
    """The numbers of up to `count` unmarked images, the most useful first.

    Marking an image would bring a mark nearer to the regions, in all images, that look like its
    own. Each is chosen to bring the most area the furthest, given that those before it are marked.
    """
    looks = torch.cat([space.looks(model, image) for image in images])
    owners = torch.cat([torch.full_like(image.classes, n) for n, image in enumerate(images)])
    classes, shares = (
        torch.cat(x) for x in zip(*((i.classes, i.shares) for i in images), strict=True)
    )
    marked, large = classes >= 0, shares >= LEAST_MARKED
    nearest = torch.cdist(looks[large], looks[marked]).amin(1).square()
    distances = torch.cdist(looks[large], looks[large]).square()
    reach = distances.new_full((len(images), len(nearest)), torch.inf)
    reach.scatter_reduce_(0, owners[large, None].expand_as(distances), distances, "amin")
    free, chosen = ~np.isin(np.arange(len(images)), owners[marked]), list[int]()
    while len(chosen) < count and free.any():
        gains = (nearest - reach).clamp(min=0) @ shares[large]
        chosen.append(int(np.where(free, gains, -1).argmax()))
        nearest, free[chosen[-1]] = torch.minimum(nearest, reach[chosen[-1]]), False
    return chosen
