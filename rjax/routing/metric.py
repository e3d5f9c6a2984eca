"""The metric M on Y: how far apart two outputs are, and random cotangents whose squares make it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rjax.inputs.arguments import as_numbers, require, require_count
from rjax.kernels.gradients import Gradients
from rjax.numerics import backend, factorize, random
from rjax.numerics.backend import compiled, evaluate_now, is_traced, xp
from rjax.numerics.devices import Tensor, as_floats, beside, in_chunks, library_of, product

_WIDEST = 8192  # an output that is whitened
_SIGNS = 256  # beyond so many columns, a sign is the product of one for its stretch and one within
_NO_CHANCE = np.float32(-1e30)  # stands for a logit of −∞


class Metric(NamedTuple):
    """M = `root` rootᵀ, where None is the identity; or for `logits`, Fisher's diag(p) − p pᵀ."""

    root: Any
    logits: bool

    def points(self, y: Tensor) -> Tensor:
        """Return outputs as points whose plain distance is M's; for logits, it is Hellinger's."""
        if self.logits:
            return by_row(_root_probabilities, y)
        return y if self.root is None else product(y, self.root)

    def distances(self, points: Tensor, y: Tensor) -> Tensor:
        """Return the squared distance of outputs from some `points`, along the last axis."""
        return by_row(lambda start, rows: squared_norms(self.points(rows) - start), points, y)

    def times(self, change: Tensor) -> Tensor:
        """Return M Δy, for a metric that is not that of logits."""
        return change if self.root is None else product(product(change, self.root), self.root.T)

    def pulled_back(
        self, pull: Callable[[Tensor], Any], y: Tensor, rows: Any, real: Any, seed: Any, count: int
    ) -> list[Any]:
        """Return `pull` of `count` cotangents, whose outer products sum to M on average, by row.

        Each has random signs in its share of Y's columns, so one for each column is exact. `rows`
        number those of Y, and a row's signs depend on nothing else. Only `real` ones count.
        """
        seeds = evaluate_now(lambda seed: random.split(random.split(seed, 4)[3], count), seed)

        def gradient(turn: Any) -> Any:
            seed = jnp.asarray(seeds)[turn] if is_traced(turn) else seeds[turn]
            draw = _drawn_in_jax if isinstance(y, Array) else _drawn_in_chunks
            return pull(draw(y, self.root, rows, real, seed, turn, count, self.logits))

        if count > 1 and is_traced((y, self.root)):
            return list(lax.map(gradient, jnp.arange(count)))
        return [gradient(turn) for turn in range(count)]


def checked_request(metric: Any, cotangents: Any) -> Gradients:
    count = None if cotangents is None else require_count("cotangents", cotangents)
    if metric is None or (isinstance(metric, str) and metric in ("logits", "identity")):
        return Gradients(metric or "covariance", None, count)
    if isinstance(metric, str) or np.ndim(metric) != 2 or len(set(np.shape(metric))) != 1:
        shown = repr(metric) if isinstance(metric, str) else f"of shape {np.shape(metric)}"
        raise ValueError(
            f"metric must be None, 'logits', 'identity' or a square matrix, not {shown}"
        )
    matrix = as_numbers("metric", metric)
    require(evaluate_now(_is_metric, matrix), "metric must be symmetric and positive definite")
    return Gradients("matrix", matrix, count)


def require_width(request: Gradients, width: int) -> None:
    """The metric must suit an output with this many columns."""
    if request.matrix is not None and len(request.matrix) != width:
        raise ValueError(f"metric has shape {request.matrix.shape}, but Y has {width} columns")
    if request.metric == "covariance" and width > _WIDEST:
        raise ValueError(
            f"Y has {width:,} columns, and the default metric whitens at most {_WIDEST:,}; "
            "pass metric='logits' or 'identity'"
        )


def whole_rounds(count: int, width: int) -> int:
    """Return at most `count` cotangents, so that all of Y's `width` columns are in equally many."""
    return count - count % min(count, width)


