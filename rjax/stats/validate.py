"""`validate`: split the rows, route one part and evaluate on the other."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int

from rjax.numerics.arguments import checked_key
from rjax.numerics.checks import evaluate_now, require_count
from rjax.numerics.control import is_traced
from rjax.numerics.pytree import pytree
from rjax.numerics.shards import find_split
from rjax.routing.methods import Method
from rjax.routing.problem import KernelOption, RidgeOption, aligned_views, pose
from rjax.routing.results import Routing
from rjax.routing.route import DEFAULT_KERNEL, route
from rjax.stats.evaluate import PERMUTATIONS, Evaluation, evaluate
from rjax.stats.splits import concrete_codes, split_rows, take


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
    covariates: Any = None,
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
    _require_unsplit((views, groups, weights, covariates))
    require_count("permutations", permutations)
    codes = concrete_codes(groups, rows)
    # Checked before the split, so that an error names the caller's row.
    checked = pose(views, kernel=kernel, weights=weights, covariates=covariates)
    for view in checked.views:
        if view.origin is not None and is_traced(key):
            raise ValueError(
                f"{view.name} has an offset that a traced split would round; centre it"
            )

    fitted, tested, route_key, test_key = plan_split(key, rows, codes, shifts, held_out)
    routing = route(
        *(take(view, fitted) for view in views.values()),
        k=k,
        kernel=kernel,
        ridge=ridge,
        method=method,
        weights=take(weights, fitted),
        covariates=take(checked.covariates, fitted),
        key=route_key,
    )
    evidence = evaluate(
        routing,
        *(take(view, tested) for view in views.values()),
        groups=take(codes, tested),
        shifts=shifts,
        weights=take(weights, tested),
        covariates=take(checked.covariates, tested),
        permutations=permutations,
        key=test_key,
    )
    return Validation(**vars(evidence), routing=routing, fitted_rows=fitted, held_out_rows=tested)


def plan_split(
    key: Array | None, rows: int, codes: np.ndarray | None, shifts: bool, held_out: float
) -> tuple[Array, Array, Array, Array]:
    """The rows to fit on and to test on, and a key for each step."""
    # With a concrete key the split is concrete too, and NumPy views stay on the host.
    split_key, route_key, test_key = evaluate_now(
        lambda key: tuple(jax.random.split(checked_key(key), 3)), key
    )
    return *split_rows(split_key, rows, codes, shifts, held_out), route_key, test_key


def _require_unsplit(rows: Any) -> None:
    """Under `jit`, automatic axes do not say whether they split the rows, so those pass."""
    split = find_split(rows)
    if split and split.axes and (split.mesh.abstract_mesh.explicit_axes or not is_traced(rows)):
        raise ValueError(
            "validate would move rows between devices to split them; shard the two parts "
            "separately, and call route on one and evaluate on the other"
        )
