"""Scoring a model by how well it predicts superpixels that it has not seen."""

from dataclasses import replace

import numpy as np
import torch

from dpyseg.analysis.topics import layers_of, perplexity
from dpyseg.guides import RLDAGuide
from dpyseg.inference.solution import Solution, solve
from dpyseg.preprocessing import Corpus, Data

HIDDEN_SHARE = 0.2
SMOOTHING = 1.0  # pseudo-counts per word, the same for every model


def hidden_superpixels(data: Data, seed: int) -> list[np.ndarray]:
    """For each image, an (N,) mask of a random fifth of its superpixels."""
    rng = np.random.default_rng(seed)
    return [rng.permutation(len(scene)) < round(HIDDEN_SHARE * len(scene)) for scene in data]


def held_out_score(fit: Solution, histogram: str, seed: int) -> float:
    """Refit without some superpixels' counts, and return the mean log probability of their words.

    A hidden superpixel keeps its place in the graph, so the fit still has beliefs about its
    class. Each class predicts the words of its visible superpixels. The score is in nats per
    word, whatever weight the model gives its evidence and whichever histograms it observes.
    """
    if isinstance(fit.data, Corpus):
        return _held_out_tokens(fit, seed)
    masks = hidden_superpixels(fit.data, seed)
    visible = fit.data.with_counts(
        [
            {name: x * torch.from_numpy(~mask).to(x)[:, None] for name, x in scene.counts.items()}
            for scene, mask in zip(fit.data, masks, strict=True)
        ]
    )
    refit = solve(fit.declared, visible, replace(fit.options.for_repeat(), seed=seed))
    if not refit.responsibilities:
        raise ValueError("a held-out score needs a model with a discrete site called 'labels'")
    classes = [probs.astype(float) for probs in refit.class_probs()]
    seen = [
        probs.T @ scene.counts[histogram].cpu().numpy()
        for probs, scene in zip(classes, visible, strict=True)
    ]
    if refit.category_probs:
        seen = [sum(seen)] * len(seen)
    log_probability = words = 0.0
    for scene, mask, probs, counts in zip(fit.data, masks, classes, seen, strict=True):
        appearance = (counts + SMOOTHING) / (counts + SMOOTHING).sum(1, keepdims=True)
        hidden = scene.counts[histogram].cpu().numpy()[mask]
        log_probability += (hidden * np.log(probs[mask] @ appearance)).sum()
        words += float(hidden.sum())
    if not words:
        raise ValueError(f"too few superpixels have {histogram!r} counts to hold any out")
    return float(log_probability / words)


def _held_out_tokens(fit: Solution, seed: int) -> float:
    if not isinstance(fit.guide, RLDAGuide):
        raise ValueError("a held-out score on a corpus needs a model that RLDAGuide suits")
    seen, hidden = fit.data.split(HIDDEN_SHARE, seed)
    refit = solve(fit.declared, seen, replace(fit.options.for_repeat(), seed=seed))
    return -float(np.log(perplexity(*layers_of(refit), seen, hidden)))
