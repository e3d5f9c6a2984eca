"""Tapping the submodules of an NNX model, on a copy of it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
from flax import nnx
from jax.extend.core import get_opaque_trace_state

Edits = Mapping[str, Callable[[Any], Any]]
_CALL = "__call__"


@dataclasses.dataclass(frozen=True, eq=False)
class _Hook:
    """A submodule's edit and recording, compared by identity so `nnx.jit` never reuses one."""

    edit: Callable[[Any], Any] | None
    record: bool
    nested: bool
    owner: int
    trace: Any


def run(
    model: Any, inputs: tuple, options: dict, layers: Collection[str] | None, edits: Edits
) -> tuple[Any, dict[str, tuple]]:
    """Run the model; return its output and, by name, each requested activation of each call."""
    try:
        return _run(model, inputs, options, layers, edits, nested=True)
    except TypeError as error:
        if "__captures__" not in str(error):
            raise
        # A scan that carries a module, as `nnx.RNN` does its cell, has no way to stack its calls.
        return _run(model, inputs, options, layers, edits, nested=False)


def _run(
    model: Any,
    inputs: tuple,
    options: dict,
    layers: Collection[str] | None,
    edits: Edits,
    *,
    nested: bool,
) -> tuple[Any, dict[str, tuple]]:
    copy = nnx.clone(model)
    for name, module in list(_submodules(copy)):
        record = layers is None or name in layers
        if record or name in edits:
            # Unlike `nnx.capture(method_outputs=...)`, this leaves the user's classes alone.
            object.__setattr__(module, "__class__", _hooked(type(module)))
            hook = _Hook(edits.get(name), record, nested, id(module), get_opaque_trace_state())
            module._rjax_hook = nnx.static(hook)
    output, sown = nnx.capture(copy, nnx.Intermediate)(*inputs, **options)
    return output, {
        ".".join(str(part) for part in path if part != _CALL): _calls(variable.get_value())
        for path, variable in nnx.to_flat_state(sown)
    }


def names(model: Any, inputs: tuple, options: dict) -> tuple[list[str], list[str]]:
    """Return the names of the submodules, and the names of the values that the model sows."""
    sown = jax.eval_shape(lambda: run(model, inputs, options, (), {})[1])
    return [name for name, _ in _submodules(model)], list(sown)


def _submodules(model: nnx.Module) -> Iterator[tuple[str, Any]]:
    for path, module in nnx.iter_modules(model):
        if path and callable(module):
            yield ".".join(map(str, path)), module


def _calls(value: Any) -> tuple:
    return value if isinstance(value, tuple) else (value,)


@functools.cache
def _hooked(original: Any) -> type:
    class Hooked(original):
        def __call__(self, *inputs: Any, **options: Any) -> Any:
            value, hook = super().__call__(*inputs, **options), self._rjax_hook
            if hook.edit is not None:
                value = hook.edit(value)
            # A value recorded from inside a raw JAX transformation would be a leaked tracer.
            lifted = hook.nested and id(self) != hook.owner
            if hook.record and (lifted or get_opaque_trace_state() == hook.trace):
                self.sow(nnx.Intermediate, _CALL, value)
            return value

    return Hooked
