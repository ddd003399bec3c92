"""Patch words, texture factors and their watershed, on planted mosaics."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import dpyseg
from dpyseg.analysis.metrics import agreement
from dpyseg.api.files.declarations import from_json, to_json
from dpyseg.models import DPY, Borders, Gaussian
from dpyseg.preprocessing import Patches, Picture, TextureFactors, TextureWatershed

MODEL = DPY(
    detail=0.3,
    truncation=16,
    likelihoods={"texture_factors": Gaussian(spread=0.1, concentration=30, variance=1)},
    borders=Borders(inside=-0.25, between=0.25, spread=0.58, per_detail=0),
)
ROW, COLUMN = np.indices((176, 208))
TRUTH = np.where(np.hypot(ROW - 80, COLUMN - 100) < 50, 2, COLUMN > 70 + ROW / 3)


def mosaic(truth):
    """Two gratings and a noise, all with the same mean and contrast."""
    noise = np.random.default_rng(0).normal(size=truth.shape)
    planes = [np.sin(ROW + COLUMN / 2) + noise / 2, np.sin(COLUMN - ROW / 2) + noise / 2]
    planes.append(gaussian_filter(noise, 1))
    return np.choose(truth, [128 + 25 * plane / plane.std() for plane in planes]).astype(np.uint8)


def segment(image):
    return dpyseg.segment(image, model=MODEL, superpixels=TextureWatershed())


def test_textures_of_one_brightness_and_contrast_are_found():
    result = segment(mosaic(TRUTH))
    assert result.count == 3
    assert (
        agreement(result.labels, TRUTH).covering > 0.94
    )  # squares of that size allow at most 0.93


def test_one_texture_is_one_segment():
    assert segment(mosaic(np.full_like(TRUTH, 2))).count == 1


def test_colour_parts_two_areas_of_one_texture():
    tints = np.array([[1, 0.6, 0.6], [0.6, 0.8, 1]])[(TRUTH == 2).astype(int)]
    result = segment((mosaic(0 * TRUTH)[..., None] * tints).astype(np.uint8))
    assert agreement(result.labels, (TRUTH == 2).astype(int)).covering > 0.9


def test_what_a_mask_hides_does_not_shape_the_factors():
    rgb, inside = np.dstack([mosaic(TRUTH)] * 3), COLUMN < 104
    other = np.where((COLUMN < 120)[..., None], rgb, rgb[::-1] // 2)
    first, second = (
        TextureFactors(1).describe(Picture(each, inside.shape, inside=inside))[inside, 0]
        for each in (rgb, other)
    )
    assert abs(np.corrcoef(first, second)[0, 1]) > 0.999


def test_crumbs_at_the_rim_of_a_mask_are_no_outliers():
    mask = np.hypot(ROW - 88, COLUMN - 104) < 85
    (scene,) = dpyseg.preprocess(mosaic(TRUTH), mask=mask, superpixels=TextureWatershed())
    values, crumbs = scene.values["texture_factors"].numpy(), scene.graph.areas < 40
    assert crumbs.any()
    assert values[crumbs].var(0).sum() < values[~crumbs].var(0).sum()


@pytest.mark.parametrize(("shape", "contrast"), [((1, 1), 1), ((3, 70), 256), ((40, 50), 1)])
def test_tiny_and_flat_images_are_one_segment(shape, contrast):
    image = np.random.default_rng(0).integers(contrast, size=shape, dtype=np.uint8)
    assert np.array_equal(segment(image).labels, np.zeros(shape))


def test_superpixels_keep_their_size_up_to_the_count():
    def count(side, **settings):
        picture = Picture.read(mosaic(TRUTH)[:side, :side])
        return len(TextureWatershed(**settings)(picture))

    assert [count(48), count(96), count(96, spacing=8), count(96, count=9)] == [9, 36, 144, 9]


def test_patch_words_are_shared_by_images_whatever_their_light():
    stripes, others = (mosaic(np.full_like(TRUTH, texture))[:64, :64] for texture in (0, 1))
    features = [Patches(16), Patches(16, step=2)]
    images = [stripes, stripes // 2 + 100, others]
    data = dpyseg.preprocess(images, superpixels=TextureWatershed(), features=features)
    for name in ("patches", "patches_2"):
        own, paler, other = (scene.counts[name].sum(0) / 64**2 for scene in data)
        assert own.minimum(paler).sum() > 0.9
        assert own.minimum(other).sum() < 0.1


@pytest.mark.parametrize(
    ("part", "setting"),
    [(Patches, "step"), (TextureFactors, "count"), (TextureWatershed, "spacing")],
)
def test_settings_are_saved_and_checked(part, setting):
    assert from_json(to_json(part(**{setting: 3}))) == part(**{setting: 3})
    with pytest.raises(ValueError, match=setting):
        part(**{setting: 0})
