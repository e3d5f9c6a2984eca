"""The results of `route` and `cca`."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.kernels.fitted import FittedKernel
from rjax.numerics import linalg
from rjax.numerics.display import show, showing
from rjax.numerics.pytree import pytree, static
from rjax.routing.diagnostics import ViewDiagnostics, find_problems
from rjax.routing.methods import Method
from rjax.routing.problem import ViewOptions
from rjax.routing.readout import Readout, score
from rjax.routing.streaming.totals import Count
from rjax.solvers.modes import PairDiagnostics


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
        return jnp.sum(self.R**2, axis=-2)

    @property
    def principal_angles(self) -> Float[Array, " k"]:
        """The angles in radians, rising, between the kept encoder and decoder modes in H."""
        return linalg.angle_of(linalg.singular_values(self.R))

    @property
    def approximation_error(self) -> Float[Array, ""]:
        """That of the worst view."""
        return jnp.stack([view.approximation_error for view in (self.x, self.h, self.y)]).max(0)

    def problems(self) -> list[str]:
        """Why `converged` is False, with remedies. For one concrete result."""
        views = {"x": self.x, "h": self.h, "y": self.y}
        return find_problems(views, {"encoder": self.encoder, "decoder": self.decoder})


@pytree
class Scores:
    """Modes on rows, (N, k) each: `u` of x, `w` and `w_tilde` of h, `v` of y; None if not asked."""

    u: Float[Array, "n k1"] | None = None
    w: Float[Array, "n k1"] | None = None
    w_tilde: Float[Array, "n k2"] | None = None
    v: Float[Array, "n k2"] | None = None


@pytree
class Provenance:
    """What it takes to fit the same rows again in the same way.

    A stream keeps nothing of its rows: `streamed` counts them, and `rows` is 0.
    """

    h: ViewOptions
    y: ViewOptions
    method: Method | None
    weights: Array | None
    seed: Array | np.ndarray
    fingerprint: Array
    rows: int = static()
    covariates: Array | None = None
    streamed: Count | None = None


@pytree
class Routing(Summary):
    """A `Summary`, with the modes as functions. `kernels` holds the fitted kernels by view."""

    kernels: dict[str, FittedKernel]
    readouts: dict[str, Readout]
    provenance: Provenance

    __repr__ = Summary.__repr__

    @property
    def summary(self) -> Summary:
        """The numbers and diagnostics alone, without what it takes to score rows."""
        return Summary(*(getattr(self, field.name) for field in dataclasses.fields(Summary)))

    def scores(
        self, *, x: ArrayLike | None = None, h: ArrayLike | None = None, y: ArrayLike | None = None
    ) -> Scores:
        """The modes on new rows of any of the views.

        On the fitted rows, cov(uⱼ, wⱼ) = σⱼ and cov(w̃ₖ, vₖ) = τₖ. If it was fitted with
        covariates, that holds once they are regressed out of these scores.
        """
        kernels, readouts = self.kernels, self.readouts
        return Scores(
            *score("x", x, kernels["x"], readouts["u"]),
            *score("h", h, kernels["h"], readouts["w"], readouts["w_tilde"]),
            *score("y", y, kernels["y"], readouts["v"]),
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
        """Why `converged` is False, with remedies. For one concrete result."""
        return find_problems({"a": self.a, "b": self.b}, {"pair": self.pair})

    def scores(self, *, a: ArrayLike | None = None, b: ArrayLike | None = None) -> PairScores:
        """The modes on new rows of either view."""
        return PairScores(
            *score("a", a, self.kernels["a"], self.readouts["a"]),
            *score("b", b, self.kernels["b"], self.readouts["b"]),
        )
