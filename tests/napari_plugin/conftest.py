import sys
import threading

import napari
import numpy as np
import pytest
from driving import Window, pause, wait_until
from napari.settings import get_settings

import dpyseg
from dpyseg.api import segmenting


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    """The developer's preferences are neither read nor changed."""
    get_settings(tmp_path_factory.mktemp("napari") / "settings.yaml")


@pytest.fixture
def window(monkeypatch):
    """A window with the panel open. A test fails if an exception reaches Qt's event loop."""
    viewer, escaped = napari.Viewer(), []
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, trace: escaped.append(error))
    viewer.window.resize(1200, 800)
    yield Window(viewer)
    viewer.close()
    pause(20)
    for error in escaped:
        raise error


@pytest.fixture(scope="session")
def truth():
    """Two halves, 0 and 1, with the disc 2 in the first and the disc 3 in the second."""
    row, column = np.mgrid[:90, :140]
    parts = (column >= 70).astype(int)
    parts[np.hypot(row - 45, column - 35) < 18] = 2
    parts[np.hypot(row - 45, column - 105) < 18] = 3
    return parts


@pytest.fixture
def pixels(truth):
    palette = np.array([[130, 180, 240], [30, 90, 30], [150, 30, 30], [250, 220, 80]])
    noise = np.random.default_rng(0).normal(0, 4, (*truth.shape, 3))
    return (palette[truth] + noise).clip(0, 255).astype(np.uint8)


@pytest.fixture
def image(window, pixels):
    return window.add(pixels, name="discs")


@pytest.fixture
def plain(pixels):
    """The library's result with no marks."""
    return dpyseg.segment(pixels)


class Gate:
    """Records the real fits, and can hold them back so that a test may act during one."""

    def __init__(self):
        self.calls, self._open, self._segment = [], threading.Event(), segmenting.segment
        self.ended = 0
        self.open()

    def __call__(self, image, **options):
        self.calls.append(options)
        assert threading.current_thread() is not threading.main_thread()
        assert self._open.wait(60)
        try:
            return self._segment(image, **options)
        finally:
            self.ended += 1

    def hold(self, start):
        self._open.clear()
        before = len(self.calls)
        start()
        wait_until(lambda: len(self.calls) > before)

    def open(self):
        self._open.set()

    def finish(self):
        self.open()
        wait_until(lambda: self.ended == len(self.calls))
        pause(500)  # in which an unwanted result would arrive


@pytest.fixture
def gate(monkeypatch):
    assert dpyseg.segment  # which binds the real function to that name, for the tests' own use
    monkeypatch.setattr(segmenting, "segment", gate := Gate())
    yield gate
    gate.open()
