"""Scoring the observations of a segmentation model, or of any program: see `pointwise`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.analysis.pointwise import Pointwise, Summary, word_scores
from dpyseg.analysis.predictive import (
    Replay,
    Table,
    class_count,
    given_totals,
    measured_sites,
    observations,
    visible_rows,
)
from dpyseg.inference.bounds.terms import exp
from dpyseg.models.tracing.structure import ImageStructure, Site, Structure
from dpyseg.preprocessing import Data, Scene

SMOOTHING = 1.0  # pseudo-counts per word, the same for every model


def score_replays(replays: Iterable[Replay], data: Any) -> Pointwise:
    """Of all of a model's observations, with replicates of each of its observed sites."""
    parts, scorer = [], None
    for replay in replays:
        scorer = scorer or _scorer(replay.structure, data)
        parts.append(part := Pointwise.side_by_side(scorer(replay)))
        for site in observations(replay.structure):
            if site.name not in part.predictions:
                part.predictions[site.name] = replay.replicate(site)
    return Pointwise.in_turn(parts)


def _scorer(structure: Structure, data: Data) -> Callable[[Replay], list[Pointwise]]:
    images = [
        _ImageScorer(structure, image, scene)
        for image, scene in zip(structure.images, data if structure.images else (), strict=True)
        if visible_rows(scene).any() and measured_sites(structure, image)
    ]
    if images:
        return partial(_score_images, images)
    if not (sites := [*map(_SiteScorer, observations(structure))]):
        raise ValueError("this model observes nothing: use sample() for draws of its sites")
    return lambda replay: [scorer(replay) for scorer in sites]


def _score_images(scorers: list[_ImageScorer], replay: Replay) -> list[Pointwise]:
    words = [scorer.class_words(replay) for scorer in scorers]
    if replay.structure.images[0].categories:
        shared = {name: torch.stack([own[name] for own in words]).sum(0) for name in words[0]}
        words = [shared] * len(words)
    return [scorer(replay, own) for scorer, own in zip(scorers, words, strict=True)]


