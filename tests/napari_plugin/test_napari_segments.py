"""Segmenting, painting marks, and saving them."""

import numpy as np
import pytest
from driving import overlap
from PIL import Image
from qtpy.QtWidgets import QFileDialog

from dpyseg.api.cli.main import main
from dpyseg.models import DPY


def mark_both_discs(window, image):
    window.press(window.panel.paint)
    window.layers["discs marks"].selected_label = 7
    window.drag(image, (40, 30), (45, 35), (50, 40))
    window.drag(image, (40, 100), (45, 105), (50, 110))
    window.settle()


def test_the_segments_are_the_librarys_counted_from_one(window, image, plain):
    assert window.panel.detail.value() == DPY().detail
    window.segment()
    assert np.array_equal(window.layers["discs segments"].data, plain.labels + 1)
    assert window.message == f"discs has {plain.count} segments."

    window.press(window.panel.uncertainty)
    window.settle()
    assert np.array_equal(window.layers["discs uncertainty"].data, plain.uncertainty)
    assert window.panel.image.count() == 1
    window.press(window.panel.uncertainty)
    assert window.names == ["discs", "discs segments"]


def test_releasing_the_brush_segments_with_the_marks(window, image, truth, plain, gate):
    window.press(window.panel.paint)
    marks = window.layers["discs marks"]
    marks.selected_label = 7
    window.drag(image, (40, 30), (45, 35), (50, 40), release=False)
    marks.refresh()
    assert marks.data[45, 35] == 7 and not window.panel.is_busy and not gate.calls
    window.release(image, (50, 40))
    window.settle()
    assert len(gate.calls) == 1
    assert overlap(window.layers["discs segments"].data == 7, truth == 2) > 0.9
    assert window.layers.selection.active == marks and marks.mode == "paint"

    window.drag(image, (40, 100), (45, 105), (50, 110))
    window.settle()
    assert overlap(window.layers["discs segments"].data == 7, truth >= 2) > 0.9
    window.undo_key()
    window.settle()
    assert overlap(window.layers["discs segments"].data == 7, truth == 2) > 0.9
    window.undo_key()
    window.settle()
    assert np.array_equal(window.layers["discs segments"].data, plain.labels + 1)


def test_marks_may_name_everything(window, image, plain):
    window.press(window.panel.exhaustive)
    window.segment()
    assert window.message == f"discs has {plain.count} segments."  # until there is a mark
    mark_both_discs(window, image)
    window.press(window.panel.new_label)
    window.drag(image, (10, 20), (10, 70), (10, 120))
    window.settle()
    assert np.unique(window.layers["discs segments"].data).tolist() == [7, 8]


def test_segments_that_were_edited_by_hand_are_kept(window, image):
    window.segment()
    edited = window.layers["discs segments"]
    first = edited.data.copy()
    window.segment()
    assert window.names == ["discs", "discs segments"]
    edited.paint((5, 5), 99)
    window.segment()
    assert edited.name == "discs segments (edited)" and edited.data[5, 5] == 99
    assert np.array_equal(window.layers["discs segments"].data, first)


@pytest.mark.filterwarnings("ignore::dpyseg.FitWarning")
def test_the_commands_read_marks_from_the_file_menu(
    window, image, pixels, truth, tmp_path, monkeypatch
):
    mark_both_discs(window, image)
    window.press(window.panel.new_label)
    window.drag(image, (10, 20), (10, 70), (10, 120))
    window.settle()
    monkeypatch.chdir(tmp_path)
    for folder in ("photos", "marks"):
        (tmp_path / folder).mkdir()
    Image.fromarray(pixels).save("photos/discs.png")
    saved = tmp_path / "marks/discs.tif"
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_, **__: (str(saved), ""))
    menu = window.viewer.window.file_menu
    menu.aboutToShow.emit()
    next(x for x in menu.actions() if x.text().startswith("Save Selected")).trigger()

    assert main(["segment", "photos", "--markers", "marks", "--out", "segmented"]) == 0
    shown = window.layers["discs segments"].data.copy()
    assert np.array_equal(Image.open("segmented/labels/discs.png"), shown)
    assert main(["teach", "photos", "--markers", "marks", "--out", "taught", "--jobs", "1"]) == 0
    assert overlap(np.array(Image.open("taught/labels/discs.png")) == 7, truth >= 2) > 0.9

    for name in ("discs marks", "discs segments"):
        window.layers.remove(name)
    (opened,) = window.viewer.open(saved, plugin="napari")
    window.choose(window.panel.marks, opened.name)
    window.settle()
    assert np.array_equal(window.layers["discs segments"].data, shown)


def test_a_reopened_panel_goes_on_with_the_marks(window, image, truth):
    mark_both_discs(window, image)
    window.dock.destroyOnClose()
    window.layers.remove("discs segments")
    window.open_panel()
    window.segment()
    assert overlap(window.layers["discs segments"].data == 7, truth >= 2) > 0.9
