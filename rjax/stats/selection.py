"""Choosing a kernel and a ridge by cross-validation."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import checked_ranks, require_concrete, require_count
from rjax.inputs.rows import Rows
from rjax.kernels.dot import Linear
from rjax.numerics import linalg, random
from rjax.numerics.backend import eager, evaluate_now, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.pytree import pytree, showing
from rjax.routing.cells import Choice
from rjax.routing.fitted_rows import centered_scores
from rjax.routing.grid import read_layers, solve_grid
from rjax.routing.options import (
    DEFAULT_KERNEL,
    KernelOption,
    Method,
    Options,
    RidgeOption,
    checked_options,
)
from rjax.routing.results import Routing, Summary
from rjax.solvers.interface import Relative
from rjax.stats.correlation import correlations
from rjax.stats.dependence import dependence_in
from rjax.stats.splits import by_shifts, fold_parts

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
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Selection:
    """Score every kernel with every ridge on rows that its fit did not see.

    The best score was chosen for being high, so it is not evidence: test on other rows.

    Args:
        x, h, y: Views, as for `route`.
        kernels, ridges: The choices, each a `kernel` or a `ridge` of `route`. In each fold, X and Y
            are fitted once for all the choices that give them the same kernels.
        folds: The number of parts, each of which is held out in turn.
        groups, shifts, k, method, mask, weights, covariates, key: As for `validate`.

    Returns:
        A `Selection`: `scores` and `errors` by kernel and ridge, and the `best` options.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=200)
        >>> rjax.stats.cross_validate(x, x**2, x, k=1, ridges=[1e-2]).best["kernel"]
        RBF(bandwidth=None, scale=1.0)
    """
    ranks, folds = checked_ranks(k), require_count("folds", folds, 2)
    for name, choices in (("kernels", kernels), ("ridges", ridges)):
        if not isinstance(choices, tuple | list) or not choices:
            raise ValueError(f"{name} must be a list of one or more choices, not {choices!r}")
    options = [[checked_options(kernel, r, method, key) for r in ridges] for kernel in kernels]
    given = {"mask": mask, "weights": weights, "covariates": covariates, "groups": groups}
    scores, errors = _cross_validate((x, h, y), given, options, ranks, folds, bool(shifts))
    return Selection(scores, errors, tuple(kernels), tuple(ridges))


@eager
def _cross_validate(
    views: tuple[Any, ...],
    given: dict[str, Any],
    options: list[list[Options]],
    k: tuple[int, int],
    folds: int,
    shifts: bool,
) -> tuple[Array, Array]:
    families: dict[Any, list[int]] = {}
    for place, (first, *_) in enumerate(options):
        leaves, structure = jax.tree.flatten([first.kernels[name] for name in "xy"])
        outer = structure, *(leaf if isinstance(leaf, int | float) else id(leaf) for leaf in leaves)
        families.setdefault(outer, []).append(place)

    found, splits, (x, h, y) = {}, [], views
    split_seed, fit_seed = evaluate_now(random.split, options[0][0].seed)
    for places in families.values():
        own = options[places[0]]
        names = ["h", *(f"h, under kernels[{place}]," for place in places[1:])]
        named = [
            (n, h, options[place][0].kernels["h"]) for n, place in zip(names, places, strict=True)
        ]
        rows, layers = read_layers(own[0], x, named, y, **given)
        shifts = by_shifts(rows, given["groups"], shifts, folds)
        # One split serves all choices, so that their scores can be compared.
        splits = splits or fold_parts(split_seed, rows, folds, shifts, dependence_in(rows, shifts))
        grid: dict[str, Any] = {"ridges": [Choice(each.ridges, each.valid) for each in own]}
        shared, score = own[0].but(seed=fit_seed, valid=True), jax.tree_util.Partial(_score)
        for fold, parts in enumerate(splits):
            fitted, tested = (part.of(rows.but(groups=None)) for part in parts)
            for block in solve_grid(fitted, layers, shared, k, score, tested=tested, **grid)[0]:
                for i, j in np.ndindex(len(block.layers), len(block.ridges)):
                    found[places[block.layers[i]], block.ridges[j], fold] = block.cells[1][i, 0, j]
    scores = xp.stack([found[index] for index in sorted(found)]).reshape(len(options), -1, folds)
    return scores.mean(-1), linalg.safe_sqrt(scores.var(-1, ddof=1) / folds)


def _score(routing: Routing, tested: Rows) -> tuple[Summary, Array]:
    u, w, w_tilde, v = centered_scores(routing, tested)
    found, _ = correlations(xp.hstack([u, v]), xp.hstack([w, w_tilde]), tested.all_shares())
    return routing.summary, nan_unless(routing.converged, found.mean())
