"""What `discover` and `teach` do before and after they learn: folders, workers and warnings."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dpyseg.api.discover import tasks
from dpyseg.api.discover.cache import NamedImage
from dpyseg.api.discover.result import Discovery
from dpyseg.api.discover.stages import Stages
from dpyseg.api.files.folder import ResultFolder, open_folder
from dpyseg.api.files.georeferencing import georeferencing_of
from dpyseg.api.files.layout import COVER, MODEL, REPORT
from dpyseg.api.workers import workers
from dpyseg.inference.record import FitWarning


@dataclass(frozen=True)
class Session:
    """A run over a collection, whose folder is locked and whose workers are ready."""

    stages: Stages
    folder: ResultFolder | None
    given: list[NamedImage]
    items: list[NamedImage]  #: those of the given images that could be opened, with their digests
    _cleanup: ExitStack

    def begin(self, request: str) -> None:
        """Refuse, before any fitting, if this request would replace labels that were edited."""
        if self.folder and self.folder.summary.get("request") != request:
            self.folder.check_unedited()

    def finish(self, result: Discovery[Any], **summary: Any) -> None:
        """Write what describes the whole collection, and why some images are not in it."""
        if folder := self.folder:
            folder.flush()
            for name in folder.images.keys() - folder.results.keys():  # the errors of earlier runs
                del folder.images[name]
            for item in self.given:
                if item.name in result.errors:
                    folder.fail(item.name, item.source, result.errors[item.name])
            folder.summary |= {"shares": result.shares, "history": result.history, **summary}
            folder.write_cover(result.collection.classes)
            folder.write(REPORT, result.report())
        weakref.finalize(result, self._cleanup.pop_all().close)  # `labels` reads the cache


@contextmanager
def session(
    images: list[NamedImage],
    out: Path | None,
    client: Any,
    jobs: int,
    progress: bool,
    seed: int,
) -> Iterator[Session]:
    """Afterwards, it warns the caller's caller of each image that could not be used."""
    notes: list[str] = []
    with ExitStack() as cleanup, ExitStack() as stack:
        folder = stack.enter_context(open_folder(out, "categories", notes.append)) if out else None
        if folder:
            sources = {item.name: item.source for item in images}
            folder.check_free(sources, ["labels"], MODEL, REPORT, COVER)
        cache = Path(out / "cache" if out else cleanup.enter_context(TemporaryDirectory()))
        stages = Stages(
            stack.enter_context(workers(client, min(jobs, len(images)))), cache, seed, progress
        )
        items = [item._replace(digest=d) for item, d in stages.each("", _identify, images)]
        yield Session(stages, folder, images, items, cleanup)
    for message in dict.fromkeys([*stages.errors.values(), *notes]):
        warnings.warn(message, FitWarning, stacklevel=4)


def _identify(item: NamedImage) -> str:
    georeferencing_of(item.source)  # so that nothing is learned from bands of different places
    return tasks.identify(item)
