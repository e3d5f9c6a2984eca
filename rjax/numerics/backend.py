"""How array code runs: at once in NumPy, or traced and compiled by JAX.

The core is written once, against `xp` and the control flow below. An `eager` call on concrete
arrays runs it in NumPy, and so compiles nothing. Under `jit`, `vmap` or `grad`, on a mesh, or for
a large job on an accelerator, `xp` is `jax.numpy` and each `compiled` stage is one XLA program.
"""

import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from threadpoolctl import OpenBLASController, ThreadpoolController

T = TypeVar("T")
P = ParamSpec("P")

# Beside an accelerator, a job up to this size is done on the host before XLA could compile it.
_SMALL_ROWS, _SMALL_NUMBERS = 1024, 2**22
_MOST_WORKERS = 16  # more wait on Python's lock, and each holds its own intermediates
_LONG_CALL = 8e9  # operations, which outlast the spinning of the other BLAS's threads
_ALIGNMENT = 64  # a CPU device adopts memory on this boundary, and copies any other
_LEAVES = np.ndarray | np.generic | int | float


class _Host(NamedTuple):
    trace: Any
    workers: int


_HOST: contextvars.ContextVar[_Host | None] = contextvars.ContextVar("rjax_host", default=None)


def on_host() -> bool:
    """Whether `xp` is NumPy here. It is not inside a JAX transformation that host code starts."""
    state = _HOST.get()
    return state is not None and state.trace == get_opaque_trace_state()


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(np if on_host() else jnp, name)


if TYPE_CHECKING:
    xp = jnp
else:
    xp = _Namespace()


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` in NumPy if its arguments allow. Its results are JAX arrays either way."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if on_host() or not _suits_host(leaves := jax.tree.leaves((args, kwargs))):
            return function(*args, **kwargs)
        with host():
            result = function(*args, **kwargs)
        return _to_jax(result, [leaf for leaf in leaves if isinstance(leaf, Array)])

    return call


def compiled(*static: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit`, with these positions static, unless the call can be `eager`."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        program: Any = jax.jit(function, static_argnums=static)

        @eager
        @functools.wraps(function)
        def call(*args: Any) -> T:
            if not on_host():
                return program(*args)
            return function(*(a if i in static else to_numpy(a) for i, a in enumerate(args)))  # pyright: ignore[reportCallIssue]

        return call  # pyright: ignore[reportReturnType]

    return decorate


def evaluate_now(function: Callable[..., T], data: Any, *options: Any) -> T:
    """Call `function` at once if `data` is concrete, even inside the caller's `jit`.

    It runs on the host if that is where the data is.
    """
    if is_traced(data):
        return function(lax.stop_gradient(data), *options)
    if on_host():
        return function(data, *options)
    placed = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(data))
    with jax.core.eval_context(), contextlib.nullcontext() if placed else host():
        return function(data, *options)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _suits_host(leaves: list[Any]) -> bool:
    arrays = [leaf for leaf in leaves if isinstance(leaf, Array)]
    if is_traced(arrays) or not jax.sharding.get_abstract_mesh().empty:
        return False
    if any(isinstance(leaf, jax.sharding.Mesh) for leaf in leaves):
        return False
    if not all(len(a.devices()) == 1 and jax.typeof(a).sharding.mesh.empty for a in arrays):
        return False
    if is_traced(jax.device_put(0)):  # inside `jit`, even work on constants is staged
        return False
    if jax.default_backend() == "cpu":
        return True
    shapes = [tuple(shape) for leaf in leaves if (shape := getattr(leaf, "shape", ()))]
    few_rows = all(shape[0] <= _SMALL_ROWS for shape in shapes)
    return few_rows and sum(map(math.prod, shapes)) <= _SMALL_NUMBERS


def viewed_on_host(array: Any) -> Any:
    """A JAX array that is in the host's memory anyway as NumPy, where work compiles nothing."""
    is_here = isinstance(array, Array) and jax.default_backend() == "cpu" and _suits_host([array])
    return np.asarray(array) if is_here else array


