from dataclasses import replace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from planted import halves, painted
from scipy.stats import multinomial
from test_declared_model import mixture

import dpyseg
from dpyseg.guides import ThesisGuide
from dpyseg.models import DPY, HPY, MultiImageDPY, SquaredExponential

pytestmark = pytest.mark.filterwarnings("ignore")
SETTINGS = {"detail": None, "truncation": 4}
LAYERED = SETTINGS | {"kernel": SquaredExponential(rank=8)}
ONE, TWO = painted(halves(4, 6), words=4), painted(halves(4, 6), halves(3, 4), words=4)
GROUPS = ("posterior", "prior", "posterior_predictive", "log_likelihood", "observed_data")


@pytest.mark.parametrize(
    ("model", "guide", "data", "variable"),
    [
        (DPY(**LAYERED), None, ONE, "thresholds"),
        (DPY(**LAYERED), ThesisGuide, ONE, "thresholds"),
        (DPY(**LAYERED), None, TWO, "image1_labels_shares"),
        (HPY(category_truncation=4, **SETTINGS), None, TWO, "category_sticks"),
        (MultiImageDPY(category_truncation=4, **LAYERED), None, TWO, "colour_appearance"),
        (mixture, None, ONE, "appearance"),
    ],
)
def test_summary_forest_plots_and_loo_work(model, guide, data, variable):
    fit = dpyseg.fit(model, data, guide=guide, steps=150)
    exported = fit.to_arviz(draws=40)
    assert all(hasattr(exported, group) for group in GROUPS)
    assert exported.posterior.sizes["chain"] == len(fit.restarts)
    assert exported.log_likelihood["counts"].shape[1:] == (40, sum(map(len, data)))
    if model is not mixture:
        assert not any("_dim_" in dim for dim in exported.posterior.dims)
    assert np.isfinite(az.summary(exported, var_names=[variable])["mean"].astype(float)).all()
    az.plot_forest(exported, var_names=[variable])
    assert plt.get_fignums()
    plt.close("all")
    loo = az.loo(exported)
    per_superpixel = loo.elpd / sum(map(len, data))
    entropy = multinomial(10, [0.775, 0.075, 0.075, 0.075]).entropy()
    assert -entropy - 1.5 < per_superpixel < -entropy + 0.3  # up to ln 2 of it is for the label
    name = "colour" if len(data) == 1 else "image0_colour"
    predicted = exported.posterior_predictive[name].mean(("chain", "draw")).values
    assert (predicted.argmax(1) == exported.observed_data[name].values.argmax(1)).all()


@pytest.mark.parametrize("model", [DPY(**LAYERED), HPY(category_truncation=4, **SETTINGS)])
def test_chains_with_switched_labels_are_aligned(model):
    truth = halves(4, 6).ravel()
    first, second = (dpyseg.fit(model, ONE, init=labels) for labels in (truth, 1 - truth))
    assert (first.assignments[0] != second.assignments[0]).all()
    posterior = (
        replace(first, other_starts=[(second.params, second.history)]).to_arviz(draws=60).posterior
    )
    labels = np.median(posterior["labels"].values, 1)
    assert (labels[0] == labels[1]).all()
    used = np.unique(first.class_probs()[0].argmax(1))
    words = posterior["colour_appearance"].mean("draw").values[:, used]
    np.testing.assert_allclose(words[0], words[1], atol=0.05)
