"""Masks, extreme sizes, random settings, and the caller's state."""

import random

import numpy as np
import pyro
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage.measure import label

import dpyseg
from dpyseg import plots
from dpyseg.api.cli.main import main
from dpyseg.models import DPY, HPY, ContourKernel, Matern, MultiImageDPY, PitmanYor, ThesisDPY
from dpyseg.preprocessing import NormalizedCuts, Watershed
from dpyseg.preprocessing.images.enlarging import absorb_crumbs, enlarge, stretch

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")


def covers(labels, shape):
    """Every id from 0 is one connected piece."""
    pieces = label(labels + 1, connectivity=1).max()
    return labels.shape == shape and pieces == labels.max() + 1 == len(
        np.unique(labels[labels >= 0])
    )


@pytest.mark.parametrize("zoom", [1, 4])
def test_hidden_pixels_have_no_segment_and_affect_nothing(photo, zoom, tmp_path):
    photo = np.array(Image.fromarray(photo).resize((200 * zoom, 134 * zoom)))
    row, column = np.indices(photo.shape[:2]) / zoom
    mask = (np.hypot(row - 70, column - 90) < 55) | (np.hypot(row - 30, column - 180) < 12)
    mask &= np.hypot(row - 70, column - 90) > 8
    result = dpyseg.segment(photo, mask=mask)
    assert ((result.labels == dpyseg.NO_SEGMENT) == ~mask).all()
    assert covers(result.labels, mask.shape) and result.count > 2

    noisy = np.where(
        mask[..., None], photo, np.random.default_rng(0).integers(256, size=photo.shape)
    )
    Image.fromarray(np.dstack([noisy, 255 * mask]).astype(np.uint8)).save(tmp_path / "cut.png")
    assert (
        main(["segment", str(tmp_path / "cut.png"), "--out", str(tmp_path), "--uncertainty"]) == 0
    )
    assert (np.asarray(Image.open(tmp_path / "labels/cut.png")) == result.labels.astype("u2")).all()
    holes = np.where(mask[..., None], photo / 255, np.nan)
    assert (dpyseg.segment(holes, mask=mask).labels == result.labels).all()

    assert (result.sample(2)[:, ~mask] == -1).all() and result.same_segment((0, 0), (0, 1)) == 0
    assert not result.uncertainty[~mask].any() and not result.boundary_probability[~mask].any()
    assert plots.layers(result.fit).axes and result.alternatives[0] is result
    result.fit.save(tmp_path / "fit.npz")
    assert (dpyseg.load(tmp_path / "fit.npz").labels[0] == result.fit.labels[0]).all()


def test_a_transparent_margin_changes_nothing(photo):
    padded = np.pad(
        np.dstack([photo, np.full_like(photo[..., 0], 255)]), ((9, 400), (500, 3), (0, 0))
    )
    assert (dpyseg.segment(padded).labels[9:-400, 500:-3] == dpyseg.segment(photo).labels).all()
    with pytest.raises(ValueError, match="mask must have the shape"):
        dpyseg.segment(photo, mask=np.ones((3, 3), bool))


def test_more_islands_than_layers_are_each_a_segment(photo):
    row, column = np.indices(photo.shape[:2])
    mask = (row % 14 < 9) & (column % 14 < 9)
    assert dpyseg.segment(photo, mask=mask).count >= label(mask).max() > DPY().truncation


@pytest.mark.parametrize("shape", [(1, 1), (8, 8), (20, 4000), (4000, 20), (1, 300), (500, 700)])
@pytest.mark.parametrize("level", [0, 130, 255])
def test_a_constant_image_is_one_segment(shape, level):
    labels = dpyseg.segment(np.full(shape, level, np.uint8)).labels
    assert labels.shape == shape and not labels.any()


def test_the_borders_of_a_large_image_follow_it():
    truth = Image.new("L", (3000, 2000))
    ImageDraw.Draw(truth).ellipse((300, 350, 1500, 1600), fill=1)
    ImageDraw.Draw(truth).polygon([(1800, 300), (2800, 700), (2700, 1700), (1900, 1500)], fill=2)
    truth = np.asarray(truth)
    noise = np.random.default_rng(0).integers(12, size=(*truth.shape, 1), dtype=np.uint8)
    image = np.array([[60, 110, 190], [200, 80, 60], [70, 170, 80]], np.uint8)[truth] + noise
    result = dpyseg.segment(image)
    assert covers(result.labels, truth.shape) and result.count == 3
    wrong = result.labels != result.labels[[0, 1000, 1000], [0, 900, 2300]][truth]
    border = (truth != ndimage.maximum_filter(truth, 3)).sum()
    assert wrong.sum() < 0.2 * border  # a working pixel is six pixels wide


