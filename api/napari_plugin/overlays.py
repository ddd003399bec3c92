"""The layers that the plugin lays over one image."""

from colorsys import hsv_to_rgb
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Image, Labels, Layer, Points, Shapes

from dpyseg.api.napari_plugin.planes import placement_of, shape_of

ROLE = "dpyseg"  #: the key in a layer's metadata that says what it shows
INSIDE, OUTSIDE, SUGGESTED, OBJECT = "#00e676", "#ff1744", "#ffea00", "#00b0ff"
_OBJECT_COLOURS = {None: "transparent", 0: "transparent", 1: OBJECT}
# napari's own colour for label 1 is a dark brown, which is lost on most photographs. A step of the
# golden ratio keeps the hues of neighbouring ids far apart.
_ID_COLOURS = [
    (0, 0, 0, 0),
    *((*hsv_to_rgb((0.8 + 0.618 * n) % 1, 0.9 - 0.2 * (n % 3), 1), 1) for n in range(54)),
]
_CLICK = {"ndim": 2, "border_color": "white", "border_width": 0.15}
_RING = {"ndim": 2, "face_color": "transparent", "border_color": SUGGESTED, "border_width": 0.2}

#: By role, from the bottom to the top.
STYLES: dict[str, tuple[type[Layer], dict[str, Any]]] = {
    "segments": (Labels, {"opacity": 0.5, "colormap": _ID_COLOURS}),
    "kept objects": (Labels, {"opacity": 0.6, "colormap": _ID_COLOURS}),
    "object": (Labels, {"opacity": 0.5, "colormap": _OBJECT_COLOURS}),
    "uncertainty": (Image, {"colormap": "inferno", "contrast_limits": (0, 0.5), "opacity": 0.8}),
    "marks": (Labels, {"opacity": 1.0, "colormap": _ID_COLOURS}),
    "next click": (Points, _RING),
    "box": (Shapes, {"ndim": 2, "face_color": "transparent", "edge_color": "white", "opacity": 1}),
    "outside": (Points, _CLICK | {"face_color": OUTSIDE, "symbol": "square"}),
    "inside": (Points, _CLICK | {"face_color": INSIDE}),
}


class Overlays:
    """At most one layer in each role. Any may be renamed, moved, edited or deleted at any time."""

    def __init__(self, viewer: Viewer, image: Image) -> None:
        self.viewer, self.image = viewer, image
        self._layers: dict[str, Layer] = {}
        self._written: dict[str, np.ndarray] = {}  # labels as the plugin left them

    def get(self, role: str) -> Any:
        """The layer, or None."""
        return self._layers.get(role)

    def role_of(self, layer: Layer) -> str | None:
        # Not `is`, because napari hands plugins a new proxy of a layer each time.
        return next((role for role, own in self._layers.items() if own == layer), None)

    def suits(self, layer: Layer) -> bool:
        """Whether a layer holds a label for each pixel of the image."""
        is_labels = isinstance(layer, Labels) and not layer.multiscale
        return is_labels and tuple(layer.data.shape) == shape_of(self.image)

    def left_over(self, role: str) -> Labels | None:
        """The labels that an earlier panel made in this role."""
        name = f"{self.image.name} {role}"
        return next((x for x in self.viewer.layers if x.name == name and self.suits(x)), None)

    def add(self, role: str, data: Any = None) -> Any:
        """A new layer, which leaves the person's selection, and so their tool, as it is."""
        kind, style = STYLES[role]
        shape = shape_of(self.image)
        if kind is Points:
            style = style | {"size": max(shape) / (28 if role == "next click" else 50)}
        elif kind is Shapes:
            style = style | {"edge_width": max(shape) / 300}
        elif data is None:
            data = np.zeros(shape, np.uint16)
        name, placement = f"{self.image.name} {role}", placement_of(self.image)
        layer = kind(data, name=name, metadata={ROLE: role}, **style, **placement)
        if kind is Labels:
            layer.brush_size = max(1, round(max(shape) / 60))
        elif kind is Image:
            layer.colorbar.visible = True
        layers = self.viewer.layers
        lower = [self.get(each) for each in list(STYLES)[: list(STYLES).index(role)]]
        position = max(layers.index(each) for each in [self.image, *lower] if each is not None)
        active = layers.selection.active
        layers.append(layer)
        layers.move(len(layers) - 1, position + 1)
        layers.selection.active = active
        self._layers[role] = layer
        return layer

    def adopt(self, role: str, layer: Layer) -> None:
        self._layers[role] = layer
        self.follow_image()

    def release(self, role: str) -> None:
        """Leave the layer to the person."""
        self._layers.pop(role, None)
        self._written.pop(role, None)

    def write(self, role: str, data: np.ndarray) -> None:
        """Show a result. If the last one was edited by hand, that stays as a layer of its own."""
        self._spare_edits(role)
        if (layer := self.get(role)) is None:
            layer = self.add(role, data.copy())
        else:
            layer.data = data.copy()
        if isinstance(layer, Labels):
            self._written[role] = data

    def remove(self, role: str, even_if_edited: bool = False) -> None:
        if not even_if_edited:
            self._spare_edits(role)
        if (layer := self.get(role)) is not None:
            self.release(role)
            self.viewer.layers.remove(layer)

    def show(self, roles: tuple[str, ...], visible: bool) -> None:
        for role in self._layers.keys() & roles:
            self._layers[role].visible = visible

    def use(self, role: str, mode: str) -> None:
        """Put one of napari's tools in the person's hand."""
        layer = self._layers[role]
        layer.visible = True
        self.viewer.layers.selection.active = layer
        layer.mode = mode

    def follow_image(self) -> None:
        placement = placement_of(self.image)
        for layer in self._layers.values():
            for name, value in placement.items():
                setattr(layer, name, value)

    def _spare_edits(self, role: str) -> None:
        # Comparing the pixels also finds edits from the console, of which no event tells.
        layer = self.get(role)
        if role in self._written and not np.array_equal(layer.data, self._written[role]):
            self.release(role)
            layer.name += " (edited)"
            del layer.metadata[ROLE]
