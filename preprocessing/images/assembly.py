"""The chosen bands of a source's files, brought together on one grid."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from dpyseg.preprocessing.images.arrays import ArrayStore, DecodedStore
from dpyseg.preprocessing.images.bands import Bands, band_indices
from dpyseg.preprocessing.images.decoding import decode_file, is_tiff
from dpyseg.preprocessing.images.nodata import NoData
from dpyseg.preprocessing.images.opened import store_of_opened
from dpyseg.preprocessing.images.raster import (
    MAX_VALUES,
    ImageError,
    check_bands,
    check_size,
    common_mask,
    errors_named,
)
from dpyseg.preprocessing.images.stores import Store, some_bands
from dpyseg.preprocessing.images.tiff import TiffStore


class Band(NamedTuple):
    file: int
    place: int  #: within that file
    name: str
    is_alpha: bool


class Part(NamedTuple):
    """What is taken from one store."""

    store: Store
    name: str  #: of its file in a stack, and otherwise ""
    bands: list[int]  #: of the store
    places: list[int]  #: of those in the assembly
    alphas: list[int]
    nodata: float | None


class Values(NamedTuple):
    """Some pixels of an assembly."""

    bands: np.ndarray  #: (h, w, B): those in use, and then those that are only shown
    alpha: np.ndarray | None  #: (h, w, 1), of a single file
    mask: np.ndarray | None
    rules: tuple[NoData, ...]  #: of each part


@dataclass(frozen=True, eq=False)
class Assembly:
    parts: tuple[Part, ...]
    shape: tuple[int, int]
    names: tuple[str, ...]  #: of the bands in use, which come first
    spectral: bool
    #: The places of the bands that the user chose to show, and of the image's own grey or RGB.
    shown: list[int]
    own_colours: list[int]

    @classmethod
    def open(cls, source: Bands, trust_layout: bool) -> Assembly:
        stores, file_names = _stores(source, trust_layout)
        bands = _bands(stores, file_names)
        used, shown = _chosen(source, bands)
        read = list(dict.fromkeys(used + shown))
        check_bands(len(read))
        first = stores[0].header
        is_colour = len(stores) == 1 and first.is_colour and {0, 1, 2} <= set(used)
        spectral = len(used) > 1 and not (is_colour and used == [0, 1, 2])
        nan_is_missing = spectral or len(stores) > 1 or not first.is_plain
        places = defaultdict(list)
        for place, index in enumerate(read):
            places[bands[index].file].append(place)
        parts = []
        for file, own_places in places.items():
            header, own = stores[file].header, [bands[read[place]].place for place in own_places]
            nodata = math.nan if header.nodata is None and nan_is_missing else header.nodata
            alphas = [band for band in header.alphas if band not in own]
            parts.append(Part(stores[file], file_names[file], own, own_places, alphas, nodata))
        own_colours = [*map(read.index, range(3))] if is_colour else [0] * (not spectral)
        names = tuple(bands[index].name for index in used)
        shown = [*map(read.index, shown)]
        return cls(tuple(parts), _common_shape(parts), names, spectral, shown, own_colours)

    @property
    def depth(self) -> int:
        """The number of bands that are read."""
        return sum(len(part.bands) for part in self.parts)

    @property
    def gains(self) -> np.ndarray:
        """By which the decoders have multiplied each band in use."""
        gains = np.ones(self.depth)
        for part in self.parts:
            gains[part.places] = part.store.header.gain
        return gains[: len(self.names)]

    def read(
        self, rows: np.ndarray, columns: np.ndarray, rules: Sequence[NoData] | None = None
    ) -> Values:
        """Without `rules` for what has no data, they are inferred from these pixels."""
        check_size(len(rows), len(columns), self.depth)
        pieces = [
            self._piece(part, rows, columns, rules[number] if rules else None)
            for number, part in enumerate(self.parts)
        ]
        found = tuple(piece.rules[0] for piece in pieces)
        mask = common_mask(*(piece.mask for piece in pieces))
        if not any(rule.live.any() for rule in found):
            mask = np.zeros((len(rows), len(columns)), bool)
        if len(pieces) == 1:
            return pieces[0]._replace(mask=mask)
        dtype = np.result_type(*{piece.bands.dtype for piece in pieces})
        bands = np.empty((len(rows), len(columns), self.depth), dtype)
        for part in reversed(self.parts):
            bands[..., part.places] = pieces.pop().bands
        return Values(bands, None, mask, found)

    def _piece(
        self, part: Part, rows: np.ndarray, columns: np.ndarray, rule: NoData | None
    ) -> Values:
        zoom = self.shape[0] // part.store.header.shape[0]
        wanted = np.unique(part.bands + part.alphas)
        with _named(part.name):
            raster = part.store.read(rows // zoom, columns // zoom, wanted)
        bands = some_bands(raster.samples, wanted.searchsorted(part.bands))
        rule = rule or NoData.of(bands, part.nodata)
        alphas = [some_bands(raster.samples, wanted.searchsorted([band])) for band in part.alphas]
        alphas = [np.ma.filled(alpha, 0) for alpha in alphas]
        mask = common_mask(raster.known, rule.known(bands), *(x[..., 0] != 0 for x in alphas))
        bands = rule.cleared(bands, is_colour=not self.spectral)
        return Values(bands, alphas[0] if alphas else None, mask, (rule,))


def _named(file_name: str) -> AbstractContextManager[None]:
    return errors_named(file_name) if file_name else nullcontext()


def _stores(source: Bands, trust_layout: bool) -> tuple[list[Store], list[str]]:
    """With the name of each one's file, if it is in a stack."""
    given = source.source
    if isinstance(given, Image.Image):
        return [store_of_opened(given)], [""]
    if not isinstance(given, Path | tuple):
        return [ArrayStore.of(given, trust_layout)], [""]
    if not (files := source.files):
        raise ImageError("no images in this folder")
    names = [file.name for file in files] if source.is_stack else [""]
    stores: list[Store] = []
    held = 0
    for file, name in zip(files, names, strict=True):
        with _named(name):
            if is_tiff(file):
                stores.append(TiffStore.open(file))
                continue
            decode = partial(decode_file, file.absolute(), many_bands=True)
            stores.append(DecodedStore(decode(), decode))
        held += math.prod(stores[-1].header.shape) * stores[-1].header.count
        if held > MAX_VALUES:
            raise ImageError(
                f"its files are over the limit of {MAX_VALUES // 10**6:,} million values: "
                "give fewer, or convert them to TIFF, of which a part can be read"
            )
    return stores, names


