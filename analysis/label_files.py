"""How label images hold their ids. Reading them, and human segmentations in BSDS's MATLAB files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.TiffImagePlugin import IMAGEDESCRIPTION
from scipy.io import loadmat

from dpyseg.preprocessing.images.decoding import decode_file, open_image
from dpyseg.preprocessing.images.enlarging import NO_SEGMENT
from dpyseg.preprocessing.images.metadata import JPEG_START
from dpyseg.preprocessing.images.raster import ImageError, Raster, errors_named

NO_SEGMENT_IN_16_BITS = NO_SEGMENT % 2**16
#: The text by which a PNG says that its colours are ids, with their highest byte in red.
WIDE_IDS = "dpyseg ids as colours"
MARK = "dpyseg result"  # in the header of each image that dpyseg writes
HDF5_START = b"\x89HDF\r\n"  # MATLAB 7.3 puts 512 bytes of its own before it
NOT_BSDS = "not a BSDS file, with a groundTruth of Segmentations"

#: An id, or the red, green and blue of a colour. The id also stands for that grey among colours.
Label = int | tuple[int, ...]


class Labelling(NamedTuple):
    ids: np.ndarray  #: (H, W)
    labelled: np.ndarray  #: (H, W), False where a pixel is void or has no segment


#: A label file, (H, W) ids or, for several people, (P, H, W) ids or a list of these.
Truth = str | os.PathLike | np.ndarray | Sequence[str | os.PathLike | np.ndarray]


def stored_ids(labels: np.ndarray) -> np.ndarray:
    """As uint16, in which `NO_SEGMENT` is 65535, or as int32 if that would not hold them."""
    least, most = int(labels.min(initial=0)), int(labels.max(initial=0))
    if least < NO_SEGMENT or most >= 2**31:
        raise ValueError(f"ids must lie between -1 and 2**31 - 1, not {least} and {most}")
    fits = most < NO_SEGMENT_IN_16_BITS or labels.dtype == np.uint16
    return labels.astype(np.uint16 if fits else np.int32, copy=False)


def ids_as_colours(ids: np.ndarray) -> np.ndarray:
    """(H, W, 4) uint8 for ids that are too many for a grey PNG. No segment is transparent.

    A program that knows nothing of `WIDE_IDS` still sees one colour for each segment.
    """
    if ids.max() >= 2**24:
        raise ImageError(f"a label PNG holds at most {2**24:,} segments")
    words = (ids.astype(np.uint32) << 8 | 255) * (ids != NO_SEGMENT)
    return words.astype(">u4", order="C")[..., None].view(np.uint8)


def is_own_geotiff(path: Path) -> bool:
    """Whether dpyseg wrote this file, which may have been edited since."""
    with suppress(OSError, ValueError, SyntaxError), open_image(path) as image:
        return getattr(image, "tag_v2", {}).get(IMAGEDESCRIPTION) == MARK
    return False


def read_truth(truth: Truth, void: Sequence[Label] = ()) -> list[Labelling]:
    """Each person's segmentation. In an array or a `.npy` file, `NO_SEGMENT` and NaN are void."""
    if isinstance(truth, list | tuple):
        return [labelling for own in truth for labelling in read_truth(own, void)]
    name = "a truth"
    if isinstance(truth, str | os.PathLike):
        path, name = Path(truth), os.fspath(truth)
        if path.suffix.lower() != ".npy":
            return read_labellings(path, void)
        with errors_named(name):
            truth = np.array(np.lib.format.open_memmap(path, "r"))  # which refuses pickles
    ids = np.asarray(truth)
    if ids.ndim not in (2, 3) or ids.dtype.kind not in "buif":
        raise ValueError(
            f"{name} must be (H, W) or (people, H, W) ids, not {ids.dtype} of shape {ids.shape}"
        )
    people = ids[None] if ids.ndim == 2 else ids
    left_out = [NO_SEGMENT, *(np.ravel(label)[0] for label in void if np.size(label) == 1)]
    return [Labelling(own, ~np.isin(own, left_out) & ~np.isnan(own)) for own in people]


