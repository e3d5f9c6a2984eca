"""Cholesky, triangular solves, QR, `eigh` and the SVD, on the host and under JAX.

jaxlib spreads a batched LAPACK call over XLA's thread pool and blocks until it is done. In 0.10,
as many such calls at once as there are threads wait on each other forever, and on hosts with many
cores the calls can overrun OpenBLAS. So under `vmap` on a CPU these take one matrix at a time.
"""

import ctypes
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from rjax.numerics.backend import blas_threads_for, on_host, xp
from rjax.numerics.derivatives import CustomJVP, first_order_only, nan_unless, stop_gradient
from rjax.numerics.linalg import (
    add_diagonal,
    matmul,
    symmetrize,
    tiles,
    zero_unless_finite,
)

# Beside busy processes, each threaded LAPACK call waits 10 ms or more for a core, and a compiled
# program cannot set the number of threads. Up to this size, that would be most of a fit's time.
FEW_ROWS = 512
_HALVED_ABOVE = 96
_UNTHREADED = 31  # OpenBLAS threads a triangular solve from 1,024 entries


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Rising eigenvalues and their vectors. Carries no gradient."""
    with blas_threads_for(4 * len(matrix) ** 3):
        values, vectors = _unbatched(xp.linalg.eigh, symmetrize(zero_unless_finite(matrix)))
    return values, vectors


def top_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """At most `count` falling eigenvalues and their vectors. Carries no gradient."""
    size, dtype = len(matrix), matrix.dtype
    if not on_host() or size <= 4 * count:
        values, vectors = eigh(matrix)
    else:
        values, vectors = np.empty(size, dtype), np.empty((size, count), dtype, "F")
        zero, work = dtype.type(0), np.empty(64 * size, dtype)
        given = "V", "I", "U", size, np.array(zero_unless_finite(matrix), order="C"), size
        wanted = zero, zero, size - count + 1, size, zero, 0, values, vectors, size
        if _lapack(
            "syevx", dtype, *given, *wanted, work, len(work), *np.empty((2, 5 * size), np.intc), 0
        ):
            values.fill(np.nan)
        values = values[:count]
    return xp.asarray(values[::-1][:count]), xp.asarray(vectors[:, ::-1][:, :count])


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin U, the falling values and Vᵀ. Carries no gradient."""
    matrix = zero_unless_finite(matrix)
    if not on_host() or not matrix.size:
        left, values, rows = _unbatched(xp.linalg.svd, matrix, full_matrices=False)
        return left, values, rows
    # NumPy would work in float64, at twice the price.
    (tall, wide), kept, dtype = matrix.shape, min(matrix.shape), matrix.dtype
    left, values = np.empty((tall, kept), dtype, "F"), np.empty(kept, dtype)
    rows, work = (
        np.empty((kept, wide), dtype, "F"),
        np.empty(4 * kept**2 + 72 * (tall + wide), dtype),
    )
    results = values, left, tall, rows, kept, work, len(work), np.empty(8 * kept, np.intc), 0
    if _lapack("gesdd", dtype, "S", tall, wide, np.array(matrix, order="F"), tall, *results):
        values.fill(np.nan)
    return xp.asarray(left), xp.asarray(values), xp.asarray(rows)


@CustomJVP
def singular_values(matrix: Array) -> Array:
    """In falling order, for each matrix of a batch. NaN for one that is not finite."""
    if not on_host() and matrix.ndim > 2:
        return jax.vmap(singular_values)(matrix)
    values = _unbatched(xp.linalg.svd, zero_unless_finite(matrix), compute_uv=False)
    return nan_unless(xp.isfinite(matrix).all((-2, -1))[..., None], values)


@singular_values.defjvp
def _singular_values_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    @functools.partial(jnp.vectorize, signature="(m,n),(m,n)->(k),(k)")
    def of_one(matrix: Array, change: Array) -> tuple[Array, Array]:
        left, values, rows = svd(matrix)
        nothing = 0 * first_order_only(matrix).sum()  # NaN stays, and a second derivative raises
        return values + nothing, jnp.sum((left + nothing) * matmul(change, rows.T), 0)

    return of_one(*primals, *tangents)


def orthonormalize(columns: Array) -> Array:
    """The Q of a QR factorisation. Carries no gradient."""
    if not on_host():
        return _unbatched(jnp.linalg.qr, columns)[0]
    (rows, count), dtype = columns.shape, columns.dtype
    kept = min(rows, count)
    packed, work = np.array(columns, order="F"), np.empty(64 * count, dtype)
    rest = packed, rows, np.empty(kept, dtype), work, len(work), 0
    _lapack("geqrf", dtype, rows, count, *rest)
    _lapack("orgqr", dtype, rows, kept, kept, *rest)
    return xp.asarray(packed[:, :kept])


