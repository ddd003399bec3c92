"""Fits as ArviZ data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dpyseg.analysis.pointwise import Pointwise
from dpyseg.analysis.predictive import (
    Replay,
    batched_replays,
    fitted_structure,
    has_label_terms,
    measured_sites,
    observations,
)
from dpyseg.analysis.scoring import score_replays
from dpyseg.inference.draws import Latents, sample_latents
from dpyseg.inference.record import Fit
from dpyseg.models.distributions import FirstLayer
from dpyseg.models.isolation import isolated
from dpyseg.models.likelihoods.gaussian import Gaussian
from dpyseg.models.tracing.structure import ImageStructure, Site, Structure
from dpyseg.preprocessing.checks import check_count, check_seed

Values = dict[str, np.ndarray]
Dimensions = dict[str, tuple[str, ...]]
SAMPLE_DIMS = ("chain", "draw")


def check_export(draws: int, seed: int) -> None:
    check_count("draws", draws, 10**5)
    check_seed(seed)


def to_arviz(
    chains: Sequence[Fit],
    draws: int,
    seed: int,
    dims: Dimensions | None = None,
    score: Callable[[Iterable[Replay], Any], Pointwise] = score_replays,
) -> Any:
    """See `Fit.to_arviz`. `dims` names the axes of sites that no segmentation model has."""
    first, structure, draws = chains[0], fitted_structure(chains[0]), int(draws)
    posterior, parts = [], []
    with isolated(seed), torch.no_grad():
        for fit in chains:
            own = structure if fit.model is first.model else fitted_structure(fit)
            latents = sample_latents(fit.model, fit.guide, fit.data, own, draws)
            parts.append(score(batched_replays(fit, own, latents, draws), fit.data))
            posterior.append(_aligned(_arrays(latents), fit, first, structure))
        prior = _prior(first, structure, draws)
    stacked = {site: np.stack([chain[site] for chain in posterior]) for site in posterior[0]}
    tree = _tree(first, structure, stacked, prior, parts, dims)
    tree["posterior"].attrs["elbo"] = [fit.elbo for fit in chains]
    return tree


def chains_to_arviz(fit: Fit, latents: Latents, shape: tuple[int, ...], seed: int) -> Any:
    """The same groups, for draws of a fit's model that have `shape` (chains, draws) in front."""
    structure, (chains, draws), parts = fitted_structure(fit), shape, []
    with isolated(seed), torch.no_grad():
        for chain in range(chains):
            own = {n: x[chain].to(structure.sites[n].value.device) for n, x in latents.items()}
            parts.append(score_replays(batched_replays(fit, structure, own, draws), fit.data))
        prior = _prior(fit, structure, draws)
    return _tree(fit, structure, latents, prior, parts)


def _tree(
    fit: Fit,
    structure: Structure,
    posterior: Mapping[str, Any],
    prior: Mapping[str, Tensor],
    parts: Sequence[Pointwise],
    dims: Dimensions | None = None,
) -> Any:
    """`parts` has the scores of each chain."""
    import xarray  # its import is slow, which other calls should not wait for

    scored = Pointwise.in_turn(parts)
    real = set(fit.data[0].values) if structure.images else set()
    name = "measurements" if real else "counts"
    named = _dimensions(structure, real) | (dims or {})
    single: Dimensions = {name: ("observation",)}

    def drawn(tensors: Mapping[str, Tensor], dims: Dimensions) -> Any:
        by_chain = {n: x.unflatten(0, (len(parts), -1)) for n, x in tensors.items()}
        return _dataset(_arrays(by_chain), dims, SAMPLE_DIMS)

    observed = {site.name: site.value for site in observations(structure)}
    groups = {
        "posterior": posterior_dataset(posterior, structure, fit.data, dims),
        "prior": posterior_dataset(prior, structure, fit.data, dims),
        # ArviZ needs no arguments if these three have the same single variable.
        "log_likelihood": drawn({name: scored.log_likelihood()}, single),
        "posterior_predictive": drawn({name: scored.replicates}, single),
        "observed_data": _dataset(_arrays({name: scored.summaries}), single),
        "predictions": drawn(scored.predictions, named),
        "constant_data": _dataset(_arrays(observed), named),
    }
    return xarray.DataTree.from_dict(groups)


def posterior_dataset(
    latents: Mapping[str, Any], structure: Structure, data: Any, dims: Dimensions | None = None
) -> Any:
    """The `xarray.Dataset` of (chain, draw, ...) arrays of latent sites, with their axes named.

    Each array has the shape of its site after the first two axes. Labels also get their shares.
    """
    values = _arrays(latents)
    for image in structure.images:
        if image.categories and image.categories.name in values:
            values[image.categories.name] = values[image.categories.name][..., 0]
        if (labels := values.get(image.labels.name)) is not None:
            rows = labels.reshape(-1, labels.shape[-1])
            shares = np.stack([np.bincount(own, minlength=image.size) / len(own) for own in rows])
            values[f"{image.labels.name}_shares"] = shares.reshape(*labels.shape[:2], -1)
    real = set(data[0].values) if structure.images else set()
    return _dataset(values, _dimensions(structure, real) | (dims or {}), SAMPLE_DIMS)


