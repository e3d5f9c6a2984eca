"""Calling a PyTorch model with hooks that read and replace activations, for one call."""

import collections
import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rjax.inputs.arguments import parameters_of
from rjax.numerics.devices import is_float
from rjax.sites.inputs import Arguments
from rjax.sites.names import Address, address_of, checked_index, checked_part

Visit = Callable[[Any], Any]


class Target(NamedTuple):
    """What a name stands for: a module's output, or one `head` of all the `heads` that enter it."""

    module: nn.Module
    head: int | None = None
    heads: int = 1


def call(model: nn.Module, arguments: Arguments, eval_mode: bool = True) -> Any:
    """Run a model on arrays of any kind, and leave its modes and buffers as they were."""
    (args, kwargs), parameters = arguments, parameters_of(model.forward)
    if len(args) == 1 and isinstance(args[0], Mapping) and args[0].keys() & parameters:
        args, kwargs = (), {**args[0], **kwargs}  # as a tokenizer gives them
    like = first_parameter(model)
    args = tuple(_as_tensor(given, like) for given in args)
    kwargs = {name: _as_tensor(given, like) for name, given in kwargs.items()}
    if not args and isinstance(model, nn.Sequential) and not kwargs.keys() & parameters:
        args, kwargs = (kwargs,), {}  # as a sentence embedder takes them
    with _left_as_found(model, eval_mode), _uncompiled():
        return model(*args, **kwargs)


def hooked_call(
    run: Callable[[], Any],
    targets: Mapping[str, Target],
    calls: Mapping[str, int],
    layers: Sequence[str],
    replace: Mapping[str, Any],
) -> dict[str, Any]:
    """Return what `capture` gives. `calls` says how often a target runs, if that is not once."""
    with installed(targets, calls, layers, replace) as seen:
        output = run()
    for key in (*layers, *replace):
        if (name := address_of(key).name) is not None and not seen[name]:
            raise ValueError(f"{key!r} was not reached: the model did not call it")
    return {key: _pick(key, address_of(key), output, seen) for key in layers}


@contextlib.contextmanager
def installed(
    targets: Mapping[str, Target],
    calls: Mapping[str, int],
    layers: Sequence[str],
    replace: Mapping[str, Any],
) -> Iterator[dict[str, list[Any]]]:
    """Hook some layers, and yield for each a list that gets an entry at every call."""
    addresses = {key: address_of(key) for key in (*layers, *replace)}
    for key in (key for key in replace if addresses[key].name is None):
        raise ValueError(f"{key!r} is what the model returns, which cannot be replaced")
    names = dict.fromkeys(a.name for a in addresses.values() if a.name is not None)
    seen: dict[str, list[Any]] = {name: [] for name in names}
    read = {addresses[key].name for key in layers}
    heads: dict[Target, list[tuple[int, Visit]]] = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        for name in names:
            new = {key: each for key, each in replace.items() if addresses[key].name == name}
            visit = _visitor(new, calls.get(name, 1), seen[name], name in read)
            if (target := targets[name]).head is None:
                hook = lambda module, inputs, output, visit=visit: visit(output)  # noqa: E731
                stack.enter_context(target.module.register_forward_hook(hook))
            else:
                heads[target._replace(head=None)].append((target.head, visit))
        for target, visits in heads.items():
            stack.enter_context(_on_heads(target, visits))
        yield seen


def replaying(outputs: Mapping[nn.Module, Any]) -> contextlib.AbstractContextManager:
    """Let these modules give a copy of an earlier output, and compute nothing."""
    return standing_in(
        {module: lambda *_, kept=output, **__: copied(kept) for module, output in outputs.items()}
    )


