"""What a model declares, as read from its trace by `dpyseg.models.tracing.reading`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from dpyseg.models.basis import Basis
from dpyseg.models.isolation import seeded
from dpyseg.models.likelihoods.base import Blocks, ConjugateLikelihood
from dpyseg.models.tracing.cuts import Cuts
from dpyseg.preprocessing.corpus import Corpus
from dpyseg.preprocessing.data import Data
from dpyseg.preprocessing.exclusion import lazy_property

#: A model or a guide, which takes `Data` or a `Corpus`.
Program = Callable[[Any], Any]

MOST_HYPERPARAMETERS = 8  # a step on them costs about the square of their number in ELBOs
MANY_SUPERPIXELS = 500


@dataclass(frozen=True, eq=False)
class Site:
    """A sample statement of the model."""

    name: str
    prior: Any
    value: Tensor  #: the observed value, or a draw from the prior
    observed: bool
    plates: tuple[CondIndepStackFrame, ...]
    scale: float  #: the mean factor on its log density, after any scaling and masking
    reweighted: bool  #: whether it is scaled or masked


@dataclass(frozen=True, eq=False)
class Observation:
    """Counts or values of one image under a conjugate likelihood, and their classes' site."""

    site: Site
    appearance: Site
    evidence: Tensor  #: (N, S): the sufficient statistics, times their weight tau
    constant: Tensor  #: the weighted part of the log density that no parameter touches, summed

    @classmethod
    def of(cls, site: Site, appearance: Site) -> Observation:
        likelihood, own = site.prior.likelihood, site.prior.measurement
        constant = own.shown(likelihood.log_base(site.value, own.areas)).sum()
        evidence = own.weight * own.statistics(likelihood, site.value)
        return cls(site, appearance, evidence, own.weight * constant)

    @property
    def likelihood(self) -> ConjugateLikelihood:
        return self.site.prior.likelihood

    @lazy_property
    def prior(self) -> Tensor:
        """(K, S) natural parameters. The usual prior stands in for one that is not conjugate."""
        natural = self.likelihood.natural_of(self.appearance.prior)
        if natural is None:
            shipped = next(c for c in type(self.likelihood).__mro__ if "factor_type" in vars(c))
            usual = shipped.prior(self.likelihood, self.evidence.sum(0))  # type: ignore[attr-defined]
            natural = self.likelihood.natural_of(usual.expand(self.appearance.prior.batch_shape))
        assert natural is not None
        return natural


@dataclass(frozen=True, eq=False)
class ImageStructure:
    """The sites of one image."""

    labels: Site
    observations: list[Observation]
    categories: Site | None = None  #: None if regions have an appearance of their own
    category_sticks: Site | None = None  #: shared by all images; None with a single category
    sticks: Site | None = None  #: thresholds or Beta sticks; None if there is a single region
    layers: Site | None = None  #: weights or explicit layers; None if the prior is not spatial
    borders: Site | None = None  #: the observed contours, whose log odds are the first of `cuts`
    #: (N, T) fixed log factors on each label, from added sites and from known labels.
    potentials: list[Tensor] = field(default_factory=list)
    cuts: list[Cuts] = field(default_factory=list)  #: fixed costs on pairs of labels
    #: The names of added sites whose density depends on a superpixel's class and on other draws.
    random_terms: list[str] = field(default_factory=list)
    other_observations: list[Site] = field(default_factory=list)  #: those of them that hold data

    @property
    def size(self) -> int:
        """T, the truncation."""
        return self.labels.prior.size

    @property
    def basis(self) -> Basis | None:
        explicit: Any = self.layers and getattr(self.layers.prior, "basis", None)
        return getattr(self.labels.prior, "basis", explicit)

    @property
    def held(self) -> bool:
        """Whether it has so many observed borders that a fit hardly moves its labels."""
        return self.borders is not None and len(self.labels.value) >= MANY_SUPERPIXELS

    @property
    def has_label_terms(self) -> bool:
        """Whether any factor on its labels is not normalised."""
        return bool(self.potentials) or len(self.cuts) > (self.borders is not None)

    @lazy_property
    def evidence(self) -> Tensor:
        """(N, S): the evidence of all its observations, side by side."""
        nothing = self.labels.value.new_zeros(len(self.labels.value), 0, dtype=torch.float32)
        return torch.cat([nothing, *(each.evidence for each in self.observations)], 1)

    @lazy_property
    def constant(self) -> Tensor | float:
        """The part of its observations' log density that no parameter touches."""
        return sum(each.constant for each in self.observations)

    @lazy_property
    def uncut_borders(self) -> float:
        """The log density of the observed contours if no border is cut."""
        assert self.borders
        return self.borders.prior.log_densities(self.borders.value)[0].double().sum().item()

    @lazy_property
    def blocks(self) -> Blocks:
        sizes = tuple(each.evidence.shape[1] for each in self.observations)
        return Blocks(tuple(each.likelihood for each in self.observations), sizes)


