"""The table of what a block's attention, heads and MLP are, where the general rule does not tell.

By that rule, a block is a module that holds an attention module. Its heads are equal parts of what
enters the attention's last matrix product. Its MLP is the child with a usual name for that, or else
its last product outside the attention.

A circuit also needs to know how a block's parts meet its stream. No rule tells that, so there is a
table of `FAMILIES`.
"""

import re
from typing import NamedTuple

from rjax.inputs.arguments import require_count

ATTENTION = re.compile(r"(attention|attn)$", re.IGNORECASE)  # how the name of its class ends
MLP_NAMES = "mlp", "ffn", "ff", "feed_forward", "block_sparse_moe"
HEAD_COUNTS = "num_heads", "n_heads", "num_attention_heads", "n_head"
HEAD_WIDTHS = "head_dim", "v_head_dim", "head_size", "attention_head_size", "key_value_proj_dim"


class Block(NamedTuple):
    """The parts of one kind of block, as paths within it. None follows the general rule."""

    attention: str | None = None
    projection: str | None = None
    heads: int | None = None
    mlp: str | None = None


# By the name of the block's class.
BLOCKS: dict[str, Block] = {}


class Family(NamedTuple):
    """How the blocks of some architectures meet their stream, as paths within a block.

    Attributes:
        reads: The layers that make queries, keys and values, or one that makes all three.
        mlp: The modules that lead from the stream to the MLP's output, in turn.
        norm: The norm before the attention.
        write_norms, stream_norms: For the attention and the MLP, the norm of what each adds, and
            that of the stream afterwards.
        interleaved: Whether one layer of `reads` gives each head's three side by side.
    """

    reads: tuple[str, ...]
    mlp: tuple[str, ...]
    norm: str = ""
    write_norms: tuple[str, str] = ("", "")
    stream_norms: tuple[str, str] = ("", "")
    interleaved: bool = False

    @property
    def paths(self) -> list[str]:
        norms = self.norm, *self.write_norms, *self.stream_norms
        return [*self.reads, *self.mlp, *filter(None, norms)]


_LLAMA_READS = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
# A model is of the first family whose paths its blocks have. That is then checked on a batch.
FAMILIES = {
    "GPT-2": Family(("attn.c_attn",), ("ln_2", "mlp"), "ln_1"),
    "GPT-NeoX": Family(
        ("attention.query_key_value",),
        ("post_attention_layernorm", "mlp"),
        "input_layernorm",
        interleaved=True,
    ),
    "Gemma 2": Family(
        _LLAMA_READS,
        ("pre_feedforward_layernorm", "mlp"),
        "input_layernorm",
        write_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    ),
    "Llama": Family(_LLAMA_READS, ("post_attention_layernorm", "mlp"), "input_layernorm"),
    "BERT": Family(
        ("attention.self.query", "attention.self.key", "attention.self.value"),
        ("intermediate", "output.dense"),
        stream_norms=("attention.output.LayerNorm", "output.LayerNorm"),
    ),
    "DistilBERT": Family(
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        ("ffn",),
        stream_norms=("sa_layer_norm", "output_layer_norm"),
    ),
}


def no_circuit(model: object, cause: str) -> ValueError:
    return ValueError(
        f"there is no circuit for {type(model).__name__}: {cause}. Circuits take models that are "
        f"built like {', '.join(FAMILIES)} or rjax.models.Transformer; for the layers and heads of "
        "any other, use contrast"
    )


def describe_block(
    block: type | str,
    *,
    attention: str | None = None,
    projection: str | None = None,
    heads: int | None = None,
    mlp: str | None = None,
) -> None:
    """Say what the parts of a PyTorch block of your own are, so that its heads and MLP have names.

    They are checked on a batch, like those that rjax finds by itself.

    Args:
        block: Its class, or the name of that.
        attention: The path of its attention module, within the block.
        projection: That of the linear layer which takes all heads side by side.
        heads: Their number.
        mlp: That of the module whose output the block adds to its stream after the attention.

    Returns:
        Nothing. From then on the names "ATTENTION.heads.0" and "mlp" work in each such block.

    Example:
        >>> import rjax
        >>> rjax.models.describe_block("MyOwnBlock", attention="mix", projection="mix.out", heads=4)
    """
    if heads is not None:
        require_count("heads", heads)
    name = block if isinstance(block, str) else block.__name__
    BLOCKS[name] = Block(attention, projection, heads, mlp)
