"""Values, likelihoods, label terms, kernel algebra and hyperpriors in files and in cache keys."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from planted import halves, painted
from pyro import distributions as dist
from test_damage import packed, parts, with_first

import dpyseg
from dpyseg.api.files.declarations import from_json, to_json
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.models import (
    DPY,
    HPY,
    Gaussian,
    KernelSum,
    KnownLabels,
    Learned,
    Likelihood,
    Matern,
    PitmanYor,
    Poisson,
    Potentials,
    Potts,
    PottsMixture,
    SquaredExponential,
)
from dpyseg.preprocessing import Data

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
BANDS = halves(4, 6).reshape(-1, 1) + np.random.default_rng(0).normal(-0.5, 0.1, (24, 2))
DATA = Data(
    [replace(painted(halves(4, 6))[0], values={"bands": BANDS}, visible=np.arange(24) != 5)]
)
MODELS = {
    "all": DPY(
        truncation=3,
        likelihoods={"bands": Gaussian("full"), "colour": Poisson()},
        label_terms=[Potts(0.2), KnownLabels({0: 1}), Potentials(BANDS, image=0)],
        sticks=PitmanYor(dist.Beta(1.0, 2.0), dist.Gamma(2.0, 1.0)),
        kernel=0.3 * Matern(rank=4) + Matern(on="bands", rank=4) * SquaredExponential(rank=4),
    ),
    "weight": DPY(truncation=3, kernel=Learned(0.5) * Matern(rank=4) + Matern(0.1, rank=4)),
    "potts": PottsMixture(truncation=3),
}


class Laplace(Likelihood):
    def priors(self, x):
        return {"loc": dist.Normal(x.mean(0), x.std(0))}

    def density(self, loc):
        return dist.Laplace(loc, 0.1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    fits = {name: dpyseg.fit(model, DATA, steps=10) for name, model in MODELS.items()}
    for name, fit in fits.items():
        fit.save(folder / name)
    return {name: (fit, folder / name) for name, fit in fits.items()}


def assert_alike(loaded, fit):
    assert loaded.data[0].values["bands"].equal(DATA[0].values["bands"])
    assert (loaded.data[0].visible == DATA[0].visible).all()
    torch.testing.assert_close(loaded.params, fit.params)
    torch.testing.assert_close(loaded.sample(2), fit.sample(2))


@pytest.mark.parametrize("name", MODELS)
def test_shipped_parts_load_without_the_model(name, saved):
    fit, path = saved[name]
    loaded = dpyseg.load(path)
    assert to_json(loaded.declared) == to_json(MODELS[name]) is not None
    assert_alike(loaded, fit)
    assert dpyseg.load(path, model=MODELS[name]).declared is MODELS[name]


def test_a_model_with_another_hyperprior_cannot_take_over_a_fit(saved):
    sticks = PitmanYor(dist.Beta(1.0, 3.0), dist.Gamma(2.0, 1.0))
    with pytest.raises(dpyseg.FormatError, match="another model"):
        dpyseg.load(saved["all"][1], model=replace(MODELS["all"], sticks=sticks))


def test_a_users_own_likelihood_must_be_given_again(tmp_path):
    model = HPY(truncation=3, category_truncation=3, likelihoods={"bands": Laplace()})
    fit = dpyseg.fit(model, DATA, steps=5)
    fit.save(tmp_path / "fit.npz")
    with pytest.raises(dpyseg.FormatError, match="pass model="):
        dpyseg.load(tmp_path / "fit.npz")
    assert_alike(dpyseg.load(tmp_path / "fit.npz", model=model), fit)


@pytest.mark.parametrize(
    "prior",
    [
        *(kind(2.5) for kind in (dist.Chi2, dist.Exponential, dist.HalfCauchy, dist.HalfNormal)),
        *(kind(0.3, 2.0) for kind in (dist.Beta, dist.Gamma, dist.InverseGamma, dist.Kumaraswamy)),
        *(kind(0.3, 2.0) for kind in (dist.LogNormal, dist.Pareto, dist.Uniform, dist.Weibull)),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_a_hyperprior_comes_back_with_its_density(prior):
    again, points = from_json(to_json(Matern(prior))).length_scale, torch.tensor([0.4, 0.9])
    assert again.log_prob(points).equal(prior.log_prob(points))


def test_any_other_hyperprior_counts_as_the_users_own():
    assert to_json(Matern(dist.FoldedDistribution(dist.Normal(0.0, 1.0)))) is None


def assert_refused(header, arrays, path):
    header = {name: value for name, value in header.items() if name != "checksum"}
    path.write_bytes(packed(header, arrays))
    with pytest.raises(dpyseg.FormatError):
        dpyseg.load(path)


@pytest.mark.parametrize(
    ("name", "invalid"),
    [
        ("scenes/0/values/bands", np.inf),
        ("scenes/0/visible", 2),
        ("params/labels.messages", np.nan),
        ("params/hyperparameters.loc", np.nan),
        ("params/hyperparameters.scale_tril", -1),
        ("params/bands_appearance.rate_tril", -1),
        ("params/bands_appearance.count", 0),
        ("params/colour_appearance.rate", -1),
    ],
)
def test_a_damaged_array_is_refused_even_without_a_checksum(name, invalid, saved, tmp_path):
    header, arrays = parts(saved["all"][1])
    for damaged in (arrays[name][1:], with_first(arrays[name], invalid)):
        assert_refused(header, arrays | {name: damaged}, tmp_path / "fit.npz")


@pytest.mark.parametrize(
    "change",
    [
        {"likelihoods": [["bands", {"class": "Potts", "strength": 1, "image": None}]]},
        {"label_terms": [{"class": "KnownLabels", "labels": [[0, "x"]], "image": None}]},
        {"kernel": to_json(Matern()) | {"length_scale": {"class": "Exponential", "rate": -1}}},
        {"kernel": to_json(Matern()) | {"length_scale": {"class": "Exponential", "rate": [1]}}},
    ],
)
def test_a_damaged_declaration_is_refused(change):
    with pytest.raises((ValueError, TypeError), match="right kind|whole numbers|rate"):
        from_json(to_json(DPY()) | change)


def variants():
    yield from ({"label_terms": [KnownLabels({0: label})]} for label in (0, 1))
    yield from ({"label_terms": [Potentials([[x, 0.0]])]} for x in (0.0, 1e-6))
    yield from ({"label_terms": [Potts(image=image)]} for image in (None, 0))
    yield from ({"likelihoods": {"bands": x}} for x in (Gaussian(), Gaussian("full"), Laplace()))
    for prior in (dist.Beta(1.0, 2.0), dist.Beta(2.0, 1.0), dist.Kumaraswamy(1.0, 2.0)):
        yield {"sticks": PitmanYor(prior)}
    yield from ({"kernel": Matern(dist.LogNormal(loc, 1.0))} for loc in (-1.0, -2.0))
    a, b = Matern(), Matern(on="bands")
    yield from ({"kernel": k} for k in (a, b, a + b, a * b, 2 * a + b, KernelSum((a, b), rank=9)))


def test_cache_keys_tell_apart_models_that_differ_in_one_part():
    keys, again = ([fingerprint(DPY(**settings)) for settings in variants()] for _ in range(2))
    assert len(set(keys)) == len(keys)
    assert keys == again
