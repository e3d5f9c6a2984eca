"""The options of a fit, and the plan that follows from them: the solver, and each view's form."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from rjax.inputs.arguments import Valid, one_each, require_count, require_scalar, seed_from
from rjax.inputs.batches import holds_gradients
from rjax.inputs.rows import Rows, checked_rows
from rjax.kernels.base import BaseKernel
from rjax.kernels.gradients import Gradients
from rjax.kernels.radial import RBF
from rjax.numerics import backend
from rjax.numerics.backend import is_traced, xp
from rjax.numerics.batches import BATCH_ROWS
from rjax.numerics.large_matrices import can_hold
from rjax.numerics.linalg import epsilon
from rjax.numerics.memory import device_bytes, too_large
from rjax.numerics.pytree import pytree, static
from rjax.solvers.interface import Penalty, Relative, Ridge, penalty

KernelOption = BaseKernel | Sequence[BaseKernel]
RidgeOption = Ridge | Sequence[Ridge | None] | None
Form = Literal["gram", "features", "nystrom", "fourier", "gradients"]

DEFAULT_KERNEL = RBF()
# A role's place among the options. It is also its random stream, so that `cca` and `observe` draw
# what `route` does.
PLACES = {"x": 0, "h": 1, "y": 2, "a": 0, "b": 1, "rows": 0}
# `method=None` is exact up to this many rows, where it only multiplies by their Gram matrices
QUICK_ROWS = 8192
QUICK_SIZE = 4096  # and else up to this many rows or finite features
_FACTORISED = 768  # up to this many rows, factors are as quick as products
_NUMBERS_FOR_A_ROW = 8000  # in the bases and blocks of the solver that only multiplies
ENDLESS = 2**40
_LEAST_RIDGE = 84  # in units of ε, so 1e-5 in float32
_TRIFLING_BYTES = 2**27  # less than JAX itself takes, so not worth asking the system about


@pytree
class Exact:
    """No approximation. As a rule it takes O(N²) time, unless every kernel is finite.

    Very small ridges, causal routings and analyses that need the smoother take O(N³).

    Example:
        >>> import numpy as np, rjax
        >>> rjax.cca(np.arange(9), np.arange(9) % 3, method=rjax.Exact()).a.form
        'gram'
    """


@pytree
class _Approximation:
    m: int | Sequence[int] = static()

    def __post_init__(self) -> None:
        name = f"method: the m of {type(self).__name__}"
        if isinstance(self.m, tuple | list):
            size = tuple(require_count(name, m, minimum=2) for m in self.m)
        else:
            size = require_count(name, self.m, minimum=2)
        object.__setattr__(self, "m", size)

    def size(self, role: str) -> int:
        return self.m if isinstance(self.m, int) else self.m[PLACES[role]]


@pytree
class Nystrom(_Approximation):
    """Features on landmark rows, in O(N m²) time.

    Args:
        m: The number of landmarks: one for all views, or one for each.

    Example:
        >>> import numpy as np, rjax
        >>> rjax.cca(np.arange(99), np.arange(99) % 9, method=rjax.Nystrom(8)).a.form
        'nystrom'
    """


@pytree
class Fourier(_Approximation):
    """Random Fourier features, for `RBF` and `Matern`, in O(N m²) time.

    Args:
        m: The number of features: one for all views, or one for each.

    Example:
        >>> import numpy as np, rjax
        >>> rjax.cca(np.arange(99), np.arange(99) % 9, method=rjax.Fourier(8)).a.form
        'fourier'
    """


Method = Exact | Nystrom | Fourier


@pytree
class NoRidge:
    """A literal 0. It has no leaf, so it still chooses the solver after passing through `jit`."""


@pytree
class Options:
    """`kernels` and `ridges` go by role. `valid` is False if a traced one of them was bad.

    `landmarks` has the roles that need more than the default method starts with, and how many.
    """

    kernels: dict[str, BaseKernel]
    ridges: dict[str, Ridge | NoRidge | None]
    method: Method | None
    seed: Any
    valid: Valid = True
    landmarks: tuple[tuple[str, int], ...] = static(default=())

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def is_causal(self) -> bool:
        """The views in the role of y hold gradients."""
        parts = self.kernels["y"].walk() if "y" in self.kernels else ()
        return any(isinstance(part, Gradients) for part in parts)

    def causal(self) -> Self:
        return self.but(kernels=self.kernels | {"y": Gradients()})

    def kernel_for(self, name: str) -> BaseKernel:
        """A stream may hold gradients beside y."""
        return Gradients() if holds_gradients(name) else self.kernels[role_of(name)]

    def using(self, role: str, kernel: BaseKernel, ridge: Any) -> Self:
        """With another kernel and ridge for one role."""
        if not isinstance(kernel, BaseKernel):
            raise ValueError(f"kernel must be a kernel such as RBF(), not {kernel!r}")
        ridge, valid = checked_ridge(role, ridge, finite=kernel.feature_count(1) is not None)
        valid &= kernel.check(role) & (self.valid if is_traced(self.valid) else bool(self.valid))
        changed = {"kernels": self.kernels | {role: kernel}, "ridges": self.ridges | {role: ridge}}
        return self.but(**changed, valid=valid)

    def read(self, views: Mapping[str, Any], **given: Any) -> Rows:
        """`checked_rows`, as the kernels of the roles in their names expect them."""
        expected = {name: self.kernel_for(name).expected() for name in views}
        return checked_rows(views, expected, **given)

    def penalty(self, role: str, counted: Array | int, dtype: np.dtype) -> Penalty:
        """The ridge for this many rows. The default is 0.1/√N, relative, if that is resolved."""
        ridge = self.ridges[role]
        if ridge is not None:
            return penalty(0.0 if isinstance(ridge, NoRidge) else ridge, counted, dtype)
        rho = xp.maximum(0.1 * counted**-0.5, _LEAST_RIDGE * epsilon(dtype))
        is_mild = isinstance(counted, int)  # weights may stand for any number of rows
        return dataclasses.replace(penalty(Relative(rho), counted, dtype), is_mild=is_mild)


def checked_options(
    kernel: Any, ridge: Any, method: Any, key: Any, roles: Sequence[str] = "xhy"
) -> Options:
    if not isinstance(method, Method | None):
        raise ValueError(f"method must be Exact(), Nystrom(m), Fourier(m) or None, not {method!r}")
    sizes = getattr(method, "m", 0)
    if isinstance(sizes, tuple) and len(sizes) != len(roles):
        raise ValueError(
            f"method must have one m, or one for each of {len(roles)} views, not {method}"
        )
    kernels, ridges = one_each("kernel", kernel, roles), one_each("ridge", ridge, roles)
    options = Options({}, {}, method, seed_from(key))
    for role in roles:
        options = options.using(role, kernels[role], ridges[role])
    return options


def checked_ridge(name: str, ridge: Any, *, finite: bool = True) -> tuple[Any, Valid]:
    """Unless the features are `finite`, a traced 0 is not valid. The plan refuses a literal one."""
    if ridge is None or isinstance(ridge, NoRidge):
        return ridge, True
    value: Any = ridge.rho if isinstance(ridge, Relative) else ridge
    valid = require_scalar(f"the ridge on {name}", value, zero_ok=True)
    if is_traced(value):
        return ridge, valid if finite else valid & (value > 0)
    return NoRidge() if float(value) == 0 else ridge, valid


def role_of(name: str) -> str:
    """A view is named for its role, as "h" is, or is one of several, as "h['block5']" is."""
    role = name.partition("[")[0].partition(" ")[0]
    return "y" if role == "gradients" else role


def layer_of(gradients: str, names: Iterable[str]) -> str:
    """The view of H that a view of gradients goes with: that of its label, or the only one."""
    own, layers = f"h[{gradients.partition('[')[2]}", [n for n in names if role_of(n) == "h"]
    return own if own in layers else layers[0]


def is_outer(name: str) -> bool:
    return role_of(name) not in ("h", "b")


class ViewPlan(NamedTuple):
    """`size` is what was asked of the approximation, and `features` the number that result.

    `method` is `Exact()` for an exact form, the user's if it set the size, and otherwise None.
    """

    form: Form
    size: int
    features: int
    method: Method | None = Exact()

    @property
    def is_default(self) -> bool:
        """It has landmarks whose number the user did not choose."""
        return self.method is None


class Plan(NamedTuple):
    rows: int
    views: dict[str, ViewPlan]
    needs_factors: bool = False  # as a whitened view does, to apply its smoother

    @property
    def is_dual(self) -> bool:
        return any(view.form == "gram" for view in self.views.values())

    @property
    def iterates(self) -> bool:
        """Whether its Gram matrices are only multiplied by. The causal decoder needs a factor."""
        are_grams = all(view.form == "gram" for view in self.views.values())
        return are_grams and self.rows > _FACTORISED and not self.needs_factors

    @property
    def keeps_every_row(self) -> bool:
        return any(
            v.form in ("gram", "nystrom") and v.size >= self.rows for v in self.views.values()
        )

    @property
    def is_large(self) -> bool:
        """Its matrices are better shared among BLAS's threads than solved side by side."""
        largest = max(view.features for view in self.views.values())
        return not self.iterates and largest > QUICK_SIZE // (2 - self.is_dual)

    def working_bytes(self, dtype: np.dtype) -> int:
        """Roughly the peak memory of a fit, beyond its input."""
        if self.iterates:
            held = len(self.views) * self.rows * can_hold(self.rows)
            return (held + _NUMBERS_FOR_A_ROW) * self.rows * dtype.itemsize
        if self.is_dual:
            return (3 * len(self.views) + 1) * self.rows**2 * dtype.itemsize
        counts = [view.features for view in self.views.values()]
        squares = 6 * sum(count**2 for count in counts) + 6 * max(counts) ** 2
        lanes = 1 if self.is_large else min(backend.workers(), -(-self.rows // BATCH_ROWS))
        return lanes * (squares + 4 * min(self.rows, BATCH_ROWS) * sum(counts)) * dtype.itemsize

    def shared_bytes(
        self, dtype: np.dtype, width: int, layers: int, scales: int
    ) -> tuple[int, int]:
        """What a grid holds between cells: of X and Y for each ridge, and of layers this wide."""
        x, h, y = (view.features for view in self.views.values())
        each = h * width if self.is_dual else scales * h * (4 * h + 3 * (x + y) + width)
        return (2 if self.is_dual else 4) * (
            x**2 + y**2
        ) * dtype.itemsize, layers * each * dtype.itemsize


def plan_for(rows: Rows, options: Options, *, needs_factors: bool = False) -> Plan:
    widths = {name: view.shape[1] for name, view in rows.views.items()}
    return make_plan(len(rows), widths, options, needs_factors=needs_factors)


def make_plan(
    rows: int, widths: Mapping[str, int], options: Options, *, needs_factors: bool = False
) -> Plan:
    """Only shapes and static options choose, so that `jit` and `vmap` choose alike."""
    causal = {
        name: ViewPlan("gradients", *[widths[layer_of(name, widths)]] * 2)  # pyright: ignore[reportArgumentType]
        for name in widths
        if holds_gradients(name) or (options.is_causal and role_of(name) == "y")
    }
    observed = {name: width for name, width in widths.items() if name not in causal}
    unregularized = any(isinstance(options.ridges[role_of(name)], NoRidge) for name in observed)
    multiplies = not (needs_factors or causal or unregularized or options.landmarks)
    most = QUICK_ROWS if multiplies else QUICK_SIZE
    plans = {name: _plan_view(rows, name, width, options, most) for name, width in observed.items()}
    forms = {plan.form for plan in plans.values()}
    if "gram" in forms and forms <= {"gram", "features"} and not unregularized:
        plans = dict.fromkeys(plans, ViewPlan("gram", rows, rows))
    else:
        every_row = ViewPlan("nystrom", rows, rows)
        plans = {name: every_row if plan.form == "gram" else plan for name, plan in plans.items()}
    return Plan(rows, {name: (plans | causal)[name] for name in widths}, needs_factors)


def stream_plan(rows: int, widths: Mapping[str, int], options: Options) -> Plan:
    """The plan for a stream of any length, with landmarks from a sample of `rows`."""
    plans = make_plan(ENDLESS, widths, options).views
    for name, plan in plans.items():
        kernel = options.kernel_for(name)
        if plan.size == ENDLESS and kernel.feature_count(widths[name]) is None:
            raise ValueError(
                f"method Exact needs all rows at once for {kernel!r} on {name}; "
                "a stream needs Nystrom, Fourier, or kernels with finite features"
            )
        if plan.form in ("gram", "nystrom") and plan.size > rows:
            plans[name] = ViewPlan("nystrom", rows, rows, None)
    return Plan(rows, plans)


def method_of(plans: Sequence[ViewPlan]) -> Method:
    """The option that asks for what these views got."""
    asked = [plan.method for plan in plans if not isinstance(plan.method, Exact)]
    if None not in asked:
        return next(filter(None, asked), Exact())
    most = max(plan.size for plan in plans)
    if all(plan.size == most for plan in plans if plan.form == "nystrom"):
        return Nystrom(most)
    return Nystrom([max(2, plan.size) for plan in plans])


def require_memory(rows: Rows, plan: Plan, *, held: int = 0) -> None:
    """Refuse a concrete job that cannot fit beside `held` numbers, before the system kills it."""
    needed = plan.working_bytes(rows.dtype) + held * rows.dtype.itemsize
    if needed < _TRIFLING_BYTES or is_traced(rows):
        return
    placed = [v.sharding.addressable_devices for v in rows.views.values() if isinstance(v, Array)]
    limit = device_bytes(max(placed, key=len, default=jax.local_devices()[:1]))
    if needed > limit:
        job = f"{method_of(list(plan.views.values()))} on {plan.rows:,} rows"
        raise too_large(job, needed, limit, "use method=Nystrom(m), with a smaller m")


def _plan_view(rows: int, name: str, width: int, options: Options, most: int) -> ViewPlan:
    """The view's own preference. "gram" is any exact form on all rows, by default up to `most`."""
    role, method = role_of(name), options.method
    kernel = options.kernels[role]
    count = kernel.feature_count(width)
    if isinstance(options.ridges[role], NoRidge):
        if count is None:
            raise ValueError(
                f"ridge 0 on {name} needs finite features (Linear, Polynomial, or Delta with "
                f"classes), which {kernel!r} lacks; use a positive ridge"
            )
        if count > max(rows, 4 * QUICK_SIZE):
            raise ValueError(
                f"ridge 0 on {name} needs its {count:,} features written out, which is more "
                f"than its rows and than {4 * QUICK_SIZE:,}; use a positive ridge"
            )
        return ViewPlan("features", count, count)
    given = isinstance(method, Nystrom | Fourier)
    needed = dict(options.landmarks).get(role, 0)
    size = method.size(role) if given else max(kernel.default_landmarks(width), needed)
    if isinstance(method, Fourier):
        drawn = kernel.fourier_count(width, size)
        if drawn is None or (count is not None and count > max(size, QUICK_SIZE)):
            raise ValueError(
                f"method Fourier cannot serve {kernel!r} on {name}: only RBF and Matern "
                "have Fourier features; use Nystrom"
            )
        return (
            ViewPlan("features", size, drawn) if count else ViewPlan("fourier", size, drawn, method)
        )
    affordable = size if given else max(QUICK_SIZE, size) if method is None else rows
    if count is not None and count <= min(rows, affordable):
        return ViewPlan("features", count, count)
    if rows <= max(affordable, most if method is None else 0):
        return ViewPlan("gram", rows, rows)
    return ViewPlan("nystrom", size, size, method)
