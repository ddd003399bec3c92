"""Reading a Pyro program's trace, to learn which model it declares.

Guides and the fast ELBO work from this reading and never from a model's fields. So they see
whatever handlers, subclasses or wrappers have done to it.
"""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from pyro.distributions import Beta, Independent, Normal, constraints
from torch import Tensor

from dpyseg.models.base import Model
from dpyseg.models.borders import BorderConditional
from dpyseg.models.distributions import (
    FirstLayer,
    FirstUnderThreshold,
    GaussianLayer,
    StickBreaking,
)
from dpyseg.models.label_terms import IMPOSSIBLE
from dpyseg.models.likelihoods.base import ConjugateLikelihood
from dpyseg.models.likelihoods.observing import ClassConditional
from dpyseg.models.tracing.cuts import Cuts
from dpyseg.models.tracing.probing import probe
from dpyseg.models.tracing.structure import (
    ImageStructure,
    Observation,
    Program,
    Site,
    Structure,
    trace_sites,
)
from dpyseg.preprocessing.data import Data

LABEL_PRIORS = (FirstLayer, FirstUnderThreshold, StickBreaking)


class _Unrecognised(Exception):
    """The trace is not wired like any model of the collection."""


_STRUCTURES: WeakKeyDictionary[Any, tuple[Program, Structure]] = WeakKeyDictionary()


def structure_of(model: Program, data: Any) -> Structure:
    """Run the model on the data and read its trace.

    A declaration is frozen, so it is read once unless it has parameters. Any other callable
    might change, and is read each time.
    """
    if data in _STRUCTURES and _STRUCTURES[data][0] is model:
        return _STRUCTURES[data][1]
    sites, params = trace_sites(model, data, seed=0)
    try:
        structure = _read(sites, params, data)
    except _Unrecognised:
        reasons = ["the model is not assembled from dpyseg's parts"]
        return Structure(sites, params, others=list(sites.values()), fallback_reasons=reasons)
    if structure.others or not is_declaration(model):
        probe(model, data, structure)
    if is_declaration(model) and not params:
        _STRUCTURES[data] = model, structure
    return structure


def is_declaration(model: Program) -> bool:
    """Whether this is a frozen declaration, run by the collection's own program."""
    methods = ("__call__", "program", "region_prior", "sample_appearance", "observe")
    return isinstance(model, Model) and all(
        getattr(model, name).__module__.startswith("dpyseg.models.") for name in methods
    )


def _read(sites: dict[str, Site], params: dict[str, int], data: Data) -> Structure:
    by_value = {id(site.value): site for site in sites.values()}
    used = set()

    def source(value: Tensor) -> Site:
        if id(value) not in by_value:
            raise _Unrecognised
        used.add(by_value[id(value)])
        return by_value[id(value)]

    observers: dict[Site, list[Site]] = {
        source(site.value): []
        for site in sites.values()
        if type(site.prior) in LABEL_PRIORS and site.value.ndim == 1
    }
    for site in sites.values():
        if type(site.prior) is ClassConditional and site.observed:
            if (labels := source(site.prior.labels)) not in observers:
                raise _Unrecognised
            observers[labels].append(site)
    borders = {
        by_value.get(id(site.prior.labels)): site
        for site in sites.values()
        if type(site.prior) is BorderConditional and site.observed
    }
    images = [_read_image(z, found, borders.get(z), source) for z, found in observers.items()]
    if not images or [i.labels.value.shape for i in images] != [(len(scene),) for scene in data]:
        raise _Unrecognised
    if len({(type(image.labels.prior), image.categories is None) for image in images}) > 1:
        raise _Unrecognised
    shared = {image.category_sticks for image in images}
    own = [site for i in images for site in (i.sticks, i.layers, i.categories) if site]
    if len(shared) > 1 or len(set(own) | shared) < len(own) + len(shared):
        raise _Unrecognised  # images are tied in some other way than through categories
    used |= {each.site for image in images for each in image.observations}
    used |= {image.borders for image in images if image.borders}
    structure = Structure(sites, params, images, [s for s in sites.values() if s not in used])
    structure.fallback_reasons.extend(_departures(structure))
    return structure


def _read_image(
    labels: Site, observers: list[Site], borders: Site | None, source: Callable[[Tensor], Site]
) -> ImageStructure:
    indices = [site.prior.categories for site in observers] or [None]
    if any(index is not indices[0] for index in indices):
        raise _Unrecognised
    categories = None if indices[0] is None else source(indices[0])
    observations = [
        Observation.of(site, source(site.prior.parameters["appearance"]))
        for site in observers
        if isinstance(site.prior.likelihood, ConjugateLikelihood)
    ]
    prior, layers = labels.prior, None
    if type(prior) is StickBreaking:
        sticks = _sticks_of(labels, source)
    else:
        layers = source(prior.weights if type(prior) is FirstLayer else prior.layers)
        sticks = source(prior.thresholds)
        if type(prior) is not FirstLayer and type(layers.prior) is not GaussianLayer:
            raise _Unrecognised
        if not (_unbounded(sticks) and _unbounded(layers)):
            raise _Unrecognised  # a Gaussian guide would leave the prior's support
    shared = categories and _sticks_of(categories, source)
    image = ImageStructure(labels, observations, categories, shared, sticks, layers, borders)
    if borders:
        inside, between = borders.prior.log_densities(borders.value)
        image.cuts.append(Cuts(borders.prior.ends, inside - between))
    if labels.observed:
        each = torch.arange(image.size, device=labels.value.device)
        image.potentials.append(IMPOSSIBLE * (labels.value[:, None] != each))
    return image


def _sticks_of(choice: Site, source: Callable[[Tensor], Site]) -> Site | None:
    if type(choice.prior) is not StickBreaking:
        raise _Unrecognised
    return source(choice.prior.sticks) if choice.prior.size > 1 else None


def _unbounded(site: Site) -> bool:
    support = site.prior.support
    return getattr(support, "base_constraint", support) is constraints.real


def _is_white(prior: Any) -> bool:
    base = prior.base_dist if isinstance(prior, Independent) else prior
    return type(base) is Normal and bool((base.loc == 0).all() and (base.scale == 1).all())


def _departures(structure: Structure) -> Iterator[str]:
    """The ways in which a recognised model differs from what the fast ELBO computes."""
    continuous = [site for image in structure.images for site in (image.sticks, image.layers)]
    explicit = [i.labels for i in structure.images if type(i.labels.prior) is FirstUnderThreshold]
    for site in structure.sites.values():
        if site.observed and site in (*continuous, *explicit, structure.category_sticks):
            yield f"{site.name!r} is conditioned"
        elif site.reweighted:
            yield f"{site.name!r} is scaled or masked"
    expected = [
        (site, own.likelihood.natural_of(site.prior) is not None)
        for site, own in structure.appearances.items()
    ]
    sticks = [structure.category_sticks]
    for image in structure.images:
        if image.layers is None:
            sticks.append(image.sticks)
        elif type(image.labels.prior) is FirstLayer:
            expected.append((image.layers, _is_white(image.layers.prior)))
    expected += [(site, type(site.prior) is Beta) for site in sticks if site]
    yield from (f"the prior of {site.name!r} is replaced" for site, usual in expected if not usual)
