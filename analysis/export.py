"""Fits as ArviZ data."""

from collections.abc import Sequence
from typing import Any

import arviz
import numpy as np
import xarray
from scipy.optimize import linear_sum_assignment

from dpyseg.analysis.predictive import Replay, observations, replays, structure_behind
from dpyseg.inference.solution import Solution
from dpyseg.models.distributions import FirstLayer
from dpyseg.models.randomness import seeded
from dpyseg.models.rlda import Tokens
from dpyseg.models.structure import Site, Structure

Values = dict[str, np.ndarray]


def to_arviz(chains: Sequence[Solution], draws: int, seed: int) -> Any:
    structure = structure_behind(chains[0])
    posterior, predictive, pointwise = [], [], []
    for number, fit in enumerate(chains):
        drawn = replays(fit, draws, seed + number)
        posterior.append(_aligned(_latents(drawn), fit, chains[0], structure))
        with seeded(seed + number):
            predictive.append(
                _stacked(
                    [{k: v.cpu().numpy() for k, v in each.replicate().items()} for each in drawn]
                )
            )
        pointwise.append({"counts": np.stack([each.pointwise().cpu().numpy() for each in drawn])})
    groups = {
        "posterior": _stacked(posterior),
        "prior": _stacked([_latents(replays(chains[0], draws, seed, keep=()))]),
        "posterior_predictive": _stacked(predictive),
        "log_likelihood": _stacked(pointwise),
    }
    dims = _dimensions(structure)
    datasets: dict[str, Any] = {
        name: _dataset(values, dims, ("chain", "draw")) for name, values in groups.items()
    }
    observed = {site.name: site.value.cpu().numpy() for site in observations(structure)}
    datasets["observed_data"] = _dataset(observed, dims, ())
    datasets["posterior"].attrs["elbo"] = [fit.elbo for fit in chains]
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def _stacked(items: list[Values]) -> Values:
    return {name: np.stack([item[name] for item in items]) for name in items[0]}


def _latents(drawn: list[Replay]) -> Values:
    structure = drawn[0].structure
    names = [name for name, site in structure.sites.items() if not site.observed]
    values = _stacked(
        [{name: each.sites[name].value.cpu().numpy() for name in names} for each in drawn]
    )
    for image in structure.images:
        if image.categories and not image.categories.observed:
            values[image.categories.name] = values[image.categories.name][..., 0]
        labels = np.stack([each.sites[image.labels.name].value.cpu().numpy() for each in drawn])
        shares = np.stack([np.bincount(own, minlength=image.size) / len(own) for own in labels])
        values[f"{image.labels.name}_shares"] = shares
    return values


def _matching(mine: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """For each of the reference's classes, the one of mine that shares most superpixels with it."""
    return linear_sum_assignment(reference.T @ mine, maximize=True)[1]


def _aligned(values: Values, fit: Solution, reference: Solution, structure: Structure) -> Values:
    """Renumber regions and categories as the reference does. Depths and sticks keep their order."""
    if fit is reference:
        return values
    shared = None
    if fit.category_probs:
        shared = _matching(*(np.concatenate(each.class_probs()) for each in (fit, reference)))
        for site in structure.appearances:
            values[site.name] = values[site.name][:, shared]
    for image, mine, theirs in zip(
        structure.images, fit.responsibilities, reference.responsibilities, strict=True
    ):
        order, name = _matching(mine, theirs), image.labels.name
        values[name] = np.argsort(order)[values[name]]
        values[f"{name}_shares"] = values[f"{name}_shares"][:, order]
        if image.categories and shared is not None:
            values[image.categories.name] = np.argsort(shared)[values[image.categories.name]][
                :, order
            ]
        else:
            for site in (histogram.appearance for histogram in image.histograms):
                values[site.name] = values[site.name][:, order]
    return values


def _dimensions(structure: Structure) -> dict[str, tuple[str, ...]]:
    dims: dict[str, tuple[str, ...]] = {"counts": ("observation",)}
    for site in structure.others:
        if isinstance(site.prior, Tokens):
            dims |= _topic_dimensions(site, structure)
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
        ):
            dims |= {part.name: own} if part else {}
        for histogram in image.histograms:
            word = histogram.site.name.removeprefix(prefix) + "_word"
            dims[histogram.site.name] = (superpixel, word)
            dims[histogram.appearance.name] = ("category" if image.categories else region, word)
    return dims


def _topic_dimensions(tokens: Site, structure: Structure) -> dict[str, tuple[str, ...]]:
    names = {id(site.value): name for name, site in structure.sites.items()}
    positions = [f"position{n}" for n in reversed(range(tokens.value.ndim - 2))]
    dims = {tokens.name: ("document", *positions, "word")}
    for number, layer in enumerate(tokens.prior.layers):
        dims[names.get(id(layer), "")] = (f"topic{number}", f"position_and_symbol{number}")
    return dims | {names.get(id(tokens.prior.mixtures), ""): ("document", f"topic{number}")}


def _dataset(
    values: Values, dims: dict[str, tuple[str, ...]], leading: tuple[str, ...]
) -> xarray.Dataset:
    """A slash would mean a subgroup, so `image0/labels` becomes `image0_labels`."""
    variables = {}
    for name, value in values.items():
        own = dims.get(name) or [f"{name}_dim_{n}" for n in range(value.ndim - len(leading))]
        variables[name.replace("/", "_")] = (
            [dim.replace("/", "_") for dim in (*leading, *own)],
            value,
        )
    dataset = xarray.Dataset(variables)
    return dataset.assign_coords({dim: np.arange(size) for dim, size in dataset.sizes.items()})
