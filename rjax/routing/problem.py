"""Checked arguments, gathered into one pytree for the compiled fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.kernels import rows as kernel_rows
from rjax.kernels.base import BaseKernel
from rjax.kernels.fitted import FittedKernel
from rjax.kernels.sample import Sample
from rjax.numerics import checks
from rjax.numerics.arguments import as_numbers, checked_key, compute_dtype
from rjax.numerics.batches import Batch, fold_batches
from rjax.numerics.checks import Valid
from rjax.numerics.collectives import Axes
from rjax.numerics.control import is_traced
from rjax.numerics.memory import device_bytes, too_large
from rjax.numerics.pytree import pytree, static
from rjax.numerics.shards import RowSplit, find_split
from rjax.routing.covariates import checked_covariates, covariate_basis
from rjax.routing.methods import Method
from rjax.routing.plan import Plan, ViewPlan, ViewShape, make_plan
from rjax.routing.weights import checked_weights, counted_rows, normalize, row_shares
from rjax.solvers.ridge import Penalty, Relative, Ridge, penalty

T = TypeVar("T")
KernelOption = BaseKernel | Sequence[BaseKernel]
RidgeOption = Ridge | Sequence[Ridge | None] | None

# Each view has its own random stream, so `cca` and `observe` draw what `route` does.
STREAMS = {"x": 0, "a": 0, "h": 1, "b": 1, "y": 2}
_FIXED_SEED = np.zeros(2, np.uint32)


@pytree
class NoRidge:
    """A literal 0. It has no leaf, so it still chooses the solver after passing through `jit`."""


@pytree
class ViewOptions:
    kernel: BaseKernel
    ridge: Ridge | NoRidge | None


@pytree
class View:
    rows: Array
    origin: Array | None
    options: ViewOptions
    stream: int
    name: str = static()
    plan: ViewPlan = static()


@pytree
class Problem:
    """The views in order, with raw weights. `valid` is False if a traced value was bad.

    `split` is how the rows lie on a mesh. Inside `across_devices`, the arrays are one device's
    part of them and `axes` is set; `plan.rows`, the methods and their samples still cover all.
    """

    views: tuple[View, ...]
    weights: Array | None
    covariates: Array | None
    seed: Array | np.ndarray
    valid: Valid
    plan: Plan = static()
    dtype: np.dtype = static()
    split: RowSplit | None = static(default=None)
    axes: Axes = static(default=())

    def shares(self) -> Array | None:
        """The weights, summing to 1."""
        return normalize(self.weights, self.dtype, self.axes)

    def covariate_basis(self) -> Array | None:
        if self.covariates is None:
            return None
        shares = row_shares(self.weights, self.plan.rows, self.dtype, self.axes)
        return covariate_basis(self.covariates, shares, self.axes)

    def sample(self, view: View) -> Sample:
        return Sample(
            view.rows, self.shares(), self.dtype, axes=self.axes, given_weights=self.weights
        )

    def fold(self, summarize: Callable[[Batch], T], merge: Callable[[T, T], T], rows: Any) -> T:
        """`fold_batches` over arrays aligned with the views, under this problem's weights."""
        return fold_batches(summarize, merge, rows, self.shares(), self.dtype, self.axes)

    def key(self, view: View) -> Array:
        key = jax.random.wrap_key_data(jnp.asarray(self.seed), impl="threefry2x32")
        return jax.random.fold_in(key, view.stream)

    def ridge(self, view: View) -> Penalty:
        return concrete_ridge(
            view.options.ridge, self.plan.rows, self.weights, self.dtype, self.axes
        )


def pose(
    data: Mapping[str, ArrayLike],
    *,
    kernel: KernelOption,
    ridge: Any = None,
    method: Method | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    seed: Array | np.ndarray = _FIXED_SEED,
    dtype: np.dtype | None = None,
) -> Problem:
    """Check everything that can be checked before solving."""
    arrays = aligned_views(data)
    rows = len(next(iter(arrays.values())))
    kernels, ridges = one_each("kernel", kernel, data), one_each("ridge", ridge, data)
    weights = None if weights is None else as_numbers("weights", weights)
    dtype = compute_dtype(*arrays.values(), weights) if dtype is None else dtype
    weights, valid = checked_weights(weights, rows, dtype)
    covariates, covariates_valid = checked_covariates(covariates, rows, dtype)
    valid &= covariates_valid

    options, shapes = {}, []
    for name, array in arrays.items():
        finite = checked_kernel(kernels[name]).feature_count(array.shape[1]) is not None
        view_ridge, ridge_valid = checked_ridge(name, ridges[name], finite=finite)
        valid &= ridge_valid
        options[name] = ViewOptions(kernels[name], view_ridge)
        shapes.append(
            ViewShape(name, kernels[name], array.shape[1], isinstance(view_ridge, NoRidge))
        )
    plan = make_plan(rows, shapes, method)

    views = []
    for (name, array), view_plan in zip(arrays.items(), plan.views, strict=True):
        view_rows, origin, view_valid = checked_view(name, array, kernels[name], dtype)
        valid &= view_valid
        views.append(View(view_rows, origin, options[name], STREAMS.get(name, 0), name, view_plan))
    split = find_split(([view.rows for view in views], weights, covariates))
    return Problem(tuple(views), weights, covariates, seed, valid, plan, dtype, split)


