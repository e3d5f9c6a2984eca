"""The results of `route` and `cca`, and their scores on new rows."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.inputs.arguments import Valid, require_concrete
from rjax.inputs.rows import Rows, checked_rows
from rjax.inputs.sequences import Layout
from rjax.kernels.wrappers import FittedKernel
from rjax.numerics import factorize, linalg
from rjax.numerics.backend import compiled, eager, is_traced, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.pytree import pytree, show, static
from rjax.routing import advice
from rjax.routing.diagnostics import ViewDiagnostics, find_problems
from rjax.routing.options import Method, Options
from rjax.routing.readout import Readout
from rjax.solvers.interface import PairDiagnostics
from rjax.solvers.totals import Count

_VIEW_OF = {"u": "x", "w": "h", "w_tilde": "h", "v": "y"}
NOT_CAUSAL = (
    "this does not apply to a causal routing, whose decoder comes from gradients and is no "
    "function of y; use rjax.route, or test what is used with causal.effects"
)


@pytree
class Summary:
    """A routing and its diagnostics, with nothing of size N: what a `vmap` should return.

    Attributes:
        sigma: Encoder strengths, in falling order.
        R: R[j, k] is the overlap in H of encoder mode j and decoder mode k.
        tau: Decoder strengths, in falling order. They are correlations, unless `kind` is "causal".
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
            kind=self.kind,
            sigma=self.sigma,
            R=self.R,
            tau=self.tau,
            **({} if self.noise is None else {"noise": self.noise}),
            converged=self.converged,
            method=self.method,
            approximation_error=self.approximation_error if isinstance(self.R, Array) else None,
            **advice_to_show(self, self.converged),
        )

    @property
    def kind(self) -> str:
        """It is "observed" if the decoder correlates H with Y, or else "causal"."""
        return "causal" if self.y.form == "gradients" else "observed"

    @property
    def noise(self) -> Float[Array, " k2"] | None:
        """For a causal routing, about how much of each τ is noise from too few backward passes."""
        return self.decoder.noise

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

    def advice(self) -> list[str]:
        """What to know before reading one concrete result: the command's warnings, in Python.

        Returns:
            A sentence or two for each thing, with its remedy: a failure to converge, padding that
            was left out, a view that its kernel may not suit, and ties.
        """
        return advice.spelled(self.sentences())

    def sentences(self, names: Sequence[str] = "xhy") -> Iterator[str]:
        """The advice before its options are spelled, with these names for the views."""
        require_single("advice", self.converged)
        yield from advice.about_problems(self.problems())
        yield from _about_rows(self, dict(zip("xhy", names, strict=True)))
        yield from advice.about_approximation(float(self.approximation_error), self.method)
        yield from advice.about_pair("encoder", self.encoder, self.sigma)
        yield from advice.about_pair("decoder", self.decoder, self.tau)
        yield from advice.about_noise(self.noise, self.tau)

    def table(self) -> list[dict[str, Any]]:
        """The routing as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `mode`, from 0, with `sigma`, `tau`, `coverage`, `converged` and
            `approximation_error`. Where one side has fewer modes, its columns are NaN. A causal
            routing has `noise` too.
        """
        columns = {"sigma": self.sigma, "tau": self.tau, "coverage": self.coverage}
        rows = by_mode(columns if self.noise is None else columns | {"noise": self.noise})
        whole = {"converged": bool(self.converged)}
        whole |= {"approximation_error": float(self.approximation_error)}
        return [row | whole for row in rows]


def require_single(caller: str, flag: Array) -> None:
    require_concrete(caller, flag)
    if flag.ndim:
        raise ValueError(f"{caller} needs one result, not a batch of them")


def advice_to_show(result: Any, flag: Any) -> dict[str, list[str]]:
    """The advice as a field of a `repr`, if the result is one concrete result and has some."""
    is_single = isinstance(flag, Array | np.ndarray) and not flag.ndim and not is_traced(result)
    return {"advice": found} if is_single and (found := result.advice()) else {}


