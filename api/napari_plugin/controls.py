"""The panel's controls and their layout. `panel.py` gives them their behaviour."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QDoubleSpinBox,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QProgressBar,
    QPushButton,
    QSizePolicy,
    QTabWidget,
    QVBoxLayout,
    QWidget,
)

from dpyseg.api.napari_plugin.fitter import Settings


class Controls(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.image = _layer_list("The layer to work on")
        self.note = _text("")
        self.copy_slice = _button("Copy the slice in view", "Make a 2D layer to work on")
        self.pretrained = _switch("Pretrained", "Use DINOv2-small, which is downloaded once")
        self.uncertainty = _switch("Show uncertainty", "Brighter pixels are more often wrong")
        self.modes = QTabWidget()
        self.modes.addTab(self._segments_page(), "Segments")
        self.modes.addTab(self._object_page(), "Object")
        self.modes.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self.progress = QProgressBar()
        self.progress.setRange(0, 0)
        self.progress.setTextVisible(False)
        self.progress.setFixedHeight(6)
        self.message = _text("")
        self.message.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)

        column, top = QVBoxLayout(self), QFormLayout()
        top.addRow("Image", self.image)
        column.addLayout(top)
        for each in (self.note, self.copy_slice, self.pretrained, self.uncertainty, self.modes):
            column.addWidget(each)
        column.addWidget(self.message)
        column.addWidget(self.progress)
        column.addStretch()
        self.setMinimumWidth(280)

    def _segments_page(self) -> QWidget:
        self.detail = QDoubleSpinBox()
        self.detail.setRange(0.05, 10)
        self.detail.setSingleStep(0.1)
        self.detail.setValue(Settings().detail)
        self.detail.setKeyboardTracking(False)  # or each digit that is typed would start a fit
        self.detail.setToolTip("From about 0.2 (coarse) to 3 (fine)")
        self.segment = _button("Segment", "Segment the image, with its marks if it has any")
        self.marks = _layer_list("A labels layer of the image's size")
        self.paint = _button("Paint marks", "Take the brush")
        self.new_label = _button("New label", "Take the brush, with a label that is unused")
        self.exhaustive = _switch("Marks name everything", "Give unmarked things no own segment")
        page = QWidget()
        form = QFormLayout(page)
        form.addRow("Detail", self.detail)
        form.addRow(self.segment)
        form.addRow(_text("Paint one label to join things, and different labels to part them."))
        form.addRow("Marks", self.marks)
        form.addRow(_row(self.paint, self.new_label))
        form.addRow(self.exhaustive)
        return page

    def _object_page(self) -> QWidget:
        self.tools = {
            "inside": _button("Inside", "Click on the object"),
            "outside": _button("Outside", "Click on what is not the object"),
            "box": _button("Box", "Drag a box around the object"),
        }
        for button in self.tools.values():
            button.setCheckable(True)
        self.undo = _button("Undo", "Take back the last change to the clicks or the box")
        self.clear = _button("Clear", "Remove the clicks and the box")
        self.keep = _button("Keep object", "Give the mask a new id, and begin the next object")
        page = QWidget()
        form = QFormLayout(page)
        form.addRow(_row(*self.tools.values()))
        form.addRow(_text("To move or delete a click, use the select tool of its layer."))
        form.addRow(_row(self.undo, self.clear))
        form.addRow(self.keep)
        return page


def _button(text: str, tip: str) -> QPushButton:
    button = QPushButton(text)
    button.setToolTip(tip)
    return button


def _switch(text: str, tip: str) -> QCheckBox:
    switch = QCheckBox(text)
    switch.setToolTip(tip)
    return switch


def _layer_list(tip: str) -> QComboBox:
    """A long name does not widen the panel."""
    box = QComboBox()
    box.setToolTip(tip)
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    return box


def _text(text: str) -> QLabel:
    label = QLabel(text)
    label.setWordWrap(True)
    label.setTextFormat(Qt.TextFormat.PlainText)
    return label


def _row(*widgets: QWidget) -> QHBoxLayout:
    row = QHBoxLayout()
    for widget in widgets:
        row.addWidget(widget)
    return row