@CustomJVP
def cholesky(matrix: Array) -> Array:
    """L with L Lᵀ = `matrix`, or NaN if there is none."""
    if on_host():
        return _cholesky_in_place(np.array(matrix, order="C"))
    # The transpose of a symmetric matrix is already in LAPACK's column-major order.
    return _unbatched(lax.linalg.cholesky, matrix.T, symmetrize_input=False)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = cholesky(*primals)
    change = solve_lower(factor, solve_lower(factor, symmetrize(*tangents)).T)
    return factor, matmul(factor, _lower_half(change))


@CustomJVP
def inverse_factor(matrix: Array) -> Array:
    """L⁻¹, where I + `matrix` = L Lᵀ. The host overwrites `matrix`, which must be a temporary."""
    if not on_host():
        whole = add_diagonal(matrix, 1.0)
        if _UNTHREADED < len(matrix) <= FEW_ROWS and jax.default_backend() == "cpu":
            return _inverse_factor_by_blocks(whole)
        return invert_lower(cholesky(whole))
    own = np.ascontiguousarray(matrix)
    own.flat[:: len(own) + 1] += 1
    _cholesky_in_place(own)
    return _invert_in_place(own)


@inverse_factor.defjvp
def _inverse_factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = inverse_factor(*primals)
    change = matmul(inverse, matmul(symmetrize(*tangents), inverse.T))
    return inverse, -matmul(_lower_half(change), inverse)


