"""One layer's threshold and weights, beta, given which superpixels stop at it and which pass.

That posterior is a probit regression. Expectation propagation fits it a Gaussian, and the sampler
holds the layer as that Gaussian's white noise: beta = loc + scale noise. The noise then suits any
labels about equally well, so a whole region can move and take the layers along. The Gaussian is
only a change of variables, and `log_weight` corrects it exactly::

    weight = p(beta) p(who stops, who passes | beta) / N(beta | loc, scale scale')

Here `design` is (N, D) as in `Basis.design`, and `shapes` (T-1, 2) holds the sticks' Beta priors.
"""

import math

import numpy as np

from dpyseg.preprocessing.compiling import compiled

PASSES = 3  # of expectation propagation over the superpixels
STRIDE = 7919  # a prime: visiting far-flung superpixels in turn settles in fewer passes
NEGLIGIBLE = 0.01  # a change in a margin's mean or variance, relative to its spread
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
REORDER = {"reassoc", "contract"}  # lets sums use vector instructions

#: The Gaussians that were last worked out: (slots,) keys, (slots, D) means, (slots, D, D) factors.
type Cache = tuple[np.ndarray, np.ndarray, np.ndarray]


@compiled()
def log_ndtr(x: float) -> float:
    if x > 8.0:
        return 0.0
    if x > -30.0:
        return math.log(0.5 * math.erfc(-x * math.sqrt(0.5)))
    return -0.5 * x * x - math.log(-x) - LOG_ROOT_TWO_PI - 1 / (x * x)


