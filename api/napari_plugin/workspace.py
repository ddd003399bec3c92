"""The work on one image: which change starts which fit, and where its result goes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image, Labels, Layer
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QApplication

from dpyseg.api.napari_plugin.fitter import Fitter, Object, Segments, Settings, uncertainty_of
from dpyseg.api.napari_plugin.overlays import Overlays
from dpyseg.api.napari_plugin.planes import pixels_of
from dpyseg.api.napari_plugin.prompts import TOOLS, Prompts
from dpyseg.api.napari_plugin.runner import Job, Runner

_JOBS = ("segments", "object", "uncertainty")  # each is named after the layer that it fills
_TRANSFORMS = ("scale", "translate", "rotate", "shear", "affine", "units")


@dataclass(frozen=True)
class Choices:
    """The state of the panel's controls."""

    settings: Settings = field(default_factory=Settings)
    object_mode: bool = False
    uncertainty: bool = False


class Workspace:
    """A job delivers to the workspace that asked for it, so no result reaches another image."""

    def __init__(
        self, viewer: Viewer, image: Image, runner: Runner, say: Callable[[str], None]
    ) -> None:
        self.image, self._runner, self._say = image, runner, say
        self.overlays = Overlays(viewer, image)
        self.prompts = Prompts(self.overlays, self._select)
        self._choices = Choices()
        self._fitter = Fitter(pixels_of(image))
        self._segments: Segments | None = None
        self._object: Object | None = None  # only while it answers the current prompt
        self._follows_settings = False
        self._fitted_marks: np.ndarray | None = None
        # Some of napari's tools report a change to the marks before they make it.
        self._soon = QTimer()
        self._soon.setSingleShot(True)
        self._soon.timeout.connect(self._read_marks)
        image.events.data.connect(self._on_pixels)
        for name in _TRANSFORMS:
            image.events[name].connect(self._on_transform)
        self._watch(self.overlays.left_over("marks"))

    @property
    def can_keep(self) -> bool:
        return self._object is not None

    def choose(self, choices: Choices) -> None:
        before, self._choices = self._choices, choices
        if choices.settings != before.settings and self._follows_settings:
            self.segment()
        if choices.settings.pretrained != before.settings.pretrained and self._is_prompted:
            self._select()
        if choices.object_mode != before.object_mode:
            self._show_mode()
        if (choices.object_mode, choices.uncertainty) != (before.object_mode, before.uncertainty):
            self._update_uncertainty()

    def segment(self) -> None:
        marks = self.overlays.get("marks")
        self._fitted_marks = None if marks is None else np.array(marks.data)
        self._follows_settings = True
        work = partial(self._fitter.segment, self._fitted_marks, self._choices.settings)
        self._submit("segments", "Segmenting", work, self._on_segments)

    def paint(self, new_label: bool = False) -> None:
        """Hand over the brush, on a new layer of marks if there is none."""
        if self.overlays.get("marks") is None:
            self._watch(self.overlays.add("marks"))
        if new_label:
            marks = self.overlays.get("marks")
            marks.selected_label = int(np.max(marks.data)) + 1
        self.overlays.use("marks", "paint")

    def use_marks(self, layer: Labels | None) -> None:
        self._watch(layer)
        if layer is not None or self._follows_settings:
            self.segment()

    def keep(self) -> None:
        """Give the mask as it is shown a new id. Objects that were kept earlier stay whole."""
        overlays = self.overlays
        mask = overlays.get("object").data > 0
        if (kept := overlays.get("kept objects")) is None or not overlays.suits(kept):
            kept = overlays.left_over("kept objects") or overlays.add("kept objects")
            overlays.adopt("kept objects", kept)
        free, number = mask & (kept.data == 0), int(np.max(kept.data)) + 1
        if not free.any():
            raise ValueError("there is nothing to keep: the mask has no pixel outside kept objects")
        kept.data_setitem(np.nonzero(free), number)  # which napari can undo
        taken = int(mask.sum() - free.sum())
        overlays.remove("object", even_if_edited=not taken)
        self.prompts.begin_next()
        self.prompts.use("inside")
        rest = f", without {taken:,} pixels that earlier objects have" if taken else ""
        self._say(f"Kept as object {number}{rest}. Click on the next one.")

    def on_removed(self, layer: Layer) -> None:
        """What a deleted layer was waiting for, or had asked for, is no longer wanted."""
        if (role := self.overlays.role_of(layer)) is None:
            return
        if role == "marks":
            self._watch(None)
        self.overlays.release(role)
        if role in ("marks", "segments"):
            self._runner.cancel((self, "segments"))
        elif role in TOOLS:
            self.prompts.read_soon()
        elif role in _JOBS:
            self._runner.cancel((self, role))
        if role == "object":
            self._object = None

    def close(self) -> None:
        """The layers stay, as ordinary ones."""
        self._cancel()
        self._watch(None)
        self.prompts.close()
        self.image.events.data.disconnect(self._on_pixels)
        for name in _TRANSFORMS:
            self.image.events[name].disconnect(self._on_transform)

    @property
    def _is_prompted(self) -> bool:
        return bool(self.prompts.current.inside or self.prompts.current.box)

    def _submit(self, kind: str, verb: str, work: Callable[[], Any], deliver: Any) -> None:
        self._say("")
        self._runner.submit((self, kind), Job(f"{verb} {self.image.name}…", work, deliver))

    def _cancel(self) -> None:
        for kind in _JOBS:
            self._runner.cancel((self, kind))

    def _watch(self, marks: Labels | None) -> None:
        # Undo and redo are announced only as `set_data`, which every redrawing also emits.
        names = ("paint", "data", "set_data")
        self._soon.stop()
        if (old := self.overlays.get("marks")) is not None:
            self.overlays.release("marks")
            for name in names:
                old.events[name].disconnect(self._on_marks)
        self._fitted_marks = None if marks is None else np.array(marks.data)
        if marks is not None:
            self.overlays.adopt("marks", marks)
            for name in names:
                marks.events[name].connect(self._on_marks)

    def _on_marks(self) -> None:
        self._soon.start(0)

    def _read_marks(self) -> None:
        if QApplication.mouseButtons() != Qt.MouseButton.NoButton:  # a stroke may be unfinished
            self._soon.start(50)
        elif not np.array_equal(self.overlays.get("marks").data, np.asarray(self._fitted_marks)):
            self.segment()

    def _on_transform(self) -> None:
        self.overlays.follow_image()

    def _on_pixels(self) -> None:
        self._cancel()
        self._fitter = Fitter(pixels_of(self.image))
        self._segments = self._object = None
        for role in (*_JOBS, "next click"):
            self.overlays.remove(role)
        for role in ("marks", "kept objects"):
            if (layer := self.overlays.get(role)) is not None and not self.overlays.suits(layer):
                self.on_removed(layer)
        self._say(f"The pixels of {self.image.name} have changed, so its results were removed.")

    def _select(self) -> None:
        self._object = None
        if self._is_prompted:
            work = partial(self._fitter.select, self.prompts.current, self._choices.settings)
            self._submit("object", "Selecting in", work, self._on_object)
            return
        self._runner.cancel((self, "object"))
        self.overlays.remove("object")
        self.overlays.remove("next click")
        self._update_uncertainty()
        self._say("Click inside the object, or draw a box around it.")

    def _on_segments(self, found: Segments) -> None:
        self._segments = found
        self.overlays.write("segments", found.labels)
        self.overlays.show(("segments",), not self._choices.object_mode)
        if not self._choices.object_mode:
            self._update_uncertainty()
        self._report()

    def _on_object(self, found: Object) -> None:
        self._object = found
        self.overlays.write("object", found.mask)
        self.overlays.write("next click", np.array([found.next_click]))
        self.overlays.get("next click").editable = False
        self.overlays.show(("object", "next click"), self._choices.object_mode)
        if self._choices.object_mode:
            self._update_uncertainty()
        self._report()

    def _on_uncertainty(self, chances: np.ndarray) -> None:
        self.overlays.write("uncertainty", chances)
        self._report()

    def _report(self) -> None:
        if self._choices.object_mode and self._object:
            share = self._object.mask.mean()
            self._say(f"The object covers {share:.1%}. A click in the yellow ring would help most.")
        elif not self._choices.object_mode and self._segments:
            count = self._segments.result.count
            self._say(f"{self.image.name} has {count} segment{'s' * (count != 1)}.")

    def _show_mode(self) -> None:
        self.overlays.show(("segments", "marks"), not self._choices.object_mode)
        self.overlays.show(
            ("object", "kept objects", "next click", *TOOLS), self._choices.object_mode
        )
        self._say("")
        self._report()

    def _update_uncertainty(self) -> None:
        found = self._object if self._choices.object_mode else self._segments
        if found and self._choices.uncertainty:
            work = partial(uncertainty_of, found)
            self._submit("uncertainty", "Finding the uncertainty of", work, self._on_uncertainty)
        else:
            # It is removed and not hidden, so that an outdated one cannot be shown again.
            self._runner.cancel((self, "uncertainty"))
            self.overlays.remove("uncertainty")