def _inverse_factor_by_blocks(matrix: Array) -> Array:
    """Block elimination, in which no LAPACK call is large enough for OpenBLAS to use threads."""
    size, steps = len(matrix), -(-len(matrix) // _UNTHREADED)
    width = -(-size // steps)
    places, unit = jnp.arange(steps * width), jnp.eye(width, dtype=matrix.dtype)
    padded = add_diagonal(
        jnp.pad(matrix, (0, len(places) - size)), (places >= size).astype(unit.dtype)
    )

    def eliminate(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        start = step * width
        rest, inverse = (lax.dynamic_slice_in_dim(each, start, width) for each in state)
        factor = cholesky(lax.dynamic_slice_in_dim(rest, start, width, 1))
        pivot = solve_lower(factor, unit)
        # One step of refinement gives the panel the accuracy of a triangular solve.
        panel, done = matmul(pivot, rest), matmul(pivot, inverse)
        panel = panel + matmul(pivot, rest - matmul(factor, panel))
        panel = jnp.where(places >= start + width, panel, 0)
        updated = lax.dynamic_update_slice_in_dim(state[1] - matmul(panel.T, done), done, start, 0)
        return state[0] - matmul(panel.T, panel), updated

    start = padded, jnp.eye(len(places), dtype=unit.dtype)
    return lax.fori_loop(0, steps, eliminate, start)[1][:size, :size]


def _lower_half(matrix: Array) -> Array:
    return add_diagonal(jnp.tril(matrix, -1), jnp.diag(matrix) / 2)


def apply_inverse(inverse: Array, right: Array) -> Array:
    """(L Lᵀ)⁻¹ `right`, from L⁻¹.

    Products are quicker than triangular solves, and under XLA they stay out of OpenBLAS.
    """
    if on_host():
        return _triangular("trmm", "R", "T", inverse, _triangular("trmm", "R", "N", inverse, right))
    return matmul(matmul(inverse, right).T, inverse).T


def solve_lower(factor: Array, right: Array, *, transposed: bool = False) -> Array:
    """L⁻¹ `right`, or L⁻ᵀ `right`, for a lower triangle L."""
    if on_host():
        return _triangular("trsm", "R", "T" if transposed else "N", factor, right)
    return _solve_lower(factor, right, transposed)


@jax.jit(static_argnums=2)
def _solve_lower(factor: Array, right: Array, transposed: bool) -> Array:
    def solver(transpose: bool) -> Callable[[Any, Array], Array]:
        options = {"left_side": True, "lower": True, "transpose_a": transpose}
        return lambda _, b: _in_turn(lax.linalg.triangular_solve, **options)(factor, b)

    def multiply(columns: Array) -> Array:
        return matmul(factor.T if transposed else factor, columns)

    return lax.custom_linear_solve(multiply, right, solver(transposed), solver(not transposed))


def divide_right(matrix: Array, positive: Array) -> Array:
    """`matrix` L⁻ᵀ, where `positive` = L Lᵀ."""
    return solve_lower(cholesky(positive), matrix.T).T


def times_upper(rows: Array, upper: Array) -> Array:
    """`rows @ upper`, for an upper triangle."""
    if on_host():
        return _triangular("trmm", "L", "T", upper.T, rows)
    return jnp.hstack([matmul(rows[:, :b], upper[:b, a:b]) for a, b in tiles(len(upper))])


def invert_lower(factor: Array) -> Array:
    size = len(factor)
    if on_host():
        return _invert_in_place(np.array(factor, order="C"))
    # In panels from the diagonal down, since one solve would spend most of its work on zeros.
    panels = [
        solve_lower(factor[start:, start:], jnp.eye(size - start, end - start, dtype=factor.dtype))
        for start, end in tiles(size)
    ]
    return jnp.hstack([jnp.pad(panel, ((size - len(panel), 0), (0, 0))) for panel in panels])


def _unbatched(routine: Callable[..., Any], matrix: Array, **options: Any) -> Any:
    return _in_turn(routine, **options)(stop_gradient(matrix))


def _in_turn(routine: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    call = functools.partial(routine, **options)
    return sequential_vmap(call) if not on_host() and jax.default_backend() == "cpu" else call


def _cholesky_in_place(matrix: np.ndarray) -> Array:
    size, zero = len(matrix), matrix.dtype.type(0)
    if _lapack("potrf", matrix.dtype, "U", size, matrix, size, 0):
        matrix.fill(np.nan)
    _lapack("laset", matrix.dtype, "L", size - 1, size - 1, zero, zero, matrix.ravel()[1:], size)
    return xp.asarray(matrix)


def _invert_in_place(lower: np.ndarray) -> Array:
    """By halves, which runs at twice the rate of OpenBLAS's own routine."""
    (size, _), dtype, stride = lower.shape, lower.dtype, lower.strides[0] // lower.itemsize
    if size <= _HALVED_ABOVE:
        _lapack("trtri", dtype, "U", "N", size, lower, stride, 0)
        return xp.asarray(lower)
    half = size // 2
    first, corner, last = lower[:half, :half], lower[half:, :half], lower[half:, half:]
    for side, sign, part in (("L", 1, first), ("R", -1, last)):
        _invert_in_place(part)
        shape = side, "U", "N", "N", half, size - half
        _lapack("trmm", dtype, *shape, dtype.type(sign), part, stride, corner, stride)
    return xp.asarray(lower)


def _triangular(name: str, side: str, transpose: str, lower: Array, rows: Array) -> Array:
    """LAPACK reads memory by columns, so it sees `lower` as an upper triangle, and `rows`ᵀ."""
    result = np.array(rows, lower.dtype, order="C")
    (count, width), one = result.shape, result.dtype.type(1)
    if result.size:
        triangle = np.ascontiguousarray(lower)
        shape = side, "U", transpose, "N", width, count
        _lapack(name, result.dtype, *shape, one, triangle, len(triangle), result, width)
    return xp.asarray(result)


def _lapack(name: str, dtype: np.dtype, *arguments: Any) -> int:
    """Call SciPy's routine for this dtype, and return its last argument, which may be a status.

    SciPy's Python wrappers hold the interpreter's lock, so that threads would take turns.
    """
    *given, status = arguments
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    narrowest = min((min(array.shape) for array in arrays if array.ndim == 2), default=0)
    last = ctypes.c_int(status)
    routine = _routine({"f": "s", "d": "d"}[dtype.char] + name, len(arguments))
    with blas_threads_for(narrowest * max(array.size for array in arrays)):
        routine(*map(_pointer, given), ctypes.byref(last))
    return last.value


def _pointer(argument: np.ndarray | np.floating | str | int) -> object:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, str):
        return argument.encode()
    kind = {np.float32: ctypes.c_float, np.float64: ctypes.c_double}.get(
        type(argument), ctypes.c_int
    )
    return ctypes.byref(kind(argument))


@functools.cache
def _routine(name: str, arguments: int) -> Callable[..., None]:
    library = "blas" if name[1:] in ("trsm", "trmm") else "lapack"
    capsule = importlib.import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[name]
    api, pointer, text = ctypes.pythonapi, ctypes.c_void_p, ctypes.c_char_p
    signature = ctypes.PYFUNCTYPE(text, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    address = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, text)(("PyCapsule_GetPointer", api))
    return ctypes.CFUNCTYPE(None, *[pointer] * arguments)(address(capsule, signature))
