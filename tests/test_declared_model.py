"""The model that is declared is the model that is fitted."""

from dataclasses import dataclass

import numpy as np
import pyro
import pytest
import torch
from planted import halves, painted
from pyro import distributions as dist
from pyro import poutine
from pyro.infer import SVI, Predictive, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.ops.indexing import Vindex
from pyro.poutine.messenger import Messenger
from scipy.spatial.distance import cdist

import dpyseg
from dpyseg.analysis.metrics import adjusted_rand
from dpyseg.guides import DPYGuide, HPYGuide
from dpyseg.inference import FastELBO, NaturalGradient
from dpyseg.models import DPY, HPY, Appearance, Kernel, Learned, PitmanYor, SquaredExponential

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*possibly invalid dependency", "ignore::dpyseg.FitWarning"
)

SETTINGS = {"kernel": SquaredExponential(0.5, rank=6), "truncation": 3, "detail": None}
MODEL = DPY(**SETTINGS)
TRUTH = halves(4, 6)
DATA = painted(TRUTH, words=4)


def fall_back(model, reason, loss="TraceEnum_ELBO", **options):
    with pytest.warns(dpyseg.FitWarning) as caught:
        fit = dpyseg.fit(model, DATA, **{"steps": 200} | options)
    assert f"stock {loss}" in fit.notes[0]
    assert reason in fit.notes[0]
    assert fit.notes[0] in [str(warning.message) for warning in caught]
    return fit


def stay_fast(model, **routes):
    fit = dpyseg.fit(model, DATA)
    assert fit.converged and fit.terms
    assert fit.routes.items() >= routes.items()
    return fit


class Replace(Messenger):
    def __init__(self, name, prior):
        super().__init__()
        self.name, self.prior = name, prior

    def _pyro_sample(self, message):
        if message["name"] == self.name:
            message["fn"] = self.prior


def test_every_step_is_a_step_of_pyro_svi(monkeypatch):
    steps, step = [], SVI.step
    monkeypatch.setattr(SVI, "step", lambda svi, data: steps.append(svi.model) or step(svi, data))
    seen = []
    fit = dpyseg.fit(MODEL, DATA, callback=lambda number, elbo: seen.append(elbo))
    assert len(steps) == len(seen) >= len(fit.history)
    assert set(fit.history) <= set(seen)
    assert all(model is MODEL for model in steps)


def test_a_wrapper_that_changes_nothing_keeps_the_fast_path():
    wrapped, plain = dpyseg.fit(lambda data: MODEL(data), DATA), dpyseg.fit(MODEL, DATA)
    assert wrapped.notes == []
    assert wrapped.history == plain.history


def test_conditioned_appearance_decides_which_label_is_which():
    probs = torch.full((3, 4), 0.075)
    probs[[2, 0, 1], [0, 1, 3]] = 0.775
    fit = stay_fast(poutine.condition(MODEL, {"colour_appearance": probs}))
    assert (fit.labels[0] == np.array([2, 0])[TRUTH]).all()
    assert "colour_appearance" not in fit.sample(1)


def test_a_conditioned_threshold_can_shut_a_layer():
    fit = fall_back(
        poutine.condition(MODEL, {"thresholds": torch.tensor([-30.0, 0.0])}), "'thresholds'"
    )
    assert (fit.labels[0] != 0).all()


def test_conditioned_labels_are_kept_and_shape_the_appearance():
    labels = torch.tensor(1 - TRUTH.ravel())
    fit = stay_fast(poutine.condition(MODEL, {"labels": labels}))
    assert (fit.assignments[0] == labels.numpy()).all()
    assert fit.params["colour_appearance.concentration"][:2].argmax(1).tolist() == [1, 0]


def test_conditioning_on_other_counts_fits_those_counts():
    other = halves(6, 4).T
    counts = painted(other, words=4, purity=0.95)[0].counts["colour"]
    fit = dpyseg.fit(poutine.condition(MODEL, {"colour": counts}), DATA)
    assert adjusted_rand(fit.labels[0], other) == 1


def test_a_constant_factor_shifts_the_elbo():
    def model(data):
        DPY(**SETTINGS)(data)  # a model may be declared while it runs
        pyro.factor("toll", torch.tensor(-100.0))

    assert stay_fast(model, toll="fixed term").elbo == pytest.approx(
        dpyseg.fit(MODEL, DATA).elbo - 100
    )


