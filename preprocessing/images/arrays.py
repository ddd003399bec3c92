"""Arrays, tensors and decoded files as stores."""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from dpyseg.preprocessing.images.raster import ImageError, Raster
from dpyseg.preprocessing.images.stores import Header, cut


def has_bands_last(shape: tuple[int, ...]) -> bool:
    """Whether three axes look like (H, W, B): the last is the shortest, or the odd one out."""
    height, width, bands = shape
    is_odd = 2 * abs(math.log(height / width)) < abs(math.log(width / bands))
    return bands < min(height, width) or is_odd


def _header_of(samples: np.ndarray) -> Header:
    height, width, count = samples.shape
    return Header((height, width), count, count in (3, 4), (count - 1,) * (count in (2, 4)))


@dataclass(frozen=True, eq=False)
class ArrayStore:
    """A user's array, of which only the parts that are read are copied."""

    samples: np.ndarray  #: (H, W, B), perhaps masked or mapped from a file

    @classmethod
    def of(cls, given: np.ndarray | Tensor, trust_layout: bool) -> ArrayStore:
        """Without `trust_layout`, a shape that suggests another order of the axes is refused."""
        shape = tuple(given.shape)
        if len(shape) not in (2, 3) or 0 in shape:
            layout = "(bands, H, W)" if isinstance(given, Tensor) else "(H, W, bands)"
            advice = ". Of a time series or a volume, give one image" * (len(shape) > 3)
            raise ImageError(f"expected shape (H, W) or {layout}, not {shape}{advice}")
        is_doubtful = len(shape) == 3 and shape[2] > 4 and not trust_layout
        if isinstance(given, Tensor):
            if is_doubtful and shape[0] > 4 and not has_bands_last(shape[::-1]):
                raise ImageError(
                    f"the shape {shape} is ambiguous: a tensor has its bands first, and this may "
                    "have them last. Give tensor.permute(2, 0, 1), or dpyseg.Bands(tensor) if it "
                    "is (bands, H, W)"
                )
            given = _as_array(given)
        elif is_doubtful and not has_bands_last(shape):
            raise ImageError(
                f"the shape {shape} is ambiguous: an array has its bands last, and this may have "
                "them first, or be a stack of images. Give np.moveaxis(array, 0, -1), or "
                "dpyseg.Bands(array) if it is (H, W, bands)"
            )
        if given.dtype.kind not in "buif":
            raise ImageError(f"pixels must be numbers, not {given.dtype}")
        return cls(np.atleast_3d(given if np.ma.isMaskedArray(given) else np.asarray(given)))

    @property
    def header(self) -> Header:
        return _header_of(self.samples)

    def read(self, rows: np.ndarray, columns: np.ndarray, bands: np.ndarray) -> Raster:
        # A copy, because the caller may change theirs while a result still needs it.
        return Raster(cut(self.samples, rows, columns, bands).copy("K"))

    def __reduce__(self) -> tuple[Any, ...]:
        """A mapped array travels as its place in its file, where pickle would copy its values."""
        own = root = self.samples
        while isinstance(root.base, np.ndarray):
            root = root.base
        is_mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
        mapped: Any = root
        if not is_mapped or mapped.mode == "c" or not mapped.filename or np.ma.isMaskedArray(own):
            return ArrayStore, (own,)
        start = mapped.offset + own.ctypes.data - root.ctypes.data
        return _mapped, (mapped.filename, own.shape, own.dtype, start, own.strides)


def _mapped(
    file: str, shape: tuple[int, ...], dtype: np.dtype, start: int, strides: tuple[int, ...]
) -> ArrayStore:
    return ArrayStore(np.ndarray(shape, dtype, np.memmap(file, mode="r"), start, strides))


def _as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
    # One that ends in 1 to 4 can only have been made from an array.
    has_bands_first = tensor.ndim == 3 and not tensor.shape[2] <= 4 < len(tensor)
    return (tensor.permute(1, 2, 0) if has_bands_first else tensor).numpy()


class DecodedStore:
    """An image that can only be decoded whole. Given a way to do that again, it is pickled
    without its values."""

    def __init__(self, raster: Raster, decode: Callable[[], Raster] | None = None) -> None:
        self._raster: Raster | None = _without_repeats(raster)
        self._decode = decode
        self.header = replace(
            _header_of(self._raster.samples), premultiplied=raster.premultiplied, gain=raster.gain
        )

    def read(self, rows: np.ndarray, columns: np.ndarray, bands: np.ndarray) -> Raster:
        if self._raster is None:
            assert self._decode
            self._raster = _without_repeats(self._decode())
        samples, known = self._raster.samples, self._raster.known
        known = None if known is None else cut(known, rows, columns)
        return Raster(cut(samples, rows, columns, bands), known)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_raster": None} if self._decode else {})


def _without_repeats(raster: Raster) -> Raster:
    return replace(raster, samples=raster.samples[..., 2:]) if raster.is_grey else raster
