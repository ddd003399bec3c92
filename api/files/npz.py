"""Zips of NumPy arrays, read without trusting the sizes that they declare."""

import math
import os
from collections.abc import Mapping
from typing import IO, BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy

# A file may unpack to the allowance plus so many times its own size. Zeros unpack to 1,000 times.
ALLOWANCE, MOST_EXPANSION = 2**28, 200


def _most_unpacked(size: int) -> int:
    return ALLOWANCE + MOST_EXPANSION * size


def write_npz(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    """As `numpy.savez_compressed` without pickles, and always in a form that `read_npz` takes."""
    for compression in (
        ZIP_DEFLATED,
        ZIP_STORED,
    ):  # the second if `read_npz` would refuse the first
        file.seek(0)
        file.truncate()
        with ZipFile(file, "w", compression) as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    npy.write_array(entry, array, allow_pickle=False)
        if sum(entry.file_size for entry in archive.infolist()) <= _most_unpacked(file.tell()):
            return


def read_npz(file: BinaryIO) -> dict[str, np.ndarray]:
    most, arrays = _most_unpacked(file.seek(0, os.SEEK_END)), {}
    with ZipFile(file) as archive:
        entries = archive.infolist()
        if (total := sum(entry.file_size for entry in entries)) > most:
            raise ValueError(f"it would unpack to {total:,} bytes, and its limit is {most:,}")
        for entry in entries:
            name = entry.filename.removesuffix(".npy")
            if name in arrays or entry.compress_type not in (ZIP_DEFLATED, ZIP_STORED):
                raise ValueError(f"{name!r} is repeated, or is compressed in another way")
            with archive.open(entry) as content:
                arrays[name] = _read_array(entry, content)
    return arrays


def _read_array(entry: ZipInfo, content: IO[bytes]) -> np.ndarray:
    early = npy.read_magic(content) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if early else npy.read_array_header_2_0)(content)
    # This also means that the entry is read to its end, where its checksum is tested.
    if math.prod(shape) * dtype.itemsize != entry.file_size - content.tell():
        raise ValueError(f"{entry.filename!r} does not hold the shape {shape} that it declares")
    content.seek(0)
    return npy.read_array(content, allow_pickle=False)
