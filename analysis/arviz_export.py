"""Fits as ArviZ data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from dpyseg.analysis.predictive import (
    Replay,
    fitted_structure,
    has_label_terms,
    measured_sites,
    observations,
    replays,
)
from dpyseg.inference.record import Fit
from dpyseg.models.distributions import FirstLayer
from dpyseg.models.isolation import seeded
from dpyseg.models.likelihoods.gaussian import Gaussian
from dpyseg.models.tracing.structure import ImageStructure, Site, Structure
from dpyseg.preprocessing.checks import check_count

Values = dict[str, np.ndarray]
Dimensions = dict[str, tuple[str, ...]]


def to_arviz(chains: Sequence[Fit], draws: int, seed: int, dims: Dimensions | None = None) -> Any:
    """See `Fit.to_arviz`. `dims` names the axes of sites that no segmentation model has."""
    import xarray  # its import is slow, which other calls should not wait for

    check_count("draws", draws, 10**5)
    structure = fitted_structure(chains[0])
    real = set(chains[0].data[0].values) if structure.images else set()
    has_values = real and real.intersection(measured_sites(structure, structure.images[0]))
    scored = "measurements" if has_values else "counts"
    posterior, predictive, pointwise = [], [], []
    for number, fit in enumerate(chains):
        drawn = replays(fit, draws, seed + number)
        posterior.append(_aligned(_latents(drawn), fit, chains[0], structure))
        with seeded(seed + number):
            predictive.append(_stacked([each.replicate() for each in drawn]))
        pointwise.append({scored: np.stack([each.pointwise().cpu().numpy() for each in drawn])})
    groups = {
        "posterior": _stacked(posterior),
        "prior": _stacked([_prior(replays(chains[0], draws, seed, keep=()))]),
        "posterior_predictive": _stacked(predictive),
        "log_likelihood": _stacked(pointwise),
    }
    dims = _dimensions(structure, real) | {scored: ("observation",)} | (dims or {})
    datasets: dict[str, Any] = {
        name: xarray.Dataset(*_labelled(values, dims, ("chain", "draw")))
        for name, values in groups.items()
    }
    observed = {site.name: site.value.cpu().numpy() for site in observations(structure)}
    datasets["observed_data"] = xarray.Dataset(*_labelled(observed, dims, ()))
    datasets["posterior"].attrs["elbo"] = [fit.elbo for fit in chains]
    return xarray.DataTree.from_dict(datasets)


def _stacked(items: Sequence[Mapping[str, Any]]) -> Values:
    """Arrays or tensors by name, stacked along a new first axis."""
    columns = {name: [torch.as_tensor(item[name]).cpu() for item in items] for name in items[0]}
    return {name: torch.stack(column).numpy() for name, column in columns.items()}


def _latents(drawn: list[Replay]) -> Values:
    structure = drawn[0].structure
    names = [name for name, site in structure.sites.items() if not site.observed]
    values = _stacked([{name: each.sites[name].value for name in names} for each in drawn])
    for image in structure.images:
        if image.categories and not image.categories.observed:
            values[image.categories.name] = values[image.categories.name][..., 0]
        labels = np.stack([each.sites[image.labels.name].value.cpu().numpy() for each in drawn])
        shares = np.stack([np.bincount(own, minlength=image.size) / len(own) for own in labels])
        values[f"{image.labels.name}_shares"] = shares
    return values


def _prior(drawn: list[Replay]) -> Values:
    """Labels under factors are left out, since running the model does not draw from their prior."""
    values = _latents(drawn)
    for image in filter(has_label_terms, drawn[0].structure.images):
        del values[image.labels.name], values[f"{image.labels.name}_shares"]
    return values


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
        values[name] = np.argsort(order)[values[name]]
        values[f"{name}_shares"] = values[f"{name}_shares"][:, order]
        if image.categories and shared is not None:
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


def _labelled(values: Values, dims: Dimensions, leading: tuple[str, ...]) -> tuple[Any, Any]:
    """Variables and coordinates. A slash would mean a subgroup, so it becomes an underscore."""
    variables = {}
    for name, value in values.items():
        own = dims.get(name) or [f"{name}_dim_{n}" for n in range(value.ndim - len(leading))]
        axes = [dim.replace("/", "_") for dim in (*leading, *own)]
        variables[name.replace("/", "_")] = axes, value
    sizes = {d: n for axes, x in variables.values() for d, n in zip(axes, x.shape, strict=True)}
    return variables, {dim: np.arange(size) for dim, size in sizes.items()}
