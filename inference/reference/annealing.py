"""The evidence, by annealed importance sampling from one labelling out to the whole posterior.

Annealing from the prior would have to find the segmentation on the way, and observed borders
freeze it long before it has. So a run begins at a good labelling, the anchor, whose joint
probability with the data is nearly known. Each superpixel pays a price for leaving it::

    p_price(labels) ~ p(labels, data) exp(-price * the number of labels unlike the anchor's)

The price falls from infinity to 0. A run's weight is on average at most the evidence, so its log
is a stochastic lower bound. It is tight if the chain reaches all that the posterior holds.

On a small problem a few labellings hold most of the posterior, and adding those up is far more
exact. The run then stands only for the others: it goes on a little, and its weight is multiplied
by the share of that time which it spends among them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from dpyseg.inference.reference.added import Proposal
from dpyseg.inference.reference.chain import Chain
from dpyseg.inference.reference.target import Choices, Regions

HIGHEST_PRICE = 10.0  # nats for each superpixel
LOWEST_PRICE = 2.0  # nats for all the superpixels together, from which it drops to 0
#: Importance draws at a labelling: of the layers in all, and of any added sites.
LAYER_DRAWS, ADDED_DRAWS = 128, 16


def key_of(state: Sequence[Regions]) -> bytes:
    """Equal for equal labellings. The categories of empty regions are summed out."""
    rows = [np.append(labels, classes[labels]) for labels, classes, _ in state]
    return np.concatenate(rows).astype(np.uint8).tobytes()


def further_sweeps(steps: int) -> int:
    """How long a run goes on, if some labellings are added up."""
    return 1 + steps // 6


def log_weight(
    chain: Chain, proposal: Proposal, steps: int, common: Mapping[bytes, Choices]
) -> float:
    """One run, anchored at this chain's labels. The `common` labellings are added up instead."""
    added, rng = chain.added_steps.added, chain.rng
    count = ADDED_DRAWS if added.size else 1
    labellings, candidates, rows = [chain.state, *common.values()], [], []
    for _ in range(count):
        point = added.at(proposal.draw(rng), chain.point)
        started = [point.target.start(own, rng, LAYER_DRAWS // count) for own in labellings]
        states, joints = zip(*started, strict=True)
        candidates.append(replace(chain, point=point, state=states[0]))
        rows.append(np.array(joints) - proposal.log_density(point.position) - np.log(count))
    weights = np.where(np.isnan(rows), -np.inf, rows)
    run = candidates[rng.choice(count, p=softmax(weights[:, 0]))]
    weights[:, 0] += _anneal(run, steps)
    if common:
        outside = 0
        for _ in range(further := further_sweeps(steps)):
            run.sweep()
            outside += key_of(run.state) not in common
        weights[:, 0] += np.log(outside / further) if outside else -np.inf
    return float(logsumexp(weights))


def _anneal(chain: Chain, steps: int) -> float:
    """Release the chain from its labels. Returns what that adds to its log weight."""
    anchor, target = list(chain.state), chain.point.target
    tables: list[tuple[Any, Any]] = []
    for image, (labels, classes, _) in zip(target.images, anchor, strict=True):
        other_class = classes[labels, None] != np.arange(image.by_class.shape[1])
        other_label = labels[:, None] != np.arange(len(classes))
        tables.append((other_label, other_class & bool(target.categories)))
    count, total = sum(len(regions.labels) for regions in anchor), 0.0
    prices = np.append(np.geomspace(HIGHEST_PRICE, LOWEST_PRICE / count, steps), 0)
    for price, fall in zip(prices, -np.diff(prices), strict=False):
        chain.sweep(
            factors=[(-price * by_label, -price * by_class) for by_label, by_class in tables]
        )
        for (by_label, by_class), (labels, classes, _) in zip(tables, chain.state, strict=True):
            rows = np.arange(len(labels))
            total += fall * (by_label[rows, labels].sum() + by_class[rows, classes[labels]].sum())
    return total


def log_mean(log_weights: np.ndarray) -> tuple[float, float]:
    """The log of the runs' mean weight, and the jackknife's estimate of its standard error."""
    count = len(log_weights)
    without = [logsumexp(np.delete(log_weights, n)) for n in range(count)]
    return float(logsumexp(log_weights, b=1 / count)), float(np.std(without) * (count - 1) ** 0.5)
