"""Every model with every guide that suits it, and every part that a model can be given."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyro
import pytest
import torch
from brute_force import Posterior, log_joints
from planted import StudentT, counted, halves, measured, outlined, painted
from pyro import poutine
from pyro.distributions import Uniform
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO
from pyro.optim import ClippedAdam
from scipy.special import logsumexp

import dpyseg
from dpyseg.guides import DPYGuide, HPYGuide, ThesisGuide
from dpyseg.inference import FastELBO
from dpyseg.models import (
    DPY,
    HPY,
    Appearance,
    Borders,
    Gaussian,
    KnownLabels,
    Matern,
    MultiImageDPY,
    PitmanYor,
    Poisson,
    Potts,
    PottsMixture,
    SquaredExponential,
)

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")

SETTINGS = {"detail": 4.0, "appearance": Appearance(1.0), "truncation": 3, "feature_weights": ()}
KERNEL = SquaredExponential(0.5, rank=4, least_noise=0.1)
PAIRS = {
    "dpy": (DPY(kernel=KERNEL, **SETTINGS), DPYGuide),
    "dpy-thesis": (DPY(kernel=KERNEL, **SETTINGS), ThesisGuide),
    "hpy": (HPY(category_truncation=3, **SETTINGS), HPYGuide),
    "multi": (MultiImageDPY(kernel=KERNEL, category_truncation=3, **SETTINGS), DPYGuide),
    "multi-thesis": (MultiImageDPY(kernel=KERNEL, category_truncation=3, **SETTINGS), ThesisGuide),
}
LINE = replace(KERNEL, rank=1, least_noise=0.4)  # the brute force needs layers of rank 1
#: The settings that bring each part into a model, and data that suits it.
PARTS = {
    "gaussian": ({}, measured),
    "gaussian-full": ({"likelihoods": {"colour": Gaussian("full")}}, measured),
    "poisson": ({"likelihoods": {"colour": Poisson(1.0)}}, counted),
    "student-t": ({"likelihoods": {"colour": StudentT()}}, partial(measured, tails=4)),
    "stick-hyperprior": ({"sticks": PitmanYor(Uniform(0.05, 0.7))}, painted),
    "kernel-hyperprior": ({"kernel": replace(LINE, length_scale=Uniform(0.3, 0.9))}, painted),
    "kernel-sum": ({"kernel": replace(LINE + 0.5 * Matern(), rank=1)}, painted),
    "kernel-on-values": ({"kernel": replace(LINE * Matern(5.0, on="colour"), rank=1)}, measured),
    "known-labels": ({"label_terms": [KnownLabels({0: 1})]}, painted),
    "potts": ({"label_terms": [Potts(0.7)]}, painted),
    "borders": ({"borders": Borders(-1.0, 1.0, 1.5)}, outlined),
}
FAMILIES = PAIRS | {"mixture": (PottsMixture(label_terms=(), **SETTINGS), HPYGuide)}


def with_part(family, part, **changes):
    """A model, its guide, and the maker of its data."""
    (model, guide), (settings, maker) = FAMILIES[family], PARTS[part]
    return replace(model, detail=None, **settings | changes), guide, maker


def suited(*families):
    """Kernels need layers."""
    return [
        (family, part)
        for family in families
        for part in PARTS
        if hasattr(FAMILIES[family][0], "kernel") or "kernel" not in part
    ]


@pytest.fixture(params=PAIRS.values(), ids=PAIRS)
def case(request):
    """A model, a guide, small data and its truth. Shared models get two unequal images."""
    model, guide = request.param
    truth = [halves(4, 6)] if isinstance(model, DPY) else [halves(4, 6), halves(3, 4)]
    return model, guide, painted(*truth, words=4), [labels.ravel() for labels in truth]


def mean_and_error(values):
    return np.mean(values), np.std(values) / np.sqrt(len(values))


@pytest.mark.parametrize("steps", [1, 40])
def test_fast_elbo_equals_stock_elbo(case, steps):
    model, guide, data, _ = case
    fit = dpyseg.fit(model, data, guide=guide, steps=steps)
    stock = TraceEnum_ELBO(num_particles=400, vectorize_particles=True, max_plate_nesting=2)
    slow, slow_error = mean_and_error([stock.loss(fit.model, fit.guide, data) for _ in range(20)])
    fast, fast_error = mean_and_error(
        [FastELBO().loss(fit.model, fit.guide, data) for _ in range(200)]
    )
    error = np.hypot(slow_error, fast_error)
    assert error < 0.15
    assert fast == pytest.approx(slow, abs=4 * error)
    assert fit.elbo == pytest.approx(-fast, abs=5 * fit.elbo_error + 4 * error)
    assert sum(fit.terms.values()) == pytest.approx(fit.elbo)


def test_fast_gradient_equals_stock_gradient(case):
    model, guide, data, _ = case
    fit = dpyseg.fit(model, data, guide=guide, steps=1)
    shaken = {name: value * (1 + torch.rand_like(value) / 2) for name, value in fit.params.items()}
    guide = fit.guide.starting_at(shaken)

    def gradient(loss, repeats):
        for _ in range(repeats):
            (loss.differentiable_loss(fit.model, guide, data) / repeats).backward()
        params = [value for _, value in pyro.get_param_store().named_parameters()]
        flat = torch.cat([param.grad.flatten() for param in params])
        pyro.infer.util.zero_grads(params)
        return flat

    fast = gradient(FastELBO(), 150)
    slow = gradient(
        TraceEnum_ELBO(num_particles=1000, vectorize_particles=True, max_plate_nesting=2), 10
    )
    assert (fast - slow).norm() < 0.12 * slow.norm()


def test_stock_adam_ends_within_a_nat_of_the_fast_optimum(case):
    model, guide, data, truth = case
    fast = dpyseg.fit(model, data, guide=guide, init=truth, tolerance=1e-5)
    stock = dpyseg.fit(
        model,
        data,
        guide=guide,
        init=truth,
        steps=300,
        optim=ClippedAdam({"lr": 0.1, "lrd": 0.99, "clip_norm": 1e6}),
        loss=TraceEnum_ELBO(num_particles=8, vectorize_particles=True, max_plate_nesting=2),
    )
    elbos = [
        -np.mean([FastELBO().loss(f.model, f.guide, data) for _ in range(100)])
        for f in (fast, stock)
    ]
    assert elbos[0] == pytest.approx(elbos[1], abs=1.0)
    assert np.mean(stock.history[-20:]) > stock.history[0] + 1


def test_elbo_plus_kl_to_the_brute_force_posterior_is_the_log_evidence(case):
    model, guide, _, _ = case
    if hasattr(model, "kernel"):
        model = replace(model, kernel=replace(KERNEL, rank=1, least_noise=0.3))
    if isinstance(model, DPY):
        data = painted(halves(1, 3), words=3)
    else:
        model = replace(model, truncation=2, category_truncation=2)
        data = painted(halves(1, 3), halves(1, 2), words=3)
    exact = Posterior(model, data)
    assert all(
        sum(map(np.exp, table.values())) == pytest.approx(1, abs=1e-4) for table in exact.log_labels
    )
    fit = dpyseg.fit(model, data, guide=guide)

    count = 20_000
    with torch.no_grad(), pyro.plate("draws", count, dim=-3):
        trace = poutine.trace(fit.guide).get_trace(data)
    trace.compute_log_prob()
    sites = {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample" and len(site["value"]) == count
    }
    log_q = (
        sum(site["log_prob"].reshape(count, -1).sum(1) for site in sites.values()).detach().numpy()
    )
    draws = {
        name: site["value"][:, 0].numpy() if "categories" not in name else site["value"].numpy()
        for name, site in sites.items()
    }
    kl, kl_error = mean_and_error(log_q - exact.log_prob(draws))
    loss, loss_error = mean_and_error(
        [FastELBO().loss(fit.model, fit.guide, data) for _ in range(500)]
    )
    error = np.hypot(kl_error, loss_error)
    assert error < 0.04
    assert kl > 0.1
    assert kl - loss == pytest.approx(exact.log_evidence, abs=4 * error)


def log_weights(fit, count):
    """Draws of the stock ELBO, which are vectorised unless there are hyperparameters."""
    alone = "Newton" in fit.routes.values()
    stock = TraceEnum_ELBO(1 if alone else 40, max_plate_nesting=2, vectorize_particles=not alone)
    return [-stock.loss(fit.model, fit.guide, fit.data) for _ in range(count * (4 if alone else 1))]


@pytest.mark.parametrize(
    ("family", "part"),
    suited("dpy", "hpy") + suited("multi-thesis")[:4] + suited("multi-thesis")[-2:],
)
def test_with_each_part_the_fast_elbo_equals_the_stock_elbo(family, part):
    model, guide, maker = with_part(family, part, truncation=2 if part == "potts" else 3)
    fit = dpyseg.fit(model, maker(halves(2, 4)), guide=guide, steps=9)
    fast = FastELBO(structure=fit.guide.structure(fit.data))
    quick = mean_and_error([-fast.loss(fit.model, fit.guide, fit.data) for _ in range(60)])
    if part == "potts":  # it ties the labels together, so Pyro draws them
        stock = Trace_ELBO(4000, max_plate_nesting=2, vectorize_particles=True)
        slow = mean_and_error([-stock.loss(fit.model, fit.guide, fit.data) for _ in range(8)])
    else:
        slow = mean_and_error(log_weights(fit, 25))
    assert (error := np.hypot(quick[1], slow[1])) < 0.45
    assert quick[0] == pytest.approx(slow[0], abs=4 * error + 1e-3)
    assert fit.terms and "stock optimiser" not in fit.routes.values()


@pytest.mark.parametrize(("family", "part"), suited("mixture") + suited("dpy")[4:])
def test_with_each_part_the_elbo_lies_just_below_the_brute_force_evidence(family, part):
    """Given all labels, a conjugate mixture's guide holds the exact posterior."""
    line = {"kernel": LINE} if family == "dpy" and "kernel" not in part else {}
    model, _, maker = with_part(family, part, truncation=2, **line)
    data = maker(halves(1, 3))
    joints = log_joints(model, data)
    slack = 0.3 if family == "dpy" or part == "stick-hyperprior" else 2e-3
    slack = 0.7 if part == "student-t" else slack  # its six parameters are far from Gaussian here

    def elbo(*terms):
        fit = dpyseg.fit(
            replace(model, label_terms=model.label_terms + terms), data, tolerance=1e-4
        )
        fast = FastELBO(structure=fit.guide.structure(data))
        mean, error = mean_and_error([-fast.loss(fit.model, fit.guide, data) for _ in range(100)])
        assert error < 0.1
        return mean, 3 * error + 1e-3

    for labels in [(1, 1, 0), (1, 1, 1)]:
        given, error = elbo(KnownLabels(labels))
        assert joints[labels] - slack - error < given < joints[labels] + error
    free, error = elbo()
    assert max(joints.values()) - 1 - slack < free < logsumexp([*joints.values()]) + error


