"""Segmentations at several levels of detail, in which finer segments lie within coarser ones.

Separate fits at two values of `detail` cross each other's borders. So the levels are found
outwards from a fit's own. Each is the partition that the collapsed ELBO of the model at that detail
likes best, among those that only merge, or only split, the segments of the level before it.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from numbers import Real

import numpy as np
import torch
from pyro import poutine
from scipy.ndimage import find_objects

from dpyseg.inference.record import Fit
from dpyseg.inference.search.collapsed import Collapsed
from dpyseg.inference.search.partitions import Partitions
from dpyseg.inference.segments import fitted_structure, without_specks
from dpyseg.models import Model
from dpyseg.models.base import REDECLARE
from dpyseg.models.isolation import isolated, single_threaded
from dpyseg.models.tracing.structure import ImageStructure
from dpyseg.preprocessing import NO_SEGMENT, Data, Graph, Scene
from dpyseg.preprocessing.checks import check_positive
from dpyseg.preprocessing.exclusion import public
from dpyseg.preprocessing.images.enlarging import CRUMB, absorb_crumbs
from dpyseg.preprocessing.superpixels.merging import by_area, connected_segments

MOST_LEVELS = 32


@public
def nested_levels(
    fit: Fit,
    assignments: np.ndarray,
    labels: np.ndarray,
    rgb: np.ndarray | None,
    details: Iterable[float],
    smallest: float = 0.0,
) -> np.ndarray:
    """(L, H, W): the labels at each of the `details`, in the order given.

    The level at the fit's own detail is `labels`, and the others nest with it whether or not it is
    asked for. Their segments are numbered from 0, the largest first. An id of `labels` that is in
    several pieces stays one segment at coarser levels.

    Parameters
    ----------
    fit, assignments
        The fit of an image, and the (N,) segment of each of its superpixels.
    labels, rgb
        Those segments at the input's size, and the input's pixels.
    smallest
        The least share of the image that a finer level's segment may have.
    """
    details = checked_details(fit.declared, details)
    own, scene = poutine.unwrap(fit.declared).detail, fit.data[0]  # type: ignore[attr-defined]
    levels = np.empty((len(details), *labels.shape), np.int32)
    levels[np.equal(details, own)] = labels
    coarser = sorted({detail for detail in details if detail < own}, reverse=True)
    finer = sorted({detail for detail in details if detail > own})
    for outwards, step, painted in (
        (coarser, _merged, _paint_merged),
        (finer, partial(_split, smallest), _paint_split),
    ):
        segments, pixels = assignments, labels
        for detail in outwards:
            with isolated(), torch.no_grad(), single_threaded():
                rng = np.random.default_rng(fit.options.seed)
                found = step(_image_at(fit, detail), scene.graph, segments, rng)
            segments, pixels = found, painted(scene, found, segments, pixels, rgb)
            levels[np.equal(details, detail)] = pixels
    return levels


def checked_details(model: object, details: Iterable[float]) -> list[float]:
    """Refuse levels that cannot be made. This needs no fit."""
    declared = poutine.unwrap(model)  # type: ignore[arg-type]
    if not isinstance(declared, Model) or declared.detail is None:
        raise ValueError("levels need a model that has a detail, such as DPY(detail=0.7)")
    if isinstance(details, Real | str):
        raise TypeError(f"details must be a list such as [0.2, 3], not {details!r}")
    given = list(details)
    if not 0 < len(given) <= MOST_LEVELS:
        raise ValueError(f"there must be from 1 to {MOST_LEVELS} levels, not {len(given)}")
    for detail in given:
        check_positive("the detail of a level", detail)
    # By way of its digits, a float32 of 0.7 is still the model's own 0.7.
    return [float(str(x) if isinstance(x, np.floating) else x) for x in given]


def _image_at(fit: Fit, detail: float) -> ImageStructure:
    """The fit's first image under its model at another detail, with what it has learned."""

    def model(data: Data) -> object:
        token = REDECLARE.set(lambda declared: replace(declared, detail=detail))
        try:
            return fit.model(data)
        finally:
            REDECLARE.reset(token)

    if not (images := fitted_structure(fit, model).images):
        raise ValueError("levels need a model that is assembled from dpyseg's parts")
    return images[0]


