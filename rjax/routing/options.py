"""The options of `route`, kept to be applied to any number of views."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels.base import BaseKernel
from rjax.numerics.arguments import as_numbers, compute_dtype
from rjax.numerics.checks import evaluate_now
from rjax.routing.methods import Fourier, Method, Nystrom
from rjax.routing.plan import sizes_of
from rjax.routing.problem import STREAMS, KernelOption, RidgeOption, one_each, pose, seed_from
from rjax.routing.results import Routing
from rjax.routing.whitened import WhitenedView, whiten_posed

ROLES = dict.fromkeys("xhy")


@dataclasses.dataclass(frozen=True)
class Options:
    """`kernels` and `ridges` go by role: "x", "h" and "y", or "a" and "b"."""

    kernels: dict[str, BaseKernel]
    ridges: dict[str, Any]
    method: Method | None
    weights: Any
    covariates: Any
    seed: Array | np.ndarray
    dtype: np.dtype

    def whiten(self, role: str, rows: ArrayLike, name: str | None = None) -> WhitenedView:
        """With the landmarks that `route` would draw for this role. Errors use `name`."""
        method = self.method
        if isinstance(method, Nystrom | Fourier):
            method = type(method)(sizes_of(method, len(self.kernels))[STREAMS[role]])
        problem = pose(
            {name or role: rows},
            kernel=self.kernels[role],
            ridge=self.ridges[role],
            method=method,
            weights=self.weights,
            covariates=self.covariates,
            seed=self.seed,
            dtype=self.dtype,
        )
        view = dataclasses.replace(problem.views[0], stream=STREAMS[role])
        return whiten_posed(dataclasses.replace(problem, views=(view,)))

    def using(self, role: str, *, kernel: BaseKernel, ridge: Any) -> Self:
        return self.but(kernels=self.kernels | {role: kernel}, ridges=self.ridges | {role: ridge})

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def options_for(
    views: Mapping[str, Array | np.ndarray],
    kernel: KernelOption,
    ridge: RidgeOption,
    method: Method | None,
    weights: ArrayLike | None,
    key: Array | None,
    roles: Mapping[str, Any] = ROLES,
) -> Options:
    """`views` are all that will be whitened: they choose the dtype."""
    given = None if weights is None else as_numbers("weights", weights)
    kernels, ridges = one_each("kernel", kernel, roles), one_each("ridge", ridge, roles)
    dtype = compute_dtype(*views.values(), given)
    return Options(kernels, ridges, method, given, None, seed_from(key), dtype)


def frozen_options(routing: Routing) -> Options:
    """The fitted kernels, the λ and the form of each view, to be held fixed on any rows."""
    ridges = {}
    for role in ROLES:
        view = getattr(routing, role)
        # A constant view has λ = 0 under any kernel, and any other λ gives the same.
        positive = evaluate_now(lambda ridge: jnp.where(ridge == 0, 1, ridge), view.ridge)
        ridges[role] = view.ridge if view.form == "features" else positive
    method, before = routing.method, routing.provenance
    if isinstance(method, Nystrom):
        # A coefficient for each landmark, or for each finite feature, which then stays exact.
        counts = [len(routing.readouts[name].coefficients) for name in ("u", "w", "v")]
        method = Nystrom([max(2, count) for count in counts])
    kernels: dict[str, BaseKernel] = dict(routing.kernels)
    return Options(
        kernels, ridges, method, before.weights, before.covariates, before.seed, routing.sigma.dtype
    )
