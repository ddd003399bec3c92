"""What all segmentation models share: their settings, and how counts and values are observed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar

import pyro
import torch
from pyro import poutine
from torch import Tensor

from dpyseg.models.borders import (
    USUAL_DETAIL,
    BorderConditional,
    Borders,
    contours_of,
    strengths_of,
)
from dpyseg.models.distributions import Choice
from dpyseg.models.isolation import isolated
from dpyseg.models.label_terms import LabelTerm, observe_terms
from dpyseg.models.likelihoods.base import ConjugateLikelihood, Likelihood
from dpyseg.models.likelihoods.counts import Appearance
from dpyseg.models.likelihoods.gaussian import Gaussian
from dpyseg.models.likelihoods.observing import ClassConditional, Measurement
from dpyseg.models.observers import Observers
from dpyseg.models.settings import SharedSites
from dpyseg.models.sticks import PitmanYor
from dpyseg.preprocessing.checks import check_count, check_positive, make_plain
from dpyseg.preprocessing.data import Data, Scene
from dpyseg.preprocessing.exclusion import public

MAX_TRUNCATION = 256
RESERVED = {
    "all_borders",
    "borders",
    "categories",
    "depths",
    "label_cuts",
    "label_potentials",
    "labels",
    "layers",
    "regions",
    "superpixels",
    "thresholds",
    "weights",
}
#: The network's embedding has units: at squared distance d, pixels share a segment with chance
#: exp(-d). So the variance expected within a region does not depend on the image.
USUAL_GAUSSIANS = {"mean_embedding": Gaussian(concentration=300.0, variance=0.07)}

#: What a model returns: its latent values and its plates of superpixels, by name.
Values = dict[str, Any]
#: For each name of counts or values, its classes' parameters and the event dimensions of each.
Parameters = dict[str, tuple[dict[str, Tensor], dict[str, int]]]
#: While this is set, every model that is called runs as this function declares it anew. That
#: reaches the models inside a user's program, whose file was saved under other defaults.
REDECLARE: ContextVar[Callable[[Any], Any] | None] = ContextVar("redeclare", default=None)


def prefixed(data: Data) -> Iterator[tuple[str, Scene]]:
    """Each scene with the prefix of its site names: none for a lone image, else `image0/`, ..."""
    for number, scene in enumerate(data):
        yield (f"image{number}/" if len(data) > 1 else ""), scene


@dataclass(frozen=True)
class Simulation:
    """One draw from a model."""

    data: Any  #: the given superpixels or documents, with drawn counts and values
    latents: dict[str, Tensor]  #: the drawn value of each latent site


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """A frozen declaration that is also a Pyro program: call it on the data."""

    #: The prior on the sizes of an image's regions.
    sticks: PitmanYor = PitmanYor()
    #: The likelihood of counts, with its prior on the words of each region or category.
    appearance: Appearance = Appearance()
    #: The names of the histograms and values to observe. None observes all that the data has.
    histograms: Sequence[str] | None = None
    #: How many independent draws an average superpixel is worth. More gives finer segments, and
    #: lets fainter contours count as borders. None takes every pixel as a draw, as the thesis does.
    detail: float | None = USUAL_DETAIL
    #: The most regions that an image can have.
    truncation: int = 32
    #: Other likelihoods, by the name of their counts or values. Values default to `Gaussian`.
    likelihoods: Mapping[str, Likelihood] | Sequence[tuple[str, Likelihood]] = ()
    #: Terms on the labels, such as `KnownLabels` and `Potts`.
    label_terms: Sequence[LabelTerm] = ()
    #: By name, a factor on `detail` for that histogram or those values. Any other has 1.
    feature_weights: Mapping[str, float] | Sequence[tuple[str, float]] = (
        ("colour", 3.66),
        ("embedding", 0.1),
        ("pretrained", 0.3),
        ("texture", 0.925),
    )
    #: The likelihood of the contours between superpixels. None does not observe them.
    borders: Borders | None = Borders()
    #: How people's segmentations differ, and so how the draws of `dpyseg.segment` do.
    observers: Observers = Observers()
    #: How `dpyseg.fit` starts unless it is told otherwise.
    default_init: ClassVar[str] = "auto"

    def __post_init__(self) -> None:
        make_plain(self)
        check_count("truncation", self.truncation, MAX_TRUNCATION)
        if self.detail is not None:
            check_positive("detail", self.detail)
        if self.histograms is not None:
            names = (
                (self.histograms,) if isinstance(self.histograms, str) else tuple(self.histograms)
            )
            if not names or len(set(names)) < len(names):
                raise ValueError(f"histograms must name one or more, each once, not {names!r}")
            object.__setattr__(self, "histograms", names)
        terms = [self.label_terms] if isinstance(self.label_terms, LabelTerm) else self.label_terms
        object.__setattr__(self, "label_terms", tuple(terms))
        if not all(isinstance(term, LabelTerm) for term in terms):
            raise TypeError(f"label_terms must be such as [Potts()], not {self.label_terms!r}")
        named = {} if isinstance(self.likelihoods, Likelihood) else dict(self.likelihoods)
        if self.likelihoods and not (
            named and all(isinstance(x, Likelihood) for x in named.values())
        ):
            example = '{"bands": Gaussian()}'
            raise TypeError(f"likelihoods must be such as {example}, not {self.likelihoods!r}")
        object.__setattr__(self, "likelihoods", tuple(named.items()))
        object.__setattr__(
            self, "feature_weights", checked_weights("feature_weights", self.feature_weights)
        )
        if not isinstance(self.borders, Borders | None):
            raise TypeError(f"borders must be such as Borders(), or None, not {self.borders!r}")
        for part in fields(self):
            value = getattr(self, part.name)
            if is_dataclass(part.default) and not isinstance(value, part.type):  # type: ignore[arg-type]
                expected = getattr(part.type, "__name__", part.type)
                raise TypeError(f"{part.name} must be an instance of {expected}, not {value!r}")

    def __call__(self, data: Data) -> Values:
        if redeclare := REDECLARE.get():
            return redeclare(self)._run(data)
        return self._run(data)

    def _run(self, data: Data) -> Values:
        """Check the data against the declaration, and run its program."""
        names = self.observed(data)
        for term in self.label_terms:
            if (term.image or 0) >= len(data):
                raise ValueError(f"{term!r} names an image, and the data has only {len(data)}")
        with SharedSites():
            return self.program(data, names)

    @abstractmethod
    def program(self, data: Data, names: Sequence[str]) -> Values:
        """The sample statements, given the names of the counts and values to observe."""

    @abstractmethod
    def region_prior(self, prefix: str, scene: Scene) -> tuple[Choice, Values]:
        """Sample what shapes an image's regions; return the distribution of its labels."""

    @public
    def simulate(self, data: Data, seed: int = 0) -> Simulation:
        """Run forward: draw partitions of `data`'s superpixels, and all that is observed."""
        if self.label_terms:
            raise ValueError("a model with label_terms cannot be run forward: leave them out")
        with isolated(seed), torch.no_grad():
            sites: Any = poutine.trace(poutine.uncondition(self)).get_trace(data).nodes
        tables = [
            {name: sites[prefix + name]["value"] for name in self.observed(data)}
            for prefix, _ in prefixed(data)
        ]
        latents = {k: v for k, v in sites["_RETURN"]["value"].items() if torch.is_tensor(v)}
        for name, site in sites.items():  # hyperparameters, which the program does not return
            if site["type"] == "sample" and site["value"].ndim == 0:
                latents[name] = site["value"]
        scenes = list(data.with_measurements(tables))
        for number, (prefix, scene) in enumerate(prefixed(data)):
            if prefix + "borders" in sites:
                contours = contours_of(sites[prefix + "borders"]["value"].double().cpu().numpy())
                graph = replace(scene.graph, contours=contours)
                scenes[number] = replace(scenes[number], graph=graph)
        return Simulation(replace(data, scenes=scenes), latents)

    def observed(self, data: Data) -> Sequence[str]:
        """The names of the counts and values that this model observes in `data`."""
        if not isinstance(data, Data):
            raise TypeError(
                f"a model takes what dpyseg.preprocess returns, not {type(data).__name__}"
            )
        available = list(data[0].measurements)
        for name in (*(self.histograms or ()), *dict(self.likelihoods)):
            if name not in available:
                raise ValueError(f"the data has no histogram {name!r}, only {available}")
        for name in dict(self.feature_weights).keys() - {*available, *dict(Model.feature_weights)}:
            raise ValueError(f"feature_weights names {name!r}, and the data has only {available}")
        for name in dict(self.likelihoods).keys() - set(self.histograms or available):
            raise ValueError(
                f"{name!r} has a likelihood, but histograms={self.histograms} omits it"
            )
        for name in RESERVED.intersection(self.histograms or available):
            raise ValueError(f"a histogram cannot be called {name!r}, which names a site or plate")
        return self.histograms or available

    def likelihood(self, name: str, kind: str) -> Likelihood:
        """The likelihood of the "counts" or "values" with this name."""
        if (own := dict(self.likelihoods).get(name)) is None:
            if kind == "counts":
                return self.appearance
            usual = USUAL_GAUSSIANS.get(name, Gaussian())
            return replace(usual, data_share=self.appearance.data_share)
        if own.describes not in (None, kind):
            raise ValueError(f"{own!r} describes {own.describes}, and {name!r} holds {kind}")
        return own

    def sample_appearance(
        self, prefix: str, plate: str, size: int, names: Sequence[str], scenes: Sequence[Scene]
    ) -> Parameters:
        """The parameters of `size` classes, for each name of counts or values."""
        priors = {name: self._priors(name, scenes) for name in names}
        with pyro.plate(prefix + plate, size, dim=-1):
            return {
                name: (
                    {role: pyro.sample(f"{prefix}{name}_{role}", p) for role, p in own.items()},
                    {role: p.event_dim for role, p in own.items()},
                )
                for name, own in priors.items()
            }

    def _measurement(self, scene: Scene, name: str) -> Measurement:
        return Measurement.of(scene, name, self.detail, dict(self.feature_weights).get(name, 1.0))

    def _priors(self, name: str, scenes: Sequence[Scene]) -> dict[str, Any]:
        likelihood = self.likelihood(name, scenes[0].kind_of(name))
        own = [self._measurement(scene, name) for scene in scenes]
        if isinstance(likelihood, ConjugateLikelihood):
            totals = torch.stack([m.weight * m.statistics(likelihood).sum(0) for m in own]).sum(0)
            return {"appearance": likelihood.prior(totals)}
        rows = torch.cat([m.table if m.visible is None else m.table[m.visible > 0] for m in own])
        # A prior of one number gets an axis, so that its parameter broadcasts over the columns.
        priors = {
            role: p if p.shape() else p.expand([1]) for role, p in likelihood.priors(rows).items()
        }
        return {role: prior.to_event() for role, prior in priors.items()}

    def observe(
        self,
        prefix: str,
        scene: Scene,
        appearance: Parameters,
        labels: Tensor,
        categories: Tensor | None = None,
    ) -> None:
        """Observe the counts and values. Call this inside the plate of superpixels."""
        for name, parameters in appearance.items():
            likelihood = self.likelihood(name, scene.kind_of(name))
            measurement = self._measurement(scene, name)
            density = ClassConditional(likelihood, *parameters, measurement, labels, categories)
            pyro.sample(prefix + name, density, obs=measurement.table)

    def observe_label_terms(self, prefix: str, scene: Scene, labels: Tensor, plate: Any) -> None:
        """Observe the borders too. Call this after the plate of superpixels has been left."""
        if self.borders and scene.graph.contours.any():
            source = prefix + "labels"
            density = BorderConditional(self.borders, scene.graph, labels, source, self.detail)
            strengths = torch.from_numpy(strengths_of(scene.graph)).float().to(scene.device)
            with pyro.plate(prefix + "all_borders", len(strengths), dim=-1):
                pyro.sample(prefix + "borders", density, obs=strengths)
        own = [t for t in self.label_terms if t.image is None or prefix in ("", f"image{t.image}/")]
        observe_terms(own, prefix, scene, labels, self.truncation, plate)


def checked_weights(setting: str, given: Any) -> tuple[tuple[str, float], ...]:
    """In one order, so that equal declarations compare equal."""
    try:
        weights = dict(given)
    except TypeError, ValueError:
        weights = None
    if weights is None or not all(isinstance(name, str) for name in weights):
        raise TypeError(f'{setting} must be such as {{"colour": 2.0}}, not {given!r}')
    for name, weight in weights.items():
        check_positive(f"{setting}[{name!r}]", weight)
    return tuple(sorted((str(name), float(weight)) for name, weight in weights.items()))


def named_parameters(appearance: Parameters) -> Values:
    """By the names of their sites."""
    return {f"{name}_{role}": x for name, (own, _) in appearance.items() for role, x in own.items()}
