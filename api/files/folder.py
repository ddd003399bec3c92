"""The output folder of `segment`, `discover`, `label` and `study`, which all keep it by one rule.

dpyseg replaces only what it wrote and nobody has changed since, and a folder never holds results
that disagree with its model or its summary. Three things make that hold when a run is killed:

- Every file is sealed, and an image's label file, which is written last, carries its record.
- Before an image's files are touched, the summary moves it from "images" to "pending". The next
  run settles whatever is pending from the files that it finds.
- Only one process writes, and it holds a lock.
"""

import errno
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dpyseg.analysis.cover import cover_table
from dpyseg.analysis.spreadsheets import as_csv
from dpyseg.api.files import unsealed
from dpyseg.api.files.georeferencing import (
    INSTALL,
    georeferencing_of,
    has_rasterio,
    is_georeferenced,
)
from dpyseg.api.files.hashes import archive_digest
from dpyseg.api.files.image_results import ImageResult, place_of
from dpyseg.api.files.layout import (
    COVER,
    IMAGE_FILES,
    MODEL,
    REPORT,
    SUBFOLDERS,
    SUMMARY,
    TABLES,
    Entry,
    files_of,
    geotiff_kind,
    kinds_among,
    level_kind,
    levels_in,
    locked,
    role_of,
    with_geotiffs,
)
from dpyseg.api.files.seals import is_sealed, sealed
from dpyseg.api.files.writing import (
    PARTIAL_FILES,
    atomically,
    check_writable,
    is_remnant,
    not_ours,
    record_in,
)
from dpyseg.api.labeller import Labeller
from dpyseg.preprocessing.images.reading import ImageError, ImageSource, name_of

#: What the summary keeps of an image when its label file, with the record, is edited or gone.
KEPT = (
    "input",
    "source",
    "source_folder",
    "band_files",
    "digest",
    "key",
    "model_digest",
    "seconds",
    "detail",
    "georeferencing",
    "orientation",
)
MOST_UNWRITTEN = 2**26  # bytes of finished results that may wait for the next write
SUMMARY_SHARE = 0.1  # of the time that may go to rewriting the summary, in a very large folder


@contextmanager
def open_folder(out: Path, holds: str, tell: Callable[[str], None]) -> Iterator[ResultFolder]:
    """Lock a folder that holds one of `KINDS`, and leave it consistent however the run ends."""
    check_writable(out)
    with locked(out):
        folder = ResultFolder(out, holds, tell)
        try:
            yield folder
        finally:
            folder.flush()


