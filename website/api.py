"""A Sphinx extension that tells autodoc which names, results and members are public."""

import importlib
import inspect
import pkgutil
import re
import sys
import typing
from collections.abc import Iterator
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx

from rjax import FittedKernel
from rjax.kernels.base import BaseKernel
from rjax.processes import EHMM, GHMM, HMM

MODULES = [
    "rjax",
    "rjax.causal",
    "rjax.calculus",
    "rjax.stats",
    "rjax.stream",
    "rjax.processes",
    "rjax.mechanics",
    "rjax.models",
]
# Members that only rjax uses, by the class that has them or passes them on.
_INTERNAL = {
    "CCA": {"provenance", "readouts", "sentences"},
    "Circuit": {"sentences"},
    "Edges": {"by_position", "chosen", "ends", "examples", "routings", "shares"},
    "Map": {"examples", "largest", "share"},
    "EHMM": {"operators"},
    "Effects": {"sentences"},
    "Estimate": {"columns", "from_one", "within"},
    "Findings": {"sentences"},
    "LayerTrace": {"has_x", "sentences"},
    "Ranking": {"sentences"},
    "Trial": {"is_supported"},
    "Process": {"operators"},
    "Routing": {"of", "provenance", "readouts", "scores_of"},
    "State": {"baselines", "frame", "tally"},
    "ViewDiagnostics": {"is_sound"},
    "WhitenedView": {"centered", "form", "view"},
}
# Functions return these too, but their constructors are for users.
_BUILT = {EHMM, GHMM, HMM}


def pages() -> dict[str, str]:
    """Each module's page of autodoc directives."""
    exports = {module: _exports(module) for module in MODULES}
    exported = [value for values in exports.values() for value in values.values()]
    returned = {_annotation(value) for value in exported if not inspect.isclass(value)} - _BUILT
    known, found = set(exported), {}
    # `rjax` comes last, so that a result sits beside the others of its module.
    for module in reversed(MODULES):
        sections = {"Functions": [], "Classes": [], "Results": []}
        results = [cls for value in exports[module].values() for cls in _results(value, known)]
        for name, value in exports[module].items():
            if inspect.isclass(value):
                sections["Classes"].append(_autoclass(name, value, known, value not in returned))
            else:
                sections["Functions"].append(f".. autofunction:: {name}")
        for cls in sorted(results, key=lambda cls: cls.__name__):
            sections["Results"].append(_autoclass(f"{cls.__module__}::{cls.__name__}", cls, known))
        parts = [f"{module}\n{'=' * len(module)}", f".. automodule:: {module}"]
        for title, entries in sections.items():
            parts += [f"{title}\n{'-' * len(title)}", *entries] if entries else []
        found[module] = "\n\n".join(parts) + "\n"
    return found


def _autoclass(name: str, cls: type, known: set[Any], constructor: bool = False) -> str:
    """The fields of a class that users construct are its parameters, and are not repeated."""
    members = [m for m in _members(cls) if not constructor or m not in cls.__annotations__]
    lines = [f".. autoclass:: {name}{_signature(cls) if constructor else '()'}"]
    lines += [f":members: {', '.join(members)}", ":undoc-members:"] if members else []
    lines += [":show-inheritance:"] if cls.__base__ in known else []
    return "\n   ".join(lines)


def _signature(cls: type) -> str:
    """That of `__init__` where a metaclass hides it, as Flax's does. Autodoc finds the others."""
    if not inspect.isfunction(type(cls).__call__):
        return ""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    bare = [p.replace(annotation=p.empty) for p in parameters if cls.__init__ != object.__init__]
    text = str(inspect.Signature(bare))
    for default in (p.default for p in bare if hasattr(p.default, "__name__")):
        text = text.replace(repr(default), default.__name__)
    return text


def _exports(module: str) -> dict[str, Any]:
    names = sorted(importlib.import_module(module).__all__, key=str.lower)
    values = {name: pkgutil.resolve_name(f"{module}:{name}") for name in names}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def _members(cls: type) -> list[str]:
    if issubclass(cls, BaseKernel):  # its other members serve the solvers
        return ["__call__", "bandwidth"] if cls is FittedKernel else []
    hidden = {name for base in cls.__mro__ for name in _INTERNAL.get(base.__name__, ())}
    own = dict.fromkeys([*cls.__annotations__, *vars(cls)])
    return [name for name in own if name == "__call__" or not (name[0] == "_" or name in hidden)]


def _annotation(member: Any) -> Any:
    """What a function or a property returns."""
    function = inspect.unwrap(getattr(member, "fget", member))
    returned = getattr(function, "__annotations__", {}).get("return")
    if isinstance(returned, str):
        return getattr(sys.modules[function.__module__], returned, None)
    return returned


def _results(value: Any, known: set[Any]) -> Iterator[type]:
    """The classes that a function or a class leads to. They are added to `known`."""
    if inspect.isclass(value):
        fields, members = value.__annotations__, _members(value)
        pending = [fields.get(name) or _annotation(vars(value)[name]) for name in members]
        pending += value.__bases__
    else:
        pending = [_annotation(value)]
    for cls in pending:
        pending += typing.get_args(cls)
        ours = inspect.isclass(cls) and cls.__module__.startswith("rjax.")
        if ours and cls not in known and cls.__name__[0] != "_" and not issubclass(cls, BaseKernel):
            known.add(cls)
            yield cls
            yield from _results(cls, known)


def prepare_docstring(_: Sphinx, kind: str, *event: Any) -> None:
    """Keep Napoleon and reStructuredText from finding markup in plain prose."""
    lines = event[-1]
    if kind == "attribute":  # only a named tuple's "Alias for field number 0"
        lines.clear()
    prose = lines.index("Example:") if "Example:" in lines else len(lines)
    for number, line in enumerate(lines[:prose]):  # as in `scale`² and |x|
        lines[number] = re.sub(r"`[^`]+`", r"\\ \g<0>\\ ", line).replace("|", r"\|")
    # In these two places, what precedes the first colon is taken for a type.
    if kind == "property" and any(lines):
        lines[0] = f": {lines[0]}"
    if "Returns:" in lines:
        lines.insert(lines.index("Returns:") + 1, "    :")


def shorten_array(_: Sphinx, tree: nodes.document) -> None:
    for text in list(tree.findall(nodes.Text)):
        if "jaxlib._jax." in text:
            text.parent.replace(text, nodes.Text(text.replace("jaxlib._jax.", "")))


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("autodoc-process-docstring", prepare_docstring, priority=400)  # before Napoleon
    app.connect("doctree-read", shorten_array)
    return {"parallel_read_safe": True}
