"""GPT-2 in Flax, from its published safetensors. Modules are named as the file names them."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file

from rjax.models import Tap


def locate(source: str, name: str) -> Path:
    """A file of the model, from a folder or from the Hugging Face hub."""
    return Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))


class GPT2(nnx.Module):
    """Fresh weights are drawn as before GPT-2's training.

    For `capture`, `h.i` is the residual stream after block i, and `h.i.added` what the block adds.
    """

    def __init__(self, source: str, *, rngs: nnx.Rngs) -> None:
        sizes = json.loads(locate(source, "config.json").read_bytes())
        width, depth, draw = sizes["n_embd"], sizes["n_layer"], nnx.initializers.normal
        self.wte = nnx.Embed(sizes["vocab_size"], width, embedding_init=draw(0.02), rngs=rngs)
        self.wpe = nnx.Embed(sizes["n_positions"], width, embedding_init=draw(0.01), rngs=rngs)
        self.h = nnx.List(_Block(width, sizes["n_head"], depth, rngs) for _ in range(depth))
        self.ln_f = _norm(width, rngs)

    @classmethod
    def pretrained(cls, source: str) -> "GPT2":
        tensors = load_file(locate(source, "model.safetensors"))
        tensors = {name.removeprefix("transformer."): array for name, array in tensors.items()}
        graph, shapes = nnx.split(nnx.eval_shape(lambda: cls(source, rngs=nnx.Rngs(0))))

        def read(path: tuple, like: nnx.Variable) -> nnx.Variable:
            name = ".".join([*map(str, path[:-1]), "bias" if path[-1] == "bias" else "weight"])
            if name not in tensors or tensors[name].shape != like.shape:
                raise ValueError(f"{source} has no tensor {name} of shape {like.shape}")
            return like.replace(jnp.asarray(tensors[name], jnp.float32))

        return nnx.merge(graph, nnx.map_state(read, shapes))

    def __call__(self, tokens: Array) -> Array:
        """The last state, from which `logits` are read."""
        return self.finish(self.wte(tokens) + self.wpe.embedding[: tokens.shape[-1]], 0)

    def finish(self, stream: Array, first: int) -> Array:
        """The last state, from the residual stream before block `first`."""
        for block in self.h[first:]:
            stream = block(stream)
        return self.ln_f(stream)

    def logits(self, last: Array) -> Array:
        return self.wte.attend(last)


class _Block(nnx.Module):
    def __init__(self, width: int, heads: int, depth: int, rngs: nnx.Rngs) -> None:
        def dense(inputs: int, outputs: int, std: float = 0.02) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, kernel_init=nnx.initializers.normal(std), rngs=rngs)

        small = 0.02 / (2 * depth) ** 0.5
        self.heads, self.added = heads, Tap()
        self.ln_1, self.ln_2 = _norm(width, rngs), _norm(width, rngs)
        self.attn = nnx.Dict(c_attn=dense(width, 3 * width), c_proj=dense(width, width, small))
        self.mlp = nnx.Dict(c_fc=dense(width, 4 * width), c_proj=dense(4 * width, width, small))

    def __call__(self, stream: Array) -> Array:
        packed = self.attn["c_attn"](self.ln_1(stream))
        by_head = packed.reshape(*stream.shape[:-1], 3, self.heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(by_head, axis=-3), is_causal=True)
        attended = self.attn["c_proj"](mixed.reshape(stream.shape))
        hidden = jax.nn.gelu(self.mlp["c_fc"](self.ln_2(stream + attended)))
        return stream + self.added(attended + self.mlp["c_proj"](hidden))


def _norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
