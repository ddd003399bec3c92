"""Everything that takes a device gives on a GPU what it gives on the CPU.

The two draw different random numbers, so results agree only within their Monte Carlo error.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import torch
from PIL import Image
from planted import halves, landscape, layered_picture, measured, outlined, painted
from pyro import distributions as dist
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import ClippedAdam
from test_cli import run
from test_features import IMAGES
from test_pairs import KERNEL, LINE, PAIRS, SETTINGS, suited, with_part

import dpyseg
from dpyseg import plots
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.models import (
    DPY,
    HPY,
    RLDA,
    ContourKernel,
    KnownLabels,
    Learned,
    Matern,
    PitmanYor,
    Potentials,
    PottsMixture,
    ThesisDPY,
)
from dpyseg.preprocessing import Corpus, DenseSIFT, Watershed

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::dpyseg.FitWarning"),
]
DEVICES = ("cpu", "cuda")
TRUTH = halves(6, 8)
MODEL = DPY(kernel=KERNEL, **SETTINGS)


def on_both(model, data, **options):
    return [dpyseg.fit(model, data, device=device, **options) for device in DEVICES]


def assert_alike(cpu, gpu, nats=2):
    assert gpu.data[0].device.type == "cuda"
    classes = [np.concatenate(fit.class_probs()).argmax(1) for fit in (cpu, gpu)]
    assert adjusted_rand(*classes) > 0.9
    assert gpu.elbo == pytest.approx(cpu.elbo, abs=nats + 4 * (cpu.elbo_error + gpu.elbo_error))
    assert gpu.routes == cpu.routes


@pytest.mark.parametrize(("model", "guide"), PAIRS.values(), ids=PAIRS)
def test_each_model_and_guide_fits_several_images(model, guide):
    assert_alike(*on_both(model, outlined(TRUTH, halves(4, 6)), guide=guide))


@pytest.mark.parametrize(("family", "part"), suited("dpy", "hpy", "multi-thesis"))
def test_each_part_fits(family, part):
    model, guide, maker = with_part(family, part)
    assert_alike(*on_both(model, maker(TRUTH), guide=guide))


def with_additions(data):
    """Single numbers may stay on the CPU, as they do in the cookbook."""
    pyro.sample("spare", dist.Normal(0.0, 1.0))
    labels = MODEL(data)["labels"]
    left, right = torch.from_numpy(data[0].graph.edges).T
    pyro.factor("cuts", -0.5 * (labels[left] != labels[right]).sum())


def with_depths(data):
    depths = torch.from_numpy(TRUTH).flatten().float().to(data[0].device)
    means = pyro.sample("means", dist.Normal(depths.new_zeros(3), 1.0).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.1))
    values = MODEL(data)
    with values["superpixels"]:
        pyro.sample("depth", dist.Normal(means[values["labels"]], noise), obs=depths)


def with_known_thresholds(data):
    known = {"thresholds": torch.tensor([0.0, 2.0], device=data[0].device)}
    return poutine.condition(MODEL, known)(data)


HYPERPRIORS = PitmanYor(dist.Beta(1.0, 2.0), dist.Gamma(2.0, 1.0))
VARIANTS = {
    "thesis": ThesisDPY(),
    "mixture": with_part("mixture", "potts")[0],
    "one-region": replace(MODEL, truncation=1),
    "contour-kernel": replace(MODEL, kernel=ContourKernel(), borders=None),
    "learned-discount": replace(MODEL, sticks=PitmanYor(Learned(0.3))),
    "learned-weight": replace(MODEL, kernel=Learned(0.5) * LINE + Matern(rank=4)),
    "hyperpriors": replace(MODEL, sticks=HYPERPRIORS),
    "learned-and-drawn": replace(
        MODEL,
        sticks=PitmanYor(Learned(0.3)),
        kernel=replace(LINE, length_scale=dist.Gamma(4.0, 8.0)),
    ),
    "category-hyperpriors": replace(PAIRS["hpy"][0], category_sticks=HYPERPRIORS),
    "additions": with_additions,
    "depths": with_depths,
    "conditioned": with_known_thresholds,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_fits(name):
    steps = 60 if name == "conditioned" else None
    assert_alike(*on_both(VARIANTS[name], outlined(TRUTH), steps=steps), nats=4)


def test_terms_on_labels_take_tensors_from_the_gpu():
    labels = torch.from_numpy(TRUTH).flatten()
    assert KnownLabels(labels.cuda()) == KnownLabels(labels)
    assert Potentials(labels[:, None].cuda()) == Potentials(labels[:, None])


@pytest.mark.parametrize("name", [*PAIRS, "hyperpriors", "learned-and-drawn", "depths", "mixture"])
def test_stock_elbos_fit(name):
    model, guide = PAIRS.get(name) or (VARIANTS[name], None)
    loss = Trace_ELBO if name == "mixture" else TraceEnum_ELBO  # its Potts term ties the labels
    options = {"loss": loss(max_plate_nesting=2), "optim": ClippedAdam({"lr": 0.01}), "steps": 20}
    fits = [
        dpyseg.fit(model, painted(TRUTH), guide=guide, init=TRUTH.ravel(), device=each, **options)
        for each in DEVICES
    ]
    assert_alike(*fits, nats=5)


def test_an_automatic_guide_fits():
    model = PottsMixture(label_terms=(), **SETTINGS)
    assert_alike(*on_both(model, painted(TRUTH), guide=AutoNormal, steps=150), nats=10)


def analysed(name):
    if name in VARIANTS:
        return VARIANTS[name], None, outlined(TRUTH)
    model, guide, maker = with_part(*name.split("/"))
    return model, guide, maker(TRUTH)


@pytest.mark.parametrize(
    "name",
    ["hyperpriors", "depths", "dpy/student-t", "hpy/gaussian-full", "multi-thesis/poisson"],
)
def test_a_fit_is_analysed(name):
    model, guide, data = analysed(name)
    cpu, gpu = fits = on_both(model, data, guide=guide)
    expected, found = (fit.diagnose() for fit in fits)
    for check in ("convergence", "truncation"):
        assert found[check].status == expected[check].status
    expected, found = (fit.to_arviz(5) for fit in fits)
    for group in expected.children:
        assert set(found[group].data_vars) == set(expected[group].data_vars)
    assert found["observed_data"].equals(expected["observed_data"])
    shapes = [{site: x.shape for site, x in fit.sample(2).items()} for fit in fits]
    assert shapes[0] == shapes[1]
    assert gpu.held_out_score("colour") == pytest.approx(cpu.held_out_score("colour"), abs=0.5)
    table = dpyseg.compare({"cpu": cpu, "gpu": gpu})
    assert table["gpu"].segments == table["cpu"].segments


@pytest.mark.parametrize("name", ["hyperpriors", "category-hyperpriors", "learned-and-drawn"])
def test_intervals_agree(name):
    expected, found = (fit.intervals(0.5) for fit in on_both(VARIANTS[name], outlined(TRUTH)))
    assert expected and found.keys() == expected.keys()
    for setting, ends in expected.items():
        assert found[setting] == pytest.approx(ends, rel=0.4, abs=0.1)


@pytest.mark.parametrize(("family", "part"), [*suited("dpy")[:8], ("multi-thesis", "borders")])
def test_simulations_have_the_same_distribution(family, part):
    model, _, maker = with_part(family, part)
    data, means = maker(TRUTH), []
    for own in (data, data.to("cuda")):
        drawn = [model.simulate(own, seed) for seed in range(40)]
        assert {each.data[0].device for each in drawn} == {own[0].device}
        labels = [each.latents["labels"] for each in drawn]
        means.append(torch.stack(labels).float().mean().item())
    assert means[1] == pytest.approx(means[0], abs=0.5)


def test_a_seed_repeats_a_fit_and_leaves_the_gpus_generator_alone(photo_data):
    state = torch.cuda.get_rng_state()
    first, second = (dpyseg.fit(DPY(), photo_data, device="cuda") for _ in range(2))
    assert first.history == second.history
    assert torch.cuda.get_rng_state().equal(state)


@pytest.mark.parametrize("model", [DPY(), DPY(borders=None), HPY()], ids=["dpy", "plain", "hpy"])
def test_segment_and_its_uncertainty_agree(model):
    pixels, few = layered_picture()[0], Watershed(200)
    cpu, gpu = (dpyseg.segment(pixels, model=model, superpixels=few, device=x) for x in DEVICES)
    assert_alike(cpu.fit, gpu.fit, nats=10)
    assert adjusted_rand(cpu.labels, gpu.labels) > 0.98
    assert adjusted_rand(cpu.sample(2)[0], gpu.sample(2)[0]) > 0.9
    assert gpu.alternatives[0] is gpu
    if model.borders:  # without them, each of the 128 draws takes SVI steps
        assert np.abs(gpu.uncertainty - cpu.uncertainty).mean() < 0.01
        assert np.abs(gpu.boundary_probability - cpu.boundary_probability).mean() < 0.01


def test_plots_take_a_fit_on_the_gpu():
    fit = dpyseg.fit(MODEL, measured(TRUTH), device="cuda")
    for plot in (plots.overlay, plots.traces, plots.layers, plots.sticks, plots.appearance):
        plt.close(plot(fit))
    plt.close(plots.prior_draws(MODEL, fit.data))
    assert "ELBO" in fit._repr_html_()


def test_shared_categories_label_a_new_image():
    data = dpyseg.preprocess([landscape(n)[0] for n in range(4)], superpixels=Watershed(60))
    fits = on_both(HPY(truncation=6, category_truncation=8), data)
    assert adjusted_rand(*(fit.collection.label(landscape(5)[0]) for fit in fits)) > 0.95


@pytest.fixture(scope="module")
def corpus():
    return Corpus.of(IMAGES, DenseSIFT(), documents=400)


def test_what_was_made_on_a_gpu_opens_without_one(corpus, tmp_path):
    fits = [
        dpyseg.fit(VARIANTS["learned-and-drawn"], outlined(TRUTH), device="cuda"),
        dpyseg.fit(PAIRS["multi"][0], measured(TRUTH, halves(4, 6)), device="cuda"),
        dpyseg.fit(RLDA((8, 6)), corpus, steps=5, device="cuda"),
    ]
    for number, fit in enumerate(fits):
        fit.save(tmp_path / f"{number}.npz")
    fits[2].extractor.save(tmp_path / "extractor.npz")
    program = """if True:
        import dpyseg, json, torch
        assert not torch.cuda.is_available()
        fits = [dpyseg.load(f"{number}.npz") for number in range(3)]
        assert all(fit.sample(1) for fit in fits)
        print(json.dumps([[fit.elbo for fit in fits], repr(dpyseg.load("extractor.npz"))]))
    """
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=hidden)
    assert json.loads(output) == [[fit.elbo for fit in fits], repr(fits[2].extractor)]


@pytest.mark.parametrize("loss", [None, Trace_ELBO()], ids=["fast", "stock"])
def test_recursive_lda_agrees(corpus, loss):
    cpu, gpu = fits = on_both(RLDA((8, 6)), corpus, steps=20, loss=loss)
    assert gpu.elbo == pytest.approx(cpu.elbo, rel=0.02)
    assert gpu.perplexity(corpus) == pytest.approx(cpu.perplexity(corpus), rel=0.02)
    assert gpu.held_out_score() == pytest.approx(cpu.held_out_score(), abs=0.02)
    assert gpu.mixtures().shape == cpu.mixtures().shape
    assert len({fit.diagnose()["topics"].status for fit in fits}) == 1
    assert gpu.to_arviz(2)["observed_data"].equals(cpu.to_arviz(2)["observed_data"])
    drawn = RLDA((8, 6)).simulate(gpu.data).data.counts
    assert drawn.flatten(1).sum(1).equal(gpu.data.counts.flatten(1).sum(1))


def test_gibbs_takes_a_corpus_on_the_gpu(corpus):
    cpu, gpu = (dpyseg.gibbs(RLDA((8, 6)), corpus.to(device), 2) for device in DEVICES)
    assert gpu.log_joint == pytest.approx(cpu.log_joint, rel=0.01)


@pytest.mark.parametrize("method", ["svi", "feed-forward", "gibbs"])
def test_features_agree(method):
    options = {"topics": (8, 6), "method": method, "steps": 5, "documents": 200}
    cpu, gpu = (dpyseg.learn_features(IMAGES, device=device, **options) for device in DEVICES)
    assert all(layer.is_cuda for layer in gpu.layers)
    moved, image = gpu.to("cpu"), IMAGES[0]
    assert gpu(image) == pytest.approx(moved(image), abs=1e-3)
    assert gpu.activations(image)[1] == pytest.approx(moved.activations(image)[1], 0.01, 0.01)
    likeness = [(rows := each.transform(IMAGES[:6])) @ rows.T for each in (cpu, gpu)]
    assert likeness[1] == pytest.approx(likeness[0], abs=0.2)
    plt.close(plots.topics(gpu, 1))


@pytest.mark.parametrize("jobs", [1, 2])
def test_the_segment_command_agrees(album, tmp_path, jobs):
    images = [album / "0.png", album / "1.png"]
    for device in DEVICES:
        options = "--device", device, "--jobs", 1 if device == "cpu" else jobs, "--uncertainty"
        assert run("segment", *images, "--out", tmp_path / device, *options) == 0
    for image in images:
        labels = [np.asarray(Image.open(tmp_path / x / "labels" / image.name)) for x in DEVICES]
        assert adjusted_rand(*labels) > 0.95


def test_the_compare_command_agrees(album, capsys):
    tables = []
    for device in DEVICES:
        assert run("compare", album / "0.png", "--seeds", 1, "--json", "--device", device) == 0
        tables.append({row["name"]: row["elbo"] for row in json.loads(capsys.readouterr().out)})
    assert tables[1] == pytest.approx(tables[0], rel=0.01)


def test_the_features_commands_agree(album, tmp_path):
    model, options = tmp_path / "topics.npz", ("--topics", 8, 6, "--steps", 3, "--device", "cuda")
    assert run("features", "fit", album, "--out", model, *options) == 0
    for device in DEVICES:
        out = tmp_path / f"{device}.npz"
        assert run("features", "extract", model, album, "--out", out, "--device", device) == 0
    cpu, gpu = (np.load(tmp_path / f"{device}.npz")["features"] for device in DEVICES)
    assert gpu == pytest.approx(cpu, abs=1e-3)


def test_a_gpu_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="cannot use the device"):
        dpyseg.fit(MODEL, painted(TRUTH), device=f"cuda:{torch.cuda.device_count()}")
