"""Segmenting an image, or a tile of one, in a single fit."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from dpyseg.api.marking import Marking
from dpyseg.api.presets import Preset
from dpyseg.api.segmentation import Segmentation
from dpyseg.api.segmentation_fit import SegmentationFit
from dpyseg.inference.options import Options
from dpyseg.inference.record import FitWarning
from dpyseg.inference.search.starts import best_start
from dpyseg.models import Model
from dpyseg.models.base import MAX_TRUNCATION
from dpyseg.models.isolation import isolated, serial_blas, single_threaded
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import Data, Picture
from dpyseg.preprocessing.checks import check_device
from dpyseg.preprocessing.images.reading import Pixels
from dpyseg.preprocessing.marks import Marks
from dpyseg.preprocessing.pipeline import counted

#: Superpixels times layers, up to which a truncation grows. Beyond that, like things share a layer.
MOST_WORK = 100_000
SPARE_LAYERS = 2
ODD_ALPHA = (
    "its last band was taken for alpha, and does not look like it: if that is a measurement, such "
    'as infrared, give --bands all or Bands(image, use="all")'
)


def segment_whole(
    pixels: Pixels,
    preset: Preset,
    marks: Marks | None = None,
    exhaustive: bool = False,
    pretrained: bool | str = False,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Segmentation:
    """As `segment`, without tiles."""
    size = preset.whole_size
    with serial_blas():
        picture = Picture.read(pixels, size)
        data = counted(
            [picture], preset.superpixels, preset.features, pretrained, seed, marks, size
        )
    _check_suited(preset.model, data)
    marking = Marking.of(marks, data[0].graph, exhaustive) if marks else None
    data = data.to(check_device(device)) if device else data
    with single_threaded():  # one image's matrices are too small to gain from threads
        fit = _with_enough_layers(preset, data, marking, seed)
    fit.notes.extend([ODD_ALPHA] * pixels.odd_alpha)
    for note in fit.notes:
        warnings.warn(note, FitWarning, stacklevel=3)
    return Segmentation(fit, pixels.rgb, marking, picture, pixels, preset.smallest)


def _check_suited(model: Model, data: Data) -> None:
    try:
        if isinstance(model, Model):
            model.observed(data)
    except ValueError as error:
        raise ValueError(f"{error}: the model must suit the preset") from None


def _with_enough_layers(
    preset: Preset, data: Data, marking: Marking | None, seed: int
) -> SegmentationFit:
    """The truncation grows if the image needs that. One below the default is taken for a choice."""
    model = marking.declared(preset.model) if marking else preset.model
    options = Options(tolerance=preset.tolerance, seed=seed)
    if not isinstance(model, Model):  # a program of the user's
        return SegmentationFit.solve(model, data, options)
    grows = preset.model.truncation >= Model.truncation and not (marking and marking.exhaustive)
    options = replace(options, shared_layers=grows)
    most = max(model.truncation, min(MOST_WORK // data.size, MAX_TRUNCATION) * grows)
    fit = SegmentationFit.solve(model, data, options) if preset.race else None
    if not fit or len(np.unique(fit.assignments[0])) == model.truncation < most:
        with isolated(seed):
            image = structure_of(replace(model, truncation=most), data).images[0]
            start = best_start(image, data[0].graph, np.random.default_rng(seed))
        layers = min(max(int(start.max()) + 1 + SPARE_LAYERS, model.truncation), most)
        options = replace(options, init=start)
        fit = SegmentationFit.solve(replace(model, truncation=layers), data, options)
    return fit
