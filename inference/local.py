"""One image's SVI steps under fixed shared factors, and the statistics that they yield."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyro
import torch
from torch import Tensor

from dpyseg.guides.family import prior_concentration
from dpyseg.inference.categories import Shared
from dpyseg.inference.elbo import FastELBO
from dpyseg.inference.grouping import Evidence
from dpyseg.inference.initial import region_params
from dpyseg.inference.natural_gradient import NaturalGradient
from dpyseg.inference.pairing import pair
from dpyseg.inference.run import Run
from dpyseg.inference.starts import find_labellings
from dpyseg.inference.summary import summarise
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.randomness import seeded
from dpyseg.models.reading import structure_of
from dpyseg.models.structure import Program, Structure
from dpyseg.preprocessing.data import Data
from dpyseg.preprocessing.merging import by_area

STEPS = 60
TOLERANCE = 4e-3
EMPTY = 1e-3  # a region with fewer weighted counts than this has no superpixels


@dataclass(frozen=True, eq=False)
class Statistics:
    """What one image tells the shared factors. The first three add up over images."""

    elbo: float  #: the image's own terms
    words: Tensor  #: (K, V) weighted counts of each category, the histograms side by side
    category_counts: Tensor  #: (K,) regions of each category
    regions: Tensor  #: (M, V) weighted counts of each region that has superpixels


def check_shareable(model: Program, data: Data) -> Structure:
    """The model's structure, if its images can be fitted apart from one another."""
    if not isinstance(model, HierarchicalModel):
        raise ValueError(f"a collection needs HPY(...) or MultiImageDPY(...), not {model!r}")
    with pyro.get_param_store().scope():
        structure = structure_of(model, data)
    reasons = structure.objections + ["it has Learned settings"] * structure.learned
    if reasons:
        raise ValueError(
            f"this model cannot be fitted image by image, because {reasons[0]}: use dpyseg.fit"
        )
    return structure


def shared_prior(model: HierarchicalModel, structure: Structure, totals: Tensor) -> Shared:
    """The priors of the shared factors, given the (V,) weighted counts of the whole collection."""
    sizes = tuple(site.value.shape[1] for site in structure.appearances)
    words = torch.cat([model.appearance.prior(part).concentration for part in totals.split(sizes)])
    sticks = (
        prior_concentration(structure.category_sticks)
        if structure.category_sticks
        else torch.empty(0, 2)
    )
    return Shared(words.double().expand(model.category_truncation, -1), sticks.double(), sizes)


def shared_params(shared: Shared, structure: Structure) -> dict[str, Tensor]:
    """The shared factors as a guide's parameters."""
    sites = [*structure.appearances, structure.category_sticks]
    values = [*shared.words.split(shared.sizes, 1), shared.sticks]
    return {
        f"{site.name}.concentration": v.float()
        for site, v in zip(sites, values, strict=True)
        if site
    }


def shared_of(params: Mapping[str, Tensor], structure: Structure) -> Shared:
    """The reverse of `shared_params`."""
    words = [params[f"{site.name}.concentration"].cpu() for site in structure.appearances]
    site = structure.category_sticks
    sticks = params[f"{site.name}.concentration"].cpu() if site else torch.empty(0, 2)
    return Shared(
        torch.cat(words, 1).double(), sticks.double(), tuple(part.shape[1] for part in words)
    )


def first_regions(model: HierarchicalModel, data: Data, seed: int) -> Tensor:
    """(M, V): the weighted counts of an image's regions, before there are any categories."""
    structure = check_shareable(model, data)
    return _pooled(structure, _first_labels(structure, data, seed))


def fit_locally(model: HierarchicalModel, shared: Shared, data: Data, seed: int) -> Run:
    """Run SVI on the factors of the one image in `data`."""
    structure = check_shareable(model, data)
    image = structure.images[0]
    assert image.categories
    if image.basis is not None and data[0].graph.contours.any():
        labels = _first_labels(structure, data, seed)
    else:  # with no contours to follow, each likely category starts as a region
        likeliest = shared.scores(_pooled(structure, np.arange(len(data[0])))).argmax(1).numpy()
        labels = by_area(likeliest, data[0].graph.areas).clip(max=image.size - 1)
    regions = _pooled(structure, labels)
    padded = torch.cat([regions, regions.new_zeros(image.size - len(regions), regions.shape[1])])
    params = region_params(image, labels) | shared_params(shared, structure)
    params[f"{image.categories.name}.logits"] = shared.scores(padded).log_softmax(1).clamp(min=-30)
    guide = pair(model, None, data)[1].starting_at(params)  # type: ignore[attr-defined]
    optim = NaturalGradient()
    run = Run(model, guide, data, optim, FastELBO(optim, local=True), TOLERANCE)
    with seeded(seed):
        run.advance(STEPS)
    return run


def local_statistics(model: HierarchicalModel, shared: Shared, data: Data, seed: int) -> Statistics:
    run = fit_locally(model, shared, data, seed)
    with seeded(seed):
        responsibilities = summarise(run, rough=True).responsibilities[0]
    regions = torch.from_numpy(
        responsibilities.T @ Evidence.of(structure_of(model, data).images[0]).counts
    ).float()
    probs = shared.scores(regions).softmax(1)
    return Statistics(run.level, probs.T @ regions, probs.sum(0), regions[regions.sum(1) > EMPTY])


def _first_labels(structure: Structure, data: Data, seed: int) -> np.ndarray:
    choices = find_labellings(
        structure.images[0], data[0].graph, "auto", np.random.default_rng(seed)
    )
    return choices[0] if data[0].graph.contours.any() and structure.images[0].basis else choices[-1]


def _pooled(structure: Structure, labels: np.ndarray) -> Tensor:
    return torch.from_numpy(Evidence.of(structure.images[0]).pooled(labels).counts).float()
