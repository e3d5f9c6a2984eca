"""A model's activations, batch by batch."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from rjax.inputs.batches import Arrays, as_given, in_numpy, length, select, view_name, weights_of
from rjax.numerics.backend import is_traced
from rjax.sites.adapter import Module, adapter_for
from rjax.sites.names import matches_of
from rjax.workflows.networks.sequences import checked_mask

Source = str | Callable[..., Any]
Sources = Sequence[str] | Mapping[Any, Source]

_PICK = "one call, one step of a scan or one part of a tuple is 'name[i]'"


def model_batches(
    model: Module,
    inputs: Iterable[Any],
    *,
    x: Source,
    h: Source | Sources,
    y: Source | Sources,
    weights: Source | None = None,
    mask: Source | None = None,
    variables: Any = None,
    eval_mode: bool = True,
    **options: Any,
) -> "ModelBatches":
    """Run a model on each of `inputs`, to give batches for `route_stream` and `stream.evaluate`.

    All axes of H but its features are rows, and the other views start with the same axes. With two
    or more of them, the first marks the sequences, which become the batch's `groups`. The model
    runs in evaluation mode, and is not changed.

    Args:
        model: An NNX module, a Linen module or a PyTorch module.
        inputs: Each is the model's argument, or a tuple of its arguments.
        x, h, y: A name for `models.capture`, or a function of the model's arguments. For one
            pass over several, `h` and `y` may each be a pattern, a list or a dict.
        weights: A name or a function, for a weight for each row.
        mask: A name or a function, which is true at each real row. The others are left out.
        variables: For a Linen module, the result of `model.init`.
        eval_mode: As for `models.capture`: False runs the model in the mode that it is in.
        options: Static keyword arguments for the model.

    Returns:
        An iterable of dicts of arrays, which runs the model as it is read.

    Example:
        >>> import numpy as np, rjax
        >>> from flax import nnx
        >>> model = rjax.models.MLP(3, 2, widths=[6], rngs=nnx.Rngs(0))
        >>> inputs = np.ones((4, 50, 3))
        >>> batches = rjax.model_batches(model, inputs, x=lambda x: x, h="hidden.0", y="output")
        >>> [batch["h"].shape for batch in batches]
        [(50, 6), (50, 6), (50, 6), (50, 6)]
    """
    beside = {"weights": weights, "mask": mask}
    sources: dict[str, Any] = {"x": x} | {n: s for n, s in beside.items() if s is not None}
    for role, given in (("h", h), ("y", y)):
        several = dict(zip(given, given, strict=True)) if isinstance(given, list | tuple) else given
        named = isinstance(several, Mapping) and {view_name(role, n): s for n, s in several.items()}
        sources |= named or {role: given}
    for name, source in sources.items():
        if not isinstance(source, str) and not callable(source):
            raise ValueError(f"{name} must be a layer's name or a function, not {source!r}")
    layers = [source for source in sources.values() if isinstance(source, str)]

    def views(wanted: tuple | None, arguments: tuple, found: Mapping[str, Any]) -> Arrays:
        named = {}
        for name, source in sources.items():
            if not isinstance(source, str):
                named[name] = source(*arguments)
            elif (
                len(matches := [source] if source in found else matches_of(source, list(found)))
                == 1
                and "*" not in source
            ):
                named[name] = found[matches[0]]
            elif name[0] in "hy":
                named |= {view_name(name[0], match): found[match] for match in matches}
            else:
                raise ValueError(f"{name} must be one layer, but {source!r} is a pattern")
        return {name: named[name] for name in wanted or named}

    adapter = adapter_for(model, options, variables, eval_mode)
    return ModelBatches(adapter.reader(layers, views), inputs, mask is not None)


@dataclasses.dataclass(frozen=True)
class ModelBatches:
    """An iterable of batches, which can be read as often as the `inputs` can."""

    _views: Callable[..., Arrays]
    _inputs: Iterable[Any]
    _has_mask: bool

    def __iter__(self) -> Iterator[Arrays]:
        return self.from_row(0)

    def from_row(self, start: int) -> Iterator[Arrays]:
        """Iterate over the batches from one row on, without running a Flax model on earlier inputs.

        Args:
            start: The number of rows to skip, of those that `mask` keeps.

        Returns:
            An iterator of batches, the first of which may be partial.
        """
        sequences = 0
        for number, given in enumerate(self._inputs):
            arguments = given if isinstance(given, tuple) else (given,)
            shape = _row_shape(self._views(None, number, arguments, shapes=True))
            count = math.prod(shape)
            if start and self._has_mask:  # XLA drops all that the mask does not need
                mask = self._views(("mask",), number, arguments)["mask"]
                count = int(checked_mask(mask, shape).sum())
            if start < count:
                rows = _rows(self._views(None, number, arguments), shape, sequences)
                if length(rows):
                    yield as_given(select(in_numpy(rows), slice(start, None)) if start else rows)
            start, sequences = max(0, start - count), sequences + shape[0]


def _rows(views: Arrays, shape: tuple[int, ...], first_group: int) -> Arrays:
    """Flatten the views to rows, with their sequences as groups and without their padding."""
    count, mask = math.prod(shape), views.pop("mask", None)
    rows = {n: view.reshape(count, *[-1] * (n != "weights")) for n, view in views.items()}
    groups = {"groups": first_group + np.arange(count) // (count // shape[0])} if shape[1:] else {}
    if mask is None:
        return rows | groups
    real = checked_mask(mask, shape).ravel()
    if not is_traced(real):
        return select(in_numpy(rows) | groups, np.flatnonzero(real))
    # Under jit the number of rows is fixed, so padding becomes weightless copies of a real row.
    places = jnp.where(real, np.arange(count), real.argmax())
    rows = {name: jnp.where(real.any(), view[places], 0) for name, view in rows.items()}
    return rows | groups | {"weights": weights_of(rows) * real}


def _row_shape(views: dict[str, Any]) -> tuple[int, ...]:
    for name, view in views.items():
        if not getattr(view, "shape", ()):
            raise ValueError(f"{name} must be one array with rows, not {view}; {_PICK}")
    h = next(name for name in views if name[0] == "h")
    rows = views[h].shape[:-1] or views[h].shape
    for name, view in views.items():
        if (view.shape if name in ("weights", "mask") else view.shape[: len(rows)]) != rows:
            raise ValueError(
                f"the rows do not match: {name} has shape {view.shape}, but {h} has "
                f"{views[h].shape}, so {name} needs to start with {rows}; {_PICK}"
            )
    return rows