def _merged(
    image: ImageStructure, graph: Graph, segments: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(N,): the best partition that keeps each of the segments whole."""
    whole = np.unique(segments, return_inverse=True)[1]
    search = Partitions.of_cells(Collapsed.of(image, graph), whole)
    return by_area(search.best(1, rng)[0], graph.areas)


def _split(
    smallest: float,
    image: ImageStructure,
    graph: Graph,
    segments: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """(N,): the best partition that keeps every border of the segments.

    Every such partition pays the same for those borders, so the search leaves them out.
    """
    regions = Collapsed.of(image, graph)
    inner = np.equal(*segments[regions.ends])
    bonds, slopes = regions.bonds[inner], regions.slopes[inner]
    regions = replace(regions, ends=regions.ends[:, inner], bonds=bonds, slopes=slopes)
    found = Partitions.of_cells(regions, regions.cells()).best(1, rng)[0]
    found = without_specks(regions.partitioned(found[None]), graph.areas)[0]
    inner = np.equal(*segments[graph.edges.T])
    lengths, contours = graph.lengths[inner], graph.contours[inner]
    graph = replace(graph, edges=graph.edges[inner], lengths=lengths, contours=contours)
    return connected_segments(graph, found, smallest)


def _owners(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """For each id of `inner`, and last for `NO_SEGMENT`, the id of `outer` that it lies in."""
    owners = np.full(int(inner.max()) + 2, NO_SEGMENT, np.int32)
    owners[inner] = outer
    return owners


def _paint_merged(
    scene: Scene, merged: np.ndarray, parts: np.ndarray, pixels: np.ndarray, rgb: object
) -> np.ndarray:
    return _owners(parts, merged)[pixels]


def _paint_split(
    scene: Scene, parts: np.ndarray, wholes: np.ndarray, pixels: np.ndarray, rgb: np.ndarray | None
) -> np.ndarray:
    """(H, W): the `parts` at the input's size, within the `pixels` of the `wholes`.

    Enlarging moves each border a little, and does not move it alike at two levels. The coarser
    level decides, and a part grows into what its whole has gained.
    """
    labels, owners = scene.paint(parts, rgb).astype(np.int32, copy=False), _owners(parts, wholes)
    strays = np.flatnonzero(owners[labels] != pixels)
    if not len(strays):
        return labels
    (height, width), changed = labels.shape, np.unique(pixels.take(strays))
    changed = np.union1d(changed, owners[labels.take(strays)])
    while True:
        (rows, columns), wanted = np.divmod(strays, width), pixels.take(strays)
        for down, across in ((-1, 0), (1, 0), (0, -1), (0, 1)):
            beside = (rows + down).clip(0, height - 1), (columns + across).clip(0, width - 1)
            joins = (owners[labels[beside]] == wanted) & (pixels[beside] == wanted)
            labels[rows[joins], columns[joins]] = labels[beside][joins]
        if (left := owners[labels.take(strays)] != wanted).all():
            break
        strays = strays[left]
    for whole in np.unique(wanted):  # a piece that a mask has cut off joins the largest part
        labels.put(strays[wanted == whole], np.argmax(owners == whole))
    boxes = find_objects(pixels + 1)
    most = CRUMB * np.prod(scene.spanned_size) / scene.graph.index.size
    for whole in changed:
        if np.count_nonzero(owners == whole) > 1 and (box := boxes[whole]):
            inside = pixels[box] == whole
            absorb_crumbs(window := np.where(inside, labels[box], NO_SEGMENT), most)
            np.copyto(labels[box], window, where=inside)
    return labels