def _bands(stores: list[Store], file_names: list[str]) -> list[Band]:
    """Every band, in the order in which users number them."""
    bands = []
    for file, (store, file_name) in enumerate(zip(stores, file_names, strict=True)):
        header, stem = store.header, Path(file_name).stem
        for place in range(header.count):
            name = (header.names and header.names[place].strip()) or str(place + 1)
            is_alpha = place in header.alphas
            if stem:
                is_only = header.count - len(header.alphas) == 1 and not is_alpha
                name = stem if is_only else f"{stem} {name}"
            bands.append(Band(file, place, name, is_alpha))
    # In a stack, one file's alpha must not shift the numbers of the files after it.
    return sorted(bands, key=lambda band: band.is_alpha) if len(stores) > 1 else bands


def _chosen(source: Bands, bands: list[Band]) -> tuple[list[int], list[int]]:
    """The indices of the bands to use, and of any to show."""
    names = [band.name for band in bands]
    shown = band_indices(source.show or (), names)
    if len(shown) not in (0, 1, 3):
        raise ImageError(f"one band or three can be shown, not {len(shown)}")
    if source.use:
        return list(dict.fromkeys(band_indices(source.use, names))), shown
    return [index for index, band in enumerate(bands) if not band.is_alpha or index in shown], shown


def _common_shape(parts: list[Part]) -> tuple[int, int]:
    """That of the finest file, which must be a whole multiple of every other's."""
    files = defaultdict(list)
    for part in parts:
        files[part.store.header.shape].append(part.name)
    height, width = max(files, key=math.prod)
    if len(files) == 1 or all(
        (height // h * h, height // h * w) == (height, width) for h, w in files
    ):
        return height, width
    sizes = "; ".join(
        f"{w}×{h}: {', '.join(names[:3])}" + f" and {len(names) - 3} more" * (len(names) > 3)
        for (h, w), names in files.items()
    )
    raise ImageError(
        f"its files differ in size, and not by whole multiples ({sizes}). Leave some out with "
        "--bands or `use`, or resample them to one grid"
    )
