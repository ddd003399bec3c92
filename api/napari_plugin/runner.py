"""One background thread, on which the latest request of each kind wins."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from qtpy.QtCore import QObject, QTimer, Signal

POLL = 10  # milliseconds


class Job(NamedTuple):
    activity: str  #: what to tell the person meanwhile
    work: Callable[[], Any]  #: called in the background
    deliver: Callable[[Any], None]  #: called with the result, on the GUI thread


class Runner(QObject):
    """A fit cannot be interrupted, so one that is no longer wanted ends unheard.

    The GUI thread polls for the result. The other thread therefore never touches a Qt object,
    which may have been deleted by the time that the fit ends.
    """

    changed = Signal()
    failed = Signal(object)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._pool = ThreadPoolExecutor(1, "dpyseg")
        self._wanted: dict[Hashable, Job] = {}  # the running job stays here until it is replaced
        self._running: tuple[Hashable, Job, Future[Any]] | None = None
        self._timer = QTimer(self)
        self._timer.setInterval(POLL)
        self._timer.timeout.connect(self._poll)

    @property
    def activity(self) -> str:
        """That of the next job whose result is wanted, or nothing."""
        return next((job.activity for job in self._wanted.values()), "")

    def submit(self, kind: Hashable, job: Job) -> None:
        """Replace any job of the same kind, be it waiting or running."""
        self._wanted[kind] = job
        self._timer.start()
        self.changed.emit()

    def cancel(self, kind: Hashable) -> None:
        if self._wanted.pop(kind, None):
            self.changed.emit()

    def close(self) -> None:
        """Return at once. A running job ends in its own time."""
        self._wanted.clear()
        self._timer.stop()
        self._pool.shutdown(wait=False)

    def _poll(self) -> None:
        if self._running:
            kind, job, future = self._running
            if not future.done():
                return
            self._running = None
            if self._wanted.get(kind) is job:
                del self._wanted[kind]
                try:
                    job.deliver(future.result())
                except Exception as error:
                    self.failed.emit(error)
                self.changed.emit()
        if self._wanted:
            kind, job = next(iter(self._wanted.items()))
            self._running = kind, job, self._pool.submit(job.work)
        else:
            self._timer.stop()