@pytest.mark.parametrize(("family", "part"), suited(*FAMILIES))
def test_with_each_part_a_fit_recovers_the_planted_classes(family, part):
    model, guide, maker = with_part(family, part)
    truth = (
        [halves(6, 8)]
        if family in ("dpy", "dpy-thesis", "mixture")
        else [halves(6, 8), halves(4, 6)]
    )
    fit = dpyseg.fit(model, maker(*truth), guide=guide)
    found = np.concatenate([probs.argmax(1) for probs in fit.class_probs()])
    planted = np.concatenate([labels.ravel() for labels in truth])
    assert len(set(found)) == 2
    assert ((found == found[0]) == (planted == 0)).mean() > 0.97
    assert fit.converged and fit.terms
    assert part != "known-labels" or fit.assignments[0][0] == 1


@pytest.mark.parametrize("part", PARTS)
def test_with_each_part_a_fresh_guide_trains_with_a_stock_elbo_and_adam(part):
    model, guide, maker = with_part("dpy", part)
    stock = Trace_ELBO if part == "potts" else TraceEnum_ELBO
    svi = SVI(model, guide(model), pyro.optim.Adam({"lr": 0.1}), stock(max_plate_nesting=2))
    data = maker(halves(4, 6))
    losses = [svi.step(data) for _ in range(70)]
    assert np.mean(losses[-15:]) < np.mean(losses[:5]) - 5


