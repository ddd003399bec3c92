"""`Bands`: which bands of which files a user means."""

import operator
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from dpyseg.preprocessing.images.decoding import IMAGE_SUFFIXES
from dpyseg.preprocessing.images.raster import ImageError

#: Numbers, names and ranges such as "2-5": one, several, or a string with commas between them.
Choice = int | str | Iterable[int | str]
InMemory = np.ndarray | Image.Image | Tensor


@dataclass(frozen=True, eq=False, init=False)
class Bands:
    """An image with a choice of its bands, or one scene whose bands are separate files.

    It can be given wherever an image can. Nothing is read until then.

    Parameters
    ----------
    source
        An image, a list of files, or a folder, whose images are taken in natural order (B2 before
        B10). An array has its bands last whatever its shape, and a tensor has them first.
    use
        The bands to segment: numbers from 1, names from the file, or ranges, as in ``"2-5,7"`` or
        ``[4, "NIR"]``. The default is all but alpha. ``"all"``, or naming a band that is tagged as
        alpha, makes that band a measurement.
    show
        One band to show as grey, or three as red, green and blue. They need not be in `use`.

    Examples
    --------
    >>> import dpyseg, numpy as np, skimage.data
    >>> photo = skimage.data.coffee()
    >>> with_infrared = np.dstack([photo, 255 - photo[..., 1]])
    >>> image = dpyseg.Bands(with_infrared, use="all", show=(4, 1, 2))
    >>> dpyseg.preprocessing.Picture.read(image).bands.shape
    (321, 481, 4)
    """

    source: Path | tuple[Path, ...] | InMemory
    use: tuple[int | str, ...] | None
    show: tuple[int | str, ...] | None

    def __init__(
        self,
        source: str | os.PathLike | Iterable[str | os.PathLike] | InMemory,
        use: Choice | None = None,
        show: Choice | None = None,
    ) -> None:
        object.__setattr__(self, "source", _source(source))
        object.__setattr__(self, "use", _terms("use", use))
        object.__setattr__(self, "show", _terms("show", show))

    @property
    def is_stack(self) -> bool:
        """Whether the source is a list of files or a folder."""
        own = self.source
        return isinstance(own, tuple) or (isinstance(own, Path) and os.path.isdir(own))

    @property
    def path(self) -> Path | None:
        """The file or folder. A list of files is called by the words that their names start with,
        or else by their folder. None for an image in memory."""
        if isinstance(self.source, tuple):
            path = self.source[0].parent / _common_words([file.stem for file in self.source])
        elif isinstance(self.source, Path):
            path = self.source
        else:
            return None
        return Path(os.path.abspath(path)) if path.name in ("", "..") else path

    @property
    def files(self) -> tuple[Path, ...]:
        """The files in the order of their bands. Raises `OSError` if a folder cannot be listed."""
        if not isinstance(self.source, Path):
            return self.source if isinstance(self.source, tuple) else ()
        if not self.is_stack:
            return (self.source,)
        shown = (path for path in self.source.iterdir() if not path.name.startswith("."))
        images = (p for p in shown if p.suffix.lower() in IMAGE_SUFFIXES and not os.path.isdir(p))
        return tuple(sorted(images, key=_natural_order))

    def __str__(self) -> str:
        return str(self.path or "image")


def band_indices(terms: Sequence[int | str], names: Sequence[str]) -> list[int]:
    """What `use` or `show` means among bands with these names, counted from 0."""
    found: list[int] = []
    for term in terms:
        is_list = isinstance(term, str) and term not in names
        for own in map(str.strip, str(term).split(",")) if is_list else [term]:
            found += _indices(own, names)
    return found


def _indices(term: int | str, names: Sequence[str]) -> Sequence[int]:
    if term == "all":
        return range(len(names))
    if numbers := re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", str(term)):
        first, last = int(numbers[1]), int(numbers[2] or numbers[1])
        if 1 <= first <= last <= len(names):
            return range(first - 1, last)
    if isinstance(term, str):  # a name can be a number too, such as a wavelength
        word = re.compile(rf"(?<![^\W_]){re.escape(term)}(?![^\W_])", re.IGNORECASE)
        # As a word, B4 finds LC08_20240101_B4 in a scene of any date.
        for matches in (term.__eq__, word.fullmatch, word.fullmatch if numbers else word.search):
            found = [index for index, name in enumerate(names) if term and matches(name)]
            if len(found) == 1:
                return found
            if found:
                which = " and ".join(str(index + 1) for index in found[:2])
                raise ImageError(f"{term!r} names both bands {which}: give a number")
    known = f"its bands are 1 to {len(names)}" if len(names) > 1 else "its only band is 1"
    if any(name != str(number) for number, name in enumerate(names, 1)):
        known += f" ({', '.join(names[:16])}{', …' * (len(names) > 16)})"
    raise ImageError(f"it has no band {term!r}: {known}")


def _source(given: Any) -> Path | tuple[Path, ...] | InMemory:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if isinstance(given, InMemory):
        return given
    files = list(given) if isinstance(given, Iterable) else [given]
    for other in (file for file in files if not isinstance(file, str | os.PathLike)):
        advice = ": join arrays with np.dstack" * isinstance(other, np.ndarray)
        raise TypeError(f"Bands takes an image or a list of files, not {type(other)}{advice}")
    if not files:
        raise ValueError("Bands needs at least one file")
    return tuple(map(Path, files))


def _terms(role: str, choice: Any) -> tuple[int | str, ...] | None:
    if choice is None:
        return None
    given = choice if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]
    try:
        terms = tuple(str(x) if isinstance(x, str) else operator.index(x) for x in given)
    except TypeError:
        raise TypeError(f"{role} takes the numbers or names of bands, not {choice!r}") from None
    if not terms or any(isinstance(term, int) and term < 1 for term in terms):
        raise ValueError(f"{role} needs one or more bands, which count from 1, not {choice!r}")
    return terms


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", path.stem.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name


def _common_words(stems: list[str]) -> str:
    if len(set(stems)) == 1:
        return stems[0]
    start = re.match(r"(.*[^\W_])[\W_]", os.path.commonprefix(stems))
    return start[1] if start else ""
