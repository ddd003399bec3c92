"""One image's SVI steps under fixed shared factors, and the statistics that they yield."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.inference.bounds.categories import SharedFactors
from dpyseg.inference.bounds.elbo import FastELBO
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.measuring import beliefs
from dpyseg.inference.pairing import pair
from dpyseg.inference.run import Run
from dpyseg.inference.search.grouping import Evidence
from dpyseg.inference.search.initial_params import region_params
from dpyseg.inference.search.starts import find_labellings
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.isolation import isolated, seeded
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import ImageStructure, Program, Structure
from dpyseg.preprocessing.data import Data, Scene
from dpyseg.preprocessing.palette import palette_words
from dpyseg.preprocessing.superpixels.merging import by_area

STEPS = 60
TOLERANCE = 4e-3
LARGEST_POCKET = 0.15  # as a share of the image


class ImageStatistics(NamedTuple):
    """What one image tells the shared factors."""

    elbo: float  #: the image's own terms
    regions: Tensor  #: (T, S) weighted statistics of each region, the likelihoods side by side


def check_shareable(model: Program, data: Data) -> Structure:
    """The model's structure, if its images can be fitted apart from one another."""
    if not isinstance(model, HierarchicalModel):
        raise ValueError(f"a collection needs HPY(...) or MultiImageDPY(...), not {model!r}")
    with isolated():
        structure = structure_of(model, data)
    reasons = {
        "it has Learned settings": structure.params,
        "it has hyperpriors": structure.hyperparameters,
        "it has a likelihood that is not conjugate, or added sites": structure.gradient_sites,
        "it has terms on the labels of single superpixels": any(
            i.potentials for i in structure.images
        ),
        "it has terms for one image": any(term.image is not None for term in model.label_terms),
    }
    for reason in structure.fallback_reasons + [why for why, found in reasons.items() if found]:
        raise ValueError(f"this model cannot be fitted image by image, as {reason}: use dpyseg.fit")
    return structure


def shared_prior(structure: Structure, totals: Tensor) -> SharedFactors:
    """The priors of the shared factors, given the (S,) statistics of the whole collection."""
    prior = SharedFactors.of(structure)
    parts: list = [own.natural_of(own.prior(x)) for own, x in prior.blocks.split(totals)]
    return replace(prior, appearance=torch.cat(parts).double().expand_as(prior.appearance))


def first_regions(model: HierarchicalModel, data: Data, seed: int) -> Tensor:
    """(M, S): the statistics of an image's regions, before there are any categories."""
    image = check_shareable(model, data).images[0]
    return _pooled(image, _first_labels(image, data[0], seed))


def fit_locally(model: HierarchicalModel, shared: SharedFactors, data: Data, seed: int) -> Run:
    """Run SVI on the factors of the one image in `data`."""
    structure, graph = check_shareable(model, data), data[0].graph
    image = structure.images[0]
    if image.borders or (image.basis and graph.contours.any()):
        labels = _first_labels(image, data[0], seed)
    else:  # with no contours to follow, each likely category starts as a region
        likeliest = shared.scores(image.evidence).argmax(1).numpy()
        labels = by_area(likeliest, graph.areas).clip(max=image.size - 1)
    regions = F.pad(_pooled(image, labels), (0, 0, 0, image.size - 1 - labels.max()))
    params = region_params(image, labels) | shared.params(structure, [regions])
    guide = pair(model, None, data)[1].starting_at(params)
    optim = NaturalGradient()
    run = Run(model, guide, data, optim, FastELBO(optim, local=True), TOLERANCE)
    with seeded(seed):
        run.advance(STEPS)
    return run


def local_statistics(
    model: HierarchicalModel, shared: SharedFactors, data: Data, seed: int
) -> ImageStatistics:
    run, structure = fit_locally(model, shared, data, seed), structure_of(model, data)
    with seeded(seed):
        responsibilities = beliefs(run, structure)[0][0]
    evidence = structure.images[0].evidence
    regions = torch.from_numpy(responsibilities).double().T @ evidence.double()
    return ImageStatistics(run.level, regions.to(evidence))


def _first_labels(image: ImageStructure, scene: Scene, seed: int) -> np.ndarray:
    """The best partition under observed borders, else the finest contour cut or a clustering."""
    graph, rng = scene.graph, np.random.default_rng(seed)
    if image.basis and graph.contours.any() and not image.borders:
        labels = find_labellings(image, graph, "contours", rng)[0]
    else:
        labels = find_labellings(image, graph, "auto", rng)[-1]
    return _with_things(labels, scene, image.size)


def _with_things(labels: np.ndarray, scene: Scene, most: int) -> np.ndarray:
    """At most `most` regions: one for each kind of small thing, and the rest for the ground.

    A region need not be connected. But no cut along contours finds one that is in many pieces, and
    steps of SVI mostly move superpixels between the regions that there are.
    """
    words, areas = palette_words(scene.counts, len(scene)), scene.graph.areas
    things = words > 0
    if not things.any():
        return labels
    # Contours run from one thing to the next, and enclose pockets of the same ground as elsewhere.
    far = scene.graph.adjacency(np.ones(len(scene.graph.edges))) @ things + things == 0
    pocket = np.bincount(labels, areas * far) < 0.5 * (sizes := np.bincount(labels, areas))
    pocket &= sizes < LARGEST_POCKET * areas.sum()
    largest = np.bincount(labels, areas * ~things).argmax()
    ground = by_area(np.where(things | pocket[labels], largest, labels), areas)
    ground[ground >= most - len(np.unique(words[things]))] = 0
    return by_area(np.where(things, ground.max() + words, ground), areas).clip(max=most - 1)


def _pooled(image: ImageStructure, labels: np.ndarray) -> Tensor:
    return Evidence.of(image).pooled(labels).statistics.to(image.evidence.dtype)
