"""A Flax or a PyTorch model behind one interface: add to its layers, and take gradients there."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from rjax.models import torch_hooks
from rjax.models.activations import capture, order_of_names
from rjax.models.names import address_of
from rjax.models.torch_hooks import first_tensor, to_numpy

# The model's positional arguments, and its keyword arguments. Each has the sequences first.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]
# From the activation that Y is made of, and more arrays for the same sequences, to Y.
Reader = Callable[[Any, dict[str, Any]], Any]


class Pass(NamedTuple):
    """One run of a model.

    Attributes:
        pull: From a cotangent of `y` to the gradient in each layer, if that was asked for.
        changed: From a layer and a change in it to the new `y`, if that is quicker than a new run.
    """

    y: np.ndarray
    states: dict[str, np.ndarray]
    pull: Callable[[np.ndarray], dict[str, np.ndarray]] | None = None
    changed: Callable[[str, np.ndarray], np.ndarray] | None = None


def instrument(model: Any, collections: Any, example: Inputs, options: Mapping) -> "Flax | Torch":
    """`collections` are the variables of a Linen model, unless it is bound to them."""
    if torch_hooks.is_torch(model):
        return Torch(model, example, options)
    if isinstance(model, linen.Module) and model.scope is not None:
        model, collections = model.unbind()
    return Flax(model, collections, example, options)


class Flax:
    """Each kind of pass compiles once, since every batch is filled up to one size.

    Attributes:
        size: The number of parameters.
    """

    heads: Sequence[str] = ()
    embeddings = None
    may_trim = False

    def __init__(self, model: Any, collections: Any, example: Inputs, options: Mapping) -> None:
        # Parameters are arguments, so that they are not compiled into the program.
        graph, state = nnx.split(model) if isinstance(model, nnx.Module) else (None, None)
        self._held, self._example, self._options = (state, collections), example, options
        self._module = lambda state: model if graph is None else nnx.merge(graph, state)
        self.size = sum(map(np.size, jax.tree.leaves(self._held)))

    @functools.cached_property
    def names(self) -> list[str]:
        (state, collections), (args, kwargs) = self._held, self._example
        return order_of_names(self._module(state), collections, args, kwargs | dict(self._options))

    def runner(
        self, layers: Sequence[str], source: str, read: Reader, batch: int
    ) -> Callable[..., Pass]:
        """From (inputs, more, changes by layer, `keep` the states, `linearize`) to a `Pass`."""

        def forward(held: tuple, given: tuple, changes: dict) -> tuple[Any, dict]:
            (args, kwargs), more = given
            found = capture(
                self._module(held[0]),
                *args,
                layers=[*layers, source],
                variables=held[1],
                replace={n: functools.partial(_plus, own) for n, own in changes.items()},
                **kwargs | dict(self._options),
            )
            states = {name: _one_array(name, found[name]) for name in layers}
            return _one_array("y", read(found[source], more)), states

        compiled = jax.jit(forward)

        def run(
            inputs: Inputs,
            more: dict,
            changes: Mapping,
            keep: bool = False,
            linearize: bool = False,
        ) -> Pass:
            count = len(more["rows"])
            size = -(-count // batch) * batch
            given = jax.tree.map(lambda a: np.asarray(a)[np.arange(size) % count], (inputs, more))

            def filled(array: Any, like: Any) -> np.ndarray:
                whole = np.zeros(like.shape, like.dtype)
                whole[:count] = array
                return whole

            shapes = compiled.eval_shape(self._held, given, {})[1]
            added = {name: filled(changes.get(name, 0), like) for name, like in shapes.items()}
            call = functools.partial(compiled, self._held, given)
            if not linearize:
                y, states = call(added)
                return Pass(_cut(y, count), _cut(states, count) if keep else {})
            y, pull, states = jax.vjp(call, added, has_aux=True)
            return Pass(
                _cut(y, count), _cut(states, count), lambda c: _cut(pull(filled(c, y))[0], count)
            )

        return run


class Torch:
    """Gradients come from PyTorch's own autograd, and none is left on a parameter."""

    may_trim = True

    def __init__(self, model: Any, example: Inputs, options: Mapping) -> None:
        keeps_past = getattr(getattr(model, "config", None), "use_cache", False)
        self._options = ({"use_cache": False} if keeps_past else {}) | dict(options)
        self._hooked = torch_hooks.Hooked(model, example[0], example[1] | self._options).listed()
        self.size = sum(parameter.numel() for parameter in model.parameters())
        self.names = list(self._hooked.sites)
        self.heads = [n for n, s in self._hooked.sites.items() if isinstance(s, torch_hooks.Head)]

    @property
    def embeddings(self) -> np.ndarray | None:
        """The table of a Hugging Face model's tokens."""
        table: Any = getattr(self._hooked.model, "get_input_embeddings", lambda: None)()
        return (
            to_numpy(table.weight) if isinstance(table, sys.modules["torch"].nn.Embedding) else None
        )

    def runner(
        self, layers: Sequence[str], source: str, read: Reader, batch: int
    ) -> Callable[..., Pass]:
        """As for `Flax`."""
        torch, skips = sys.modules["torch"], {}
        for key in (*layers, source):
            name, path = address_of(key)
            if (calls := self._hooked.calls[name or ""]) > 1 and not path:
                raise ValueError(f"{key!r} is called {calls} times; pick one call, as '{key}[0]'")

        def run(
            inputs: Inputs,
            more: dict,
            changes: Mapping,
            keep: bool = False,
            linearize: bool = False,
        ) -> Pass:
            added, states, outputs = {}, {}, {}

            def visit(name: str, value: Any) -> Any:
                state = _one_array(name, first_tensor(value))
                if keep:
                    states[name] = to_numpy(state).copy()
                if keep and not linearize:
                    outputs[name] = torch_hooks.copied(value)
                if name not in changes and not linearize:
                    return value
                change = torch.as_tensor(changes[name]) if name in changes else state.new_zeros(())
                added[name] = change.to(state).expand_as(state).requires_grad_(linearize)
                return state + added[name]

            wanted = layers if keep else changes
            replace = {name: functools.partial(visit, name) for name in wanted}
            with torch.inference_mode(False), torch.set_grad_enabled(linearize):
                found = self._hooked.run(inputs[0], inputs[1] | self._options, [source], replace)
                y = _one_array("y", read(found[source], more))

            def pull(cotangent: np.ndarray) -> dict[str, np.ndarray]:
                if not y.requires_grad:
                    raise ValueError("y is not differentiable in the layers, or comes before them")
                given = torch.tensor(cotangent).to(y)
                found = torch.autograd.grad(
                    y, [*added.values()], given, True, materialize_grads=True
                )
                return dict(zip(added, map(to_numpy, found), strict=True))

            def after(layer: str, change: Any, skipped: Sequence[str]) -> np.ndarray:
                with self._hooked.replaying({n: outputs[n] for n in skipped if n in outputs}):
                    return run(inputs, more, {layer: change}).y

            def changed(layer: str, change: np.ndarray) -> np.ndarray:
                if layer not in skips:
                    skips[layer] = self._skippable(layer, after, to_numpy(y))
                return after(layer, change, skips[layer])

            return Pass(to_numpy(y), states, *((pull, None) if linearize else (None, changed)))

        return run

    def _skippable(self, layer: str, after: Callable[..., Any], y: np.ndarray) -> list[str]:
        """What comes before a change need not run again, unless it does more than give a value."""
        earlier = self._hooked.finished_by(layer) if layer in self._hooked.sites else []
        with contextlib.suppress(Exception):  # as when a later block reads an earlier one's keys
            if earlier and np.array_equal(after(layer, 0.0, earlier), y, equal_nan=True):
                return earlier
        return []


def _plus(change: Any, value: Any) -> Any:
    return value + change.astype(jnp.result_type(value))


def _cut(tree: Any, count: int) -> Any:
    def cut(array: Any) -> np.ndarray:
        own = np.asarray(array)[:count]
        is_half = jnp.issubdtype(own.dtype, jnp.floating) and own.itemsize < 4
        return own.astype(np.float32) if is_half else own

    return jax.tree.map(cut, tree)


def _one_array(name: str, value: Any) -> Any:
    if not getattr(value, "shape", ()):
        raise ValueError(
            f"{name} must be one array with rows, not a {type(value).__name__}; one call, one step "
            "of a scan or one part of a tuple is 'name[i]'"
        )
    return value
