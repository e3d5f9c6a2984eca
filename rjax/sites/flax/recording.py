"""One run of a hooked model, in which the values that pass the hooks are read and replaced."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import jax
from jax.extend.core import get_opaque_trace_state, take_current_trace

from rjax.sites.flax import staging
from rjax.sites.flax.replacements import Place, Replacement
from rjax.sites.flax.staging import Call, Skeleton, arrays_of

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_CLASH = "a submodule and a sown value have this one name; rename either"
_UNTRACEABLE = (
    "the model has to be traced for that, but its Python code needs the values of arrays; "
    "write it so that it runs under jax.jit"
)


class _NeedsStaging(BaseException):
    """Ends a direct run. It is no `Exception`, so that a model's own handlers let it pass."""


@dataclasses.dataclass(eq=False)
class Recorder:
    """What the hooks report to. It is compared by identity, so `nnx.jit` reuses no other run.

    Attributes:
        wanted: The names to read. None is all.
        replacements: What to put in place of the output of each named submodule.
        way: "direct" gives up at a value inside a transformation, "staged" marks it for
            `staging.evaluate`, and "blind" notes it as hidden.
        calls: The values that were read, in order.
        visits: How often each submodule's hook ran.
        finished: The submodules whose hook ran, in that order.
        reducers: For each sown name, the function that combines its values.
        hidden: For each name that could not be read, the reason.
        aliases: For each further name of a shared submodule, its first.
    """

    wanted: Collection[str] | None
    replacements: Mapping[str, Sequence[Replacement]]
    way: Literal["direct", "staged", "blind"]
    calls: list[Call] = dataclasses.field(default_factory=list)
    visits: Counter[str] = dataclasses.field(default_factory=Counter)
    reducers: dict[str, Callable[[list], Any]] = dataclasses.field(default_factory=dict)
    finished: dict[str, None] = dataclasses.field(default_factory=dict)
    hidden: dict[str, str] = dataclasses.field(default_factory=dict)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    _tuples: dict[str, int] = dataclasses.field(default_factory=dict)
    _marked: set[str] = dataclasses.field(default_factory=set)
    _level: Any = None

    def run(self, model: Callable[["Recorder"], Any]) -> Any:
        """Run a function that reports to this recorder, and return its result."""

        def call() -> Any:
            self._level = get_opaque_trace_state()
            return model(self)

        if self.way != "staged":
            result = call()
            for name, count in self._tuples.items():
                if (calls := self.visits[name]) != count:
                    raise ValueError(f"{name} has {calls} calls, but {count} replacements")
        else:
            jaxpr, skeleton = staging.stage(call)
            outputs, self.calls, reached, self.hidden = staging.evaluate(jaxpr, self.replacements)
            for name in self._marked - reached - self.hidden.keys():  # in a branch not taken
                self.visits[name] = 0
            result = skeleton.fill(outputs)
        self.hidden |= {name: _CLASH for name in self.reducers if self.visits[name]}
        return result

    def release(self) -> None:
        """Drop the activations, since the cache of a jitted submodule may keep this recorder."""
        self.calls = []

    def concerns(self, name: str) -> bool:
        """Return whether a submodule's output, or a value that it may sow, is asked for."""
        if self.wanted is None or name in self.replacements:
            return True
        return any(name in (other, other.rpartition(".")[0]) for other in self.wanted)

    def output(self, name: str, value: Any) -> Any:
        """Take the output of a submodule, and return what the model is to go on with."""
        if self._is_rehearsal():
            return value
        number, replacements = self.visits[name], self.replacements.get(name, ())
        self.visits[name] += 1
        self.finished[name] = None
        if all(one.is_uniform(value) for one in replacements):
            for one in replacements:
                value = one.apply(value, ())
        elif self.way == "staged":
            return self._mark(name, value, replace=True)
        elif self._is_outermost() and not any(one.path for one in replacements):
            for one in replacements:
                value = self._replace_call(name, number, one, value)
        elif self.way == "direct":
            raise _NeedsStaging
        else:
            raise staging.cannot_single_out(name, _UNTRACEABLE)
        return self._read(name, value)

    def sow(self, name: str, value: Any, reduce_fn: Any = None, init_fn: Any = None) -> None:
        """Take a sown value, with the arguments of Flax's `sow`."""

        def reduce(values: list) -> Any:
            append = reduce_fn or (lambda earlier, value: (*earlier, value))
            return functools.reduce(append, values, (init_fn or tuple)())

        if not self._is_rehearsal():
            self.reducers[name] = reduce if reduce_fn or init_fn else tuple
            self._read(name, value)

    def _read(self, name: str, value: Any) -> Any:
        if not self._wants(name):
            return value
        if self.way == "staged":
            return self._mark(name, value, replace=False)
        if self._is_outermost():
            self.calls.append(Call(arrays_of(value), name, Skeleton(value)))
        elif self.way == "direct":
            raise _NeedsStaging
        else:
            self.hidden[name] = f"it runs inside a transformation; {_UNTRACEABLE}"
        return value

    def _mark(self, name: str, value: Any, *, replace: bool) -> Any:
        self._marked.add(name)
        return staging.mark(name, value, read=self._wants(name), replace=replace)

    def _replace_call(self, name: str, number: int, one: Replacement, value: Any) -> Any:
        if not one.is_for_each(value):
            return one.apply(value, ())
        count = self._tuples[name] = len(one.new)  # checked once the calls have been counted
        return one.apply(value, [Place(number, count, "calls")]) if number < count else value

    def _wants(self, name: str) -> bool:
        return self.wanted is None or name in self.wanted

    def _is_outermost(self) -> bool:
        return get_opaque_trace_state() == self._level

    def _is_rehearsal(self) -> bool:
        """Detect the extra pass in which `nn.scan` partially evaluates its body.

        A value that is the same at every step would escape from that pass as a call of its own.
        A jit inside it is no rehearsal, since the real pass reuses its trace.
        """
        if self._is_outermost():
            return False
        with take_current_trace() as trace:
            while trace is not None and type(trace).__name__ != "JaxprTrace":
                origin = getattr(getattr(trace, "frame", None), "debug_info", None)
                if getattr(origin, "traced_for", None) == "jit":
                    return False
                trace = getattr(trace, "parent_trace", None)
        return trace is not None


def record(
    model: Callable[[Recorder], Any],
    wanted: Collection[str] | None,
    replacements: Mapping[str, Sequence[Replacement]],
) -> tuple[Any, Recorder]:
    """Run a hooked model directly if that reaches all that is asked for, and else by its jaxpr."""
    recorder = Recorder(wanted, replacements, "direct")
    with contextlib.suppress(_NeedsStaging):
        return recorder.run(model), recorder
    recorder.release()
    with contextlib.suppress(*_NEEDS_VALUES):
        recorder = Recorder(wanted, replacements, "staged")
        return recorder.run(model), recorder
    recorder = Recorder(wanted, replacements, "blind")
    return recorder.run(model), recorder


def list_names(model: Callable[[Recorder], Any]) -> Recorder:
    """Return a recorder that has met every name, computing nothing if the model can be traced."""
    recorder = Recorder(None, {}, "blind")
    try:
        staging.stage(lambda: recorder.run(model))
    except _NEEDS_VALUES:
        recorder = Recorder(None, {}, "blind")
        recorder.run(model)
    recorder.release()
    return recorder