def to_numpy(tree: T) -> T:
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, Array) else leaf, tree)


def to_device(array: np.ndarray, device: Any = None) -> Array:
    """A JAX array that later changes to `array` do not reach, for the price of one copy."""
    return _put([array], device)[0]


def _put(leaves: list[Any], device: Any) -> list[Array]:
    def aligned_copy(array: np.ndarray) -> np.ndarray:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        size = array.size * dtype.itemsize
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        copy = memory[start : start + size].view(dtype).reshape(array.shape)
        np.copyto(copy, array, casting="unsafe")
        return copy

    if jax.default_backend() == "cpu":
        leaves = [aligned_copy(leaf) if np.ndim(leaf) else leaf for leaf in leaves]
    with jax.core.eval_context():
        return jax.device_put(leaves, device)


def compiles_each_shape() -> bool:
    """Whether it pays to pad rows to a few sizes."""
    return not on_host()


def stays_in_jax(data: Any) -> bool:
    """Whether this is an array of JAX that `xp` works on as it is."""
    return isinstance(data, Array) and not on_host()


def placed(array: Any) -> Array:
    """An array where `xp` works on it, without a copy if it is there."""
    return array if on_host() or isinstance(array, Array) else to_device(array)


def take(array: Any, index: Array | np.ndarray) -> Any:
    """Some rows of an array, if there is one. One in NumPy stays there unless `index` is traced."""
    if array is None:
        return None
    if stays_in_jax(array) or (not on_host() and is_traced(index)):
        return xp.asarray(array)[index]
    return np.asarray(array)[np.asarray(index)]


def widest(dtype: np.dtype) -> np.dtype:
    """Float64 on the host, which always has it, and else this."""
    return np.dtype(np.float64) if on_host() else dtype


def opaque(constant: Array) -> Array:
    """Hide a long constant from XLA, which takes seconds to search one."""
    return constant if on_host() else lax.optimization_barrier(constant)


def in_passes(items: Sequence[T]) -> list[Sequence[T]]:
    """XLA compiles one pass over all of them; the host holds one at a time."""
    return [[item] for item in items] if on_host() else [items]


def as_results(tree: T) -> T:
    """What was computed on the host, in JAX's arrays as from an `eager` call."""
    return _to_jax(tree, [])


def _to_jax(tree: T, given: list[Array]) -> T:
    """Each array is moved once, and to the device that the caller's arrays are committed to."""
    device = next((array.device for array in given if array.committed), None)
    own = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, _LEAVES)}
    moved = dict(zip(own, _put([*own.values()], device), strict=True))
    return jax.tree.map(lambda leaf: moved.get(id(leaf), leaf), tree)


class _BlasThreads:
    """Holds BLAS to one thread while any call is on the host, and then puts back what was set.

    NumPy and SciPy each bring a BLAS whose idle threads spin, against each other and against any
    busy process. So the host runs whole tasks side by side, as many as BLAS had threads.
    """

    def __init__(self) -> None:
        self._lock, self._holders, self._before = threading.Lock(), 0, None
        self.count = 1

    @functools.cached_property
    def _libraries(self) -> ThreadpoolController:
        import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that it is found)

        return ThreadpoolController().select(user_api="blas")

    def hold(self, change: int) -> None:
        with self._lock:
            self._holders += change
            if self._holders > 0 and self._before is None:
                self._before = [each.num_threads for each in self._libraries.lib_controllers]
                self.count = min(self._before, default=1)
                self._set([1] * len(self._before))
            elif self._holders <= 0 and self._before is not None:
                self._set(self._before)
                self._before = None

    def _set(self, counts: list[int]) -> None:
        # threadpoolctl ignores all threads but the first that set a limit, until that is cleared.
        OpenBLASController.clear_controlling_thread(force=True)
        for library, count in zip(self._libraries.lib_controllers, counts, strict=True):
            library.set_num_threads(count)
        OpenBLASController.clear_controlling_thread()


