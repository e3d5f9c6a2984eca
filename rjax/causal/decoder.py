"""`route` with its decoder taken from derivatives, and the `gradients` that it goes by."""

import dataclasses
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import checked_ranks
from rjax.kernels.dot import Linear
from rjax.kernels.gradients import Gradients
from rjax.numerics.backend import eager, xp
from rjax.numerics.derivatives import nan_unless
from rjax.routing.definition import route_rows
from rjax.routing.diagnostics import announced
from rjax.routing.gradients import with_decoder
from rjax.routing.metric import checked_request
from rjax.routing.options import (
    DEFAULT_KERNEL,
    KernelOption,
    Method,
    Options,
    RidgeOption,
    checked_options,
)
from rjax.routing.results import Routing
from rjax.sites.downstream import Downstream, Linearized, linearized


def route(
    x: ArrayLike,
    h: ArrayLike,
    downstream: Downstream | None = None,
    *,
    gradients: ArrayLike | None = None,
    metric: str | ArrayLike | None = None,
    cotangents: int | None = None,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Routing:
    """Route X through H to what the rest of the model is sensitive to.

    With J the Jacobian of Y in a row of H, G = E[Jᵀ M J], and A = Z_Hᵀ H, the decoder is
    A G Aᵀ = w̃ diag(τ²) w̃ᵀ. So τ is how far Y moves, to first order, when a mode moves by one
    deviation. It has no upper limit. The encoder is that of `rjax.route`.

    Args:
        x, h: Views, as for `rjax.route`.
        downstream: Maps all of `h`, in the shape given, to Y, and holds fixed whatever does not
            pass through H. Y has a row for each row of `h`, or one for each sequence. It is
            written in JAX, or in PyTorch if `h` is a tensor.
        gradients: In the place of `downstream`, rows g with E[g gᵀ] = G, from any framework. They
            are shaped like `h`, or (..., r, width) for r in each row, whose squares add.
        metric: M. None is (C_Y + λ)⁻¹, with Y's ridge. "logits" is the Fisher metric of a softmax
            over the last axis, which makes τ²/2 a KL divergence in nats. Or "identity" or a matrix.
        cotangents: The number of backward passes. One for each column of Y is exact, unless rows
            affect each other. None is that many, up to 32 and to 2²² numbers in all.
        k, kernel, ridge, method, mask, weights, covariates, key: As for `rjax.route`. Y has no
            kernel, so a third one may be left out. The default method is exact up to 4,096 rows.

    Returns:
        A `Routing` whose `kind` is "causal". Its `noise` says how much of each τ is due to random
        cotangents, which any given `gradients` are taken to come from.

    Raises:
        ValueError: If `downstream` is not differentiable, or gives NaN or the wrong rows.

    Example:
        H holds both inputs, but the model takes the second from X, by a skip connection.

        >>> import numpy as np, jax.numpy as jnp, rjax
        >>> x = np.random.default_rng(0).normal(size=(500, 2))
        >>> downstream = lambda h: jnp.stack([h[:, 0], x[:, 1]], 1)
        >>> options = {"k": 2, "kernel": rjax.Linear(), "ridge": 0}
        >>> print(np.asarray(rjax.route(x, x, downstream(x), **options).tau).round(2))
        [1. 1.]
        >>> print(np.asarray(rjax.causal.route(x, x, downstream, **options).tau).round(2))
        [1. 0.]
    """
    if (downstream is None) == (gradients is None):
        raise ValueError("give either downstream, the function from H to Y, or gradients=")
    if gradients is not None and (metric is not None or cotangents is not None):
        raise ValueError("metric and cotangents say how to take gradients, so they need downstream")
    if downstream is not None and not callable(downstream):
        raise ValueError(
            f"downstream must be a function from H to Y, not {type(downstream).__name__}; for "
            "outputs use rjax.route, and for rows of gradients pass gradients="
        )
    request = Gradients() if downstream is None else checked_request(metric, cotangents)
    ranks, options = checked_ranks(k), causal_options(kernel, ridge, method, key, request)
    decoder = gradients if downstream is None else linearized(downstream, h)
    given = {"mask": mask, "weights": weights, "covariates": covariates}
    return announced(_route(x, h, decoder, options, ranks, given))


def gradients(
    h: ArrayLike,
    downstream: Downstream,
    *,
    metric: str | ArrayLike | None = None,
    cotangents: int | None = None,
    mask: ArrayLike | None = None,
    key: Array | None = None,
) -> Array:
    """Take the rows g that `causal.route` would, for a sweep or for a batch of a stream.

    Args:
        h, downstream, metric, cotangents, mask, key: As for `causal.route`. The default metric
            whitens Y on these rows alone, so give the batches of a stream a fixed one.

    Returns:
        An array (..., r, width), with the axes of the rows of `h` first, and 0 for padding.

    Example:
        >>> import numpy as np, rjax
        >>> g = rjax.causal.gradients(np.eye(2), lambda h: 3 * h[:, 0], metric="identity")
        >>> print(np.abs(g[:, 0]))
        [[3. 0.]
         [3. 0.]]
    """
    options = causal_options(Linear(), None, None, key, checked_request(metric, cotangents))
    return _gradients(h, linearized(downstream, h), options, mask)


def causal_options(kernel: Any, ridge: Any, method: Any, key: Any, request: Gradients) -> Options:
    """The options of `route`, where those for Y may be left out."""
    if isinstance(kernel, tuple | list) and len(kernel) in (2, 3):
        kernel = *kernel[:2], request
    elif not isinstance(kernel, tuple | list):
        kernel = kernel, kernel, request
    if isinstance(ridge, tuple | list) and len(ridge) == 2:
        ridge = *ridge, None
    if isinstance(sizes := getattr(method, "m", 0), tuple) and len(sizes) == 2:
        method = type(method)((*sizes, sizes[1]))
    return checked_options(kernel, ridge, method, key)


@eager
def _route(
    x: Any, h: Any, decoder: Any, options: Options, k: tuple[int, int], given: dict[str, Any]
) -> Routing:
    rows, factor = with_decoder(options.read({"x": x, "h": h}, **given), h, decoder, options)
    found = route_rows(rows, options, k)
    noise = found.decoder.noise * xp.asarray(factor, rows.dtype)  # pyright: ignore[reportOptionalOperand]
    return dataclasses.replace(found, decoder=dataclasses.replace(found.decoder, noise=noise))


@eager
def _gradients(h: Any, forward: Linearized, options: Options, mask: Any) -> Array:
    rows = with_decoder(options.read({"h": h}, mask=mask), h, forward, options)[0]
    found = nan_unless(rows.valid, rows.layout.restore(rows.views["y"]))  # pyright: ignore[reportOptionalMemberAccess]
    return found.reshape(*found.shape[:-1], -1, rows.views["h"].shape[1])
