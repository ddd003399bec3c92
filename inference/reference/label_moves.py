"""The sampler's loops over labels: Gibbs sweeps, and proposals that move many labels at once.

Observed borders cost tens of nats each, so single labels hardly move. A proposal therefore takes a
*cluster*: the superpixels that share both a seed's label and its block in some fixed partition,
and usually only those connected to it. It joins another region or becomes a new one, at any depth.
"""

import math

import numpy as np

from dpyseg.preprocessing.compiling import compiled

#: Each superpixel's neighbours: (N+1,) offsets, (2E,) superpixels and (2E,) costs of a cut.
type Neighbours = tuple[np.ndarray, np.ndarray, np.ndarray]

REORDERING = 0.04  # the share of proposals that take a whole region to another depth
SCATTERED = 0.2  # the share of clusters that may be in pieces
IN_PLACE = 0.2  # the share of clusters whose move leaves all other regions at their depths
#: The odds of proposing a neighbouring region, another one, and all new ones together.
NEIGHBOUR, STRANGER, NEW = 1.0, 0.25, 1.0
FURTHER = 0.6  # the factor on those odds for each empty layer behind the last region


@compiled()
def _choose(weights: np.ndarray, uniform: float) -> int:
    left, last = uniform * weights.sum(), 0
    for k in range(len(weights)):
        if weights[k] > 0:
            left, last = left - weights[k], k
            if left < 0:
                break
    return last


@compiled()
def sweep(
    labels: np.ndarray, table: np.ndarray, neighbours: Neighbours, uniforms: np.ndarray
) -> None:
    """Draw each label in turn from its (N, T) log factors and its neighbours. Spoils `table`."""
    offsets, others, costs = neighbours
    for i in range(len(labels)):
        row, peak = table[i], -np.inf
        for e in range(offsets[i], offsets[i + 1]):
            row[labels[others[e]]] += costs[e]
        for k in range(len(row)):
            peak = max(peak, row[k])
        for k in range(len(row)):
            row[k] = math.exp(row[k] - peak) if row[k] > peak - 50 else 0.0
        labels[i] = _choose(row, uniforms[i])


@compiled()
def _rotate(order: np.ndarray, source: int, target: int) -> None:
    """Take one entry to another place, and shift those between."""
    step = 1 if target > source else -1
    for k in range(source, target, step):
        order[k], order[k + step] = order[k + step], order[k]


@compiled()
def _cluster(
    labels: np.ndarray,
    blocks: np.ndarray,
    neighbours: Neighbours,
    seed: int,
    scattered: bool,
    inside: np.ndarray,
) -> np.ndarray:
    """The members of the seed's cluster, which are also marked in `inside`."""
    offsets, others, _ = neighbours
    members, found, done = np.empty(len(labels), np.int64), 1, 0
    members[0], inside[seed] = seed, True
    while done < found:
        first, end = offsets[members[done]], offsets[members[done] + 1]
        for j in np.arange(len(labels)) if scattered and done == 0 else others[first:end]:
            if not inside[j] and labels[j] == labels[seed] and blocks[j] == blocks[seed]:
                members[found], inside[j] = j, True
                found += 1
        done += 1
    return members[:found]


@compiled()
def _destinations(
    sizes: np.ndarray, contacts: np.ndarray, order: np.ndarray, shifting: bool
) -> np.ndarray:
    """(2T,): the odds that a cluster joins each depth, and that it is slipped in before each.

    `contacts` is 1 for a region that it touches, and 2 if it would there be part of a larger one.
    The odds depend only on the superpixels outside it, so the reverse move has the same.
    """
    count, last = len(order), -1
    for k in range(count):
        last = k if sizes[order[k]] else last
    odds = np.zeros(2 * count)
    for k in range(count):
        new = NEW * FURTHER ** max(k - last - 1, 0) / (last + 3)
        if sizes[order[k]] == 0:
            odds[k] = 0.0 if shifting else new
        elif contacts[order[k]] < 2:  # otherwise the way back would take a larger cluster
            odds[k] = NEIGHBOUR if contacts[order[k]] else STRANGER
        odds[count + k] = new if shifting and last < count - 1 else 0.0
    return odds


@compiled()
def propose(
    labels: np.ndarray,
    size: int,
    neighbours: Neighbours,
    partitions: np.ndarray,
    seeds: np.ndarray,
    exchangeable: bool,
    uniforms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """M alternatives to the labels, given (M, 2) partitions with their seeds, and (M, 3) uniforms.

    Returns the (M, N) labels; the (M, T) old depth of each new one; the (M, N) members of the
    cluster; its (M, 2) old region and new one, both by their old depths; and (M, 3) numbers: the
    log odds of the reverse proposal (-inf if nothing moves), and the changes in the cuts' log
    factor and in the number of regions.
    """
    offsets, others, costs = neighbours
    count, total = len(uniforms), len(labels)
    proposed, orders = np.empty((count, total), np.int64), np.empty((count, size), np.int64)
    inside, ends = np.zeros((count, total), np.bool_), np.zeros((count, 2), np.int64)
    numbers, depths = np.zeros((count, 3)), np.empty(size, np.int64)
    for m in range(count):
        order, blocks, seed = orders[m], partitions[seeds[m, 0]], seeds[m, 1]
        sizes, joined = np.zeros(size, np.int64), 0
        for k in range(size):
            order[k] = k
        for label in labels:
            sizes[label] += 1
        if exchangeable and uniforms[m, 0] < REORDERING:
            used = np.zeros(size)
            for k in range(size):
                used[k] = sizes[k] > 0
            source, u = _choose(used, uniforms[m, 1]), 2 * uniforms[m, 2] - 1
            distance = 1 + int(math.log(max(abs(u), 1e-9)) / math.log(0.5))
            target = source + (distance if u > 0 else -distance)
            if 0 <= target < size:
                _rotate(order, source, target)
            else:
                numbers[m, 0] = -np.inf
        else:
            scattered, source = uniforms[m, 0] > 1 - SCATTERED, labels[seed]
            members = _cluster(labels, blocks, neighbours, seed, scattered, inside[m])
            sizes[source] -= len(members)
            contacts, bonds = np.zeros(size, np.int64), np.zeros(size)
            for i in members:
                for e in range(offsets[i], offsets[i + 1]):
                    j = others[e]
                    if not inside[m, j]:
                        bonds[labels[j]] += costs[e]
                        contacts[labels[j]] = max(contacts[labels[j]], 1 + (blocks[j] == blocks[i]))
            for j in range(total if scattered else 0):
                if not inside[m, j] and blocks[j] == blocks[seed]:
                    contacts[labels[j]] = 2
            shifting, back = exchangeable and uniforms[m, 1] > IN_PLACE, source
            if shifting and sizes[source] == 0:
                _rotate(order, source, size - 1)
                back = size + source
            odds = _destinations(sizes, contacts, order, shifting)
            chosen = _choose(odds, uniforms[m, 2])
            if chosen >= size:
                _rotate(order, size - 1, chosen - size)
            joined = order[chosen % size]
            ends[m, 0], ends[m, 1] = source, joined
            numbers[m, 0] = -np.inf if chosen == back else math.log(odds[back] / odds[chosen])
            numbers[m, 1] = bonds[joined] - bonds[source]
            numbers[m, 2] = int(sizes[joined] == 0) - int(sizes[source] == 0)
        for k in range(size):
            depths[order[k]] = k
        for i in range(total):
            proposed[m, i] = depths[joined if inside[m, i] else labels[i]]
    return proposed, orders, inside, ends, numbers