_BLAS = _BlasThreads()


@contextlib.contextmanager
def host(workers: int | None = None, *, blas_threads: bool = False) -> Iterator[None]:
    """Run the block in NumPy. `blas_threads` lifts the limit that an enclosing block has set."""
    change = -1 if blas_threads else 1
    _BLAS.hold(change)
    token = _HOST.set(_Host(get_opaque_trace_state(), workers or min(_BLAS.count, _MOST_WORKERS)))
    try:
        with np.errstate(all="ignore"):  # as in XLA, NaN and infinity are values
            yield
    finally:
        _HOST.reset(token)
        _BLAS.hold(-change)


def blas_threads_for(operations: float) -> contextlib.AbstractContextManager:
    """On the host, gives BLAS its threads for a long call, unless other tasks are using them."""
    is_long = operations > _LONG_CALL and on_host()
    return host(1, blas_threads=True) if is_long else contextlib.nullcontext()


def workers() -> int:
    """How many cores `in_parallel` may keep busy."""
    state = _HOST.get()
    return state.workers if state is not None and on_host() else 1


def in_parallel(task: Callable[..., T], items: Sequence[Any], most: int | None = None) -> list[T]:
    """`task` of each item: on the host in up to `most` threads, and otherwise in turn."""
    available = workers()
    count = min(available, len(items), most or available)
    if count < 2:
        return [task(item) for item in items]
    if most is None and len(items) < 2 * available:  # else the last few would leave cores idle
        count = len(items)
    x64 = jax.dtypes.canonicalize_dtype(float) == np.float64  # JAX keeps this for each thread

    def run(item: Any) -> T:
        with jax.enable_x64(bool(x64)), host(max(1, available // count)):
            return task(item)

    pool = ThreadPoolExecutor(count)
    try:
        return list(pool.map(run, items))
    finally:
        pool.shutdown(cancel_futures=True)


def while_loop(unfinished: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    if not on_host():
        return lax.while_loop(unfinished, step, state)
    while unfinished(state):
        state = step(state)
    return state


def fori_loop(count: int, step: Callable[[Any, T], T], state: T) -> T:
    if not on_host():
        return lax.fori_loop(0, count, step, state)
    return functools.reduce(lambda state, turn: step(turn, state), range(count), state)


def run_if(needed: Array, compute: Callable[..., T], *operands: Any, otherwise: T) -> T:
    """`compute(*operands)` if needed. Not differentiable.

    Under `vmap`, `lax.cond` always runs both branches. This loop of at most one turn is skipped
    unless some member of the batch needs it.
    """
    if on_host():
        return compute(*operands) if needed else otherwise

    def turn(state: tuple[Array, T]) -> tuple[Array, T]:
        # The barrier keeps XLA from hoisting the work out of the loop.
        flag, inputs = lax.optimization_barrier((state[0], operands))
        return jnp.zeros_like(flag), compute(*inputs)

    return lax.while_loop(lambda state: state[0], turn, (needed, otherwise))[1]


def with_room(array: Array, count: int, axes: Sequence[int]) -> Array:
    """Prepare an array to grow in a loop. XLA needs zeros for all of it from the start."""
    if on_host():
        return array
    return jnp.pad(array, [(0, count * (axis in axes)) for axis in range(array.ndim)])


def with_block(array: Array, block: Array, place: Any, axis: int) -> Array:
    """Append a block to an array that has `room`, and is filled up to `place`."""
    if on_host():
        return xp.concatenate([array, block], axis)
    return lax.dynamic_update_slice_in_dim(array, block, place, axis)


def scatter(target: Array, index: Any, values: Any, *, add: bool = False) -> Array:
    """A copy of `target` with `values` set at `index`, or added there."""
    if not on_host():
        return target.at[index].add(values) if add else target.at[index].set(values)
    result: Any = np.array(target)
    if add:
        np.add.at(result, index, values)
    else:
        result[index] = values
    return result