def test_enlarged_borders_have_no_blocks_even_where_the_image_is_flat():
    row, column = np.indices((60, 60))
    small = (np.hypot(row - 30, column - 30) < 22).astype(np.int32)

    def corners(labels):  # a staircase has as few corners as the small disc
        return np.count_nonzero(np.diff(np.diff(labels, axis=0), axis=1))

    large = enlarge(small, (960, 960), None)
    assert corners(large) > 6 * corners(small)
    assert (large != stretch(small, large.shape)).mean() < 0.02


@pytest.mark.parametrize("seed", range(40))
def test_random_images_and_settings(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(np.exp(rng.uniform(0, 5.3, 2)).astype(int).tolist())
    blobs = ndimage.gaussian_filter(
        rng.random((*shape, rng.choice([1, 3]))), rng.uniform(0, 5), axes=(0, 1)
    )
    blobs = (blobs - blobs.min()) / (np.ptp(blobs) + 1e-9)
    dtype, scale = [("u1", 255), ("u2", 4095), ("f2", 1), ("f8", 255), ("i4", 9e4), ("?", 1)][
        seed % 6
    ]
    mask = rng.random(shape) < rng.uniform(0.3, 1) if seed % 4 == 0 and min(shape) > 2 else None
    settings = {
        "detail": float(np.exp(rng.uniform(-4, 4))),
        "truncation": int(rng.choice([1, 2, 5, 40])),
        "sticks": PitmanYor(
            discount=rng.uniform(0, 0.9), concentration=float(np.exp(rng.uniform(-2, 3)))
        ),
    }
    kernel = [ContourKernel(rank=int(rng.integers(1, 60))), Matern(rng.uniform(0.02, 3))][seed % 2]
    model = [
        DPY(kernel=kernel, **settings),
        MultiImageDPY(kernel=kernel, **settings),
        HPY(**settings),
    ]
    model = [*model, ThesisDPY(), DPY()][seed % 5]
    superpixels = (NormalizedCuts if seed % 7 == 0 else Watershed)(int(rng.choice([1, 30, 300])))
    image = np.rint(blobs * scale) if scale > 1 or dtype == "?" else blobs
    result = dpyseg.segment(image.astype(dtype), mask=mask, model=model, superpixels=superpixels)
    assert covers(result.labels, shape) and np.isfinite(result.fit.elbo)
    assert ((result.labels >= 0) == (True if mask is None else mask)).all()
    assert covers(result.sample(1)[0], shape)


@pytest.mark.parametrize(
    "make",
    [lambda: Watershed(50_001), lambda: DPY(truncation=257), lambda: HPY(category_truncation=257)],
)
def test_counts_past_their_limits_are_refused(make):
    with pytest.raises(ValueError, match="from 1 to"):
        make()


def test_the_callers_state_is_left_as_it_was(photo, album):
    def state():
        seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002
        params = {name: value.item() for name, value in pyro.get_param_store().items()}
        return torch.get_default_dtype(), torch.get_num_threads(), seeds, params

    expected, threads = dpyseg.segment(photo).labels, torch.get_num_threads()
    pyro.param("mine", torch.tensor(3.0))
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(2)
    try:
        before = state()
        result = dpyseg.segment(photo)
        result.sample(1), result.fit.diagnose(), result.fit.to_arviz(2)
        dpyseg.discover(sorted(album.iterdir())[:2], batches=1, superpixels=Watershed(40))
        extractor = dpyseg.learn_features(photo, topics=(4, 3), steps=2, documents=20)
        extractor(photo), plots.topics(extractor)
        assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)
    assert (result.labels == expected).all()


def test_only_small_stray_pieces_are_absorbed():
    labels = np.array([[0, 0, 0, 1, 1, 0, -1, 0, -1, 2, 1, 0, 0]])
    absorb_crumbs(labels, 1)
    assert labels.tolist() == [[0, 0, 0, 1, 1, 1, -1, 0, -1, 2, 0, 0, 0]]


def test_a_masked_array_keeps_its_mask(photo):
    dark = photo[..., 0] < 30
    assert ((dpyseg.segment(np.ma.array(photo[..., 0], mask=dark)).labels < 0) == dark).all()
