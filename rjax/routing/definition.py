"""The definition of a routing, from statistics to modes; and `route` and `cca`, which apply it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import Valid, checked_ranks, require_count
from rjax.inputs.rows import Rows
from rjax.kernels.sample import Sample
from rjax.numerics import backend
from rjax.numerics.backend import compiled, eager, in_parallel, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree
from rjax.routing.diagnostics import ViewDiagnostics, announced
from rjax.routing.landmarks import refined, routing_pairs
from rjax.routing.options import (
    DEFAULT_KERNEL,
    KernelOption,
    Method,
    Options,
    Plan,
    RidgeOption,
    checked_options,
    is_outer,
    method_of,
    plan_for,
    require_memory,
    role_of,
)
from rjax.routing.readout import Readout
from rjax.routing.results import CCA, Provenance, Routing
from rjax.routing.statistics import Statistics, statistics
from rjax.solvers.causal import Sensitivity
from rjax.solvers.dual import DualView
from rjax.solvers.interface import COARSEST_NOISE, LARGEST_SHORTFALL, Modes, Penalty
from rjax.solvers.primal import PrimalView
from rjax.solvers.products import GrowingView

Fit = TypeVar("Fit", Routing, CCA)


@pytree
class View:
    """A whitened view, in the dual or the primal `form`."""

    statistics: Statistics
    form: DualView | GrowingView | PrimalView | Sensitivity
    diagnostics: ViewDiagnostics

    def readout(self, coefficients: Array, valid: Valid = True) -> Readout | None:
        """The centred functions of a row that have these coefficients in the solver."""
        functions, offsets = self.statistics.functions, self.form.offsets(coefficients)
        if functions is None:
            return None
        return Readout(functions.basis, functions.expand(coefficients), nan_unless(valid, offsets))


class Pair(NamedTuple):
    """The modes of an outer view against an inner one, as the solver and as the user has them."""

    modes: Modes
    result: CCA


def routing(x: View, h: View, y: View, k: tuple[int, int]) -> Routing:
    encoder, decoder = in_parallel(lambda side: modes(side[0], h, side[1]), [(x, k[0]), (y, k[1])])
    return joined(encoder, decoder, [x, h, y])


def joined(encoder: Pair, decoder: Pair, views: list[View]) -> Routing:
    overlaps = matmul(encoder.modes.covectors.T, decoder.modes.vectors)  # R = wᵀ w̃
    method = method_of([view.statistics.plan for view in views])
    return Routing.of(encoder.result, decoder.result, overlaps, method)


def whiten(given: Statistics, ridge: Penalty, valid: Valid = True) -> View:
    form, valid = given.sums.whiten(ridge), given.valid & valid
    diagnostics = ViewDiagnostics(
        effective_dimension=form.effective_dimension(),
        ridge=form.ridge.absolute,
        relative_ridge=form.ridge.relative,
        resolved=(form.noise <= COARSEST_NOISE) | (given.plan.form == "features"),
        approximation_error=form.missed_share
        if given.fourier_error is None
        else given.fourier_error,
        rank=form.rank,
        form=given.plan.form,
        drift=given.drift,
        traits=given.traits and dataclasses.replace(given.traits, constant=form.ridge.trace == 0),
    )
    kernel, diagnostics = nan_unless(valid, (given.kernel, diagnostics))
    # The form holds the sums, so that a batch of views holds them once.
    rest = dataclasses.replace(given, sums=None, kernel=kernel, valid=valid)
    return View(rest, form, diagnostics)


def modes(outer: View, inner: View, count: int) -> Pair:
    """The top modes, with their signs fixed. They are NaN for a bad input or a failed solve."""
    found = outer.form.modes(inner.form, count)  # pyright: ignore[reportArgumentType]
    flip = outer.form.reference_covariances(found) < 0
    columns = (xp.where(flip, -each, each) for each in found[1:-1])
    valid = outer.statistics.valid & inner.statistics.valid & xp.isfinite(found.correlations).all()
    by_default = [view.statistics.plan.is_default for view in (outer, inner)]
    too_few = (
        xp.where(np.array(by_default), found.diagnostics.shortfall, 0).sum() > LARGEST_SHORTFALL
    )
    diagnostics = dataclasses.replace(found.diagnostics, too_few_landmarks=too_few)
    correlations, diagnostics = nan_unless(valid, (found.correlations, diagnostics))
    found = Modes(correlations, *columns, diagnostics=diagnostics)

    a, b = outer.diagnostics, inner.diagnostics
    result = CCA(
        correlations=correlations,
        converged=valid & diagnostics.converged & ~too_few & a.is_sound & b.is_sound,
        pair=diagnostics,
        a=a,
        b=b,
        method=method_of([outer.statistics.plan, inner.statistics.plan]),
        kernels={"a": outer.statistics.kernel, "b": inner.statistics.kernel},  # pyright: ignore[reportArgumentType]
        readouts={  # pyright: ignore[reportArgumentType]
            "a": outer.readout(found.outer_coefficients, valid),
            "b": inner.readout(found.inner_coefficients, valid),
        },
    )
    return Pair(found, result)


def whiten_all(
    found: Mapping[str, Statistics], options: Options, counted: Array | int, dtype: Any
) -> dict[str, View]:
    """Each view at the ridge of its role, for this number of rows."""

    def one(name: str) -> View:
        return whiten(found[name], options.penalty(role_of(name), counted, dtype))

    return dict(zip(found, in_parallel(one, list(found)), strict=True))


def whitened_views(rows: Rows, options: Options, *, factorised: bool = False) -> dict[str, View]:
    found = statistics(rows, options, plan_for(rows, options, needs_factors=factorised))
    return whiten_all(found, options, rows.counted(), rows.dtype)


def run(fit: Any, rows: Rows, plan: Plan, *shared: Any) -> Any:
    """`fit(rows, *shared)`, on the devices that hold the rows or in the host's threads."""
    with backend.blas_threads_for(math.inf if plan.is_large else 0):
        return rows.on_devices(fit, *shared, whole=plan.keeps_every_row)


