"""The flags by which Flax modules choose between training and evaluation, and how to set them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rjax.inputs.arguments import parameters_of
from rjax.numerics.backend import is_traced

# Each flag's value in evaluation: Flax's own three, then the names that its users give theirs.
FLAGS = {
    "deterministic": True,
    "use_running_average": True,
    "update_stats": False,
    "train": False,
    "training": False,
    "is_train": False,
    "is_training": False,
    "enable_dropout": False,
}


def asks_for_training(method: Callable[..., Any], inputs: tuple, options: Mapping) -> bool:
    """Return whether the user's own arguments to a bound method set a flag for training."""
    given = dict(zip(_positional(parameters_of(method)), inputs, strict=False)) | dict(options)
    return any(_may_train(name, value) for name, value in given.items())


def evaluation_attributes(module: Any) -> dict[str, bool]:
    """Return new values for the attributes of a module that hold it in training mode."""
    held = vars(module)
    return {
        name: value
        for name, value in FLAGS.items()
        if isinstance(held.get(name), bool | np.bool_) and held[name] != value
    }


def evaluation_arguments(
    module: Any, method: Callable[..., Any], inputs: tuple, options: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    """Return the arguments for a module's bound method, with its flags set for evaluation."""
    parameters = parameters_of(method)
    places = dict(zip(_positional(parameters), range(len(inputs)), strict=False))
    new_inputs, new_options = list(inputs), dict(options)
    for name in FLAGS.keys() & (parameters.keys() | options.keys()):
        default = parameters[name].default if name in parameters else None
        value = inputs[places[name]] if name in places else options.get(name, default)
        if value is None:  # defers to the attribute; Linen refuses a flag that is given both ways
            change = FLAGS[name] and vars(module).get(name) is None
        else:
            change = value is inspect.Parameter.empty or _may_train(name, value)
        # A flag that is right already is not passed, since a jitted method would trace it.
        if change and name in places:
            new_inputs[places[name]] = FLAGS[name]
        elif change:
            new_options[name] = FLAGS[name]
    return tuple(new_inputs), new_options


def _may_train(name: str, value: Any) -> bool:
    if name not in FLAGS or getattr(value, "shape", ()) != ():
        return False
    if isinstance(value, int):
        return value == (not FLAGS[name])
    is_flag = getattr(value, "dtype", None) == np.bool_
    return is_flag and (is_traced(value) or bool(value) != FLAGS[name])


def _positional(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [name for name, parameter in parameters.items() if parameter.kind in kinds]
