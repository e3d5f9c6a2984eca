"""Bringing the tree of an older file up to the current format. Only stored names appear here."""

from typing import Any

import numpy as np

_KINDS_IN_2 = {
    "Summary": "summary",
    "Routing": "routing",
    "Sweep": "sweep",
    "CCA": "cca",
    "Evaluation": "evaluation",
    "Validation": "validation",
    "PairDiagnostics": "about a pair",
    "ViewDiagnostics": "about a view",
    "Drift": "about drift",
    "Provenance": "how it was fitted",
    "Exact": "exact",
    "Nystrom": "nystrom",
    "Fourier": "fourier",
    "Relative": "relative ridge",
    "NoRidge": "no ridge",
    "Readout": "modes as functions",
    "Explicit": "finite features",
    "Sections": "kernel at anchors",
    "Landmarks": "landmark features",
    "State": "stream",
    "SignReference": "sign function",
    "Tally": "running sums",
    "Totals": "compensated sums",
    "Moments": "means and products",
    "Count": "long integer",
    "Baseline": "about a sample",
    "Checkpoint": "checkpoint",
    "Digest": "projections of rows",
}
_KERNELS_IN_1 = (
    *("Linear", "Polynomial", "RBF", "Matern", "Sinusoids", "Delta", "Hamming", "Sum", "Affine"),
    *("Standardized", "Whitened", "FittedKernel"),
)
_DISSOLVED_IN_2 = ("ViewOptions", "Choices", "Frame", "Featurizer")
# What format 3 added to each kind, as it is for a result that was made without it.
_ADDED_IN_3: dict[str, dict[str, Any]] = {
    "sweep": {"padding": None},
    "cca": {"provenance": None},
    "about a view": {"traits": None},
    "frozen view": {"traits": None},
    "how it was fitted": {"layout": None, "padding": None, "outer_fingerprints": {"dict": []}},
    "options": {"landmarks": {"tuple": []}},
}


def up_to_date(tree: Any, arrays: dict[str, np.ndarray], version: int) -> Any:
    """The tree in the current format. Arrays that an older one lacks are added to `arrays`."""
    for step in (from_format_1, from_format_2)[version - 1 :]:  # format 4 only adds kinds
        tree = step(tree, arrays)
    return tree


def from_format_2(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, list):
        return [from_format_2(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: from_format_2(item, arrays) for key, item in node.items()}
    if "fields" not in node or "kind" not in node:
        return node

    def zeros(like: str, width: tuple[int, ...], dtype: Any) -> dict[str, str]:
        example = arrays[node["fields"][like]["array"]]
        array = np.zeros(example.shape[:-1] + width, dtype or example.dtype)
        arrays[name := f"zeros {array.shape} {array.dtype}"] = array
        return {"array": name}

    added = _ADDED_IN_3.get(node["kind"], {})
    if node["kind"] == "about a pair":
        added = {
            "shortfall": zeros("gaps", (2,), None),
            "too_few_landmarks": zeros("gaps", (), bool),
            "total": None,
            "noise": None,
        }
    elif node["kind"] in ("evaluation", "validation"):
        added = {"serial": zeros("encoder", (), bool), "repeats": zeros("encoder", (), np.int32)}
    return node | {"fields": node["fields"] | added}


def from_format_1(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, list):
        return [from_format_1(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "class" not in node:
        return {key: from_format_1(item, arrays) for key, item in node.items()}
    name = node["class"]
    fields = {key: from_format_1(item, arrays) for key, item in node["fields"].items()}
    if name in _KERNELS_IN_1:
        return {"kernel_kind": name.lower().removesuffix("kernel"), "fields": fields}
    if name in _DISSOLVED_IN_2:
        return fields
    if name == "ViewDiagnostics":
        fields.setdefault("drift", None)
    elif name == "Sweep":
        layers = list(range(len(fields["methods"]["tuple"])))
        fields |= {"layers": {"tuple": layers}, "held_out": None}
    elif name == "Provenance":
        options = _options({view: fields.pop(view) for view in "hy"}, fields)
        fields = {"covariates": None, "streamed": None, **fields, "options": options}
    elif name == "State":
        fields = _stream(fields, arrays)
    probe = {"probe": node["probe"]} if "probe" in node else {}
    return _node(_KINDS_IN_2[name], **fields) | probe


def _node(kind: str, /, **fields: Any) -> dict[str, Any]:
    return {"kind": kind, "fields": fields}


def _by_name(entries: dict[str, Any]) -> dict[str, Any]:
    return {"dict": [list(entry) for entry in entries.items()]}


def _options(views: dict[str, Any], rest: dict[str, Any]) -> dict[str, Any]:
    kernels, ridges = (
        _by_name({n: v[key] for n, v in views.items()}) for key in ("kernel", "ridge")
    )
    given = {"method": rest.pop("method"), "seed": rest.pop("seed"), "valid": True}
    return _node("options", kernels=kernels, ridges=ridges, **given)


def _stream(state: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    frame, choices, tally = state["frame"], state["choices"], state["tally"]["fields"]
    kernels, errors = dict(frame["kernels"]["dict"]), dict(frame["fourier_errors"]["dict"])
    maps, references = (dict(frame["featurizer"][key]["dict"]) for key in ("maps", "references"))
    means = tally["totals"]["fields"]["moments"]["fields"]["means"]["dict"]
    views = {}
    for name, form in zip("xhy", frame["forms"]["tuple"], strict=True):
        size = arrays[dict(means)[name]["array"]].shape[-1]
        method = _node("exact") if form == "features" else frame["method"]
        views[name] = _node(
            "frozen view",
            kernel=kernels[name],
            features=maps[name],
            reference=references.get(name),
            fourier_error=errors[name],
            plan=_node("form of a view", form=form, size=size, features=size, method=method),
        )
    for name, sample in state["baselines"]["dict"]:
        if sample["fields"].get("varies") is None:
            arrays[f"{name} varies"] = np.ones(kernels[name]["fields"]["width"], bool)
            sample["fields"]["varies"] = {"array": f"{name} varies"}
    reader = frame["covariates"] and frame["covariates"]["fields"]
    frozen = _node(
        "frozen features",
        views=_by_name(views),
        anchors=frame["anchors"],
        covariates=reader and _node("columns", origin=reader["origin"], width=reader["width"]),
        options=_options(dict(choices["views"]["dict"]), choices),
        names={"tuple": list("xhy")},
    )
    return {"sums": state["tally"], "frozen": frozen, "baselines": state["baselines"]}
