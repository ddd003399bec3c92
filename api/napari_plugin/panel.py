"""The dock widget, which connects the controls to the workspace of the chosen image."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from napari import Viewer
from napari.layers import Image, Labels, Layer
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QComboBox, QOpenGLWidget

from dpyseg.api.napari_plugin.controls import Controls
from dpyseg.api.napari_plugin.fitter import Prompt, Settings
from dpyseg.api.napari_plugin.overlays import ROLE
from dpyseg.api.napari_plugin.planes import level_of, shape_of, slice_in_view
from dpyseg.api.napari_plugin.runner import Runner
from dpyseg.api.napari_plugin.workspace import Choices, Workspace

ERROR_STYLE = "color: #f4564e"  # legible in the dark theme and in the light one


class Panel(Controls):
    """napari passes its viewer to a parameter of this name."""

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        self._viewer = napari_viewer
        self._workspaces: dict[Image, Workspace] = {}
        self._images: list[Image] = []  # as listed in `image`
        self._marks: list[Labels | None] = []  # as listed in `marks`
        self._chosen: Image | None = None
        self._said, self._is_error, self._is_closed = "", False, False
        self._runner = Runner(self)
        self._runner.changed.connect(self._show_state)
        self._runner.failed.connect(self._complain)
        self._connect_controls()
        layers = napari_viewer.layers
        self._subscriptions = [
            (layers.events.inserted, self._list_layers),
            (layers.events.renamed, self._list_layers),
            (layers.events.removing, self._make_canvas_current),
            (layers.events.removed, self._on_removed),
            (layers.selection.events.active, self._show_state),
        ]
        for emitter, callback in self._subscriptions:
            emitter.connect(callback)
        if self._is_input(layers.selection.active):
            self._choose_image(layers.selection.active)
        self._list_layers()

    @property
    def is_busy(self) -> bool:
        return bool(self._runner.activity)

    def event(self, event: QEvent) -> bool:
        # napari's close button takes the widget out of its dock, and sends it no close event.
        is_undocked = event.type() == QEvent.Type.ParentChange and self.parent() is None
        if is_undocked or event.type() == QEvent.Type.Close:
            self._stop()
        return super().event(event)

    def _connect_controls(self) -> None:
        actions: dict[Any, Callable[[Workspace], None]] = {
            self.segment: Workspace.segment,
            self.paint: Workspace.paint,
            self.new_label: lambda workspace: workspace.paint(new_label=True),
            self.undo: lambda workspace: workspace.prompts.undo(),
            self.clear: lambda workspace: workspace.prompts.clear(),
            self.keep: Workspace.keep,
        }
        for tool, button in self.tools.items():
            actions[button] = partial(_use_tool, tool)
        for button, action in actions.items():
            button.clicked.connect(lambda _=False, action=action: self._act(action))
        self.copy_slice.clicked.connect(self._copy_slice)
        self.image.activated.connect(lambda row: self._choose_image(self._images[row]))
        self.marks.activated.connect(
            lambda row: self._act(lambda workspace: workspace.use_marks(self._marks[row]))
        )
        self.detail.valueChanged.connect(self._on_choices)
        for switch in (self.pretrained, self.exhaustive, self.uncertainty):
            switch.toggled.connect(self._on_choices)
        self.modes.currentChanged.connect(self._on_mode)

    def _stop(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        for emitter, callback in self._subscriptions:
            emitter.disconnect(callback)
        self._runner.close()
        while self._workspaces:
            self._workspaces.popitem()[1].close()

    @property
    def _workspace(self) -> Workspace | None:
        return self._workspaces.get(self._chosen)

    @staticmethod
    def _is_input(layer: Layer | None) -> bool:
        return isinstance(layer, Image) and ROLE not in layer.metadata

    def _act(self, action: Callable[[Workspace], None]) -> None:
        try:
            if self._workspace:
                action(self._workspace)
        except Exception as error:
            self._complain(error)
        self._list_layers()

    def _on_choices(self, _value: Any = None) -> None:
        settings = Settings(
            self.detail.value(), self.pretrained.isChecked(), self.exhaustive.isChecked()
        )
        choices = Choices(settings, self.modes.currentIndex() == 1, self.uncertainty.isChecked())
        self._act(lambda workspace: workspace.choose(choices))

    def _on_mode(self, index: int) -> None:
        self._on_choices()
        if index == 1:
            self._act(partial(_use_tool, "inside"))
        elif self._workspace and self._workspace.overlays.get("marks") is not None:
            self._act(Workspace.paint)
        else:
            self._viewer.layers.selection.active = self._chosen

    def _choose_image(self, image: Image | None) -> None:
        self._chosen = image
        if image is not None and image.ndim == 2 and image not in self._workspaces:
            self._workspaces[image] = Workspace(self._viewer, image, self._runner, self._say)
        self._say("")
        self._on_choices()

    def _copy_slice(self) -> None:
        try:
            layer = slice_in_view(self._chosen, self._viewer.dims)
        except Exception as error:
            self._complain(error)
        else:
            self._viewer.layers.append(layer)
            self._choose_image(layer)

    def _make_canvas_current(self, _event: Any) -> None:
        # napari 0.10 frees a removed layer's buffers in whichever OpenGL context is current. If
        # that is Qt's own, a later drawing crashes the process.
        root = self
        while root.parentWidget() is not None:  # `window()` would stop at a floating dock
            root = root.parentWidget()
        for canvas in root.findChildren(QOpenGLWidget)[:1]:
            canvas.makeCurrent()

    def _on_removed(self, event: Any) -> None:
        if removed := self._workspaces.pop(event.value, None):
            removed.close()
        for workspace in self._workspaces.values():
            workspace.on_removed(event.value)
        self._list_layers()

    def _list_layers(self, _event: Any = None) -> None:
        layers = list(self._viewer.layers)
        self._images = [layer for layer in layers if self._is_input(layer)]
        if self._chosen not in (self._images or [None]):
            self._choose_image(self._images[-1] if self._images else None)
        _fill(self.image, self._images, self._chosen)
        self._marks, marks = [None], None
        if workspace := self._workspace:
            marks = workspace.overlays.get("marks")
            others = [each.overlays for each in self._workspaces.values() if each is not workspace]
            self._marks += [
                layer
                for layer in layers
                if workspace.overlays.suits(layer)
                and layer.metadata.get(ROLE, "marks") == "marks"
                and not any(overlays.role_of(layer) for overlays in others)
            ]
        _fill(self.marks, self._marks, marks)
        self._show_state()

    def _say(self, text: str, is_error: bool = False) -> None:
        self._said, self._is_error = text, is_error
        self._show_state()

    def _complain(self, error: Exception) -> None:
        text = str(error)
        if isinstance(error, MemoryError):
            text = "there is not enough memory"
        elif not isinstance(error, ValueError | OSError):  # dpyseg's own messages are of these
            logging.getLogger(__name__).debug("unexpected error", exc_info=error)
            text = f"{type(error).__name__}: {text}"
        self._say(f"Error: {text}", is_error=True)

    def _show_state(self, _event: Any = None) -> None:
        workspace, image = self._workspace, self._chosen
        for control in (self.modes, self.pretrained, self.uncertainty):
            control.setEnabled(workspace is not None)
        self.note.setText(note := _note_on(image))
        self.note.setVisible(bool(note))
        self.copy_slice.setVisible(image is not None and image.ndim > 2)
        if workspace:
            in_hand = workspace.overlays.role_of(self._viewer.layers.selection.active)
            for tool, button in self.tools.items():
                button.setChecked(tool == in_hand)
            self.undo.setEnabled(workspace.prompts.can_undo)
            self.clear.setEnabled(workspace.prompts.current != Prompt())
            self.keep.setEnabled(workspace.can_keep)
        self.progress.setVisible(self.is_busy)
        self.message.setText(self._said if self._is_error else self._runner.activity or self._said)
        self.message.setStyleSheet(ERROR_STYLE if self._is_error else "")


def _use_tool(tool: str, workspace: Workspace) -> None:
    workspace.prompts.use(tool)


def _fill(box: QComboBox, layers: list[Any], chosen: Layer | None) -> None:
    box.clear()
    box.addItems(["none" if layer is None else layer.name for layer in layers])
    box.setCurrentIndex(layers.index(chosen) if chosen in layers else 0)


def _note_on(image: Image | None) -> str:
    if image is None:
        return "Open an image to begin."
    if image.ndim > 2:
        return f"{image.name} is a stack, and dpyseg segments one 2D image at a time."
    if level := level_of(image):
        rows, columns = shape_of(image)
        return f"Level {level} of the pyramid is used, with {columns}×{rows} pixels."
    return ""