def test_with_one_layer_the_elbo_is_the_log_evidence():
    model, data = (
        DPY(kernel=replace(KERNEL, rank=1), **SETTINGS | {"truncation": 1}),
        painted(halves(2, 3)),
    )
    assert dpyseg.fit(model, data).elbo == pytest.approx(
        Posterior(model, data).log_evidence, abs=1e-4
    )


def test_a_fit_is_an_ordinary_pyro_model_and_guide(case):
    model, guide, data, _ = case
    fit = dpyseg.fit(model, data, guide=guide)
    prefix = "image0/" if len(data) > 1 else ""

    for parallel in (False, True):
        predictive = Predictive(
            poutine.uncondition(fit.model), guide=fit.guide, num_samples=50, parallel=parallel
        )
        words = predictive(data)[prefix + "colour"].reshape(50, 24, 4)
        assert (words.sum(-1) == 10).all()
        assert (words.mean(0).argmax(1).numpy() == halves(4, 6).ravel()).all()

    diagram = pyro.render_model(fit.model, model_args=(data,)).source
    assert all(name in diagram for name in ("labels", "colour_appearance", "superpixels"))

    before = {name: value.clone() for name, value in fit.params.items()}
    svi = SVI(
        fit.model, fit.guide, pyro.optim.Adam({"lr": 0.001}), TraceEnum_ELBO(max_plate_nesting=2)
    )
    assert -np.mean([svi.step(data) for _ in range(40)]) == pytest.approx(fit.elbo, abs=4)
    assert all(value.equal(before[name]) for name, value in fit.params.items())


def test_a_fresh_guide_trains_in_a_hand_written_loop(case):
    model, guide, data, _ = case
    model = replace(model, explicit_layers=True) if guide is ThesisGuide else model
    svi = SVI(
        model, guide(model), pyro.optim.Adam({"lr": 0.1}), TraceEnum_ELBO(max_plate_nesting=2)
    )
    losses = [svi.step(data) for _ in range(100)]
    assert np.mean(losses[-20:]) < np.mean(losses[:5]) - 10


@pytest.mark.parametrize("seed", range(5))
def test_closed_form_steps_never_lower_the_elbo_of_hpy(seed):
    rng = np.random.default_rng(seed)
    data = painted(
        rng.integers(4, size=(6, 7)), rng.integers(4, size=(5, 5)), purity=0.4, seed=seed
    )
    start = {"colour_appearance.concentration": 1 + 5 * torch.rand(5, 8)}
    fit = dpyseg.fit(
        HPY(detail=None, truncation=6, category_truncation=5),
        data,
        init=start,
        tolerance=1e-9,
        steps=60,
    )
    assert np.diff(fit.history).min() > -1e-3  # the parameters are float32
    assert fit.history[-1] > fit.history[0] + 10
