"""Reading and replacing the activations of a Flax or a PyTorch model."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import linen, nnx

from rjax.models import hooks, torch_hooks
from rjax.models.evaluation import asks_for_training
from rjax.models.names import OUTPUT, OWN_OUTPUT, Address, address_of, shown
from rjax.models.recording import Recorder, list_names, record
from rjax.models.replacements import Replacement, checked_index, checked_part


def capture(
    model: Any,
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
    submodule that is itself called `output` is ".output".

    A submodule that is called several times gives a tuple. Under a scan or a vmap it gives a
    stack, with the axes of the scans first. An index picks one call or step, as in "blocks.mlp[2]".
    In PyTorch, activations are tensors, and head i of an attention module is "attn.heads.i".

    Args:
        model: An NNX module, a Linen module or a PyTorch module.
        inputs: The model's positional arguments.
        layers: The names to return. None is all that there are.
        variables: For a Linen module, the result of `model.init`.
        replace: As for `patch`.
        eval_mode: Whether to turn dropout off, use running statistics, and set flags such as
            `train` for evaluation. False runs the model as it stands, and so does passing it a
            flag for training, such as `train=True`.
        options: The model's keyword arguments.

    Returns:
        A dict from each name to its activation.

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
    if torch_hooks.is_torch(model):
        hooked = torch_hooks.Hooked(model, inputs, options, eval_mode)
        layers = [OUTPUT, *map(shown, hooked.listed().sites)] if layers is None else layers
        return hooked.run(inputs, options, layers, replace or {})
    return _run(_runner(model, variables, inputs, options, eval_mode), layers, replace or {})


def patch(
    model: Any,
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


def order_of_names(model: Any, variables: Any, inputs: tuple, options: dict) -> list[str]:
    """The activations of a Flax model that can be replaced, in the order that they finish."""
    known = list_names(_runner(model, variables, inputs, options, True).call)
    return [shown(name) for name in known.finished]


class _Runner(NamedTuple):
    """`call` gives the model's output, and the new state of `stateful` arguments such as `Rngs`."""

    call: Callable[[Recorder], tuple[Any, dict]]
    stateful: list[Any]


def _runner(model: Any, variables: Any, inputs: tuple, options: dict, eval_mode: bool) -> _Runner:
    if isinstance(model, linen.Module):
        if variables is None:
            raise ValueError("a Linen model needs variables=, the result of model.init")
        run, entry = functools.partial(hooks.run_linen, model, variables), model
    elif isinstance(model, nnx.Module):
        if variables is not None:
            raise ValueError("variables is for Linen models; an NNX model holds its own")
        run = functools.partial(hooks.run_nnx, model)
        entry = model.to_nnx__module if isinstance(model, nnx.bridge.ToNNX) else model
    else:
        raise ValueError(
            f"model must be a Flax NNX or Linen module, or PyTorch's, not {type(model).__name__}"
        )
    if not isinstance(eval_mode, bool):
        raise ValueError(f"eval_mode must be True or False, not {eval_mode!r}")
    eval_mode = eval_mode and not asks_for_training(_method(entry, options), inputs, options)
    stateful = [given for given in (*inputs, *options.values()) if isinstance(given, nnx.Pytree)]

    def call(recorder: Recorder) -> tuple[Any, dict]:
        # Copies, since a run may be abandoned or traced; only the last run's changes count.
        copies = nnx.clone(stateful)
        swapped = dict(zip(map(id, stateful), copies, strict=True))
        before = [jax.tree.leaves(nnx.state(copy)) for copy in copies]
        output = run(
            tuple(swapped.get(id(given), given) for given in inputs),
            {name: swapped.get(id(given), given) for name, given in options.items()},
            recorder,
            eval_mode,
        )
        states = (nnx.state(copy) for copy in copies)
        return output, {
            place: state
            for place, state in enumerate(states)
            if list(map(id, jax.tree.leaves(state))) != list(map(id, before[place]))
        }

    return _Runner(call, stateful)


def _method(model: Any, options: Mapping[str, Any]) -> Any:
    """Return the bound method that takes the user's arguments; Linen's `apply` has `method=`."""
    chosen = options.get("method") if isinstance(model, linen.Module) else None
    if callable(chosen):
        return functools.partial(getattr(chosen, "__func__", chosen), model)
    return getattr(model, chosen or "__call__", None)


