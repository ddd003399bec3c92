"""What a model's added sites contribute to the ELBO, and a natural-gradient step on their factors.

Their densities are whatever the user wrote, so the model is run at an antithetic pair of draws.
The labels stay summed out: each run gives a table over all regions or classes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import biject_to

from dpyseg.guides import DPYGuide, Guide
from dpyseg.guides.base import prior_normal
from dpyseg.inference.bounds.dpy import layers_in_use
from dpyseg.inference.bounds.terms import Assignment, tail_sums, total
from dpyseg.models.likelihoods.observing import ClassConditional
from dpyseg.models.tracing.dependencies import log_density
from dpyseg.models.tracing.probing import every_label
from dpyseg.models.tracing.structure import ImageStructure, Site, Structure

#: Runs the model with some sites at other values, and returns all of its sites.
Rerun = Callable[[Mapping[str, Tensor]], dict[str, Site]]

PRECISION_RATIOS = (0.5, 4.0)  # the least and most by which one step multiplies a precision
LEAST_RATE = 0.05


@dataclass
class Pace:
    """How far one site's means may move. Steps that turn back are shortened (Kesten's rule)."""

    reach: Tensor  #: half the spread of the prior
    rate: float = 1.0
    last: Tensor | None = None

    def damped(self, move: Tensor, scale: Tensor) -> Tensor:
        limit = self.reach.maximum(2 * scale)
        move = move.clamp(-limit, limit)
        if self.last is not None:
            turned = total(move * self.last / scale.square()) < 0
            self.rate = max(0.6 * self.rate, LEAST_RATE) if turned else min(1.4 * self.rate, 1.0)
        self.last = move
        return self.rate * move


class AddedTerms:
    """One estimate. For a step, each draw lies one standard deviation from the mean.

    That is exact for a quadratic and far steadier than Gaussian draws, but it is not unbiased.
    Given `choices`, the labels and categories are held at those values.
    """

    def __init__(
        self,
        structure: Structure,
        guide: Guide,
        rerun: Rerun,
        stepping: bool,
        choices: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._structure, self._choices = structure, choices
        self._terms = {name: image for image in structure.images for name in image.random_terms}
        self._live = {
            i: _live_regions(guide, i) for i in self._terms.values() if stepping and not choices
        }
        known = {*structure.global_terms, *self._terms}
        self._params = {s: guide.normal(s) for s in structure.gradient_sites if s.name in known}
        self._normals = {
            site: [x.detach().requires_grad_() if stepping else x for x in pair]
            for site, pair in self._params.items()
        }
        #: The part that depends on no label, with the entropy of the factors.
        self.value: Any = 0.0
        #: (N, T) expected log densities by region, and (N, K) ones by category.
        self.by_region: dict[ImageStructure, Any] = defaultdict(float)
        self.by_category: dict[ImageStructure, Any] = defaultdict(float)
        with torch.set_grad_enabled(stepping or torch.is_grad_enabled()):
            for name in structure.roots:
                self._add_root(structure.sites[name])
            noises = {site: torch.randn_like(loc) for site, (loc, _) in self._normals.items()}
            noises = {site: x.sign() for site, x in noises.items()} if stepping else noises
            if self._terms or set(structure.global_terms) - set(structure.roots):
                signs = (1, -1) if noises else (1,)
                for sign in signs:
                    self._add_draw(rerun, {s: sign * x for s, x in noises.items()}, 1 / len(signs))
                for site, noise in () if stepping else noises.items():
                    self._cancel_noise(site, noise)
            for _, scale in self._params.values():
                self.value = self.value + total(scale.log() + math.log(2 * math.pi * math.e) / 2)

    def table(self, image: ImageStructure, probs: Tensor | None) -> Any:
        """(N, T): the expected log density under each region, given any (T, K) q(category)."""
        table = self.by_region.get(image, 0.0)
        if probs is not None and image in self.by_category:
            table = table + self.by_category[image] @ probs.T
        return table

    def _add_root(self, site: Site) -> None:
        """A density that needs no run of the model can have many draws: a Latin hypercube."""
        if site not in self._normals:
            self.value = self.value + total(log_density(site))
            return
        loc, scale = self._normals[site]
        count = min(max(2**15 // loc.numel(), 8), 256)
        jitter, strata = torch.rand(2, *loc.shape, count, device=loc.device)
        levels = ((strata.argsort(-1) + jitter) / count).clamp(1e-6, 1 - 1e-6).movedim(-1, 0)
        value, log_jacobian = _constrained(site, loc + scale * torch.special.ndtri(levels))
        self.value = self.value + (total(site.prior.log_prob(value)) + log_jacobian) / count

    def _add_draw(self, rerun: Rerun, noises: dict[Site, Tensor], weight: float) -> None:
        structure, values = self._structure, {}
        for site, (loc, scale) in self._normals.items():
            values[site.name], log_jacobian = _constrained(site, loc + scale * noises[site])
            if site.name not in structure.roots:
                self.value = self.value + weight * log_jacobian
        sites = rerun(
            values | dict(self._choices or (every_label(structure) if self._terms else {}))
        )
        summed = [name for name in structure.global_terms if name not in structure.roots]
        if self._choices:
            summed += self._terms
        for name in summed:
            self.value = self.value + weight * total(sites[name].prior.log_prob(sites[name].value))
        if not self._choices:
            self._add_tables(sites, weight)

    def _add_tables(self, sites: Mapping[str, Site], weight: float) -> None:
        for name, image in self._terms.items():
            prior, value = sites[name].prior, sites[name].value
            by_class = type(prior) is ClassConditional
            table = (
                prior.by_class(value, self._live.get(image))
                if by_class
                else prior.log_prob(value).T.float()
            )
            if not image.categories:
                table = torch.cat([table, table[:, -1:].expand(-1, image.size - table.shape[1])], 1)
            tables = self.by_category if by_class and image.categories else self.by_region
            tables[image] = tables[image] + weight * table.clamp(min=-1e6)

    def _cancel_noise(self, site: Site, noise: Tensor) -> None:
        """Add a term of mean zero, which near the optimum mirrors the draws' quadratic noise."""
        share: Any = 1.0
        if site.name in self._structure.roots:
            ratio = self._params[site][1].detach() / prior_normal(site)[1]
            share = (1 - ratio.square()).clamp(min=0)
        self.value = self.value + total(share * (noise.square() - 1)) / 2

    def step(
        self, size: float, paces: dict[str, Pace], weighted: list[tuple[Tensor, Any]]
    ) -> list[Assignment]:
        """A Newton step on each mean, and a move of each precision towards its curvature.

        `weighted` pairs each of the tables with the probabilities that weigh it.
        """
        if not self._normals:
            return []
        with torch.enable_grad():
            objective = self.value + sum(total(probs * table) for probs, table in weighted)
        leaves = [x for pair in self._normals.values() for x in pair]
        slopes = torch.autograd.grad(objective, leaves, retain_graph=True, materialize_grads=True)
        moves = []
        for number, (site, (loc, scale)) in enumerate(self._params.items()):
            if site.name not in paces:
                paces[site.name] = Pace(prior_normal(site)[1] / 2)
            slope, spread_slope = (x.nan_to_num() for x in slopes[2 * number : 2 * number + 2])
            curvature = -spread_slope * scale  # as a multiple of the present precision
            ratio = (1 + size * (curvature - 1)).clamp(*PRECISION_RATIOS)
            newton = slope * scale.square() / ratio.maximum(curvature)
            finest = 1e-5 * loc.abs().maximum(paces[site.name].reach)  # that float32 resolves
            moves += [
                Assignment(loc, loc + paces[site.name].damped(size * newton, scale)),
                Assignment(scale, (scale * ratio.rsqrt()).maximum(finest), constraints.positive),
            ]
        return moves


def _live_regions(guide: Guide, image: ImageStructure) -> int | None:
    """The regions in use, one that may open, and one to stand for all the closed ones."""
    messages = guide.messages(image)
    if image.categories or messages is None or not (isinstance(guide, DPYGuide) and messages.any()):
        return None
    return layers_in_use(messages) + 2


def with_equal_tail(messages: Tensor, counted: Tensor) -> Tensor:
    """Average the messages of the empty regions at the end, which then cost no time."""
    live = int(tail_sums(counted.sum(0)).count_nonzero())
    closed = messages[:, live:]
    return torch.cat([messages[:, :live], closed.mean(1, keepdim=True).expand_as(closed)], 1)


def _constrained(site: Site, real: Tensor) -> tuple[Tensor, Tensor]:
    transform = biject_to(site.prior.support)
    value = transform(real)
    return value, total(transform.log_abs_det_jacobian(real, value))
