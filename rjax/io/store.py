"""`save` and `load`: one result in one safetensors file. Nothing is pickled."""

import json
import os
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from rjax.causal.circuits import Circuit
from rjax.causal.directions import Direction
from rjax.causal.maps import Map
from rjax.causal.rankings import Ranking
from rjax.causal.traces import Findings
from rjax.causal.variable_effects import Effects
from rjax.causal.verdicts import Interchange
from rjax.inputs.paths import as_path, require_folder_of
from rjax.io.atomic import write_files
from rjax.io.checkpoint import Checkpoint
from rjax.io.layouts import reading
from rjax.io.migrations import up_to_date
from rjax.io.safetensors_files import read_header
from rjax.io.schema import FORMAT, Decoder, Encoder, own_kernels
from rjax.kernels.base import BaseKernel
from rjax.kernels.custom import Kernel
from rjax.numerics.backend import is_traced
from rjax.routing.results import CCA, Summary
from rjax.routing.stream import State
from rjax.stats.evidence import Evaluation, PairEvaluation

Fitted = Summary | CCA | Evaluation | PairEvaluation | State | Checkpoint
Result = Fitted | Findings | Effects | Interchange | Ranking | Circuit | Direction | Map


def save(path: str | os.PathLike[str], result: Result) -> None:
    """Write a result to one file: a routing, its evidence, a stream's state, a trace or a circuit.

    The write is atomic. To score new rows, the file holds the fitted rows or landmarks of any
    kernel that needs them.

    Args:
        path: The file, in a folder that exists or in a bucket, as `gs://bucket/key`.
        result: A concrete result of `route`, `cca`, `sweep`, `validate`, `evaluate`, a stream,
            `trace`, `contrast`, `circuit` or `rjax.causal`; or a variable's direction.

    Returns:
        Nothing.

    Example:
        >>> import pathlib, tempfile, rjax
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rjax.save(f"{folder}/pair.safetensors", rjax.cca([0, 1, 2], [0, 2, 1]))
        ...     print(*(file.name for file in pathlib.Path(folder).iterdir()))
        pair.safetensors
    """
    if not isinstance(result, Result) or is_traced(result):
        raise ValueError(f"result must be a concrete result of rjax, not {type(result).__name__}")
    path = as_path(path)
    require_folder_of(path, str(path))
    fitted = next(iter(result.layers.values())).observed if isinstance(result, Findings) else result
    functions = [kernel.fn for kernel in _distinct(_fitted_kernels(fitted))]
    encoder = Encoder(functions)
    metadata = {
        "library": "rjax",
        "format": str(FORMAT),
        "dtype": str(jax.tree.leaves(fitted)[0].dtype) if isinstance(fitted, Fitted) else "none",
        "functions": json.dumps([getattr(fn, "__name__", type(fn).__name__) for fn in functions]),
        "tree": json.dumps(encoder.encode(result)),
    }
    write_files({path: safetensors.numpy.save(encoder.arrays, metadata)})


def load(path: str | os.PathLike[str], *, kernel: Any = None) -> Any:
    """Read what `save` wrote.

    Args:
        path: The file, local or in a bucket.
        kernel: Only for a result that uses `Kernel`: your function, a list of them in the order
            of the views, or the `kernel` that you gave to `route`. The params come from the file.

    Returns:
        The result as it was saved, by this release or an earlier one.

    Example:
        >>> import tempfile, rjax
        >>> pair = rjax.cca([0, 1, 2], [0, 2, 1], k=1, kernel=rjax.Linear(), ridge=0)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rjax.save(f"{folder}/pair.safetensors", pair)
        ...     print(f"{rjax.load(f'{folder}/pair.safetensors').correlations[0]:.3f}")
        0.500
    """
    path = as_path(path)
    with reading(str(path), "not safetensors"):
        metadata, contents = read_header(path)
    try:
        _require_readable(path, metadata)
        arrays = {name: stored().read() for name, stored in contents.items()}
        names, kernels = json.loads(metadata["functions"]), _handed_back(kernel)
        if names and len(kernels) != len(names):
            raise ValueError(
                f"kernel: {path} was fitted with your own {', '.join(names)}, and functions are "
                "never stored; hand them back with load(path, kernel=...)"
            )
        tree = up_to_date(json.loads(metadata["tree"]), arrays, int(metadata["format"]))
        return Decoder(arrays, kernels).decode(tree)
    except (json.JSONDecodeError, KeyError) as error:
        raise ValueError(f"{path} is truncated, damaged or not safetensors ({error})") from error


def _fitted_kernels(result: Any) -> list[BaseKernel]:
    """In the order of the views."""
    for holder in ("routing", "cca", "state"):
        result = getattr(result, holder, result)
    if isinstance(result, State):
        return [result.frame.views[name].kernel for name in result.frame.names]
    kernels = getattr(result, "kernels", {})
    return [kernels[name] for name in "xhyab" if name in kernels]


def _require_readable(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    if metadata.get("library") != "rjax":
        raise ValueError(f"{path} was not written by rjax.save")
    if metadata["format"] not in map(str, range(1, FORMAT + 1)):
        raise ValueError(
            f"{path} has format {metadata['format']}, and this rjax reads up to {FORMAT}; "
            "upgrade rjax"
        )
    if metadata["dtype"] == "float64" and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise ValueError(f"{path} was fitted in float64; enable jax_enable_x64 to load it")


def _handed_back(given: Any) -> list[Kernel]:
    items = given if isinstance(given, tuple | list) else [given]
    return _distinct([i if i is None or isinstance(i, BaseKernel) else Kernel(i) for i in items])


def _distinct(tree: Any) -> list[Kernel]:
    """The first `Kernel` around each function."""
    first: dict[Any, Kernel] = {}
    for kernel in own_kernels(tree):
        first.setdefault(kernel.fn, kernel)
    return list(first.values())
