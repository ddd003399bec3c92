"""The weights of the features and the densities of the borders, by minimum-risk training.

Maximum likelihood cannot say how much a feature should count, since none is independent from
superpixel to superpixel. So these are set to what makes the ELBO rank partitions as people would.
Each round adds the partitions that the model now favours to a pool, and then lowers the expected
loss of a choice from that pool by ELBO. A wrong optimum thus counts against the next round.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dpyseg.inference.search.collapsed import Collapsed
from dpyseg.inference.search.partitions import Partitions
from dpyseg.models.base import Model
from dpyseg.models.borders import Borders, strengths_of
from dpyseg.models.observers import Observers
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing.data import Data

ModelT = TypeVar("ModelT", bound=Model)

ROUNDS, STEPS = 4, 150
EXPLORERS, PROPOSALS = Observers(detail=0.7, contours=0.5, attention=0.7), 16
LOG_WEIGHTS = np.arange(-5.0, 4.1, 1.0)  # of the first model's, at which evidence is tabulated
SHARPNESS = 12.0  # of the choice, per standard deviation of the ELBOs of an image's pool
PRIOR_IMAGES = 0.02  # the loss, summed over images, of moving a weight by a factor of e


class Example(NamedTuple):
    data: Data  #: of one image
    #: How far (N,) labels of its superpixels are from the people's segmentations.
    loss: Callable[[np.ndarray], float]


class _Pool(NamedTuple):
    """What the collapsed ELBOs of C partitions depend on, and their losses."""

    marginals: Tensor  #: (C, F, weights): each feature's log marginal, per unit of its weight
    cuts: Tensor  #: (C, 2): the length of the cut borders, and their summed strength
    rest: Tensor  #: (C,)
    losses: Tensor  #: (C,)


def learn_evidence(model: ModelT, examples: Sequence[Example], seed: int) -> ModelT:
    """The model with the `feature_weights` and `borders` that suit the examples."""
    rng, first = np.random.default_rng(seed), model
    names = [o.site.name for o in structure_of(model, examples[0].data).images[0].observations]
    pools: list[list[_Pool]] = [[] for _ in examples]
    point = torch.zeros(len(names) + 2, dtype=torch.float64)
    for _ in range(ROUNDS):
        for pool, example in zip(pools, examples, strict=True):
            pool.append(_measured(first, example, _proposals(model, example.data, rng)))
        joined = [[torch.cat(parts) for parts in zip(*pool, strict=True)] for pool in pools]
        point = _least_risk(first, _Pool(*map(torch.stack, zip(*joined, strict=True))), point)
        model = _moved(first, names, point, examples)
    return model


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
    shares = (1 - (moves.clamp(grid[0], grid[-1])[:, None] - grid).abs()).clamp(min=0)
    scores = pool.rest + (pool.marginals * shares).sum(-1) @ moves.exp()
    if model.borders is None:
        return scores
    lengths, strengths = pool.cuts.unbind(-1)
    odds = strengths - (model.borders.neutral + shift) * lengths
    return scores + model.borders.slope * log_slope.exp() * odds


@torch.enable_grad()
def _least_risk(model: Model, pools: _Pool, start: Tensor) -> Tensor:
    point = start.clone().requires_grad_()
    optimiser = torch.optim.Adam([point], 0.05)
    for _ in range(STEPS):
        scores = _scores(model, pools, point)
        choice = (SHARPNESS * scores / (scores.std(1).mean() + 1e-6)).softmax(1)
        risk = (choice * pools.losses).sum() + PRIOR_IMAGES * point.square().sum()
        optimiser.zero_grad()
        (risk / len(scores)).backward()
        optimiser.step()
    return point.detach()


def _moved(
    model: ModelT, names: Sequence[str], point: Tensor, examples: Sequence[Example]
) -> ModelT:
    *moves, log_slope, shift = point.tolist()
    weights = dict(model.feature_weights)
    for name, move in zip(names, moves, strict=True):
        weights[name] = _rounded(weights.get(name, 1.0) * np.exp(move))
    borders = model.borders
    if borders and any(example.data[0].graph.contours.any() for example in examples):
        borders = _densities(borders.slope * np.exp(log_slope), borders.neutral + shift, examples)
    return replace(model, feature_weights=weights, borders=borders)


def _densities(slope: float, neutral: float, examples: Sequence[Example]) -> Borders:
    """The ranking fixes two of the three numbers. `inside` is the mean of the weak borders."""
    graphs = [example.data[0].graph for example in examples]
    strengths = np.concatenate([*map(strengths_of, graphs)])
    lengths = np.concatenate([graph.relative_lengths for graph in graphs]) * (strengths < neutral)
    gap = max((neutral - strengths) @ lengths / max(lengths.sum(), 1.0), 0.1)
    return Borders(*map(_rounded, (neutral - gap, neutral + gap, np.sqrt(2 * gap / slope))))


def _rounded(x: float) -> float:
    return float(f"{x:.3g}")
