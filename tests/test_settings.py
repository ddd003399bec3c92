"""Threads, NumPy's numbers and torch's ambient settings change no result."""

import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import rasterio
import torch
from planted import halves, landscape, painted
from pyro.poutine.runtime import _PYRO_STACK

import dpyseg
from dpyseg.analysis.clicking import dabs
from dpyseg.models import DPY, HPY, RLDA, Appearance, Learned, Matern, PitmanYor, TaughtClasses
from dpyseg.preprocessing import (
    Colour,
    Corpus,
    DenseSIFT,
    Picture,
    StepWatershed,
    Texture,
    Watershed,
)
from dpyseg.preprocessing.contours import maps

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning", "ignore::FutureWarning")
IMAGE = landscape(1)[0]


def as_python(value, kind):
    return value


def as_numpy(value, kind):
    return kind(value)


def segmenting(number, folder):
    few, model = Watershed(number(40, np.uint8)), DPY(truncation=number(4, np.int64))
    settings = {"detail": number(2.5, np.float32), "seed": number(255, np.uint8)}
    result = dpyseg.segment(IMAGE, model=model, superpixels=few, **settings)
    drawn = result.sample(number(2, np.int8), number(1, np.int64))
    return (
        result.fit.elbo,
        result.labels,
        result.uncertainty,
        drawn,
        result.select([(number(9, np.uint8), 9)], box=(0, 0, number(40, np.int8), 60)).probability,
        result.levels([number(8, np.int8)]),
        result.table().to_numpy(),
        Texture().describe(Picture.read(IMAGE)),
    )


def tiling(number, folder):
    sizes = {"tiled_above": number(100, np.uint8), "tile": number(40, np.int8)}
    preset = dpyseg.PRESETS["bands"].changed(superpixels=StepWatershed(20), **sizes)
    settings = {"jobs": number(1, np.int8), "seed": number(255, np.uint8)}
    result = dpyseg.segment(IMAGE[:32, :60], preset=preset, **settings)
    chosen = result.select([(number(9, np.uint8), 9)])
    overview = result.overview(number(200, np.uint8))
    return result.elbo, result.labels, result.table().to_numpy(), chosen.probability, *overview


def fitting(number, folder):
    data, seed = painted(halves(3, 4), words=4), number(255, np.uint8)
    model = DPY(
        truncation=number(2, np.uint8),
        kernel=Matern(Learned(number(0.25, np.float16)), rank=number(3, np.int8)),
        sticks=PitmanYor(number(0.25, np.float32)),
        appearance=Appearance(number(1.5, np.float16)),
    )
    fit = dpyseg.fit(model, data, steps=number(3, np.int8), init="kmeans", seed=seed)
    fit.save(folder / "fit.npz")
    loaded = dpyseg.load(folder / "fit.npz")
    plt.close(dpyseg.plots.prior_draws(model, data, 2, seed))
    return (
        repr(model),
        fit.history,
        loaded.sample(2, seed)["weights"].numpy(),
        model.simulate(data, seed).data[0].counts["colour"].numpy(),
        dpyseg.compare({"one": loaded}, seeds=number(2, np.uint8))[0].elbo,
        fit.held_out_score("colour", seed),
        fit.to_arviz(number(2, np.int8), seed).prior["thresholds"].values,
        repr(posterior := dpyseg.reference(fit, draws=number(4, np.int8), seed=seed)),
        posterior.to_arviz(seed).log_likelihood["counts"].values,
    )


def discovering(number, folder):
    found = dpyseg.discover(
        [IMAGE],
        model=HPY(truncation=3, category_truncation=number(3, np.uint8)),
        superpixels=Watershed(20),
        features=[Colour((number(4, np.uint8), number(6, np.int64)))],
        out=folder / "out",
        batches=number(1, np.int8),
        seed=number(3, np.int64),
    )
    found.save(folder / "model.npz")
    return found.history, found.labels(0), dpyseg.load(folder / "model.npz").label(IMAGE)


