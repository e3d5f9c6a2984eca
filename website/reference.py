"""The reference, from each module's `__all__`, the types that they return, and their docstrings."""

import functools
import importlib
import inspect
import re
import sys
import textwrap
import types
import typing
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from sphinx.ext.napoleon import Config
from sphinx.ext.napoleon.docstring import GoogleDocstring

from rjax.kernels.base import BaseKernel
from rjax.processes import EHMM, GHMM, HMM

MODULES = [
    "rjax",
    "rjax.calculus",
    "rjax.stats",
    "rjax.stream",
    "rjax.processes",
    "rjax.mechanics",
    "rjax.models",
]
# Fields and methods that only rjax uses.
_INNER = {
    *("Routing.readouts", "Routing.provenance", "CCA.readouts"),
    *("EHMM.operators", "GHMM.operators", "HMM.operators", "Markov.operators", "Process.operators"),
    *("State.tally", "State.frame", "State.choices", "State.baselines"),
    *("WhitenedView.form", "WhitenedView.feature_map", "WhitenedView.feature_means"),
    *("WhitenedView.sign_reference", "WhitenedView.extend"),
}
# Functions return these too, but their constructors are for users.
_BUILT = {EHMM, GHMM, HMM}
_SPANS = re.compile(r"`[^`]+`|[*|]")
_ATTRIBUTES = re.compile(r"^Attributes:\n((?:    .*\n?)+)", re.MULTILINE)
_ATTRIBUTE = re.compile(r"^    (\w[\w, ]*): (.*(?:\n        .*)*)", re.MULTILINE)
_NAPOLEON: Any = Config(napoleon_use_param=False, napoleon_use_rtype=False)


def pages() -> dict[str, str]:
    """The reStructuredText of each module's page. An object is described where it first occurs."""
    exports = {module: _exports(module) for module in MODULES}
    names: dict[Any, str] = {}
    for module, exported in exports.items():
        for name, value in exported.items():
            names.setdefault(value, f"{module}.{name}")
    # `rjax` comes last, so that a result sits beside the others of its module.
    results = {module: _claim(exports[module].values(), module, names) for module in MODULES[::-1]}
    return {module: _page(module, exports[module], results[module], names) for module in MODULES}


def _page(module: str, exports: dict[str, Any], results: list[type], names: dict[Any, str]) -> str:
    sections: dict[str, list[str]] = {"Functions": [], "Classes": [], "Results": []}
    returned = {_returned(value) for value in names if not inspect.isclass(value)}
    for name, value in exports.items():
        if names[value] != f"{module}.{name}":
            text = _directive("function", f"{name}(...)", f"The same as :obj:`{names[value]}`.")
        elif inspect.isclass(value):
            text = _class(value, names, constructor=value in _BUILT or value not in returned)
        else:
            text = _function("function", name, value, names)
        sections["Classes" if inspect.isclass(value) else "Functions"].append(text)
    if results:
        sections["Results"].append("These are reached through the names above, and need no import.")
        sections["Results"] += [_class(cls, names, constructor=False) for cls in results]

    parts = [f"{module}\n{'=' * len(module)}", f".. py:module:: {module}"]
    parts.append(inspect.getdoc(sys.modules[module]) or "")
    for title, entries in sections.items():
        parts += [f"{title}\n{'-' * len(title)}", *entries] if entries else []
    return "\n\n".join(parts) + "\n"


def _directive(kind: str, signature: str, *paragraphs: str) -> str:
    return f".. py:{kind}:: {signature}\n\n" + textwrap.indent("\n\n".join(paragraphs), "   ")


def _function(kind: str, name: str, function: Any, names: dict[Any, str]) -> str:
    returned = _returned(function)
    signature = name if kind == "property" else name + _parameters(function)
    text = _prose(function.__doc__)
    if returned not in (None, Any):
        label = "Type:" if kind == "property" else "Returns:"
        text = f".. rst-class:: returns\n\n{label} {_type(returned, names)}\n\n{text}"
    return _directive(kind, signature, text)


def _class(cls: type, names: dict[Any, str], *, constructor: bool) -> str:
    doc = inspect.cleandoc(cls.__doc__ or "")
    doc = "" if doc.startswith(f"{cls.__name__}(") else doc  # what `dataclass` fills in
    parts = [_prose(_ATTRIBUTES.sub("", doc))]
    parts += [f"Extends {_type(base, names)}." for base in cls.__bases__ if _is_ours(base)]
    parts.append(_field_table({} if constructor else _fields(cls), doc, names))
    for name, member in _members(cls).items():
        if isinstance(member, property | functools.cached_property):
            kind = "property"
        else:
            kind = "classmethod" if isinstance(member, classmethod) else "method"
        parts.append(_function(kind, name, _function_of(member), names))
    shown = _parameters(cls.__init__) if constructor and inspect.isfunction(cls.__init__) else ""
    return _directive("class", cls.__name__ + shown, *parts)


