"""Hyperparameters are recovered from planted truth, and help on images that they did not see."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from planted import blank, landscape
from pyro import distributions as dist
from scipy.io import savemat

import dpyseg
from dpyseg.analysis.label_files import read_truth
from dpyseg.analysis.metrics import Overlaps, agreement
from dpyseg.api import learning
from dpyseg.api.cli.main import main
from dpyseg.api.files.archive import write_archive
from dpyseg.api.files.declarations import to_json
from dpyseg.inference.learning.examples import Example
from dpyseg.inference.learning.priors import (
    chance_together,
    learn_priors,
    likeliest_kernel,
    likeliest_sticks,
)
from dpyseg.models import (
    DPY,
    HPY,
    DirichletProcess,
    GraphKernel,
    Learned,
    Matern,
    MultiImageDPY,
    PitmanYor,
    PottsMixture,
    ThesisDPY,
)
from dpyseg.preprocessing import Watershed

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
FEW = Watershed(60)
IMAGE, TRUTH = landscape(1)


def mosaic(seed):
    """Two grey textures that blend into each other, so that no contour parts them."""
    rng = np.random.default_rng(seed)
    row, column = np.mgrid[:96, :96]
    angle = rng.uniform(0, np.pi)
    side = np.cos(angle) * (row - 48) + np.sin(angle) * (column - 48)
    share = 1 / (1 + np.exp(-side / 3))
    waves = share * np.sin(row + 0.3 * column) + (1 - share) * np.sin(row - 0.3 * column)
    return (128 + 8 * waves + rng.normal(0, 4, side.shape)).astype(np.uint8), (side > 0).astype(int)


def drawn_examples(model, count):
    data = blank((16, 16))
    draws = [model.simulate(data, seed).latents["labels"].numpy() for seed in range(count)]
    return [Example(data, people, None) for people in np.reshape(draws, (4, -1, 256))]


def test_overlap_tables_score_as_the_pixels_do():
    rng = np.random.default_rng(0)
    superpixels, truth = rng.choice([0, 1, 2, 4, 5], (9, 11)), 7 * rng.integers(3, size=(9, 11))
    labels, table = np.array([0, 0, 1, 9, 2, 1]), Overlaps.of(superpixels, truth)
    assert table.agreement(labels) == pytest.approx(agreement(labels[superpixels], truth))
    table = Overlaps.of(np.array([0, 0, 0, 2]), np.array([5, 8, 8, 5]))
    assert table.majority(3).tolist() == [1, -1, 0]


@pytest.mark.parametrize(("discount", "concentration"), [(0.0, 3.0), (0.4, 1.0)])
def test_sticks_are_recovered(discount, concentration):
    rng = np.random.default_rng(0)
    sticks = rng.beta(1 - discount, concentration + discount * np.arange(1, 3001), (300, 3000))
    weights = sticks * np.cumprod(
        np.pad(1 - sticks[:, :-1], ((0, 0), (1, 0)), constant_values=1), 1
    )
    found = likeliest_sticks([rng.multinomial(200, own) for own in weights])
    assert found.discount == pytest.approx(discount, abs=0.04)
    assert found.concentration == pytest.approx(concentration, rel=0.2)


def test_the_chance_of_sharing_a_region_is_the_models():
    model = DPY(kernel=Matern(0.3), truncation=4)
    examples = drawn_examples(model, 400)
    people = np.vstack([example.people for example in examples])
    correlations = model.kernel.basis(examples[0].data[0]).covariance()[0, [1, 4, 255]].numpy()
    expected = chance_together(correlations, model.sticks, model.truncation)
    assert (people[:, :1] == people[:, [1, 4, 255]]).mean(0) == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    ("planted", "start", "name", "tolerance"),
    [
        (Matern(0.12), Matern(), "length_scale", 0.2),
        (Matern(0.5), Matern(), "length_scale", 0.2),
        (GraphKernel(decay=0.3), GraphKernel(decay=0.001), "decay", 0.5),
    ],
)
def test_the_kernels_reach_is_recovered(planted, start, name, tolerance):
    model = DPY(kernel=planted)
    found = likeliest_kernel(start, model.sticks, model.truncation, drawn_examples(model, 200), 0)
    assert getattr(found, name) == pytest.approx(getattr(planted, name), rel=tolerance)


def test_what_is_not_a_plain_number_stays_as_declared():
    examples = drawn_examples(DPY(sticks=PitmanYor(0.1, 4.0)), 8)
    for kernel in (Matern(Learned(0.3)), Matern(dist.Gamma(2.0, 4.0)), Matern() + GraphKernel()):
        model = learn_priors(DPY(sticks=PitmanYor(Learned(0.2), 1.0), kernel=kernel), examples, 0)
        assert model.kernel is kernel and model.sticks.discount == Learned(0.2)
        assert model.sticks.concentration != 1
    sticks = learn_priors(DPY(sticks=DirichletProcess(1.0)), examples, 0).sticks
    assert type(sticks) is DirichletProcess and sticks.concentration > 1


def test_refitting_helps_on_new_textures():
    model = dpyseg.learn(*zip(*map(mosaic, range(3)), strict=True), superpixels=FEW)
    gains = []
    for image, truth in map(mosaic, range(3, 6)):
        results = (dpyseg.segment(image, model=m, superpixels=FEW) for m in (DPY(), model))
        before, after = (agreement(result.labels, truth).covering for result in results)
        gains.append(after - before)
    assert np.mean(gains) > 0.2
    assert max(dict(model.feature_weights).values()) * model.detail < 1.1 * 96**2 / 60


@pytest.mark.parametrize(
    "model",
    [HPY(), MultiImageDPY(), PottsMixture(), ThesisDPY(), DPY(histograms="colour", truncation=1)],
    ids=lambda model: type(model).__name__,
)
def test_any_model_keeps_its_class_and_other_settings(model):
    learned = dpyseg.learn([IMAGE], [TRUTH], model=model, superpixels=FEW)
    names = {"sticks", "kernel", "feature_weights", "borders"} & vars(model).keys()
    assert replace(learned, **{name: getattr(model, name) for name in names}) == model
    assert (learned.borders is None) == (model.borders is None)
    if model.detail is None:  # raw counts have no weights
        assert learned.feature_weights == model.feature_weights


@pytest.mark.parametrize("shape", [(1, 1), (30, 40)])
def test_a_blank_image_of_one_segment_gives_a_model(shape):
    model = dpyseg.learn([np.zeros(shape, np.uint8)], [np.zeros(shape, int)], superpixels=FEW)
    assert isinstance(model, DPY)


def test_every_form_of_truth_reads_alike(tmp_path):
    Image.fromarray(TRUTH.astype(np.uint8)).save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", TRUTH)
    savemat(tmp_path / "a.mat", {"groundTruth": np.array([{"Segmentation": TRUTH}] * 2)})
    forms = [TRUTH, np.stack([TRUTH] * 2), *sorted(tmp_path.iterdir()), str(tmp_path / "a.png")]
    people = read_truth(forms, void=[2])
    assert len(people) == 8
    assert all((ids == TRUTH).all() and (known == (TRUTH != 2)).all() for ids, known in people)


def test_void_and_transparent_pixels_do_not_count():
    image = np.dstack([IMAGE, np.full(TRUTH.shape, 255, np.uint8)])
    image[:9, :, 3] = 0
    one, other = TRUTH.copy(), TRUTH.astype(float)
    one[:9], one[:, :20], one[:, -9:], other[:, :20], other[:, -9:] = 5, -1, 7, np.nan, -1
    models = [dpyseg.learn([image], [own], superpixels=FEW, void=[7]) for own in (one, other)]
    assert models[0] == models[1]


@pytest.mark.parametrize(
    ("images", "truths", "error", "message"),
    [
        ([IMAGE] * 2, [TRUTH], ValueError, "not 2 images and 1 truths"),
        ([], [], ValueError, "one or more images"),
        ([IMAGE] * 2, [TRUTH, TRUTH[1:]], ValueError, "image 1 has shape"),
        ([IMAGE] * 2, [TRUTH, "missing.npy"], ValueError, "missing.npy: No such file"),
        ([IMAGE], [TRUTH[0]], ValueError, r"must be \(H, W\)"),
        ([IMAGE], [0 * TRUTH - 1], ValueError, "labels none of its pixels"),
        (IMAGE, TRUTH, TypeError, "a list of images"),
    ],
)
def test_bad_examples_are_refused_before_any_work(images, truths, error, message, monkeypatch):
    monkeypatch.delattr(learning, "preprocess")
    with pytest.raises(error, match=message):
        dpyseg.learn(images, truths)


def test_a_saved_model_holds_only_a_declaration(tmp_path):
    @dataclass(frozen=True)
    class Mine(PitmanYor):
        pass

    path, model = tmp_path / "model", HPY(sticks=PitmanYor(Learned(0.2)), feature_weights={"a": 2})
    dpyseg.save_model(model, path)
    assert dpyseg.load(path) == model
    with pytest.raises(ValueError, match="a part of your own"):
        dpyseg.save_model(DPY(sticks=Mine()), path)
    for declaration in (None, to_json(Matern()), {"class": "Unknown"}):
        write_archive(path, {"kind": "model", "model": declaration}, {})
        with pytest.raises(dpyseg.FormatError, match="is damaged"):
            dpyseg.load(path)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder with `in/` and `truth/`, and returns the status and all that is printed."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir(), Path("truth").mkdir()
    (first, first_truth), (second, second_truth) = mosaic(0), mosaic(1)
    Image.fromarray(first).save("in/a.png"), Image.fromarray(second).save("in/b.png")
    Image.fromarray(first_truth.astype(np.uint8)).save("truth/a.png")
    np.save("truth/b.npy", second_truth)
    return lambda line: (main(line.split()), "".join(capsys.readouterr()))


def test_the_command_learns_a_model_that_segment_uses(command):
    dpyseg.save_model(DPY(), "mine.npz")  # an earlier model may be replaced
    status, printed = command("learn in --truth truth --out mine.npz")
    before, after = map(float, re.findall(r"covering (\S+)", printed))
    assert status == 0 and after > before
    assert command("segment in/a.png --out out --model mine.npz --jobs 1")[0] == 0
    expected = dpyseg.segment("in/a.png", model=dpyseg.load("mine.npz")).labels
    assert (np.array(Image.open("out/labels/a.png")) == expected).all()


def test_an_output_folder_notices_another_model(command):
    def run(options):
        status, printed = command(f"segment in/a.png --out out --jobs 1 {options}")
        assert status == 0
        entry = json.loads(Path("out/summary.json").read_text("utf-8"))["images"]["a"]
        return "already there" in printed, entry["detail"]

    dpyseg.save_model(DPY(detail=0.3, truncation=2), "mine.npz")
    assert [run("--model mine.npz") for _ in range(2)] == [(False, 0.3), (True, 0.3)]
    dpyseg.save_model(DPY(detail=0.3, truncation=3), "mine.npz")
    assert run("--model mine.npz") == (False, 0.3)
    assert run("--model mine.npz --detail 0.5") == (False, 0.5)
    assert run("") == (False, DPY().detail)


def test_the_command_refuses_in_one_line_and_overwrites_nothing(command, photo_data):
    Path("notes.txt").write_text("mine")
    dpyseg.fit(DPY(), photo_data, steps=1).save("fit.npz")
    files = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for line, message in [
        ("learn in --truth truth --out notes.txt", "was not written by dpyseg"),
        ("learn in --truth truth --out fit.npz", "was not written by dpyseg"),
        ("learn in --truth truth --out truth/a.png", "is an input"),
        ("learn in --truth truth --out in", "is a folder"),
        ("learn in --truth truth/a.png --out new.npz", "no labels named b"),
        ("learn in --truth in --out new.npz", "the images themselves"),
        ("learn in --truth nowhere --out new.npz", "no such file"),
        ("segment in --out out --model fit.npz", "make one with dpyseg learn"),
        ("segment in --out out --model notes.txt", "was not saved by dpyseg"),
    ]:
        status, printed = command(line)
        assert status == 1 and message in printed and printed.count("\n") == 1
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == files
