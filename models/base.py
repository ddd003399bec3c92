"""What all the segmentation models share: their settings, and how histograms are observed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, ClassVar

import pyro
import torch
from pyro import poutine
from torch import Tensor

from dpyseg.models.appearance import Appearance
from dpyseg.models.distributions import WordCounts
from dpyseg.models.isolation import isolated
from dpyseg.models.sticks import PitmanYor
from dpyseg.preprocessing.checks import check_count, check_positive, make_plain
from dpyseg.preprocessing.data import Data, Scene
from dpyseg.preprocessing.exclusion import public

MAX_TRUNCATION = 256
RESERVED = {
    "categories",
    "depths",
    "labels",
    "layers",
    "regions",
    "superpixels",
    "thresholds",
    "weights",
}

#: What a model returns: its latent values and its plates of superpixels, by name.
Values = dict[str, Any]


def prefixed(data: Data) -> Iterator[tuple[str, Scene]]:
    """Each scene with the prefix of its site names: none for a lone image, else `image0/`, ..."""
    for number, scene in enumerate(data):
        yield (f"image{number}/" if len(data) > 1 else ""), scene


def likelihood_weight(counts: Tensor, detail: float | None) -> float:
    """tau: the power on the likelihood that makes an average superpixel worth `detail` draws."""
    totals = counts.sum(-1)
    if detail is None or not totals.any():
        return 1.0
    return detail / totals[totals > 0].double().mean().item()


@dataclass(frozen=True)
class Simulation:
    """One draw from a model."""

    data: Any  #: the given superpixels or documents, with drawn counts
    latents: dict[str, Tensor]  #: the drawn value of each latent site


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """A frozen declaration that is also a Pyro program: call it on the data."""

    #: The prior on the sizes of an image's regions.
    sticks: PitmanYor = PitmanYor()
    #: The prior on the word probabilities of each region or category.
    appearance: Appearance = Appearance()
    #: The names of the histograms to observe. None observes all that the data has.
    histograms: Sequence[str] | None = None
    #: How many independent draws an average superpixel is worth. More gives finer segments.
    #: None takes every pixel as a draw, as the thesis does.
    detail: float | None = 0.7
    #: The most regions that an image can have.
    truncation: int = 32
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
        for part in fields(self):
            value = getattr(self, part.name)
            if is_dataclass(part.default) and not isinstance(value, part.type):  # type: ignore[arg-type]
                expected = getattr(part.type, "__name__", part.type)
                raise TypeError(f"{part.name} must be an instance of {expected}, not {value!r}")

    @abstractmethod
    def __call__(self, data: Data) -> Values: ...

    @public
    def simulate(self, data: Data, seed: int = 0) -> Simulation:
        """Run forward: draw partitions of `data`'s superpixels, and histograms with its totals."""
        with isolated(seed), torch.no_grad():
            sites: Any = poutine.trace(poutine.uncondition(self)).get_trace(data).nodes
        counts = [
            {name: sites[prefix + name]["value"] for name in self.observed(data)}
            for prefix, _ in prefixed(data)
        ]
        values = sites["_RETURN"]["value"].items()
        return Simulation(data.with_counts(counts), {k: v for k, v in values if torch.is_tensor(v)})

    def observed(self, data: Data) -> Sequence[str]:
        """The names of the histograms that this model observes in `data`."""
        if not isinstance(data, Data):
            raise TypeError(
                f"a model takes what dpyseg.preprocess returns, not {type(data).__name__}"
            )
        available = list(data[0].counts)
        for name in self.histograms or ():
            if name not in available:
                raise ValueError(f"the data has no histogram {name!r}, only {available}")
        for name in RESERVED.intersection(self.histograms or available):
            raise ValueError(f"a histogram cannot be called {name!r}, which names a site or plate")
        return self.histograms or available

    def sample_appearance(
        self, prefix: str, plate: str, size: int, names: Sequence[str], scenes: Sequence[Scene]
    ) -> dict[str, Tensor]:
        """(size, V) word probabilities for each named histogram."""
        appearance = {}
        with pyro.plate(prefix + plate, size, dim=-1):
            for name in names:
                own = [scene.counts[name] for scene in scenes]
                totals = torch.stack(
                    [likelihood_weight(x, self.detail) * x.sum(0) for x in own]
                ).sum(0)
                appearance[name] = pyro.sample(
                    f"{prefix}{name}_appearance", self.appearance.prior(totals)
                )
        return appearance

    def observe(
        self,
        prefix: str,
        scene: Scene,
        appearance: dict[str, Tensor],
        labels: Tensor,
        categories: Tensor | None = None,
    ) -> None:
        """Observe each histogram. Call this inside the plate of superpixels."""
        for name, probabilities in appearance.items():
            counts = scene.counts[name]
            weight = likelihood_weight(counts, self.detail)
            likelihood = WordCounts(probabilities, labels, counts.sum(-1), weight, categories)
            pyro.sample(prefix + name, likelihood, obs=counts)
