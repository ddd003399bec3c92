"""Draw the manual's figures. The plate diagrams need Graphviz's `dot`."""

from pathlib import Path

import numpy as np
import pyro
import skimage.data
from PIL import Image

import dpyseg
from dpyseg.analysis.pictures import overlay
from dpyseg.models import DPY, HPY, MultiImageDPY
from dpyseg.preprocessing import Data, Graph, Scene

HERE = Path(__file__).parent

columns = []
for photo in (skimage.data.coffee(), skimage.data.astronaut(), skimage.data.rocket()):
    labels = dpyseg.segment(photo).labels
    pair = Image.fromarray(np.vstack([photo, overlay(photo, labels)]))
    columns.append(pair.resize((440 * pair.width // pair.height, 440), Image.Resampling.LANCZOS))
Image.fromarray(np.hstack(columns)).save(HERE / "result.jpg", quality=88)

data = Data([Scene(Graph.grid(2, 2), {"colour": np.ones((4, 3))})])
for name, model in {"dpy": DPY(), "hpy": HPY(), "multi-image-dpy": MultiImageDPY()}.items():
    pyro.render_model(model, model_args=(data,), filename=str(HERE / f"{name}.svg"))
