"""The evidence, by annealed importance sampling from one labelling out to the whole posterior.

Annealing from the prior would have to find the segmentation on the way, and observed borders
freeze it long before it has. So a run begins at a good labelling, the anchor, whose joint
probability with the data is nearly known. Each superpixel pays a price for leaving it::

    p_price(labels) ~ p(labels, data) exp(-price * the number of labels unlike the anchor's)

The price falls from infinity to 0. A run's weight is on average at most the evidence, so its log
is a stochastic lower bound. It is tight if the chain reaches all that the posterior holds.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from dpyseg.inference.reference.added import Proposal
from dpyseg.inference.reference.chain import Chain
from dpyseg.inference.reference.target import Regions

HIGHEST_PRICE = 10.0  # nats for each superpixel
LOWEST_PRICE = 0.1  # nats for all the superpixels together
#: Importance draws at the anchor: of the layers in all, and of any added sites.
LAYER_DRAWS, ADDED_DRAWS = 256, 16


def annealed_weight(chain: Chain, proposal: Proposal, steps: int) -> float:
    """The log weight of one run that is anchored at this chain's labels, and leaves it as it is."""
    anchor, target = chain.state, chain.point.target
    chain, log_weight = _at_anchor(chain, proposal)
    tables: list[tuple[Any, Any]] = []
    for image, (labels, classes, _) in zip(target.images, anchor, strict=True):
        other_class = classes[labels, None] != np.arange(image.by_class.shape[1])
        other_label = labels[:, None] != np.arange(len(classes))
        tables.append((other_label, other_class if target.categories else 0))
    count = sum(len(regions.labels) for regions in anchor)
    prices = np.append(np.geomspace(HIGHEST_PRICE, LOWEST_PRICE / count, steps), 0)
    for price, fall in zip(prices, -np.diff(prices), strict=False):
        chain.sweep(
            factors=[(-price * by_label, -price * by_class) for by_label, by_class in tables]
        )
        log_weight += fall * _departures(chain.state, anchor, target.categories is not None)
    return log_weight


def _departures(state: Sequence[Regions], anchor: Sequence[Regions], categorised: bool) -> int:
    return sum(
        (now.labels != then.labels).sum()
        + categorised * (now.classes[now.labels] != then.classes[then.labels]).sum()
        for now, then in zip(state, anchor, strict=True)
    )


def _at_anchor(chain: Chain, proposal: Proposal) -> tuple[Chain, float]:
    """Importance resampling given the labels: a new chain, and an estimate of ln p(labels, data)."""
    count, rng = ADDED_DRAWS if chain.added.size else 1, chain.rng
    candidates, log_weights = [], []
    for _ in range(count):
        point = chain.added.at(proposal.draw(rng), chain.point)
        choices = [regions[:2] for regions in chain.state]
        state, log_joint = point.target.start(choices, rng, LAYER_DRAWS // count)
        candidates.append(replace(chain, point=point, state=state))
        log_weights.append(log_joint - proposal.log_density(point.position))
    weights = np.where(np.isfinite(log_weights), log_weights, -np.inf)
    return candidates[rng.choice(count, p=softmax(weights))], logsumexp(weights, b=1 / count)


def log_mean(log_weights: np.ndarray) -> tuple[float, float]:
    """The log of the runs' mean weight, and the jackknife's estimate of its standard error."""
    count = len(log_weights)
    without = [logsumexp(np.delete(log_weights, n)) for n in range(count)]
    return float(logsumexp(log_weights, b=1 / count)), float(np.std(without) * (count - 1) ** 0.5)
