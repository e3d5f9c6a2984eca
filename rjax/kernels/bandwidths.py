"""Changing the bandwidths inside a kernel of any build."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from rjax.kernels.base import BaseKernel, Sum
from rjax.kernels.dot import Polynomial
from rjax.kernels.labels import Hamming
from rjax.kernels.radial import Decaying, Radial, Sinusoids
from rjax.kernels.rescaled import Affine

K = TypeVar("K", bound=BaseKernel)
T = TypeVar("T")


def has_bandwidth(kernel: BaseKernel) -> bool:
    return bool(_parts(kernel, Decaying))


def widened(kernel: T, factor: ArrayLike) -> T:
    """A kernel, or what holds one, with every bandwidth multiplied by `factor`."""

    def widen(part: Any) -> dict[str, Any]:
        name = "scale" if part.bandwidth is None else "bandwidth"  # once fitted, scale is unused
        return {name: getattr(part, name) * factor}

    return _change(kernel, Decaying | Sinusoids, widen)


def gram_by_scale(
    kernel: BaseKernel, a: Array, b: Array, dtype: np.dtype, narrowest: Array
) -> Callable[[Array], Array]:
    """From a scale to the reduced Gram matrix of the widened kernel, with distances taken once."""
    if isinstance(kernel, Affine):
        a, b = kernel.apply(a, dtype), kernel.apply(b, dtype)
        return gram_by_scale(kernel.kernel, a, b, dtype, narrowest)
    if isinstance(kernel, Sum):
        terms = [gram_by_scale(k, a, b, dtype, narrowest) for k in (kernel.first, kernel.second)]
        return lambda scale: terms[0](scale) + terms[1](scale)
    if isinstance(kernel, Radial):
        narrowest = jnp.where(narrowest > 0, lax.stop_gradient(narrowest), 0)
        squared = kernel.squared_bandwidths(a, b, dtype, narrowest)
        return lambda scale: kernel.profile(squared * scale**-2, reduced=True)
    if isinstance(kernel, Hamming):
        exponent = kernel.exponent(a, b, dtype)
        return lambda scale: jnp.expm1(exponent / scale)
    gram = kernel.gram(a, b, dtype, reduced=True)
    return lambda scale: gram


def on_one_scale(kernels: Sequence[K]) -> list[K]:
    """Fitted kernels of one build, each with the geometric mean of their bandwidths and lengths."""
    shared = list(kernels)
    for kind, name in ((Decaying, "bandwidth"), (Polynomial, "length")):
        values = jnp.array([[getattr(part, name) for part in _parts(k, kind)] for k in kernels])
        means = jnp.exp(jnp.log(values).mean(0))
        for place, kernel in enumerate(shared):
            rest = iter(means)
            shared[place] = _change(
                kernel, kind, lambda _, rest=rest, name=name: {name: next(rest)}
            )
    return shared


def _parts(kernel: BaseKernel, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(kernel, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _change(kernel: T, kind: Any, changes: Callable[..., dict[str, Any]]) -> T:
    return jax.tree.map(
        lambda node: dataclasses.replace(node, **changes(node)) if isinstance(node, kind) else node,
        kernel,
        is_leaf=lambda node: isinstance(node, kind),
    )
