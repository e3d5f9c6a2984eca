"""What a result says about each view, and why it may not be trusted."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from rjax.numerics.backend import is_traced
from rjax.numerics.pytree import pytree, static
from rjax.solvers.interface import PairDiagnostics

T = TypeVar("T", bound=Any)

_USE_FLOAT64 = "pass float64 with jax_enable_x64 on"


class ConvergenceWarning(RuntimeWarning):
    """An eager call returned `converged=False`. The message says why, and what to change."""


@pytree
class Drift:
    """How one view of a stream compares with the sample that its features were chosen from.

    Attributes:
        variance_ratio: The stream's variance in feature space, over the sample's.
        sample_error: The `approximation_error` that the landmarks would have on more rows like
            the sample's. NaN if there are no landmarks, or too few other rows to tell.
        poor_landmarks: They fit the stream much worse than that.
        poor_scale: A bandwidth or a scaling came from the sample, and the variances are far apart.
        new_columns: A column that the sample's scaling dropped as constant has varied since.
    """

    variance_ratio: Float[Array, ""]
    sample_error: Float[Array, ""]
    poor_landmarks: Bool[Array, ""]
    poor_scale: Bool[Array, ""]
    new_columns: Bool[Array, ""]

    @property
    def poor(self) -> Bool[Array, ""]:
        return self.poor_landmarks | self.poor_scale | self.new_columns


@pytree
class Traits:
    """What a sample of a view's rows shows, that its kernel may not suit.

    Attributes:
        loud_columns, loud_share: A few columns, if any, that hold most of the variance.
        like_ids: The entries are whole numbers from 0 up.
        masked: Some are masked logits, which could not be mended since they were traced.
        unmasked: There were masked logits, and they were raised to the lowest real entry.
        constant: All rows are equal.
    """

    loud_columns: Int[Array, ""]
    loud_share: Float[Array, ""]
    like_ids: Bool[Array, ""]
    masked: Bool[Array, ""]
    width: Int[Array, ""]
    unmasked: Bool[Array, ""]
    constant: Bool[Array, ""]


@pytree
class ViewDiagnostics:
    """How one view was represented and regularised.

    Attributes:
        effective_dimension: tr P, the number of directions that the ridge lets through. For the
            Gram matrix of over 768 rows it is an estimate, to about 1%.
        ridge: λ.
        relative_ridge: λ / tr C.
        resolved: False if the ridge is too small for the dtype.
        approximation_error: The share of the view's variance that its features get wrong. It is 0
            for an exact view, and as a rule exceeds the error in σ and τ.
        rank: The directions kept by the primal solver; at ridge 0, the view's numerical rank.
        form: "gram" for the dual solver; "features", "nystrom" or "fourier" for the primal.
            In a causal routing, that of y is "gradients".
        drift: For a stream, how it compares with its sample.
        traits: What `advice()` goes by.
    """

    effective_dimension: Float[Array, ""]
    ridge: Float[Array, ""]
    relative_ridge: Float[Array, ""]
    resolved: Bool[Array, ""]
    approximation_error: Float[Array, ""]
    rank: Int[Array, ""] | None
    form: str = static()
    drift: Drift | None = None
    traits: Traits | None = None

    @property
    def is_sound(self) -> Bool[Array, ""]:
        sound = self.resolved if self.drift is None else self.resolved & ~self.drift.poor
        return sound if self.traits is None else sound & ~self.traits.masked


def find_problems(
    views: Mapping[str, ViewDiagnostics], pairs: Mapping[str, PairDiagnostics]
) -> list[str]:
    """Why a concrete, unbatched result did not converge: a sentence for each cause."""
    problems = []
    for name, view in views.items():
        dtype, relative = view.ridge.dtype, float(view.relative_ridge)
        remedy = "raise it" if dtype == np.float64 else f"raise it, or {_USE_FLOAT64}"
        if not view.resolved and np.isfinite(relative):
            problems.append(
                f"the ridge on {name}, {relative:.1e} of its variance, is too small for {dtype} "
                f"with this kernel; {remedy}"
            )
        elif not np.isfinite(view.effective_dimension):
            problems.append(
                f"{name} has a bad value, or its kernel overflows {dtype} or is not positive "
                "semi-definite"
            )
        if view.traits is not None and view.traits.masked:
            problems.append(f"masked logits drown out the rest of {name}; pass probabilities")
    dual = any(view.form == "gram" for view in views.values())
    for name, pair in ({} if problems else pairs).items():
        if not pair.converged:
            cause = "the iteration stalled" if dual else "the features are too nearly collinear"
            problems.append(
                f"for the {name}, {cause} (residual {float(pair.residual):.1e}); "
                f"raise the ridge, lower k, or {_USE_FLOAT64}"
            )
        if pair.too_few_landmarks:
            problems.append(
                f"for the {name}, more landmarks would add about {float(pair.shortfall.sum()):.2f} "
                "to a strength, and none can be added under jit, in a stream, or past the "
                "limits of memory and work; "
                "pass method=Nystrom(m) with a larger m, or Exact()"
            )
    return problems + _describe_drift(views)


def _describe_drift(views: Mapping[str, ViewDiagnostics]) -> list[str]:
    causes = []
    for name, view in views.items():
        if view.drift is not None and view.drift.poor_landmarks:
            error, before = float(view.approximation_error), float(view.drift.sample_error)
            causes.append(
                f"the landmarks miss {error:.1%} of the variance of {name}"
                + (f", against {before:.1%} in the sample" if np.isfinite(before) else "")
            )
        elif view.drift is not None and view.drift.poor_scale:
            causes.append(
                f"the kernel on {name} finds {float(view.drift.variance_ratio):.2g} times the "
                "variance that its bandwidth or scaling was chosen for"
            )
        elif view.drift is not None and view.drift.new_columns:
            causes.append(f"columns of {name} that were dropped as constant have varied since")
    remedy = "draw a large sample from all of the stream, with rjax.stream.sample"
    return [f"the stream is unlike its sample ({'; '.join(causes)}); {remedy}"] if causes else []


def announced(result: T) -> T:
    """A routing or a `cca`, once `announce` has had its say."""
    values = result.R if hasattr(result, "R") else result.correlations
    announce(result.converged, values, result.problems)
    return result


def announce(converged: Any, values: Any, problems: Callable[[], list[str]]) -> None:
    """Raise if an eager call gave no numbers, and warn if it gave doubtful ones."""
    if is_traced((converged, values)) or converged:
        return
    message = "; ".join(problems())
    if not np.isfinite(values).all():
        raise ValueError(message)
    warn(f"not converged: {message}")


def warn(message: str) -> None:
    """A `ConvergenceWarning` that points at the user's line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("rjax."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConvergenceWarning, stacklevel=level)


@contextlib.contextmanager
def unannounced() -> Iterator[None]:
    """No `ConvergenceWarning`, for a caller that reports `converged` itself."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield
