"""Draws from a fit, each with what the model makes of it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from pyro.distributions import DirichletMultinomial
from torch import Tensor
from torch.nn import functional as F

from dpyseg.inference.draws import Latents, run_model, sample_latents
from dpyseg.inference.record import Fit
from dpyseg.models.basis import Basis
from dpyseg.models.distributions import FirstUnderThreshold, draw_counts, log_stick_weights
from dpyseg.models.isolation import isolated
from dpyseg.models.likelihoods.base import Likelihood
from dpyseg.models.likelihoods.counts import Appearance
from dpyseg.models.likelihoods.observing import ClassConditional
from dpyseg.models.probit import log_probit
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import ImageStructure, Site, Structure
from dpyseg.preprocessing import Scene


def fitted_structure(fit: Fit) -> Structure:
    with isolated(), torch.no_grad():
        return structure_of(fit.model, fit.data)


def observations(structure: Structure) -> list[Site]:
    """The observed data: not factors, nor latent sites that were conditioned."""
    known = [histogram.site for image in structure.images for histogram in image.observations]
    known += [image.borders for image in structure.images if image.borders]
    return known + [site for site in structure.others if site.observed and site.value.numel()]


def measured_sites(structure: Structure, image: ImageStructure) -> dict[str, Site]:
    """The sites of an image's counts and values under any `Likelihood`, by the table's name."""
    return {
        site.name.removeprefix(image.labels.name.removesuffix("labels")): site
        for site in observations(structure)
        if type(site.prior) is ClassConditional and site.prior.labels is image.labels.value
    }


def given_totals(site: Site) -> bool:
    """Whether an observed site is multinomial, and so says nothing about its rows' totals."""
    density = site.prior
    if isinstance(density, ClassConditional):
        if type(density.likelihood).density is Likelihood.density:
            return isinstance(density.likelihood, Appearance)
        density = density.likelihood.density(**density.parameters)
    while hasattr(density, "base_dist"):
        density = density.base_dist
    return isinstance(density, torch.distributions.Multinomial | DirichletMultinomial)


def has_label_terms(image: ImageStructure) -> bool:
    """Whether factors reshape the prior of the labels, which running the model ignores."""
    return image.has_label_terms and not image.labels.observed


def class_count(image: ImageStructure) -> int:
    """K: the number of categories or, without any, of regions."""
    return image.categories.prior.size if image.categories else image.size


def visible_rows(scene: Scene) -> np.ndarray:
    """(N,): whether each superpixel is observed."""
    return np.ones(len(scene), bool) if scene.visible is None else scene.visible


@dataclass(frozen=True, eq=False)
class Table:
    """One image's counts or values under a `Likelihood`, in each of S draws."""

    density: ClassConditional
    observed: Tensor  #: (N, D)
    parameters: dict[str, Tensor]  #: each (S, K, ...)
    region_classes: Tensor  #: (S, T)

    def classes(self, labels: Tensor) -> Tensor:
        """(S, N), given (S, N) labels."""
        return self.region_classes.gather(1, labels)

    def log_densities(self) -> Tensor:
        """(S, N, T): of each row in each region, at weight 1."""
        areas = self.density.measurement.areas
        # A user's density is promised no more than an axis of classes.
        flat = {name: x.flatten(0, 1)[:, None] for name, x in self.parameters.items()}
        by_class = self.density.likelihood.log_density(flat, self.observed, areas).float()
        draws = torch.arange(len(self.region_classes), device=by_class.device)
        return by_class.unflatten(0, (len(draws), -1))[draws[:, None], self.region_classes].mT

    def replicate(self, labels: Tensor, chosen: Tensor | None = None) -> Tensor:
        """New (S, N, D) data given (S, N) labels, or only the rows that a mask has chosen."""
        mask = torch.ones_like(labels, dtype=torch.bool) if chosen is None else chosen
        draws, rows = mask.nonzero().T
        classes, areas = self.classes(labels)[draws, rows], self.density.measurement.areas
        parameters = {name: x[draws, classes] for name, x in self.parameters.items()}
        likelihood, like = self.density.likelihood, self.observed[rows]
        if type(likelihood).draw is Appearance.draw and like.is_cpu:
            new = _multinomial(like.sum(1), parameters["appearance"])
        else:
            new = likelihood.draw(parameters, like, areas[rows]).float()
        return new.unflatten(0, labels.shape) if chosen is None else new


