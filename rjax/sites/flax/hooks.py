"""Hooks on the submodules of an NNX or Linen model, which report to a `Recorder`.

They also set evaluation mode. The two kinds of module may hold each other, through Flax's bridge.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flax import linen, nnx, traverse_util

from rjax.sites.flax.evaluation import evaluation_arguments, evaluation_attributes
from rjax.sites.flax.recording import Recorder

_SOWN = "intermediates"
_HOOK = "_pytree__rjax_hook"  # `ToNNX` takes attributes without this prefix for Linen variables
_REPLACING = None  # stands for the user's replacement among the names that are running
_RUN_NUMBERS = itertools.count()


@dataclasses.dataclass(frozen=True)
class _Hook:
    """A module's name and recorder. Modules that are not asked for all have equal hooks."""

    eval_mode: bool
    recorder: Recorder | None = None
    name: str = ""
    is_root: bool = False


def run_nnx(model: Any, inputs: tuple, options: dict, recorder: Recorder, eval_mode: bool) -> Any:
    """Run a hooked copy of an NNX model, and return its output."""
    return _hooked_copy(model, _Hook(eval_mode, recorder))(*inputs, **options)


def run_linen(
    model: Any,
    variables: Mapping,
    inputs: tuple,
    options: dict,
    recorder: Recorder,
    eval_mode: bool,
) -> Any:
    """Apply a Linen model with hooks, and return its output; changes to variables are dropped."""
    fresh = {collection: tree for collection, tree in variables.items() if collection != _SOWN}
    mutable = [*sorted(fresh.keys() - {"params"}), _SOWN, _new_collection()]
    with _intercepting(_Hook(eval_mode, recorder)):
        output, state = model.apply(fresh, *inputs, mutable=mutable, **options)
    # What is here was stored without passing a hook, as by `put_variable`.
    for path, stored in traverse_util.flatten_dict(state.get(_SOWN, {})).items():
        if path[-1] != "__call__":
            for value in stored if isinstance(stored, tuple) else (stored,):
                recorder.sow(_join(*path), value)
    return output


def apply_linen(
    model: Any, variables: Mapping, inputs: tuple, options: dict, recorder: Recorder
) -> Any:
    """Return what a Linen model's `apply` does for these very options, with hooks."""
    method = functools.partial(model.apply, variables)
    found = _call_intercepted(method, _Hook(False, recorder), inputs, options)
    return found[0] if options.get("mutable", False) is False else found


def _hooked_copy(model: Any, root: _Hook) -> Any:
    copy, recorder = nnx.clone(model), root.recorder
    assert recorder is not None
    if root.eval_mode:
        if any(hasattr(type(module), "set_view") for _, module in nnx.iter_modules(copy)):
            copy = nnx.view(
                copy, raise_if_not_found=False, deterministic=True, use_running_average=True
            )
        type(copy).eval(copy)  # through the class, which an attribute named `eval` cannot hide

    modules = [(_join(root.name, *path), module) for path, module in nnx.iter_modules(copy)]
    if recorder.wanted is None:
        names = {id(module): name for name, module in modules}
        for name, module in modules:
            recorder.visits.update({name: 0} if callable(module) and module is not copy else {})
            for path, child in _children(vars(module), nnx.Module):
                _note_alias(recorder, _join(name, *path), names.get(id(child)))

    for name, module in modules:
        if isinstance(module, nnx.List | nnx.Dict):  # whose attributes are their items
            continue
        for flag, value in evaluation_attributes(module).items() if root.eval_mode else ():
            setattr(module, flag, value)
        hook = _Hook(root.eval_mode)
        if recorder.concerns(name) or isinstance(module, nnx.bridge.ToNNX):
            hook = _Hook(root.eval_mode, recorder, name, module is copy)
        # Unlike `nnx.capture(method_outputs=...)`, this leaves the user's classes alone.
        object.__setattr__(module, "__class__", _hooked(type(module)))
        setattr(module, _HOOK, nnx.static(hook))
    return copy


