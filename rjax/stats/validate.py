"""`validate`: split the rows, route one part and evaluate on the other."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int

from rjax.numerics.arguments import checked_key
from rjax.numerics.checks import evaluate_now, require_count
from rjax.numerics.control import is_traced
from rjax.numerics.pytree import pytree
from rjax.routing.methods import Method
from rjax.routing.problem import KernelOption, RidgeOption, aligned_views, pose
from rjax.routing.results import Routing
from rjax.routing.route import DEFAULT_KERNEL, route
from rjax.stats.evaluate import PERMUTATIONS, Evaluation, evaluate
from rjax.stats.groups import group_codes


@pytree
class Validation(Evaluation):
    """An `Evaluation`, with the routing that was tested and the positions of each part's rows."""

    routing: Routing
    fitted_rows: Int[Array, " fitted"]
    held_out_rows: Int[Array, " held_out"]

    __repr__ = Evaluation.__repr__


def validate(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    groups: Any = None,
    shifts: bool = False,
    held_out: float = 0.5,
    permutations: int = PERMUTATIONS,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    key: Array | None = None,
) -> Validation:
    """`route` on one part of the rows, and `evaluate` on the share `held_out` that is left.

    Independent rows are split at random, `groups` are kept whole, and a series (`shifts`) is cut
    in two. `groups` sets the sizes of the parts, so under `jit` it must be concrete.

    Example:
        >>> import numpy as np, rjax
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 400))
        >>> v = rjax.validate(x, x**2, noise, k=1)
        >>> print(v.p_encoder < 0.05, v.p_decoder < 0.05)
        [ True] [False]
    """
    views = aligned_views({"x": x, "h": h, "y": y})
    rows = len(views["x"])
    require_count("permutations", permutations)
    if not isinstance(held_out, float) or not 0 < held_out < 1:
        raise ValueError(f"held_out must be a static share between 0 and 1, not {held_out!r}")
    if is_traced(groups):
        raise ValueError(
            "groups sets the sizes of the split, so it cannot be traced; close over it"
        )
    # Checked before the split, so that an error names the caller's row.
    checked = pose(views, kernel=kernel, weights=weights)
    for view in checked.views:
        if view.origin is not None and is_traced(key):
            raise ValueError(
                f"{view.name} has an offset that a traced split would round; centre it"
            )

    # With a concrete key the split is concrete too, and NumPy views stay on the host.
    split_key, route_key, test_key = evaluate_now(
        lambda key: tuple(jax.random.split(checked_key(key), 3)), key
    )
    codes = None if groups is None else np.asarray(group_codes(groups, rows)[0])
    fitted, tested = evaluate_now(
        lambda key: _split(key, rows, codes, bool(shifts), held_out), split_key
    )
    if min(len(fitted), len(tested)) < 2:
        cause = f"{rows} rows" if codes is None else f"{rows} rows in {codes.max() + 1} groups"
        raise ValueError(f"{cause} cannot be split into two parts of at least 2 rows")

    routing = route(
        *(_take(view, fitted) for view in views.values()),
        k=k,
        kernel=kernel,
        ridge=ridge,
        method=method,
        weights=_take(weights, fitted),
        key=route_key,
    )
    evidence = evaluate(
        routing,
        *(_take(view, tested) for view in views.values()),
        groups=_take(codes, tested),
        shifts=shifts,
        weights=_take(weights, tested),
        permutations=permutations,
        key=test_key,
    )
    return Validation(**vars(evidence), routing=routing, fitted_rows=fitted, held_out_rows=tested)


def _split(
    key: Array, rows: int, codes: np.ndarray | None, shifts: bool, share: float
) -> tuple[Array, Array]:
    """The positions of the rows to fit on and to test on, each in rising order."""
    if codes is None:
        count = round(rows * share)
        order = jnp.arange(rows)[::-1] if shifts else jax.random.permutation(key, rows)
        return jnp.sort(order[count:]), jnp.sort(order[:count])

    # Groups are dealt out in order of length, so the parts are alike and their sizes are static.
    lengths = np.bincount(codes)
    dealt = np.diff(np.floor(np.arange(len(lengths) + 1) * share + 0.5)) > 0
    count = int(-np.sort(-lengths)[dealt].sum())
    ranked = jnp.lexsort((jax.random.bits(key, lengths.shape, jnp.uint32), jnp.asarray(-lengths)))
    is_tested = jnp.zeros(len(lengths), bool).at[ranked].set(dealt)[codes]
    order = jnp.argsort(~is_tested, stable=True)
    return order[count:], order[:count]


def _take(array: Any, index: Array) -> Any:
    if array is None:
        return None
    if isinstance(array, Array) or is_traced(index):
        return jnp.asarray(array)[index]
    return np.asarray(array)[np.asarray(index)]
