"""The classes that a set of markers holds, with the same id for each in every file."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpyseg.api.files.marker_layers import MarkerSource as MarkerSource
from dpyseg.api.files.marker_layers import read_layer, used_ids
from dpyseg.api.files.names import (
    MAX_ID,
    Colour,
    Names,
    colour_ids,
    hex_of,
    marker_names,
    read_entries,
    source_of,
)
from dpyseg.api.files.strokes import Ink, true_colours
from dpyseg.preprocessing.images.raster import ImageError, errors_named

MAX_CLASSES = 255


class _Contents(NamedTuple):
    """What is remembered of one marker. A reading that it does not allow is None."""

    name: str
    ids: list[int] | None
    inks: list[Ink] | None
    palette: dict[int, Colour] | None


@dataclass(frozen=True)
class Legend:
    """How to read a set of markers. Only all of them together can tell that.

    Examples
    --------
    >>> import numpy as np
    >>> from dpyseg.api.files.markers import Legend
    >>> marks = np.array([[0, 2, 0, 3]])
    >>> legend = Legend.of([marks], ["road", "sky", "sky"])
    >>> legend.ids, legend.names(), legend.read(marks).tolist()
    ((2,), {2: 'sky'}, [[0, 2, 0, 2]])
    """

    ids: tuple[int, ...]  #: those that are marked anywhere, sorted, from 1
    _names: tuple[tuple[int, str], ...] = ()
    _colours: tuple[tuple[int, Colour], ...] = ()
    _merged: tuple[tuple[int, int], ...] = ()  #: an id, and the lowest one with the same name
    _named_colours: tuple[tuple[Colour, int], ...] = ()
    _painted_colours: tuple[tuple[Colour, int], ...] = ()  #: none, unless the colours decide

    @classmethod
    def of(cls, marks: Iterable[MarkerSource], names: Names | None = None) -> Legend:
        """Look at each marker in turn. Raises `ImageError`, or `ValueError` for the names."""
        entries = [] if names is None else read_entries(names)
        named = colour_ids(entries)
        files = [_contents(each, named) for each in marks]
        files = [file for file in files if file.ids or file.inks]
        palette = _shared_palette(files, named)
        painted = [] if palette is not None else [file for file in files if file.inks is not None]
        numbered = [file for file in files if palette is not None or file.inks is None]
        true = true_colours((ink for file in painted for ink in file.inks or ()), named)
        _check_colours(painted, numbered, true, named)

        unnamed = sorted(set(true.values()) - set(named), reverse=True)
        if unnamed and (unused := {c for c, id in named.items() if id} - set(true.values())):
            raise ValueError(
                f"{source_of(names or '')}: nothing is painted in {_listed(unused)}, and "
                f"{_listed(unnamed)} has no name: correct the names, or add one"
            )
        first = max(named.values(), default=0) + 1
        if named:  # the names may also have ids with no colour
            first = max(first, *(entry.id + 1 for entry in entries if entry.id is not None), 1)
        id_of = named | {colour: id for id, colour in enumerate(unnamed, first)}
        marked = {id_of[colour] for colour in true.values()} - {0}
        marked.update(id for file in numbered for id in file.ids or ())

        called = {id_of[colour]: hex_of(colour) for colour in unnamed}
        if names is not None:
            # Nobody can know the order of colours in advance, nor ids that a palette has lost.
            is_guess = entries[0].id is None or any(file.palette for file in painted)
            if unnamed and not named and is_guess and max(len(unnamed), len(entries)) > 1:
                raise ValueError(
                    f"{source_of(names)}: the markers' colours ({_listed(unnamed)}) have no order: "
                    f"write each name after its colour, as in '{hex_of(unnamed[0])} sky'"
                )
            called |= marker_names(names, entries, marked)
            if first + len(unnamed) - 1 > MAX_ID:
                raise ValueError(f"{source_of(names)}: no id is left for {_listed(unnamed)}")
        lowest = {name: id for id, name in sorted(called.items(), reverse=True)}
        merged = {id: lowest[name] for id, name in called.items() if lowest[name] != id}
        ids = sorted({merged.get(id, id) for id in marked})
        if len(ids) > MAX_CLASSES:
            fullest = max(files, key=lambda file: len(file.ids or file.inks or ()))
            raise ImageError(
                f"{fullest.name}: the markers have {len(ids)} classes, and the limit is "
                f"{MAX_CLASSES}: give each class one id or colour, and use a hard brush"
            )
        colours = (palette or {}) | {id: colour for colour, id in id_of.items()}
        return cls(
            tuple(ids),
            tuple((id, called[id]) for id in ids if id in called),
            tuple((id, colours[id]) for id in ids if id in colours),
            tuple(sorted(merged.items())),
            tuple(sorted(named.items())),
            tuple(sorted({(ink.colour, id_of[colour]) for ink, colour in true.items()})),
        )

    def names(self) -> dict[int, str]:
        """For the marked ids that have one. A colour with none is called such as "#ff0000"."""
        return dict(self._names)

    def colours(self) -> dict[int, Colour]:
        """For the marked ids whose colour is known."""
        return dict(self._colours)

    def read(self, marks: MarkerSource) -> np.ndarray:
        """(H, W) uint16 ids, upright, and 0 where there is no mark."""
        with errors_named(_name_of(marks)):
            ids, strokes, _ = read_layer(marks, dict(self._named_colours))
            if strokes is not None and (ids is None or self._painted_colours):
                id_of = dict(self._named_colours + self._painted_colours)
                true = true_colours(strokes.inks, id_of)
                if unknown := set(true.values()) - set(id_of):
                    raise ImageError(f"no class has the colour {_listed(unknown)}")
                ids = strokes.painted([id_of[true[ink]] for ink in strokes.inks])
            assert ids is not None
            used, merged = used_ids(ids), dict(self._merged)
            if new := [id for id in used if merged.get(id, id) not in self.ids]:
                raise ImageError(f"no class has the id {new[0]}")
            for id in merged.keys() & used:
                ids[ids == id] = merged[id]
            return ids


def _name_of(marks: MarkerSource) -> str:
    if isinstance(marks, str | os.PathLike):
        return os.fspath(marks)
    return str(getattr(marks, "filename", "") or "markers")


def _listed(colours: Iterable[Colour]) -> str:
    codes = sorted(map(hex_of, colours), reverse=True)
    return ", ".join(codes[:6]) + ", …" * (len(codes) > 6)


def _contents(marks: MarkerSource, named: Mapping[Colour, int]) -> _Contents:
    with errors_named(name := _name_of(marks)):
        ids, strokes, palette = read_layer(marks, named)
    inks = None if strokes is None else strokes.inks
    return _Contents(name, None if ids is None else used_ids(ids), inks, palette)


def _shared_palette(
    files: list[_Contents], named: Mapping[Colour, int]
) -> dict[int, Colour] | None:
    """The colours of the ids, or None if it is the colours that must decide."""
    if any(file.ids is None or any(i.colour in named for i in file.inks or ()) for file in files):
        return None
    palette: dict[int, Colour] = {}
    for file in files:
        for index, colour in (file.palette or {}).items():
            if palette.setdefault(index, colour) != colour:
                return None
    # One file may show two indices alike. But a colour whose index varies has been moved.
    for colour, count in Counter(palette.values()).items():
        if all([*(file.palette or {}).values()].count(colour) < count for file in files):
            return None
    return palette


def _check_colours(
    painted: list[_Contents],
    numbered: list[_Contents],
    true: Mapping[Ink, Colour],
    named: Mapping[Colour, int],
) -> None:
    for file in painted:
        for ink in file.inks or ():
            code = hex_of(true[ink])
            if numbered and true[ink] not in named:
                raise ImageError(
                    f"{file.name}: it has colours, and {numbered[0].name} has ids: save them "
                    f"alike, or tie each colour to an id in the names, as in '1 {code} sky'"
                )
            if ink.ground is None and named.get(true[ink]) == 0:
                raise ImageError(
                    f"{file.name}: it has strokes of {code}, which the names call unmarked: "
                    f"give that colour an id, as in '1 {code} background'"
                )
