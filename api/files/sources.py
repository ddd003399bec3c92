"""Images that are on disk: a path, or `Bands` of a file, a folder or several files."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpyseg.preprocessing.images.bands import Bands

ImageFile = Path | Bands


class Inputs(tuple[Path, ...]):
    """The files and folders of a command, with what ``--bands`` and ``--stack`` say of them."""

    use: Sequence[str] | None
    show: Sequence[str] | None
    stack: bool

    @classmethod
    def of(cls, paths: Iterable[Path], bands: Sequence[str], stack: bool) -> Inputs:
        inputs = cls(paths)
        inputs.use = [each for each in bands if not each.startswith("show=")] or None
        inputs.show = [x.removeprefix("show=") for x in bands if x.startswith("show=")] or None
        inputs.stack = stack
        return inputs

    def stacks(self) -> list[Bands]:
        """A scene for each folder, and one for all the files."""
        files = [path for path in self if not os.path.isdir(path)]
        sources: list[Any] = [path for path in self if path not in files] + [files] * bool(files)
        return [Bands(source, self.use, self.show) for source in sources]

    def chosen(self, file: Path) -> ImageFile:
        return Bands(file, self.use, self.show) if self.use or self.show else file


def path_of(source: object) -> Path | None:
    """Where an image is, or None if it is in memory. See `Bands.path` for a list of files."""
    if isinstance(source, Bands):
        return source.path
    return Path(source) if isinstance(source, str | os.PathLike) else None


def located(image: ImageFile) -> Path:
    path = path_of(image)
    assert path is not None
    return path


def is_stack(source: object) -> bool:
    return isinstance(source, Bands) and source.is_stack


def files_in(image: ImageFile) -> tuple[Path, ...]:
    """None for a folder that cannot be listed, which is reported when it is read."""
    with suppress(OSError):
        return image.files if isinstance(image, Bands) else (image,)
    return ()


def files_of_source(source: Any) -> tuple[Path, ...]:
    """As `files_in`, for any image. One in memory has none."""
    if path_of(source) is None:
        return ()
    return files_in(source if isinstance(source, Bands) else Path(source))


def absolute(source: Any) -> Any:
    """Workers have their own directories. What is in memory stays as it is."""
    if isinstance(source, Bands):
        return Bands(absolute(source.source), source.use, source.show)
    if type(source) is tuple:
        return tuple(map(absolute, source))
    return Path(source).absolute() if isinstance(source, str | os.PathLike) else source


def choice_of(source: object) -> dict[str, dict[str, list[int | str]]]:
    """For a summary and for keys: the bands that were asked for, if any were."""
    if not (isinstance(source, Bands) and (source.use or source.show)):
        return {}
    roles = {"use": source.use, "show": source.show}
    return {"bands": {role: list(terms) for role, terms in roles.items() if terms}}
