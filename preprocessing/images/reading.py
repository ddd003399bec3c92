"""The one place where files, arrays, tensors and PIL images become pixels."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from dpyseg.preprocessing.images.assembly import Assembly, Values
from dpyseg.preprocessing.images.bands import Bands
from dpyseg.preprocessing.images.display import FalseColours, OwnColours
from dpyseg.preprocessing.images.levels import between, extremes, opaque_value, unpremultiplied
from dpyseg.preprocessing.images.nodata import NoData
from dpyseg.preprocessing.images.raster import ImageError as ImageError
from dpyseg.preprocessing.images.raster import common_mask, errors_named
from dpyseg.preprocessing.images.stores import cut, strips

NOTHING_LEFT = "every pixel is transparent or masked"


@dataclass(frozen=True, eq=False)
class Pixels:
    """An image that has been read."""

    rgb: np.ndarray  #: (H, W, 3) uint8, upright, and white outside the mask
    mask: np.ndarray | None  #: (H, W), False where there is nothing to segment
    name: str
    #: (H, W, B): the measurements in their own type, without alpha, and unspecified outside the
    #: mask. A band that is missing everywhere is 0. None if `rgb` says everything.
    samples: np.ndarray | None = None
    spectral: bool = False  #: it is neither grey nor colour, so `rgb` only shows it
    band_names: tuple[str, ...] = ()  #: from the file, or else their numbers in it
    odd_alpha: bool = False  #: its alpha varies from pixel to pixel as a measurement would

    @property
    def measured(self) -> bool:
        """Whether its bands say more than colours can: it is spectral, or one deep band."""
        return self.spectral or (self.samples is not None and self.samples.shape[2] == 1)


ImageSource = str | os.PathLike | np.ndarray | Image.Image | Tensor | Bands | Pixels


class Calibration(NamedTuple):
    """What is inferred from an image's values, and must be the same for all its windows."""

    rules: tuple[NoData, ...]
    opaque: float | None  #: the greatest alpha, if it matters
    display: OwnColours | FalseColours


def name_of(source: ImageSource) -> str:
    """How messages refer to an image."""
    if isinstance(source, Pixels):
        return source.name
    if isinstance(source, Bands):
        return str(source)
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "image"


def read_image(source: ImageSource) -> np.ndarray:
    """Return an upright (H, W, 3) uint8 image. Transparent pixels are shown over white.

    Of an image that is neither grey nor colour, this is the picture that overlays show.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> dpyseg.preprocessing.read_image(skimage.data.camera() / 255).shape
    (512, 512, 3)
    """
    return read_pixels(source).rgb


def read_pixels(source: ImageSource, mask: np.ndarray | Tensor | None = None) -> Pixels:
    """Read an image. Pixels that are transparent, nodata or False in `mask` are left out."""
    if isinstance(source, Pixels):
        return source if mask is None else _masked(source, mask)
    assembly = open_assembly(source)
    with errors_named(name := name_of(source)):
        rows, columns = map(np.arange, assembly.shape)
        found = read_part(assembly, name, rows, columns, checked_mask(mask, assembly.shape))
        if found is None:
            raise ImageError(NOTHING_LEFT)
        return found[0]


def open_assembly(source: ImageSource) -> Assembly:
    if not isinstance(source, ImageSource) or isinstance(source, Pixels):
        advice = ". For files that are one scene, give dpyseg.Bands(files)"
        raise TypeError(
            f"expected one path, array, tensor or PIL image, not {type(source)}"
            + advice * isinstance(source, list | tuple)
        )
    with errors_named(name_of(source)):
        if isinstance(source, Bands):
            return Assembly.open(source, trust_layout=True)
        if (whole := Bands(source)).is_stack:
            raise ImageError(
                "it is a folder: if its files are one scene, give dpyseg.Bands(folder)"
            )
        return Assembly.open(whole, trust_layout=False)