def _multinomial(totals: Tensor, probs: Tensor) -> Tensor:
    """As `draw_counts`, but in NumPy. Replicates are much of an export's time, and it is faster."""
    rng, shares = np.random.default_rng(int(torch.randint(2**62, ()))), probs.double().numpy()
    counts = rng.multinomial(totals.round().long().numpy(), shares / shares.sum(1, keepdims=True))
    return torch.from_numpy(counts).float()


@dataclass(frozen=True, eq=False)
class Replay:
    """The model's sites, with its latent ones at S draws."""

    structure: Structure
    sites: dict[str, Site]
    count: int = 1  #: S. A single draw may have no axis of its own in `sites`.

    def value(self, site: Site) -> Tensor:
        """(S, ...) of one of the structure's sites."""
        if site.observed:
            return site.value.expand(self.count, *site.value.shape)
        return self.sites[site.name].value.reshape(self.count, *site.value.shape)

    def replicate(self, site: Site) -> Tensor:
        """(S, ...) new data at an observed site. Multinomial counts keep their observed totals."""
        prior, shape = self.sites[site.name].prior, site.value.shape
        if isinstance(prior, torch.distributions.Multinomial):  # its total is often just a bound
            return draw_counts(site.value.sum(-1), prior.probs, shape)[None]
        if not prior.event_dim:  # outside a plate, one distribution may serve many observations
            prior = prior.expand(torch.broadcast_shapes(prior.batch_shape, shape))
        return prior.sample().reshape(self.count, *shape)

    def region_classes(self, image: ImageStructure) -> Tensor:
        """(S, T): each region's category or, without any, its own number."""
        if image.categories:
            return self.value(image.categories)[..., 0]
        return torch.arange(image.size, device=image.labels.value.device).expand(self.count, -1)

    def tables(self, image: ImageStructure) -> dict[str, Table]:
        """By the name of the counts or values."""
        classes, tables = self.region_classes(image), {}
        for name, site in measured_sites(self.structure, image).items():
            density = self.sites[site.name].prior
            parameters = {
                role: x.reshape(self.count, *site.prior.parameters[role].shape)
                for role, x in density.parameters.items()
            }
            tables[name] = Table(density, site.value, parameters, classes)
        return tables

    def label_log_probs(self, image: ImageStructure) -> Tensor:
        """(S, N, T): of each superpixel's label, given all but its own counts and values."""
        labels, prior = self.value(image.labels), self.sites[image.labels.name].prior
        if image.labels.observed:
            return F.one_hot(labels, image.size).float().log()
        if isinstance(prior, FirstUnderThreshold):
            assert image.sticks and image.layers
            basis = self.sites[image.layers.name].prior.basis
            log_probs = _first_layer(self.value(image.sticks), self.value(image.layers), basis)
        else:
            log_probs = prior.logits
            log_probs = log_probs.reshape(-1, *log_probs.shape[-2:])
        terms = log_probs.expand(*labels.shape, -1) + sum(image.potentials)
        terms = terms.contiguous()
        for ends, costs in image.cuts:
            own, other = torch.cat([ends, ends.flip(0)], 1)  # agreeing saves the cost of a cut
            saved = costs.to(terms).repeat(2).expand(self.count, -1)
            terms.view(self.count, -1).scatter_add_(1, own * image.size + labels[:, other], saved)
        return terms.log_softmax(-1)


def _first_layer(thresholds: Tensor, layers: Tensor, basis: Basis) -> Tensor:
    """(S, N, T) log probabilities of a label, given the (S, T-1, N) layers at other superpixels."""
    pull = (layers - layers @ basis.projection.T @ basis.loadings.T) / basis.noise
    mean = layers - pull / basis.precision_diagonal
    margins = (thresholds[..., None] - mean) * basis.precision_diagonal.sqrt()
    return log_stick_weights(*log_probit(margins.mT))


def batched_replays(fit: Fit, structure: Structure, given: Latents, count: int) -> Iterator[Replay]:
    """The model at draws of some sites, and at the prior of the others. Call it in `isolated`."""
    for size, sites in run_model(fit.model, fit.data, structure, given, count):
        yield Replay(structure, sites, size)


def replays(fit: Fit, count: int, seed: int) -> list[Replay]:
    """The model at each of some draws from the guide, with no axis of draws."""
    with isolated(seed), torch.no_grad():
        structure = structure_of(fit.model, fit.data)
        given = sample_latents(fit.model, fit.guide, fit.data, structure, count)
        runs = run_model(fit.model, fit.data, structure, given, count, batched=False)
        return [Replay(structure, sites) for _, sites in runs]
