"""Reading a Pyro program's trace, to learn which model it declares.

Guides and the fast ELBO work from this reading and never from a model's fields. So they see
whatever handlers, subclasses or wrappers have done to it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from pyro import poutine
from pyro.distributions import Beta, Dirichlet, Independent, Normal, constraints
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from dpyseg.models.base import Model
from dpyseg.models.basis import Basis
from dpyseg.models.distributions import (
    FirstLayer,
    FirstUnderThreshold,
    GaussianLayer,
    StickBreaking,
    WordCounts,
    log_multinomial_coefficient,
)
from dpyseg.models.randomness import seeded
from dpyseg.preprocessing.data import Data

#: A model or a guide.
Program = Callable[[Data], Any]


@dataclass(frozen=True, eq=False)
class Site:
    """A sample statement of the model."""

    name: str
    prior: Any
    value: Tensor  #: the observed value, or a draw from the prior
    observed: bool
    plates: tuple[CondIndepStackFrame, ...]
    reweighted: bool  #: whether it is scaled or masked


@dataclass(frozen=True, eq=False)
class Histogram:
    """An observed histogram of one image, and the site of its word probabilities."""

    site: Site
    appearance: Site

    @cached_property
    def evidence(self) -> Tensor:
        """(N, V): the counts times their weight tau."""
        return self.site.prior.weight * self.site.value.float()

    @cached_property
    def constant(self) -> Tensor:
        """The weighted log multinomial coefficients, summed."""
        return self.site.prior.weight * log_multinomial_coefficient(self.site.value).sum()


@dataclass(frozen=True, eq=False)
class ImageStructure:
    """The sites of one image."""

    labels: Site
    histograms: list[Histogram]
    categories: Site | None = None  #: None if regions have an appearance of their own
    sticks: Site | None = None  #: thresholds or Beta sticks; None if there is a single region
    layers: Site | None = None  #: weights or explicit layers; None if the prior is not spatial
    basis: Basis | None = None

    @property
    def size(self) -> int:
        """T, the truncation."""
        return self.labels.prior.size


@dataclass(frozen=True, eq=False)
class Structure:
    """A model's sites, sorted by the part that they play."""

    sites: dict[str, Site]
    learned: bool  #: whether the model has parameters
    images: list[ImageStructure] = field(default_factory=list)  #: empty for a foreign model
    category_sticks: Site | None = None
    others: list[Site] = field(default_factory=list)  #: sites that play no known part
    #: Why the fast ELBO would not be this model's ELBO. Empty if it is.
    objections: list[str] = field(default_factory=list)

    @cached_property
    def appearances(self) -> list[Site]:
        return list(dict.fromkeys(h.appearance for image in self.images for h in image.histograms))


class _Foreign(Exception):
    """The trace is not wired like any model of the collection."""


_STRUCTURES: WeakKeyDictionary[Data, tuple[Program, Structure]] = WeakKeyDictionary()


def structure_of(model: Program, data: Data) -> Structure:
    """Run the model on the data and read its trace.

    A declaration is frozen, so it is read once unless it has parameters. Any other callable
    might change, and is read each time.
    """
    if data in _STRUCTURES and _STRUCTURES[data][0] is model:
        return _STRUCTURES[data][1]
    sites, learned = _trace(model, data, seed=0)
    try:
        structure = _read(sites, learned, data)
    except _Foreign:
        objection = "the model is not assembled from dpyseg's parts"
        return Structure(sites, learned, others=list(sites.values()), objections=[objection])
    if not is_declaration(model):
        structure.objections.extend(_dependencies(structure, _trace(model, data, seed=1)[0]))
    elif not learned:
        _STRUCTURES[data] = model, structure
    return structure


def is_declaration(model: Program) -> bool:
    """Whether this is a frozen declaration, run by the collection's own program."""
    methods = ("__call__", "region_prior", "sample_appearance", "observe")
    return isinstance(model, Model) and all(
        getattr(model, name).__module__.startswith("dpyseg.models.") for name in methods
    )


