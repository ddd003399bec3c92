"""The shipped networks, and the saved words that belong to them."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from planted import layered_picture
from scipy import ndimage

import dpyseg
from dpyseg.api.files.archive import read_archive, write_archive
from dpyseg.api.files.damage import FormatError
from dpyseg.preprocessing import Content, Picture
from dpyseg.preprocessing.contours.context import Context
from dpyseg.preprocessing.contours.maps import WEIGHTS, content, predict
from dpyseg.preprocessing.contours.network import ContourNetwork, GuidedDecoder

RELEASED = Path(__file__).parent / "released/format-1"


def test_the_weights_are_small_plain_arrays():
    files = [ContourNetwork.weights, GuidedDecoder.weights, Context.weights]
    assert sum(file.stat().st_size for file in files) < 6_000_000
    for file in files:
        with np.load(file, allow_pickle=False) as arrays:
            assert all(np.isfinite(arrays[name]).all() for name in arrays)


def test_the_weights_are_those_that_saved_files_name():
    files = [ContourNetwork.weights, GuidedDecoder.weights, Context.weights]
    digests = [hashlib.sha256(file.read_bytes()).hexdigest()[:12] for file in files]
    assert (WEIGHTS, digests) == (1, ["1693bcab26a2", "9a0c6361773a", "80234f83b5fd"])


def test_contours_lie_on_the_true_borders():
    pixels, truth = layered_picture()
    contours = Picture.read(pixels).contours
    spread = ndimage.maximum_filter(truth, 2) != ndimage.minimum_filter(truth, 2)
    assert contours[spread].mean() > 0.5
    assert contours[~ndimage.binary_dilation(spread, iterations=4)].mean() < 0.02


@pytest.mark.parametrize("shape", [(1, 1), (17, 33), (321, 481)])
def test_the_maps_span_the_image_and_are_the_same_on_any_number_of_threads(shape):
    rgb, threads = skimage.data.coffee()[: shape[0], : shape[1]], torch.get_num_threads()
    found = []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            found.append([*predict(rgb), content(rgb).permute(1, 2, 0).numpy()])
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_equal(found[1:], found[:2])
    for planes, stride in zip(found[0], (1, 4, 16), strict=True):
        assert planes.shape[:2] == tuple(-(-side // stride) for side in shape)


def test_content_is_alike_for_one_material_in_any_light():
    def described(grey):
        return Content().describe(Picture.read(grey)).mean((0, 1))

    materials = [skimage.data.grass(), skimage.data.brick(), skimage.data.text()]
    here = np.stack([described(x[:160, :160]) for x in materials])
    there = np.stack([described(x[-160:, -160:] // 3 * 2) for x in materials])
    distances = np.linalg.norm(here[:, None] - there, axis=-1)
    assert distances.argmin(0).tolist() == distances.argmin(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("weights", [WEIGHTS + 1, 0, True, "1", None])
def test_a_file_that_names_other_weights_is_refused(weights, tmp_path):
    dpyseg.load(RELEASED / "discovered/model.npz").save(path := tmp_path / "model.npz")
    with read_archive(path) as (header, arrays):
        header.pop("checksum", None)
    write_archive(path, header | {"weights": weights}, arrays)
    with pytest.raises(FormatError, match="belong to weights number"):
        dpyseg.load(path)