class ResultFolder:
    """The results in a folder. `tell` gets one line for each image that needs a remark."""

    def __init__(self, out: Path, holds: str, tell: Callable[[str], None]) -> None:
        self.out, self.tell = out, tell
        self.summary: dict[str, Any] = {"holds": holds, "images": {}}
        #: The images of this run that have no result for its settings.
        self.failed: set[str] = set()
        self._places: dict[str, Entry] = {}  # where each image of this run came from
        self._finished: dict[str, ImageResult] = {}
        self._unwritten, self._next_write = 0, 0.0
        self._planned = False
        if self._is_users(SUMMARY):
            raise not_ours(out / SUMMARY)
        with suppress(FileNotFoundError, json.JSONDecodeError):  # a crash may leave it empty
            self.summary = unsealed.upgraded(json.loads((out / SUMMARY).read_bytes()), out)
            self.summary.pop("checksum", None)
        self.images: dict[str, Entry] = self.summary["images"]
        self._recover()
        fields = {field for entry in self.images.values() for field in entry}
        held = {self.summary["holds"]} | fields & {"segments", "categories"}
        for other in held - {holds}:
            raise ValueError(f"{out} holds {other}, not {holds}: choose another --out")

    @property
    def results(self) -> dict[str, Entry]:
        """The entries that have files, unlike those that only record an error."""
        return {name: entry for name, entry in self.images.items() if files_of(entry)}

    def check_free(
        self, images: Mapping[str, ImageSource], kinds: Sequence[str], *others: str
    ) -> None:
        """Refuse, before any work, if files that are no results of this folder are in the way."""
        placed = {name for name, source in images.items() if is_georeferenced(source)}
        new = [
            (name, kind)
            for kind in (with_geotiffs(kinds) if placed and has_rasterio() else kinds)
            for name in images
            if kind in kinds or name in placed
        ]
        roles = [role_of(k, n) for n, k in new if k not in self.images.get(n, ())]
        for role in filter(self._is_users, [*roles, *others]):
            raise not_ours(self.out / role)
        for subfolder in {role.partition("/")[0] for role in roles}:
            check_writable(self.out / subfolder)

    def check_unedited(self) -> None:
        """Refuse a new model if the user has edited results, whose ids belong to the old one."""
        roles = [role for entry in self.images.values() for role in files_of(entry)]
        for role in filter(self._is_users, roles + [REPORT] * ("shares" in self.summary)):
            raise ValueError(
                f"{self.out / role} has been changed, and a new model replaces all the results "
                "here: move it, or choose another --out"
            )

    def take_model(self, digest: str, names: Iterable[str]) -> None:
        """Make way for labels of a model, unless another's would stay, with other ids."""
        stale = {n for n, entry in self.results.items() if entry.get("model_digest") != digest}
        if self._is_intact(MODEL) and archive_digest(self.out / MODEL) != digest:
            raise ValueError(f"{self.out} holds another model's categories: choose another --out")
        if others := stale.difference(names):
            raise ValueError(
                f"{self.out} holds another model's labels of {len(others)} other images, such as "
                f"{min(others)}: choose another --out"
            )
        if stale or self.summary.get("model_digest", digest) != digest:
            self._clear(keep_model=True)

    def write_model(self, collection: Labeller, request: str) -> str:
        """Write the model that a `request` led to, in place of any other. Returns its digest."""
        with tempfile.TemporaryDirectory() as folder:
            collection.save(path := Path(folder, MODEL))
            content, digest = path.read_bytes(), archive_digest(path)
        identity = {"request": request, "model_digest": digest}
        if any(self.summary.get(name) != value for name, value in identity.items()):
            self._clear(keep_model=False, **identity)
        self.write(MODEL, content)
        return digest

    def _clear(self, keep_model: bool, **summary: Any) -> None:
        """Remove all results and their model, to make way for those of another model."""
        self.check_unedited()
        old = self.results
        roles = [role for entry in old.values() for role in files_of(entry)]
        roles = list(
            filter(self._is_replaceable, [*roles, REPORT, COVER] + [MODEL] * (not keep_model))
        )
        self.images.clear()
        self._write_summary(pending=old)
        for role in roles:
            (self.out / role).unlink(missing_ok=True)
        self.summary = {"holds": self.summary["holds"], **summary, "images": self.images}
        self._write_summary()

    def write(self, role: str, content: bytes) -> None:
        """Write a file that is no image's, unless it is there already."""
        path, content = self.out / role, sealed(content, role)
        if self._is_users(role):
            raise not_ours(path)
        if not (path.exists() and path.read_bytes() == content):
            with atomically(path) as file:
                file.write(content)

    def name_classes(self, names: Mapping[int, str]) -> None:
        """For the next version of the summary."""
        self.summary |= (
            {"classes": {str(id_): name for id_, name in names.items()}} if names else {}
        )

    def write_cover(self, names: Mapping[int, str]) -> None:
        """The table of every image that has labels here, from this run or an earlier one."""
        self.flush()
        images = {name: _cover_in(entry) for name, entry in sorted(self.results.items())}
        if len(table := cover_table(images, names)):
            self.write(COVER, as_csv(table, for_sealing=True))

    def remove(self, *roles: str) -> None:
        """Remove those of some files that are dpyseg's own."""
        for role in filter(self._is_replaceable, roles):
            (self.out / role).unlink(missing_ok=True)

    def describe(self, **fields: Any) -> None:
        """Write some fields into the summary."""
        self.summary |= fields
        self._write_summary()

    def plan(
        self,
        images: Mapping[str, ImageSource],
        key: str | Mapping[str, str],
        digest: Callable[[str], str | None],
    ) -> list[str]:
        """The names whose results are missing or stale, and may be written.

        `digest(name)` stands for an image's content, and `key` for all else that its result depends
        on. That is one for all images, or one for each name.
        """
        wanted, self._planned = [], True
        for name, source in images.items():
            self._places[name] = place_of(source)
            entry = self._settle(name, self.images.get(name, {}))
            try:
                place = georeferencing_of(source)
            except ImageError as error:
                self.fail(name, source, str(error), digest(name))
                continue
            same_image = bool(entry) and entry.get("digest") == digest(name)
            current = same_image and entry.get("key") == (
                key if isinstance(key, str) else key[name]
            )
            if has_rasterio():  # without it, the GeoTIFFs of an earlier run are left as they are
                current &= entry.get("georeferencing") == (place.digest if place else None)
            if same_image:  # it may have moved
                entry |= self._places[name]
            if "edited" in entry:
                self._keep_edits(name, current)
            elif not (current and files_of(entry) == files_of(self.record(name) or {})):
                wanted.append(name)
        self._write_summary()
        if not has_rasterio():
            self._offer_geotiffs(images, set(wanted))
        return wanted

    def _offer_geotiffs(self, images: Mapping[str, ImageSource], wanted: set[str]) -> None:
        for name, source in images.items():
            lacks = name in wanted or geotiff_kind("labels") not in self.images.get(name, {})
            if lacks and is_georeferenced(source):
                advice = f"for GeoTIFF labels, {INSTALL} and run this again"
                return self.tell(f"{name_of(source)} is georeferenced: {advice}")

    def record(self, name: str) -> Entry | None:
        """The record in an image's label file, unless the user has changed that file."""
        role = role_of("labels", name)
        record = record_in(self.out / role) if self._is_intact(role) else None
        record = record and unsealed.upgraded_record(record, role)
        return record if record and record["labels"] == role else None

    def store(self, name: str, result: ImageResult) -> None:
        self._finished[name] = result
        self._unwritten += sum(map(len, result.files.values()))
        if time.monotonic() >= self._next_write or self._unwritten > MOST_UNWRITTEN:
            self.flush()

    def fail(self, name: str, source: ImageSource, message: str, digest: str | None = None) -> None:
        """Record an error. Earlier results go only if `digest` shows them to be of other pixels."""
        self.failed.add(name)
        self.tell(message)
        entry = self.images.get(name, {})
        if digest and entry.get("digest", digest) != digest:
            self._finished[name] = ImageResult({})
            self.flush()
        self.images[name] = self.images.get(name, {"input": name_of(source)}) | {"error": message}

    def flush(self) -> None:
        """Write the finished results, between two versions of the summary."""
        finished, self._finished, self._unwritten = self._finished, {}, 0
        old, pending = {name: self.images.pop(name, {}) for name in finished}, {}
        known_kinds = self._kinds()
        for name, result in finished.items():
            roles = {}
            for kind in kinds_among([*known_kinds, *result.files]):
                role = role_of(kind, name)
                with suppress(OSError):  # an old map goes even if every record of it is lost
                    if kind in result.files or is_sealed(self.out / role, role):
                        roles[kind] = role
            pending[name] = old[name] | roles | self._places.get(name, {})
        try:
            if pending:
                self.remove(COVER)
                self._write_summary(pending)
            for name, result in finished.items():
                if any(map(self._is_users, files_of(pending[name]))):  # edited during this run
                    self._keep_edits(name, current=False)
                elif self._replace(name, files_of(pending[name]), result):
                    old[name] = pending[name] | {"seconds": result.seconds}
        finally:
            for name, entry in old.items():
                self._settle(name, entry)
            if self._planned:
                self._write_summary()

    def _replace(self, name: str, old_roles: list[str], result: ImageResult) -> bool:
        """The labels go first and come last, so that they never vouch for other settings' files."""
        try:
            for role in old_roles:
                (self.out / role).unlink(missing_ok=True)
            for kind in sorted(result.files, key=lambda kind: kind == "labels"):
                with atomically(self.out / role_of(kind, name)) as file:
                    file.write(result.files[kind])
        except OSError as error:
            if error.errno not in (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EINVAL):
                raise  # a full disk, say, would stop the other images too
            self.failed.add(name)
            self.tell(f"{error.filename}: {error.strerror}")
            return False
        return True

    def _kinds(self) -> list[str]:
        """Every kind of file that an image may have in this folder."""
        return with_geotiffs([*IMAGE_FILES, *map(level_kind, levels_in(self.out))])

    def _keep_edits(self, name: str, current: bool) -> None:
        roles = (role_of(kind, name) for kind in self._kinds())
        path = self.out / next(filter(self._is_users, roles))
        if current:
            self.tell(f"{path} has been changed, and is kept")
        else:
            self.failed.add(name)
            self.tell(f"{path} has been changed, so its image was not done again: move it first")

    def _settle(self, name: str, known: Entry) -> Entry:
        """Make an image's entry agree with the files that are there, and return it."""
        record = self.record(name) or {}
        roles = {kind: role_of(kind, name) for kind in kinds_among([*record, *known])}
        entry = {field: known[field] for field in KEPT if known.get(field) is not None} | record
        entry = {k: value for k, value in entry.items() if k not in (*roles, "assignments")}
        entry |= {kind: role for kind, role in roles.items() if os.path.lexists(self.out / role)}
        if edited := list(filter(self._is_users, files_of(entry))):
            entry["edited"] = edited
        if not files_of(entry):
            self.images.pop(name, None)
            return {}
        self.images[name] = entry
        return entry

    def _recover(self) -> None:
        """Tidy up after a run that was killed, and after the user's deleting of files."""
        unsettled = self.summary.pop("pending", {})
        for name, entry in self.results.items():
            if not all(os.path.lexists(self.out / role) for role in files_of(entry)):
                unsettled[name] = entry
        for path in sorted((self.out / "labels").rglob("*.png")):
            name = path.relative_to(self.out / "labels").as_posix().removesuffix(".png")
            if name not in self.images and name not in unsettled and record_in(path):
                unsettled[name] = {}
        for name, entry in unsettled.items():
            self._settle(name, entry)
        subfolders = (self.out / name for name in (*SUBFOLDERS, TABLES))
        nested = (path for folder in subfolders for path in folder.rglob(PARTIAL_FILES))
        for path in (*self.out.glob(PARTIAL_FILES), *nested):
            path.unlink(missing_ok=True)

    def _is_intact(self, role: str) -> bool:
        """Whether dpyseg wrote the file, and nobody has changed it since."""
        path, model = self.out / role, self.summary.get("model_digest")
        with suppress(OSError):
            return is_sealed(path, role) or unsealed.is_unchanged(path, model)
        return False

    def _is_replaceable(self, role: str) -> bool:
        return self._is_intact(role) or is_remnant(self.out / role)

    def _is_users(self, role: str) -> bool:
        return os.path.lexists(self.out / role) and not self._is_replaceable(role)

    def _write_summary(self, pending: Mapping[str, Entry] | None = None) -> None:
        started = time.monotonic()
        summary = self.summary | ({"pending": pending} if pending else {})
        self.write(SUMMARY, json.dumps(summary, indent=2).encode())
        self._next_write = started + 2 * (time.monotonic() - started) / SUMMARY_SHARE


def _cover_in(entry: Entry) -> dict[int, list[float]] | None:
    """None if the labels have been edited, or come from a version that gave no intervals."""
    if "intervals" not in entry:
        return None
    return {int(k): [entry["shares"].get(k, 0.0), *x] for k, x in entry["intervals"].items()}
