import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from planted import halves, landscape, painted
from pyro import poutine
from pyro.infer import Predictive, TraceEnum_ELBO
from test_declared_model import mixture

import dpyseg
from dpyseg.guides import ThesisGuide
from dpyseg.models import DPY, HPY, DirichletProcess, Learned, Matern, MultiImageDPY
from dpyseg.preprocessing import Colour, Watershed

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
DATA = painted(halves(4, 6), halves(3, 4), words=4)


@pytest.fixture
def path(tmp_path):
    dpyseg.fit(HPY(detail=None, truncation=3), DATA).save(tmp_path / "fit.npz")
    return tmp_path / "fit.npz"


@pytest.mark.parametrize(
    ("model", "guide"),
    [
        (
            DPY(
                truncation=3,
                detail=None,
                sticks=DirichletProcess(concentration=2),
                histograms=["colour"],
            ),
            None,
        ),
        (DPY(truncation=3, detail=None, kernel=Matern(Learned(0.2), 2.5, rank=5)), None),
        (MultiImageDPY(truncation=3, detail=None), ThesisGuide),
        (HPY(truncation=3, detail=None), None),
    ],
)
def test_a_fit_comes_back_whole_and_works_with_predictive(model, guide, tmp_path):
    fit = dpyseg.fit(model, DATA, guide=guide)
    fit.save(tmp_path / "any name")
    loaded = dpyseg.load(tmp_path / "any name")
    assert (loaded.declared, loaded.elbo, loaded.history, loaded.terms) == (
        model,
        fit.elbo,
        fit.history,
        fit.terms,
    )
    assert all((a == b).all() for a, b in zip(loaded.labels, fit.labels, strict=True))
    assert all(value.equal(loaded.sample(2)[name]) for name, value in fit.sample(2).items())
    draws = Predictive(poutine.uncondition(loaded.model), guide=loaded.guide, num_samples=40)(
        loaded.data
    )
    assert (
        draws["image0/colour"].reshape(40, 24, 4).mean(0).argmax(1).numpy() == halves(4, 6).ravel()
    ).all()
    assert dpyseg.compare({"saved": fit, "loaded": loaded}, seeds=1)[1].elbo == fit.elbo


def test_a_loaded_fit_of_many_images_labels_new_ones(tmp_path):
    images = [landscape(seed)[0] for seed in range(3)]
    fit = dpyseg.fit(
        MultiImageDPY(detail=3.0),
        dpyseg.preprocess(images, superpixels=Watershed(100), features=[Colour(6)]),
    )
    fit.save(tmp_path / "fit.npz")
    loaded = dpyseg.load(tmp_path / "fit.npz")
    assert len(np.unique(fit.categories[1])) > 1
    assert (loaded.collection.label(images[1][:, ::-1])[:, ::-1] == fit.categories[1]).mean() > 0.9


def test_a_users_own_model_must_be_given_again(tmp_path):
    fit = dpyseg.fit(mixture, painted(halves(4, 6), words=4), steps=150)
    fit.save(tmp_path / "fit.npz")
    with pytest.raises(dpyseg.FormatError, match="pass model="):
        dpyseg.load(tmp_path / "fit.npz")
    with pytest.raises(dpyseg.FormatError, match="not those of this model"):
        dpyseg.load(tmp_path / "fit.npz", model=DPY())
    loaded = dpyseg.load(tmp_path / "fit.npz", model=mixture)
    loss = TraceEnum_ELBO(num_particles=100, max_plate_nesting=1).loss(
        loaded.model, loaded.guide, loaded.data
    )
    assert -loss == pytest.approx(fit.elbo, abs=1.5)


def test_a_users_own_feature_must_be_given_again(tmp_path):
    class Redness(Colour):
        pass

    result = dpyseg.discover(
        [landscape(0)[0]], features=[Redness(4)], superpixels=Watershed(50), batches=1
    )
    result.save(tmp_path / "model.npz")
    with pytest.raises(dpyseg.FormatError, match="pass features="):
        dpyseg.load(tmp_path / "model.npz")
    collection = dpyseg.load(tmp_path / "model.npz", features=[Redness(4)])
    assert (collection.label(landscape(0)[0]) == result.labels(0)).all()


def rewrite(path, change):
    with np.load(path) as file:
        arrays = dict(file)
    header = json.loads(arrays["header"].tobytes())
    del header["checksum"]  # which alone would refuse any change
    change(header, arrays)
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


def test_another_model_cannot_take_over_a_saved_fit(path):
    with pytest.raises(dpyseg.FormatError, match="another model"):
        dpyseg.load(path, model=HPY(detail=0.1, truncation=3))


def test_a_newer_format_is_named(path):
    rewrite(path, lambda header, arrays: header.update(version=3))
    with pytest.raises(dpyseg.FormatError, match="format version 3.*upgrade"):
        dpyseg.load(path)


def test_damage_gets_a_clear_error(path):
    whole = path.read_bytes()
    for content in (b"", b"text", whole[: len(whole) // 2], whole[:100] + bytes(50) + whole[150:]):
        path.write_bytes(content)
        with pytest.raises(dpyseg.FormatError, match="fit.npz is damaged"):
            dpyseg.load(path)


def test_loading_runs_no_code(path, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    whole = path.read_bytes()
    for change in (
        lambda header, arrays: arrays.update(extra=np.array([Payload()], object)),
        lambda header, arrays: header.update(model={"class": "os.system", "command": "true"}),
    ):
        path.write_bytes(whole)
        rewrite(path, change)
        with pytest.raises(dpyseg.FormatError):
            dpyseg.load(path)
    path.write_bytes(pickle.dumps(Payload()))
    with pytest.raises(dpyseg.FormatError):
        dpyseg.load(path)
    assert not (tmp_path / "ran").exists()
