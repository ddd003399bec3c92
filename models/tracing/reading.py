"""Reading a Pyro program's trace, to learn which model it declares.

Guides and the fast ELBO work from this reading and never from a model's fields. So they see
whatever handlers, subclasses or wrappers have done to it.
"""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from pyro.distributions import Beta, Dirichlet, Independent, Normal, constraints
from torch import Tensor

from dpyseg.models.base import Model
from dpyseg.models.distributions import (
    FirstLayer,
    FirstUnderThreshold,
    GaussianLayer,
    StickBreaking,
    WordCounts,
)
from dpyseg.models.tracing.probing import probe
from dpyseg.models.tracing.structure import (
    Histogram,
    ImageStructure,
    Program,
    Site,
    Structure,
    trace_sites,
)
from dpyseg.preprocessing.data import Data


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
    sites, learned = trace_sites(model, data, seed=0)
    try:
        structure = _read(sites, learned, data)
    except _Unrecognised:
        objection = "the model is not assembled from dpyseg's parts"
        return Structure(sites, learned, others=list(sites.values()), fallback_reasons=[objection])
    if not is_declaration(model):
        probe(model, data, structure)
    elif not learned:
        _STRUCTURES[data] = model, structure
    return structure


def is_declaration(model: Program) -> bool:
    """Whether this is a frozen declaration, run by the collection's own program."""
    methods = ("__call__", "region_prior", "sample_appearance", "observe")
    return isinstance(model, Model) and all(
        getattr(model, name).__module__.startswith("dpyseg.models.") for name in methods
    )


def _read(sites: dict[str, Site], learned: bool, data: Data) -> Structure:
    by_value = {id(site.value): site for site in sites.values()}
    used = set()

    def source(value: Tensor) -> Site:
        if id(value) not in by_value:
            raise _Unrecognised
        used.add(by_value[id(value)])
        return by_value[id(value)]

    observations: dict[Site, list[Histogram]] = {}
    for site in sites.values():
        if type(site.prior) is WordCounts and site.observed:
            histogram = Histogram(site, source(site.prior.appearance))
            observations.setdefault(source(site.prior.labels), []).append(histogram)
            used.add(site)
    images = [_read_image(labels, found, source) for labels, found in observations.items()]
    if not images or [i.labels.value.shape for i in images] != [(len(scene),) for scene in data]:
        raise _Unrecognised
    if len({(type(image.labels.prior), image.categories is None) for image in images}) > 1:
        raise _Unrecognised
    shared = {image.category_sticks for image in images}
    own = [
        site for image in images for site in (image.sticks, image.layers, image.categories) if site
    ]
    if len(shared) > 1 or len(set(own) | shared) < len(own) + len(shared):
        raise _Unrecognised  # images are tied in some other way than through categories
    others = [site for site in sites.values() if site not in used]
    structure = Structure(sites, learned, images, others)
    structure.fallback_reasons.extend(_departures(structure))
    return structure


def _read_image(
    labels: Site, histograms: list[Histogram], source: Callable[[Tensor], Site]
) -> ImageStructure:
    indices = [histogram.site.prior.categories for histogram in histograms]
    if any(index is not indices[0] for index in indices):
        raise _Unrecognised
    categories = None if indices[0] is None else source(indices[0])
    shared = categories and _sticks_of(categories, source)
    prior = labels.prior
    if type(prior) is FirstLayer:
        layers, basis = source(prior.weights), prior.basis
    elif type(prior) is FirstUnderThreshold:
        layers = source(prior.layers)
        if type(layers.prior) is not GaussianLayer:
            raise _Unrecognised
        basis = layers.prior.basis
    else:
        return ImageStructure(labels, histograms, categories, shared, _sticks_of(labels, source))
    thresholds = source(prior.thresholds)
    if not (_unbounded(thresholds) and _unbounded(layers)):
        raise _Unrecognised  # a Gaussian guide would leave the prior's support
    return ImageStructure(labels, histograms, categories, shared, thresholds, layers, basis)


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
    observations = {histogram.site for image in structure.images for histogram in image.histograms}
    for site in structure.sites.values():
        if site in structure.others:
            yield f"the model adds the site {site.name!r}"
        elif site.observed and site not in observations:
            yield f"{site.name!r} is conditioned"
        elif site.reweighted:
            yield f"{site.name!r} is scaled or masked"
    expected = [(site, type(site.prior) is Dirichlet) for site in structure.appearances]
    sticks = [structure.category_sticks]
    for image in structure.images:
        if image.layers is None:
            sticks.append(image.sticks)
        elif type(image.labels.prior) is FirstLayer:
            expected.append((image.layers, _is_white(image.layers.prior)))
    expected += [(site, type(site.prior) is Beta) for site in sticks if site]
    yield from (f"the prior of {site.name!r} is replaced" for site, usual in expected if not usual)
