"""Turning a labelling into the parameters of a guide that believes it."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.guides.base import prior_concentration
from dpyseg.guides.segmentation import expected_log_weights
from dpyseg.inference.bounds.categories import conjugate_updates
from dpyseg.inference.bounds.terms import later_sums, layer_precisions, stick_counts, threshold_term
from dpyseg.inference.search.starts import Labelling
from dpyseg.models.distributions import FirstLayer
from dpyseg.models.tracing.structure import ImageStructure, Site, Structure

INITIAL_GAP = 0.8  # how far a layer starts from its threshold, on either side
GAP_PRECISION = 0.5  # the precision with which each superpixel asks for that


@torch.no_grad()
def initial_params(structure: Structure, start: Labelling) -> dict[str, Tensor]:
    """Parameters, by name, for whichever of the collection's guides suits the model."""
    params: dict[str, Tensor] = {}
    images, chosen = [], {}
    for number, image in enumerate(structure.images):
        params |= region_params(image, start.labels[number])
        regions, probs = _members(image, start.labels[number]).T @ image.evidence, None
        if image.categories and start.categories:
            own = torch.as_tensor(start.categories[number], device=regions.device).long()
            chosen[image.categories] = probs = F.one_hot(own, image.categories.prior.size).float()
            regions = regions[: len(own)]
        images.append((regions, probs))
    updates = conjugate_updates(structure, images)
    for site, probs in chosen.items():
        logits = probs.new_zeros(len(site.value), site.prior.size)
        if structure.category_sticks:  # what a region with no superpixels should believe
            logits += expected_log_weights(updates[structure.category_sticks])
        logits[: len(probs)] = 8 * probs
        params[f"{site.name}.logits"] = logits
    return params | {f"{site.name}.concentration": value for site, value in updates.items()}


@torch.no_grad()
def region_params(image: ImageStructure, labels: np.ndarray) -> dict[str, Tensor]:
    """The parameters of one image's layers or sticks."""
    members = _members(image, labels)
    if image.layers:
        return _layers(image, members)
    if image.sticks:
        sticks = prior_concentration(image.sticks) + stick_counts(members.sum(0))
        return {f"{image.sticks.name}.concentration": sticks}
    return {}


def _members(image: ImageStructure, labels: np.ndarray) -> Tensor:
    device = image.labels.value.device
    return F.one_hot(torch.as_tensor(labels, device=device).long(), image.size).float()


def _layers(image: ImageStructure, members: Tensor) -> dict[str, Tensor]:
    """Regress each layer's gap to its threshold on the side that its superpixels should lie on."""
    assert image.sticks and image.layers and image.basis
    basis, count = image.basis, image.size - 1
    used = min(count, int(members.any(0).nonzero().max()) + 1)
    stops, passes = members[:, :used], later_sums(members)[:, :used]
    mean, spread = _prior_thresholds(image.sticks)
    loc = F.pad(mean[:, None], (0, basis.rank))
    scale = F.pad(spread[:, None], (0, basis.rank), value=1.0).diag_embed()

    noise = basis.noise[:, None]
    precision = layer_precisions(
        basis.design, GAP_PRECISION * noise * (stops + passes), torch.ones_like(mean[:used])
    )
    covariance = torch.linalg.inv(precision.double())
    pull = (GAP_PRECISION * INITIAL_GAP * noise.sqrt() * (stops - passes)).T @ basis.design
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


def _prior_thresholds(site: Site) -> tuple[Tensor, Tensor]:
    """The means and standard deviations of Gaussians close to the thresholds' prior."""
    mean, spread = torch.zeros_like(site.value), torch.ones_like(site.value)
    for _ in range(3):
        term = threshold_term(site.prior, mean, spread)
        precision = term.curvature.clamp(min=0.1)
        mean, spread = mean + term.slope / precision, precision.rsqrt()
    return mean, spread
