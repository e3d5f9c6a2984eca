"""The wiring of `rjax.models.Transformer`. Its own modules do the work, each kind compiled once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from rjax.numerics.backend import viewed_on_host
from rjax.numerics.devices import Tensor
from rjax.sites.architectures import no_circuit
from rjax.sites.inputs import Batch
from rjax.sites.names import HEADS
from rjax.sites.outputs import Readout
from rjax.sites.wiring import (
    Attention,
    Linear,
    Norm,
    Stage,
    Wiring,
    by_head,
    side_by_side,
    stages_of,
)


def is_wired(model: object) -> bool:
    """Return whether it is rjax's transformer, which lies above this package, or a subclass."""
    return any(base.__module__ == "rjax.models.transformer" for base in type(model).__mro__)


def wiring_of(model: Any, embedded: Callable[..., Array], y: Callable[..., Array]) -> Wiring:
    """`embedded` reads a layer on a batch, and `y` runs one with some layers replaced."""
    if not is_wired(model):
        raise no_circuit(
            model, "of Flax models, rjax knows the wiring of its own transformer alone"
        )
    stages, modules = [], []
    for number, block in enumerate(model.blocks):
        attention, mlp = block.attention, f"blocks.{number}.mlp"
        heads = [f"blocks.{number}.attention{HEADS}{head}" for head in range(len(attention.heads))]
        *reads, out = map(_linear, (attention.query, attention.key, attention.value, attention.out))
        norm = attention.norm and Norm.of(attention.norm, len(out.bias))
        stages.append((Attention.of(heads, norm, reads, out), Stage([mlp], [mlp])))
        modules += nnx.split(attention), nnx.split(block.mlp)
    return Wiring(stages_of(stages), True, functools.partial(_Parts, modules, embedded, y))


def _linear(layer: nnx.Linear) -> Linear:
    weights = viewed_on_host(layer.kernel[...]).T
    return Linear(
        weights, 0 * weights[:, 0] if layer.bias is None else viewed_on_host(layer.bias[...])
    )


class _Parts:
    def __init__(
        self,
        modules: Sequence[tuple[Any, Any]],
        embedded: Callable[..., Array],
        y: Callable[..., Array],
        batch: Batch,
        readout: Readout,
    ) -> None:
        self._modules, self._y = modules, functools.partial(y, batch, readout)
        self.embedded = viewed_on_host(embedded(batch, "blocks.0.resid_pre"))

    def outputs(self, stage: int, read: Tensor) -> Tensor:
        return viewed_on_host(_outputs(*self._modules[stage - 1], read))

    def y(self, stream: Tensor) -> Tensor:
        return viewed_on_host(self._y({f"blocks.{len(self._modules) // 2 - 1}.resid_post": stream}))


@functools.partial(jax.jit, static_argnums=0)
def _outputs(graph: Any, state: Any, read: Array) -> Array:
    module = nnx.merge(graph, state)
    if len(read) == 1:
        return module(read)
    return by_head(module.attend(*map(side_by_side, jnp.split(read, 3))), len(read) // 3)
