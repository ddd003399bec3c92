"""The ELBO of a partition with all else at its optimum, and greedy ascent on it, in batches.

With hard labels each region's appearance integrates out exactly, and so do the borders. Only the
layers do not. For those a stand-in is read from the declared kernel and sticks, so a partition
that is found here is a proposal, which SVI then judges by the true bound.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from scipy import sparse
from scipy.special import gammaln

from dpyseg.inference.search.grouping import Evidence
from dpyseg.inference.search.known_labels import in_conflict, only_labels, potentials_of
from dpyseg.models.label_terms import IMPOSSIBLE
from dpyseg.models.observers import Views
from dpyseg.models.tracing.structure import ImageStructure
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.superpixels.merging import linked_groups

LAYER_COST = 15.0  # roughly the nats that the layer of a small region costs
CUT_COST = 0.5  # of a layer's border, as a share of the prior log odds that neighbours are together
SMALL = 0.5  # a region joins a neighbour without waiting to be chosen if it is this much smaller
DECISIVE_BOND = 10.0  # nats
#: Two regions only touch at a corner if their border is too short for its contour to say much, in
#: nats for each unit of strength, and is under this share of the smaller outline.
CORNER = 6.0, 0.1
CORNER_COST = 1e3
CELL_VIEW = 3.0, 1.8  # the factor on weights and the shift of contours at which cells are cut


@dataclass(frozen=True, eq=False)
class Collapsed:
    """Copies of an image, each cut into regions. There are M regions and E borders in all."""

    evidence: Evidence  #: its statistics are (M, S)
    sizes: np.ndarray  #: (M,) in superpixels
    places: np.ndarray  #: (M, 2) centres, times the sizes
    potentials: np.ndarray  #: (M, T), or (M, 0)
    copies: np.ndarray  #: (M,) the copy that each region belongs to
    ends: np.ndarray  #: (2, E)
    bonds: np.ndarray  #: (E,) the nats that it costs to keep two regions apart
    slopes: np.ndarray  #: (E,) what that falls by, per unit of the contours' strength
    members: np.ndarray  #: (copies, items) the region of each item that this began from
    #: The stand-in for the prior: the nats per region, 1 - discount, and draws per superpixel.
    prior: tuple[float, float, float]
    #: (M + E,) the score of each region and of each pair of neighbours as one, or NaN until needed.
    _scored: np.ndarray = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_scored", np.full(len(self) + len(self.bonds), np.nan))

    @classmethod
    def of(cls, image: ImageStructure, graph: Graph) -> Self:
        """Each superpixel on its own."""
        count, evidence = len(graph), Evidence.of(image)
        prior, bonds = _prior(image, graph)
        slopes = graph.relative_lengths * (
            image.borders.prior.borders.slope if image.borders else 0
        )
        ends = np.hstack([graph.edges.T, *(cuts.ends.cpu().numpy() for cuts in image.cuts)])
        bonds = np.hstack([bonds, *(cuts.costs.cpu().numpy() for cuts in image.cuts)])
        items, potentials = np.arange(count), potentials_of(image)
        ends = np.hstack([ends, _ties(only_labels(potentials))])
        bonds = np.pad(bonds, (0, ends.shape[1] - len(bonds)))
        if not image.other_observations:  # counts are twice as quick in their own float32
            evidence = replace(
                evidence,
                statistics=evidence.statistics.to(image.evidence.dtype),
                prior=evidence.prior.to(image.evidence.dtype),
            )
        return cls(
            replace(evidence, cuts=()),
            np.ones(count),
            graph.centres,
            potentials,
            np.zeros(count, int),
            ends,
            bonds,
            np.pad(slopes, (0, len(bonds) - len(slopes))),
            items[None],
            prior,
        ).joined(items)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def labels(self) -> np.ndarray:
        """(copies, items), each row numbered from 0."""
        return self.members - self.members.min(1, keepdims=True)

    @property
    def known(self) -> np.ndarray:
        """(M,): the label that each region must have, or -1."""
        return only_labels(self.potentials)

    def joined(self, groups: np.ndarray) -> Self:
        """Given the group of each region, numbered from 0 and in the order of the copies."""
        count, rows = int(groups.max()) + 1, np.arange(len(groups) + 1)
        pool = sparse.csc_array(
            (np.ones(len(groups), np.float32), groups, rows), (count, len(groups))
        )
        first, second = groups[self.ends]
        apart = first != second
        keys = (np.minimum(first, second) * count + np.maximum(first, second))[apart]
        keys, border = np.unique(keys, return_inverse=True)
        copies = np.empty(count, int)
        copies[groups] = self.copies
        return replace(
            self,
            evidence=self.evidence.like(torch.from_numpy(pool @ self.evidence.statistics.numpy())),
            sizes=pool @ self.sizes,
            places=pool @ self.places,
            potentials=pool @ self.potentials,
            copies=copies,
            ends=np.stack(np.divmod(keys, count)),
            bonds=np.bincount(border, self.bonds[apart]),
            slopes=np.bincount(border, self.slopes[apart]),
            members=groups[self.members],
        )

    def repeated(self, count: int) -> Self:
        """Copies of a single one, whose items are its regions."""
        size, offsets = len(self), len(self) * np.arange(count)
        return replace(
            self,
            evidence=self.evidence.like(self.evidence.statistics.repeat(count, 1)),
            sizes=np.tile(self.sizes, count),
            places=np.tile(self.places, (count, 1)),
            potentials=np.tile(self.potentials, (count, 1)),
            copies=np.arange(count).repeat(size),
            ends=(self.ends[:, None] + offsets[:, None]).reshape(2, -1),
            bonds=np.tile(self.bonds, count),
            slopes=np.tile(self.slopes, count),
            members=np.arange(size) + offsets[:, None],
        )

    def grouped(self, labels: np.ndarray) -> Self:
        """A copy of a single one for each row of (copies, M) labels, which count from 0."""
        counts = labels.max(1, keepdims=True) + 1
        return self.repeated(len(labels)).joined((labels + counts.cumsum(0) - counts).ravel())

    def partitioned(self, labels: np.ndarray) -> Self:
        """A copy of a single one for each row of (copies, M) labels, cut into connected parts."""
        copies, flat = self.repeated(len(labels)), labels.ravel()
        return copies._across(flat[copies.ends[0]] == flat[copies.ends[1]])

    def seen_by(self, views: Views) -> Self:
        """A copy of a single one for each observer, with the evidence as they weigh it."""
        copies = self.repeated(len(views.shifts))
        weights = views.weights.reshape(len(copies), -1).repeat(self.evidence.blocks.sizes, 1)
        shifts = views.shifts.ravel()[copies.ends].mean(0) + np.ravel(views.errors)
        evidence = copies.evidence.like(copies.evidence.statistics.mul_(torch.from_numpy(weights)))
        return replace(copies, evidence=evidence, bonds=copies.bonds - copies.slopes * shifts)

    def cells(self) -> np.ndarray:
        """(M,): groups that not even a very fine observer would part."""
        weights = np.full((1, len(self), len(self.evidence.blocks.sizes)), CELL_VIEW[0])
        fine = self.seen_by(Views(weights, np.full((1, len(self)), CELL_VIEW[1])))
        first, second = fine.known[fine.ends]
        if (alike := (first == second) & (first >= 0)).any():
            fine = fine._across(alike)
        for _ in range(2):  # no appearance of so few superpixels outweighs such a bond
            if (chosen := fine._chosen(fine._allowed(fine.bonds - DECISIVE_BOND))).any():
                fine = fine._across(chosen)
        return replace(fine, prior=(0.0, 1.0, 0.0)).merged().labels[0]

    def scores(self) -> np.ndarray:
        """(copies,): the ELBO of each copy's partition, up to a constant that they share."""
        count, own = len(self.members), self._scores()[0]
        cuts = np.bincount(self.copies[self.ends[0]], self.bonds, count)
        return np.bincount(self.copies, own, count) - cuts

    def merged(self, most: int | None = None) -> Self:
        """Merge neighbours while that raises the ELBO, or while a copy has over `most` regions."""
        regions = self
        # If every label is known somewhere, each region must join one, even if that lies far off.
        far = bool(most) and len(np.unique(self.known[self.known >= 0])) == most
        while len(regions.bonds) or far:
            gains = regions._gains()
            chosen = regions._chosen(gains)
            if far and not chosen.any():
                regions, far = regions._beside_the_known(), False
                continue
            if most and not far:
                chosen |= regions._forced(gains, chosen, most)
            if not chosen.any():
                break
            regions = regions._across(chosen)
        return regions

    def pieces(self, labels: np.ndarray) -> Self:
        """As `partitioned`, but parts with one label stay apart if the evidence says so.

        A layer may cover many things, and those can touch.
        """
        copies, flat = self.repeated(len(labels)), labels.ravel()
        together = np.equal(*flat[copies.ends]) & (copies.bonds >= 0) & ~copies._corners()
        regions = copies._across(together)
        while len(regions.bonds):
            own = np.empty(len(regions), int)
            own[regions.members] = labels
            chosen = regions._chosen(np.where(np.equal(*own[regions.ends]), regions._gains(), -1))
            if not chosen.any():
                break
            regions = regions._across(chosen)
        return regions

    def without_specks(self, shares: np.ndarray, small: float, doubt: float) -> Self:
        """Each region under the share `small` joins a neighbour unless that loses `doubt` nats.

        The items of each copy have these `shares`. A region whose label is known stays.
        """
        regions, shares = self, np.tile(shares, len(self.members))
        while len(regions.bonds):
            gains, sizes = regions._gains(), np.bincount(regions.members.ravel(), shares)
            sizes = sizes[regions.ends]
            willing = regions._liked(gains) & (sizes < small) & (sizes <= sizes[::-1])
            willing &= regions.known[regions.ends] < 0
            if not (chosen := willing.any(0) & (gains > -doubt)).any():
                break
            regions = regions._across(chosen)
        return regions

    def _corners(self) -> np.ndarray:
        """(E,): where regions only touch. One layer over both would cost as much as two."""
        outlines = np.bincount(self.ends.ravel(), np.tile(self.slopes, 2), len(self))
        longest = np.minimum(CORNER[0], CORNER[1] * np.minimum(*outlines[self.ends]))
        return (self.slopes > 0) & (self.slopes < longest) & (self.bonds < DECISIVE_BOND)

    def _beside_the_known(self) -> Self:
        """With a border of no length between each region and each known one of its copy."""
        known = self.known >= 0
        unknown = np.flatnonzero(~known)
        targets = np.flatnonzero(known).reshape(len(self.members), -1)[self.copies[unknown]]
        ends = np.hstack([self.ends, [unknown.repeat(targets.shape[1]), targets.ravel()]])
        bonds, slopes = (np.pad(x, (0, targets.size)) for x in (self.bonds, self.slopes))
        return replace(self, ends=ends, bonds=bonds, slopes=slopes).joined(np.arange(len(self)))

    def _allowed(self, gains: np.ndarray) -> np.ndarray:
        """No bond, however strong, joins regions that are known to differ."""
        if not self.potentials.size:
            return gains
        return np.where(in_conflict(*self.known[self.ends]), -np.inf, gains)

    def _across(self, borders: np.ndarray) -> Self:
        groups = linked_groups(self.ends[:, borders], len(self))
        after, untouched = self.joined(groups), np.bincount(groups) == 1
        # Regions that took no part keep their order and their scores, and so do pairs of them.
        after._scored[after._among(untouched)] = self._scored[self._among(untouched[groups])]
        return after

    def _among(self, regions: np.ndarray) -> np.ndarray:
        """(M + E,): an (M,) mask, and then whether both sides of each border are in it."""
        return np.concatenate([regions, np.logical_and(*regions[self.ends])])

    def _scores(self) -> list[np.ndarray]:
        """The (M,) scores of the regions, and the (E,) ones of each pair of neighbours as one."""
        missing = np.isnan(self._scored)
        alone = np.flatnonzero(missing[: len(self)])
        first, second = self.ends[:, missing[len(self) :]]

        def sums(table: np.ndarray) -> np.ndarray:
            rows = table.take(np.concatenate([alone, first]), 0)
            rows[len(alone) :] += table.take(second, 0)
            return rows

        if len(alone) or len(first):
            cost, shape, draws = self.prior
            prior = gammaln(shape + draws * (sums(self.sizes) - 1)) - gammaln(shape) - cost
            known = sums(self.potentials).max(1) if self.potentials.shape[1] else 0
            statistics = torch.from_numpy(sums(self.evidence.statistics.numpy()))
            self._scored[missing] = self.evidence.log_marginal(statistics).numpy() + prior + known
        return [self._scored[: len(self)], self._scored[len(self) :]]

    def _gains(self) -> np.ndarray:
        """(E,): what removing each border would gain."""
        (first, second), (own, together) = self.ends, self._scores()
        gains = together - own[first] - own[second] + self.bonds
        return self._allowed(gains - CORNER_COST * self._corners())

    def _liked(self, gains: np.ndarray) -> np.ndarray:
        """(2, E): whether a border is the best of those that its region at each end has."""
        ranks, best = np.empty(len(gains), int), np.full(len(self), -1)
        ranks[gains.argsort()] = np.arange(len(gains))
        for side in self.ends:
            np.maximum.at(best, side, ranks)
        return best[self.ends] == ranks

    def _chosen(self, gains: np.ndarray) -> np.ndarray:
        """(E,): the borders that both their regions like best, or that a much smaller one does."""
        liked, sizes = self._liked(gains), self.sizes[self.ends]
        # Two regions that may not share a label could otherwise both join a third at once.
        free = (self.potentials.min(1, initial=0) > IMPOSSIBLE / 2)[self.ends]
        eager = liked & free & (sizes <= SMALL * sizes[::-1])
        return (gains > 0) & (liked.all(0) | eager.any(0))

    def _forced(self, gains: np.ndarray, chosen: np.ndarray, most: int) -> np.ndarray:
        """(E,): the cheapest borders of each copy that has too many regions and nothing to gain."""
        count, owners = len(self.members), self.copies[self.ends[0]]
        excess = np.bincount(self.copies, minlength=count) - most
        excess[owners[chosen]] = 0
        if (known := self.known >= 0).any():  # with one border each, no chain links two known ones
            gains = np.where((self._liked(gains) & ~known[self.ends]).any(0), gains, -np.inf)
        order = np.lexsort((-gains, owners))
        ranks = np.empty(len(gains), int)
        ranks[order] = np.arange(len(gains)) - np.searchsorted(owners[order], owners[order])
        return (ranks < np.ceil(excess[owners] / 3)) & (gains > -np.inf)