def teaching(number, folder):
    model = TaughtClasses(spread=number(0.125, np.float16))
    methods = {"superpixels": Watershed(20), "features": [Colour(4)], "seed": number(3, np.uint8)}
    markers = {number(0, np.int8): dabs(landscape(1)[1] + 1)}
    found = dpyseg.teach([IMAGE], markers, model=model, out=folder / "taught", **methods)
    return found.history, dpyseg.load(folder / "taught/model.npz").cover(IMAGE)["high"].tolist()


def learning_topics(number, folder):
    sift, seed = DenseSIFT((number(2, np.uint8),), tokens=number(9, np.uint8)), number(2, np.int32)
    topics = (number(3, np.uint8), number(2, np.uint8))
    corpus, model = Corpus.of(IMAGE, sift, number(6, np.uint8), seed), RLDA(topics)
    chain = dpyseg.gibbs(model, corpus, number(2, np.int8), seed=seed)
    fit = dpyseg.fit(model, corpus, steps=2, init=chain.params, seed=seed)
    extractor = dpyseg.learn_features(
        IMAGE, topics=topics, sift=sift, steps=number(2, np.int8), documents=6, seed=seed
    )
    plt.close(dpyseg.plots.topics(extractor))
    return (
        [*chain.log_joint, fit.elbo, fit.perplexity(corpus, seed)],
        *fit.topics,
        fit.mixtures(),
        model.simulate(corpus, seed).data.counts.numpy(),
        extractor(IMAGE),
        extractor.from_descriptors(extractor.sift.descriptors(IMAGE)),
        extractor.activations(IMAGE)[1],
    )


def learning_settings(number, folder):
    few, seed = Watershed(number(40, np.uint8)), number(255, np.uint8)
    model = dpyseg.learn([IMAGE], [landscape(1)[1]], superpixels=few, seed=seed)
    dpyseg.save_model(model, folder / "learned.npz")
    return repr(dpyseg.load(folder / "learned.npz"))


def studying(number, folder):
    counts = {
        "seeds": number(2, np.uint8),
        "jobs": number(1, np.int8),
        "seed": number(255, np.uint8),
    }
    variants = {"hpy": dpyseg.Variant(HPY(truncation=3), steps=number(3, np.int8))}
    result = dpyseg.study(variants, painted(halves(3, 4)), out=folder / "study", **counts)
    return result.fits["elbo"].tolist(), result.fits["seed"].tolist()


def placing(number, folder):
    grid = {"crs": "EPSG:32622", "transform": rasterio.Affine.scale(30, -30), "dtype": "uint8"}
    rasterio.open(folder / "scene.tif", "w", "GTiff", 2, 1, 1, **grid).close()
    labels = [[number(-1, np.int8), number(5, np.int8)]]
    dpyseg.save_geotiff(folder / "labels.tif", labels, like=folder / "scene.tif")
    return (folder / "labels.tif").read_bytes()


USES = [
    segmenting,
    tiling,
    fitting,
    discovering,
    teaching,
    learning_topics,
    learning_settings,
    studying,
    placing,
]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return [use(as_python, tmp_path_factory.mktemp("alone")) for use in USES]


def test_numpy_numbers_count_as_pythons(alone, tmp_path):
    np.testing.assert_equal([use(as_numpy, tmp_path) for use in USES], alone)


@contextmanager
def unusual_defaults():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def serving():
    with torch.inference_mode(), torch.autocast("cpu"):
        yield


@pytest.mark.parametrize("ambient", [unusual_defaults, serving])
def test_torchs_settings_change_nothing_and_are_kept(ambient, alone, tmp_path):
    def settings():
        made = torch.ones(1, 1) @ torch.ones(1, 1)
        return made.dtype, made.device, made.is_inference(), torch.is_grad_enabled()

    maps.trained.cache_clear()
    with ambient():
        before = settings()
        np.testing.assert_equal([use(as_python, tmp_path) for use in USES], alone)
        assert settings() == before


