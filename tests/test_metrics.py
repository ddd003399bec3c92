import itertools

import numpy as np
import pytest

from dpyseg.analysis.metrics import Scores, achievable_accuracy, adjusted_rand, agreement, pool


@pytest.mark.parametrize("seed", range(4))
def test_scores_match_their_definitions(seed):
    rng = np.random.default_rng(seed)
    ours, theirs = rng.choice([3, 40, -2], 30), rng.integers(4, size=30)
    segments, truths = ([labels == k for k in np.unique(labels)] for labels in (ours, theirs))
    covering = sum(t.mean() * max((s & t).sum() / (s | t).sum() for s in segments) for t in truths)
    pairs = [
        (ours[i] == ours[j]) == (theirs[i] == theirs[j])
        for i, j in itertools.combinations(range(30), 2)
    ]

    def entropy(masks):
        return -sum(mask.mean() * np.log2(mask.mean()) for mask in masks if mask.any())

    vi = (
        2 * entropy([s & t for s in segments for t in truths]) - entropy(segments) - entropy(truths)
    )
    assert agreement(ours, theirs) == pytest.approx((covering, np.mean(pairs), vi))
    assert agreement(ours, -ours) == (1, 1, 0)


def test_covering_is_pooled_over_people_and_the_rest_over_images():
    assert pool([[Scores(1, 1, 1)], [Scores(0, 0, 0)] * 3]) == (0.25, 0.5, 0.5)


def test_adjusted_rand_and_achievable_accuracy():
    assert adjusted_rand(np.array([0, 0, 1, 2]), np.array([0, 0, 1, 1])) == pytest.approx(4 / 7)
    assert adjusted_rand(np.zeros(4), np.ones(4)) == 1
    assert achievable_accuracy(np.array([0, 0, 0, 1]), np.array([5, 5, 6, 6])) == 0.75
