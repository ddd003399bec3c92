import numpy as np
import pytest
import skimage.data
from PIL import Image
from skimage.measure import label

import dpyseg
from dpyseg.analysis.metrics import agreement
from dpyseg.preprocessing import NormalizedCuts, Watershed


@pytest.fixture(scope="module")
def result():
    return dpyseg.segment(skimage.data.coffee())


def is_connected(labels):
    return label(labels, background=-1, connectivity=1).max() == labels.max() + 1


def test_segments_are_connected_at_the_size_of_the_input(result):
    assert result.labels.shape == (400, 600)
    assert is_connected(result.labels)
    assert result.count == len(np.unique(result.labels)) > 2


def test_the_same_seed_gives_the_same_labels(result, tmp_path):
    Image.fromarray(skimage.data.coffee()).save(tmp_path / "coffee.png")
    assert (dpyseg.segment(tmp_path / "coffee.png").labels == result.labels).all()
    assert dpyseg.segment(skimage.data.coffee(), seed=1).fit.elbo != result.fit.elbo


def test_detail_goes_from_coarse_to_fine(result):
    coarse, fine = (dpyseg.segment(skimage.data.coffee(), detail=detail) for detail in (0.3, 3))
    assert coarse.count < result.count < fine.count


def test_samples_vary_around_the_labels(result):
    draws = result.sample(3)
    assert draws.shape == (3, 400, 600)
    assert (draws[0] != draws[1]).any()
    assert all(is_connected(draw) and agreement(draw, result.labels).pri > 0.7 for draw in draws)


@pytest.mark.parametrize("superpixels", [Watershed(), NormalizedCuts()])
@pytest.mark.parametrize("shape", [(1, 1), (8, 8), (2, 300), (90, 120)])
def test_a_constant_image_is_one_segment(shape, superpixels):
    labels = dpyseg.segment(np.full(shape, 90, np.uint8), superpixels=superpixels).labels
    assert labels.shape == shape
    assert not labels.any()
