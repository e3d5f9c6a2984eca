"""Reading and replacing the activations of a Flax model by name, as a pure function."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import linen, nnx

from rjax.sites.flax import hooks
from rjax.sites.flax.evaluation import asks_for_training
from rjax.sites.flax.recording import Recorder, list_names, record
from rjax.sites.flax.replacements import Replacement
from rjax.sites.names import (
    OUTPUT,
    OWN_OUTPUT,
    Address,
    address_of,
    checked_index,
    checked_part,
    shown,
    spelled_out,
)


class Runner(NamedTuple):
    """`call` gives the model's output, and the new state of `stateful` arguments such as `Rngs`."""

    call: Callable[[Recorder], tuple[Any, dict]]
    stateful: list[Any]


def runner_of(model: Any, variables: Any, inputs: tuple, options: dict, eval_mode: bool) -> Runner:
    if isinstance(model, linen.Module):
        if variables is None:
            raise ValueError("a Linen model needs variables=, the result of model.init")
        run, entry = functools.partial(hooks.run_linen, model, variables), model
    else:
        if variables is not None:
            raise ValueError("variables is for Linen models; an NNX model holds its own")
        run = functools.partial(hooks.run_nnx, model)
        entry = model.to_nnx__module if isinstance(model, nnx.bridge.ToNNX) else model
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

    return Runner(call, stateful)


def _method(model: Any, options: Mapping[str, Any]) -> Any:
    """Return the bound method that takes the user's arguments; Linen's `apply` has `method=`."""
    chosen = options.get("method") if isinstance(model, linen.Module) else None
    if callable(chosen):
        return functools.partial(getattr(chosen, "__func__", chosen), model)
    return getattr(model, chosen or "__call__", None)


def captured(
    runner: Runner, layers: Sequence[str] | None, replace: Mapping[str, Any]
) -> dict[str, Any]:
    """Run the model once if every name is exact, and list its names only if one is not."""
    addresses = {key: address_of(key) for key in (*(layers or ()), *replace)}
    (output, changed), recorder = _record(runner, addresses, layers, replace)
    if any(not _is_reached(key, addresses[key], recorder, layers, replace) for key in addresses):
        known = list_names(runner.call)
        names = [*map(shown, {**known.finished, **known.reducers})]
        layers = layers and list(spelled_out(dict.fromkeys(layers), names))
        replace = spelled_out(replace, names)
        resolved = {
            key: _resolve(key, address_of(key), known, replace)
            for key in (*(layers or ()), *replace)
        }
        if resolved != addresses:
            addresses = resolved
            (output, changed), recorder = _record(runner, addresses, layers, replace)
        for key, address in addresses.items():
            if not _is_reached(key, address, recorder, layers, replace):
                raise ValueError(_why_not(key, address.name, recorder, known))

    if layers is None:
        for name, reason in recorder.hidden.items():
            warnings.warn(f"capture leaves out {shown(name)!r}: {reason}", stacklevel=4)
        names = (shown(call.name) for call in recorder.calls if call.name not in recorder.hidden)
        layers = list(dict.fromkeys([OUTPUT, *names]))
        addresses = {key: address_of(key)._replace(path=()) for key in layers}
    found = {key: _pick(key, addresses[key], output, recorder) for key in layers}
    recorder.release()
    for place, state in changed.items():
        nnx.update(runner.stateful[place], state)
    return found


def _record(
    runner: Runner,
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
