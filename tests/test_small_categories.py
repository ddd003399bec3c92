"""Small, scattered and rare things get categories of their own, if their colour is plain."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import binary_erosion, gaussian_filter
from skimage.measure import label

import dpyseg
from dpyseg.preprocessing import Graph, Palette, Picture, Watershed
from dpyseg.preprocessing.palette import distinct_words
from dpyseg.preprocessing.superpixels.cutting import CERTAIN, cut_along
from dpyseg.preprocessing.superpixels.smoothing import smoothed

SIDE = 128
GREEN, PURPLE = (60, 140, 50), (150, 60, 160)


def field(seed, shares):
    """Textured soil in uneven light, with lobed blobs that cover a share of it for each colour."""
    rng, (row, column) = np.random.default_rng(seed), np.indices((SIDE, SIDE))
    truth = np.zeros((SIDE, SIDE), int)
    for kind, share in enumerate(shares, 1):
        while (truth == kind).mean() < share:
            offsets = row + 1j * column - rng.uniform(0, SIDE) - 1j * rng.uniform(0, SIDE)
            lobes = 1 + 0.25 * np.cos(3 * np.angle(offsets) + rng.uniform(0, 6))
            truth[np.abs(offsets) < rng.uniform(4, 7) * lobes] = kind
    texture = 40 * gaussian_filter(rng.normal(size=truth.shape), 1.2)
    rgb = np.array([(125, 120, 115), GREEN, PURPLE])[truth] + texture[..., None]
    rgb = rgb * (0.8 + 0.4 * row / SIDE)[..., None] + rng.normal(0, 6, rgb.shape)
    file = io.BytesIO()
    Image.fromarray(rgb.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return np.array(Image.open(file)), truth


#: Plants cover a tenth of each image, and flowers 2% of only two of them.
IMAGES, TRUTHS = zip(*(field(n, [0.1, 0.02 * (n < 2)]) for n in range(12)), strict=True)


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize(("model", "count"), [("dpy", 12), ("hpy", 3)])
def test_discover_gives_each_kind_of_small_thing_a_category(model, count, tmp_path):
    result = dpyseg.discover(IMAGES[:count], model=model, batch_size=2, batches=1)
    labels, truths = np.stack([result.labels(n) for n in range(count)]), np.stack(TRUTHS[:count])
    result.collection.save(tmp_path / "model.npz")
    image, truth = field(12, [0.1, 0.02])
    new = dpyseg.load(tmp_path / "model.npz").label(image)
    for kind in (1, 2):
        category = np.bincount(labels[truths == kind]).argmax()
        assert iou(labels == category, truths == kind) >= 0.8
        assert iou(new == category, truth == kind) >= 0.8


def test_teach_counts_small_things():
    marks = np.zeros((SIDE, SIDE), int)
    for kind in (0, 1):
        marks[label(binary_erosion(TRUTHS[2] == kind, iterations=2)) == 1] = kind + 1
    result = dpyseg.teach(IMAGES[2:4], {0: marks}, superpixels=Watershed(100))
    assert iou(result.labels(1) == 2, TRUTHS[3] == 1) >= 0.8


def words_in(images):
    grids = [Palette().describe(Picture.read(image)) for image in images]
    samples = [grid.reshape(SIDE**2, -1) for grid in grids]
    return distinct_words(Palette().learn(samples, np.random.default_rng(0)))


def test_a_word_needs_small_things_that_recur():
    soil = [field(n, [])[0] for n in range(6)]
    halves = [np.vstack([image[:64], image[64:, :, ::-1] * [0.5, 1, 0.4]]) for image in soil]
    assert words_in(soil) == words_in(half.astype(np.uint8) for half in halves) == 1
    assert words_in([*soil, IMAGES[2]]) == 1
    assert words_in([*soil, *IMAGES[2:4]]) == words_in([IMAGES[2]]) == 2


def test_cuts_keep_small_things_and_leave_no_slivers():
    kinds = np.zeros((40, 40), int)
    kinds[3:5, 3:5] = kinds[:, 29:] = 1
    noisy, inside = kinds.copy(), np.ones((40, 40), bool)
    noisy[15, 15], inside[-2:] = 1, False
    graph, own = cut_along(Graph.grid(4, 4, 10).within(inside), noisy)
    assert len(graph) == 17 and (graph.spread(own) == np.where(inside, kinds, -1)).all()
    assert (graph.contours == CERTAIN * np.not_equal(*own[graph.edges.T])).all()
    # Borders within the ground, which have no contours, are rounded without harm to the things.
    ids = np.where(own == 1, 0, 1 + np.arange(len(graph)))
    assert ((smoothed(graph, ids) == 0) == (inside & (kinds == 1))).all()
