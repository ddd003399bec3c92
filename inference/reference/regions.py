"""Steps on the labels and categories, each of which leaves a `Target` invariant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dpyseg.inference.reference.label_moves import propose, sweep
from dpyseg.inference.reference.target import Regions, Target, as_array, used_categories

PROPOSALS = 64  # in a sweep
BATCH = 32  # proposals are screened together, and those after an accepted one are made again
REGION_COST = 8.0  # nats: the screen's stand-in for what a region costs under the prior
SLACK = 6.0  # the mean of the nats that the screen leaves for the prior to make up
FIRMEST = 4.0  # nats. A firmer screen would block large splits, whose prior it misjudges
CATEGORY_SWAPS = 4


@dataclass(frozen=True, eq=False)
class Clusters:
    """The fixed partitions of an image whose blocks bound the clusters that move."""

    partitions: np.ndarray  #: (P, N)
    cumulative: np.ndarray  #: (P N,): the odds of each partition and seed, summed up

    @classmethod
    def of(cls, partitions: np.ndarray) -> Self:
        """A block's odds grow as the root of its size: large blocks matter more, and are few."""
        odds = np.stack([np.bincount(row)[row] ** -0.5 for row in partitions])
        return cls(partitions.astype(np.int64), (odds / odds.sum(1, keepdims=True)).cumsum())

    def seeds(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, 2): a partition and a superpixel."""
        chosen = self.cumulative.searchsorted(rng.random(count) * self.cumulative[-1])
        return np.stack(np.divmod(chosen, self.partitions.shape[1]), 1)


def move_clusters(
    target: Target,
    state: list[Regions],
    number: int,
    clusters: Clusters,
    rng: np.random.Generator,
) -> None:
    """Metropolis-Hastings on some proposals for one image, with delayed acceptance.

    The layers cost the most to work out. So a proposal must first pass a screen on everything
    else, and the second test takes the screen out again.
    """
    image, categorised = target.images[number], target.categories is not None
    group, size = target.appearances[image.group], len(state[number].classes)
    exchangeable = categorised or (group.exchangeable and len(group.members) == 1)
    count = min(PROPOSALS, 2 * len(image.evidence))
    while count:
        labels, classes, carried = state[number]
        batch = min(count, BATCH)
        seeds, uniforms = clusters.seeds(batch, rng), rng.random((batch, 3))
        proposed, orders, inside, ends, numbers = propose(
            labels, size, image.neighbours, clusters.partitions, seeds, exchangeable, uniforms
        )
        log_odds, cuts, regions = numbers.T
        new_classes = classes[orders] if categorised else np.broadcast_to(classes, orders.shape)
        gains = cuts + image.log_factors(proposed, new_classes) - image.log_factors(labels, classes)
        gains += _appearance_gains(target, state, number, inside, classes[ends])
        rough = gains - REGION_COST * regions
        screen = np.sign(rough) * (np.abs(rough) - rng.exponential(SLACK, batch)).clip(0, FIRMEST)
        first, second = -rng.exponential(size=(2, batch))
        count -= batch
        for m in np.flatnonzero((first < screen) & np.isfinite(log_odds)):
            changed = np.append(np.flatnonzero(orders[m] != np.arange(size)), ends[m])
            changed = changed if inside[m].any() else changed[:-2]
            span = range(changed.min(), changed.max() + 1)
            moved = image.prior.moved(carried, proposed[m], orders[m], span)
            prior = moved.log_weights.sum() - carried.log_weights.sum()
            if second[m] < gains[m] - screen[m] + prior + log_odds[m]:
                state[number] = Regions(proposed[m].copy(), new_classes[m].copy(), moved)
                count += batch - int(m) - 1
                break


def _appearance_gains(
    target: Target, state: Sequence[Regions], number: int, inside: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """(M,): from taking (M, N) superpixels out of one class and into another, of (M, 2)."""
    image, gains = target.images[number], np.zeros(len(ends))
    real = ends[:, 0] != ends[:, 1]
    natural, moved = target.natural(image.group, state), inside[real] @ image.evidence
    (sources, targets), involved = ends[real].T, np.unique(ends[real])
    rows = np.vstack([natural[sources] - moved, natural[targets] + moved, natural[involved]])
    values = target.appearances[image.group].log_normaliser(rows)
    before = values[2 * len(moved) :][involved.searchsorted(ends[real])].sum(1)
    gains[real] = values[: 2 * len(moved)].reshape(2, -1).sum(0) - before
    return gains


def move_categories(target: Target, state: list[Regions], rng: np.random.Generator) -> np.ndarray:
    """Swap categories' ranks, draw their sticks, and then each region's. Returns the sticks."""
    assert target.categories
    _swap_categories(target, state, rng)
    sticks = target.categories.draw(used_categories(state), None, rng)
    log_prior = target.categories.log_probs(sticks)
    for group, own in enumerate(target.appearances):
        natural = target.natural(group, state)
        for number in own.members:
            image, (labels, old, _) = target.images[number], state[number]
            logits = log_prior + rng.gumbel(size=(len(old), len(log_prior)))
            classes = logits.argmax(1)  # which is all that an empty region needs
            for region in np.unique(labels):
                statistics = image.evidence[labels == region].sum(0)
                natural[old[region]] -= statistics
                after, before = own.log_normaliser(np.stack([natural + statistics, natural]))
                factors = image.by_class[labels == region].sum(0)
                classes[region] = (logits[region] + after - before + factors).argmax()
                natural[classes[region]] += statistics
            state[number] = state[number]._replace(classes=classes)
    return sticks


def _swap_categories(target: Target, state: list[Regions], rng: np.random.Generator) -> None:
    def score(state: Sequence[Regions]) -> float:
        pairs = zip(target.images, state, strict=True)
        return target.log_categories(state) + sum(i.log_factors(*r[:2]) for i, r in pairs)

    size, current = len(target.appearances[0].prior), score(state)
    for _ in range(CATEGORY_SWAPS * all(own.exchangeable for own in target.appearances)):
        if (swap := draw_swap(used_categories(state), size, rng)) is not None:
            swapped = [regions._replace(classes=swap[regions.classes]) for regions in state]
            if (proposed := score(swapped)) - current > -rng.exponential():
                state[:], current = swapped, proposed


def draw_swap(used: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray | None:
    """A permutation that swaps a class in use with one near it, or None if that lies outside."""
    one, swap = rng.choice(np.unique(used)), np.arange(size)
    if not 0 <= (other := one + rng.choice([-1, 1]) * rng.geometric(0.5)) < size:
        return None
    swap[[one, other]] = other, one
    return swap


def sweep_labels(
    target: Target, state: list[Regions], rng: np.random.Generator
) -> tuple[dict[str, Tensor], list[np.ndarray]]:
    """Draw the appearances and the priors' own values, and then every label given those.

    Returns both, which together with the new labels are a draw from the posterior.
    """
    appearances, coefficients, drawn = {}, [], []
    for group, own in enumerate(target.appearances):
        natural = torch.from_numpy(target.natural(group, state))
        columns = [np.empty((len(natural), 0))]
        for site, (likelihood, part) in zip(own.sites, own.blocks.split(natural), strict=True):
            appearances[site.name] = likelihood.factor(likelihood.parameters(part)).sample()
            columns.append(as_array(likelihood.coefficients(appearances[site.name])))
        coefficients.append(np.hstack(columns))
    for number, image in enumerate(target.images):
        labels, classes, carried = state[number]
        drawn.append(image.prior.draw(labels, carried, rng))
        by_class = image.evidence @ coefficients[image.group].T + image.by_class
        table = image.prior.log_probs(drawn[-1]) + image.by_label + by_class.take(classes, 1)
        sweep(labels := labels.copy(), table, image.neighbours, rng.random(len(labels)))
        state[number] = Regions(labels, classes, image.prior.carry(labels, drawn[-1], rng))
    return appearances, drawn
