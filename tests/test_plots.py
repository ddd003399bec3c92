import matplotlib.pyplot as plt
import numpy as np
import pytest
from planted import halves, painted

import dpyseg
from dpyseg import plots
from dpyseg.guides import ThesisGuide
from dpyseg.models import DPY, HPY, SquaredExponential

pytestmark = pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fit(photo_data):
    return dpyseg.fit(DPY(), photo_data)


def test_each_plot_makes_a_figure_or_draws_on_the_given_axes(fit):
    result, table = dpyseg.Segmentation(fit), dpyseg.compare({"$dpy^^$": fit}, seeds=1)
    single = [
        (plots.overlay, result),
        (plots.overlay, fit),
        (plots.traces, fit),
        (plots.sticks, fit),
        (plots.appearance, fit),
        (plots.comparison, table),
    ]
    for plot, subject in single:
        figure, ax = plt.subplots()
        assert plot(subject, ax=ax) is figure
        assert ax.has_data()
        plot(subject).canvas.draw()
        plt.close("all")
    for plot, *subjects in [
        (plots.uncertainty, result),
        (plots.layers, fit),
        (plots.prior_draws, DPY(), fit.data),
    ]:
        figure, axes = plt.subplots(1, 2)
        assert plot(*subjects, axes=axes) is figure
        assert all(ax.has_data() for ax in axes)
        assert plot(*subjects).axes[0].has_data()


def test_traces_show_every_start(fit):
    lines = plots.traces(fit).axes[0].lines
    assert len(lines) == len(fit.start_elbos)
    assert list(lines[-1].get_ydata()) == fit.history


@pytest.mark.parametrize("guide", [None, ThesisGuide])
def test_the_first_layer_lies_under_its_threshold_on_the_first_region(guide):
    fit = dpyseg.fit(
        DPY(kernel=SquaredExponential(), detail=None), painted(halves(6, 8)), guide=guide
    )
    image = plots.layers(fit, count=1).axes[0].images[0]
    assert ((image.get_array() < np.mean(image.get_clim())) == (fit.labels[0] == 0)).all()


def test_plots_of_counts_without_pixels_or_layers():
    fit = dpyseg.fit(HPY(detail=None), painted(halves(6, 8)))
    assert plots.overlay(fit).axes[0].get_title() == "2 categories"
    assert plots.appearance(fit).axes[0].images[0].get_array().shape == (2, 8)
    assert plots.sticks(fit).axes[0].lines[0].get_ydata() == pytest.approx([0.5, 0.5])
    with pytest.raises(ValueError, match="no layers"):
        plots.layers(fit)


def test_tables_for_jupyter_keep_names_as_text(fit):
    assert "&lt;b&gt;" in dpyseg.compare({"<b>": fit}, seeds=1)._repr_html_()
    assert f"{fit.elbo:.1f}" in fit._repr_html_()
