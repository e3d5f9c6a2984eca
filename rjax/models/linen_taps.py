"""Tapping the submodules of a Linen model."""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from flax import linen, traverse_util

Edits = Mapping[str, Callable[[Any], Any]]
_CALL, _SOWN = "__call__", "intermediates"
_CALL_NUMBERS = itertools.count()


def run(
    subject: Any, inputs: tuple, options: dict, layers: Collection[str] | None, edits: Edits
) -> tuple[Any, dict[str, tuple]]:
    """Run the model; return its output and, by name, each requested activation of each call."""
    model, variables = subject
    running: set[str] = set()

    def intercept(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        name = _name(context)
        if not name or name in running:  # the second is a call to `super()`
            return method(*args, **kwargs)
        running.add(name)
        value = method(*args, **kwargs)
        running.remove(name)
        value = edits[name](value) if name in edits else value
        if layers is None or name in layers:
            context.module.sow(_SOWN, _CALL, value)
        return value

    fresh = {collection: tree for collection, tree in variables.items() if collection != _SOWN}
    # `nn.jit` keys its cache on the mutable collections, but not on interceptors. With a name of
    # its own, this call neither reuses another's trace nor leaves one for another to find.
    mutable = [*sorted(fresh.keys() - {"params"}), _SOWN, f"rjax_{next(_CALL_NUMBERS)}"]
    with linen.intercept_methods(intercept):
        output, state = model.apply(fresh, *inputs, mutable=mutable, **options)
    return output, {
        ".".join(part for part in path if part != _CALL): v if isinstance(v, tuple) else (v,)
        for path, v in traverse_util.flatten_dict(state.get(_SOWN, {})).items()
    }


def names(subject: Any, inputs: tuple, options: dict) -> tuple[list[str], list[str]]:
    """Return the names of the submodules, and the names of the values that the model sows."""
    modules = []

    def note(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        modules.append(_name(context))
        return method(*args, **kwargs)

    with linen.intercept_methods(note):
        sown = jax.eval_shape(lambda: run(subject, inputs, options, (), {})[1])
    return list(filter(None, modules)), list(sown)


def _name(context: Any) -> str:
    """The path of a submodule that is being called; empty for the root and for other methods."""
    called = context.method_name == _CALL and context.module.scope is not None
    return ".".join(context.module.path) if called else ""