def aligned_views(data: Mapping[str, ArrayLike]) -> dict[str, Array | np.ndarray]:
    arrays = {name: kernel_rows.as_view(name, value) for name, value in data.items()}
    first, rows = next((name, len(array)) for name, array in arrays.items())
    for name, array in arrays.items():
        if len(array) != rows:
            raise ValueError(f"{name} has {len(array)} rows, but {first} has {rows}")
    if rows < 2:
        raise ValueError(f"{first} has {rows} rows; a correlation needs at least 2")
    return arrays


def checked_view(
    name: str, array: Array | np.ndarray, kernel: BaseKernel, dtype: np.dtype
) -> tuple[Array, Array | None, Valid]:
    """Rows to fit on, the origin that they are measured from, and whether they are valid."""
    if not isinstance(kernel, FittedKernel):
        return kernel_rows.rows_to_fit(name, array, kernel, dtype)
    frozen = kernel.origin
    return kernel_rows.rows_to_fit(name, array, kernel, dtype, origin=frozen, choose_origin=False)


def one_each(option: str, value: Any, names: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(value, tuple | list):
        return dict.fromkeys(names, value)
    if len(value) != len(names):
        raise ValueError(
            f"{option} must be one value, or one for each of {', '.join(names)}; got {len(value)}"
        )
    return dict(zip(names, value, strict=True))


def checked_kernel(kernel: Any) -> BaseKernel:
    if not isinstance(kernel, BaseKernel):
        raise ValueError(f"kernel must be a kernel such as RBF(), not {kernel!r}")
    return kernel


def checked_ridge(
    name: str, ridge: Any, *, finite: bool = True
) -> tuple[Ridge | NoRidge | None, Valid]:
    """Unless the features are `finite`, a traced 0 is not valid. The plan refuses a literal one."""
    if ridge is None or isinstance(ridge, NoRidge):
        return ridge, True
    value = ridge.rho if isinstance(ridge, Relative) else ridge
    valid = checks.require_scalar(f"the ridge on {name}", value, zero_ok=True)
    if is_traced(value):
        return ridge, valid if finite else valid & (jnp.asarray(value) > 0)
    if float(value) == 0:  # pyright: ignore[reportArgumentType]
        return NoRidge(), valid
    return ridge, valid


def concrete_ridge(
    ridge: Ridge | NoRidge | None,
    rows: int | Array,
    weights: Array | None,
    dtype: np.dtype,
    axes: Axes = (),
) -> Penalty:
    """The ridge that an option stands for. The default is 0.1/√N, relative."""
    if ridge is None:
        counted = rows if weights is None else counted_rows(weights, axes)
        ridge = Relative(0.1 * counted**-0.5)
    return penalty(0.0 if isinstance(ridge, NoRidge) else ridge, dtype)


def seed_from(key: Any) -> Array | np.ndarray:
    """Two words that stand for any kind of key, and can be saved."""
    if key is None:
        return _FIXED_SEED
    words = jax.random.key_data(checked_key(key))
    return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def require_memory(problem: Problem, *, held: int = 0) -> None:
    """Refuse a concrete job that cannot fit beside `held` numbers, before the system kills it."""
    if is_traced(problem):
        return
    limit = device_bytes(max((v.rows.sharding.addressable_devices for v in problem.views), key=len))
    needed = problem.plan.working_bytes(problem.dtype) + held * problem.dtype.itemsize
    if needed > limit:
        job = f"{problem.plan.method} on {problem.plan.rows:,} rows"
        raise too_large(job, needed, limit, "use method=Nystrom(m), with a smaller m")