@eager
def route(
    x: ArrayLike,
    h: ArrayLike,
    y: ArrayLike,
    *,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Routing:
    """How the computation X → H → Y routes information through H.

    With Z the whitened features of a view, Z_Xᵀ Z_H = u diag(σ) wᵀ is the encoder,
    Z_Hᵀ Z_Y = w̃ diag(τ) vᵀ is the decoder, and R = wᵀ w̃.

    Args:
        x, h, y: Views with their rows aligned: (N, d) or (N,), or (sequences, positions, width).
        k: The number of modes, or (encoder, decoder). Places above the rank hold zeros.
        kernel: One kernel, or one for each view.
        ridge: λ itself, `Relative(rho)`, or None for `Relative(0.1 / √N)`; one, or one for each
            view. A literal 0 needs a kernel with finite features.
        method: `Exact()`, `Nystrom(m)` or `Fourier(m)`. None is exact up to 8,192 rows or 4,096
            finite features, and beyond that Nyström, with landmarks enough to be within about 0.02
            of exact. Where it cannot add them, as under `jit`, `converged` is False.
        mask: (N,) or (sequences, positions): True for a real row, and False for padding. With
            none, runs of one constant or NaN row at the ends of sequences are padding.
        weights: One for each row, not negative. Integers act as repeated rows, and 0 removes a row.
        covariates: One or c for each row, regressed out of every view's features. Floats enter
            linearly. Integers and text are categories, so any function of them is removed.
        key: Chooses landmarks and frequencies. None is a fixed key.

    Returns:
        A `Routing`: `sigma`, `R` and `tau`, their diagnostics, and `scores` for any rows.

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
    ranks, options = checked_ranks(k), checked_options(kernel, ridge, method, key)
    rows = options.read({"x": x, "h": h, "y": y}, mask=mask, weights=weights, covariates=covariates)
    return announced(route_rows(rows, options, ranks))


@eager
def cca(
    a: ArrayLike,
    b: ArrayLike,
    *,
    k: int = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> CCA:
    """Kernel CCA of one pair of views: the top singular values of Z_Aᵀ Z_B.

    Args:
        a, b: Views, as for `route`.
        k: The number of modes.
        kernel, ridge, method, mask, weights, covariates, key: As for `route`, with two views.

    Returns:
        A `CCA`: the `correlations`, their diagnostics, and `scores` for any rows.

    Example:
        >>> import numpy as np, rjax
        >>> a, b, counts = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), np.array([4, 1, 1, 4])
        >>> pair = rjax.cca(a, b, k=1, kernel=rjax.Delta(classes=2), ridge=0, weights=counts)
        >>> print(np.asarray(pair.correlations).round(3))
        [0.6]
    """
    count, options = require_count("k", k), checked_options(kernel, ridge, method, key, "ab")
    rows = options.read({"a": a, "b": b}, mask=mask, weights=weights, covariates=covariates)
    return announced(cca_rows(rows, options, count))


def route_rows(rows: Rows, options: Options, k: tuple[int, int]) -> Routing:
    """`route` for rows that are already checked."""
    return _fit(_route, rows, "xhy", options, k, routing_pairs)


def cca_rows(rows: Rows, options: Options, count: int) -> CCA:
    return _fit(_cca, rows, "ab", options, count, lambda found: [("ab", found.pair)])


def _fit(stage: Any, rows: Rows, roles: str, options: Options, k: Any, pairs_of: Any) -> Any:
    own = rows.only(**{role: role for role in roles})

    def solve(options: Options) -> Any:
        require_memory(own, plan_for(own, options))
        return stage(own, options, k)

    return with_padding(
        with_layout(refined(solve, own, options, pairs_of), rows, roles), rows.padding
    )


@compiled(2)
def _route(rows: Rows, options: Options, k: tuple[int, int]) -> Routing:
    def fit(rows: Rows, options: Options) -> Routing:
        return routing(**whitened_views(rows, options), k=k)

    return with_provenance(run(fit, rows, plan_for(rows, options), options), rows, options)


@compiled(2)
def _cca(rows: Rows, options: Options, count: int) -> CCA:
    def fit(rows: Rows, options: Options) -> CCA:
        views = whitened_views(rows, options)
        return modes(views["a"], views["b"], count).result

    return with_provenance(run(fit, rows, plan_for(rows, options), options), rows, options)


def with_provenance(found: Fit, rows: Rows, options: Options) -> Fit:
    inner = "h" if isinstance(found, Routing) else "b"
    known_by = fingerprint(rows.only(h=inner).but(covariates=None))
    provenance = Provenance(
        options, rows.weights, rows.covariates, known_by, len(rows), padding=xp.zeros((), np.int32)
    )
    return dataclasses.replace(found, provenance=provenance)


def with_layout(found: Fit, rows: Rows, roles: str) -> Fit:
    """A fit that can give its padding and its covariates to the same rows, and to no others."""
    layout = None if rows.layout is None or rows.layout.mask is None else rows.layout
    if found.provenance is None or (layout is None and rows.covariates is None):
        return found
    outer = {n: fingerprint(rows.only(h=n).but(covariates=None)) for n in filter(is_outer, roles)}
    provenance = dataclasses.replace(found.provenance, layout=layout, outer_fingerprints=outer)
    return dataclasses.replace(found, provenance=provenance)


def with_padding(found: Fit, count: Any) -> Fit:
    """A fit whose advice says that this many rows were taken for padding."""
    if count is None or found.provenance is None:
        return found
    return dataclasses.replace(
        found, provenance=dataclasses.replace(found.provenance, padding=xp.asarray(count, np.int32))
    )


@compiled()
def fingerprint(rows: Rows) -> Array:
    return rows.on_devices(lambda part: Sample.of(part, "h").fingerprint())
