"""Running several chains from a fit, and then the annealing that estimates the evidence."""

import itertools
from collections import ChainMap, Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from dpyseg.inference.draws import Latents, sample_latents
from dpyseg.inference.record import Fit
from dpyseg.inference.reference.added import AddedSites, Proposal
from dpyseg.inference.reference.added_steps import AddedSteps
from dpyseg.inference.reference.annealing import further_sweeps, key_of, log_weight
from dpyseg.inference.reference.chain import Chain
from dpyseg.inference.reference.starts import STARTS, ImageStarts
from dpyseg.inference.reference.target import Choices, refusals
from dpyseg.inference.search.starts import with_categories
from dpyseg.models.tracing.structure import Structure

GUIDE_DRAWS = 200
WARMUP_STAGES = 10
SHORTER = 4  # the factor between the lengths of each chain's two runs of annealing
MOST_BYTES = 4e9  # of all the draws
MOST_COMMON = 128  # labellings whose evidence is added up one by one


class Draws(NamedTuple):
    """What one chain keeps, or what several do, with an axis of chains in front."""

    latents: Latents
    log_joint: np.ndarray
    log_likelihood: np.ndarray


class Sampled(NamedTuple):
    """One finished chain."""

    draws: Draws
    best: Chain  #: a copy of it at its likeliest draw
    visits: Counter[bytes]  #: how often it has been at each labelling, by `key_of`
    labellings: dict[bytes, Choices]


@dataclass(frozen=True, eq=False)
class Samples:
    draws: Draws
    starts: tuple[str, ...]  #: of each chain
    guide: Latents  #: draws from the fit's guide, on one axis
    log_weights: np.ndarray  #: of the runs of annealing
    short_log_weights: np.ndarray  #: of shorter runs, which show whether the length matters


class Sampler:
    """What the chains of one fit share. Use it with torch seeded, and without gradients."""

    def __init__(self, fit: Fit, structure: Structure, seed: int) -> None:
        _refuse(list(refusals(structure)))
        self.added = AddedSites(fit.model, fit.data, structure)
        _refuse(list(self.added.refusals()))
        self._fit, self._structure, self._rng = fit, structure, np.random.default_rng(seed)
        self._bar = tqdm(disable=True)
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
        clusters = [image.clusters() for image in self._images]
        steps = AddedSteps.of(self.added, self.proposal, rng)
        return Chain(steps, clusters, point, state, rng, self._bar.update)

    def _warmed_up(self, starts: Sequence[str], sweeps: int) -> list[Chain]:
        """The chains learn one another's borders as proposals, which are fixed from then on."""
        chains = [*map(self.chain, starts)]
        for stage in np.array_split(np.arange(1, sweeps + 1), WARMUP_STAGES):
            for chain, step in itertools.product(chains, stage):
                chain.sweep(tuning=step**-0.4)
            clusters = [
                image.clusters([chain.state[number].labels for chain in chains])
                for number, image in enumerate(self._images)
            ]
            chains = [replace(chain, clusters=clusters) for chain in chains]
        return chains

    def run(self, chains: int, draws: int, warmup: int, annealing: int, progress: bool) -> Samples:
        size = chains * draws * sum(x[0].nbytes for x in self.guide_draws.values())
        if size > MOST_BYTES:
            raise ValueError(
                f"{chains} chains of {draws:,} draws would take {size / 1e9:,.0f} GB, and the "
                f"limit is {MOST_BYTES / 1e9:.0f}: ask for fewer draws or superpixels"
            )
        lengths = annealing, max(annealing // SHORTER, 1)
        total = chains * (warmup + draws + sum(lengths))
        with tqdm(total=total, unit="sweep", disable=not progress) as self._bar:
            return self._run(chains, draws, warmup, lengths)

    def _run(self, chains: int, draws: int, warmup: int, lengths: Sequence[int]) -> Samples:
        starts = tuple(STARTS[min(number, len(STARTS) - 1)] for number in range(chains))
        runs = [_sample(chain, draws) for chain in self._warmed_up(starts, warmup)]
        anchors, common = [run.best for run in runs], _common(runs)
        if self._structure.gradient_sites:  # the guide's factors on those suit only its own labels
            fitted = replace(self.chain(STARTS[0]), added_steps=anchors[0].added_steps)
            anchors, common = [fitted] * chains, {}
        self._bar.total += chains * sum(map(further_sweeps, lengths)) * bool(common)
        weights = [[log_weight(c, self.proposal, n, common) for c in anchors] for n in lengths]
        latents, *densities = zip(*(run.draws for run in runs), strict=True)
        together = Draws(_stacked(latents), *map(np.stack, densities))
        return Samples(together, starts, self.guide_draws, *np.array(weights))


def _sample(chain: Chain, draws: int) -> Sampled:
    latents, joints, likelihoods, best, highest = [], [], [], chain, -np.inf
    visits, labellings = Counter[bytes](), dict[bytes, Choices]()
    for _ in range(draws):
        chain.sweep()
        latents.append(chain.draw())
        joints.append(chain.log_joint)
        likelihoods.append(chain.point.target.log_likelihood(chain.state))
        visits[key := key_of(chain.state)] += 1
        labellings[key] = [regions[:2] for regions in chain.state]
        if joints[-1] > highest:
            best, highest = replace(chain, state=list(chain.state)), joints[-1]
    kept = Draws(_stacked(latents), np.array(joints), np.array(likelihoods))
    return Sampled(kept, best, visits, labellings)


def _common(runs: Sequence[Sampled]) -> dict[bytes, Choices]:
    """The most visited of the labellings that several chains have reached."""
    reached = Counter(key for run in runs for key in run.visits)
    visits = sum((run.visits for run in runs), Counter[bytes]())
    labellings = ChainMap(*(run.labellings for run in runs))
    keys = [key for key, _ in visits.most_common() if reached[key] > 1]
    return {key: labellings[key] for key in keys[:MOST_COMMON]}


def _stacked(draws: Sequence[Latents]) -> dict[str, Tensor]:
    return {name: torch.stack([each[name] for each in draws]) for name in draws[0]}


def _refuse(reasons: list[str]) -> None:
    if reasons:
        raise ValueError(
            f"there is no reference sampler for this model, because {'; '.join(reasons)}. "
            "If nothing ties its discrete sites together, run pyro.infer.NUTS on fit.model"
        )
