"""Which of a model's draws each of its densities depends on."""

from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

import torch
from pyro.ops.provenance import ProvenanceTensor, get_provenance
from torch import Tensor

from dpyseg.models.borders import BorderConditional
from dpyseg.models.distributions import FirstLayer
from dpyseg.models.likelihoods.observing import ClassConditional
from dpyseg.models.tracing.structure import Program, Site, Structure, retrace, trace_sites
from dpyseg.preprocessing.data import Data


def parents_of(model: Program, data: Data, structure: Structure) -> dict[str, set[str]] | None:
    """For each site, the latent sites that it reads beyond the wiring that `Structure` records.

    Tracking tensors finds a dependence even where it has no effect for these draws. Running the
    model with other values finds one that passes through NumPy or Python's numbers. Returns None
    if the model's sites vary from run to run.
    """
    fresh = trace_sites(model, data, seed=1)[0]
    if fresh.keys() != structure.sites.keys():
        return None
    latent = [site for site in structure.sites.values() if not site.observed]
    tracked = {s.name: ProvenanceTensor(s.value.detach(), frozenset([s.name])) for s in latent}
    traced = _signatures(structure, retrace(model, data, structure, tracked))
    parents = {name: set(get_provenance(value)) for name, value in traced.items()}
    original = _signatures(structure, structure.sites)
    for group in _groups(structure, latent):
        again = retrace(model, data, structure, {name: fresh[name].value for name in group})
        for name, value in _signatures(structure, again).items():
            if parents[name].isdisjoint(group) and not _same(value, original[name]):
                parents[name] |= group
    return parents


def _groups(structure: Structure, latent: Iterable[Site]) -> list[set[str]]:
    """Sites that are drawn again together, because they would take the same route."""
    labels = {image.labels for image in structure.images}
    groups: dict[str, set[str]] = {}
    for site in latent:
        kind = "added" if site in structure.others else "labels" if site in labels else "known"
        alone = site in structure.others and site.value.ndim == 0
        groups.setdefault(f"site {site.name}" if alone else kind, set()).add(site.name)
    return list(groups.values())


def _signatures(structure: Structure, again: dict[str, Site]) -> dict[str, Tensor]:
    """For each site, a tensor that changes if its density does, other than by the known wiring."""
    choices = {site for image in structure.images for site in (image.labels, image.categories)}
    signatures = {}
    for name, site in structure.sites.items():
        prior = again[name].prior
        if site in structure.others:
            signatures[name] = log_density(again[name] if site.observed else site, prior)
        elif site in choices:
            signatures[name] = (
                prior.basis.loadings if isinstance(prior, FirstLayer) else torch.ones(())
            )
        elif isinstance(prior, ClassConditional):
            signatures[name] = torch.tensor(prior.weight)
        elif isinstance(prior, BorderConditional):
            signatures[name] = torch.tensor(astuple(prior.borders))
        else:
            signatures[name] = log_density(site, prior)
    return signatures


def log_density(site: Site, prior: Any = None) -> Tensor:
    """NaN where the value has left the support, as it may when a parent is drawn again."""
    try:
        return (prior or site.prior).log_prob(site.value)
    except ValueError:
        return torch.tensor(torch.nan)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(first.isclose(second, 0, 0, equal_nan=True).all())
