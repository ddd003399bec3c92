"""Scoring a model by how well it predicts superpixels that it has not seen."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from dpyseg.analysis.predictive import (
    fitted_structure,
    given_totals,
    measured_sites,
    observations,
    replays,
    visible_rows,
)
from dpyseg.guides import Guide
from dpyseg.inference.record import Fit
from dpyseg.models.isolation import isolated
from dpyseg.models.likelihoods.observing import Measurement
from dpyseg.preprocessing import Data, Scene

HIDDEN_SHARE = 0.2
SMOOTHING = 1.0  # pseudo-counts per word, the same for every model
DRAWS = 200  # behind a predictive density that has no closed form


def hidden_superpixels(data: Data, seed: int) -> list[np.ndarray]:
    """For each image, an (N,) mask of a random fifth of its visible superpixels."""
    rng, masks = np.random.default_rng(seed), []
    for scene in data:
        mask = visible_rows(scene).copy()
        mask[mask] = rng.permutation(size := int(mask.sum())) < round(HIDDEN_SHARE * size)
        masks.append(mask)
    return masks


def modelled_whole(fit: Fit) -> set[str]:
    """The names of the tables whose whole rows have a density: counts with their totals too."""
    structure = fitted_structure(fit)
    sites = measured_sites(structure, structure.images[0]) if structure.images else {}
    return {name for name, site in sites.items() if not given_totals(site)}


def held_out_score(fit: Fit, name: str, seed: int, per_word: bool = False) -> float:
    """Refit without some superpixels' counts and values, and score the prediction of one table.

    A hidden superpixel keeps its place in the graph, so the fit still has beliefs about its
    class. A table in `modelled_whole` is scored by its predictive density, in nats per
    superpixel. Other counts, and any with `per_word`, are scored in nats per word.
    """
    if not fit.responsibilities:
        raise ValueError("a held-out score needs a model with a discrete site called 'labels'")
    if name not in (names := list(fit.data[0].measurements)):
        raise ValueError(f"the data has no histogram {name!r}, only {names}")
    whole, masks = modelled_whole(fit), hidden_superpixels(fit.data, seed)
    if name in fit.data[0].values and name not in whole:
        raise ValueError(f"to be scored on the values {name!r}, a model needs a Likelihood of them")
    if not any(mask.any() for mask in masks):
        raise ValueError(f"too few superpixels have {name!r} to hold any out")
    filled = whole | _observed_values(fit)
    scenes = [_without(scene, mask, filled) for scene, mask in zip(fit.data, masks, strict=True)]
    refit = fit.refit(seed, replace(fit.data, scenes=scenes))
    if per_word or name not in whole:
        return _word_score(refit, fit.data, name, masks)
    tables = [scene.measurements[name] for scene in fit.data]
    densities = exact_densities(refit, name, tables) or drawn_densities(refit, name, tables, seed)
    hidden = [own.cpu().numpy()[mask] for own, mask in zip(densities, masks, strict=True)]
    return float(np.concatenate(hidden).mean())


def _observed_values(fit: Fit) -> set[str]:
    """The names of the values that any site observes, even one that a user wrote."""
    tables = {id(site.value) for site in observations(fitted_structure(fit))}
    return {name for scene in fit.data for name, x in scene.values.items() if id(x) in tables}


def _without(scene: Scene, hidden: np.ndarray, filled: set[str]) -> Scene:
    """A scene that holds no trace of the hidden rows, even for a kernel that ignores `visible`.

    Multinomial counts become zeros, which say nothing. Zeros would mislead a kernel on values, or
    lie outside a density's support, so the `filled` tables copy the nearest visible superpixel.
    Values that the model does not observe are its inputs, as contours are, and stay.
    """
    visible, centres = visible_rows(scene) & ~hidden, scene.graph.centres
    source = np.arange(len(scene))
    if visible.any():
        source[~visible] = source[visible][KDTree(centres[visible]).query(centres[~visible])[1]]
    shown = torch.from_numpy(visible).to(scene.device)[:, None]
    counts = {name: x[source] if name in filled else x * shown for name, x in scene.counts.items()}
    values = {name: x[source] if name in filled else x for name, x in scene.values.items()}
    return replace(scene, counts=counts, values=values, visible=visible)


def _word_score(refit: Fit, data: Data, name: str, masks: list[np.ndarray]) -> float:
    """Each class predicts the words of its visible superpixels, whatever its likelihood is."""
    classes = [probs.astype(float) for probs in refit.class_probs()]
    tables = [scene.counts[name].cpu().numpy() for scene in data]
    kept = [x * visible_rows(scene)[:, None] for x, scene in zip(tables, refit.data, strict=True)]
    seen = [probs.T @ own for probs, own in zip(classes, kept, strict=True)]
    if refit.category_probs:
        seen = [sum(seen)] * len(seen)
    log_probability = words = 0.0
    for table, mask, probs, counts in zip(tables, masks, classes, seen, strict=True):
        appearance = (counts + SMOOTHING) / (counts + SMOOTHING).sum(1, keepdims=True)
        log_probability += (table[mask] * np.log(probs[mask] @ appearance)).sum()
        words += float(table[mask].sum())
    if not words:
        raise ValueError(f"too few superpixels have {name!r} counts to hold any out")
    return float(log_probability / words)


def exact_densities(fit: Fit, name: str, tables: list[Tensor]) -> list[Tensor] | None:
    """As `drawn_densities`, from ratios of normalisers. None unless q(theta) is conjugate."""
    if not isinstance(fit.guide, Guide):
        return None
    with isolated(), torch.no_grad():
        structure = fit.guide.structure(fit.data)
        naturals = fit.guide.naturals(structure)
    densities = []
    for image, x, probs in zip(structure.images, tables, fit.class_probs(), strict=True):
        site = measured_sites(structure, image)[name]
        own = next((each for each in image.observations if each.site is site), None)
        if own is None or own.appearance.observed:
            return None
        likelihood, areas = own.likelihood, site.prior.measurement.areas
        statistics, normaliser = likelihood.statistics(x, areas), likelihood.log_normaliser
        rows = naturals[own.appearance].double()
        by_class = torch.stack([normaliser(row + statistics) - normaliser(row) for row in rows])
        densities.append(_mixed(by_class, probs) + likelihood.log_base(x, areas))
    return densities


def drawn_densities(fit: Fit, name: str, tables: list[Tensor], seed: int) -> list[Tensor]:
    """For each image, the (N,) log posterior predictive density of a new table, at weight 1."""
    drawn, densities = replays(fit, DRAWS, seed), []
    structure = drawn[0].structure
    for image, x, probs in zip(structure.images, tables, fit.responsibilities, strict=True):
        site = measured_sites(structure, image)[name]
        regions, by_draw = torch.arange(image.size, device=x.device)[:, None], []
        for each in drawn:
            density = each.sites[site.name].prior.given(regions)
            density.measurement = Measurement(x, density.measurement.areas)
            by_draw.append(_mixed(density.log_prob(x), probs))
        densities.append(torch.stack(by_draw).logsumexp(0) - math.log(DRAWS))
    return densities


def _mixed(log_densities: Tensor, probs: np.ndarray) -> Tensor:
    """(N,), from (K, N) log densities and the (N, K) probabilities of the classes."""
    return (log_densities + torch.from_numpy(probs).to(log_densities).T.log()).logsumexp(0)
