"""Many small things: each stays if its evidence is plain, however small or many they are."""

import numpy as np
import pytest
import skimage.data
from scipy.ndimage import gaussian_filter

import dpyseg
from dpyseg.analysis.metrics import agreement
from dpyseg.inference.segments import Pieces
from dpyseg.models import DPY
from dpyseg.preprocessing import Picture, Watershed
from dpyseg.preprocessing.contours.steps import Steps

ROWS, COLUMNS = np.indices((300, 300))
CELLS = ROWS // 30 * 10 + COLUMNS // 30
DISCS = (CELLS + 1) * (np.hypot(ROWS % 30 - 15, COLUMNS % 30 - 15) < 7)  # each 0.16% of the image


def discs(noise):
    grey = np.where(DISCS, 200, 30) + np.random.default_rng(0).normal(0, noise, DISCS.shape)
    return grey.clip(0, 255).astype(np.uint8)


def fields(side):
    truth = ROWS * side // 300 * side + COLUMNS * side // 300
    return np.random.default_rng(1).integers(0, 256, (side**2, 3), np.uint8)[truth], truth


def found_discs(labels):
    overlaps = []
    for disc in (number == DISCS for number in range(1, 101)):
        own = labels == np.bincount(labels[disc]).argmax()
        overlaps.append((own & disc).sum() / (own | disc).sum())
    return np.count_nonzero(np.greater(overlaps, 0.8))


@pytest.mark.parametrize(("noise", "preset"), [(0, None), (12, None), (12, "bands")])
def test_a_hundred_discs_are_a_hundred_segments_and_so_are_the_draws(noise, preset):
    result = dpyseg.segment(discs(noise), preset=preset)
    assert found_discs(result.labels) >= 98 and result.count <= 105
    assert sorted(map(found_discs, result.sample(3)))[1] >= 90


@pytest.mark.parametrize(("side", "preset"), [(10, None), (25, None), (25, "bands")])
@pytest.mark.filterwarnings("error::dpyseg.FitWarning")
def test_more_fields_than_layers_stay_apart(side, preset):
    image, truth = fields(side)
    assert agreement(dpyseg.segment(image, preset=preset).labels, truth).covering > 0.95


@pytest.mark.parametrize("preset", ["photo", "bands"])
def test_dim_and_blurred_things_are_found_whole(preset):
    counts = np.random.default_rng(0).poisson(100 + 80 * gaussian_filter(1.0 * (DISCS > 0), 1))
    result = dpyseg.segment(counts[:150].astype(np.uint16), preset=preset)
    assert 51 <= result.count <= 55 and agreement(result.labels, DISCS[:150]).covering > 0.9


def test_each_flat_area_gets_a_superpixel_of_its_own():
    image, truth = fields(15)
    assert agreement(Watershed(50)(Picture.read(image)).index, truth).covering > 0.95
    assert len(Watershed(50, steps=False)(Picture.read(image))) < 60


def test_a_photograph_keeps_the_networks_contours_even_under_a_mask():
    photo = skimage.data.chelsea()[::2, ::2]
    rows, columns = np.indices(photo.shape[:2])
    ring = np.abs(np.hypot(rows - 75, columns - 110) - 65) < 8  # what fills the rest is all steps
    for alpha in (np.ones_like(ring), ring):
        picture = Picture.read(np.dstack([photo, alpha * np.uint8(255)]))
        assert Steps.plain(picture.rgb, 1.0, picture.inside).trust == 0


def test_the_truncation_grows_unless_it_was_lowered():
    image, _ = fields(10)
    grown = dpyseg.segment(image, preset="bands").fit
    assert grown.model.truncation > len(np.unique(grown.assignments[0])) > 32
    with pytest.warns(dpyseg.FitWarning, match="ran out of layers"):
        few = dpyseg.segment(image, preset="bands", model=DPY(truncation=4))
    assert few.fit.model.truncation == 4 and few.sample(2).max() < 4


def test_a_speck_with_no_evidence_goes_and_a_disc_of_its_size_stays():
    fit = dpyseg.segment(discs(5)).fit
    regions, pieces = fit.assignments[0].copy(), Pieces.of(fit)
    speck = fit.data[0].graph.index[30, 30]  # between four discs
    regions[speck] = regions.max() + 1
    assert pieces(regions).max() == pieces(fit.assignments[0]).max() == 100


def test_smallest_is_in_pixels_of_the_input():
    image = discs(5).repeat(2, 0).repeat(2, 1)  # each disc has 580 pixels, and is shrunk
    assert dpyseg.segment(image, smallest=450).count == 101
    coarse = dpyseg.segment(image, smallest=750)
    assert coarse.count == 1 and coarse.levels([3]).max() == 0