def _about_rows(result: Any, names: Mapping[str, str]) -> Iterator[str]:
    yield from advice.about_padding(getattr(getattr(result, "provenance", None), "padding", None))
    for role, name in names.items():
        yield from advice.about_view(name, getattr(result, role).traits)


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

    A stream keeps nothing of its rows: `streamed` counts them, and `rows` is 0. `layout` is there
    if some rows were padding, and `padding` counts those that no mask marked. The outer views have
    fingerprints too where there is a layout or there are covariates: other rows must not get those.
    """

    options: Options
    weights: Array | None
    covariates: Array | None
    fingerprint: Array
    rows: int = static()
    streamed: Count | None = None
    layout: Layout | None = None
    padding: Array | None = None
    outer_fingerprints: dict[str, Array] = dataclasses.field(default_factory=dict)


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
    def _view_of(self) -> dict[str, str]:
        return _VIEW_OF | ({"v": "h"} if self.kind == "causal" else {})

    @property
    def summary(self) -> Summary:
        """The numbers and diagnostics alone, without what it takes to score rows."""
        return Summary(*(getattr(self, field.name) for field in dataclasses.fields(Summary)))

    @eager
    def scores(
        self,
        *,
        x: ArrayLike | None = None,
        h: ArrayLike | None = None,
        y: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> Scores:
        """The modes on new rows of any of the views.

        On the fitted rows, cov(uⱼ, wⱼ) = σⱼ and cov(w̃ₖ, vₖ) = τₖ. If it was fitted with
        covariates, that holds once they are regressed out of these scores.

        Args:
            x, h, y: Rows of the views to score, each shaped as for `route`.
            mask: As for `route`. Padding gets the score 0.

        Returns:
            `u` for x, `w` and `w_tilde` for h, and `v` for y; None for a view that is not given.
            Each keeps its view's axes of rows, and has the modes last. A causal routing takes no
            y: its `v` is a function of h, the move of the output to first order.
        """
        return Scores(**_scores_of_given(self, self._view_of, {"x": x, "h": h, "y": y}, mask))

    def scores_of(self, views: Mapping[str, Array], valid: Valid) -> Scores:
        """`scores` of rows that are already checked."""
        return Scores(**_score(self.readouts, self._view_of, views, valid))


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
    provenance: Provenance | None = None

    def __repr__(self) -> str:
        shown = {name: getattr(self, name) for name in ("correlations", "converged", "method")}
        return show("CCA", **shown, **advice_to_show(self, self.converged))

    def advice(self) -> list[str]:
        """What to know before reading one concrete result.

        Returns:
            Sentences, as from `Summary.advice`.
        """
        return advice.spelled(self.sentences())

    def sentences(self) -> Iterator[str]:
        """The advice before its options are spelled."""
        require_single("advice", self.converged)
        error = max(float(view.approximation_error) for view in (self.a, self.b))
        yield from advice.about_problems(self.problems())
        yield from _about_rows(self, {"a": "a", "b": "b"})
        yield from advice.about_approximation(error, self.method)
        yield from advice.about_pair("pair", self.pair, self.correlations)

    def problems(self) -> list[str]:
        """Why `converged` is False, for one concrete result.

        Returns:
            A sentence for each cause, with its remedy.
        """
        return find_problems({"a": self.a, "b": self.b}, {"pair": self.pair})

    @eager
    def scores(
        self,
        *,
        a: ArrayLike | None = None,
        b: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> PairScores:
        """The modes on new rows of either view.

        Args:
            a, b, mask: As for `Routing.scores`.

        Returns:
            `a` and `b`, with the modes on the last axis; None for a view that is not given.
        """
        return PairScores(**_scores_of_given(self, {"a": "a", "b": "b"}, {"a": a, "b": b}, mask))


def require_observed(result: Summary | CCA) -> None:
    if getattr(result, "kind", None) == "causal":
        raise ValueError(NOT_CAUSAL)


def new_rows(result: Routing | CCA, views: Mapping[str, Any], **given: Any) -> Rows:
    """`checked_rows` for scoring, read as the result's own were."""
    if "y" in views:
        require_observed(result)
    kernels = [result.kernels[name] for name in views]
    expected = {name: kernel.expected() for name, kernel in zip(views, kernels, strict=True)}
    return checked_rows(views, expected, dtype=np.dtype(kernels[0].dtype), to_fit=False, **given)


def _scores_of_given(
    result: Routing | CCA, view_of: Mapping[str, str], given: Mapping[str, Any], mask: Any
) -> dict[str, Array]:
    if result.converged.ndim:
        raise ValueError("this result is a batch of results; vmap over it to take scores")
    scores = {}
    for view in (name for name, data in given.items() if data is not None):
        rows = new_rows(result, {view: given[view]}, mask=mask, first_row=0)
        assert rows.layout is not None
        found = _score(result.readouts, view_of, rows.views, rows.valid)
        scores |= {name: rows.layout.restore(each) for name, each in found.items()}
    return scores


def _score(
    readouts: Mapping[str, Readout], view_of: Mapping[str, str], views: Mapping, valid: Valid
) -> dict[str, Array]:
    present = ((name, view) for name, view in view_of.items() if view in views)
    return {name: readouts[name].score(views[view], valid) for name, view in present}


# As stages, these compile nothing when a result is only printed or read.
_coverage = compiled()(lambda overlaps: xp.sum(overlaps**2, axis=-2))
_principal_angles = compiled()(
    lambda overlaps: linalg.angle_of(factorize.singular_values(overlaps))
)
_largest = compiled()(lambda errors: xp.stack(errors).max(0))
