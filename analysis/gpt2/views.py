"""What is read from GPT-2: the views to route, and the observables after an ablation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

import rjax
from analysis.gpt2.model import GPT2
from analysis.study import Results

OBSERVABLES = ("logits", "entropy", "token")
_ROWS_OF_LOGITS = 1024


class Observer(nnx.Module):
    """A model, and the observables of its last state.

    "logits" has only the model's width, but the inner products of the full logits less their mean,
    so a linear kernel cannot tell the two apart. "token" is one of those logits.
    """

    def __init__(self, model: GPT2, token: int) -> None:
        table = model.wte.embedding[...]
        centered = table - table.mean(0)
        self.model, self.token = model, centered[token]
        self.isometry = jnp.linalg.cholesky(jnp.matmul(centered.T, centered, precision="highest"))

    def __call__(self, last: Array, name: str) -> Array:
        if name == "entropy":
            return lax.map(self._entropy, last, batch_size=_ROWS_OF_LOGITS)
        return last @ (self.isometry if name == "logits" else self.token)

    def _entropy(self, last: Array) -> Array:
        logits = self.model.logits(last)
        logits -= logits.max()
        odds = jnp.exp(logits)
        return jnp.log(odds.sum()) - (odds * logits).sum() / odds.sum()


class Views(NamedTuple):
    """A row for each token. `x` is its embedding, and `positions` are one-hot."""

    x: Array
    hs: dict[str, Array]
    ys: dict[str, Array]
    positions: Array
    sequences: Array


@nnx.jit(static_argnums=2)
def read_views(observer: Observer, tokens: Array, layers: tuple[str, ...]) -> Views:
    """`layers` must include the embedding, "wte"."""
    found = rjax.models.capture(observer.model, tokens, layers=[*layers, "output"])
    rows = jax.tree.map(_rows, found)
    ys = {name: observer(rows["output"], name) for name in OBSERVABLES}
    return Views(rows["wte"], {name: rows[name] for name in layers}, ys, *_places(tokens))


@nnx.jit(static_argnums=(4, 5, 6))
def ablate(
    observer: Observer,
    routing: rjax.Routing,
    tokens: Array,
    key: Array,
    block: int,
    name: str,
    draws: int,
) -> Results:
    """The share of an observable's variance lost with its decoder modes, or random directions."""
    (stream,) = rjax.models.capture(observer.model, tokens, layers=[f"h.{block}"]).values()

    def downstream(rows: Array) -> Array:
        patched = stream.at[:, 1:].set(rows.reshape(stream[:, 1:].shape))
        return observer(_rows(observer.model.finish(patched, block + 1)), name)

    found = rjax.calculus.ablate(
        routing,
        _rows(stream),
        downstream,
        decoder=list(range(len(routing.tau))),
        draws=draws,
        covariates=_places(tokens)[0],
        key=key,
    )
    lost = {"modes": found.modes, "isotropic": found.isotropic, "whitened": found.whitened}
    return {kind: 1 - left.mean() for kind, left in lost.items()} | {"moved": found.moved}


def _rows(values: Array) -> Array:
    """The first position is left out: its activations are tens of times as large as the rest."""
    return values[:, 1:].reshape(-1, values.shape[-1])


def _places(tokens: Array) -> tuple[Array, Array]:
    count, length = tokens[:, 1:].shape
    return jnp.tile(jnp.eye(length), (count, 1)), jnp.repeat(jnp.arange(count), length)