def _ties(known: np.ndarray) -> np.ndarray:
    """(2, E): a chain through the superpixels of each known label, however far apart they lie."""
    order = np.flatnonzero(known >= 0)
    order = order[known[order].argsort(kind="stable")]
    return np.stack([order[:-1], order[1:]])[:, np.diff(known[order]) == 0]


def _prior(image: ImageStructure, graph: Graph) -> tuple[tuple[float, float, float], np.ndarray]:
    """A stand-in for the prior of a partition: `Collapsed.prior`, and the cost of each cut.

    With no layers, it is the Pitman-Yor process's own law of partitions. Layers tie neighbours
    together, so that cuts cost more, and the superpixels count as fewer independent draws.
    """
    sticks = image.sticks and getattr(image.sticks.prior, "sticks", image.sticks.prior)
    shape, rest = (
        float(getattr(sticks, name, torch.ones(1)).detach().flatten()[0])
        for name in ("concentration1", "concentration0")
    )
    if not (image.basis and len(graph.edges)):
        return (-np.log(rest), shape, 1.0), np.zeros(len(graph.edges))
    first, second = image.basis.loadings.detach().cpu().numpy()[graph.edges.T]
    # The chance that two neighbours lie on opposite sides of a layer's median.
    parted = np.arccos((first * second).sum(1).clip(-0.999, 0.999), dtype=float) / np.pi
    bonds = CUT_COST * graph.relative_lengths * np.log(1 / parted - 1)
    return (LAYER_COST - np.log(rest), shape, min(2 * parted.mean(), 1) ** 2), bonds
