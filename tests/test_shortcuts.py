"""Each quick routine gives what the plain one, which it stands in for, would give."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from dpyseg.inference.search.collapsed import Collapsed
from dpyseg.models import DPY
from dpyseg.models.likelihoods.log_gamma import summed_log_gamma
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import clustering
from dpyseg.preprocessing.clustering import kmeans, nearest
from dpyseg.preprocessing.contours.steps import _around
from dpyseg.preprocessing.superpixels.merging import linked_groups


def test_the_series_for_log_gamma_holds_at_every_size():
    x = torch.logspace(-8, 7, 5000)[:, None]
    np.testing.assert_allclose(summed_log_gamma(x), x.double().lgamma()[:, 0], 2e-6, 3e-5)


@pytest.mark.parametrize("links", [0, 20, 50, 200])
def test_linked_groups_are_the_connected_components(links):
    ends = np.random.default_rng(links).integers(80, size=(2, links))
    matrix = sparse.csr_array((np.ones(links), tuple(ends)), (80, 80))
    assert (linked_groups(ends, 80) == connected_components(matrix, directed=False)[1]).all()


@pytest.mark.parametrize("dimensions", [1, 3, 26])
def test_the_nearest_centre_is_the_first_of_equals_even_far_from_the_origin(dimensions):
    points = np.random.default_rng(0).integers(1e5, 1e5 + 9, (3000, dimensions)).astype(np.float32)
    centres = np.tile(points[:150], (2, 1))
    assert (nearest(points, centres) == cdist(points, centres).argmin(1)).all()


@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (20, 13)])
@pytest.mark.parametrize("side", [5, 7, 9])
def test_the_extremes_around_each_pixel_are_scipys(shape, side):
    grid = np.random.default_rng(0).random(shape)
    assert (_around(np.maximum, grid, side) == ndimage.maximum_filter(grid, side)).all()


def test_scores_that_are_kept_through_a_merge_are_those_worked_out_afresh(photo_data):
    regions = Collapsed.of(structure_of(DPY(), photo_data).images[0], photo_data[0].graph)
    for _ in range(4):
        regions = regions._across(regions._chosen(regions._gains()))
        np.testing.assert_allclose(regions._gains(), replace(regions)._gains(), atol=0.02)


@pytest.mark.parametrize("distinct", [200, 5, 1])
def test_seeds_from_the_table_of_pairs_are_the_usual_ones(distinct, monkeypatch):
    points = np.resize(1e4 * np.random.default_rng(0).normal(3, size=(distinct, 20)), (200, 20))
    expected = kmeans(points, 12, np.random.default_rng(1))
    monkeypatch.setattr(clustering, "MANY_SEEDS", 2)
    monkeypatch.delattr(clustering, "cdist")
    np.testing.assert_array_equal(kmeans(points, 12, np.random.default_rng(1)), expected)
