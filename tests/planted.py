"""Data whose truth is known."""

from dataclasses import replace

import numpy as np
from pyro import distributions as dist

from dpyseg.models import Likelihood
from dpyseg.preprocessing import Data, Graph, Scene


def blank(*shapes, words=8, per_word=2):
    """Grids of superpixels with flat histograms, for a model to draw its own."""
    flat = [np.full((rows * columns, words), per_word) for rows, columns in shapes]
    return Data(
        [Scene(Graph.grid(*shape), {"colour": x}) for shape, x in zip(shapes, flat, strict=True)]
    )


def painted(*label_images, words=8, total=10, purity=0.7, seed=0):
    """One superpixel per cell. Class k draws word k with probability `purity` or more."""
    rng = np.random.default_rng(seed)
    scenes = []
    for labels in label_images:
        probs = purity * np.eye(words)[labels.ravel()] + (1 - purity) / words
        scenes.append(Scene(Graph.grid(*labels.shape), {"colour": rng.multinomial(total, probs)}))
    return Data(scenes)


def outlined(*label_images, contrast=0.3, **painting):
    """As `painted`, with noisy contours that lie `contrast` above one half between classes."""
    rng, scenes = np.random.default_rng(0), []
    for labels, scene in zip(label_images, painted(*label_images, **painting), strict=True):
        cut = np.not_equal(*labels.ravel()[scene.graph.edges.T])
        contours = 0.5 + np.where(cut, contrast, -contrast) + rng.uniform(-0.04, 0.04, len(cut))
        scenes.append(replace(scene, graph=replace(scene.graph, contours=contours)))
    return Data(scenes)


def measured(*label_images, noise=0.3, tails=None, seed=0):
    """Two correlated columns of values around each class's mean. `tails` makes them Student-t."""
    rng = np.random.default_rng(seed)
    scenes = []
    for labels in label_images:
        shape = (labels.size, 2)
        scatter = rng.standard_t(tails, shape) if tails else rng.normal(size=shape)
        means = 3 * np.stack([labels.ravel(), labels.ravel() % 2], 1)
        values = {"colour": 10 + means + noise * scatter @ [[1, 0.5], [0, 1]]}
        scenes.append(Scene(Graph.grid(*labels.shape), values=values))
    return Data(scenes)


def counted(*label_images, seed=0):
    """Classes that differ in how many counts they have, and not in the shares of their words."""
    rng = np.random.default_rng(seed)
    tables = [rng.poisson(3 * 6.0 ** labels.reshape(-1, 1) * [1, 2]) for labels in label_images]
    pairs = zip(label_images, tables, strict=True)
    return Data([Scene(Graph.grid(*labels.shape), {"colour": x}) for labels, x in pairs])


class StudentT(Likelihood):
    """A user's own likelihood, which is not conjugate."""

    def priors(self, x):
        return {"loc": dist.Normal(x.mean(0), x.std(0)), "scale": dist.LogNormal(-1.0, 0.5)}

    def density(self, loc, scale):
        return dist.StudentT(4.0, loc, scale)


def halves(rows, columns):
    return np.tile((np.arange(columns) >= columns / 2).astype(int), (rows, 1))


def layered_picture(seed=0):
    """A disc in front of a wall in front of the ground and the sky: pixels and their labels."""
    row, column = np.mgrid[:160, :240]
    labels = (row > 95 + 8 * np.sin(column / 30)).astype(int)
    labels[(row > 35) & (row < 135) & (column > 30) & (column < 125)] = 2
    labels[np.hypot(row - 80, column - 145) < 42] = 3
    palette = np.array([[130, 180, 240], [60, 130, 50], [200, 60, 50], [240, 210, 60]])
    noise = np.random.default_rng(seed).normal(0, 5, (*labels.shape, 3))
    return (palette[labels] + noise).clip(0, 255).astype(np.uint8), labels


def landscape(seed):
    """Two or three bands, of four materials, at a size of its own: pixels and their materials."""
    rng = np.random.default_rng(seed)
    row, column = np.mgrid[: rng.integers(60, 80), : rng.integers(70, 100)]
    bands = 2 + seed % 2
    depth = (row + 4 * np.sin(column / 12 + seed)) / len(row)
    materials = np.roll(np.arange(4), seed + seed // 4)[
        (depth * bands).astype(int).clip(0, bands - 1)
    ]
    palette = np.array([[130, 180, 240], [60, 130, 50], [200, 60, 50], [240, 210, 60]])
    noise = rng.normal(0, 8, (*materials.shape, 3))
    return (palette[materials] + noise).clip(0, 255).astype(np.uint8), materials
