"""Running several chains from a fit, and then the annealing that estimates the evidence."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpyseg.inference.draws import Latents, sample_latents
from dpyseg.inference.record import Fit
from dpyseg.inference.reference.added import AddedSites, Proposal
from dpyseg.inference.reference.annealing import annealed_weight
from dpyseg.inference.reference.chain import Chain
from dpyseg.inference.reference.starts import STARTS, ImageStarts
from dpyseg.inference.reference.target import refusals
from dpyseg.inference.search.starts import with_categories
from dpyseg.models.tracing.structure import Structure

GUIDE_DRAWS = 200
RUNS_PER_CHAIN = 2  # of annealing


class Draws(NamedTuple):
    """What one chain keeps, or what several do, with an axis of chains in front."""

    latents: Latents
    log_joint: np.ndarray
    log_likelihood: np.ndarray


@dataclass(frozen=True, eq=False)
class Samples:
    draws: Draws
    starts: tuple[str, ...]  #: of each chain
    guide: Latents  #: draws from the fit's guide, on one axis
    log_weights: np.ndarray  #: of the runs of annealing


class Sampler:
    """What the chains of one fit share. Use it with torch seeded, and without gradients."""

    def __init__(self, fit: Fit, structure: Structure, seed: int) -> None:
        _refuse(list(refusals(structure)))
        self.added = AddedSites(fit.model, fit.data, structure)
        _refuse(list(self.added.refusals()))
        self._fit, self._structure, self._rng = fit, structure, np.random.default_rng(seed)
        self.guide_draws = sample_latents(fit.model, fit.guide, fit.data, structure, GUIDE_DRAWS)
        self.proposal = Proposal.of(self.added.positions(self.guide_draws, GUIDE_DRAWS))
        self._images = [
            ImageStarts(image, scene.graph, probs.argmax(1), self._rng)
            for image, scene, probs in zip(
                structure.images, fit.data, fit.responsibilities, strict=True
            )
        ]

    def chain(self, start: str) -> Chain:
        """A new chain at one of the `STARTS`."""
        rng, fitted = self._rng.spawn(1)[0], start == STARTS[0]
        labels = [image.labels(start) for image in self._images]
        classes = [np.arange(image.size) for image in self._structure.images]
        if fitted and self._fit.category_probs:
            classes = [probs.argmax(1) for probs in self._fit.category_probs]
        elif found := with_categories(self._structure, labels, rng, merge=False).categories:
            classes = [np.resize(own, len(all_)) for own, all_ in zip(found, classes, strict=True)]
        point = self.added.at(self.proposal.draw(rng, spread=0 if fitted else 2))
        state = point.target.start(list(zip(labels, classes, strict=True)), rng)[0]
        clusters = [image.clusters for image in self._images]
        return Chain(self.added, clusters, point, state, self.proposal.scale.copy(), rng)

    def run(self, chains: int, draws: int, warmup: int, annealing: int) -> Samples:
        starts = tuple(STARTS[min(number, len(STARTS) - 1)] for number in range(chains))
        kept, anchors = zip(*(sample(self.chain(s), draws, warmup) for s in starts), strict=True)
        if self._structure.gradient_sites:  # the guide's factors on those suit only its own labels
            anchors = (replace(self.chain(STARTS[0]), step_size=anchors[0].step_size),) * chains
        runs = anchors * RUNS_PER_CHAIN
        log_weights = np.array([annealed_weight(chain, self.proposal, annealing) for chain in runs])
        latents, *densities = zip(*kept, strict=True)
        together = Draws(_stacked(latents), *map(np.stack, densities))
        return Samples(together, starts, self.guide_draws, log_weights)


def sample(chain: Chain, draws: int, warmup: int) -> tuple[Draws, Chain]:
    """A chain's draws, and a copy of it at the likeliest of them."""
    for step in range(warmup):
        chain.sweep(tuning=(step + 1) ** -0.4)
    latents, joints, likelihoods, best, highest = [], [], [], chain, -np.inf
    for _ in range(draws):
        chain.sweep()
        latents.append(chain.draw())
        joints.append(chain.log_joint)
        likelihoods.append(chain.point.target.log_likelihood(chain.state))
        if joints[-1] > highest:
            best, highest = replace(chain, state=list(chain.state)), joints[-1]
    return Draws(_stacked(latents), np.array(joints), np.array(likelihoods)), best


def _stacked(draws: list[Latents] | tuple[Latents, ...]) -> dict[str, Tensor]:
    return {name: torch.stack([each[name] for each in draws]) for name in draws[0]}


def _refuse(reasons: list[str]) -> None:
    if reasons:
        raise ValueError(
            f"there is no reference sampler for this model, because {'; '.join(reasons)}. "
            "If nothing ties its discrete sites together, run pyro.infer.NUTS on fit.model"
        )