def test_a_factor_on_the_thresholds_moves_them():
    def model(data):
        pyro.factor("pull", -100 * (MODEL(data)["thresholds"] - 1.5).square().sum())

    fit = fall_back(model, "'pull'", steps=400)
    assert fit.sample(50)["thresholds"].mean(0).tolist() == pytest.approx([1.5, 1.5], abs=0.15)


def test_a_factor_on_the_labels_moves_them():
    def model(data):
        values = MODEL(data)
        with values["superpixels"]:
            pyro.factor("scribble", 100.0 * (values["labels"] == 2) * (torch.arange(24) < 6))

    labels = stay_fast(model, scribble="fixed term").labels[0]
    assert (labels[0] == 2).all()
    assert adjusted_rand(labels[2:], TRUTH[2:]) == 1


def test_a_factor_on_pairs_of_labels_costs_what_it_says():
    def model(data):
        labels = MODEL(data)["labels"]
        pyro.factor("potts", -2.0 * (labels[1:] != labels[:-1]).sum())

    # Read row by row, the two halves change label seven times.
    fit = stay_fast(model, potts="fixed term")
    assert fit.elbo == pytest.approx(dpyseg.fit(MODEL, DATA).elbo - 14, abs=1.5)


def test_any_other_factor_that_couples_the_labels_is_not_enumerated():
    def model(data):
        labels = MODEL(data)["labels"]
        pyro.factor("cuts", -(labels[1:] != labels[:-1]).sum().square() / 7)

    fit = fall_back(model, "'cuts'", loss="Trace_ELBO", steps=2)
    assert fit.elbo == pytest.approx(dpyseg.fit(MODEL, DATA).elbo - 7, abs=4)


def test_a_replaced_threshold_prior_is_honoured_on_the_fast_path():
    class Tight(PitmanYor):
        def thresholds(self, count, name):
            return dist.Normal(torch.full((count,), 1.2), 0.02)

    for model in (
        DPY(sticks=Tight(), **SETTINGS),
        Replace("thresholds", Tight().thresholds(2, ""))(MODEL),
    ):
        fit = dpyseg.fit(model, DATA)
        assert fit.notes == []
        assert fit.params["weights.loc"][:, 0].tolist() == pytest.approx([1.2, 1.2], abs=0.05)


def test_a_replaced_weight_prior_falls_back():
    prior = dist.Normal(torch.full((2, 6), 1.0), 0.05).to_event(1)
    fit = fall_back(Replace("weights", prior)(MODEL), "prior of 'weights' is replaced", steps=800)
    assert (fit.params["weights.loc"][:, 1:] - 1).abs().max() < 0.3


def test_a_replaced_appearance_prior_falls_back():
    class Flat(Appearance):
        def prior(self, totals):
            return dist.LogisticNormal(torch.tensor([0.0, 0.0, 0.0]), 0.02)

    fit = fall_back(DPY(appearance=Flat(), **SETTINGS), "prior of 'colour_appearance' is replaced")
    assert fit.elbo < dpyseg.fit(MODEL, DATA).elbo - 50


def test_a_hyperprior_gets_a_factor_of_its_own():
    def model(data):
        centre = pyro.sample("centre", dist.LogNormal(0.0, 0.1))
        return Replace("thresholds", dist.Normal(centre.expand(2), 0.1))(MODEL)(data)

    draws = stay_fast(model, centre="Newton").sample(100)
    assert draws["centre"].mean().item() == pytest.approx(
        draws["thresholds"].mean().item(), abs=0.2
    )


def test_a_prior_that_depends_on_another_draw_is_noticed():
    class Coupled(Messenger):
        def _pyro_post_sample(self, message):
            if message["name"] == "colour_appearance":
                self.centre = message["value"][..., :2, 0]

        def _pyro_sample(self, message):
            if message["name"] == "thresholds":
                message["fn"] = dist.Normal(self.centre, 1.0)

    fall_back(Coupled()(MODEL), "depends on other draws", steps=5)


def test_scaling_is_noticed():
    fall_back(poutine.scale(MODEL, 2.0), "scaled or masked", steps=5)