def _field_table(fields: dict[str, Any], doc: str, names: dict[Any, str]) -> str:
    """The entries under "Attributes" with their types, and then the other fields."""
    entries = dict(_ATTRIBUTE.findall("".join(_ATTRIBUTES.findall(doc))))
    described = {name for entry in entries for name in entry.split(", ")}
    entries |= {name: "" for name in fields if name not in described}
    rows = []
    for entry, meaning in entries.items():
        lines = [
            f"| **{name}**" + (f": {_type(fields[name], names)}" if name in fields else "")
            for name in entry.split(", ")
        ]
        rows.append(
            "   * - " + "\n       ".join(lines) + "\n     - " + _prose(" ".join(meaning.split()))
        )
    return ".. list-table::\n   :class: fields\n\n" + "\n".join(rows) if rows else ""


def _prose(doc: str | None) -> str:
    """A Google-style docstring, in which only backticks are markup."""
    lines, in_example = [], False
    for line in inspect.cleandoc(doc or "").splitlines():
        in_example = line.lstrip().startswith(">>>") or (in_example and bool(line.strip()))
        lines.append(line if in_example else _SPANS.sub(_as_markup, line))
    return str(GoogleDocstring(lines, _NAPOLEON))


def _as_markup(match: re.Match) -> str:
    return rf"\ `{match[0]}`\ " if match[0].startswith("`") else "\\" + match[0]


def _parameters(function: Any) -> str:
    """Without annotations: `ArrayLike` alone expands to a line."""
    given = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name not in ("self", "cls")]
    text = str(inspect.Signature(bare))
    for parameter in bare:
        if callable(parameter.default) and hasattr(parameter.default, "__name__"):
            text = text.replace(repr(parameter.default), parameter.default.__name__)
    return text


def _type(annotation: Any, names: dict[Any, str]) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in (ArrayLike, ArrayLike | None):
        return "array" if annotation == ArrayLike else "array or None"
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(_type(argument, names) for argument in arguments))
    if origin is not None:
        inside = ", ".join(_type(argument, names) for argument in arguments)
        return rf"{origin.__name__}\ [{inside}]"
    if hasattr(annotation, "dim_str"):  # jaxtyping's
        kind, axes = annotation.dtype.__name__.lower(), annotation.dim_str.split()
        return f"{kind} ({', '.join(axes)})".replace("*", r"\*") if axes else kind
    if inspect.isclass(annotation) and annotation in names:
        return f":class:`~{names[annotation]}`"
    words = {type(None): "None", Ellipsis: "…", Array: "array", np.ndarray: "array"}
    return words.get(annotation) or getattr(annotation, "__name__", str(annotation))


def _exports(module: str) -> dict[str, Any]:
    loaded = importlib.import_module(module)
    values = {name: getattr(loaded, name) for name in sorted(loaded.__all__, key=str.lower)}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def _claim(values: Any, module: str, names: dict[Any, str]) -> list[type]:
    """Name the classes that `values` lead to, and that have no name yet."""
    found = []
    for value in values:
        for cls in _leads_to(value):
            if cls not in names:
                names[cls] = f"{module}.{cls.__name__}"
                found += [cls, *_claim([cls], module, names)]
    return sorted(found, key=lambda cls: cls.__name__)


def _leads_to(value: Any) -> Iterator[type]:
    """What a function returns; or a class's bases, its fields, and what its methods return."""
    if not inspect.isclass(value):
        yield from _classes_in(_returned(value))
        return
    for annotation in [*value.__bases__, *_fields(value).values()]:
        yield from _classes_in(annotation)
    for member in _members(value).values():
        yield from _leads_to(_function_of(member))


def _classes_in(annotation: Any) -> Iterator[type]:
    for argument in typing.get_args(annotation):
        yield from _classes_in(argument)
    if _is_ours(annotation):
        yield annotation


def _is_ours(cls: Any) -> bool:
    ours = inspect.isclass(cls) and cls.__module__.startswith("rjax.")
    return ours and not cls.__name__.startswith("_") and not issubclass(cls, BaseKernel)


def _returned(function: Any) -> Any:
    function = inspect.unwrap(function)
    annotation = inspect.get_annotations(function).get("return")
    if isinstance(annotation, str):
        return getattr(sys.modules[function.__module__], annotation, annotation)
    return annotation


def _fields(cls: type) -> dict[str, Any]:
    return {
        name: annotation
        for name, annotation in inspect.get_annotations(cls).items()
        if not name.startswith("_") and f"{cls.__name__}.{name}" not in _INNER
    }


def _members(cls: type) -> dict[str, Any]:
    """Its own methods and properties. Those of a kernel are for the solvers, but for these two."""
    if issubclass(cls, BaseKernel):
        names = ["__call__", "bandwidth"]
    else:
        names = [name for name in vars(cls) if name == "__call__" or not name.startswith("_")]
    names = [name for name in names if f"{cls.__name__}.{name}" not in _INNER]
    return {name: vars(cls)[name] for name in names if _function_of(vars(cls).get(name))}


def _function_of(member: Any) -> Any:
    for wrapped in ("fget", "func", "__func__"):
        member = getattr(member, wrapped, member)
    return member if inspect.isfunction(inspect.unwrap(member)) else None