def by_row(function: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
    """Apply a function of flat rows to arrays with any axes of rows, a few rows at a time."""
    found = in_chunks(function, *(array.reshape(-1, array.shape[-1]) for array in arrays))
    return found.reshape(*arrays[0].shape[:-1], *found.shape[1:])


def below_top(logits: Tensor, lowest: np.float32 = _NO_CHANCE) -> Tensor:
    """Return logits less the largest of their row, and no lower than `lowest`."""
    library = library_of(logits)
    shifted = logits - library.max(logits, axis=-1, keepdims=True)
    return library.maximum(shifted, beside(np.asarray(lowest), shifted))


def squared_norms(rows: Tensor) -> Tensor:
    return library_of(rows).sum(rows * rows, axis=-1)


def sketched(rows: Tensor, width: int) -> Tensor:
    """Reduce wider rows to `width` sums with random signs, which keep inner products on average."""
    xp, columns = library_of(rows), rows.shape[-1]
    if columns <= width:
        return rows
    signs, left = beside(_sketch_signs(columns), rows), columns % width

    def of_rows(rows: Tensor) -> Tensor:
        rows = rows * signs
        sums = xp.sum(rows[:, left:].reshape(len(rows), -1, width), axis=1)
        return xp.concat([sums[:, :left] + rows[:, :left], sums[:, left:]], axis=1)

    return by_row(of_rows, rows)


@functools.cache
def _sketch_signs(columns: int) -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), columns)


def _root_probabilities(logits: Tensor) -> Tensor:
    library = library_of(logits)
    roots = library.exp((logits - library.max(logits, axis=-1, keepdims=True)) / 2)
    return roots / library.sqrt(squared_norms(roots))[..., None]


def _signs(rows: Array, seed: Array, width: int) -> Array:
    """Return ±1 for a row's columns, or for those of one stretch and then for each stretch."""
    count = width if width <= _SIGNS else _SIGNS - (-width // _SIGNS)
    each = -(-count // 32)
    counters = rows.astype(np.uint32)[..., None] * np.uint32(each) + xp.arange(
        each, dtype=np.uint32
    )
    words = random.bits_at(seed, counters)[..., None]
    bits = (words >> xp.arange(32, dtype=np.uint32) & 1).reshape(*rows.shape, -1)[..., :count]
    return 2 * bits.astype(np.float32) - 1


def _share(width: int, turn: Any, count: int) -> Array:
    """Return the weight of each column in one of `count` cotangents."""
    shares = min(count, width)
    return (xp.arange(width) % shares == turn % shares) * np.float64(math.sqrt(shares / count))


def _cotangent(root: Any, share: Tensor, logits: bool, y: Tensor, signs: Tensor) -> Tensor:
    """Take rows of Y whose columns are on the last axis, and signs that are 0 for padding."""
    library, width = library_of(y), y.shape[-1]
    is_real = signs[..., :1] != 0
    if width > _SIGNS:  # any two products are independent, which is all that the mean needs
        signs = signs[..., _SIGNS:, None] * signs[..., None, :_SIGNS]
        signs = signs.reshape(*signs.shape[:-2], -1)[..., :width]
    drawn = signs * share
    if logits:
        roots = _root_probabilities(y)
        drawn = roots * (drawn - roots * library.sum(roots * drawn, axis=-1, keepdims=True))
        return library.where(is_real, drawn, 0)
    return drawn if root is None else product(drawn, root.T)


@compiled(6, 7)
def _drawn_in_jax(
    y: Array, root: Any, rows: Array, real: Any, seed: Array, turn: Any, count: int, logits: bool
) -> Array:
    flat = as_floats(y).reshape(*rows.shape, -1)
    signs = _signs(rows, seed, flat.shape[-1]) * (True if real is None else real[..., None])
    share = _share(flat.shape[-1], turn, count).astype(flat.dtype)
    drawn = _cotangent(root, share, logits, flat, signs.astype(flat.dtype))
    return drawn.reshape(y.shape).astype(y.dtype) + xp.zeros_like(y)  # which bring y's sharding


def _drawn_in_chunks(
    y: Tensor, root: Any, rows: Any, real: Any, seed: Any, turn: int, count: int, logits: bool
) -> Tensor:
    flat = as_floats(y).reshape(*rows.shape, -1)
    with backend.host():
        signs = _signs(rows, seed, flat.shape[-1]) * (True if real is None else real[..., None])
        share = beside(_share(flat.shape[-1], turn, count), flat)
    draw = functools.partial(_cotangent, root, share, logits)
    return by_row(draw, flat, beside(signs, flat)).reshape(y.shape)


@compiled()
def _is_metric(matrix: Array) -> Array:
    matrix = xp.asarray(matrix, xp.result_type(matrix.dtype, np.float32))
    is_symmetric = xp.abs(matrix - matrix.T).max() <= 1e-4 * xp.abs(matrix).max()
    return is_symmetric & xp.isfinite(factorize.cholesky(matrix)).all()
