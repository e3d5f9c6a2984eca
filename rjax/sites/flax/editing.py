"""A Flax model with edits that stay in place from call to call."""

import functools
from collections.abc import Mapping
from typing import Any

from flax import linen, nnx

from rjax.sites.adapter import Edit
from rjax.sites.flax import hooks
from rjax.sites.flax.activations import Runner, captured
from rjax.sites.names import OUTPUT, address_of, matching, shown


def with_edits(model: Any, variables: Any, edits: Mapping[str, Edit]) -> Any:
    """Return a copy of an NNX model, or a stand-in for a Linen one."""
    if isinstance(model, linen.Module):
        return _EditedLinen(model, variables, edits)
    copy = nnx.clone(model)
    modules = {shown(".".join(map(str, path))): each for path, each in nnx.iter_modules(copy)}
    names = [name for name, module in modules.items() if name and callable(module)]
    for pattern, edit in edits.items():
        if address_of(pattern).path:
            raise ValueError(f"{pattern!r} picks one call, which in NNX only `patch` can do")
        for name in matching([pattern], names):
            object.__setattr__(modules[name], "__class__", _editing(type(modules[name]), edit))
    return copy


def _editing(original: Any, edit: Edit) -> type:
    """A subclass is part of the model's structure, so `jit` tells it from the plain model."""

    class Edited(original):
        @functools.wraps(original.__call__)
        def __call__(self, *inputs: Any, **options: Any) -> Any:
            return edit(super().__call__(*inputs, **options))

    return Edited


class _EditedLinen:
    """It has the model's `apply`, and can be called if the model was bound."""

    def __init__(self, model: linen.Module, variables: Any, edits: Mapping[str, Edit]) -> None:
        self._model, self._variables, self._edits = model, variables, edits

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if self._variables is None:
            raise ValueError("the Linen model is not bound; call apply(variables, ...)")
        return self.apply(self._variables, *inputs, **options)

    def apply(self, variables: Any, *inputs: Any, **options: Any) -> Any:
        run = functools.partial(hooks.apply_linen, self._model, variables, inputs, options)
        return captured(Runner(lambda recorder: (run(recorder), {}), []), [OUTPUT], self._edits)[
            OUTPUT
        ]