class _ImageScorer:
    """Scores the visible superpixels of one image.

    Every table of the scene is scored, so that models of different tables compare. A model that
    predicts the totals of its counts has a second observation for each superpixel: the density of
    those whole rows. ArviZ then refuses to rank it against one that is given the totals.
    """

    def __init__(self, structure: Structure, image: ImageStructure, scene: Scene) -> None:
        self._image, self._sites = image, measured_sites(structure, image)
        self._rows = rows = torch.from_numpy(np.flatnonzero(visible_rows(scene))).to(scene.device)
        self._counts = {name: x[rows] for name, x in scene.counts.items()}
        are_counts = [name in scene.counts for name in self._sites]
        self._summary = Summary([site.value[rows] for site in self._sites.values()], are_counts)
        self._whole = [
            n for n, s in self._sites.items() if n in scene.counts and not given_totals(s)
        ]
        totals = [self._sites[name].value[rows].sum(1, keepdim=True) for name in self._whole]
        self._total = Summary(totals, [False] * len(totals)) if totals else None
        unobserved = [x[rows] for name, x in scene.values.items() if name not in self._sites]
        self._unobserved = sum(map(_one_gaussian, unobserved))

    def class_words(self, replay: Replay) -> dict[str, Tensor]:
        """(S, K, V) for each table of counts: the words of each class."""
        members = F.one_hot(self._classes(replay), class_count(self._image)).float().mT
        return {name: members @ x for name, x in self._counts.items()}

    def __call__(self, replay: Replay, words: dict[str, Tensor]) -> Pointwise:
        tables, rows = replay.tables(self._image), self._rows
        log_probs = replay.label_log_probs(self._image)
        probs = exp(log_probs)
        densities = {name: table.log_densities() for name, table in tables.items()}

        def mixed(terms: list[Tensor]) -> Tensor:
            joint = sum(terms, log_probs)
            peak = joint.amax(-1, keepdim=True)
            return (exp(joint - peak).sum(-1).log() + peak[..., 0])[:, rows]

        scales = {name: replay.sites[site.name].scale for name, site in self._sites.items()}
        fitted = mixed([scales[n] * tables[n].density.weight * x for n, x in densities.items()])
        scores = self._word_scores(replay, probs[:, rows], words) + self._unobserved
        if values := [x for name, x in densities.items() if name not in self._counts]:
            scores = scores + mixed(values)
        predictions, unseen = self._replicates(replay, tables, probs)
        replicates = self._summary([*unseen.values()])
        parts = [Pointwise(scores, fitted, self._summary.observed, replicates, predictions)]
        if self._total:
            whole = mixed([densities[name] for name in self._whole])
            totals = self._total([unseen[name].sum(-1, keepdim=True) for name in self._whole])
            parts.append(Pointwise(whole, fitted, self._total.observed, totals))
        return Pointwise.side_by_side(parts)

    def _classes(self, replay: Replay) -> Tensor:
        labels = replay.value(self._image.labels)[:, self._rows]
        return replay.region_classes(self._image).gather(1, labels)

    def _word_scores(self, replay: Replay, probs: Tensor, words: dict[str, Tensor]) -> Tensor:
        """(S, N): each class predicts the words of its other superpixels, whatever their weight."""
        if self._image.categories:
            regions = replay.region_classes(self._image)
            probs = probs @ F.one_hot(regions, class_count(self._image)).to(probs)
        own = self._classes(replay)[..., None]
        staying, moving = probs.gather(2, own), probs.scatter(2, own, 0.0)
        scores = torch.zeros_like(staying[..., 0])
        for name, x in self._counts.items():
            smoothed = words[name] + SMOOTHING
            rest = (smoothed.gather(1, own.expand(-1, -1, x.shape[1])) - x).clamp(min=SMOOTHING)
            shares = moving @ (smoothed / smoothed.sum(-1, keepdim=True))
            scores += word_scores(x, shares + rest * (staying / rest.sum(-1, keepdim=True)))
        return scores

    def _replicates(
        self, replay: Replay, tables: dict[str, Table], probs: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """By site, under the drawn labels. By table, under labels that have not seen their rows."""
        labels = replay.value(self._image.labels)
        passed = probs.cumsum(-1) < torch.rand_like(probs[..., :1])
        fresh = passed.sum(-1).clamp(max=self._image.size - 1)
        changed, predictions, unseen = fresh != labels, {}, {}
        for name, table in tables.items():
            predictions[self._sites[name].name] = new = table.replicate(labels)
            if changed.any():  # most labels stay, and their rows need no second draw
                new = new.index_put((changed,), table.replicate(fresh, changed))
            unseen[name] = new[:, self._rows]
        return predictions, unseen


def _one_gaussian(x: Tensor) -> Tensor:
    """(N,): the log density of values that the model does not observe, whatever the labels."""
    spread = x.std(0, correction=0)
    varied, spread = x[:, spread > 0], spread[spread > 0]
    return torch.distributions.Normal(varied.mean(0), spread).log_prob(varied).sum(1)


class _SiteScorer:
    """Scores one observed site of a program that is not made of dpyseg's parts.

    Nothing is known of its local latent sites, so they stay at their draws.
    """

    def __init__(self, site: Site) -> None:
        self._site, self._events = site, site.prior.event_dim
        self._words = isinstance(site.prior, torch.distributions.Multinomial)
        self._summary = Summary([self._rows(site.value)], [self._words])

    def __call__(self, replay: Replay) -> Pointwise:
        site, new = replay.sites[self._site.name], replay.replicate(self._site)
        scores = density = site.prior.log_prob(site.value).reshape(replay.count, -1)
        if self._words:
            shares = site.prior.probs.expand_as(site.value)
            scores = word_scores(self._rows(site.value), self._rows(shares))[None]
        replicates = self._summary([self._rows(new)]).view(replay.count, -1)
        return Pointwise(
            scores, site.scale * density, self._summary.observed, replicates, {site.name: new}
        )

    def _rows(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[x.ndim - self._events :].numel()).float()
