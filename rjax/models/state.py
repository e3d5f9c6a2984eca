"""A model and its optimiser as plain arrays, with a leading axis of seeds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

Build = Callable[[nnx.Rngs], Any]


class State(NamedTuple):
    """A training state. `other` has what is not trained, such as batch statistics and keys."""

    params: Any
    other: Any
    optimizer: Any = None


def split(model: nnx.Module) -> tuple[Any, State]:
    if not isinstance(model, nnx.Module):
        raise ValueError(f"build must give a Flax NNX module, not a {type(model).__name__}")
    graph, params, other = nnx.split(model, nnx.Param, ...)
    return graph, State(nnx.to_pure_dict(params), nnx.to_pure_dict(other))


def updated(other: Any, model: nnx.Module) -> Any:
    """The model's present values of `other`, without the intermediates that it has sown since."""
    present = dict(jax.tree.leaves_with_path(split(model)[1].other))
    return jax.tree.map_with_path(lambda path, _: present[path], other)


def merge(graph: Any, state: State) -> Any:
    return nnx.merge(graph, state.params, state.other)


def initial(build: Build, seeds: Sequence[int]) -> tuple[Any, State]:
    if isinstance(build, nnx.Module):
        raise ValueError("build must be a function from nnx.Rngs to a model: lambda rngs: ...")
    graphs, states = zip(*(split(build(nnx.Rngs(seed))) for seed in seeds), strict=True)
    return graphs[0], jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)


def to_arrays(state: State) -> dict[str, np.ndarray]:
    """Flatten the state to arrays by dotted path. These names are the format of a checkpoint."""
    return {
        _name(path): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def from_arrays(arrays: Mapping[str, np.ndarray], like: State) -> State:
    wanted = to_arrays(like)
    stored = [n for n in arrays if like.optimizer is not None or not n.startswith("optimizer")]
    for name in (*wanted, *stored):
        if (saved := _describe(arrays.get(name))) != (built := _describe(wanted.get(name))):
            raise ValueError(
                f"the checkpoint is of another model or optimiser: its {name} is {saved}, "
                f"and here it is {built}"
            )

    def restore(path: tuple, leaf: Any) -> Any:
        array = jnp.asarray(arrays[_name(path)])
        if _is_key(leaf):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        return array

    return jax.tree.map_with_path(restore, like)


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _describe(array: np.ndarray | None) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"