@compiled(fastmath=REORDER)
def _dot(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for j in range(len(first)):
        total += first[j] * second[j]
    return total


@compiled(fastmath=REORDER)
def _propagate(
    design: np.ndarray, labels: np.ndarray, depth: int, loc: np.ndarray, scale: np.ndarray
) -> None:
    """Write the Gaussian of one layer under a standard normal prior into `loc` and `scale`."""
    count, size = design.shape
    covariance, pull = np.zeros((size, size)), np.zeros(size)
    precisions, shifts = np.zeros(count), np.zeros(count)
    for j in range(size):
        loc[j], covariance[j, j] = 0.0, 1.0
    for visit in range(PASSES * count):
        i = visit * STRIDE % count
        if labels[i] < depth:
            continue
        for j in range(size):
            pull[j] = _dot(covariance[j], design[i])
        mean, variance = _dot(design[i], loc), _dot(design[i], pull)
        cavity = 1 / max(1 / variance - precisions[i], 1e-12)
        centre = cavity * (mean / variance - shifts[i])
        gain = (1.0 if labels[i] == depth else -1.0) / math.sqrt(1 + cavity)
        z = gain * centre
        hazard = math.exp(-0.5 * z * z - LOG_ROOT_TWO_PI - log_ndtr(z))
        new_mean = centre + cavity * gain * hazard
        new_variance = cavity * (1 - cavity * gain**2 * min(max(hazard * (z + hazard), 0.0), 1.0))
        step, shrink = (new_mean - mean) / variance, (new_variance - variance) / variance**2
        if abs(step) * math.sqrt(variance) + abs(shrink) * variance < NEGLIGIBLE:
            continue
        precisions[i] = 1 / new_variance - 1 / cavity
        shifts[i] = new_mean / new_variance - centre / cavity
        for j in range(size):
            loc[j] += step * pull[j]
            factor = shrink * pull[j]
            for m in range(size):
                covariance[j, m] += factor * pull[m]
    for j in range(size):  # Cholesky's factor, by rows
        for m in range(size):
            scale[j, m] = 0.0
        for m in range(j + 1):
            rest = covariance[j, m] - _dot(scale[j, :m], scale[m, :m])
            scale[j, m] = math.sqrt(max(rest, 1e-12)) if m == j else rest / scale[m, m]


@compiled()
def _log_tilt(threshold: float, shapes: np.ndarray) -> float:
    """The threshold's log prior, less that of a standard normal and a constant."""
    return (shapes[0] - 1) * log_ndtr(threshold) + (shapes[1] - 1) * log_ndtr(-threshold)


@compiled()
def gaussians(
    design: np.ndarray, shapes: np.ndarray, cache: Cache, labels: np.ndarray, first: int, end: int
) -> tuple[np.ndarray, np.ndarray]:
    """Means (L, D) and Cholesky factors (L, D, D) of the layers from `first` up to `end`.

    The threshold's own prior comes in last, so that one entry of the cache serves at any depth.
    """
    keys, known_locs, known_scales = cache
    size = design.shape[1]
    locs, scales = np.empty((end - first, size)), np.empty((end - first, size, size))
    for row in range(end - first):
        depth, key = first + row, np.uint64(14695981039346656037)
        for label in labels:  # the hash FNV-1a
            key ^= np.uint64(1 + (label >= depth) + (label > depth))
            key *= np.uint64(1099511628211)
        slot = (key >> np.uint64(24)) % np.uint64(len(keys))
        loc, scale = known_locs[slot], known_scales[slot]
        if keys[slot] != key:
            keys[slot] = key
            _propagate(design, labels, depth, loc, scale)
        peak, mass, mean, square = -np.inf, 0.0, 0.0, 0.0
        for point in range(-10, 11):
            x = 0.7 * point
            height = _log_tilt(loc[0] + scale[0, 0] * x, shapes[depth]) - 0.5 * x * x
            old, new = math.exp(min(peak - height, 0.0)), math.exp(min(height - peak, 0.0))
            peak, mass = max(peak, height), old * mass + new
            mean, square = old * mean + new * x, old * square + new * x * x
        mean /= mass
        spread = math.sqrt(max(square / mass - mean**2, 0.04))
        for j in range(size):
            locs[row, j] = loc[j] + scale[j, 0] * mean
            for m in range(size):
                scales[row, j, m] = scale[j, m]
            scales[row, j, 0] *= spread
    return locs, scales


@compiled()
def log_weight(
    design: np.ndarray,
    shapes: np.ndarray,
    labels: np.ndarray,
    depth: int,
    loc: np.ndarray,
    scale: np.ndarray,
    noise: np.ndarray,
) -> float:
    beta, volume = np.empty(len(loc)), 0.0
    for j in range(len(loc)):
        beta[j] = loc[j] + _dot(scale[j], noise)
        volume += math.log(scale[j, j])
    a, b = shapes[depth, 0], shapes[depth, 1]
    total = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + _log_tilt(beta[0], shapes[depth])
    for i in range(len(labels)):
        if labels[i] >= depth:
            margin = _dot(design[i], beta)
            total += log_ndtr(margin if labels[i] == depth else -margin)
    return total + volume + 0.5 * (_dot(noise, noise) - _dot(beta, beta))


@compiled()
def log_weights(
    design: np.ndarray,
    shapes: np.ndarray,
    labels: np.ndarray,
    first: int,
    locs: np.ndarray,
    scales: np.ndarray,
    noise: np.ndarray,
) -> np.ndarray:
    """(S, L), for (S, L, D) noise of the layers from `first` on."""
    result = np.empty(noise.shape[:2])
    for draw in range(len(noise)):
        for row in range(len(locs)):
            result[draw, row] = log_weight(
                design, shapes, labels, first + row, locs[row], scales[row], noise[draw, row]
            )
    return result


@compiled()
def slice_sample(
    design: np.ndarray,
    shapes: np.ndarray,
    labels: np.ndarray,
    locs: np.ndarray,
    scales: np.ndarray,
    betas: np.ndarray,
    normals: np.ndarray,
    uniforms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Whiten each layer, and take steps of elliptical slice sampling. Returns noise and weights.

    `normals` is (T-1, steps, D), and `uniforms` (T-1, steps, 2 + the most shrinkages).
    """
    count, size = betas.shape
    noise, weights, trial = np.zeros((count, size)), np.empty(count), np.empty(size)
    for k in range(count):
        loc, scale, own = locs[k], scales[k], noise[k]
        for j in range(size):
            own[j] = (betas[k, j] - loc[j] - _dot(scale[j], own)) / scale[j, j]
        weights[k] = log_weight(design, shapes, labels, k, loc, scale, own)
        for step in range(normals.shape[1]):
            level = weights[k] + math.log1p(-uniforms[k, step, 0])
            angle = 2 * math.pi * uniforms[k, step, 1]
            low, high = angle - 2 * math.pi, angle
            for attempt in range(2, uniforms.shape[2]):
                cos, sin = math.cos(angle), math.sin(angle)
                for j in range(size):
                    trial[j] = cos * own[j] + sin * normals[k, step, j]
                weight = log_weight(design, shapes, labels, k, loc, scale, trial)
                if weight > level:
                    weights[k] = weight
                    for j in range(size):
                        own[j] = trial[j]
                    break
                low, high = (angle, high) if angle < 0 else (low, angle)
                angle = low + (high - low) * uniforms[k, step, attempt]
    return noise, weights


@compiled()
def label_log_probs(design: np.ndarray, betas: np.ndarray) -> np.ndarray:
    """(N, T): `FirstLayer.logits`, with the same tails as the weights have."""
    table = np.empty((len(design), len(betas) + 1))
    for i in range(len(design)):
        passed = 0.0
        for k in range(len(betas)):
            margin = _dot(design[i], betas[k])
            table[i, k] = passed + log_ndtr(margin)
            passed += log_ndtr(-margin)
        table[i, len(betas)] = passed
    return table
