"""A Sphinx extension that writes the API reference, and links and checks the names in the text."""

import inspect
import pkgutil
import re
import shutil
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from docutils import nodes
from numpy.typing import ArrayLike
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.nodes import make_refnode
from sphinx.util.typing import stringify_annotation

FOLDER = Path(__file__).parent / "api"
#: Every public name of these modules gets a page.
MODULES = (
    "dpyseg",
    "dpyseg.models",
    "dpyseg.guides",
    "dpyseg.inference",
    "dpyseg.preprocessing",
    "dpyseg.plots",
    "dpyseg.analysis.pictures",
)
#: Classes that users receive, but have no need to import.
RESULTS = (
    "dpyseg.analysis.comparison.Comparison",
    "dpyseg.analysis.comparison.Row",
    "dpyseg.analysis.study_summary.Summary",
    "dpyseg.analysis.findings.Diagnosis",
    "dpyseg.analysis.findings.Finding",
    "dpyseg.analysis.reference.Quantity",
    "dpyseg.inference.rlda.gibbs.Chain",
)
#: Code in the manual that is looked up: a full name or a class, perhaps with arguments.
NAME = re.compile(r"(dpyseg(?:\.\w+)+|[A-Z]\w+(?:\.\w+)?)(?:\(.*\))?")


def public_names(module_name: str) -> list[str]:
    """The module's `__all__` or, without one, the functions and classes that it defines."""
    module = import_module(module_name)
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module_name and not name.startswith("_")
    ]
    return [
        f"{module_name}.{name}"
        for name in sorted(names, key=str.lower)
        if not inspect.ismodule(getattr(module, name))
    ]


@cache
def documented() -> dict[int, str]:
    """The name under which each public object is described, by the object's id."""
    names = [*(name for module in MODULES for name in public_names(module)), *RESULTS]
    return {id(pkgutil.resolve_name(name)): name for name in reversed(names)}


def description(name: str) -> str:
    """An object's docstring, or the `#:` comment on a constant."""
    value = pkgutil.resolve_name(name)
    if callable(value) or inspect.ismodule(value):
        return inspect.cleandoc(value.__doc__ or "")
    short = name.rpartition(".")[2]
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("dpyseg.") and short in vars(module):
            lines = ModuleAnalyzer.for_module(module_name).find_attr_docs().get(("", short))
            if lines:
                return " ".join(lines).strip()
    return ""


def described(cls: type, method: str) -> bool:
    """Whether one of dpyseg's classes gives this method a docstring."""
    own = (vars(base) for base in cls.__mro__ if base.__module__.startswith("dpyseg"))
    return any(members[method].__doc__ for members in own if method in members)


def write_page(page: str, title: str, *lines: str) -> None:
    path = FOLDER / f"{page}.rst"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([title, "=" * len(title), "", *lines, ""]), "utf-8")


def write_object(name: str) -> str:
    """Write one object's page, and return the page's name."""
    value, (module, _, short) = pkgutil.resolve_name(name), name.rpartition(".")
    if inspect.isclass(value):
        foreign = [c.__name__ for c in value.__mro__ if not c.__module__.startswith("dpyseg")]
        special = [method for method in ("__call__", "__getitem__") if described(value, method)]
        body = [
            f".. autoclass:: {short}",
            "   :members:",
            "   :undoc-members:",
            f"   :inherited-members: {', '.join(foreign)}",
        ]
        if special:
            body.append(f"   :special-members: {', '.join(special)}")
        if value.__bases__ != (object,):
            body.append("   :show-inheritance:")
    elif callable(value):
        body = [f".. autofunction:: {short}"]
    else:
        body = [f".. py:data:: {short}", f"   :value: {value!r}", "", f"   {description(name)}"]
    # `Fit` and `fit` need separate folders on a file system that ignores case.
    page = f"{'classes' if inspect.isclass(value) else 'functions'}/{name}"
    usage = f"``from {module} import {short}``"
    write_page(page, short, f".. currentmodule:: {module}", "", usage, "", *body)
    return page


