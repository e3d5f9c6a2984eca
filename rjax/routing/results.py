"""The results of `route` and `cca`, and their scores on new rows."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.inputs.arguments import Valid, require_concrete
from rjax.kernels.feature_maps import Basis
from rjax.kernels.wrappers import FittedKernel
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, nan_unless, xp
from rjax.numerics.batches import map_batches
from rjax.numerics.pytree import pytree, show, showing, static
from rjax.numerics.sharding import RowSplit, find_split, on_shards
from rjax.routing.diagnostics import ViewDiagnostics, find_problems
from rjax.routing.options import Method, Options
from rjax.solvers.interface import PairDiagnostics
from rjax.solvers.totals import Count


@pytree
class Readout:
    """The scores `basis(rows) @ coefficients − offsets`. A failed fit has NaN offsets."""

    basis: Basis
    coefficients: Array
    offsets: Array

    def __call__(self, rows: Array) -> Array:
        values = self.basis(rows, self.coefficients.dtype)
        return linalg.matmul(values, self.coefficients) - self.offsets

    def score(self, rows: Array, valid: Valid = True) -> Array:
        """The same in batches, on whichever devices hold the rows."""
        return _score_rows(self, rows, valid, find_split(rows))


@pytree
class Summary:
    """A routing and its diagnostics, with nothing of size N: what a `vmap` should return.

    Attributes:
        sigma: Encoder strengths, in falling order.
        R: R[j, k] is the overlap in H of encoder mode j and decoder mode k.
        tau: Decoder strengths, in falling order.
        converged: False when the numbers should not be trusted; `problems()` says why.
        encoder, decoder: Convergence, gaps and ties of each pair.
        x, h, y: The effective dimension, ridge and approximation error of each view.
        method: The method that ran.
    """

    sigma: Float[Array, " k1"]
    R: Float[Array, "k1 k2"]
    tau: Float[Array, " k2"]
    converged: Bool[Array, ""]
    encoder: PairDiagnostics
    decoder: PairDiagnostics
    x: ViewDiagnostics
    h: ViewDiagnostics
    y: ViewDiagnostics
    method: Method

    def __repr__(self) -> str:
        return show(
            type(self).__name__,
            sigma=self.sigma,
            R=self.R,
            tau=self.tau,
            converged=self.converged,
            method=self.method,
            approximation_error=self.approximation_error if isinstance(self.R, Array) else None,
        )

    @property
    def coverage(self) -> Float[Array, " k2"]:
        """Σⱼ Rⱼₖ², the share of each decoder mode that the kept encoder modes span."""
        return _coverage(self.R)

    @property
    def principal_angles(self) -> Float[Array, " k"]:
        """The angles in radians, rising, between the kept encoder and decoder modes in H."""
        return _principal_angles(self.R)

    @property
    def approximation_error(self) -> Float[Array, ""]:
        """That of the worst view."""
        return _largest([view.approximation_error for view in (self.x, self.h, self.y)])

    def problems(self) -> list[str]:
        """Why `converged` is False, for one concrete result.

        Returns:
            A sentence for each cause, with its remedy.
        """
        views = {"x": self.x, "h": self.h, "y": self.y}
        return find_problems(views, {"encoder": self.encoder, "decoder": self.decoder})

    def table(self) -> list[dict[str, Any]]:
        """The routing as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `mode`, from 0, with `sigma`, `tau`, `coverage`, `converged` and
            `approximation_error`. Where one side has fewer modes, its columns are NaN.
        """
        rows = by_mode({"sigma": self.sigma, "tau": self.tau, "coverage": self.coverage})
        whole = {"converged": bool(self.converged)}
        whole |= {"approximation_error": float(self.approximation_error)}
        return [row | whole for row in rows]


def by_mode(columns: Mapping[str, Array]) -> list[dict[str, Any]]:
    """The rows of a table, from columns that may differ in length."""
    require_concrete("table", columns)
    if any(column.ndim != 1 for column in columns.values()):
        raise ValueError("table needs one result, not a batch of them")
    rows = itertools.zip_longest(*(c.tolist() for c in columns.values()), fillvalue=math.nan)
    return [{"mode": j, **dict(zip(columns, row, strict=True))} for j, row in enumerate(rows)]


@pytree
class Scores:
    """Modes on rows, (N, k) each: `u` of x, `w` and `w_tilde` of h, `v` of y; None if not asked."""

    u: Float[Array, "n k1"] | None = None
    w: Float[Array, "n k1"] | None = None
    w_tilde: Float[Array, "n k2"] | None = None
    v: Float[Array, "n k2"] | None = None


@pytree
class Provenance:
    """What it takes to know the fitted rows again, and to fit them in the same way.

    A stream keeps nothing of its rows: `streamed` counts them, and `rows` is 0.
    """

    options: Options
    weights: Array | None
    covariates: Array | None
    fingerprint: Array
    rows: int = static()
    streamed: Count | None = None


@pytree
class Routing(Summary):
    """A `Summary`, with the modes as functions. `kernels` holds the fitted kernels by view."""

    kernels: dict[str, FittedKernel]
    readouts: dict[str, Readout]
    provenance: Provenance

    __repr__ = Summary.__repr__

    @staticmethod
    def of(encoder: "CCA", decoder: "CCA", overlaps: Array, method: Method) -> "Routing":
        """From two pairs with H as their view b. It has no provenance yet."""
        solved = xp.isfinite(encoder.correlations[0] + decoder.correlations[0])
        (u, w), (v, w_tilde) = ([pair.readouts[n] for n in "ab"] for pair in (encoder, decoder))
        return Routing(
            sigma=encoder.correlations,
            R=nan_unless(solved, overlaps),
            tau=decoder.correlations,
            converged=encoder.converged & decoder.converged,
            encoder=encoder.pair,
            decoder=decoder.pair,
            x=encoder.a,
            h=encoder.b,
            y=decoder.a,
            method=method,
            kernels={
                "x": encoder.kernels["a"],
                "h": encoder.kernels["b"],
                "y": decoder.kernels["a"],
            },
            readouts={"u": u, "w": w, "w_tilde": w_tilde, "v": v},
            provenance=None,  # pyright: ignore[reportArgumentType]
        )

    @property
    def summary(self) -> Summary:
        """The numbers and diagnostics alone, without what it takes to score rows."""
        return Summary(*(getattr(self, field.name) for field in dataclasses.fields(Summary)))

    @eager
    def scores(
        self, *, x: ArrayLike | None = None, h: ArrayLike | None = None, y: ArrayLike | None = None
    ) -> Scores:
        """The modes on new rows of any of the views.

        On the fitted rows, cov(uⱼ, wⱼ) = σⱼ and cov(w̃ₖ, vₖ) = τₖ. If it was fitted with
        covariates, that holds once they are regressed out of these scores.

        Args:
            x, h, y: Rows of the views to score, each (n, d) or (n,).

        Returns:
            `u` for x, `w` and `w_tilde` for h, and `v` for y; None for a view that is not given.
        """
        return self.scores_of(*_accepted(self, {"x": x, "h": h, "y": y}))

    def scores_of(self, views: Mapping[str, Array], valid: Valid | dict[str, Valid]) -> Scores:
        """`scores` of rows that are already checked."""
        return Scores(
            **_score(self.readouts, {"u": "x", "w": "h", "w_tilde": "h", "v": "y"}, views, valid)
        )


@pytree
class PairScores:
    """Modes on rows of each view, (N, k); None if not asked."""

    a: Float[Array, "n k"] | None = None
    b: Float[Array, "n k"] | None = None


@pytree
class CCA:
    """The canonical correlations of two views. The fields follow those of `Routing`."""

    correlations: Float[Array, " k"]
    converged: Bool[Array, ""]
    pair: PairDiagnostics
    a: ViewDiagnostics
    b: ViewDiagnostics
    method: Method
    kernels: dict[str, FittedKernel]
    readouts: dict[str, Readout]

    __repr__ = showing("correlations", "converged", "method")

    def problems(self) -> list[str]:
        """Why `converged` is False, for one concrete result.

        Returns:
            A sentence for each cause, with its remedy.
        """
        return find_problems({"a": self.a, "b": self.b}, {"pair": self.pair})

    @eager
    def scores(self, *, a: ArrayLike | None = None, b: ArrayLike | None = None) -> PairScores:
        """The modes on new rows of either view.

        Args:
            a, b: Rows of the views to score, each (n, d) or (n,).

        Returns:
            `a` and `b`, each (n, k); None for a view that is not given.
        """
        views, valid = _accepted(self, {"a": a, "b": b})
        return PairScores(**_score(self.readouts, {"a": "a", "b": "b"}, views, valid))


def _accepted(result: Routing | CCA, given: Mapping[str, Any]) -> tuple[dict, dict[str, Valid]]:
    if result.converged.ndim:
        raise ValueError("this result is a batch of results; vmap over it to take scores")
    found = {n: result.kernels[n].accept(n, data) for n, data in given.items() if data is not None}
    return {n: each[0] for n, each in found.items()}, {n: each[1] for n, each in found.items()}


def _score(
    readouts: Mapping[str, Readout], view_of: Mapping[str, str], views: Mapping, valid: Any
) -> dict[str, Array]:
    return {
        name: readouts[name].score(views[view], valid[view] if isinstance(valid, dict) else valid)
        for name, view in view_of.items()
        if view in views
    }


@compiled(3)
def _score_rows(readout: Readout, rows: Array, valid: Valid, split: RowSplit | None) -> Array:
    scores = on_shards(lambda _, own, f: map_batches(f, own), split, rows, readout, gives_rows=True)
    return nan_unless(valid & xp.isfinite(readout.offsets).all(), scores)


# As stages, these compile nothing when a result is only printed or read.
_coverage = compiled()(lambda overlaps: xp.sum(overlaps**2, axis=-2))
_principal_angles = compiled()(lambda overlaps: linalg.angle_of(linalg.singular_values(overlaps)))
_largest = compiled()(lambda errors: xp.stack(errors).max(0))
