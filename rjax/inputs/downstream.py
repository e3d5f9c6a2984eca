"""A user's function from H to Y, or the gradients that stand for it: what they take and give."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.arguments import as_numbers, require
from rjax.inputs.tables import plain
from rjax.numerics import factorize
from rjax.numerics.backend import compiled, evaluate_now, is_float, xp

Downstream = Callable[..., Any]
OUTPUT = "the output of downstream"
_WIDEST = 8192  # an output that is whitened


def checked_downstream(downstream: Any) -> Downstream:
    if not callable(downstream):
        raise ValueError(
            f"downstream must be a function from H to Y, not {type(downstream).__name__}"
        )
    return downstream


class Linearized(NamedTuple):
    """A forward pass. Only with this can `eager` tell whether `downstream` holds traced values."""

    downstream: Downstream
    states: Array
    y: Array
    pull: Callable[..., Any]


def as_states(h: Any) -> Array:
    """All of `h` in the shape given, and as floats."""
    array = as_numbers("h", h)
    return jnp.asarray(array, None if is_float(array) else np.float32)


def called(downstream: Downstream, states: Any, like: Any) -> Any:
    """Y. If H was given as a PyTorch tensor, `like`, then `downstream` gets one too."""
    if not _is_tensor(like):
        return downstream(jnp.asarray(states))
    with sys.modules["torch"].no_grad():
        return plain(OUTPUT, downstream(_tensor(states, like)))


def linearized(downstream: Any, h: Any, like: Any = None) -> Linearized:
    """By JAX, or for a tensor `h` or `like` by PyTorch."""
    downstream, states, like = (
        checked_downstream(downstream),
        as_states(h),
        h if like is None else like,
    )
    plainly = functools.partial(called, downstream, like=like)
    advice = "write it with jax.numpy, pass gradients=, or swap with causal.effects"
    if _is_tensor(like):
        return Linearized(plainly, states, *_by_autograd(downstream, _tensor(states, like)))
    try:
        y, pull = jax.vjp(downstream, states)
    except Exception as error:
        downstream(states)  # an error of its own is the user's to see
        cause = str(error).splitlines()[0]
        raise ValueError(f"downstream is not differentiable by JAX; {advice} ({cause})") from error
    if hasattr(y, "dtype") and not is_float(y):
        raise ValueError(f"downstream gives {y.dtype}, which is not differentiable; {advice}")
    return Linearized(plainly, states, y, pull)


def _by_autograd(downstream: Downstream, states: Any) -> tuple[Any, Callable[..., Any]]:
    torch = sys.modules["torch"]
    with torch.enable_grad():
        y = downstream(states.requires_grad_())
    if not getattr(y, "requires_grad", False):
        raise ValueError(
            "h is a tensor, so downstream must give one that PyTorch can differentiate"
        )

    def pull(cotangent: Any) -> tuple[Any]:
        found = torch.autograd.grad(y, states, _tensor(cotangent, y), True, materialize_grads=True)
        return (as_states(found[0]),)

    return as_states(y), pull


def _is_tensor(data: Any) -> bool:
    return "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor)


def _tensor(array: Any, like: Any) -> Any:
    found = sys.modules["torch"].from_numpy(
        np.array(array, np.result_type(array.dtype, np.float32))
    )
    return found.to(like if like.is_floating_point() else like.device)


def output_axes(y: Any, shape: tuple[int, ...], *, logits: bool) -> int:
    """How many of the axes `shape` of H's rows Y has too: all, or only that of the sequences."""
    if not hasattr(y, "shape"):
        raise ValueError(f"downstream must give one array, not a {type(y).__name__}")
    own = tuple(y.shape)
    if logits and (len(own) < 2 or own[-1] < 2):
        raise ValueError(
            f"metric='logits' needs a last axis of two or more classes, and {OUTPUT} has shape "
            f"{own}; for one logit z, give (0, z)"
        )
    if own[: len(shape)] == shape and (not logits or len(own) == len(shape) + 1) and 0 not in own:
        return len(shape)
    if len(shape) > 1 and own[:1] == shape[:1] and len(own) <= 2 and 0 not in own:
        return 1
    rows, pooled = " × ".join(map(str, shape)), " or one for each sequence," * (len(shape) > 1)
    raise ValueError(f"downstream must give {rows} rows, as h has,{pooled} not {own}")


def checked_metric(metric: Any) -> tuple[str, Any]:
    """The kind of metric; and if it is a matrix, that matrix."""
    if metric is None or (isinstance(metric, str) and metric in ("logits", "identity")):
        return metric or "covariance", None
    if isinstance(metric, str) or np.ndim(metric) != 2 or len(set(np.shape(metric))) != 1:
        shown = repr(metric) if isinstance(metric, str) else f"of shape {np.shape(metric)}"
        raise ValueError(
            f"metric must be None, 'logits', 'identity' or a square matrix, not {shown}"
        )
    matrix = as_numbers("metric", metric)
    require(evaluate_now(_is_metric, matrix), "metric must be symmetric and positive definite")
    return "matrix", matrix


def require_width(metric: str, matrix: Any, width: int) -> None:
    """The metric must suit an output with this many columns."""
    if matrix is not None and len(matrix) != width:
        raise ValueError(f"metric has shape {matrix.shape}, but {OUTPUT} has {width} columns")
    if metric == "covariance" and width > _WIDEST:
        raise ValueError(
            f"{OUTPUT} has {width:,} columns, and the default metric whitens at most {_WIDEST:,}; "
            "pass metric='logits' or 'identity'"
        )


def holds_gradients(name: str) -> bool:
    """Whether a view of a stream does, as "gradients['block5']" does for "h['block5']"."""
    return name.startswith("gradients")


def side_by_side(name: str, gradients: Any, shape: tuple[int, ...]) -> Any:
    """Gradients for an H of this `shape`, with the several of one row along one axis."""
    array = as_numbers(name, gradients)
    rows, width = (shape[:-1], shape[-1:]) if len(shape) > 1 else (shape, (1,))
    if array.shape in (shape, rows + width):
        return array
    if array.shape[:-2] + array.shape[-1:] != rows + width or not array.shape[-2]:
        several = ", ".join(map(str, (*rows, "r", *width)))
        raise ValueError(
            f"{name} must have the shape of h, {shape}, or ({several}) for r in each row; "
            f"not {array.shape}"
        )
    return array.reshape(*rows, array.shape[-2] * width[0])


@compiled()
def _is_metric(matrix: Array) -> Array:
    matrix = xp.asarray(matrix, xp.result_type(matrix.dtype, np.float32))
    is_symmetric = xp.abs(matrix - matrix.T).max() <= 1e-4 * xp.abs(matrix).max()
    return is_symmetric & xp.isfinite(factorize.cholesky(matrix)).all()
