"""Draws from a fit, each with what the model makes of it."""

from dataclasses import dataclass

import torch
from pyro import poutine
from torch import Tensor

from dpyseg.inference.draws import draw
from dpyseg.inference.record import Fit
from dpyseg.models.distributions import FirstUnderThreshold, WordCounts, draw_counts
from dpyseg.models.isolation import isolated
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import Site, Structure, trace_sites


def fitted_structure(fit: Fit) -> Structure:
    with isolated(), torch.no_grad():
        return structure_of(fit.model, fit.data)


def observations(structure: Structure) -> list[Site]:
    """The observed data: not factors, nor latent sites that were conditioned."""
    known = [histogram.site for image in structure.images for histogram in image.histograms]
    return known + [site for site in structure.others if site.observed and site.value.numel()]


@dataclass(frozen=True, eq=False)
class Replay:
    """The model's sites, with its latent ones at one draw."""

    structure: Structure
    sites: dict[str, Site]

    def replicate(self) -> dict[str, Tensor]:
        """New data, at the observed totals."""
        return {site.name: _redrawn(self.sites[site.name]) for site in observations(self.structure)}

    def pointwise(self) -> Tensor:
        """The log likelihood of each superpixel of each image in turn, at its weight.

        A superpixel's own label is summed out. Left in, it would all but name the held-out counts.
        """
        if not self.structure.images:
            own = [self.sites[site.name] for site in observations(self.structure)]
            return torch.cat([site.prior.log_prob(site.value).flatten() for site in own])
        parts = []
        for image in self.structure.images:
            labels = self.sites[image.labels.name]
            certain = isinstance(labels.prior, FirstUnderThreshold) or image.labels.observed
            each = labels.value[None] if certain else labels.prior.enumerate_support(expand=False)
            joint = torch.zeros((), device=each.device) if certain else labels.prior.log_prob(each)
            for site in (self.sites[histogram.site.name] for histogram in image.histograms):
                p = site.prior
                words = WordCounts(p.appearance, each, p.totals, p.weight, p.categories)
                joint = joint + words.log_prob(site.value)
            parts.append(joint.logsumexp(0))
        return torch.cat(parts)


def _redrawn(site: Site) -> Tensor:
    if isinstance(site.prior, torch.distributions.Multinomial):  # its total is often just a bound
        return draw_counts(site.value.sum(-1), site.prior.probs, site.value.shape)
    return site.prior.sample()


def replays(fit: Fit, count: int, seed: int, keep: tuple[str, ...] | None = None) -> list[Replay]:
    """Run the model at draws from the guide. With `keep`, other sites come from the prior."""
    found = []
    with isolated(seed), torch.no_grad():
        structure = structure_of(fit.model, fit.data)
        for _ in range(count):
            values = {} if keep == () else draw(fit.model, fit.guide, fit.data, structure)
            given = {name: value for name, value in values.items() if keep is None or name in keep}
            model, fresh = poutine.condition(fit.model, given), int(torch.randint(2**62, ()))
            found.append(Replay(structure, trace_sites(model, fit.data, fresh)[0]))
    return found