def _run(
    runner: _Runner, layers: Sequence[str] | None, replace: Mapping[str, Any]
) -> dict[str, Any]:
    addresses = {key: address_of(key) for key in (*(layers or ()), *replace)}
    (output, changed), recorder = _record(runner, addresses, layers, replace)
    if any(not _is_reached(key, addresses[key], recorder, layers, replace) for key in addresses):
        known = list_names(runner.call)
        resolved = {key: _resolve(key, one, known, replace) for key, one in addresses.items()}
        if resolved != addresses:
            addresses = resolved
            (output, changed), recorder = _record(runner, addresses, layers, replace)
        for key, address in addresses.items():
            if not _is_reached(key, address, recorder, layers, replace):
                raise ValueError(_why_not(key, address.name, recorder, known))

    if layers is None:
        for name, reason in recorder.hidden.items():
            warnings.warn(f"capture leaves out {shown(name)!r}: {reason}", stacklevel=3)
        names = (shown(call.name) for call in recorder.calls if call.name not in recorder.hidden)
        layers = list(dict.fromkeys([OUTPUT, *names]))
        addresses = {key: address_of(key)._replace(path=()) for key in layers}
    found = {key: _pick(key, addresses[key], output, recorder) for key in layers}
    recorder.release()
    for place, state in changed.items():
        nnx.update(runner.stateful[place], state)
    return found


def _record(
    runner: _Runner,
    addresses: Mapping[str, Address],
    layers: Sequence[str] | None,
    replace: Mapping[str, Any],
) -> tuple[Any, Recorder]:
    replacements: dict[str, list[Replacement]] = {}
    for key, new in replace.items():
        name, path = addresses[key]
        if name is None:
            raise ValueError(
                f"{key!r} is what the model returns, which can be read but not replaced; "
                f"a submodule of that name is {OWN_OUTPUT!r}"
            )
        if new is None:
            raise ValueError(f"replace[{key!r}] must be an array, a function or a tuple, not None")
        replacements.setdefault(name, []).append(Replacement(key, path, new))
    names = (addresses[key].name for key in layers or ())
    wanted = None if layers is None else {name for name in names if name is not None}
    return record(runner.call, wanted, replacements)


def _is_reached(
    key: str, address: Address, recorder: Recorder, layers: Sequence[str] | None, replace: Mapping
) -> bool:
    name = address.name
    if name is None:
        return True
    read = name not in recorder.hidden and any(call.name == name for call in recorder.calls)
    return (read or key not in (layers or ())) and (recorder.visits[name] > 0 or key not in replace)


def _resolve(key: str, address: Address, known: Recorder, replace: Mapping[str, Any]) -> Address:
    """Turn a further name of a shared submodule, or of something inside it, into the first."""
    name = address.name
    if name is None or name in known.visits:
        return address
    for _ in known.aliases:  # a shared submodule may hold another
        for alias, first in known.aliases.items():
            if f"{name}.".startswith(f"{alias}."):
                name = first + name.removeprefix(alias)
    for_all = key in replace and not address.path and not isinstance(replace[key], tuple)
    if for_all and known.visits[name] > 1:
        raise ValueError(
            f"{key!r} is the same submodule as {shown(name)!r}, and a call does not show which "
            f"name it came by; in replace=, '{key}[i]' is call i, and {shown(name)!r} is all calls"
        )
    return address._replace(name=name)


def _why_not(key: str, name: Any, recorder: Recorder, known: Recorder) -> str:
    if name in recorder.hidden:
        return f"{key!r} was not reached: {recorder.hidden[name]}"
    if name in known.visits or (name in known.reducers and name not in recorder.replacements):
        return f"{key!r} was not reached: the model did not call it on these inputs"
    if name in known.reducers:
        return f"{key!r} can be read but not replaced; it is no submodule's output"
    names = sorted(map(shown, {*known.visits, *known.reducers, *known.aliases}))
    return f"the model has no activation {key!r}; it has {', '.join([*names, OUTPUT])}"


def _pick(key: str, address: Address, output: Any, recorder: Recorder) -> Any:
    """Return a name's activation, or the call, step and part of it that the indices pick."""
    name, path = address.name, list(address.path)
    calls = [call for call in recorder.calls if call.name == name]
    values = tuple(call.skeleton.fill(call.arrays) for call in calls)
    if name is None:
        value = output
    elif (reduce := recorder.reducers.get(name, tuple)) is not tuple:
        value = reduce(list(values))
    elif len(calls) > 1 and not path:
        value = values
    else:
        call = calls[checked_index(key, path.pop(0), len(calls), "calls") if len(calls) > 1 else 0]
        arrays = call.arrays
        for _ in range(min(call.axes, len(path)) if arrays else 0):
            index = checked_index(key, path.pop(0), len(arrays[0]), "steps or members")
            arrays = [array[index] for array in arrays]
        value = call.skeleton.fill(arrays)
    for index in path:
        value = value[checked_part(key, index, value)]
    return value
