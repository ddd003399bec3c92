"""Turning a labelling into the parameters of a guide that believes it."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.guides.base import prior_concentration, prior_normal
from dpyseg.guides.segmentation import Guide, expected_log_weights
from dpyseg.guides.thresholds import closest_gaussian
from dpyseg.inference.bounds.added import AddedTerms, Pace, with_equal_tail
from dpyseg.inference.bounds.categories import conjugate_params, conjugate_updates, pooled
from dpyseg.inference.bounds.cuts import neighbour_messages
from dpyseg.inference.bounds.terms import later_sums, layer_precisions, stick_counts
from dpyseg.inference.search.starts import Labelling
from dpyseg.models.distributions import FirstLayer
from dpyseg.models.tracing.structure import ImageStructure, Structure, retrace
from dpyseg.preprocessing.data import Data

INITIAL_GAP = 0.8  # how far a layer starts from its threshold, on either side
WARMING_STEPS = 5
GAP_PRECISION = 0.5  # the precision with which each superpixel asks for that
HELD_GAP_PRECISION = 1.5  # the same where observed borders will hold the labels as they start


@torch.no_grad()
def initial_params(structure: Structure, start: Labelling) -> dict[str, Tensor]:
    """Parameters, by name, for whichever of the collection's guides suits the model."""
    params: dict[str, Tensor] = {}
    images, chosen = [], {}
    for number, image in enumerate(structure.images):
        params |= region_params(image, start.labels[number])
        regions, probs = pooled(_members(image, start.labels[number]), image), None
        if image.categories and start.categories:
            own = torch.as_tensor(start.categories[number], device=regions.device).long()
            chosen[image.categories] = probs = F.one_hot(own, image.categories.prior.size).float()
            regions = regions[: len(own)]
        images.append((regions, probs))
    updates = conjugate_updates(structure, images)
    for site, probs in chosen.items():
        logits = probs.new_zeros(len(site.value), site.prior.size)
        if structure.category_sticks in updates:  # what a region with no superpixels should believe
            logits += expected_log_weights(updates[structure.category_sticks])
        logits[: len(probs)] = 8 * probs
        params[f"{site.name}.logits"] = logits
    return params | conjugate_params(structure, updates)


@torch.no_grad()
def region_params(image: ImageStructure, labels: np.ndarray) -> dict[str, Tensor]:
    """The parameters of one image's layers or sticks."""
    members, params = _members(image, labels), {}
    if image.cuts:
        params[f"{image.labels.name}.messages"] = neighbour_messages(image, members)
    if image.layers:
        params |= _layers(image, members)
    elif image.sticks:
        sticks = prior_concentration(image.sticks) + stick_counts(members.sum(0))
        params[f"{image.sticks.name}.concentration"] = sticks
    return params


def believing(guide: Guide, data: Data, start: Labelling, kept: Mapping[str, Tensor]) -> Guide:
    """A guide that starts at a labelling, and has some `kept` parameters of hyperparameters.

    The factors of added sites have no closed form, so they take some steps with the labels held.
    """
    guide = guide.starting_at(kept)
    with torch.no_grad():
        structure = guide.centred(data)
        params = initial_params(structure, start) | dict(kept)
        if any(image.random_terms for image in structure.images):
            params |= _added_params(guide.starting_at(params), data, structure, start)
    return guide.starting_at(params)


def _added_params(guide: Guide, data: Data, structure: Structure, start: Labelling) -> dict:
    choices, params = {}, {}
    for number, image in enumerate(structure.images):
        choices[image.labels.name] = torch.tensor(start.labels[number]).to(image.labels.value)
        if (site := image.categories) and start.categories:
            own = torch.tensor(start.categories[number]).to(site.value)
            choices[site.name] = F.pad(own, (0, image.size - len(own)))[:, None]
    for site in structure.gradient_sites:
        params[f"{site.name}.loc"], params[f"{site.name}.scale"] = prior_normal(site)
    rerun, paces = partial(retrace, guide.model, data, structure), dict[str, Pace]()
    for _ in range(WARMING_STEPS):
        guide.overrides, names = params, {id(value): name for name, value in params.items()}
        moves = AddedTerms(structure, guide, rerun, True, choices).step(0.9, paces, [])
        params = params | {names[id(move.param)]: move.value for move in moves}
    guide.overrides = params
    added = AddedTerms(structure, guide, rerun, True)
    for number, image in enumerate(structure.images):
        members = _members(image, start.labels[number])
        probs = guide.category_log_probs(image.categories).exp() if image.categories else None
        messages = neighbour_messages(image, members) + added.table(image, probs)
        params[f"{image.labels.name}.messages"] = with_equal_tail(messages.detach(), members)
    return params


def _members(image: ImageStructure, labels: np.ndarray) -> Tensor:
    device = image.labels.value.device
    return F.one_hot(torch.as_tensor(labels, device=device).long(), image.size).float()


def _layers(image: ImageStructure, members: Tensor) -> dict[str, Tensor]:
    """Regress each layer's gap to its threshold on the side that its superpixels should lie on."""
    assert image.sticks and image.layers and image.basis
    basis, count = image.basis, image.size - 1
    used = min(count, int(members.any(0).nonzero().max()) + 1)
    stops, passes = members[:, :used], later_sums(members)[:, :used]
    mean, spread = closest_gaussian(image.sticks.prior, members.device, 3)
    loc = F.pad(mean[:, None], (0, basis.rank))
    scale = F.pad(spread[:, None], (0, basis.rank), value=1.0).diag_embed()

    noise, firmness = basis.noise[:, None], HELD_GAP_PRECISION if image.held else GAP_PRECISION
    precision = layer_precisions(
        basis.design, firmness * noise * (stops + passes), torch.ones_like(mean[:used])
    )
    covariance = torch.linalg.inv(precision.double())
    pull = (firmness * INITIAL_GAP * noise.sqrt() * (stops - passes)).T @ basis.design
    loc[:used] = (covariance.float() @ pull[..., None])[..., 0]
    scale[:used] = torch.linalg.cholesky(covariance)
    if type(image.labels.prior) is FirstLayer:
        return {f"{image.layers.name}.loc": loc, f"{image.layers.name}.scale_tril": scale}

    # Explicit layers can also be pushed over their thresholds, one superpixel at a time.
    layers, side = loc[:, 1:] @ basis.loadings.T, (stops - passes).T
    shortfall = (basis.noise.sqrt() - side * (loc[:used, :1] - layers[:used])).clamp(min=0)
    layers[:used] -= side * shortfall
    return {
        f"{image.sticks.name}.loc": loc[:, 0],
        f"{image.sticks.name}.scale": scale[:, 0, 0],
        f"{image.layers.name}.loc": layers,
        f"{image.layers.name}.scale": basis.precision_diagonal.rsqrt().expand_as(layers),
    }
