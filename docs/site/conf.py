"""Sphinx settings for `make docs`.

The source folder is the repository's root, so that links between the README, the manual and the
notebooks are the same relative paths here as on a git host.
"""

import shutil
import sys
from importlib.metadata import version as installed_version
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.pycode import ModuleAnalyzer

sys.path.insert(0, str(Path(__file__).parent))

project = html_title = "dpyseg"
release = installed_version("dpyseg")
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.mathjax",
    "sphinx.ext.napoleon",
    "sphinx-mathjax-offline",
    "sphinx_copybutton",
    "sphinxarg.ext",
    "reference",
]

root_doc = "README"
include_patterns = ["README.md", "DEVELOPERS.md", "CHANGELOG.md", "docs/**", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build", "src"]  # folders that are slow to search
nitpicky = True

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the tests execute the notebooks

default_role = "py:obj"
add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_google_docstring = napoleon_use_param = False
highlight_language = "none"  # the indented blocks of docstrings are equations
python_maximum_signature_line_length = 120
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = False
copybutton_exclude = ".linenos, .gp, .go"

#: The sidebar. A page that is missing from it fails the build.
SECTIONS = {
    "Manual": [
        "docs/segmenting",
        "docs/presets",
        "docs/bands",
        "docs/large-scenes",
        "docs/uncertainty",
        "docs/steering",
        "docs/teaching",
        "docs/marker-files",
        "docs/napari",
        "docs/learning",
        "docs/discovering",
        "docs/output-folders",
        "docs/exporting",
        "docs/recursive-lda",
        "docs/saving",
        "docs/preprocessing",
        "docs/variants",
        "docs/cookbook",
        "docs/fitting",
        "docs/studies",
        "docs/diagnostics",
        "docs/reference-posterior",
        "docs/notebooks",
    ],
    "Models": ["docs/dpy", "docs/hpy", "docs/multi-image-dpy"],
    "Reference": ["docs/site/command-line", "docs/site/api/index"],
    "Project": ["docs/benchmarks", "DEVELOPERS", "CHANGELOG"],
}


def toctree(pages: list[str], option: str) -> str:
    return "\n".join(["\n```{toctree}", ":hidden:", option, "", *pages, "```\n"])


def add_toctrees(app: Sphinx, page: str, source: list[str]) -> None:
    """A git host would show these directives as code, so the Markdown files do not hold them."""
    if page == root_doc:
        source[0] += "".join(toctree(v, f":caption: {k}") for k, v in SECTIONS.items())
    elif page == "docs/notebooks":
        source[0] += toctree(["/notebooks/*"], ":glob:")


def add_index_page(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.name == "html":
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    # The overloads of `fit` serve type checkers, and would hide its options and their defaults.
    fitting = ModuleAnalyzer.for_module("dpyseg.api.fitting")
    fitting.analyze()
    fitting.overloads.clear()
    app.connect("source-read", add_toctrees)
    app.connect("build-finished", add_index_page)
