"""Control over what JAX's transformations do."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")


def run_if(needed: Array, compute: Callable[..., T], *operands: Any, otherwise: T) -> T:
    """`compute(*operands)` if needed. Not differentiable.

    Under `vmap`, `lax.cond` always runs both branches. This loop of at most one turn is skipped
    unless some member of the batch needs it.
    """

    def turn(state: tuple[Array, T]) -> tuple[Array, T]:
        # The barrier keeps XLA from hoisting the work out of the loop.
        flag, inputs = lax.optimization_barrier((state[0], operands))
        return jnp.zeros_like(flag), compute(*inputs)

    return lax.while_loop(lambda state: state[0], turn, (needed, otherwise))[1]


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
    if valid is True:  # a check on concrete values, which has passed
        return tree

    def spoil(leaf: Array) -> Array:
        leaf = jnp.asarray(leaf)
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return leaf * jnp.where(valid, 1, jnp.nan).astype(leaf.dtype)

    return jax.tree.map(spoil, tree)


@jax.custom_jvp
def nan_gradient_unless(valid: Array | bool, value: Array) -> Array:
    """`value` itself, uncopied. Masks further on cannot turn its gradient back into zeros."""
    return value


@nan_gradient_unless.defjvp
def _nan_gradient_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return primals[1], nan_unless(primals[0], tangents[1])


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
