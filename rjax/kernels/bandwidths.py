"""Changing the bandwidths inside a kernel of any build."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Polynomial
from rjax.kernels.radial import Decaying

K = TypeVar("K", bound=BaseKernel)


def has_bandwidth(kernel: BaseKernel) -> bool:
    return bool(_parts(kernel, Decaying))


def widened(kernel: K, factor: ArrayLike) -> K:
    """With every bandwidth multiplied by `factor`."""

    def widen(part: Any) -> dict[str, Any]:
        name = "scale" if part.bandwidth is None else "bandwidth"  # once fitted, scale is unused
        return {name: getattr(part, name) * factor}

    return _change(kernel, Decaying, widen)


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


def _change(kernel: K, kind: type, changes: Callable[..., dict[str, Any]]) -> K:
    return jax.tree.map(
        lambda node: dataclasses.replace(node, **changes(node)) if isinstance(node, kind) else node,
        kernel,
        is_leaf=lambda node: isinstance(node, kind),
    )