def contents(names: list[str], pages: list[str], short: bool = True) -> list[str]:
    """A table of names with the first sentence of each, and the sidebar's entries for them."""
    lines = [".. list-table::", "   :class: names", ""]
    for name in names:
        paragraph = " ".join(description(name).split("\n\n")[0].split())
        sentence = re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0]
        target = f"~{name}" if short else name
        lines += [f"   * - :py:obj:`{target}`", f"     - {sentence}"]
    return [*lines, "", ".. toctree::", "   :hidden:", "", *(f"   {page}" for page in pages)]


def write_group(page: str, title: str, names: list[str], *introduction: str) -> None:
    pages = [write_object(name) for name in names if name in documented().values()]
    write_page(page, title, *introduction, "", *contents(names, pages))


def write_reference(app: Sphinx) -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    for module in MODULES:
        write_group(module, module, public_names(module), f".. automodule:: {module}")
    about = "Functions and methods return these classes. You do not need to import them."
    write_group("results", "Other result classes", list(RESULTS), about)
    table = contents(list(MODULES), [*MODULES, "results"], short=False)
    write_page("index", "Python API", *table, "", "See also the :doc:`results`.")


def keep_first_line(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]
) -> None:
    """Napoleon takes all before an attribute's first colon for its type, so give it none."""
    if kind in ("attribute", "property") and lines and lines[0]:
        lines[0] = f": {lines[0]}"


def shorten_signature(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, signature: str, returns: str
) -> tuple[str, str] | None:
    """Call NumPy's `ArrayLike` by its name, as it is two lines long when written out."""
    expanded = stringify_annotation(ArrayLike, "smart")
    if signature and expanded in signature:
        return signature.replace(expanded, "ArrayLike"), returns
    return None


def link_names(app: Sphinx, tree: nodes.document) -> None:
    """Turn names in the Markdown pages into references, so that they are linked and checked."""
    page = app.env.docname
    if page.startswith("docs/site/") or page == "CHANGELOG":  # it may name what has been removed
        return
    for code in list(tree.findall(nodes.literal)):
        match = NAME.fullmatch(code.astext())
        if match and isinstance(code.parent, nodes.paragraph):
            link = pending_xref(
                "", code.deepcopy(), refdomain="py", reftype="obj", reftarget=match[1], refdoc=page
            )
            link.source, link.line = code.parent.source, code.parent.line
            code.replace_self(link)


def exists(name: str) -> bool:
    """Whether a full name can be imported, or is a field of a class that can."""
    owner, _, last = name.rpartition(".")
    try:
        pkgutil.resolve_name(name)
    except ImportError, AttributeError, ValueError:
        return bool(owner) and exists(owner) and last in fields(owner)
    return True


def fields(name: str) -> dict[str, Any]:
    try:
        return getattr(pkgutil.resolve_name(name), "__dataclass_fields__", {})
    except ImportError, AttributeError, ValueError:
        return {}


def resolve(
    app: Sphinx, env: BuildEnvironment, node: pending_xref, text: nodes.Element
) -> nodes.Element | None:
    """Find a name that Sphinx could not. Returning None makes it a broken reference.

    A name is dpyseg's own if it starts with ``dpyseg.`` or with a public class, and must then
    exist. Any other name, such as a parameter or a class of Pyro's, is shown without a link.
    """
    if node.get("refdomain") != "py":
        return None
    name = node["reftarget"]
    first, dot, rest = name.partition(".")
    classes = {full.rpartition(".")[2]: full for full in documented().values()}
    if first[:1].isupper() and first in classes:
        name = classes[first] + dot + rest
    if not name.startswith("dpyseg."):
        return text
    if not exists(name):
        return None
    objects = env.domains.python_domain.objects
    if name not in objects and name.rpartition(".")[2] not in fields(name.rpartition(".")[0]):
        name = documented().get(id(pkgutil.resolve_name(name)), name)
    if name not in objects:
        return text  # it is internal, and has no page
    entry = objects[name]
    return make_refnode(app.builder, node["refdoc"], entry.docname, entry.node_id, text, name)


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_reference)
    app.connect("autodoc-process-docstring", keep_first_line, priority=400)  # before napoleon
    app.connect("autodoc-process-signature", shorten_signature)
    app.connect("doctree-read", link_names)
    app.connect("missing-reference", resolve)
