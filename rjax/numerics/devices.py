"""Arrays that stay where a model made them: in NumPy, JAX or PyTorch, on any device.

Work that grows with the rows is written once against the array API standard, with shapes that do
not depend on values. `to_host` is the one door by which its totals leave.
"""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from array_api_compat import array_namespace, is_torch_array

from rjax.numerics import backend, derivatives, memory

Tensor: TypeAlias = Any  # an array of any of the three libraries

_CACHED, _AT_ONCE = 2**18, 2**26  # numbers in one chunk, on a CPU and on an accelerator
_EXHAUSTED = "out of memory", "can't allocate memory", "resource_exhausted"


def library_of(array: Tensor) -> ModuleType:
    return array_namespace(array)


def to_host(array: Tensor) -> np.ndarray:
    """Copy an array into NumPy. Half precision becomes float32."""
    array = widened(array)
    return array.detach().cpu().numpy() if is_torch_array(array) else np.asarray(array)


def beside(array: Tensor, like: Tensor) -> Tensor:
    """Put an array in the library and on the device of `like`, and floats in its precision."""
    dtype = like.dtype if is_float(like) and is_float(array) else None
    if not is_torch_array(like):
        return (jnp if isinstance(like, jax.Array) else np).asarray(array, dtype)
    if not is_torch_array(array):
        array = widened(np.asarray(array))
        array = np.array(array, np.int64 if array.dtype.kind in "iu" else None, order="C")
        array = sys.modules["torch"].from_numpy(array)
    # The cast comes first, since MPS takes no float64.
    return array.to(dtype=dtype).to(like.device)


def detached(array: Tensor) -> Tensor:
    """Cut an array from PyTorch's graph, or view one of JAX on a CPU as NumPy."""
    return array.detach() if is_torch_array(array) else backend.viewed_on_host(array)


def is_float(array: Tensor) -> bool:
    return array.is_floating_point() if is_torch_array(array) else derivatives.is_float(array)


def widened(array: Tensor) -> Tensor:
    """Turn half precision into float32, and leave any other array as it is."""
    return as_floats(array) if is_float(array) else array


def as_floats(array: Tensor) -> Tensor:
    """Return an array as floats of at least 32 bits."""
    if is_float(array) and array.dtype.itemsize >= 4:
        return array
    return array.float() if is_torch_array(array) else array.astype(np.float32)


def in_float64(array: Tensor) -> Tensor:
    """Return an array in float64, or in float32 where its device or JAX's settings have none."""
    if is_torch_array(array):
        return array.float() if array.device.type == "mps" else array.double()
    is_jax = isinstance(array, jax.Array)
    return array.astype(jax.dtypes.canonicalize_dtype(float) if is_jax else float, copy=False)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices in the full precision of `left`, whatever the model's own products use."""
    with _full_precision(left):
        return left @ beside(right, left)


def pullback(
    function: Callable[[Tensor], Tensor], point: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return a function's value, and the map from a gradient in that to one in its argument.

    For a point that is no tensor of PyTorch, the function must be one that JAX can trace.
    """
    if not is_torch_array(point):
        value, pull = jax.vjp(function, point)
        value = backend.viewed_on_host(value)
        return value, lambda gradient: backend.viewed_on_host(pull(beside(gradient, value))[0])
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad():
        graph = function(leaf := point.clone().requires_grad_())
    if not graph.requires_grad:
        raise ValueError("a function that needs to be differentiated turns gradients off")
    return graph.detach(), lambda gradient: torch.autograd.grad(
        graph, leaf, beside(gradient, graph), retain_graph=True
    )[0]


def take_rows(rows: Tensor, places: np.ndarray) -> Tensor:
    """Pick from (sequences, positions, width) by places that count through all the sequences."""
    return rows.reshape(-1, rows.shape[-1])[beside(places, rows)]


def kept_where(flags: np.ndarray, values: Tensor) -> Tensor:
    """Zero what `flags` leave out along the first axes of `values`, also where it is NaN."""
    if flags.all():
        return values
    flags = beside(flags.reshape(flags.shape + (1,) * (values.ndim - flags.ndim)), values)
    return library_of(values).where(flags, values, 0)


def sum_by(labels: np.ndarray, values: Tensor, count: int) -> Tensor:
    """Sum `values` along their first axis, for each label from 0 to `count` − 1."""
    shape = count, *values.shape[1:]
    if is_torch_array(values):
        return values.new_zeros(shape).index_add_(0, beside(labels, values), values)
    if isinstance(values, jax.Array):
        return jax.ops.segment_sum(values, labels, count)
    np.add.at(sums := np.zeros(shape, values.dtype), labels, values)
    return sums


def in_chunks(function: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
    """Apply a function of rows to a few at a time, so that those of a wide Y stay in cache."""
    first = arrays[0]
    step = max(1, (_CACHED if is_on_cpu(first) else _AT_ONCE) // math.prod(first.shape[1:]))
    if len(first) <= step or isinstance(first, jax.Array):
        return function(*arrays)
    starts = range(0, len(first), step)
    return library_of(first).concat([function(*(a[i : i + step] for a in arrays)) for i in starts])


def is_on_cpu(array: Tensor) -> bool:
    if is_torch_array(array):
        return array.device.type == "cpu"
    return not isinstance(array, jax.Array) or jax.default_backend() == "cpu"


def free_bytes_beside(array: Tensor) -> int:
    """Return the free memory of an array's device."""
    if is_on_cpu(array):
        return memory.free_bytes()
    if not is_torch_array(array):
        return memory.device_bytes(array.devices())
    torch, device = sys.modules["torch"], array.device
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    library = getattr(torch, device.type, None)
    if library is None or not hasattr(library, "mem_get_info"):
        return memory.free_bytes()
    cached = library.memory_reserved(device) - library.memory_allocated(device)
    return library.mem_get_info(device)[0] + cached


def share_gpu() -> None:
    """Keep JAX from taking three quarters of a GPU at its first array, unless told to."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch on a CPU or on MPS, and JAX, say so only in the message."""
    is_named = isinstance(error, RuntimeError) and any(s in str(error).lower() for s in _EXHAUSTED)
    return is_named or isinstance(error, MemoryError)


@contextlib.contextmanager
def _full_precision(array: Tensor) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if isinstance(array, jax.Array):
            stack.enter_context(jax.default_matmul_precision("highest"))
        elif is_torch_array(array):
            torch, kind = sys.modules["torch"], array.device.type
            products = (torch.backends.cuda if kind == "cuda" else torch.backends.mkldnn).matmul
            stack.callback(setattr, products, "fp32_precision", products.fp32_precision)
            products.fp32_precision = "ieee"
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