@dataclass(frozen=True, eq=False)
class Structure:
    """A model's sites, sorted by the part that they play."""

    sites: dict[str, Site]
    params: dict[str, int]  #: the number of entries in each of the model's own parameters
    images: list[ImageStructure] = field(default_factory=list)  #: empty for a foreign model
    others: list[Site] = field(default_factory=list)  #: added sites: all that play no part above
    #: Why the fast ELBO would not be this model's ELBO. Empty if it is.
    fallback_reasons: list[str] = field(default_factory=list)
    #: Added sites that tie many discrete values together, which rules out enumerating them.
    couplings: list[str] = field(default_factory=list)
    hyperparameters: list[str] = field(default_factory=list)  #: added numbers that priors read
    unused: list[str] = field(default_factory=list)  #: added sites that are tied to no other
    #: Added sites whose density depends on no label, and is worked out by running the model.
    global_terms: list[str] = field(default_factory=list)
    roots: list[str] = field(default_factory=list)  #: those of them that read no gradient site
    constants: list[float] = field(default_factory=list)  #: what fixed terms add for any labels

    @property
    def category_sticks(self) -> Site | None:
        return self.images[0].category_sticks if self.images else None

    @lazy_property
    def appearances(self) -> dict[Site, Observation]:
        """Each site of a conjugate likelihood's classes, with one of its observations."""
        return {each.appearance: each for image in self.images for each in image.observations}

    @property
    def gradient_sites(self) -> list[Site]:
        """The added latent sites that get independent Gaussians."""
        apart = (*self.hyperparameters, *self.unused)
        latent = [site for site in self.others if not site.observed and site.name not in apart]
        return [site for site in latent if not site.prior.has_enumerate_support]

    @property
    def learned_numbers(self) -> list[str]:
        """The parameters that are searched for as hyperparameters are. The others take Adam."""
        few = len(self.params) + len(self.hyperparameters) <= MOST_HYPERPARAMETERS
        return list(self.params) if few and set(self.params.values()) == {1} else []


def trace_sites(
    model: Program, data: Data | Corpus, seed: int
) -> tuple[dict[str, Site], dict[str, int]]:
    """Run the model, unseen by outer handlers. Returns its sites, and its parameters' sizes."""
    # Parameters stay visible to outer handlers, so that SVI can train them.
    with seeded(seed), poutine.block(hide_fn=lambda message: message["type"] != "param"):
        nodes: dict[str, Any] = poutine.trace(model).get_trace(data).nodes
    sites = {
        name: _site(node)
        for name, node in nodes.items()
        if node["type"] == "sample"
        and not (site_is_subsample(node) or node["infer"].get("_deterministic"))
    }
    return sites, {n: node["value"].numel() for n, node in nodes.items() if node["type"] == "param"}


def retrace(
    model: Program, data: Data, structure: Structure, values: Mapping[str, Tensor]
) -> dict[str, Site]:
    """Run the model with some sites and parameters at given values, and the other sites as read.

    Nothing is drawn, so this is quick.
    """
    given = {name: site.value for name, site in structure.sites.items() if not site.observed}
    # The first run has been checked. Pyro's own switch is global too, and sets a dozen others.
    checking = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        return trace_sites(_Given(given | dict(values))(model), data, seed=0)[0]
    finally:
        Distribution.set_default_validate_args(checking)


def reread(
    model: Program, data: Data, structure: Structure, values: Mapping[str, Tensor]
) -> Structure:
    """The same structure, with the priors that the model has at these values."""
    again = retrace(model, data, structure, values)
    new: dict[Any, Any] = {None: None}
    for name, site in structure.sites.items():
        value = again[name].value if site in structure.others else site.value
        new[site] = replace(site, prior=again[name].prior, value=value)
    images = []
    for image in structure.images:
        roles = ("labels", "categories", "category_sticks", "sticks", "layers", "borders")
        own = [
            replace(o, site=new[o.site], appearance=new[o.appearance]) for o in image.observations
        ]
        images.append(
            replace(image, observations=own, **{r: new[getattr(image, r)] for r in roles})
        )
    sites = {name: new[site] for name, site in structure.sites.items()}
    return replace(structure, sites=sites, images=images, others=[new[s] for s in structure.others])


class _Given(Messenger):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _process_message(self, message: Any) -> None:
        if message["name"] in self.values and not site_is_subsample(message):
            message["value"] = self.values[message["name"]]
            message["stop"] = message["type"] == "param"  # a trial value is nothing to train


def _site(node: dict[str, Any]) -> Site:
    if not isinstance(node["value"], Tensor):
        raise TypeError(f"the value of {node['name']!r} must be a torch tensor")
    plates = tuple(frame for frame in node["cond_indep_stack"] if frame.vectorized)
    parts = node["name"], node["fn"], node["value"], node["is_observed"], plates
    if node["mask"] is None and isinstance(node["scale"], float | int):
        return Site(*parts, scale=node["scale"], reweighted=node["scale"] != 1)
    scale = torch.as_tensor(node["scale"] * (1 if node["mask"] is None else node["mask"])).double()
    return Site(*parts, scale=scale.mean().item(), reweighted=bool((scale != 1).any()))
