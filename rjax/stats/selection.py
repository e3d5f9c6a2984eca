"""Choosing a kernel and a ridge by cross-validation."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.kernels.dot import Linear
from rjax.kernels.fitted import without_origin
from rjax.numerics import linalg
from rjax.numerics.arguments import checked_key
from rjax.numerics.checks import require_concrete, require_count
from rjax.numerics.control import nan_unless
from rjax.numerics.display import showing
from rjax.numerics.pytree import pytree
from rjax.routing.covariates import regress_out
from rjax.routing.methods import Method
from rjax.routing.problem import KernelOption, Problem, RidgeOption, pose, require_memory
from rjax.routing.route import DEFAULT_KERNEL, checked_ranks, route
from rjax.solvers.ridge import Relative
from rjax.stats.correlation import correlations
from rjax.stats.splits import Part, fold_parts, independent_units, take

_KERNELS = (Linear(), DEFAULT_KERNEL)
_RIDGES = tuple(Relative(rho) for rho in (1e-1, 1e-2, 1e-3, 1e-4))


@pytree
class Selection:
    """`scores` is the mean held-out correlation of all modes, for each kernel and ridge.

    It is NaN where a fit did not converge. `errors` are its standard errors between folds.
    """

    scores: Float[Array, "kernels ridges"]
    errors: Float[Array, "kernels ridges"]
    kernels: tuple[KernelOption, ...]
    ridges: tuple[RidgeOption, ...]

    __repr__ = showing("scores", "errors")

    @property
    def best(self) -> dict[str, Any]:
        """The `kernel` and the `ridge` with the highest score, to pass on as `**best`."""
        require_concrete("best", self.scores)
        scores = np.asarray(self.scores)
        if scores.ndim != 2 or np.isnan(scores).all():
            raise ValueError("best needs one result in which some fit converged")
        kernel, ridge = np.unravel_index(np.nanargmax(scores), scores.shape)
        return {"kernel": self.kernels[kernel], "ridge": self.ridges[ridge]}


def cross_validate(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    kernels: Sequence[KernelOption] = _KERNELS,
    ridges: Sequence[RidgeOption] = _RIDGES,
    folds: int = 5,
    groups: Any = None,
    shifts: bool = False,
    k: int | tuple[int, int] = 8,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Selection:
    """Score each of `kernels` with each of `ridges`. Other options are those of `validate`.

    The best score was chosen for being high, so it is not evidence: test on other rows.
    """
    ranks, folds = checked_ranks(k), require_count("folds", folds, 2)
    for name, choices in (("kernels", kernels), ("ridges", ridges)):
        if not isinstance(choices, tuple | list) or not choices:
            raise ValueError(f"{name} must be a list of one or more choices, not {choices!r}")
    options = {"method": method, "weights": weights, "covariates": covariates}

    def problems() -> Iterator[Problem]:  # one at a time, since each copies the rows
        for kernel, ridge in itertools.product(kernels, ridges):
            yield pose({"x": x, "h": h, "y": y}, kernel=kernel, ridge=ridge, **options)

    for problem in problems():
        require_memory(problem)
    first = next(problems())
    rows = first.plan.rows
    given = jnp.ones(rows, first.dtype) if first.weights is None else first.weights
    split_key, key = jax.random.split(checked_key(key))
    parts = fold_parts(split_key, independent_units(groups, shifts, rows), folds, shifts, given)
    scores = jnp.array(
        [[_score(p, method, *part, key, ranks) for part in parts] for p in problems()]
    )
    scores = scores.reshape(len(kernels), len(ridges), folds)
    errors = linalg.safe_sqrt(scores.var(-1, ddof=1) / folds)
    return Selection(scores.mean(-1), errors, tuple(kernels), tuple(ridges))


@jax.jit(static_argnums=5)
def _score(
    problem: Problem,
    method: Method | None,
    fitted: Part,
    tested: Part,
    key: Array,
    ranks: tuple[int, int],
) -> Array:
    routing = route(
        *(view.rows[fitted.rows] for view in problem.views),
        k=ranks,
        kernel=[without_origin(view.options.kernel) for view in problem.views],
        ridge=[view.options.ridge for view in problem.views],  # pyright: ignore[reportArgumentType]
        method=method,
        weights=fitted.weights,
        covariates=take(problem.covariates, fitted.rows),
        key=key,
    )
    shares = tested.weights / tested.weights.sum()
    scores = routing.scores(**{view.name: view.rows[tested.rows] for view in problem.views})
    u, w, w_tilde, v = jax.tree.leaves(
        regress_out(scores, take(problem.covariates, tested.rows), shares)
    )
    found, _ = correlations(jnp.hstack([u, v]), jnp.hstack([w, w_tilde]), shares)
    return nan_unless(routing.converged & problem.valid, found.mean())
