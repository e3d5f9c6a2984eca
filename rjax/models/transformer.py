"""A causal transformer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.inputs.arguments import require_count
from rjax.models.layers import Activation, Hidden, Tap, TokenEmbedding

_Dense = Callable[[int, int], nnx.Linear]


class Transformer(nnx.Module):
    """A causal transformer with learned positions. Weights are drawn with deviation 1/√`width`.

    With `bos`, the model puts its own token in front, so n tokens give n + 1 positions, and
    position t has read t tokens: the same rows as a process's beliefs.

    For `capture`, block i has `blocks.i.resid_pre`, `.attention.heads.j`, `.attention`,
    `.resid_mid`, `.mlp.hidden`, `.mlp` and `.resid_post`; the output is `logits`.

    Args:
        symbols: The size of the vocabulary, BOS aside.
        context: The most tokens that it reads, BOS aside.
        depth: The number of blocks.
        heads: The number of attention heads, which must divide `width`.
        width: The size of the residual stream.
        mlp_width: The hidden units of each MLP. None is 4 × `width`.
        layer_norm: Normalise the input of each attention and MLP, and of the logits.
        bias: Whether the linear maps and the norms have biases.
        bos: Whether the model puts its own token in front.
        activation: The nonlinearity of each MLP.
        rngs: Draws the initial weights.

    Example:
        >>> import rjax
        >>> from flax import nnx
        >>> model = rjax.models.Transformer(3, 3, depth=1, width=4, mlp_width=4, rngs=nnx.Rngs(0))
        >>> model([0, 2, 1]).shape, model.hidden_layers
        ((4, 3), ['blocks.0.resid_pre', 'blocks.0.resid_mid', 'blocks.0.resid_post'])
    """

    def __init__(
        self,
        symbols: int,
        context: int,
        *,
        depth: int = 2,
        heads: int = 1,
        width: int = 64,
        mlp_width: int | None = None,
        layer_norm: bool = True,
        bias: bool = True,
        bos: bool = True,
        activation: Activation = jax.nn.relu,
        rngs: nnx.Rngs,
    ) -> None:
        self.context = require_count("context", context)
        if require_count("width", width) % require_count("heads", heads):
            raise ValueError(f"width {width} must be a multiple of heads, {heads}")
        inner = require_count("mlp_width", 4 * width if mlp_width is None else mlp_width)
        std = width**-0.5

        def dense(inputs: int, outputs: int) -> nnx.Linear:
            draw = nnx.initializers.normal(std)
            return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=draw, rngs=rngs)

        def norm() -> nnx.LayerNorm | None:
            return nnx.LayerNorm(width, use_bias=bias, rngs=rngs) if layer_norm else None

        self.embed = TokenEmbedding(symbols, width, bos=bos, std=std, rngs=rngs)
        self.positions = nnx.Param(std * rngs.params.normal((context + bos, width)))
        self.blocks = nnx.List(
            _Block(
                _Attention(dense, width, heads, norm()),
                _FeedForward(dense, width, inner, activation, norm()),
            )
            for _ in range(require_count("depth", depth))
        )
        self.norm = norm()
        self.logits = dense(width, symbols)

    @property
    def hidden_layers(self) -> list[str]:
        """The names of the residual stream for `capture`, in order."""
        ends = ("resid_mid", "resid_post")
        inner = [f"blocks.{i}.{end}" for i in range(len(self.blocks)) for end in ends]
        return ["blocks.0.resid_pre", *inner]

    def __call__(
        self, tokens: ArrayLike, *, last_only: bool = False
    ) -> Float[Array, "... positions symbols"]:
        """Compute next-token logits.

        Args:
            tokens: (..., length), with a length of at most `context`.
            last_only: Whether the last block computes only the last position.

        Returns:
            Logits at each position, with one more in front if `bos`; or at the last alone.
        """
        stream = self.embed(tokens)
        if (count := stream.shape[-2] - self.embed.bos) > self.context:
            raise ValueError(f"tokens has {count} positions, but the context is {self.context}")
        stream = stream + self.positions[: stream.shape[-2]]
        for number, block in enumerate(self.blocks, 1):
            stream = block(stream, last_only and number == len(self.blocks))
        return self.logits(_normed(self.norm, stream))


class _Attention(nnx.Module):
    def __init__(self, dense: _Dense, width: int, heads: int, norm: nnx.LayerNorm | None) -> None:
        self.heads, self.norm, self.pattern = nnx.List(Tap() for _ in range(heads)), norm, Tap()
        self.query, self.key, self.value, self.out = (dense(width, width) for _ in range(4))

    def __call__(self, stream: Array, first: int) -> Array:
        """Return attention's output at the positions from `first` on."""
        stream = _normed(self.norm, stream)
        if first == -1 and len(self.heads) == 1:
            return self._for_one_query(stream)
        read = self.query(stream[..., first:, :]), self.key(stream), self.value(stream)
        return self.out(self.attend(*read))

    def attend(self, *read: Array) -> Array:
        """Return all heads side by side, from the keys and values and the last queries."""
        queries, keys, values = (
            each.reshape(*each.shape[:-1], len(self.heads), each.shape[-1] // len(self.heads))
            for each in read
        )
        scores = jnp.einsum("...qhd,...khd->...hqk", queries, keys) * keys.shape[-1] ** -0.5
        earlier = jnp.tri(keys.shape[-3], dtype=bool)[keys.shape[-3] - queries.shape[-3] :]
        pattern = self.pattern(jax.nn.softmax(jnp.where(earlier, scores, -jnp.inf)))
        mixed = jnp.einsum("...hqk,...khd->...qhd", pattern, values)
        return jnp.concatenate([tap(mixed[..., n, :]) for n, tap in enumerate(self.heads)], -1)

    def _for_one_query(self, stream: Array) -> Array:
        """Attend from the last position with one head, applying the key and value maps once."""
        sought = self.query(stream[..., -1:, :]) @ self.key.kernel[...].T  # the key's bias cancels
        scores = (sought * stream).sum(-1) * stream.shape[-1] ** -0.5
        pattern = self.pattern(jax.nn.softmax(scores)[..., None, None, :])
        mixed = (pattern[..., 0, 0, :, None] * stream).sum(-2, keepdims=True)
        return self.out(self.heads[0](self.value(mixed)))


class _FeedForward(nnx.Module):
    def __init__(
        self,
        dense: _Dense,
        width: int,
        inner: int,
        activation: Activation,
        norm: nnx.LayerNorm | None,
    ) -> None:
        self.norm = norm
        self.hidden, self.out = Hidden(dense(width, inner), activation), dense(inner, width)

    def __call__(self, stream: Array) -> Array:
        return self.out(self.hidden(_normed(self.norm, stream)))


class _Block(nnx.Module):
    def __init__(self, attention: _Attention, mlp: _FeedForward) -> None:
        self.attention, self.mlp = attention, mlp
        self.resid_pre, self.resid_mid, self.resid_post = Tap(), Tap(), Tap()

    def __call__(self, stream: Array, last_only: bool) -> Array:
        stream, first = self.resid_pre(stream), -1 if last_only else 0
        stream = self.resid_mid(stream[..., first:, :] + self.attention(stream, first))
        return self.resid_post(stream + self.mlp(stream))


def _normed(norm: nnx.LayerNorm | None, stream: Array) -> Array:
    return stream if norm is None else norm(stream)
