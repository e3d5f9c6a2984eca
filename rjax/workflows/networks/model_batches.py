"""A Flax model's activations, batch by batch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from rjax import models
from rjax.inputs.batches import Arrays, as_given, in_numpy, select, view_name

Source = str | Callable[..., Any]
Sources = Sequence[str] | Mapping[Any, Source]


def model_batches(
    model: Any,
    inputs: Iterable[Any],
    *,
    x: Source,
    h: Source | Sources,
    y: Source | Sources,
    weights: Source | None = None,
    variables: Any = None,
    **options: Any,
) -> "ModelBatches":
    """Run a model on each of `inputs`, to give batches for `route_stream` and `stream.evaluate`.

    All axes of H but the last are rows, and the other views start with the same axes. With two or
    more of them, the first marks the sequences, which become the batch's `groups`.

    Args:
        model: An NNX module, or a Linen module.
        inputs: Each is the model's argument, or a tuple of its arguments.
        x, h, y: A name for `models.capture`, or a function of the model's arguments. For one
            pass over several, `h` and `y` may each be a list of names, or a dict.
        weights: A name or a function, for a weight for each row, such as 0 for padding.
        variables: For a Linen module, the result of `model.init`.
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
    sources: dict[str, Any] = {"x": x} | ({} if weights is None else {"weights": weights})
    for role, given in (("h", h), ("y", y)):
        several = dict(zip(given, given, strict=True)) if isinstance(given, list | tuple) else given
        named = isinstance(several, Mapping) and {view_name(role, n): s for n, s in several.items()}
        sources |= named or {role: given}
    for name, source in sources.items():
        if not isinstance(source, str) and not callable(source):
            raise ValueError(f"{name} must be a layer's name or a function, not {source!r}")
    # Parameters are arguments, so that they are not compiled into the program.
    graph, state = nnx.split(model) if isinstance(model, nnx.Module) else (None, None)

    @jax.jit
    def views(state: Any, variables: Any, *arguments: Any) -> dict[str, Array]:
        module = model if graph is None else nnx.merge(graph, state)
        layers = [source for source in sources.values() if isinstance(source, str)]
        found = models.capture(module, *arguments, layers=layers, variables=variables, **options)
        return {n: found[s] if isinstance(s, str) else s(*arguments) for n, s in sources.items()}

    return ModelBatches(functools.partial(views, state, variables), inputs, tuple(sources))


@dataclasses.dataclass(frozen=True)
class ModelBatches:
    """An iterable of batches, which can be read as often as the `inputs` can."""

    _views: Callable[..., dict[str, Array]]
    _inputs: Iterable[Any]
    _names: tuple[str, ...]

    def __iter__(self) -> Iterator[Arrays]:
        return self.from_row(0)

    def from_row(self, start: int) -> Iterator[Arrays]:
        """Iterate over the batches from one row on, without running the model on earlier inputs.

        Args:
            start: The number of rows to skip.

        Returns:
            An iterator of batches, the first of which may be partial.
        """
        sequences = 0
        for given in self._inputs:
            arguments = given if isinstance(given, tuple) else (given,)
            shape = _row_shape(jax.eval_shape(self._views, *arguments))
            count, in_batch = math.prod(shape), shape[0]
            if start < count:
                views = self._views(*arguments)
                rows: Arrays = {
                    n: views[n].reshape(count, *[-1] * (n != "weights")) for n in self._names
                }
                if len(shape) > 1:
                    rows["groups"] = sequences + np.arange(count) // (count // in_batch)
                yield as_given(select(in_numpy(rows), slice(start, None)) if start else rows)
            start, sequences = max(0, start - count), sequences + in_batch


def _row_shape(views: dict[str, Any]) -> tuple[int, ...]:
    for name, view in views.items():
        if not getattr(view, "shape", ()):
            raise ValueError(f"{name} must be one array with rows, not {view}")
    h = next(name for name in views if name[0] == "h")
    rows = views[h].shape[:-1] or views[h].shape
    for name, view in views.items():
        if (view.shape if name == "weights" else view.shape[: len(rows)]) != rows:
            raise ValueError(
                f"the rows do not match: {name} has shape {view.shape}, but {h} has "
                f"{views[h].shape}, so {name} needs to start with {rows}"
            )
    return rows
