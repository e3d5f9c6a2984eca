"""A Sphinx extension: code such as `rjax.route` or `cca(a, b)` becomes a link."""

import pkgutil
import re

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode

_NAME = re.compile(r"(?:rjax\.)?([\w.]+)(?:\(.*\))?", re.DOTALL)
_MODULE = re.compile(r"^[a-z_.]+\.(?=[A-Z])")


def link_names(app: Sphinx, tree: nodes.document, page: str) -> None:
    objects = app.env.domains.python_domain.objects
    # A class and its members are found without their module, which for a result is an inner one.
    objects = {_MODULE.sub("", name): entry for name, entry in objects.items()}
    for code in list(tree.findall(nodes.literal)):
        match = _NAME.fullmatch(code.astext())
        target = objects.get(_described_as(f"rjax.{match[1]}")) if match else None
        if target is None or isinstance(code.parent, nodes.reference | nodes.title):
            continue
        if target.objtype != "module" or "." in code.astext():
            link = make_refnode(app.builder, page, target.docname, target.node_id, code.deepcopy())
            code.replace_self(link)


def _described_as(name: str) -> str:
    """A method is described with the class that it is inherited from."""
    if not _MODULE.match(name):
        return name
    try:
        return pkgutil.resolve_name(name).__qualname__
    except AttributeError:
        return _MODULE.sub("", name)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-resolved", link_names)
    return {"parallel_read_safe": True}