def _trace(model: Program, data: Data, seed: int) -> tuple[dict[str, Site], bool]:
    # Parameters stay visible to outer handlers, so that SVI can train them.
    with seeded(seed), poutine.block(hide_fn=lambda message: message["type"] != "param"):
        nodes: dict[str, Any] = poutine.trace(model).get_trace(data).nodes
    sites = {
        name: Site(
            name,
            node["fn"],
            node["value"],
            node["is_observed"],
            tuple(frame for frame in node["cond_indep_stack"] if frame.vectorized),
            node["mask"] is not None or bool((torch.as_tensor(node["scale"]) != 1).any()),
        )
        for name, node in nodes.items()
        if node["type"] == "sample"
        and not (site_is_subsample(node) or node["infer"].get("_deterministic"))
    }
    return sites, any(node["type"] == "param" for node in nodes.values())


def _read(sites: dict[str, Site], learned: bool, data: Data) -> Structure:
    by_value = {id(site.value): site for site in sites.values()}
    used = set()

    def source(value: Tensor) -> Site:
        if id(value) not in by_value:
            raise _Foreign
        used.add(by_value[id(value)])
        return by_value[id(value)]

    observations: dict[Site, list[Histogram]] = {}
    for site in sites.values():
        if type(site.prior) is WordCounts and site.observed:
            histogram = Histogram(site, source(site.prior.appearance))
            observations.setdefault(source(site.prior.labels), []).append(histogram)
            used.add(site)
    images = [_read_image(labels, found, source) for labels, found in observations.items()]
    if [image.labels.value.shape for image in images] != [(len(scene),) for scene in data]:
        raise _Foreign
    if len({(type(image.labels.prior), image.categories is None) for image in images}) > 1:
        raise _Foreign
    shared = {_sticks_of(image.categories, source) for image in images if image.categories}
    own = [site for image in images for site in (image.sticks, image.layers, image.categories) if site]
    if len(shared) > 1 or len(set(own) | shared) < len(own) + len(shared):
        raise _Foreign  # images are tied in some other way than through categories
    others = [site for site in sites.values() if site not in used]
    structure = Structure(sites, learned, images, next(iter(shared), None), others)
    structure.objections.extend(_departures(structure))
    return structure


def _read_image(
    labels: Site, histograms: list[Histogram], source: Callable[[Tensor], Site]
) -> ImageStructure:
    indices = [histogram.site.prior.categories for histogram in histograms]
    if any(index is not indices[0] for index in indices):
        raise _Foreign
    categories = None if indices[0] is None else source(indices[0])
    prior = labels.prior
    if type(prior) is FirstLayer:
        layers, basis = source(prior.weights), prior.basis
    elif type(prior) is FirstUnderThreshold:
        layers = source(prior.layers)
        if type(layers.prior) is not GaussianLayer:
            raise _Foreign
        basis = layers.prior.basis
    else:
        return ImageStructure(labels, histograms, categories, _sticks_of(labels, source))
    thresholds = source(prior.thresholds)
    if not (_unbounded(thresholds) and _unbounded(layers)):
        raise _Foreign  # a Gaussian guide would leave the prior's support
    return ImageStructure(labels, histograms, categories, thresholds, layers, basis)


def _sticks_of(choice: Site, source: Callable[[Tensor], Site]) -> Site | None:
    if type(choice.prior) is not StickBreaking:
        raise _Foreign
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


def _dependencies(structure: Structure, again: dict[str, Site]) -> Iterator[str]:
    """Priors that differ between two runs of the model, and so depend on its other draws."""
    if again.keys() != structure.sites.keys():
        yield "the model's sites vary from run to run"
        return
    roots = [*structure.appearances, structure.category_sticks]
    for image in structure.images:
        roots += [image.sticks, image.layers]
        other = again[image.labels.name].prior
        if isinstance(other, FirstLayer) and not other.basis.design.equal(image.labels.prior.basis.design):
            yield "the kernel depends on other draws"
        for site in (histogram.site for histogram in image.histograms):
            if again[site.name].prior.weight != site.prior.weight:
                yield f"the weight of {site.name!r} depends on other draws"
    for root in filter(None, roots):
        if not again[root.name].prior.log_prob(root.value).equal(root.prior.log_prob(root.value)):
            yield f"the prior of {root.name!r} depends on other draws"
