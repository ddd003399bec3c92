"""The weights of the features and the densities of the borders, by minimum-risk training.

Maximum likelihood cannot say how much a feature should count, since none is independent from
superpixel to superpixel. So these are set to what makes the ELBO rank partitions as people would.
Each round adds the partitions that the model now favours to a pool, and then lowers the expected
loss of a choice from that pool by ELBO. A wrong optimum thus counts against the next round.

A pool holds only partitions near the present ones, and those may all be blank on images that are
unlike photographs. So the rounds begin from the best of a few leaps in one feature's weight.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpyseg.inference.learning.examples import Example, rounded
from dpyseg.inference.search.collapsed import Collapsed
from dpyseg.inference.search.partitions import Partitions
from dpyseg.models.base import Model
from dpyseg.models.borders import strengths_of
from dpyseg.models.observers import Observers
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing.data import Data

ROUNDS, STEPS = 4, 150
PROPOSALS = 16
EXPLORERS = Observers(detail=0.7, contours=0.5, attention=0.7, mean=0.25, locality=0.7, noise=0.0)
LOG_WEIGHTS = np.arange(-5.0, 7.1, 1.0)  # of the first model's, at which evidence is tabulated
#: In one log weight, and in the log slope of the borders, which may outvote any feature.
LEAPS = ((2.0, 0.0), (4.0, 0.0), (2.0, -2.0), (4.0, -2.0))
LEAP_IMAGES = 16  # the most that leaps are tried on
SHARPNESS = 12.0  # of the choice, per standard deviation of the ELBOs of an image's pool
PRIOR_IMAGES = 0.02  # the loss, summed over images, of moving a weight by a factor of e


class _Pool(NamedTuple):
    """What the collapsed ELBOs of C partitions depend on, and their losses."""

    marginals: Tensor  #: (C, F, weights): each feature's log marginal, per unit of its weight
    cuts: Tensor  #: (C, 2): the length of the cut borders, and their summed strength
    rest: Tensor  #: (C,)
    losses: Tensor  #: (C,)


def learn_evidence[ModelT: Model](model: ModelT, examples: Sequence[Example], seed: int) -> ModelT:
    """The model with the `feature_weights` and `borders` that suit the examples."""
    rng, first = np.random.default_rng(seed), model
    image = structure_of(model, examples[0].data).images[0]
    names = [
        site.name for site in (*(o.site for o in image.observations), *image.other_observations)
    ]
    limits = _limits(model, names, examples)
    point = _best_leap(model, names, limits, examples[:: -(-len(examples) // LEAP_IMAGES)])
    model = _moved(first, names, point, examples) if point.any() else first
    pools: list[list[_Pool]] = [[] for _ in examples]
    for _ in range(ROUNDS):
        for pool, example in zip(pools, examples, strict=True):
            pool.append(_measured(first, example, _proposals(model, example.data, rng)))
        joined = [[torch.cat(parts) for parts in zip(*pool, strict=True)] for pool in pools]
        stacked = _Pool(*map(torch.stack, zip(*joined, strict=True)))
        point = _least_risk(first, stacked, point, limits)
        model = _moved(first, names, point, examples)
    return model


def _limits(model: Model, names: Sequence[str], examples: Sequence[Example]) -> Tensor:
    """(2, F + 2): the least and the greatest change in each setting.

    The ranking hardly notices if all the evidence grows together, but the layers would then count
    for nothing. So no feature grows beyond one draw for each pixel, which is the thesis's weight.
    """
    limits = torch.zeros(2, len(names) + 2, dtype=torch.float64)
    limits[0, -2:], limits[1, -2:] = -torch.inf, torch.inf
    pixels = np.mean([example.data[0].graph.areas.mean() for example in examples])
    for place, name in enumerate(names):
        if model.detail and name in model.observed(examples[0].data):  # else it has no weight
            room = np.log(pixels / model.detail / dict(model.feature_weights).get(name, 1.0))
            limits[0, place], limits[1, place] = LOG_WEIGHTS[0], np.clip(room, 0, LOG_WEIGHTS[-1])
    return limits


def _best_leap(
    model: Model, names: Sequence[str], limits: Tensor, examples: Sequence[Example]
) -> Tensor:
    """The change, perhaps none, after which plain merging has the least loss."""

    def loss(point: Tensor) -> float:
        moved, total = _moved(model, names, point, examples), 0.0
        for data, _, own_loss in examples:
            regions = Collapsed.of(structure_of(moved, data).images[0], data[0].graph)
            total += own_loss(regions.merged().labels[0])
        return total + PRIOR_IMAGES * float(point.square().sum())

    *features, slope, _ = torch.eye(len(names) + 2, dtype=torch.float64)
    leaps = [up * feature + down * slope for feature in features for up, down in LEAPS]
    return min(torch.stack([0 * slope, *leaps]).clamp(*limits).unique(dim=0), key=loss)


def _proposals(model: Model, data: Data, rng: np.random.Generator) -> np.ndarray:
    search = Partitions(structure_of(model, data).images[0], data[0].graph)
    drawn = search.drawn(EXPLORERS, PROPOSALS, rng)[:, search.cell_of]
    return np.vstack([search.best(1, rng), drawn])


def _measured(model: Model, example: Example, labels: np.ndarray) -> _Pool:
    graph = example.data[0].graph
    image = structure_of(model, example.data).images[0]
    regions = Collapsed.of(image, graph).partitioned(labels)
    evidence, factors = regions.evidence, torch.from_numpy(np.exp(LOG_WEIGHTS))
    owners = torch.from_numpy(regions.copies == np.arange(len(labels))[:, None]).double()
    marginals = []
    for own, statistics, prior in evidence.blocks.split(evidence.statistics, evidence.prior):
        posterior = prior + factors[:, None, None] * statistics.double()
        gains = own.log_normaliser(posterior) - own.log_normaliser(prior.double())
        marginals.append(owners @ gains.T / factors)
    cut = np.not_equal(*labels[:, graph.edges.T].swapaxes(0, 1)) * graph.relative_lengths
    cuts = torch.from_numpy(np.stack([cut.sum(1), cut @ strengths_of(graph)], 1))
    losses = torch.tensor([example.loss(row) for row in labels])
    pool = _Pool(torch.stack(marginals, 1), cuts * bool(image.borders), torch.zeros(()), losses)
    known = _scores(model, pool, cuts.new_zeros(len(marginals) + 2))
    return pool._replace(rest=torch.from_numpy(regions.scores()) - known)


def _scores(model: Model, pool: _Pool, point: Tensor) -> Tensor:
    """The collapsed ELBOs after changes in the log weights, log slope and neutral strength."""
    moves, (log_slope, shift) = point[:-2], point[-2:]
    grid = torch.from_numpy(LOG_WEIGHTS)
    shares = (1 - (moves[:, None] - grid).abs()).clamp(min=0)
    scores = pool.rest + (pool.marginals * shares).sum(-1) @ moves.exp()
    if model.borders is None:
        return scores
    lengths, strengths = pool.cuts.unbind(-1)
    odds = strengths - (model.borders.at(model.detail).neutral + shift) * lengths
    return scores + model.borders.slope * log_slope.exp() * odds


@torch.enable_grad()
def _least_risk(model: Model, pools: _Pool, start: Tensor, limits: Tensor) -> Tensor:
    point = start.clone().requires_grad_()
    optimiser = torch.optim.Adam([point], 0.05)
    for _ in range(STEPS):
        scores = _scores(model, pools, point)
        choice = (SHARPNESS * scores / (scores.std(1).mean() + 1e-6)).softmax(1)
        risk = (choice * pools.losses).sum() + PRIOR_IMAGES * point.square().sum()
        optimiser.zero_grad()
        (risk / len(scores)).backward()
        optimiser.step()
        point.detach().clamp_(*limits)
    return point.detach()


def _moved[ModelT: Model](
    model: ModelT, names: Sequence[str], point: Tensor, examples: Sequence[Example]
) -> ModelT:
    *moves, log_slope, shift = point.tolist()
    weights = dict(model.feature_weights)
    for name, move in zip(names, moves, strict=True):
        if move:
            weights[name] = rounded(weights.get(name, 1.0) * np.exp(move))
    borders = model.borders
    if (
        borders
        and borders.slope
        and any(example.data[0].graph.contours.any() for example in examples)
    ):
        slope, fall = borders.slope * np.exp(log_slope), borders.fall(model.detail)
        neutral = borders.neutral + shift
        gap = _gap(neutral - fall, examples)
        inside, between, spread = map(
            rounded, (neutral - gap, neutral + gap, np.sqrt(2 * gap / slope))
        )
        borders = replace(borders, inside=inside, between=between, spread=spread)
    return replace(model, feature_weights=weights, borders=borders)


def _gap(neutral: float, examples: Sequence[Example]) -> float:
    """From the neutral strength to `inside`, which is the mean of the weaker borders.

    The ranking fixes only the other two numbers of the densities.
    """
    graphs = [example.data[0].graph for example in examples]
    strengths = np.concatenate([*map(strengths_of, graphs)])
    lengths = np.concatenate([graph.relative_lengths for graph in graphs]) * (strengths < neutral)
    return max((neutral - strengths) @ lengths / max(lengths.sum(), 1.0), 0.1)
