"""`route` and `cca`."""

from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels.radial import RBF
from rjax.numerics.checks import require_count
from rjax.routing import engine
from rjax.routing.devices import across_devices
from rjax.routing.diagnostics import announce
from rjax.routing.fingerprint import fingerprint
from rjax.routing.methods import Method
from rjax.routing.problem import KernelOption, Problem, RidgeOption, pose, require_memory, seed_from
from rjax.routing.results import CCA, Provenance, Routing

DEFAULT_KERNEL = RBF()


def route(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Routing:
    """How the computation X → H → Y routes information through H.

    With Z the whitened features of a view, Z_Xᵀ Z_H = u diag(σ) wᵀ is the encoder,
    Z_Hᵀ Z_Y = w̃ diag(τ) vᵀ is the decoder, and R = wᵀ w̃.

    Args:
        x, h, y: Views of shape (N, d) or (N,), with their rows aligned.
        k: The number of modes, or (encoder, decoder). Places above the rank hold zeros.
        kernel: One kernel, or one for each view.
        ridge: λ itself, `Relative(rho)`, or None for `Relative(0.1 / √N)`; one, or one for each
            view. A literal 0 needs a kernel with finite features.
        method: `Exact()`, `Nystrom(m)` or `Fourier(m)`. None is exact up to 4,096 rows or finite
            features, and beyond that Nyström, with landmarks by each view's kernel and width.
        weights: (N,), not negative. Integers act as repeated rows, and 0 removes a row.
        covariates: (N,) or (N, c), regressed out of every view's features. Floats enter linearly.
            Integers and text are categories, so any function of them is removed.
        key: Chooses landmarks and frequencies. None is a fixed key.

    Raises:
        ValueError: For a bad shape, option or value. A bad value that is traced cannot raise: it
            gives NaN and `converged=False`.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> r = rjax.route(x, x, x[:, 0], k=(2, 1), kernel=rjax.Linear(), ridge=0)
        >>> print(*(np.asarray(a).round(3) for a in (r.sigma, r.tau, r.coverage)))
        [1. 1.] [1.] [1.]
    """
    ranks = checked_ranks(k)
    views = {"x": x, "h": h, "y": y}
    seed = seed_from(key)
    problem = pose(
        views,
        kernel=kernel,
        ridge=ridge,
        method=method,
        weights=weights,
        covariates=covariates,
        seed=seed,
    )
    require_memory(problem)
    routing = _route(problem, method, ranks)
    announce(routing.converged, routing.R, routing.problems)
    return routing


def cca(
    a: ArrayLike,
    b: ArrayLike,
    *,
    k: int = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> CCA:
    """Kernel CCA of one pair: the top singular values of Z_Aᵀ Z_B. Options are those of `route`.

    Example:
        >>> import numpy as np, rjax
        >>> a, b, counts = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), np.array([4, 1, 1, 4])
        >>> pair = rjax.cca(a, b, k=1, kernel=rjax.Delta(classes=2), ridge=0, weights=counts)
        >>> print(np.asarray(pair.correlations).round(3))
        [0.6]
    """
    count = require_count("k", k)
    views = {"a": a, "b": b}
    seed = seed_from(key)
    problem = pose(
        views,
        kernel=kernel,
        ridge=ridge,
        method=method,
        weights=weights,
        covariates=covariates,
        seed=seed,
    )
    require_memory(problem)
    result = _cca(problem, count)
    announce(result.converged, result.correlations, result.problems)
    return result


def checked_ranks(k: int | tuple[int, int], name: str = "k") -> tuple[int, int]:
    if not isinstance(k, tuple | list):
        k = (k, k)
    if len(k) != 2:
        raise ValueError(f"{name} must be one integer, or (encoder, decoder), not {k!r}")
    return require_count(name, k[0]), require_count(name, k[1])


@jax.jit(static_argnums=2)
def _route(problem: Problem, method: Method | None, ranks: tuple[int, int]) -> Routing:
    def fit(part: Problem) -> tuple[engine.Solution, Array]:
        solution = engine.solve(part, "h", {"x": ranks[0], "y": ranks[1]})
        return solution, fingerprint(part.sample(part.views[1]))

    (kernels, views, pairs), fitted_h = across_devices(fit, problem)
    encoder, decoder = pairs["x"], pairs["y"]
    _, h, y = problem.views
    return Routing(
        **vars(engine.summarize(views, encoder.modes, decoder.modes, problem.plan.method)),
        kernels=kernels,
        readouts=engine.readouts(encoder, decoder),
        provenance=Provenance(
            h.options,
            y.options,
            method,
            problem.weights,
            problem.seed,
            fitted_h,
            problem.plan.rows,
            problem.covariates,
        ),
    )


@jax.jit(static_argnums=1)
def _cca(problem: Problem, count: int) -> CCA:
    kernels, views, pairs = across_devices(
        lambda part: engine.solve(part, "b", {"a": count}), problem
    )
    modes, outer, inner = pairs["a"]
    return CCA(
        correlations=modes.correlations,
        converged=engine.is_trustworthy(views.values(), [modes]),
        pair=modes.diagnostics,
        **views,
        method=problem.plan.method,
        kernels=kernels,
        readouts={"a": outer, "b": inner},
    )
