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
from dpyseg.models import Model
from dpyseg.models.base import MAX_TRUNCATION
from dpyseg.models.isolation import serial_blas, single_threaded
from dpyseg.preprocessing import Data, Picture
from dpyseg.preprocessing.checks import check_device
from dpyseg.preprocessing.images.reading import Pixels
from dpyseg.preprocessing.marks import Marks
from dpyseg.preprocessing.pipeline import counted
from dpyseg.preprocessing.vocabulary import MOST_WORKING

GROWTH = 3  # the factor on a truncation that has run out


def segment_whole(
    pixels: Pixels,
    preset: Preset,
    marks: Marks | None = None,
    exhaustive: bool = False,
    pretrained: bool | str = False,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Segmentation:
    """As `segment`, at a working size of at most `MOST_WORKING`."""
    size = min(preset.working_size or MOST_WORKING, MOST_WORKING)
    with serial_blas():
        picture = Picture.read(pixels, size)
        data = counted(
            [picture], preset.superpixels, preset.features, pretrained, seed, marks, size
        )
    marking = Marking.of(marks, data[0].graph, exhaustive) if marks else None
    data = data.to(check_device(device)) if device else data
    with single_threaded():  # one image's matrices are too small to gain from threads
        fit = _with_enough_layers(preset.model, data, marking, Options(seed=seed))
    for note in fit.notes:
        warnings.warn(note, FitWarning, stacklevel=3)
    return Segmentation(fit, pixels.rgb, marking, picture, pixels, preset.smallest)


def _with_enough_layers(
    model: Model, data: Data, marking: Marking | None, options: Options
) -> SegmentationFit:
    """Fit again with more layers while all are in use. Fewer than the default are a choice."""
    while True:
        declared = marking.declared(model) if marking else model
        fit = SegmentationFit.solve(declared, data, options)
        if (
            len(np.unique(fit.assignments[0])) < declared.truncation
            or not Model.truncation <= model.truncation < MAX_TRUNCATION
            or (marking and marking.exhaustive)
        ):
            return fit
        model = replace(model, truncation=min(GROWTH * model.truncation, MAX_TRUNCATION))
