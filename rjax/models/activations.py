"""Reading and replacing the activations of a Flax model."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from rjax.models import linen_taps, nnx_taps

_OUTPUT = "output"
_HIDDEN = (
    "it was not called, or it runs inside a transformation that hides it, such as jax.checkpoint "
    "or a scan; use nnx.remat or nn.remat, and give nn.scan variable_axes={'intermediates': 0}"
)


def capture(
    model: Any,
    *inputs: Any,
    layers: Sequence[str] | None = None,
    variables: Mapping[str, Any] | None = None,
    replace: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Run a Flax model and return its activations by name. The model is not changed.

    A name is the dotted path of a submodule, for its output; or of a value that the model sows as
    an intermediate; or "output". A submodule that is called several times gives a tuple.

    Args:
        model: An NNX module, or a Linen module.
        inputs: The model's positional arguments.
        layers: The names to return. None is all that there are.
        variables: For a Linen module, the result of `model.init`.
        replace: As for `patch`.
        options: The model's keyword arguments.

    Returns:
        A dict from each name to its activation.

    Example:
        >>> import rjax
        >>> from flax import nnx
        >>> model = rjax.models.Transformer(3, 8, width=16, rngs=nnx.Rngs(0))
        >>> found = rjax.models.capture(model, [0, 2, 1], layers=["blocks.1.resid_post"])
        >>> found["blocks.1.resid_post"].shape
        (4, 16)
    """
    if isinstance(layers, str):
        raise ValueError(f"layers must be a list of names, such as [{layers!r}]")
    return _run(model, inputs, options, variables, layers, replace or {})[1]


def patch(
    model: Any,
    *inputs: Any,
    replace: Mapping[str, Any],
    variables: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Run a Flax model with the outputs of some submodules replaced.

    Args:
        model, inputs, variables, options: As for `capture`.
        replace: Maps a name to an array that broadcasts to the activation's shape, or to a function
            from the activation to a new one. Gradients reach both. A submodule that is called
            several times takes one replacement for all calls or, outside a scan, a tuple of them.

    Returns:
        The model's output.

    Example:
        >>> import numpy as np, rjax
        >>> from flax import nnx
        >>> model = rjax.models.MLP(3, 2, widths=[6], rngs=nnx.Rngs(0))
        >>> print(rjax.models.patch(model, np.ones(3), replace={"hidden.0": 0}))  # only the bias
        [0. 0.]
    """
    return _run(model, inputs, options, variables, [], replace)[0]


def _run(
    model: Any,
    inputs: tuple,
    options: dict[str, Any],
    variables: Mapping[str, Any] | None,
    layers: Sequence[str] | None,
    replace: Mapping[str, Any],
) -> tuple[Any, dict[str, Any]]:
    if isinstance(model, linen.Module):
        if variables is None:
            raise ValueError("a Linen model needs variables=, the result of model.init")
        taps, subject = linen_taps, (model, variables)
    elif isinstance(model, nnx.Module):
        if variables is not None:
            raise ValueError("variables is for Linen models; an NNX model holds its own")
        taps, subject = nnx_taps, model
    else:
        raise ValueError(f"model must be a Flax NNX or Linen module, not {type(model).__name__}")

    applied: set[str] = set()
    edits = {name: _edit(name, new, applied) for name, new in replace.items()}
    output, calls = taps.run(subject, inputs, options, layers, edits)
    found = {_OUTPUT: output} | {name: c[0] if len(c) == 1 else c for name, c in calls.items()}

    missing = [name for name in layers or () if name not in found]
    for name in (*missing, *(name for name in edits if name not in applied)):
        modules, sown = taps.names(subject, inputs, options)
        if name in modules:
            raise ValueError(f"{name!r} was not reached: {_HIDDEN}")
        if name in (*sown, _OUTPUT):
            raise ValueError(f"{name!r} can be read but not replaced; it is no submodule's output")
        known = ", ".join([*sorted({*modules, *sown} - {_OUTPUT}), _OUTPUT])
        raise ValueError(f"the model has no activation {name!r}; it has {known}")
    return output, found if layers is None else {name: found[name] for name in layers}


def _edit(name: str, replacement: Any, applied: set[str]) -> Callable[[Any], Any]:
    def fit(old: Any, new: Any) -> Any:
        new = jnp.asarray(new, old.dtype)
        try:
            return jnp.broadcast_to(new, old.shape)
        except ValueError as error:
            raise ValueError(
                f"{name} has shape {old.shape}, but its replacement has {new.shape}"
            ) from error

    calls = itertools.count()

    def edit(value: Any) -> Any:
        applied.add(name)
        new, call = replacement, next(calls)
        if callable(new):
            new = new(value)
        elif isinstance(new, tuple) and not isinstance(value, tuple):
            if call >= len(new):
                raise ValueError(f"{name} is called more often than its {len(new)} replacements")
            new = new[call]
        return jax.tree.map(fit, value, new)

    return edit
