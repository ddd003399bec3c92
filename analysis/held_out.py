"""Scoring a model by how well it predicts superpixels that it has not seen."""

import numpy as np
import torch

from dpyseg.inference.record import Fit
from dpyseg.preprocessing import Data

HIDDEN_SHARE = 0.2
SMOOTHING = 1.0  # pseudo-counts per word, the same for every model


def hidden_superpixels(data: Data, seed: int) -> list[np.ndarray]:
    """For each image, an (N,) mask of a random fifth of its superpixels."""
    rng = np.random.default_rng(seed)
    return [rng.permutation(len(scene)) < round(HIDDEN_SHARE * len(scene)) for scene in data]


def held_out_score(fit: Fit, histogram: str, seed: int) -> float:
    """Refit without some superpixels' counts, and return the mean log probability of their words.

    A hidden superpixel keeps its place in the graph, so the fit still has beliefs about its
    class. Each class predicts the words of its visible superpixels. The score is in nats per
    word, whatever weight the model gives its evidence and whichever histograms it observes.
    """
    if not fit.responsibilities:
        raise ValueError("a held-out score needs a model with a discrete site called 'labels'")
    masks = hidden_superpixels(fit.data, seed)
    kept = [
        {name: x * torch.from_numpy(~mask).to(x)[:, None] for name, x in scene.counts.items()}
        for scene, mask in zip(fit.data, masks, strict=True)
    ]
    refit = fit.refit(seed, fit.data.with_counts(kept))
    classes = [probs.astype(float) for probs in refit.class_probs()]
    seen = [p.T @ own[histogram].cpu().numpy() for p, own in zip(classes, kept, strict=True)]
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