def read_labellings(path: Path, void: Sequence[Label] = ()) -> list[Labelling]:
    """Each person's segmentation in a BSDS `.mat` file, or the one in a label PNG."""
    is_mat = path.suffix.lower() == ".mat"
    with errors_named(str(path)):
        rasters = (
            [Raster(np.atleast_3d(ids)) for ids in _read_mat(path)]
            if is_mat
            else [_read_image(path)]
        )
        shown = None  # the colours of a palette's indices, where a colour is void
        has_one_band = not is_mat and rasters[0].samples.shape[2] == 1
        if has_one_band and any(np.size(label) == 3 for label in void):
            shown = decode_file(path).samples[..., :3]
    labellings = []
    for raster in rasters:
        grid = raster.samples
        is_16_bit_grey = grid.shape[2] == 1 and grid.dtype.kind == "u" and grid.itemsize == 2
        colours = grid[..., : 3 if grid.shape[2] > 2 else 1]
        labelled = _has_value(raster)
        for label in [*void, NO_SEGMENT_IN_16_BITS] if is_16_bit_grey and not is_mat else void:
            values = shown if shown is not None and np.size(label) == 3 else colours
            labelled &= (values != np.array(label)).any(2)
        labellings.append(Labelling(_ids(grid), labelled))
    return labellings


def _has_value(raster: Raster) -> np.ndarray:
    """(H, W), False where a pixel is NaN or fully transparent."""
    has_value = ~np.isnan(raster.samples).any(2)
    if raster.samples.shape[2] in (2, 4):
        has_value &= raster.samples[..., -1] != 0
    return has_value if raster.known is None else has_value & raster.known


def _ids(grid: np.ndarray) -> np.ndarray:
    """In a colour image, each colour is a segment. Four channels of 16 bits just fit in an id."""
    if grid.shape[2] == 1:
        return grid[..., 0]
    return grid.astype(np.uint64) @ 2 ** (16 * np.arange(grid.shape[2], dtype=np.uint64))


def _read_image(path: Path) -> Raster:
    with path.open("rb") as file:
        if file.read(len(JPEG_START)) == JPEG_START:
            raise ImageError("it is a JPEG, which does not keep labels exactly: give a label PNG")
    raster = decode_file(path, as_ids=True)
    if raster.samples.shape[2] < 3 or raster.samples.dtype != np.uint8 or not _has_wide_ids(path):
        return raster
    ids = raster.samples[..., :3] @ np.array([2**16, 2**8, 1], np.int32)
    return Raster(ids[..., None], _has_value(raster))


def _has_wide_ids(path: Path) -> bool:
    with suppress(OSError, ValueError, SyntaxError), open_image(path) as image:
        return WIDE_IDS in image.info
    return False


def _read_mat(path: Path) -> list[np.ndarray]:
    with path.open("rb") as file:
        start = file.read(512 + len(HDF5_START))
        file.seek(0)
        if HDF5_START in start:
            people = _read_hdf5(path)
        else:
            variables = loadmat(file, variable_names=["groundTruth"])
            people = list(_matrices(variables.get("groundTruth")))
    if not people or not all(p.ndim == 2 and p.size and p.dtype.kind in "buif" for p in people):
        raise ImageError(NOT_BSDS)
    return people


def _matrices(node: Any) -> Iterator[np.ndarray]:
    """The segmentations within cell arrays and structs of any shape."""
    node = np.asarray(node) if isinstance(node, np.ndarray) else np.empty(0)
    if "Segmentation" in (node.dtype.names or ()):
        node = node["Segmentation"]
    if node.dtype == object:
        for cell in node.ravel("F"):
            yield from _matrices(cell)
    else:
        yield node


def _read_hdf5(path: Path) -> list[np.ndarray]:
    """MATLAB 7.3 stores a struct as a group, a cell as a reference, and a matrix transposed."""
    import h5py

    def matrices(node: Any) -> Iterator[np.ndarray]:
        node = node.get("Segmentation") if isinstance(node, h5py.Group) else node
        if not isinstance(node, h5py.Dataset):
            raise ImageError(NOT_BSDS)
        if h5py.check_dtype(ref=node.dtype):
            for reference in np.ravel(node):
                yield from matrices(node.file[reference])
        else:
            yield np.transpose(node[()])

    with h5py.File(path, "r") as file:
        return list(matrices(file.get("groundTruth")))
