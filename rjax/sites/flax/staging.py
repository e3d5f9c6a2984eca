"""Reading and replacing values inside a scan, vmap, cond, remat or jit.

Python runs the body of a transformation once, on tracers, so it can neither keep a value nor tell
which step it is at. `mark` leaves a primitive in the jaxpr instead. `evaluate` then runs the jaxpr,
giving each scan a step number as an input and the marked values as outputs.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from rjax.numerics.backend import is_traced
from rjax.sites.flax.replacements import Place, Replacement

_BRANCH = "it runs in only some branches of a cond, and the choice of branch is traced"
_CALLS = "the branches of a cond call it differently, so its calls have no fixed order"
_DERIVATIVE = "the model differentiates it"
_REMAT = core.primitives.remat_p.name


class Skeleton:
    """A pytree without its arrays, which can be a static parameter whatever else it holds."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._others = {place: leaf for place, leaf in enumerate(leaves) if not _is_array(leaf)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._structure == other._structure

    def __hash__(self) -> int:
        return self._structure.num_leaves

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self._structure.unflatten(
            self._others[place] if place in self._others else next(rest)
            for place in range(self._structure.num_leaves)
        )


@dataclasses.dataclass(frozen=True)
class Site:
    """A marked value. Its first `mapped` axes are those of the vmaps around it."""

    name: str
    skeleton: Skeleton
    read: bool
    replace: bool
    mapped: int = 0
    differentiated: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """The value of one call, stacked on its first `axes` axes by the scans and vmaps around it."""

    arrays: list[Any]
    name: str = dataclasses.field(metadata={"static": True})
    skeleton: Skeleton = dataclasses.field(metadata={"static": True})
    axes: int = dataclasses.field(default=0, metadata={"static": True})


def arrays_of(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if _is_array(leaf)]


def mark(name: str, value: Any, *, read: bool, replace: bool) -> Any:
    """Return `value`, having marked it for `evaluate` to read or to replace."""
    site = Site(name, Skeleton(value), read, replace)
    return site.skeleton.fill(_mark_p.bind(*map(jnp.asarray, arrays_of(value)), site=site))


def stage(function: Callable[[], Any]) -> tuple[Any, Skeleton]:
    """Trace a function to a jaxpr; the skeleton rebuilds its result from the jaxpr's outputs."""
    skeletons = []

    def flat() -> list[Any]:
        result = function()
        skeletons.append(Skeleton(result))
        return arrays_of(result)

    return jax.make_jaxpr(flat)(), skeletons[0]


def evaluate(
    jaxpr: Any, replacements: Mapping[str, Sequence[Replacement]]
) -> tuple[list[Any], list[Call], set[str], dict[str, str]]:
    """Return a jaxpr's outputs, the calls read, the names reached, and why others are hidden."""
    run = _Evaluation(replacements, _survey(jaxpr))
    outputs, calls = run.jaxpr(jaxpr, [], _Position(Counter(), ()))
    return outputs, calls, run.reached, run.hidden


class _Survey(NamedTuple):
    """The layout of each name's calls, and the names for which it depends on a cond."""

    layouts: dict[str, list[tuple]]
    uneven: set[str]

    def counts(self) -> Counter[str]:
        return Counter({name: len(calls) for name, calls in self.layouts.items()})


class _Position(NamedTuple):
    """The number of earlier calls of each name, and the step of each enclosing scan."""

    calls: Counter[str]
    steps: tuple[Place, ...]


