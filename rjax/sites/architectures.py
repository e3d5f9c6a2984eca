"""The table of what a block's attention, heads and MLP are, where the general rule does not tell.

By that rule, a block is a module that holds an attention module. Its heads are equal parts of what
enters the attention's last matrix product. Its MLP is the child with a usual name for that, or else
its last product outside the attention.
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
