"""What happens while a fit runs."""

import sys

import numpy as np
import pytest
import skimage.data
from driving import pause
from qtpy.QtCore import QTimer

import dpyseg
from dpyseg.api import segmenting


@pytest.fixture
def running(window, image, gate):
    window.press(window.panel.paint)
    gate.hold(lambda: window.press(window.panel.segment))
    assert window.message == "Segmenting discs…"


def test_the_event_loop_runs_during_a_fit(window, monkeypatch):
    ticks, during, real = [], [], segmenting.segment

    def counted(*arguments, **options):
        before = len(ticks)
        result = real(*arguments, **options)
        during.append(len(ticks) - before)
        return result

    monkeypatch.setattr(segmenting, "segment", counted)
    window.add(skimage.data.coffee())
    timer = QTimer()
    timer.timeout.connect(lambda: ticks.append(None))
    timer.start(5)
    window.segment()
    timer.stop()
    assert during[0] >= 10  # a fit on the GUI thread would allow none


def test_of_many_requests_only_the_last_is_fitted_and_shown(window, pixels, gate, running):
    shown = []
    window.layers.events.inserted.connect(lambda event: shown.append(event.value.data.copy()))
    marks = window.layers["discs marks"]
    for label, detail in ((3, 0.3), (4, 1.0), (5, 2.0)):
        window.panel.detail.setValue(detail)
        marks.paint((45, 35), label)
        pause(30)
    gate.open()
    window.settle()
    assert [call["detail"] for call in gate.calls] == [0.7, 2.0]
    assert np.array_equal(shown, [dpyseg.segment(pixels, markers=marks.data, detail=2.0).labels])


def test_a_result_goes_to_the_image_that_it_is_of(window, pixels, gate, running):
    window.add(pixels[:, :70], name="half")
    window.choose(window.panel.image, "half")
    gate.open()
    window.segment()
    assert window.names == ["discs", "discs segments", "discs marks", "half", "half segments"]
    for name in ("discs", "half"):
        expected = dpyseg.segment(window.layers[name].data).labels + 1
        assert np.array_equal(window.layers[f"{name} segments"].data, expected)


@pytest.mark.parametrize("event", ["image", "marks", "all", "pixels", "panel"])
def test_a_result_that_is_no_longer_wanted_is_dropped(event, window, image, pixels, gate, running):
    {
        "image": lambda: (window.layers.remove(image), window.add(pixels[::-1], name="discs")),
        "marks": lambda: window.layers.remove("discs marks"),
        "all": window.layers.clear,
        "pixels": lambda: setattr(image, "data", pixels[:50]),
        "panel": window.dock.destroyOnClose,
    }[event]()
    before = window.names
    gate.finish()
    assert window.names == before and not window.panel.is_busy and "Error" not in window.message


def test_a_closed_panel_ignores_its_layers(window, image, gate):
    window.press(window.panel.paint)
    window.object_mode()
    window.dock.destroyOnClose()
    window.layers["discs marks"].paint((5, 5), 1)
    window.layers["discs inside"].add((5, 5))
    pause(200)
    assert not gate.calls and not window.panel.is_busy


def test_an_error_is_a_message_and_the_next_fit_works(window, image, plain, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    window.press(window.panel.pretrained)
    window.segment()
    assert window.message.startswith("Error: pretrained words need transformers")
    window.press(window.panel.pretrained)
    window.settle()
    assert window.message == f"discs has {plain.count} segments."
