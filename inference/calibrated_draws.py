"""Segmentations that vary as people's do.

One variational mode is far surer than people are, and even all the modes agree on much that
people dispute: above all, how finely to cut. So a draw picks a mode, and then cuts the image again
at a random fineness, along borders that are strong where the mode and the contours have them, and
where regions differ in their descriptors, whose dimensions each draw weighs at random.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from dpyseg.preprocessing.data import Data, Scene
from dpyseg.preprocessing.superpixels.merging import connected_segments, merge_by_contour

SMALLEST_SEGMENT = 0.003  # as a share of the image
LARGEST_SEGMENT = 0.9  # unless a mode has a larger one
FINER_CUTS = 0.85 ** np.arange(9, -1, -1)  # finer cuts, as shares of the drawn one
WEAKEST_CUT = 0.08  # no draw cuts a weaker border than this, unless a mode does


@dataclass(frozen=True)
class Calibration:
    """Chosen by the Brier score of pixel pairs against people; see `benchmarks/calibration.py`."""

    temperature: float = 0.1  #: nats per superpixel that divide the modes' ELBOs
    mode_bonus: float = 0.25  #: the strength that a border gains if the chosen mode has it
    distance_weight: float = 0.4  #: and gains per unit of distance between its regions' descriptors
    threshold: float = 0.7  #: the median strength below which borders are removed
    threshold_spread: float = 0.6  #: the standard deviation of its logarithm, between draws
    weight_spread: float = 0.9  #: the same, for the weight of each dimension of the descriptors


class CalibratedDraws:
    """Draws around (N,) segmentations of one scene, which have the given ELBOs."""

    def __init__(
        self,
        scene: Scene,
        descriptors: np.ndarray,
        modes: Sequence[np.ndarray],
        elbos: Sequence[float],
        calibration: Calibration = Calibration(),
    ) -> None:
        self.calibration = calibration
        self.weights = softmax(np.array(elbos) / (calibration.temperature * len(scene)))
        # Superpixels that no draw would part are merged once, which makes each draw cheap.
        cuts = np.stack([merge_by_contour(scene.graph, (WEAKEST_CUT,))[0], *modes], 1)
        cells = np.unique(cuts, axis=0, return_inverse=True)[1].ravel()  # 2-D in NumPy 2.0.0
        self._groups = connected_segments(scene.graph, cells, 0)
        largest = max(np.bincount(mode, scene.graph.areas).max() for mode in modes)
        self._largest = max(largest, LARGEST_SEGMENT * scene.graph.areas.sum())
        self._graph = scene.graph.coarsened(self._groups)
        first, second = self._graph.edges.T
        members = np.unique(self._groups, return_index=True)[1]
        self._mode_borders = [mode[members[first]] != mode[members[second]] for mode in modes]
        sums = np.zeros((len(members), descriptors.shape[1]))
        np.add.at(sums, self._groups, descriptors * scene.graph.areas[:, None])
        self._descriptors = sums / self._graph.areas[:, None]

    def draws(self, count: int, seed: int) -> np.ndarray:
        """(count, N) connected segments."""
        rng = np.random.default_rng(seed)
        return np.stack([self._draw(rng) for _ in range(count)]).astype(np.int32)

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        settings = self.calibration
        borders = self._mode_borders[rng.choice(len(self.weights), p=self.weights)]
        graph = replace(self._graph, contours=self._graph.contours + settings.mode_bonus * borders)
        weights = settings.distance_weight * rng.lognormal(
            0, settings.weight_spread, self._descriptors.shape[1]
        )
        cut = settings.threshold * rng.lognormal(0, settings.threshold_spread)
        cuts = merge_by_contour(graph, tuple(cut * FINER_CUTS), self._descriptors * weights)
        # Nobody draws one segment over a picture that has several, so such a cut falls back.
        plausible = [each for each in cuts if np.bincount(each, graph.areas).max() <= self._largest]
        labels = plausible[-1] if plausible else cuts[0]
        return connected_segments(graph, labels, SMALLEST_SEGMENT)[self._groups]


def mean_descriptors(data: Data) -> np.ndarray:
    """(N, D): the first image's mean embeddings or, without them, all that it measures.

    Histograms give their roots. Values are scaled so that rows lie about 1 apart, as those do.
    """
    counts = {name: x.cpu().numpy() for name, x in data[0].counts.items()}
    shares = {name: x / x.sum(1, keepdims=True).clip(min=1) for name, x in counts.items()}
    if data.vocabulary and "embedding" in shares:
        return shares["embedding"] @ data.vocabulary.centres["embedding"]
    count = len(data[0].measurements)
    parts = [np.sqrt(own / count) for own in shares.values()]
    for x in (x.cpu().double().numpy() for x in data[0].values.values()):
        spread = np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)
        parts.append((x - x.mean(0)) / spread / np.sqrt(2 * x.shape[1] * count))
    return np.hstack(parts)


def disputed_share(first: np.ndarray, second: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """(N,): the share of the image that just one of two labellings puts with each superpixel."""
    shares, both = areas / areas.sum(), first * (second.max() + 1) + second
    own, other, common = (np.bincount(labels, shares)[labels] for labels in (first, second, both))
    return (own + other - 2 * common).clip(0, 1)
