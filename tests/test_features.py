"""From images to topic features."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline

import dpyseg
from dpyseg import plots
from dpyseg.api.cli.main import main
from dpyseg.models import DPY
from dpyseg.preprocessing import Corpus, DenseSIFT, Watershed


def stripes(angle, seed=0, shape=(72, 96)):
    rng, (row, column) = np.random.default_rng(seed), np.indices(shape)
    wave = np.sin((row * np.sin(angle) + column * np.cos(angle)) / 2 + rng.uniform(0, 6))
    return (128 + 80 * wave + rng.normal(0, 8, shape)).clip(0, 255).astype(np.uint8)


ANGLES = [0, np.pi / 4, np.pi / 2] * 4
IMAGES = [stripes(angle, seed) for seed, angle in enumerate(ANGLES)]


@pytest.fixture(scope="module")
def extractor():
    return dpyseg.learn_features(IMAGES, topics=(8, 6), steps=5, documents=200)


@pytest.mark.parametrize("word", range(8))
def test_a_ramp_puts_its_tokens_on_its_direction(word):
    row, column = np.indices((60, 60)) - 30
    ramp = 128 + 3 * (row * np.sin(word * np.pi / 4) + column * np.cos(word * np.pi / 4))
    counts = DenseSIFT().descriptors(np.dstack([ramp.round().astype(np.uint8)] * 3))
    assert counts.shape == (10, 10, 16, 8)
    assert counts[5, 5, :, word].sum() > 0.9 * counts[5, 5].sum() > 0


def test_documents_are_grids_of_grids():
    members = DenseSIFT(groups=(2, 2)).members(4, 5)
    assert members.shape == (2, 4, 4)
    assert members[1].tolist() == [[1, 2, 6, 7], [3, 4, 8, 9], [11, 12, 16, 17], [13, 14, 18, 19]]


@pytest.mark.parametrize("method", ["svi", "feed-forward", "gibbs"])
@pytest.mark.parametrize("topics", [6, (6, 4), (6, 4, 3)], ids=str)
def test_every_method_and_depth_tells_stripes_apart(method, topics):
    transformer = dpyseg.TopicFeatures(topics, method, steps=5, documents=24)
    classes = np.arange(12) % 3
    pipeline = make_pipeline(clone(transformer), NearestCentroid()).fit(IMAGES[:6], classes[:6])
    assert pipeline.score(IMAGES[6:], classes[6:]) == 1
    with pytest.raises(ValueError, match="in a list"):
        pipeline.predict(IMAGES[0])
    assert len(pipeline[0].get_feature_names_out()) == 21 * np.sum(topics)


@pytest.mark.parametrize("joint", [True, False])
def test_the_activations_of_each_layer_share_out_the_tokens(extractor, joint):
    bottom, top = replace(extractor, joint=joint).activations(IMAGES[0])
    tokens = extractor.sift.descriptors(np.dstack([IMAGES[0]] * 3)).sum((2, 3)).numpy()
    assert bottom.sum(-1) == pytest.approx(tokens, rel=1e-3)
    assert top[0, 0].sum() == pytest.approx(tokens[:4, :4].sum(), rel=1e-3)


@pytest.mark.parametrize("shape", [(1, 1), (5, 9), (2, 400), (90, 70)])
@pytest.mark.parametrize("step", [1, 3])
def test_blank_and_tiny_images_have_defined_features(extractor, shape, step):
    extractor = replace(extractor, step=step)
    assert (extractor(np.full(shape, 90, np.uint8)) == 0).all()
    assert np.isfinite(extractor(stripes(1.0, shape=shape))).all()
    with pytest.raises(ValueError, match="blank"):
        Corpus.of(np.full(shape, 90, np.uint8))


@pytest.mark.parametrize("joint", [True, False])
def test_blank_documents_are_skipped_without_changing_the_rest(extractor, joint, monkeypatch):
    extractor, image = replace(extractor, joint=joint), np.pad(IMAGES[0], ((0, 0), (70, 0)))
    found = extractor.activations(image)
    assert not found[1][:, 0].any()
    monkeypatch.setattr(DenseSIFT, "filled", lambda _, __, members: members[:, 0] >= 0)
    for layer, expected in zip(found, extractor.activations(image), strict=True):
        assert layer == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_descriptors_give_the_features_of_their_image(extractor):
    grid = extractor.sift.descriptors(np.dstack([IMAGES[0]] * 3))
    assert (extractor.from_descriptors(grid) == extractor(IMAGES[0])).all()
    for wrong in (grid[:3], grid.flatten(2), grid[0, 0, 0]):
        with pytest.raises(ValueError, match="descriptors must be"):
            extractor.from_descriptors(wrong)


def test_the_commands_give_the_features_of_python(tmp_path, capsys):
    (tmp_path / "in").mkdir()
    for number, image in enumerate(IMAGES[:3]):
        Image.fromarray(image).save(tmp_path / f"in/{number}.png")
    folder, model, out = (str(tmp_path / name) for name in ("in", "model", "out.npz"))
    assert main(["features", "fit", folder, "--out", model, "--topics", "6", "4"]) == 0
    (tmp_path / "in/bad.jpg").write_text("text")
    assert main(["features", "extract", model, folder, "--out", out]) == 1
    assert "bad.jpg: not an image" in capsys.readouterr().err
    with np.load(out) as saved:
        assert saved["paths"].tolist() == [f"{folder}/{n}.png" for n in range(3)]
        expected = dpyseg.learn_features(IMAGES[:3], topics=(6, 4)).transform(IMAGES[:3])
        assert saved["features"] == pytest.approx(expected, abs=1e-5)
    assert main(["features", "extract", model, folder, "--out", model]) == 1
    assert "is an input" in capsys.readouterr().err
    assert main(["label", model, folder, "--out", str(tmp_path / "labels")]) == 1
    assert "holds no categories" in capsys.readouterr().err


@pytest.mark.parametrize("layer", [0, 1])
def test_topics_alone_segment_two_textures(extractor, layer):
    image = np.hstack([stripes(0, shape=(96, 96)), stripes(np.pi / 2, shape=(96, 96))])
    features = [dpyseg.Topics(extractor, layer)]
    data = dpyseg.preprocess(image, superpixels=Watershed(150), features=features)
    assert (data[0].counts[features[0].name].sum(1) == torch.from_numpy(data[0].graph.areas)).all()
    labels = dpyseg.fit(DPY(kernel=dpyseg.models.Matern(), detail=3.0), data).labels[0]
    assert not set(labels[:, :60].ravel()) & set(labels[:, -60:].ravel())


def test_a_topic_is_drawn_along_its_edges():
    layer = torch.full((1, 16, 8), 0.01)
    layer[0, :4, 2] = 1  # downward gradients in the top cells
    figure = plots.topics(dpyseg.Extractor(DenseSIFT(groups=()), [layer.flatten(1)], 1.0))
    ink = np.ma.filled(figure.axes[0].images[0].get_array(), 0)
    assert ink.sum(1).argmax() < len(ink) / 4 and ink.sum(1).max() > 5 * ink.sum(0).max()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_learns_and_extracts(extractor):
    assert extractor.to("cuda")(IMAGES[0]) == pytest.approx(extractor(IMAGES[0]), abs=0.01)
    learned = dpyseg.learn_features(IMAGES, topics=(8, 6), steps=5, documents=200, device="cuda")
    assert np.isfinite(learned(IMAGES[0])).all()
