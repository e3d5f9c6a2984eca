"""A model's activations, batch by batch."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from rjax import models
from rjax.inputs.batches import Arrays, as_given, in_numpy, length, select, view_name, weights_of
from rjax.models.torch_hooks import first_tensor, is_torch, map_tensors, to_numpy
from rjax.numerics.backend import is_traced
from rjax.workflows.networks.sequences import checked_mask

Source = str | Callable[..., Any]
Sources = Sequence[str] | Mapping[Any, Source]

_PICK = "one call, one step of a scan or one part of a tuple is 'name[i]'"


def model_batches(
    model: Any,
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

    All axes of H but the last are rows, and the other views start with the same axes. With two or
    more of them, the first marks the sequences, which become the batch's `groups`. The model runs
    in evaluation mode, and is not changed.

    Args:
        model: An NNX module, a Linen module or a PyTorch module.
        inputs: Each is the model's argument, or a tuple of its arguments.
        x, h, y: A name for `models.capture`, or a function of the model's arguments. For one
            pass over several, `h` and `y` may each be a list of names, or a dict.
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
    if is_torch(model):
        return ModelBatches(
            _torch_views(model, sources, eval_mode, options), inputs, tuple(sources)
        )
    # Parameters are arguments, so that they are not compiled into the program.
    is_nnx = isinstance(model, nnx.Module)
    graph, keys, state = nnx.split(model, nnx.RngKey, ...) if is_nnx else (None, None, None)
    random = keys, {"rngs": options.pop("rngs")} if "rngs" in options else {}

    @jax.jit(static_argnums=(1, 2))
    def run(held: tuple, names: tuple, flags: tuple, number: Array, traced: list) -> Arrays:
        arguments = [dict(flags).get(place, given) for place, given in enumerate(traced)]
        state, variables, random = held
        keys, rngs = _with_fresh_keys(random, number)
        module = model if graph is None else nnx.merge(graph, keys, state)
        chosen = {name: sources[name] for name in names}
        layers = [source for source in chosen.values() if isinstance(source, str)]
        given = options | rngs
        found = models.capture(
            module, *arguments, layers=layers, variables=variables, eval_mode=eval_mode, **given
        )
        return {n: found[s] if isinstance(s, str) else s(*arguments) for n, s in chosen.items()}

    def views(names: tuple, number: int, arguments: tuple, *, shapes: bool = False) -> Arrays:
        # Flags such as `train` stay static, since models branch on them.
        flags = tuple((place, a) for place, a in enumerate(arguments) if isinstance(a, bool))
        call = run.eval_shape if shapes else run
        return call((state, variables, random), names, flags, np.uint32(number), list(arguments))

    return ModelBatches(views, inputs, tuple(sources))


@dataclasses.dataclass(frozen=True)
class ModelBatches:
    """An iterable of batches, which can be read as often as the `inputs` can."""

    _views: Callable[..., Arrays]
    _inputs: Iterable[Any]
    _names: tuple[str, ...]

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
            shape = _row_shape(self._views(self._names, number, arguments, shapes=True))
            count = math.prod(shape)
            if start and "mask" in self._names:  # XLA drops all that the mask does not need
                mask = self._views(("mask",), number, arguments)["mask"]
                count = int(checked_mask(mask, shape).sum())
            if start < count:
                views = self._views(self._names, number, arguments)
                rows = _rows({name: views[name] for name in self._names}, shape, sequences)
                if length(rows):
                    yield as_given(select(in_numpy(rows), slice(start, None)) if start else rows)
            start, sequences = max(0, start - count), sequences + shape[0]


def _torch_views(
    model: Any, sources: Mapping[str, Source], eval_mode: bool, options: Mapping[str, Any]
) -> Callable[..., Arrays]:
    """PyTorch tells shapes only by running, so the last batch is kept for the next question."""
    layers, last = [source for source in sources.values() if isinstance(source, str)], [None, {}]

    def views(names: tuple, number: int, arguments: tuple, *, shapes: bool = False) -> Arrays:
        if last[0] is not arguments:
            with sys.modules["torch"].no_grad():
                found = models.capture(
                    model, *arguments, layers=layers, eval_mode=eval_mode, **options
                )
                own = {
                    n: found[s] if isinstance(s, str) else s(*arguments) for n, s in sources.items()
                }
            last[:] = arguments, map_tensors(to_numpy, {n: first_tensor(v) for n, v in own.items()})
        return {name: last[1][name] for name in names}

    return views


def _with_fresh_keys(tree: Any, number: Array) -> Any:
    """Give each batch after the first keys of its own, or all would draw the same noise."""

    def fresh(leaf: Any) -> Any:
        dtype = getattr(leaf, "dtype", None)
        typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
        if not typed and not (dtype == np.uint32 and leaf.shape == (2,)):  # `PRNGKey` gives pairs
            return leaf
        fold = functools.partial(jax.random.fold_in, data=number)
        for _ in range(leaf.ndim if typed else 0):
            fold = jax.vmap(fold)
        return jnp.where(number == 0, leaf, fold(leaf))

    return jax.tree.map(fresh, tree)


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
