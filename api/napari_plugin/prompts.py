"""The clicks and the box that describe an object, with the undo that napari's points lack."""

from collections.abc import Callable
from typing import Any

import numpy as np
from qtpy.QtCore import QTimer

from dpyseg.api.napari_plugin.fitter import Point, Prompt
from dpyseg.api.napari_plugin.overlays import Overlays

#: napari's mode for each of the layers.
TOOLS = {"inside": "add", "outside": "add", "box": "add_rectangle"}


class Prompts:
    """Reads the layers after each change, and calls `on_change` if they say something new."""

    def __init__(self, overlays: Overlays, on_change: Callable[[], None]) -> None:
        self._overlays, self._on_change = overlays, on_change
        self._history = [Prompt()]
        # napari's tools are still using a layer when it reports a change, so reading waits.
        self._soon = QTimer()
        self._soon.setSingleShot(True)
        self._soon.timeout.connect(self._read)

    @property
    def current(self) -> Prompt:
        return self._history[-1]

    @property
    def can_undo(self) -> bool:
        return len(self._history) > 1

    def use(self, tool: str) -> None:
        self._layer(tool)
        self._overlays.use(tool, TOOLS[tool])

    def undo(self, _layer: Any = None) -> None:
        if self.can_undo:
            self._history.pop()
            self._show()

    def clear(self) -> None:
        if self.current != Prompt():
            self._history.append(Prompt())
            self._show()

    def begin_next(self) -> None:
        self._history = [Prompt()]
        self._show()

    def read_soon(self, event: Any = None) -> None:
        if getattr(event, "action", None) not in ("adding", "removing", "changing"):
            self._soon.start(0)

    def close(self) -> None:
        self._soon.stop()
        for tool in TOOLS:
            if (layer := self._overlays.get(tool)) is not None:
                layer.events.data.disconnect(self.read_soon)
                layer.bind_key("Control-Z", None, overwrite=True)

    def _layer(self, tool: str) -> Any:
        if (layer := self._overlays.get(tool)) is None:
            layer = self._overlays.add(tool)
            layer.events.data.connect(self.read_soon)
            layer.bind_key("Control-Z", self.undo, overwrite=True)
        return layer

    def _read(self) -> None:
        box, shapes = None, self._data("box")
        # A click with the box tool draws a speck, which nobody means as a box.
        for corners in (shape for shape in shapes if np.ptp(shape, axis=0).min() >= 2):
            box = _point(corners.min(0)), _point(corners.max(0))
        inside, outside = (tuple(map(_point, self._data(tool))) for tool in ("inside", "outside"))
        if len(shapes) > (box is not None):
            self._show_box(box)
        if (prompt := Prompt(inside, outside, box)) != self.current:
            self._history.append(prompt)
            self._on_change()

    def _data(self, tool: str) -> Any:
        layer = self._overlays.get(tool)
        return [] if layer is None else layer.data

    def _show(self) -> None:
        for tool, points in (("inside", self.current.inside), ("outside", self.current.outside)):
            if points or len(self._data(tool)):
                layer = self._layer(tool)
                layer.selected_data = set()
                layer.data = np.reshape(points, (-1, 2))
        self._show_box(self.current.box)
        self._on_change()

    def _show_box(self, box: tuple[Point, Point] | None) -> None:
        if box or len(self._data("box")):
            layer = self._layer("box")
            layer.selected_data = set()
            layer.data = []
            if box:
                layer.add_rectangles(np.array(box))


def _point(coordinates: np.ndarray) -> Point:
    # Shapes are stored as float32, and a box must read back as it was written.
    row, column = coordinates.astype(np.float32).tolist()
    return row, column