class _Evaluation:
    """An interpreter that rebuilds each transformation with marks in it, and binds the rest."""

    def __init__(self, replacements: Mapping[str, Sequence[Replacement]], whole: _Survey) -> None:
        self.replacements, self.whole = replacements, whole
        self.reached: set[str] = set()
        self.hidden: dict[str, str] = {}

    def jaxpr(self, closed: Any, inputs: Sequence[Any], at: _Position) -> tuple[list, list[Call]]:
        jaxpr, calls = _opened(closed), []
        values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        values |= zip(jaxpr.invars, inputs, strict=True)
        # Values are dropped after their last use, as they are when a model runs by itself.
        last = {id(var): step for step, eqn in enumerate(jaxpr.eqns) for var in eqn.invars}
        last |= {id(var): -1 for var in jaxpr.outvars}

        def read(var: Any) -> Any:
            return var.val if isinstance(var, core.Literal) else values[var]

        for step, eqn in enumerate(jaxpr.eqns):
            marked, operands = _survey_equation(eqn), [read(var) for var in eqn.invars]
            with eqn.ctx.manager:
                results, found = self._equation(eqn, operands, marked, at)
            values |= zip(eqn.outvars, results, strict=True)
            calls, at = calls + found, at._replace(calls=at.calls + marked.counts())
            for var in eqn.invars:
                if last[id(var)] == step and not isinstance(var, core.Literal):
                    values.pop(var, None)
        return [read(var) for var in jaxpr.outvars], calls

    def _equation(
        self, eqn: Any, inputs: list, marked: _Survey, at: _Position
    ) -> tuple[list, list[Call]]:
        primitive, params = eqn.primitive, eqn.params
        if primitive is _mark_p:
            return self._mark(params["site"], inputs, at)
        if marked.layouts:
            if primitive.name == "scan":
                return self._scan(params, inputs, at)
            if primitive.name == "cond":
                return self._cond(params["branches"], inputs, marked.uneven, at)
            if primitive.name == "jit":
                return self.jaxpr(params["jaxpr"], inputs, at)
            if primitive.name == _REMAT:
                body = functools.partial(self.jaxpr, params["jaxpr"], at=at)
                return jax.checkpoint(body, policy=params["policy"])(inputs)
            reason = f"it runs inside JAX's {primitive.name!r} operation, which is closed to rjax"
            for name in _left_to_replace(eqn):
                raise cannot_single_out(name, reason)
            self.hidden |= dict.fromkeys(marked.layouts, reason)
        results = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return list(results) if primitive.multiple_results else [results], []

    def _mark(self, site: Site, arrays: list, at: _Position) -> tuple[list, list[Call]]:
        name, total = site.name, len(self.whole.layouts[site.name])
        self.reached.add(name)

        def replace(arrays: list, places: tuple[Place, ...], mapped: int) -> list:
            if mapped:
                size = len(arrays[0])
                return jax.vmap(
                    lambda one, i: replace(one, (*places, Place(i, size, "members")), mapped - 1)
                )(arrays, jnp.arange(size))
            value = site.skeleton.fill(arrays)
            for replacement in self.replacements[name]:
                value = replacement.apply(value, places)
            return arrays_of(value)

        if site.replace:
            if site.differentiated or (total > 1 and name in self.whole.uneven):
                raise cannot_single_out(name, _DERIVATIVE if site.differentiated else _CALLS)
            call = (Place(at.calls[name], total, "calls"),) * (total > 1)
            arrays = replace(arrays, (*call, *at.steps), site.mapped)
        return arrays, [Call(arrays, name, site.skeleton, len(at.steps) + site.mapped)] * site.read

    def _scan(self, params: Mapping, inputs: list, at: _Position) -> tuple[list, list[Call]]:
        if "ft_in" in params:  # how newer versions of JAX describe the operands
            fixed, first, sliced = map(list, params["ft_in"].update(inputs).unpack())
        else:
            start, stop = params["num_consts"], params["num_consts"] + params["num_carry"]
            fixed, first, sliced = inputs[:start], inputs[start:stop], inputs[stop:]

        def step(carry: list, given: tuple) -> tuple[list, tuple]:
            inner = at._replace(steps=(*at.steps, Place(given[0], params["length"], "steps")))
            outputs, calls = self.jaxpr(params["jaxpr"], [*fixed, *carry, *given[1]], inner)
            return outputs[: len(first)], (outputs[len(first) :], calls)

        options = {name: params[name] for name in ("reverse", "unroll")}
        numbers = np.arange(params["length"], dtype=np.int32)
        last, (stacks, calls) = lax.scan(step, first, (numbers, sliced), **options)
        return [*last, *stacks], calls

    def _cond(
        self, branches: Sequence[Any], inputs: list, uneven: set[str], at: _Position
    ) -> tuple[list, list[Call]]:
        choice, *operands = inputs
        if not is_traced(choice):
            return self.jaxpr(branches[int(choice)], operands, at)

        def take(branch: Any, operands: list) -> tuple[list, list[Call]]:
            outputs, calls = self.jaxpr(branch, operands, at)
            self.hidden |= {call.name: _BRANCH for call in calls if call.name in uneven}
            shared = (call for call in calls if call.name not in uneven)
            return outputs, sorted(shared, key=lambda call: call.name)

        return lax.switch(choice, [functools.partial(take, one) for one in branches], operands)


