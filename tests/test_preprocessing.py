from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from planted import layered_picture
from scipy import linalg
from skimage.measure import label

import dpyseg
from dpyseg.analysis.metrics import achievable_accuracy
from dpyseg.models import DPY
from dpyseg.preprocessing import Feature, Graph, NormalizedCuts, Picture, Watershed, read_image
from dpyseg.preprocessing.contours import maps
from dpyseg.preprocessing.filters import filter_bank, filter_responses
from dpyseg.preprocessing.superpixels.merging import connected_segments, merge_by_contour
from dpyseg.preprocessing.superpixels.normalized_cuts import pixel_affinities, smallest_eigenvectors
from dpyseg.preprocessing.superpixels.pixel_cues import Cues, chi_squared, soft_textons


@pytest.mark.parametrize("method", [Watershed(300), NormalizedCuts(300)])
def test_superpixels_are_connected_and_follow_borders(method):
    pixels, truth = layered_picture()
    graph = method(Picture.read(pixels))
    assert 250 <= len(graph) <= 330
    assert label(graph.index, background=-1, connectivity=1).max() == len(graph)
    assert achievable_accuracy(graph.index, truth) > 0.982  # the borders' own pixels are 1.8%


def test_a_graph_measures_its_borders():
    contours = np.array([[0, 0.8, 0], [0, 0.2, 0], [0, 0, 0.4]])
    graph = Graph.from_superpixels(np.array([[5, 5, 9], [5, 5, 9], [7, 7, 7]]), contours)
    assert graph.areas.tolist() == [4, 3, 2]
    assert graph.edges.tolist() == [[0, 1], [0, 2], [1, 2]]
    assert graph.lengths.tolist() == [2, 2, 1]
    assert graph.contours == pytest.approx([0.1, 0.5, 0.4])
    assert graph.centres[0] == pytest.approx([1 / 3, 1 / 3])


@pytest.mark.parametrize("seed", range(3))
def test_greedy_merging_matches_a_naive_version(seed):
    contours = np.random.default_rng(seed).random((12, 12))
    graph = Graph.from_superpixels(Graph.grid(6, 6, cell=2).index, contours)
    naive = graph
    while len(naive) > 1 and naive.contours.min() < 0.66:
        kept, gone = naive.edges[naive.contours.argmin()]
        naive = Graph.from_superpixels(np.where(naive.index == gone, kept, naive.index), contours)
    merged = merge_by_contour(graph, (0.5, 0.66))[1][graph.index]
    assert (
        1
        < len(naive)
        == merged.max() + 1
        == len(set(zip(merged.flat, naive.index.flat, strict=True)))
    )


def test_regions_are_cut_into_parts_and_specks_absorbed():
    labels = np.array([[0, 0, 0, 1, 1, 0, 0], [0, 2, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1, 0]])
    segments = connected_segments(Graph.grid(3, 7), labels.ravel(), smallest=0.1).reshape(3, 7)
    assert segments.tolist() == [
        [0, 0, 0, 1, 1, 2, 2],
        [0, 0, 0, 1, 1, 2, 2],
        [0, 0, 0, 1, 1, 1, 2],
    ]


def test_the_filters_are_even_or_odd_and_tuned_to_orientation():
    bank = filter_bank()
    parity = np.array([1] * 12 + [-1] * 12 + [1] * 2)[:, None, None]
    np.testing.assert_allclose(bank[:, ::-1, ::-1], parity * bank, atol=1e-7)
    step = np.tile(np.arange(32) >= 16, (32, 1)).astype(np.float32)
    assert np.abs(filter_responses(step)[16, 16, 12:18]).argmax() == 0
    assert np.abs(filter_responses(step.T)[16, 16, 12:18]).argmax() == 3


def test_histograms_count_every_pixel_with_one_vocabulary(photo):
    data = dpyseg.preprocess([photo, photo, photo[:90, :60]])
    for scene in data:
        assert all((x.sum(1).numpy() == scene.graph.areas).all() for x in scene.counts.values())
    assert all(x.equal(data[1].counts[name]) for name, x in data[0].counts.items())


