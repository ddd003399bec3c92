"""The functions of `dpyseg.plots`."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from skimage.color import lab2rgb
from skimage.util import montage

from dpyseg.analysis import pictures, study_report
from dpyseg.analysis.comparison import UNRANKED, Comparison, check_request
from dpyseg.analysis.paired import BIAS, NOISE
from dpyseg.analysis.predictive import (
    fitted_structure,
    given_totals,
    measured_sites,
    replays,
    visible_rows,
)
from dpyseg.analysis.study import Study
from dpyseg.analysis.topic_pictures import glyphs
from dpyseg.api.features.extractor import Extractor, check_layer
from dpyseg.api.segmentation import Segmentation
from dpyseg.api.segmentation_fit import SegmentationFit
from dpyseg.inference.record import Fit
from dpyseg.models import Model
from dpyseg.models.base import prefixed
from dpyseg.models.distributions import FirstLayer
from dpyseg.preprocessing import Colour, Data, Scene
from dpyseg.preprocessing.exclusion import public

__all__ = ["appearance", "comparison", "layers", "overlay", "prior_draws", "sticks", "topics"]
__all__ += ["study", "traces", "uncertainty"]


def _canvas(
    axes: Axes | Sequence[Axes] | None, count: int = 1, size: tuple[float, float] = (5, 3.4)
) -> tuple[Any, list[Axes]]:
    if axes is None:
        axes = plt.subplots(1, count, figsize=(size[0] * count, size[1]), layout="constrained")[1]
    flat = list(np.ravel(np.array(axes, object)))
    return flat[0].get_figure(root=True), flat


def _fit_of(result: Any, regions: bool = False) -> Any:
    fit = result.fit if isinstance(result, Segmentation) else result
    if regions and not fit.responsibilities:
        raise ValueError("this plot needs a model that has regions, such as DPY()")
    return fit


def _show(ax: Axes, scene: Scene, ids: np.ndarray, title: str, on_pixels: bool = True) -> None:
    labels = scene.graph.spread(ids)
    rgb = scene.rgb if on_pixels else None
    ax.imshow(pictures.colours(labels) if rgb is None else pictures.overlay(rgb, labels))
    ax.set_title(title)
    ax.set_axis_off()


@public
def overlay(
    result: Segmentation | SegmentationFit, image: int = 0, ax: Axes | None = None
) -> Figure:
    """A result's segments, or a fit's regions or categories, on the image.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> figure = dpyseg.plots.overlay(dpyseg.segment(skimage.data.coffee()))
    """
    _fit_of(result, regions=True)
    figure, (ax,) = _canvas(ax)
    if isinstance(result, Segmentation):
        _show(ax, result.fit.data[0], result.assignments, f"{result.count} segments")
    else:
        ids = result.class_probs()[image].argmax(1)
        kind = "categories" if result.category_probs else "regions"
        _show(ax, result.data[image], ids, f"{len(np.unique(ids))} {kind}")
    return figure


@public
def uncertainty(result: Segmentation, axes: Sequence[Axes] | None = None) -> Figure:
    """The boundary probability and the uncertainty map, side by side.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> figure = dpyseg.plots.uncertainty(dpyseg.segment(skimage.data.coffee()))
    """
    if not isinstance(result, Segmentation):
        raise TypeError("this plot takes what dpyseg.segment returns, or Segmentation(fit)")
    figure, (left, right) = _canvas(axes, 2)
    hidden = result.labels < 0
    for ax, values, title, style in (
        (left, result.boundary_probability, "Chance of a boundary", {"cmap": "gray_r", "vmax": 1}),
        (right, result.uncertainty, "Uncertainty", {"cmap": "magma"}),
    ):
        shown = ax.imshow(np.ma.array(values, mask=hidden), vmin=0, **style)
        figure.colorbar(shown, ax=ax, shrink=0.8)
        ax.set(title=title, xticks=[], yticks=[])
    return figure


@public
def traces(fit: Fit, ax: Axes | None = None) -> Figure:
    """The ELBO at each step of each start, as far as it was run.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> figure = dpyseg.plots.traces(dpyseg.segment(skimage.data.coffee()).fit)
    """
    fit = _fit_of(fit)
    figure, (ax,) = _canvas(ax)
    for number, (_, history) in enumerate(fit.other_starts):
        ax.plot(history, color="0.6", label="other starts" if number == 0 else None)
    ax.plot(fit.history, color="C0", label="winner")
    ax.set(xlabel="Step", ylabel="ELBO (nats)")
    ax.legend()
    return figure


@public
def layers(
    fit: SegmentationFit, count: int = 4, image: int = 0, axes: Sequence[Axes] | None = None
) -> Figure:
    """The first layers' means. A layer claims the blue part, which lies under its threshold.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> figure = dpyseg.plots.layers(dpyseg.segment(skimage.data.coffee()).fit, count=3)
    """
    fit = _fit_of(fit)
    images = fitted_structure(fit).images
    if not images or images[image].layers is None:
        raise ValueError("this model has no layers")
    own, scene, drawn = images[image], fit.data[image], replays(fit, 30, 0)
    assert own.sticks and own.layers
    thresholds = np.mean([each.sites[own.sticks.name].value.cpu().numpy() for each in drawn], 0)
    fields = [each.sites[own.layers.name].value for each in drawn]
    if type(own.labels.prior) is FirstLayer:  # under a hyperprior, each draw has its own basis
        bases = [each.sites[own.labels.name].prior.basis for each in drawn]
        fields = [weights @ basis.loadings.T for weights, basis in zip(fields, bases, strict=True)]
    values = np.mean([field.cpu().numpy() for field in fields], 0)
    figure, flat = _canvas(axes, min(count, len(thresholds)), (3.2, 2.6))
    for depth, (ax, threshold, layer) in enumerate(zip(flat, thresholds, values, strict=False)):
        field = scene.graph.spread(layer, np.nan)
        shown = ax.imshow(field, cmap="RdBu_r", vmin=threshold - 2, vmax=threshold + 2)
        if layer.min() < threshold < layer.max() and min(field.shape) > 1:
            ax.contour(field, [threshold], colors="k", linewidths=0.8, linestyles="solid")
        figure.colorbar(shown, ax=ax, shrink=0.6).ax.axhline(threshold, color="k")
        ax.set(title=f"Layer {depth}, threshold {threshold:.1f}", xticks=[], yticks=[])
    return figure


@public
def sticks(fit: SegmentationFit, image: int = 0, ax: Axes | None = None) -> Figure:
    """The regions' shares by rank, against the prior's mean stick weights and their power law.

    Settings that have a hyperprior are averaged over their posterior.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> figure = dpyseg.plots.sticks(dpyseg.segment(skimage.data.coffee()).fit)
    """
    fit = _fit_of(fit)
    prior = getattr(fit.declared, "sticks", None)
    if prior is None:
        raise ValueError("this plot needs a declared model, such as DPY()")
    figure, (ax,) = _canvas(ax)
    structure = fitted_structure(fit)
    site = structure.images[image].sticks
    shares = np.sort(np.bincount(fit.assignments[image], fit.data[image].graph.areas))[::-1]
    shares = shares[shares > 0] / shares.sum()
    ax.loglog(np.arange(1, len(shares) + 1), shares, "o", label="fitted regions")
    if site is not None:
        drawn = replays(fit, 100, 0) if structure.hyperparameters else [structure]
        priors = [each.sites[site.name].prior for each in drawn]
        betas = [getattr(prior, "sticks", prior) for prior in priors]
        a = np.array([beta.concentration1.tolist() for beta in betas])
        b = np.array([beta.concentration0.tolist() for beta in betas])
        weights = (a / b * np.cumprod(b / (a + b), 1)).mean(0)
        ranks = np.arange(1, len(weights) + 1)
        ax.loglog(ranks, weights, label="prior mean")
        if (discount := 1 - a[:, 0].mean()) > 0:
            power, tail = 1 / discount, ranks[len(ranks) // 6 :]
            law = weights[-1] * (tail / ranks[-1]) ** -power
            ax.loglog(
                tail[law <= 1], law[law <= 1], "k:", label=f"power law, exponent −{power:.1f}"
            )
    ax.set(xlabel="Rank", ylabel="Share of the image")
    ax.legend()
    return figure


@public
def appearance(
    fit: SegmentationFit, histogram: str | None = None, ax: Axes | None = None
) -> Figure:
    """The words of each category in use or, without categories, of the first image's regions.

    Given the name of values, it shows their means and standard deviations. Counts other than
    colours are shown as means if the likelihood describes their totals, as `Poisson` does. The
    default is ``"colour"`` or, in data without that, the first name.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> figure = dpyseg.plots.appearance(dpyseg.segment(skimage.data.coffee()).fit, "texture")
    """
    fit = _fit_of(fit, regions=True)
    if histogram is None:
        names = list(fit.data[0].measurements)
        histogram = "colour" if "colour" in names else names[0]
    check_request(fit.data, 1, histogram)
    figure, (ax,) = _canvas(ax, size=(7, 3.4))
    pairs = list(zip(fit.class_probs(), fit.data, strict=True))[: None if fit.category_probs else 1]
    probs = np.concatenate([p[visible_rows(scene)] for p, scene in pairs]).astype(float)
    rows = np.concatenate(
        [s.measurements[histogram].cpu().numpy()[visible_rows(s)] for _, s in pairs]
    )
    used, kind = np.unique(probs.argmax(1)), "Category" if fit.category_probs else "Region"
    if histogram in fit.data[0].values:
        _show_values(ax, rows, probs, used)
        ax.set(xlabel=f"Column of {histogram}", ylabel="Mean and standard deviation")
        ax.legend(title=kind, ncols=1 + len(used) // 9, loc="upper left", bbox_to_anchor=(1, 1))
        return figure
    words = probs[:, used].T @ rows
    means = words / probs[:, used].sum(0)[:, None]
    words /= words.sum(1, keepdims=True).clip(min=1e-9)
    vocabulary = fit.data.vocabulary
    feature = vocabulary and next((f for f in vocabulary.features if f.name == histogram), None)
    if vocabulary and type(feature) is Colour:
        lab = vocabulary.centres[histogram] / [feature.lightness, 1, 1]
        order = np.argsort(lab[:, 0])
        widths = words[:, order].T
        lefts = widths.cumsum(0) - widths
        for column, left, colour in zip(widths, lefts, lab2rgb(lab[order]), strict=True):
            ax.barh(np.arange(len(used)), column, left=left, color=colour)
        ax.set(xlabel="Share of the pixels", xlim=(0, 1))
        ax.invert_yaxis()
    else:
        structure = fitted_structure(fit)
        sites = (measured_sites(structure, image).get(histogram) for image in structure.images)
        with_totals = any(site is not None and not given_totals(site) for site in sites)
        shown, label = (means, "Mean count") if with_totals else (words, "Probability")
        figure.colorbar(ax.imshow(shown, aspect="auto", cmap="Blues"), ax=ax, label=label)
        ax.locator_params("x", integer=True, min_n_ticks=1)
        ax.set_xlabel(f"Word of {histogram}")
    ax.set_yticks(np.arange(len(used)), used)
    ax.set_ylabel(kind)
    return figure


def _show_values(ax: Axes, rows: np.ndarray, probs: np.ndarray, used: np.ndarray) -> None:
    """Each class in use has the colour that it has in `overlay`."""
    shifts = np.linspace(-0.2, 0.2, len(used) + 2)[1:-1]
    for label, shift, colour in zip(used, shifts, pictures.colours(used) / 255, strict=True):
        mean = np.average(rows, 0, probs[:, label])
        spread = np.sqrt(np.average((rows - mean) ** 2, 0, probs[:, label]))
        places = np.arange(len(mean)) + shift
        ax.errorbar(places, mean, spread, fmt="o-", ms=4, lw=1, color=colour, label=str(label))
    ax.locator_params("x", integer=True, min_n_ticks=1)


@public
def prior_draws(
    model: Model, data: Data, count: int = 4, seed: int = 0, axes: Sequence[Axes] | None = None
) -> Figure:
    """Partitions of the first image's superpixels, drawn from the model's prior.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> data = dpyseg.preprocess(skimage.data.coffee())
    >>> figure = dpyseg.plots.prior_draws(dpyseg.models.DPY(), data)
    """
    figure, flat = _canvas(axes, count, (2.6, 2))
    prefix, scene = next(prefixed(data))
    for number, ax in enumerate(flat):
        labels = model.simulate(data, seed + number).latents[prefix + "labels"].cpu().numpy()
        _show(ax, scene, labels, "", on_pixels=False)
    return figure


@public
def comparison(table: Comparison, ax: Axes | None = None) -> Figure:
    """The ranked scores, with their spread over seeds or else their Monte Carlo error.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> table = dpyseg.compare({"default": dpyseg.segment(skimage.data.coffee()).fit})
    >>> figure = dpyseg.plots.comparison(table)
    """
    figure, (ax,) = _canvas(ax, size=(6, 0.9 + 0.4 * len(table) + 0.12 * len(table.legend())))
    held_out = table[0].held_out is not None
    scores = [row.held_out if row.held_out is not None else row.elbo for row in table.rows]
    errors = [row.spread or (0 if held_out else row.error) for row in table.rows]
    ax.errorbar(scores, range(len(table)), xerr=errors, fmt="o")
    doubts = {NOISE, BIAS, UNRANKED}
    names = [r.name + r.marks + f" ({r.verdict})" * (r.verdict in doubts) for r in table.rows]
    ax.set_yticks(range(len(table)), names, parse_math=False)
    ax.set_xlabel(f"Nats per held-out {table.unit}" if held_out else "ELBO (nats)")
    ax.set_ylim(len(table) - 0.5, -0.5)
    ax.set_title("\n".join(table.legend()), loc="right", fontsize="x-small")
    ax.grid(axis="y", alpha=0.3)
    return figure


def study(
    result: Study,
    measures: str | Sequence[str] | None = None,
    baseline: str | None = None,
    axes: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """By each measure, how far each variant is from the best or a `baseline`, and how surely.

    ELBOs that do not compare get a panel for each set that does.

    Examples
    --------
    >>> import dpyseg, pandas as pd
    >>> fits = pd.DataFrame({"variant": [*"aaabbb"], "image": [*"xyzxyz"], "seed": 0})
    >>> fits["covering"] = [0.6, 0.7, 0.5, 0.5, 0.7, 0.6]
    >>> figure = dpyseg.plots.study(dpyseg.Study(fits))
    """
    names = [measures] if isinstance(measures, str) else measures
    if not (shown := study_report.panels(result, baseline, names)):
        raise ValueError("this study has no two variants that those measures can compare")
    if axes is None:
        axes = study_report.lay_out(plt.figure(layout="constrained"), shown)
    figure, flat = _canvas(axes)
    if len(flat) != len(shown):
        raise ValueError(f"this plot needs {len(shown)} axes, not {len(flat)}")
    study_report.draw(shown, flat)
    return figure


@public
def topics(extractor: Extractor, layer: int = 0, count: int = 32, ax: Axes | None = None) -> Figure:
    """A layer's most used topics, each as strokes along the edges that it expects.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> extractor = dpyseg.learn_features(skimage.data.camera(), topics=(8, 4), documents=200)
    >>> figure = dpyseg.plots.topics(extractor, layer=1)
    """
    check_layer(extractor, layer)
    chosen = extractor.layers[layer].sum(1).argsort(descending=True)[:count]
    tiles = glyphs(extractor.sift, extractor.layers[: layer + 1], chosen)
    columns = min(len(tiles), 8)
    grid, gap = (-(-len(tiles) // columns), columns), tiles.shape[1] // 16
    figure, (ax,) = _canvas(ax, size=(0.75 * columns + 0.2, 0.75 * grid[0] + 0.4))
    ax.imshow(montage(tiles, np.nan, grid_shape=grid, padding_width=gap), "gray", vmin=0, vmax=1)
    ax.set_title(f"Layer {layer}: {len(tiles)} of {extractor.sizes[layer]} topics")
    ax.set_axis_off()
    return figure
