"""The sampler's view of added sites: hyperparameters, and the parameters of a user's own terms.

All of them lie in one vector on the real line, the hyperparameters first. Their densities are
whatever the program says, so it is run again at each new position.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to

from dpyseg.guides.base import prior_normal
from dpyseg.inference.reference.target import Regions, Target, as_array
from dpyseg.models.likelihoods.observing import ClassConditional
from dpyseg.models.tracing.dependencies import log_density
from dpyseg.models.tracing.probing import every_label
from dpyseg.models.tracing.structure import (
    ImageStructure,
    Program,
    Site,
    Structure,
    reread,
    retrace,
    trace_sites,
)
from dpyseg.preprocessing.data import Data


class Point(NamedTuple):
    """The model at one position of its added sites."""

    position: np.ndarray
    values: dict[str, Tensor]
    structure: Structure
    target: Target


class AddedSites:
    def __init__(self, model: Program, data: Data, structure: Structure) -> None:
        self.model, self.data, self.structure = model, data, structure
        self.hyperparameters = len(structure.hyperparameters)
        self.sites = [structure.sites[name] for name in structure.hyperparameters]
        self.sites += structure.gradient_sites
        self._transforms = [biject_to(site.prior.support) for site in self.sites]
        pairs = zip(self._transforms, self.sites, strict=True)
        self._shapes = [torch.Size(t.inverse_shape(site.value.shape)) for t, site in pairs]
        self.size = sum(shape.numel() for shape in self._shapes)
        self._terms = [name for image in structure.images for name in image.random_terms]
        self._base = Target.of(structure, data)
        #: By the images that share some classes, the (K, P) places of their parameters.
        self.class_rows: dict[tuple[int, ...], np.ndarray] = {}
        self.prior_curvatures = np.zeros(self.size)  #: of those parameters; 0 for the others
        ends = np.cumsum([shape.numel() for shape in self._shapes])
        for site, shape, end in zip(self.sites, self._shapes, ends, strict=True):
            if members := _described_images(site, structure):
                places = np.arange(end - shape.numel(), end).reshape(shape[0], -1)
                earlier = self.class_rows.get(members, places[:, :0])
                self.class_rows[members] = np.hstack([earlier, places])
                spread = as_array(prior_normal(site)[1].expand(shape))
                self.prior_curvatures[places] = spread.reshape(places.shape) ** -2

    def refusals(self) -> Iterator[str]:
        """One fixed map from the real line must reach all of a site's values."""
        again = trace_sites(self.model, self.data, seed=1)[0] if self.sites else {}
        for site, transform, shape in zip(self.sites, self._transforms, self._shapes, strict=True):
            zero = site.value.new_zeros(shape)
            if not biject_to(again[site.name].prior.support)(zero).equal(transform(zero)):
                yield f"the range of {site.name!r} depends on other draws"

    def positions(self, draws: Mapping[str, Tensor], count: int) -> np.ndarray:
        """(count, size), from draws of the sites."""
        pairs = zip(self._transforms, self.sites, strict=True)
        columns = [as_array(t.inv(draws[site.name])).reshape(count, -1) for t, site in pairs]
        return np.hstack([np.empty((count, 0)), *columns])

    def _values(self, position: Tensor) -> tuple[dict[str, Tensor], Any]:
        """The sites' values, and the log of the Jacobian."""
        values, log_jacobian = {}, 0.0
        parts = position.split([shape.numel() for shape in self._shapes]) if self.sites else ()
        for site, transform, shape, part in zip(
            self.sites, self._transforms, self._shapes, parts, strict=True
        ):
            values[site.name] = transform(real := part.reshape(shape).to(site.value))
            log_jacobian += transform.log_abs_det_jacobian(real, values[site.name]).double().sum()
        return values, log_jacobian

    def at(self, position: np.ndarray, earlier: Point | None = None) -> Point:
        """`earlier` only saves work."""
        values, log_jacobian = self._values(torch.from_numpy(position))
        structure, target = self.structure, self._base
        if self.hyperparameters:
            structure = reread(self.model, self.data, structure, values)
            target = Target.of(structure, self.data, earlier.target if earlier else target)
        sites = structure.sites
        if self._terms or structure.gradient_sites:
            labels = every_label(structure) if self._terms else {}
            sites = retrace(self.model, self.data, self.structure, values | labels)
            target = target.plus([_tables(image, sites) for image in structure.images])
        log_added = float(log_jacobian + _summed(sites, structure.global_terms))
        return Point(position, values, structure, replace(target, log_added=log_added))

    @torch.enable_grad()
    def log_conditional(
        self, position: np.ndarray, state: Sequence[Regions]
    ) -> tuple[float, np.ndarray]:
        """The log density of all the added sites given the labels, and its gradient."""
        real = torch.tensor(position, requires_grad=True)
        values, log_jacobian = self._values(real)
        for image, (labels, classes, _) in zip(self.structure.images, state, strict=True):
            values[image.labels.name] = torch.from_numpy(labels).to(image.labels.value)
            if site := image.categories:
                values[site.name] = torch.from_numpy(classes[:, None]).to(site.value)
        sites = retrace(self.model, self.data, self.structure, values)
        total = log_jacobian + _summed(sites, [*self.structure.global_terms, *self._terms])
        return total.item(), torch.autograd.grad(total, real)[0].numpy()


def _described_images(site: Site, structure: Structure) -> tuple[int, ...]:
    """The images whose likelihood has this site as a parameter, with a row for each class."""
    return tuple(
        number
        for number, image in enumerate(structure.images)
        if any(
            type(density := structure.sites[name].prior) is ClassConditional
            and any(site.value is parameter for parameter in density.parameters.values())
            for name in image.random_terms
        )
    )


def _summed(sites: Mapping[str, Site], names: Sequence[str]) -> Any:
    return sum(log_density(sites[name]).double().sum() for name in names)


def _tables(image: ImageStructure, sites: Mapping[str, Site]) -> tuple[Any, Any]:
    """The (N, T) and (N, K) log densities of an image's random terms, by region and by class."""
    by_label: Any = 0.0
    by_class: Any = 0.0
    for site in (sites[name] for name in image.random_terms):
        if type(site.prior) is ClassConditional:
            by_class += as_array(site.prior.by_class(site.value).clamp(min=-1e6))
        else:
            by_label += as_array(log_density(site).clamp(min=-1e6)).T
    return by_label, by_class


@dataclass(frozen=True, eq=False)
class Proposal:
    """Independent Gaussians on the added sites, a little wider than the guide's factors."""

    loc: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, positions: np.ndarray) -> Proposal:
        # Widening guards the tails, but in many dimensions it would waste every draw.
        widening = 1 + 0.5 / max(positions.shape[1], 1) ** 0.5
        return cls(positions.mean(0), widening * positions.std(0, ddof=1).clip(min=1e-6))

    def draw(self, rng: np.random.Generator, spread: float = 1.0) -> np.ndarray:
        return self.loc + spread * self.scale * rng.standard_normal(len(self.loc))

    def log_density(self, position: np.ndarray) -> float:
        noise = (position - self.loc) / self.scale
        return -float((noise**2 / 2 + np.log(self.scale * np.sqrt(2 * np.pi))).sum())
