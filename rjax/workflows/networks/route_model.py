"""`route_model`: routing past → layer → future for a network on sequences from a process."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rjax.inputs.arguments import checked_key, require_count
from rjax.kernels.dot import Linear
from rjax.mechanics.windows import window_kernel
from rjax.models import Run
from rjax.numerics.backend import is_traced
from rjax.processes import Process
from rjax.routing.options import KernelOption
from rjax.stats.evaluate import validate
from rjax.stats.evidence import Validation
from rjax.workflows.networks.sequences import (
    activations_by_position,
    checked_mask,
    require_process,
    sample_batch,
    sequence_length,
)

Mask = ArrayLike | Callable[[Array], ArrayLike]


class Views(NamedTuple):
    """Aligned rows, one for each position that has a whole past and a whole future.

    `hidden` has read `positions` tokens, of which `past` are the last; `future` comes next.
    `groups` is the row's sequence in `tokens`.
    """

    past: Int[Array, "n past"]
    hidden: Float[Array, "n width"]
    future: Int[Array, "n future"]
    groups: np.ndarray
    positions: np.ndarray
    tokens: Int[Array, "sequences length"]


def model_views(
    model: Any,
    process: Process,
    layer: str,
    *,
    past: int = 4,
    future: int = 2,
    sequences: int = 1024,
    length: int | None = None,
    mask: Mask | None = None,
    variables: Any = None,
    eval_mode: bool = True,
    key: Array | None = None,
) -> Views:
    """Draw sequences, run the model on them, and line up one layer with the tokens around it.

    Args:
        model: A causal model, with or without a BOS position: NNX, or Linen with `variables`.
            A `models.Run` stands for its last model. It runs in evaluation mode.
        process: The source of the sequences.
        layer: A name for `models.capture`.
        past, future: The lengths of the two windows.
        sequences: How many to draw.
        length: The tokens in each sequence, futures included. None is what a run was trained on,
            or a `Transformer`'s context plus one, or else 24.
        mask: True at real tokens: a (sequences, length) array, or a function from the tokens to
            one. A row is left out if its past or its future holds any other token.
        variables: For a Linen module, the result of `model.init`.
        eval_mode: As for `models.capture`: False runs the model in the mode that it is in.
        key: Draws the sequences. None is a fixed key.

    Returns:
        `Views`: aligned rows of `past`, `hidden` and `future`, and each row's sequence in `groups`.

    Example:
        >>> import rjax
        >>> from flax import nnx
        >>> model, p = rjax.models.GRU(3, width=16, rngs=nnx.Rngs(0)), rjax.processes.mess3()
        >>> views = rjax.model_views(model, p, "hidden.0", past=1, future=1, sequences=64, length=8)
        >>> print(views.past.shape, views.hidden.shape, views.positions[:8])
        (448, 1) (448, 16) [1 2 3 4 5 6 7 1]
    """
    require_process(process)
    if not isinstance(layer, str):
        raise ValueError(f"layer must be one name, not {layer!r}")
    length = sequence_length(model, length)
    model = model.model if isinstance(model, Run) else model
    if require_count("past", past) + require_count("future", future) > length:
        raise ValueError(f"past {past} and future {future} do not fit in the length {length}")
    tokens = sample_batch(process, checked_key(key), require_count("sequences", sequences), length)

    read = np.arange(past, length - future + 1)
    groups, rows = np.nonzero(
        _whole_windows(mask, tokens, read[:, None] + np.arange(-past, future))
    )
    seen = tokens[:, : read[-1]]
    hidden = activations_by_position(model, seen, [layer], variables, eval_mode=eval_mode)[layer]
    lined_up = _line_up(tokens, hidden, groups, read[rows], past, future)
    return Views(*lined_up, groups=groups, positions=read[rows], tokens=tokens)


def _whole_windows(mask: Mask | None, tokens: Array, windows: np.ndarray) -> np.ndarray:
    """Return (sequences, windows): whether every token at a window's places is real."""
    if mask is None:
        return np.ones((len(tokens), len(windows)), bool)
    real = checked_mask(mask(tokens) if callable(mask) else mask, tokens.shape)
    if is_traced(real):
        raise ValueError("mask sets the number of rows, so under jit it must be a NumPy array")
    if not (whole := np.asarray(real)[:, windows].all(-1)).any():
        raise ValueError(
            f"mask leaves no {windows.shape[1]} real tokens in a row for past + future"
        )
    return np.asarray(whole)


@jax.jit(static_argnames=("past", "future"))
def _line_up(
    tokens: Array, hidden: Array, groups: Array, positions: Array, past: int, future: int
) -> tuple[Array, Array, Array]:
    windows = tokens[groups[:, None], positions[:, None] + np.arange(-past, future)]
    # Counted from the end, which has read all but the last future, with or without a BOS position.
    from_end = tokens.shape[1] - future - positions
    return windows[:, :past], hidden[groups, hidden.shape[1] - 1 - from_end], windows[:, past:]


def route_model(
    model: Any,
    process: Process,
    layer: str,
    *,
    past: int = 4,
    future: int = 2,
    sequences: int = 1024,
    length: int | None = None,
    mask: Mask | None = None,
    variables: Any = None,
    eval_mode: bool = True,
    kernel: KernelOption | None = None,
    key: Array | None = None,
    **options: Any,
) -> Validation:
    """Route past tokens through one layer of a network to future tokens, and test the modes.

    It calls `validate` on the rows of `model_views`, with the sequences as groups.

    Args:
        model, process, layer, past, future, sequences, length: As for `model_views`.
        mask, variables, eval_mode: As for `model_views`.
        kernel: As for `route`. None is linear on the layer, and `Delta` on each window, or
            `Hamming` if it has over 1,024 possible words.
        key: Chooses the sequences, and all that `validate` draws. None is a fixed key.
        options: Passed to `validate`, such as `k` and `ridge`.

    Returns:
        A `Validation`: the held-out correlations and p-values, and the `routing` that they test.

    Example:
        >>> import rjax
        >>> from flax import nnx
        >>> model, p = rjax.models.GRU(3, width=16, rngs=nnx.Rngs(0)), rjax.processes.mess3()
        >>> v = rjax.route_model(model, p, "hidden.0", past=1, future=1, sequences=64, length=8)
        >>> print(v.p_encoder[0] < 0.05, v.p_decoder[0] < 0.05)  # untrained, it holds the past
        True True
    """
    sample_key, key = jax.random.split(checked_key(key))
    views = model_views(
        model,
        process,
        layer,
        past=past,
        future=future,
        sequences=sequences,
        length=length,
        mask=mask,
        variables=variables,
        eval_mode=eval_mode,
        key=sample_key,
    )
    return route_views(views, process.symbols, kernel=kernel, key=key, **options)


def route_views(
    views: Views, symbols: int, *, kernel: KernelOption | None = None, **options: Any
) -> Validation:
    if kernel is None:
        ends = [window_kernel(symbols, window.shape[1]) for window in (views.past, views.future)]
        kernel = ends[0], Linear(), ends[1]
    return validate(*views[:3], groups=views.groups, kernel=kernel, **options)
