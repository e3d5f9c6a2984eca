"""Standard similarity scores for two representations: HSIC, CKA, SVCCA and mutual information."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.calculus.cka import debiased_cka
from rjax.kernels.base import BaseKernel
from rjax.numerics import factorize, linalg
from rjax.numerics.backend import compiled, eager, xp
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.options import DEFAULT_KERNEL, KernelOption, Method, RidgeOption, checked_options
from rjax.routing.whitened import WhitenedView, whiten_as
from rjax.solvers.interface import information
from rjax.stats.principal import pca

_SVCCA_VARIANCE = 0.99


@pytree
class Similarity:
    """Similarity scores for two views.

    All but `cka` are in-sample by their definitions, so unrelated views score above 0 on them.

    Attributes:
        hsic: ‖C_AB‖², the squared Frobenius norm of the plain cross-covariance of the features.
        cka: Centred kernel alignment (Kornblith et al., 2019), debiased, and exact whatever the
            method: 1 for a view with itself, and about 0, either side, for unrelated ones.
        svcca: The mean linear canonical correlation between the principal components that hold
            99% of each view's variance (Raghu et al., 2017). NaN for labels.
        kernel_information: The kernel mutual information in bits, −½ Σ log₂(1 − σ²) over all modes.
    """

    hsic: Float[Array, ""]
    cka: Float[Array, ""]
    svcca: Float[Array, ""]
    kernel_information: Float[Array, ""]

    __repr__ = showing("hsic", "cka", "svcca", "kernel_information")


class Representation(NamedTuple):
    """What the scores need of one view. In the first three, each row is scaled by √(its weight)."""

    whitened: Array
    features: Array
    components: Array
    kernel: BaseKernel
    rows: Array
    weights: Array


@eager
def similarity(
    a: ArrayLike,
    b: ArrayLike,
    *,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    key: Array | None = None,
) -> Similarity:
    """Score how alike two views are, by HSIC, CKA, SVCCA and kernel mutual information.

    Args:
        a, b: Views, as for `route`.
        kernel, ridge, method, mask, weights, key: As for `cca`.

    Returns:
        A `Similarity`: `hsic`, `cka`, `svcca` and `kernel_information`, all in-sample.

    Example:
        >>> import numpy as np, rjax
        >>> a = np.random.default_rng(0).normal(size=(200, 2))
        >>> print(f"{rjax.calculus.similarity(a, 3 * a[:, ::-1], kernel=rjax.Linear()).cka:.3f}")
        1.000
    """
    options = checked_options(kernel, ridge, method, key, "ab")
    rows = options.read({"a": a, "b": b}, mask=mask, weights=weights)
    return score_similarity(*(represent(whiten_as(rows, options, n), rows.views[n]) for n in "ab"))


def represent(view: WhitenedView, rows: Array) -> Representation:
    if view.kernel.compares_labels:
        components = xp.full((len(rows), 1), np.nan, view.weights.dtype)
    else:
        components = _components(rows.astype(view.weights.dtype), view.weights)
    return Representation(view.z, view.features, components, view.kernel.kernel, rows, view.weights)


@compiled()
def score_similarity(a: Representation, b: Representation) -> Similarity:
    def spectrum(left: Array, right: Array) -> Array:
        return xp.minimum(factorize.singular_values(matmul(left.T, right)), 1)

    # In these units, fourth powers neither overflow nor vanish.
    units = [linalg.unit_of(xp.abs(view.features).max()) for view in (a, b)]
    first, second = a.features / units[0], b.features / units[1]
    shared = xp.sum(matmul(first.T, second) ** 2)
    count = xp.minimum(*(view.components.any(0).sum(dtype=shared.dtype) for view in (a, b)))
    return Similarity(
        hsic=shared * (units[0] * units[1]) ** 2,
        cka=debiased_cka([a.kernel, b.kernel], [a.rows, b.rows], a.weights),
        svcca=spectrum(a.components, b.components).sum() / linalg.nonzero(count),
        kernel_information=information(
            spectrum(a.whitened, b.whitened), 64 * linalg.epsilon(shared.dtype)
        ),
    )


@compiled()
def _components(rows: Array, weights: Array) -> Array:
    found = pca(rows, k=min(rows.shape), weights=weights)
    needed = xp.cumsum(found.shares) - found.shares < _SVCCA_VARIANCE
    scale = needed * linalg.safe_reciprocal(linalg.safe_sqrt(found.variances))
    return linalg.safe_sqrt(weights)[:, None] * found.scores(rows) * scale