def test_a_users_feature_becomes_a_histogram(photo):
    @dataclass(frozen=True)
    class Height(Feature):
        def describe(self, picture):
            return np.indices(picture.rgb.shape[:2])[0]

    data = dpyseg.preprocess(photo, features=[Height(words=2)])
    fit = dpyseg.fit(DPY(histograms=["height"], detail=3.0, borders=None), data)
    assert data[0].counts["height"].shape[1] == 2
    assert not set(fit.labels[0][0]) & set(fit.labels[0][-1])


def test_a_texton_is_most_like_itself(photo):
    bins = soft_textons(Picture.read(photo))[1]
    assert (bins.argmax(1) == np.arange(len(bins))).all()
    assert chi_squared(np.array([1.0, 0]), np.array([0, 1.0])) == pytest.approx(1)


def test_contours_are_thin_and_suppressed_inside_texture():
    grey = np.full((60, 120), 230, np.uint8)
    grey[:, :60] = np.where(np.arange(60) // 3 % 2, 20, 130)
    grey[:, 90:] = 120
    cues = Cues.of(Picture.read(grey))
    assert cues.energy[30, 15:45].max() > 0.5 * cues.energy[30, 85:95].max()
    assert cues.contours[30, 15:45].max() < 0.25 * cues.contours[30, 85:95].max()
    assert 1 <= (cues.contours[30, 85:95] > 0.1).sum() <= 2


def test_an_intervening_contour_lowers_the_affinity_of_equal_pixels():
    grey = np.full((40, 40), 200, np.uint8)
    flat = Cues.of(Picture.read(grey))
    flat.contours[:, 20] = 0.75
    across = [
        weights
        for near, far, weights in pixel_affinities(flat)
        if (far[0].start, far[1].start) == (0, 3)
    ][0]
    assert across[20, 10] == pytest.approx(2)
    assert across[20, 17:21] == pytest.approx(0.5)


def test_eigenvectors_solve_the_generalised_problem():
    graph = Graph.grid(15, 20)
    affinity = graph.adjacency(np.random.default_rng(0).random(len(graph.edges)))
    degrees = np.diag(affinity.sum(1))
    expected = linalg.eigh(degrees - affinity.toarray(), degrees)[1][:, :5]
    assert linalg.subspace_angles(smallest_eigenvectors(affinity, 5), expected).max() < 0.01


def test_the_thesis_preprocessing_needs_no_weights(monkeypatch, photo):
    monkeypatch.delattr(maps, "trained")
    assert dpyseg.segment(photo, superpixels=NormalizedCuts(200)).count > 1


def test_a_photo_is_turned_upright(tmp_path, photo):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(photo)).save(tmp_path / "turned.png", exif=exif)
    assert (read_image(tmp_path / "turned.png") == photo).all()


def test_the_same_pixels_read_the_same_in_any_type(tmp_path, photo):
    grey = photo[..., 0]
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert (read_image(tmp_path / "deep.png") == grey[..., None]).all()
    opaque = np.dstack([photo, np.full_like(grey, 255)])
    for pixels in (
        photo / 255,
        photo.astype(np.float32),
        photo.astype(np.int64),
        opaque,
        Image.fromarray(photo),
    ):
        assert (read_image(pixels) == photo).all()


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.full((4, 4), np.nan), "NaN"),
        (np.zeros((3, 20, 20)), "shape"),
        (np.zeros((0, 4)), "shape"),
    ],
)
def test_bad_arrays_are_refused(pixels, message):
    with pytest.raises(dpyseg.ImageError, match=message):
        read_image(pixels)


def test_preprocessing_draws_nothing_from_torch(photo):
    maps.trained.cache_clear()
    state = torch.get_rng_state()
    dpyseg.preprocess(photo)
    assert torch.get_rng_state().equal(state)
