"""Whether chains agree, judged on summaries that do not depend on how regions are numbered."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dpyseg.models.tracing.structure import Structure
from dpyseg.preprocessing.data import Data

HIGHEST_R_HAT, LOWEST_ESS = 1.05, 100
RANDOM_PAIRS = 2000  # in all, besides every pair of neighbours
#: A pair that is together or apart in a smaller share of the draws is too rare an event to judge.
RAREST = 0.02


class Mixing(NamedTuple):
    """Rank-normalised split R-hat, and the bulk effective sample size."""

    r_hat: float
    ess: float

    @classmethod
    def of(cls, draws: np.ndarray) -> Mixing:
        """Of (chains, draws) numbers. Both are NaN if the number never changes."""
        from arviz_stats.base import array_stats  # its import is slow

        if np.ptp(draws) <= 1e-10 * np.abs(draws).max():
            return cls(np.nan, np.nan)
        with np.errstate(all="ignore"):
            # With only two values, the tails' R-hat can be NaN, and would then hide the bulk's.
            r_hats = [array_stats.rhat(draws, method=method) for method in ("z_scale", "folded")]
            r_hat, ess = float(np.fmax(*r_hats)), float(array_stats.ess(draws, method="bulk"))
        return cls(np.inf if r_hat > 1e6 else r_hat, ess)  # only rounding varies within the chains

    @classmethod
    def worst(cls, each: list[Mixing]) -> Mixing:
        r_hats, sizes = np.array([(np.nan, np.nan), *each]).T
        return cls(float(np.fmax.reduce(r_hats)), float(np.fmin.reduce(sizes)))

    @property
    def poor(self) -> bool:
        return self.r_hat > HIGHEST_R_HAT or self.ess < LOWEST_ESS


def labels_of(latents: Mapping[str, Tensor], structure: Structure) -> list[np.ndarray]:
    """(..., N) for each image. Labels that are conditioned on are the same in each draw."""
    name, drawn = next(iter(latents.items()))
    leading = drawn.shape[: drawn.ndim - structure.sites[name].value.ndim]
    sites = [image.labels for image in structure.images]
    return [latents.get(s.name, s.value).expand(*leading, -1).long().cpu().numpy() for s in sites]


def categories_of(latents: Mapping[str, Tensor], structure: Structure) -> np.ndarray | None:
    """(..., N): the category of each superpixel of all the images, if there are categories."""
    parts = [
        np.take_along_axis(latents[image.categories.name][..., 0].cpu().numpy(), labels, -1)
        for image, labels in zip(structure.images, labels_of(latents, structure), strict=True)
        if image.categories
    ]
    return np.concatenate(parts, -1) if parts else None


def invariants(latents: Mapping[str, Tensor], structure: Structure) -> dict[str, np.ndarray]:
    """Numbers that describe each draw. Those of regions are means over the images."""
    sizes = [_sizes(labels) for labels in labels_of(latents, structure)]
    found = {
        "region_count": np.mean([(each > 0).sum(-1) for each in sizes], 0),
        "largest_region": np.mean([each.max(-1) / each.sum(-1) for each in sizes], 0),
    }
    if (categories := categories_of(latents, structure)) is not None:
        found["category_count"] = (_sizes(categories) > 0).sum(-1)
    numbers = [s.name for s in structure.others if s.value.ndim == 0 and s.name in latents]
    return found | {name: latents[name].cpu().numpy() for name in numbers}


def _sizes(labels: np.ndarray) -> np.ndarray:
    return np.apply_along_axis(np.bincount, -1, labels, minlength=labels.max() + 1)


def pair_mixing(
    latents: Mapping[str, Tensor], structure: Structure, data: Data
) -> tuple[Mixing, float]:
    """The worst mixing of "these two share a class", and the share of pairs that mix poorly."""
    together = np.concatenate([*_watched_pairs(latents, structure, data)], -1)
    columns = np.moveaxis(together, -1, 0)
    judged = columns[np.abs(columns.mean((1, 2)) - 0.5) <= 0.5 - RAREST]
    # Superpixels that always move together give many equal pairs.
    distinct = {own.tobytes(): own for own in judged}
    found = {key: Mixing.of(own.astype(float)) for key, own in distinct.items()}
    poor = sum(found[own.tobytes()].poor for own in judged)
    return Mixing.worst([*found.values()]), poor / len(columns)


def _watched_pairs(
    latents: Mapping[str, Tensor], structure: Structure, data: Data
) -> Iterator[np.ndarray]:
    """(chains, draws, pairs), for each image's regions and then for the categories."""
    rng, count = np.random.default_rng(0), -(-RANDOM_PAIRS // len(data))
    for labels, scene in zip(labels_of(latents, structure), data, strict=True):
        first, second = np.vstack([scene.graph.edges, rng.integers(len(scene), size=(count, 2))]).T
        yield labels.astype(np.uint8)[..., first] == labels.astype(np.uint8)[..., second]
    if (categories := categories_of(latents, structure)) is not None:
        first, second = rng.integers(categories.shape[-1], size=(2, RANDOM_PAIRS))
        yield categories[..., first] == categories[..., second]


def coassignment(labels: np.ndarray) -> np.ndarray:
    """(N, N): the share of (..., N) draws in which two superpixels have one label."""
    rows = labels.reshape(-1, labels.shape[-1])
    together = np.zeros((rows.shape[1],) * 2, np.float32)
    for label in np.unique(rows):
        members = (rows == label).astype(np.float32)
        together += members.T @ members
    return together / len(rows)