@functools.cache
def _hooked(original: Any) -> type:
    """Return a subclass of an NNX module's class whose `sow` and `__call__` report to its hook."""

    class Silent(original):
        def sow(self, variable_type: Any, name: str, value: Any, *how: Any, **more: Any) -> bool:
            hook, read = getattr(self, _HOOK), variable_type in (nnx.Intermediate, _SOWN)
            if read and hook.recorder is not None:
                reducers = {key: more[key] for key in more.keys() & {"reduce_fn", "init_fn"}}
                hook.recorder.sow(_join(hook.name, name), value, *how[:2], **reducers)
            if "__captures__" in vars(self):  # the model runs an `nnx.capture` of its own
                return super().sow(variable_type, name, value, *how, **more)
            return read

        def perturb(self, name: str, value: Any, *how: Any, **more: Any) -> Any:
            own = "__captures__" in vars(self)
            return super().perturb(name, value, *how, **more) if own else value

    if not any("__call__" in vars(base) for base in original.__mro__):
        return Silent

    class Hooked(Silent):
        @functools.wraps(original.__call__)  # `nnx.Sequential` looks for `rngs` in the signature
        def __call__(self, *inputs: Any, **options: Any) -> Any:
            hook, method = getattr(self, _HOOK), super().__call__
            if isinstance(self, nnx.bridge.ToNNX):
                value = _call_intercepted(method, hook, inputs, options)
            else:
                if hook.eval_mode:
                    inputs, options = evaluation_arguments(self, method, inputs, options)
                value = method(*inputs, **options)
            if hook.recorder is None or hook.is_root:
                return value
            return hook.recorder.output(hook.name, value)

    return Hooked


def _call_intercepted(method: Callable[..., Any], hook: _Hook, inputs: tuple, options: dict) -> Any:
    mutable = options.get("mutable") or []
    if isinstance(mutable, str | list | tuple):
        mutable = [*([mutable] if isinstance(mutable, str) else mutable), _new_collection()]
    with _intercepting(hook):
        return method(*inputs, **options | {"mutable": mutable})


def _new_collection() -> str:
    """Name a collection that no other run has.

    `nn.jit` keys its cache on the mutable collections, but not on interceptors. With this one
    among them, a run neither reuses another's trace nor leaves one for another to find.
    """
    return f"rjax_{next(_RUN_NUMBERS)}"


def _intercepting(root: _Hook) -> contextlib.AbstractContextManager:
    """Hook every Linen module that runs in this context, with names under that of `root`."""
    running: set[str | None] = set()
    recorder = root.recorder
    assert recorder is not None

    @contextlib.contextmanager
    def noting(name: str | None) -> Iterator[None]:
        running.add(name)
        try:
            yield
        finally:
            running.remove(name)

    def intercept(method: Callable[..., Any], inputs: tuple, options: dict, context: Any) -> Any:
        module = context.module
        if module.scope is None or _REPLACING in running:
            return method(*inputs, **options)
        name = _join(root.name, *module.path)
        if recorder.wanted is None:
            for path, child in _children(vars(module), linen.Module):
                if child.scope is not None and path[0] != "parent":
                    alias = _join(name, "_".join(map(str, path)))
                    _note_alias(recorder, alias, _join(root.name, *child.path))

        with _holding(module, _linen_attributes(module, dataclasses.replace(root, name=name))):
            if root.eval_mode:
                inputs, options = evaluation_arguments(module, context.orig_method, inputs, options)
            # A name that is running already is a call to `super()`.
            if context.method_name != "__call__" or not module.path or name in running:
                return method(*inputs, **options)
            with noting(name):
                value = method(*inputs, **options)
        with noting(_REPLACING):  # a Linen module that a replacement applies is not the model's
            return recorder.output(name, value)

    return linen.intercept_methods(intercept)


def _linen_attributes(module: Any, hook: _Hook) -> dict[str, Any]:
    """Return the attributes that a Linen module is to have while one of its methods runs."""

    def sow(col: str, name: str, value: Any, *how: Any, **more: Any) -> bool:
        if col != _SOWN or hook.recorder is None:
            return type(module).sow(module, col, name, value, *how, **more)
        if name != "__call__":
            hook.recorder.sow(_join(hook.name, name), value, *how, **more)
        return True

    attributes: dict[str, Any] = {"sow": sow}
    attributes |= evaluation_attributes(module) if hook.eval_mode else {}
    if isinstance(module, nnx.bridge.ToLinen) and "sow" not in vars(module):
        build = module.nnx_class
        attributes["nnx_class"] = functools.wraps(build, updated=())(
            lambda *inputs, **options: _hooked_copy(build(*inputs, **options), hook)
        )
    return attributes


@contextlib.contextmanager
def _holding(module: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    held = vars(module)
    before = {name: held[name] for name in attributes if name in held}
    held.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del held[name]
        held.update(before)


def _children(value: Any, kind: type, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    if isinstance(value, kind):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _children(item, kind, (*path, key))


def _note_alias(recorder: Recorder, alias: str, name: str | None) -> None:
    if name and name != alias:
        recorder.aliases[alias] = name


def _join(*parts: Any) -> str:
    return ".".join(str(part) for part in parts if part != "")
