"""Presets, and images of many bands through each of the main jobs."""

import json

import numpy as np
import pytest
import tifffile
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree
from sklearn.metrics import normalized_mutual_info_score

import dpyseg
from dpyseg import PRESETS
from dpyseg.analysis.metrics import agreement
from dpyseg.api.cli.main import main
from dpyseg.preprocessing import Picture

SPECTRA = np.random.default_rng(0).normal(0, 3, (12, 9))


def fields(seed, kinds=12, size=96):
    """Nine bands, of which three vary far more than the others and say nothing of the fields."""
    rng = np.random.default_rng(seed)
    cells = KDTree(rng.random((12, 2)) * size).query(np.indices((size, size)).T)[1] % kinds
    bands = SPECTRA[cells] + rng.normal(0, 1, (size, size, 9))
    bands[..., :3] = 1e4 + 500 * gaussian_filter(rng.normal(size=(size, size, 3)), (1, 1, 0))
    return bands.astype(np.float32), cells


IMAGE, TRUTH = fields(0)


@pytest.fixture(scope="module")
def result():
    return dpyseg.segment(IMAGE)


def test_many_bands_are_segmented_by_all_of_them_with_no_network(monkeypatch):
    monkeypatch.delattr(Picture, "maps")
    assert agreement(dpyseg.segment(IMAGE).labels, TRUTH).covering > 0.9


def test_bands_that_say_nothing_new_change_nothing(result):
    idle = [np.full(TRUTH.shape, x, np.float32) for x in (7, np.nan)]
    padded = np.dstack([idle[0], IMAGE, IMAGE[..., 4], idle[1]])
    assert np.array_equal(dpyseg.segment(padded).labels, result.labels)


def test_neither_units_nor_a_hot_pixel_matter(result):
    scaled = IMAGE.astype(float) * np.geomspace(1e-6, 1e3, 9) + 1e3
    assert agreement(dpyseg.segment(scaled).labels, result.labels).covering > 0.97
    hot = IMAGE.copy()
    hot[40, 40, 3:] = 65535
    assert agreement(dpyseg.segment(hot).labels, TRUTH).covering > 0.85


def test_the_blocks_of_a_coarser_band_are_no_fields():
    coarse = np.random.default_rng(0).normal(size=(8, 8, 2)).repeat(12, 0).repeat(12, 1)
    assert agreement(dpyseg.segment(np.dstack([IMAGE, coarse])).labels, TRUTH).covering > 0.85


def test_noise_is_one_segment_and_so_is_a_blank():
    noise = np.random.default_rng(0).normal(size=(64, 64, 6))
    assert dpyseg.segment(noise).count == dpyseg.segment(0 * noise).count == 1


def test_a_click_selects_a_field_by_its_bands(result):
    field = np.bincount(TRUTH.ravel()).argmax() == TRUTH
    mask = result.select([np.argwhere(field).mean(0).astype(int)]).mask
    assert (mask & field).sum() / (mask | field).sum() > 0.8


def test_a_fit_of_bands_is_saved_whole(result, tmp_path):
    result.fit.save(tmp_path / "fit.npz")
    loaded = dpyseg.load(tmp_path / "fit.npz")
    assert np.array_equal(dpyseg.Segmentation(loaded).labels, result.labels)
    assert loaded.data.vocabulary.working_size == result.fit.data.vocabulary.working_size


def test_categories_of_bands_carry_over_and_an_image_with_other_bands_is_named(tmp_path):
    images, truths = zip(*(fields(seed, kinds=3, size=64) for seed in range(5)), strict=True)
    with pytest.warns(dpyseg.FitWarning, match="image 0: the number of its bands is 6, not 9"):
        found = dpyseg.discover([images[4][..., :6], *images[:4]], batches=2)
    found.collection.save(tmp_path / "model.npz")
    saved = dpyseg.load(tmp_path / "model.npz")
    labels = [*(found.labels(str(n)) for n in range(1, 5)), saved.label(images[4])]
    assert normalized_mutual_info_score(np.ravel(truths), np.ravel(labels)) > 0.8
    with pytest.raises(dpyseg.ImageError, match="bands is 6, not 9"):
        saved.label(images[4][..., :6])


def test_classes_of_bands_are_taught():
    (first, known), (second, truth) = (fields(seed, kinds=3, size=64) for seed in (1, 2))
    marks = np.zeros_like(known)
    marks[4::8, 4::8] = known[4::8, 4::8] + 1
    assert (dpyseg.teach([first, second], {0: marks}).labels(1) == truth + 1).mean() > 0.9


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_prints_as_the_code_that_declares_it(name):
    names = vars(dpyseg.models) | vars(dpyseg.preprocessing) | {"Preset": dpyseg.Preset}
    assert eval(str(PRESETS[name]), names) == PRESETS[name]


def test_settings_replace_a_presets_and_bad_ones_are_named():
    coarse = dpyseg.segment(IMAGE, working_size=48**2, detail=0.4)
    assert coarse.fit.data[0].graph.index.shape == (48, 48) and coarse.labels.shape == TRUTH.shape
    assert coarse.fit.model == PRESETS["bands"].changed(detail=0.4).model
    for bad in ({"preset": "aerial"}, {"working_size": 512}, {"smallest": -1}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            dpyseg.segment(IMAGE, **bad)


def test_one_deep_band_is_tabled_in_its_own_units():
    index = np.where(np.arange(48) < 24, -0.25, 0.5) * np.ones((32, 1))
    assert sorted(dpyseg.segment(index).table()["1"]) == [-0.25, 0.5]


def test_a_measurement_that_is_taken_for_alpha_is_pointed_out():
    with pytest.warns(dpyseg.FitWarning, match="taken for alpha"):
        dpyseg.segment((20 * IMAGE[:32, :32, 3:7] + 128).clip(0, 255).astype(np.uint8))


def test_the_command_chooses_the_preset_of_each_image(tmp_path, capsys):
    tifffile.imwrite(tmp_path / "cube.tif", IMAGE, planarconfig="contig", photometric="minisblack")
    tifffile.imwrite(tmp_path / "grey.tif", IMAGE[..., 4])
    arguments = ["segment", str(tmp_path), "--out", str(tmp_path / "out"), "--jobs", "1"]
    for options, expected in (([], ["bands", "photo"]), (["--preset", "texture"], ["texture"] * 2)):
        assert main([*arguments, *options]) == 0
        entries = json.loads((tmp_path / "out/summary.json").read_text())["images"]
        assert [entries[name]["preset"] for name in ("cube", "grey")] == expected
    assert main(["presets"]) == 0 and str(PRESETS["texture"]) in capsys.readouterr().out
