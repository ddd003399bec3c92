"""Working a real napari window as a person does, with Qt's mouse and key events."""

import time

import numpy as np
from qtpy.QtCore import QEventLoop, QPoint, Qt, QTimer
from qtpy.QtTest import QTest

LEFT = Qt.MouseButton.LeftButton


def pause(milliseconds):
    """Unlike `QTest.qWait`, an event loop lets other Python threads run."""
    loop = QEventLoop()
    QTimer.singleShot(milliseconds, loop.quit)
    loop.exec()


def overlap(first, second):
    return (first & second).sum() / (first | second).sum()


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        pause(10)


class Window:
    def __init__(self, viewer):
        self.viewer, self.layers = viewer, viewer.layers
        self.open_panel()

    def open_panel(self):
        self.dock, self.panel = self.viewer.window.add_plugin_dock_widget("dpyseg")
        pause(50)

    @property
    def names(self):
        return [layer.name for layer in self.layers]

    @property
    def message(self):
        return self.panel.message.text()

    @property
    def canvas(self):
        return self.viewer.window._qt_viewer.canvas

    def add(self, data, **options):
        layer = self.viewer.add_image(data, **options)
        pause(50)
        self.viewer.reset_view()
        return layer

    def segment(self):
        self.press(self.panel.segment)
        self.settle()

    def settle(self):
        pause(30)
        wait_until(lambda: not self.panel.is_busy)

    def press(self, button):
        assert button.isEnabled() and button.isVisible()
        QTest.mouseClick(button, LEFT, pos=QPoint(8, button.height() // 2))

    def choose(self, box, text):
        assert (row := box.findText(text)) >= 0
        box.setCurrentIndex(row)
        box.activated.emit(row)

    def object_mode(self):
        bar = self.panel.modes.tabBar()
        QTest.mouseClick(bar, LEFT, pos=bar.tabRect(1).center())
        pause(30)

    def click(self, layer, pixel):
        self.drag(layer, pixel)

    def drag(self, layer, *pixels, release=True):
        """Along a path in the layer's own rows and columns."""
        path, widget = [self._on_screen(layer, pixel) for pixel in pixels], self.canvas.native
        QTest.mousePress(widget, LEFT, pos=path[0])
        for point in path[1:]:
            pause(30)  # napari skips moves that come faster
            QTest.mouseMove(widget, point)
        pause(30)
        if release:
            self.release(layer, pixels[-1])

    def release(self, layer, pixel):
        QTest.mouseRelease(self.canvas.native, LEFT, pos=self._on_screen(layer, pixel))
        pause(30)

    def undo_key(self):
        QTest.keyClick(self.canvas.native, Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)

    def _on_screen(self, layer, pixel):
        camera = self.viewer.scene.camera
        offset = (np.array(layer.data_to_world(pixel)) - camera.center[-2:]) * camera.zoom
        widget = self.canvas.native
        return QPoint(round(widget.width() / 2 + offset[1]), round(widget.height() / 2 + offset[0]))