def _arrays(tensors: Mapping[str, Any]) -> Values:
    return {name: torch.as_tensor(x).detach().cpu().numpy() for name, x in tensors.items()}


def _prior(fit: Fit, structure: Structure, draws: int) -> dict[str, Tensor]:
    """Labels under factors are left out, since running the model does not draw from their prior."""
    reshaped = [image.labels for image in filter(has_label_terms, structure.images)]
    sites = [site for site in structure.sites.values() if not (site.observed or site in reshaped)]
    runs = [[*map(each.value, sites)] for each in batched_replays(fit, structure, {}, draws)]
    return {site.name: torch.cat(x)[None] for site, *x in zip(sites, *runs, strict=True)}


def _class_sites(structure: Structure, image: ImageStructure) -> dict[Site, str]:
    """The latent sites with a row for each class, and the name of the table that each describes."""
    latent = {id(site.value): site for site in structure.sites.values() if not site.observed}
    return {
        latent[id(parameter)]: name
        for name, site in measured_sites(structure, image).items()
        for parameter in site.prior.parameters.values()
        if id(parameter) in latent
    }


def _matching(mine: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """For each of the reference's classes, the one of mine that shares most superpixels with it."""
    return linear_sum_assignment(reference.T @ mine, maximize=True)[1]


def _aligned(values: Values, fit: Fit, reference: Fit, structure: Structure) -> Values:
    """Renumber regions and categories as the reference does. Depths and sticks keep their order."""
    if fit is reference:
        return values
    shared = None
    if fit.category_probs:
        shared = _matching(*(np.concatenate(each.class_probs()) for each in (fit, reference)))
        for site in _class_sites(structure, structure.images[0]):
            values[site.name] = values[site.name][:, shared]
    for image, mine, theirs in zip(
        structure.images, fit.responsibilities, reference.responsibilities, strict=True
    ):
        order, name = _matching(mine, theirs), image.labels.name
        if name in values:
            values[name] = np.argsort(order)[values[name]]
        if image.categories and image.categories.name in values and shared is not None:
            name = image.categories.name
            values[name] = np.argsort(shared)[values[name]][:, order]
        elif not image.categories:
            for site in _class_sites(structure, image):
                values[site.name] = values[site.name][:, order]
    return values


def _dimensions(structure: Structure, real: set[str]) -> Dimensions:
    """`real` has the names of the tables that hold values."""
    dims: Dimensions = {}
    if structure.category_sticks:
        dims[structure.category_sticks.name] = ("category_stick",)
    for image in structure.images:
        prefix = image.labels.name.removesuffix("labels")
        superpixel, region, depth = (prefix + name for name in ("superpixel", "region", "depth"))
        dims |= {image.labels.name: (superpixel,), f"{image.labels.name}_shares": (region,)}
        values = prefix + "basis" if type(image.labels.prior) is FirstLayer else superpixel
        for part, own in (
            (image.sticks, (depth,)),
            (image.layers, (depth, values)),
            (image.categories, (region,)),
            (image.borders, (prefix + "border",)),
        ):
            dims |= {part.name: own} if part else {}
        measured = measured_sites(structure, image)
        columns = {name: name + ("_column" if name in real else "_word") for name in measured}
        dims |= {site.name: (superpixel, columns[name]) for name, site in measured.items()}
        for site, name in _class_sites(structure, image).items():
            axes = [f"{site.name}_dim_{n}" for n in range(site.value.ndim)]
            axes[0] = "category" if image.categories else region
            if site.value.shape[1:][-1:] == measured[name].value.shape[-1:]:
                axes[-1] = columns[name]
            if isinstance(measured[name].prior.likelihood, Gaussian):
                axes[1] = name + "_moment"
            dims[site.name] = tuple(axes)
    return dims


def _dataset(values: Values, dims: Dimensions, leading: tuple[str, ...] = ()) -> Any:
    """A slash would mean a subgroup, so it becomes an underscore."""
    import xarray

    variables = {}
    for name, value in values.items():
        own = dims.get(name) or [f"{name}_dim_{n}" for n in range(value.ndim - len(leading))]
        axes = [dim.replace("/", "_") for dim in (*leading, *own)]
        variables[name.replace("/", "_")] = axes, value
    sizes = {d: n for axes, x in variables.values() for d, n in zip(axes, x.shape, strict=True)}
    return xarray.Dataset(variables, {dim: np.arange(size) for dim, size in sizes.items()})
