"""`capture`, `patch` and `edited`: read and replace a Flax or a PyTorch model's activations."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from rjax.sites.adapter import Edit, Module, adapter_for
from rjax.sites.inputs import Arguments
from rjax.sites.names import OUTPUT


def capture(
    model: Module,
    *inputs: Any,
    layers: Sequence[str] | None = None,
    variables: Mapping[str, Any] | None = None,
    replace: Mapping[str, Any] | None = None,
    eval_mode: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Run a model in evaluation mode and return its activations by name.

    The model is not changed. A name is the dotted path of a submodule, for its output; or of a
    value that the model sows as an intermediate; or "output", for what the model returns. A
    submodule that is itself called `output` is ".output". A name's ending stands for all that end
    so, and `*` for any text without a dot.

    A submodule that is called several times gives a tuple. Under a scan or a vmap it gives a
    stack, with the axes of the scans first. An index picks one call or step, as in "blocks.mlp[2]".
    In PyTorch, activations are tensors, head i of an attention module is "attn.heads.i", and a
    block's "mlp" is what that adds to the stream.

    Args:
        model: An NNX module, a Linen module or a PyTorch module.
        inputs: The model's positional arguments.
        layers: The names to return. None is all that there are.
        variables: For a Linen module, the result of `model.init`, unless it is bound to that.
        replace: As for `patch`.
        eval_mode: Whether to turn dropout off, use running statistics, and set flags such as
            `train` for evaluation. False runs the model as it stands, and so does passing it a
            flag for training, such as `train=True`.
        options: The model's keyword arguments.

    Returns:
        A dict from each whole name to its activation.

    Example:
        >>> import rjax
        >>> from flax import nnx
        >>> model = rjax.models.Transformer(3, 8, width=16, rngs=nnx.Rngs(0))
        >>> found = rjax.models.capture(model, [0, 2, 1], layers=["blocks.1.resid_post"])
        >>> found["blocks.1.resid_post"].shape
        (4, 16)
    """
    if isinstance(layers, str):
        raise ValueError(f"layers must be a list of names, such as [{layers!r}]")
    adapter = adapter_for(model, options, variables, eval_mode)
    return adapter.capture(Arguments(inputs, {}), layers, replace or {})


def patch(
    model: Module,
    *inputs: Any,
    replace: Mapping[str, Any],
    variables: Mapping[str, Any] | None = None,
    eval_mode: bool = True,
    **options: Any,
) -> Any:
    """Run a model in evaluation mode, with the outputs of some submodules replaced.

    Args:
        model, inputs, variables, eval_mode, options: As for `capture`.
        replace: Maps a name to an array that broadcasts to what `capture` gives, or to a function
            from the activation of one call or step to a new one. Gradients reach both. A tuple
            has one of them for each call, or each step of a scan, and None leaves one as it is.

    Returns:
        The model's output.

    Example:
        >>> import numpy as np, rjax
        >>> from flax import nnx
        >>> model = rjax.models.MLP(3, 2, widths=[6], rngs=nnx.Rngs(0))
        >>> print(rjax.models.patch(model, np.ones(3), replace={"hidden.0": 0}))  # only the bias
        [0. 0.]
    """
    given = {"variables": variables, "replace": replace, "eval_mode": eval_mode}
    return capture(model, *inputs, layers=[OUTPUT], **given, **options)[OUTPUT]


def edited(
    model: Module, edits: Mapping[str, Edit], *, example: Any = None
) -> AbstractContextManager:
    """Apply edits to some layers in every call of a model, as in each step of its `generate`.

    The model's mode, its cache and its other methods work as they do without edits.

    Args:
        model: As for `capture`.
        edits: Maps names or patterns to functions from a layer's state to a new one, such as a
            direction's `erase` or `set(value)`. They see the positions of one call at a time.
        example: For a PyTorch model that is not from Transformers, inputs as for `trace`, on which
            to find its heads, its MLPs and its single calls.

    Returns:
        A context that gives the edited model. In PyTorch that is the model itself, until the
        context ends. In NNX it is a copy. In Linen it has `apply`, and if bound is callable.

    Example:
        >>> import numpy as np, rjax
        >>> from flax import nnx
        >>> model = rjax.models.MLP(3, 2, widths=[6], rngs=nnx.Rngs(0))
        >>> with rjax.models.edited(model, {"hidden.0": lambda h: 0 * h}) as silenced:
        ...     print(silenced(np.ones(3)))
        [0. 0.]
    """
    if not isinstance(edits, Mapping) or not all(map(callable, edits.values())):
        raise ValueError(
            "edits must be a dict from the names of layers to functions of their state"
        )
    return adapter_for(model, {}).edited(edits, example)
