"""What derivatives may see: stopped gradients, rules of first order, and NaN for bad values."""

from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rjax.numerics.backend import on_host, xp

T = TypeVar("T")


def stop_gradient(tree: T) -> T:
    return tree if on_host() else lax.stop_gradient(tree)


class CustomJVP(jax.custom_jvp):
    """`jax.custom_jvp`, which the host has no use for."""

    def __call__(self, *args: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.fun(*args) if on_host() else super().__call__(*args)


def first_order_only(tree: T) -> T:
    """Pass the inputs of a derivative rule through this: differentiating the rule then raises."""
    return jax.tree.map(_undifferentiable.bind, tree)


def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError("rjax gives first derivatives only; second derivatives are refused")


# A primitive, because reverse mode strips `custom_jvp` rules from the body of a `scan`.
_undifferentiable = Primitive("rjax_first_order_only")
_undifferentiable.def_impl(lambda value: value)
_undifferentiable.def_abstract_eval(lambda value: value)
mlir.register_lowering(_undifferentiable, lambda context, value: [value])
batching.defvectorized(_undifferentiable)
ad.primitive_jvps[_undifferentiable] = _refuse


def nan_unless(valid: Array | bool, tree: T) -> T:
    """Turn every float in `tree`, and its gradient, into NaN unless `valid`."""
    if valid is True or (on_host() and np.all(valid)):
        return tree
    factor = xp.where(valid, 1, np.nan)

    def spoil(leaf: Array) -> Array:
        leaf = xp.asarray(leaf)
        return leaf * factor.astype(leaf.dtype) if is_float(leaf) else leaf

    return jax.tree.map(spoil, tree)


def nan_gradient_unless(valid: Array | bool, tree: T) -> T:
    """`tree` itself, uncopied. Masks further on cannot turn its gradient back into zeros."""
    if valid is True:
        return tree
    return jax.tree.map(lambda leaf: _guard(valid, leaf) if is_float(leaf) else leaf, tree)


@CustomJVP
def _guard(valid: Array | bool, value: Array) -> Array:
    return value


@_guard.defjvp
def _guard_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return primals[1], nan_unless(primals[0], tangents[1])


def is_float(array: Array | np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
