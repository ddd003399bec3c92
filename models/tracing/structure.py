"""What a model declares, as read from its trace by `dpyseg.models.tracing.reading`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from dpyseg.models.basis import Basis
from dpyseg.models.distributions import log_multinomial_coefficient
from dpyseg.models.isolation import seeded
from dpyseg.preprocessing.corpus import Corpus
from dpyseg.preprocessing.data import Data
from dpyseg.preprocessing.exclusion import lazy_property

#: A model or a guide, which takes `Data` or a `Corpus`.
Program = Callable[[Any], Any]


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
class Histogram:
    """An observed histogram of one image, and the site of its word probabilities."""

    site: Site
    appearance: Site

    @lazy_property
    def constant(self) -> Tensor:
        """The weighted log multinomial coefficients, summed."""
        return self.site.prior.weight * log_multinomial_coefficient(self.site.value).sum()


@dataclass(frozen=True, eq=False)
class ImageStructure:
    """The sites of one image."""

    labels: Site
    histograms: list[Histogram]
    categories: Site | None = None  #: None if regions have an appearance of their own
    category_sticks: Site | None = None  #: shared by all images; None with a single category
    sticks: Site | None = None  #: thresholds or Beta sticks; None if there is a single region
    layers: Site | None = None  #: weights or explicit layers; None if the prior is not spatial
    basis: Basis | None = None
    #: (N, T) log factors that the model's added sites put on each label.
    potentials: list[Tensor] = field(default_factory=list)

    @property
    def size(self) -> int:
        """T, the truncation."""
        return self.labels.prior.size

    @lazy_property
    def evidence(self) -> Tensor:
        """(N, V): the counts of all histograms side by side, each times its weight tau."""
        sites = [histogram.site for histogram in self.histograms]
        return torch.cat([site.prior.weight * site.value.float() for site in sites], 1)

    @property
    def vocabulary_sizes(self) -> tuple[int, ...]:
        """The number of words in each histogram."""
        return tuple(histogram.site.value.shape[1] for histogram in self.histograms)


@dataclass(frozen=True, eq=False)
class Structure:
    """A model's sites, sorted by the part that they play."""

    sites: dict[str, Site]
    learned: bool  #: whether the model has parameters
    images: list[ImageStructure] = field(default_factory=list)  #: empty for a foreign model
    others: list[Site] = field(default_factory=list)  #: sites that play no known part
    #: Why the fast ELBO would not be this model's ELBO. Empty if it is.
    fallback_reasons: list[str] = field(default_factory=list)
    #: Added sites that tie many discrete values together, which rules out enumerating them.
    couplings: list[str] = field(default_factory=list)

    @property
    def category_sticks(self) -> Site | None:
        return self.images[0].category_sticks if self.images else None

    @property
    def conjugate_sites(self) -> list[Site]:
        """The appearances, then any category sticks. Their factors have closed-form updates."""
        return [site for site in (*self.appearances, self.category_sticks) if site]

    @lazy_property
    def appearances(self) -> list[Site]:
        return list(dict.fromkeys(h.appearance for image in self.images for h in image.histograms))


def trace_sites(model: Program, data: Data | Corpus, seed: int) -> tuple[dict[str, Site], bool]:
    """Run the model, unseen by outer handlers. Returns its sites, and whether it has parameters."""
    # Parameters stay visible to outer handlers, so that SVI can train them.
    with seeded(seed), poutine.block(hide_fn=lambda message: message["type"] != "param"):
        nodes: dict[str, Any] = poutine.trace(model).get_trace(data).nodes
    sites = {
        name: _site(node)
        for name, node in nodes.items()
        if node["type"] == "sample"
        and not (site_is_subsample(node) or node["infer"].get("_deterministic"))
    }
    return sites, any(node["type"] == "param" for node in nodes.values())


def _site(node: dict[str, Any]) -> Site:
    if not isinstance(node["value"], Tensor):
        raise TypeError(f"the value of {node['name']!r} must be a torch tensor")
    plates = tuple(frame for frame in node["cond_indep_stack"] if frame.vectorized)
    scale = torch.as_tensor(node["scale"] * (1 if node["mask"] is None else node["mask"])).double()
    parts = node["name"], node["fn"], node["value"], node["is_observed"], plates
    return Site(*parts, scale=scale.mean().item(), reweighted=bool((scale != 1).any()))