@contextlib.contextmanager
def standing_in(functions: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Call a function in the place of each of these modules."""
    with contextlib.ExitStack() as stack:
        for module, function in functions.items():
            attributes = vars(module)
            if "forward" in attributes:
                stack.callback(attributes.update, forward=attributes["forward"])
            else:
                stack.callback(attributes.pop, "forward")
            attributes["forward"] = function
        yield


@contextlib.contextmanager
def differentiating(model: nn.Module) -> Iterator[None]:
    """Record a graph for the activations alone.

    Checkpointing is off, since it would hide them, or compute them again after the hooks are gone.
    """
    checkpoints = torch.utils.checkpoint
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        mock.patch.object(
            checkpoints.CheckpointFunction, "apply", lambda run, _, *args: run(*args)
        ),
        mock.patch.object(checkpoints, "_checkpoint_without_reentrant_generator", _no_steps),
    ):
        try:
            for parameter in trained:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in trained:
                parameter.requires_grad_(True)


def first_parameter(model: nn.Module) -> Tensor | None:
    """Return a parameter in the model's precision, on the device that takes its inputs."""
    floats = (each for each in model.parameters() if each.is_floating_point())
    like = next(floats, None)
    # Weights that Accelerate keeps on disk are on no device, and it moves the inputs itself.
    return torch.empty(0, dtype=like.dtype) if like is not None and like.is_meta else like


def first_tensor(value: Any) -> Any:
    """Return the state among a module's outputs, which comes first."""
    while isinstance(value, tuple | list | Mapping) and len(value):
        value = value[_state_key(value) if isinstance(value, Mapping) else 0]
    return value


def with_first_tensor(value: Any, new: Tensor) -> Any:
    if isinstance(value, Mapping):
        value, key = copy.copy(value), _state_key(value)
        value[key] = with_first_tensor(value[key], new)  # pyright: ignore[reportIndexIssue]
        return value
    if not isinstance(value, tuple | list):
        return new
    return _with_part(value, 0, with_first_tensor(value[0], new))


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return tree_map_only(Tensor, function, value)


def copied(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


def _state_key(value: Mapping) -> Any:
    """A dict may hand on the tokens and their mask before it."""
    floats = (n for n, each in value.items() if not isinstance(each, Tensor) or is_float(each))
    return next(floats, next(iter(value)))


def _visitor(replace: Mapping[str, Any], calls: int, seen: list, keep: bool) -> Visit:
    def visit(value: Any) -> Any:
        for key, new in replace.items():
            path = address_of(key).path
            if calls > 1 and path:
                if checked_index(key, path[0], calls, "calls") != len(seen):
                    continue
                path = path[1:]
            elif calls > 1 and isinstance(new, tuple):
                if len(new) != calls:
                    raise ValueError(f"replace[{key!r}] has {len(new)} entries for {calls} calls")
                new = new[len(seen)]
            value = _replaced(key, value, path, new)
        # A copy, since a later step may work in place.
        seen.append(map_tensors(Tensor.clone, value) if keep else None)
        return value

    return visit


def _on_heads(target: Target, visits: Sequence[tuple[int, Visit]]) -> Any:
    def before(module: nn.Module, inputs: tuple) -> tuple:
        heads = list(inputs[0].chunk(target.heads, -1))
        for head, visit in visits:
            heads[head] = visit(heads[head])
        return torch.cat(heads, -1), *inputs[1:]

    return target.module.register_forward_pre_hook(before)


@contextlib.contextmanager
def _left_as_found(model: nn.Module, eval_mode: bool) -> Iterator[None]:
    training = [module for module in model.modules() if module.training and eval_mode]
    buffers = [] if eval_mode else [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
        for buffer, before in buffers:
            buffer.data.copy_(before)


def _uncompiled() -> contextlib.AbstractContextManager:
    """Hooks do not fire in a compiled graph. Nothing is compiled until Dynamo is loaded."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def _no_steps(*_: Any, **__: Any) -> Iterator[None]:
    """Stand in for what a checkpoint does before and after its function."""
    yield


def _as_tensor(given: Any, like: Tensor | None) -> Any:
    """Put an array on the device of `like`, and in its precision if both are floats."""
    if not isinstance(given, Tensor):
        if not hasattr(given, "__array__") and not isinstance(given, list):
            return given
        if (array := np.array(given)).dtype.kind not in "biuf":
            return given
        given = torch.from_numpy(array.astype(np.int64) if array.dtype.kind in "iu" else array)
    if like is None:
        return given
    return (given.to(like.dtype) if given.is_floating_point() else given).to(like.device)


def _with_part(value: Any, index: int, new: Any) -> Any:
    parts = [*value[:index], new, *value[index + 1 :]]
    return value._make(parts) if hasattr(value, "_make") else type(value)(parts)


def _replaced(key: str, value: Any, path: tuple[int, ...], new: Any) -> Any:
    if new is None:
        return value
    if path:
        index = checked_part(key, path[0], value)
        return _with_part(value, index, _replaced(key, value[index], path[1:], new))
    new = new(value) if callable(new) else new
    if isinstance(value, tuple | list) and isinstance(new, tuple | list):
        for index, part in enumerate(new):
            value = value if part is value[index] else _replaced(key, value, (index,), part)
        return value
    state = first_tensor(value)  # which an array stands for
    if not isinstance(state, Tensor) or isinstance(new, Mapping):
        return new
    new = new if isinstance(new, Tensor) else torch.from_numpy(np.array(new))
    try:
        new = new.to(state.dtype).to(state.device).expand_as(state)
    except RuntimeError as error:
        raise ValueError(
            f"{key} has shape {tuple(state.shape)}, but its replacement has {tuple(new.shape)}"
        ) from error
    return with_first_tensor(value, new.clone())


def _pick(key: str, address: Address, output: Any, seen: Mapping[str, list[Any]]) -> Any:
    calls = [output] if address.name is None else seen[address.name]
    value = calls[0] if len(calls) == 1 else tuple(calls)
    for index in address.path:
        value = tuple(value.values()) if isinstance(value, Mapping) else value
        value = value[checked_part(key, index, value)]
    return value