def cannot_single_out(name: str, reason: str) -> ValueError:
    return ValueError(
        f"the calls and steps of {name!r} cannot be replaced one by one: {reason}; "
        "give replace= one array or function for all of them"
    )


def _left_to_replace(eqn: Any) -> Iterator[str]:
    if eqn.primitive is _mark_p and eqn.params["site"].replace:
        yield eqn.params["site"].name
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in _opened(jaxpr).eqns:
            yield from _left_to_replace(inner)


def _survey(jaxpr: Any) -> _Survey:
    return _in_turn([_survey_equation(eqn) for eqn in _opened(jaxpr).eqns])


def _survey_equation(eqn: Any) -> _Survey:
    if eqn.primitive is _mark_p:
        site, types = eqn.params["site"], [(v.aval.shape, v.aval.dtype) for v in eqn.invars]
        return _Survey({site.name: [(site.skeleton, site.mapped, types)]}, set())
    parts = [_survey(inner) for inner in core.jaxprs_in_params(eqn.params)]
    layouts, uneven = _in_turn(parts)
    for name, calls in layouts.items():
        if eqn.primitive.name == "scan":
            layouts[name] = [(eqn.params["length"], *call) for call in calls]
        elif eqn.primitive.name == "cond":
            choices = [part.layouts.get(name, []) for part in parts]
            layouts[name] = max(choices, key=len)
            uneven |= {name for choice in choices if choice != choices[0]}
    return _Survey(layouts, uneven)


def _in_turn(parts: Sequence[_Survey]) -> _Survey:
    whole = _Survey({}, set())
    for part in parts:
        whole.uneven.update(part.uneven)
        for name, calls in part.layouts.items():
            whole.layouts.setdefault(name, []).extend(calls)
    return whole


def _opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _is_array(leaf: Any) -> bool:
    numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    return numeric or isinstance(leaf, jax.Array)


def _batch(arrays: Sequence[Any], axes: Sequence[Any], *, site: Site) -> tuple[Any, list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    moved = [batching.bdim_at_front(array, axis, size) for array, axis in pairs]
    site = dataclasses.replace(site, mapped=site.mapped + 1)
    return _mark_p.bind(*moved, site=site), [0] * len(moved)


def _differentiate(arrays: Sequence[Any], tangents: Sequence[Any], *, site: Site) -> tuple:
    site = dataclasses.replace(site, differentiated=True)
    return _mark_p.bind(*arrays, site=site), list(tangents)


# The identity, so that a mark which `evaluate` cannot reach does no harm.
_mark_p = core.Primitive("rjax_mark")
_mark_p.multiple_results = True
_mark_p.def_impl(lambda *arrays, site: arrays)
_mark_p.def_abstract_eval(lambda *types, site: types)
mlir.register_lowering(_mark_p, lambda context, *arrays, site: arrays)
batching.primitive_batchers[_mark_p] = _batch
ad.primitive_jvps[_mark_p] = _differentiate
