"""The two-dimensional pixels of an image layer, and where they lie in napari's world."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from napari.components import Dims
from napari.layers import Image

MOST_PIXELS = 4096**2  # of a pyramid's level, since the marks and the results are held whole


def level_of(image: Image) -> int:
    """The finest level that is small enough, or else the coarsest. A plain image has only 0."""
    sizes = [math.prod(shape[-2:]) for shape in image.level_shapes]
    return next((n for n, size in enumerate(sizes) if size <= MOST_PIXELS), len(sizes) - 1)


def shape_of(image: Image) -> tuple[int, int]:
    rows, columns = image.level_shapes[level_of(image)][-2:]
    return int(rows), int(columns)


def pixels_of(image: Image) -> Any:
    """A lazy array stays lazy."""
    return image.data[level_of(image)] if image.multiscale else image.data


def placement_of(image: Image, leading: Sequence[int] = ()) -> dict[str, Any]:
    """The properties that lay a layer over `pixels_of`, or over the slice of them at `leading`."""
    steps = np.asarray(image.downsample_factors[level_of(image)][-2:], float)
    first = (steps - 1) / 2  # a coarse pixel's centre is amid those of the fine ones that it covers
    origin, *ends = (
        np.asarray(image.data_to_world([*leading, *point]))[-2:]
        for point in (first, *(first + np.diag(steps)))
    )
    axes = (ends - origin).T
    # The brush and the points take their size from `scale`, so that is kept out of `affine`.
    scale, affine = np.linalg.norm(axes, axis=0), np.eye(3)
    affine[:2, :2] = axes / scale
    translate = np.linalg.solve(affine[:2, :2], origin)
    return {"scale": scale, "translate": translate, "affine": affine, "units": image.units[-2:]}


def slice_in_view(stack: Image, dims: Dims) -> Image:
    """A new layer, with the slice of a stack that the sliders have chosen."""
    if sorted(dims.displayed) != [dims.ndim - 2, dims.ndim - 1]:
        raise ValueError("show the stack's last two axes, in 2D, to copy a slice")
    index = np.rint(stack.world_to_data(dims.point)[:-2]).astype(int)
    if not ((index >= 0) & (index < stack.level_shapes[0][:-2])).all():
        raise ValueError(f"no slice of {stack.name} is in view: move the sliders to one")
    in_level = (index / stack.downsample_factors[level_of(stack)][:-2]).astype(int)
    return Image(
        np.array(pixels_of(stack)[*in_level.tolist()]),
        name=f"{stack.name} slice {', '.join(map(str, index))}",
        rgb=stack.rgb,
        colormap=stack.colormap,
        contrast_limits=stack.contrast_limits,
        **placement_of(stack, index.tolist()),
    )