def test_threads_get_what_they_would_alone_and_leave_nothing(alone, tmp_path):
    pyro.param("mine", torch.tensor(3.0))
    maps.trained.cache_clear()
    seed, interval = torch.get_rng_state(), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(len(USES)) as pool:
            found = list(pool.map(lambda use: use(as_python, tmp_path), USES))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_equal(found, alone)
    assert not _PYRO_STACK and list(pyro.get_param_store()) == ["mine"]
    assert torch.get_rng_state().equal(seed)


def during_a_fit(other, then=lambda: None):
    """Start `other` in a thread in the middle of a fit, give it time, and call `then` there."""
    thread = threading.Thread(target=other, daemon=True)

    def callback(step, elbo):
        if thread.ident is None:
            thread.start()
            thread.join(0.3)
            then()

    arguments = HPY(truncation=2), painted(halves(2, 2))
    fit = threading.Thread(target=lambda: dpyseg.fit(*arguments, callback=callback), daemon=True)
    fit.start()
    for each in (fit, thread):
        each.join(30)
        assert not each.is_alive()


def test_a_property_that_waits_its_turn_does_not_block_the_call_that_has_it():
    fit, found = dpyseg.fit(HPY(truncation=2), painted(halves(2, 2))), []
    during_a_fit(lambda: found.append(fit.restarts), then=lambda: found.append(fit.restarts))
    assert found[0] is found[1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_process_forked_during_a_fit_starts_clean():
    def child():
        assert not list(pyro.get_param_store())
        DPY()  # which needs the lock

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    during_a_fit(process.start)
    process.join(30)
    assert process.exitcode == 0


def test_threads_import_one_at_a_time(monkeypatch):
    """First imports that overlap fail only now and then, so this watches for the overlap."""
    events = []

    def slow_import(name):
        events.append("begin")
        time.sleep(0.1)
        events.append("end")

    monkeypatch.setattr(dpyseg, "_import", slow_import)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(dpyseg.__getattr__, ["segment", "load"]))
    assert events == ["begin", "end"] * 2


class Elsewhere(torch.Tensor):
    """Stands for a tensor on another device, which is of no use until it has been moved."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ in ("to", "cpu", "detach", "__get__"), function
        result = super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            moved = function.__name__ in ("to", "cpu")
            return result.as_subclass(torch.Tensor) if moved else result


CORPUS = Corpus(np.random.default_rng(0).integers(5, size=(6, 2, 3, 4)))
PAIRS = [
    (DPY(truncation=2, sticks=PitmanYor(Learned(0.3))), painted(halves(3, 4))),
    (HPY(truncation=2), painted(halves(3, 4), halves(2, 2))),
    (RLDA((3, 2)), CORPUS),
]


@pytest.mark.parametrize(("model", "data"), PAIRS)
def test_init_is_moved_before_it_is_used(model, data):
    params = dpyseg.fit(model, data, steps=2).params
    far = {name: value.as_subclass(Elsewhere) for name, value in params.items()}
    here, there = (dpyseg.fit(model, data, steps=2, init=init) for init in (params, far))
    assert here.history == there.history
    if data is CORPUS:
        here, there = (dpyseg.gibbs(model, data, 1, init=init) for init in (params, far))
        assert here.log_joint == there.log_joint


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("model", "data"), PAIRS)
@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_fit_goes_on_on_another_device(model, data, first, second):
    fit = dpyseg.fit(model, data, steps=5, device=first)
    for declared in (model, fit.model):
        again = dpyseg.fit(declared, data, steps=2, init=fit.params, device=second)
        assert {value.device.type for value in again.params.values()} == {second}


def test_topic_features_read_a_generator_once():
    features = dpyseg.TopicFeatures(topics=3, steps=2, documents=20)
    rows = features.fit_transform(image for image in (IMAGE, IMAGE[::-1]))
    assert len(rows) == 2 and (rows == features.transform([IMAGE, IMAGE[::-1]])).all()