def test_a_changed_guide_is_run_as_written():
    class Penalised(DPYGuide):
        def __call__(self, data):
            super().__call__(data)
            pyro.factor("toll", torch.tensor(50.0), has_rsample=True)

    fit = fall_back(MODEL, "guide is not one of dpyseg's", guide=Penalised)
    assert fit.elbo < dpyseg.fit(MODEL, DATA).elbo - 45


def test_the_fast_elbo_refuses_what_it_would_get_wrong():
    conditioned = poutine.condition(MODEL, {"thresholds": torch.zeros(2)})
    with pytest.raises(ValueError, match="'thresholds' is conditioned"):
        FastELBO().loss(conditioned, DPYGuide(MODEL), DATA)
    with pytest.raises(ValueError, match="needs FastELBO"):
        SVI(MODEL, DPYGuide(MODEL), NaturalGradient(), TraceEnum_ELBO(max_plate_nesting=1)).step(
            DATA
        )
    with pytest.raises(ValueError, match="HPYGuide does not suit"):
        dpyseg.fit(MODEL, DATA, guide=HPYGuide)


def test_a_users_kernel_gets_the_fast_optimiser():
    @dataclass(frozen=True)
    class Columns(Kernel):
        def covariance(self, graph):
            return np.exp(-cdist(graph.centres[:, 1:], graph.centres[:, 1:]))

    fit = dpyseg.fit(DPY(**SETTINGS | {"kernel": Columns()}), DATA)
    assert fit.notes == []
    assert adjusted_rand(fit.labels[0], TRUTH) == 1


def mixture(data):
    counts = data[0].counts["colour"]
    shares = pyro.param("shares", torch.tensor([0.8, 0.2]), dist.constraints.simplex)
    with pyro.plate("classes", 2):
        appearance = pyro.sample("appearance", dist.Dirichlet(torch.ones(4)))
    with pyro.plate("superpixels", len(counts)):
        labels = pyro.sample("labels", dist.Categorical(shares))
        pyro.sample("colour", dist.Multinomial(10, Vindex(appearance)[..., labels, :]), obs=counts)


def test_a_model_written_from_scratch_is_fitted_and_compared():
    fit = fall_back(mixture, "not assembled from dpyseg's parts", steps=300)
    assert adjusted_rand(fit.labels[0], TRUTH) == 1
    assert fit.params["shares"].tolist() == pytest.approx([0.5, 0.5], abs=0.05)
    fall_back(mixture, "not assembled", steps=1)  # a later fit with the same names changes nothing
    loss = TraceEnum_ELBO(num_particles=100, max_plate_nesting=1).loss(fit.model, fit.guide, DATA)
    assert -loss == pytest.approx(fit.elbo, abs=1.5)
    assert Predictive(fit.model, guide=fit.guide, num_samples=2)(DATA)["labels"].shape == (2, 24)
    table = dpyseg.compare({"mixture": fit, "hpy": dpyseg.fit(HPY(detail=None), DATA)}, seeds=1)
    assert table["mixture"].guide == "AutoNormal"


@pytest.mark.parametrize("make", [lambda: AutoNormal, lambda: AutoNormal(MODEL)])
def test_the_dpy_takes_an_autoguide_or_its_class(make):
    fit = fall_back(MODEL, "guide is not one of dpyseg's", guide=make(), steps=300)
    assert fit.refit(1).elbo == pytest.approx(fit.elbo, abs=30)
    assert adjusted_rand(fit.labels[0], TRUTH) == 1


def test_a_fitted_model_keeps_its_learned_hyperparameters():
    model = DPY(**SETTINGS | {"kernel": SquaredExponential(Learned(0.1), rank=6)})
    fit, other = dpyseg.fit(model, DATA), dpyseg.fit(model, DATA, steps=1, init="kmeans")
    assert fit.params["length_scale"] > 1.5 * other.params["length_scale"]
    for each in (other, fit):
        loss = np.mean([FastELBO().loss(each.model, each.guide, DATA) for _ in range(30)])
        assert -loss == pytest.approx(each.elbo, abs=2)


def test_an_added_factor_may_be_in_double_precision(photo_data):
    def shy_of_the_first_region(data):
        values = DPY(truncation=4)(data)
        with values["superpixels"]:
            pyro.factor("shy", -50.0 * (values["labels"] == 0).double())

    for optim in (None, pyro.optim.Adam({})):
        fit = dpyseg.fit(shy_of_the_first_region, photo_data, steps=10, optim=optim)
        assert 0 not in fit.assignments[0]
