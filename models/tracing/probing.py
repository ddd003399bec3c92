"""Sorting a model's added sites by what they depend on, and by what depends on them."""

from contextlib import suppress

import torch
from torch import Tensor

from dpyseg.models.label_terms import IMPOSSIBLE
from dpyseg.models.likelihoods.observing import ClassConditional
from dpyseg.models.tracing.dependencies import log_density, parents_of
from dpyseg.models.tracing.label_comparisons import read_comparisons
from dpyseg.models.tracing.structure import (
    MOST_HYPERPARAMETERS,
    ImageStructure,
    Program,
    Site,
    Structure,
    retrace,
)
from dpyseg.preprocessing.data import Data


@torch.no_grad()
def probe(model: Program, data: Data, structure: Structure) -> None:
    """Fill in the parts of a structure that one trace cannot show."""
    for site in structure.others:
        _check_density(site)
    parents, reasons = parents_of(model, data, structure), structure.fallback_reasons
    if parents is None:
        reasons.append("the model's sites vary from run to run")
        return
    added = {site.name: site for site in structure.others}
    read = set().union(*parents.values())
    structure.unused.extend(
        name for name, site in added.items() if not (site.observed or parents[name] or name in read)
    )
    _find_hyperparameters(structure, parents)
    labels = {image.labels.name: image for image in structure.images}
    choices = {site.name for i in structure.images for site in (i.labels, i.categories) if site}
    fixed: dict[str, ImageStructure] = {}
    learning, stepped = (
        _reading_params(model, data, structure),
        {s.name for s in structure.gradient_sites},
    )
    for name, site in added.items():
        known, images = (
            parents[name] - added.keys(),
            [labels[n] for n in parents[name] & labels.keys()],
        )
        by_class = type(site.prior) is ClassConditional
        if by_class:  # its labels may be known, and so be no parent
            images = [i for i in structure.images if i.labels.value is site.prior.labels]
        inside = len(images) == 1 and site.plates == images[0].labels.plates
        random = bool(parents[name] & added.keys() or name in learning or not site.observed)
        if known & choices and not inside:
            structure.couplings.append(name)
        if name in structure.unused:
            continue
        if not site.observed and site.prior.has_enumerate_support:
            reasons.append(f"the added site {name!r} is discrete")
        elif other := known - (choices if by_class else labels.keys()):
            reasons.append(f"the added site {name!r} depends on {min(other)!r}")
        elif not (images or random):
            structure.constants.append(log_density(site).sum().item())
        elif not images:
            structure.global_terms.append(name)
            if not parents[name] & stepped:
                structure.roots.append(name)
        elif inside and random:
            images[0].random_terms.append(name)
            if site.observed and site.value.numel() > 0:
                images[0].other_observations.append(site)
        elif inside:
            fixed[name] = images[0]
        elif random:
            reasons.append(f"the added site {name!r} ties many labels to other draws")
        elif not read_comparisons(model, data, structure, site):
            reasons.append(f"the added site {name!r} is no sum of costs on labels and their pairs")
    _tabulate(model, data, structure, fixed)


@torch.enable_grad()
def _reading_params(model: Program, data: Data, structure: Structure) -> set[str]:
    """The added sites whose density depends on the model's parameters."""
    if not (structure.params and structure.others):
        return set()
    again = retrace(model, data, structure, {})
    return {s.name for s in structure.others if log_density(again[s.name]).requires_grad}


def _check_density(site: Site) -> None:
    if type(site.prior) is ClassConditional and not log_density(site).isfinite().all():
        raise ValueError(
            f"{site.prior.likelihood!r} does not suit {site.name!r}: "
            "some of its entries are impossible under that density"
        )


def _find_hyperparameters(structure: Structure, parents: dict[str, set[str]]) -> None:
    """The added numbers on which priors depend, and those on which their priors depend in turn."""
    numbers = {s.name for s in structure.others if s.value.ndim == 0 and s.prior.has_rsample}
    found: set[str] = set()
    for name, site in structure.sites.items():
        if site not in structure.others:
            found |= parents[name] & numbers
            if parents[name] - numbers or (parents[name] and site.observed):
                reason = f"the density of {name!r} depends on other draws"
                structure.fallback_reasons.append(reason)
    while more := set().union(*(parents[name] & numbers for name in found)) - found:
        found |= more
    if len(found) > MOST_HYPERPARAMETERS:
        structure.fallback_reasons.append(f"it has over {MOST_HYPERPARAMETERS} hyperparameters")
    else:
        structure.hyperparameters.extend(name for name in structure.sites if name in found)


def every_label(structure: Structure) -> dict[str, Tensor]:
    """Labels with a first axis over all regions, at which a density gives a whole (T, N) table."""
    values = {}
    for image in structure.images:
        each = torch.arange(image.size, device=image.labels.value.device)[:, None]
        wide = each.expand(-1, len(image.labels.value))
        values[image.labels.name] = wide if structure.couplings else each
    return values


def _tabulate(
    model: Program, data: Data, structure: Structure, fixed: dict[str, ImageStructure]
) -> None:
    """Make potentials of the fixed terms, and check that all terms in a plate do make tables."""
    terms = fixed | {name: image for image in structure.images for name in image.random_terms}
    for name in [name for name in terms if name not in fixed]:
        if type(structure.sites[name].prior) is ClassConditional:  # it makes its own table
            del terms[name]
    tables = {}
    with suppress(RuntimeError, IndexError, ValueError):  # a program may not broadcast
        again = retrace(model, data, structure, every_label(structure)) if terms else {}
        tables = {name: log_density(again[name]) for name in terms}
    if fixed and not tables:
        zeros = {image.labels.name: 0 * image.labels.value for image in structure.images}
        runs = [
            retrace(model, data, structure, {name: x + label for name, x in zeros.items()})
            for label in range(min(image.size for image in structure.images))
        ]
        tables = {name: torch.stack([log_density(run[name]) for run in runs]) for name in fixed}
    for name, image in terms.items():
        labels, table = image.labels.value, tables.get(name, torch.empty(0))
        if table.shape != (image.size, len(labels)) or not table.gather(0, labels[None])[
            0
        ].allclose(log_density(structure.sites[name]), 1e-4, 1e-4):
            structure.fallback_reasons.append(f"{name!r} does not treat superpixels one by one")
            image.random_terms[:] = [other for other in image.random_terms if other != name]
        elif name in fixed:
            image.potentials.append(table.T.float().clamp(min=IMPOSSIBLE))