def checked_mask(given: np.ndarray | Tensor | None, shape: tuple[int, ...]) -> np.ndarray | None:
    if given is None:
        return None
    mask = np.asarray(given.cpu() if isinstance(given, Tensor) else given) != 0
    if mask.shape != shape:
        raise ImageError(f"mask must have the shape {shape}, not {mask.shape}")
    return mask


def read_part(
    assembly: Assembly,
    name: str,
    rows: np.ndarray,
    columns: np.ndarray,
    given: np.ndarray | None,
    calibration: Calibration | None = None,
) -> tuple[Pixels, Calibration] | None:
    """The pixels at some rows and columns, or None if they or the whole `given` mask hide them all.

    Without a calibration, one is inferred from these pixels.
    """
    values = assembly.read(rows, columns, calibration.rules if calibration else None)
    mask = common_mask(values.mask, None if given is None else cut(given, rows, columns))
    if mask is not None and not mask.any():
        return None
    bands, alpha, header = values.bands, values.alpha, assembly.parts[0].store.header
    opaque = calibration.opaque if calibration else None
    if alpha is not None and (header.premultiplied or not assembly.spectral):
        opaque = opaque or opaque_value(alpha, mask)
        bands = unpremultiplied(bands, alpha, opaque) if header.premultiplied else bands
    if bands.dtype.kind == "f" and not assembly.spectral and (calibration or assembly.shown):
        extremes(bands if mask is None else bands[mask])  # refuses NaN, as inferring a range does
    calibration = calibration or Calibration(
        values.rules, opaque, _display(assembly, values._replace(bands=bands, mask=mask))
    )
    opacity = None
    if alpha is not None and opaque and not assembly.spectral:
        opacity = between(alpha, 0, opaque)[..., 0]
    rgb = over_white(calibration.display(bands), mask, opacity)
    samples = None
    if assembly.spectral or assembly.shown or bands.dtype != np.uint8:
        samples = _as_stored(bands[..., : len(assembly.names)], assembly.gains)
    odd = alpha is not None and _is_graded(alpha[::3, ::3])
    return Pixels(rgb, mask, name, samples, assembly.spectral, assembly.names, odd), calibration


def _is_graded(alpha: np.ndarray) -> bool:
    """Real alpha is mostly clear or opaque."""
    return bool(((alpha > 0) & (alpha < alpha.max())).mean() > 0.4)


def over_white(
    rgb: np.ndarray, mask: np.ndarray | None, opacity: np.ndarray | None = None
) -> np.ndarray:
    if mask is None and opacity is None:
        return rgb
    cover = (np.uint8(255) if opacity is None else opacity) * (True if mask is None else mask)
    white = Image.new("RGB", (rgb.shape[1], rgb.shape[0]), "white")
    white.paste(Image.fromarray(rgb), mask=Image.fromarray(cover))
    return np.asarray(white)


def _display(assembly: Assembly, values: Values) -> OwnColours | FalseColours:
    if assembly.shown:
        return FalseColours.of_bands(values.bands, values.mask, assembly.shown)
    if assembly.own_colours:
        inverted = assembly.parts[0].store.header.inverted
        return OwnColours.of(values.bands, values.mask, assembly.own_colours, inverted)
    return FalseColours.of_components(values.bands, values.mask)


def _as_stored(samples: np.ndarray, gains: np.ndarray) -> np.ndarray:
    if (gains == 1).all():
        return samples
    stored = np.empty_like(samples)
    for rows in strips(samples):
        stored[rows] = np.where(gains == 1, samples[rows], np.rint(samples[rows] / gains))
    return stored


def _masked(pixels: Pixels, given: np.ndarray | Tensor) -> Pixels:
    with errors_named(pixels.name):
        mask = common_mask(pixels.mask, checked_mask(given, pixels.rgb.shape[:2]))
        if mask is not None and not mask.any():
            raise ImageError(NOTHING_LEFT)
    return replace(pixels, rgb=over_white(pixels.rgb, mask), mask=mask)
