"""What one trace of a customised model cannot show, found by running it again with other values."""

from collections.abc import Iterator

import torch
from pyro import poutine
from torch import Tensor

from dpyseg.models.distributions import FirstLayer
from dpyseg.models.tracing.structure import Program, Site, Structure, trace_sites
from dpyseg.preprocessing.data import Data


def probe(model: Program, data: Data, structure: Structure) -> None:
    """Add to a structure's `fallback_reasons`, `potentials` and `couplings`."""
    structure.fallback_reasons.extend(_dependencies(structure, trace_sites(model, data, seed=1)[0]))
    if structure.others:
        structure.couplings.extend(_couplings(model, data, structure))
    if structure.others and not structure.couplings:
        _add_potentials(model, data, structure)


def _dependencies(structure: Structure, again: dict[str, Site]) -> Iterator[str]:
    """Priors that differ between two runs of the model, and so depend on its other draws."""
    if again.keys() != structure.sites.keys():
        yield "the model's sites vary from run to run"
        return
    roots: list[Site | None] = [*structure.conjugate_sites]
    for image in structure.images:
        roots += [image.sticks, image.layers]
        other = again[image.labels.name].prior
        if isinstance(other, FirstLayer) and not other.basis.design.equal(
            image.labels.prior.basis.design
        ):
            yield "the kernel depends on other draws"
        for site in (histogram.site for histogram in image.histograms):
            if again[site.name].prior.weight != site.prior.weight:
                yield f"the weight of {site.name!r} depends on other draws"
    for root in filter(None, roots):
        if not again[root.name].prior.log_prob(root.value).equal(root.prior.log_prob(root.value)):
            yield f"the prior of {root.name!r} depends on other draws"


def _couplings(model: Program, data: Data, structure: Structure) -> Iterator[str]:
    """Added sites outside the plate of a discrete site whose density still depends on it."""
    values = {name: site.value for name, site in structure.sites.items() if not site.observed}
    choices = [
        site for image in structure.images for site in (image.labels, image.categories) if site
    ]
    for choice in choices:
        outside = [site for site in structure.others if not set(choice.plates) <= set(site.plates)]
        if choice.observed or not outside:
            continue
        ramp = torch.arange(choice.value.numel(), device=choice.value.device).view_as(choice.value)
        for other in (ramp * 0, ramp % choice.prior.size):
            again = _log_densities(model, data, outside, values | {choice.name: other})
            yield from (s.name for s in outside if not again[s].equal(s.prior.log_prob(s.value)))


def _add_potentials(model: Program, data: Data, structure: Structure) -> None:
    """Tabulate the added observations and factors that depend on a superpixel's label alone."""
    for image in structure.images:
        labels = image.labels
        inside = [
            site for site in structure.others if site.observed and site.plates == labels.plates
        ]
        if inside and not labels.observed:
            each = {labels.name: torch.arange(image.size, device=labels.value.device)[:, None]}
            first, second = (_log_densities(model, data, inside, each, seed) for seed in (0, 1))
            for site, table in first.items():
                if table.shape == (image.size, len(labels.value)) and table.equal(second[site]):
                    image.potentials.append(table.T.float().clamp(min=-1e4))


def _log_densities(
    model: Program, data: Data, sites: list[Site], values: dict[str, Tensor], seed: int = 0
) -> dict[Site, Tensor]:
    again = trace_sites(poutine.condition(model, values), data, seed)[0]
    return {site: again[site.name].prior.log_prob(again[site.name].value) for site in sites}
