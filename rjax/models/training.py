"""One training loop for every model."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh

from rjax.inputs.arguments import require_count
from rjax.models import replicas
from rjax.models import state as states
from rjax.models.checkpoints import InMemory, OnDisk
from rjax.models.run import Log, Run
from rjax.models.state import State

Metrics = Mapping[str, Array]
Loss = Callable[[Any, Any], Array | tuple[Array, Metrics]]

_DATA_STREAM = 2**31 - 1  # `nnx.Rngs` folds in 0, 1, 2, …


def train(
    build: states.Build,
    sample: Callable[[Array], Any],
    loss: Loss,
    *,
    optimizer: optax.GradientTransformation,
    steps: int,
    seeds: Sequence[int] = (0,),
    evaluate: Callable[[Any], Metrics] | None = None,
    until: Callable[[Log], Any] | None = None,
    optimum: float | None = None,
    log_every: int = 100,
    checkpoint_every: int | None = None,
    directory: str | os.PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Callable[[Log], Any] | None = None,
    mesh: Mesh | None = None,
) -> Run:
    """Train one model for each seed, all at once, with the data drawn on the device.

    Args:
        build: From `nnx.Rngs` to a model.
        sample: From a key to a batch. The key depends only on the seed and the step.
        loss: From the model and a batch to a number, or to (number, {name: number}).
        optimizer: An Optax optimiser.
        steps: The total number of updates, those before a resume included.
        seeds: Different integers, each of which sets one model's weights and batches.
        evaluate: From the model to {name: number}, for each entry of the log.
        until: Given each `Log`; training ends before `steps` once it returns true.
        optimum: The least possible loss, to show beside it.
        log_every: The steps fused into one call. The log has their mean loss.
        checkpoint_every: A multiple of `log_every`. The first and last steps are always kept.
        directory: Where to keep checkpoints, instead of in memory: a local folder or a `gs://` one.
            If it has some, training goes on from the last, to the result of an unbroken run.
        settings: JSON values to store. A run is not resumed with others, so put here whatever
            defines the data, the loss and the optimiser.
        progress: Called with each `Log`; `print` will do.
        mesh: Devices to split the first axis of each batch over, to the result of one device. If
            they belong to several processes, each makes the same call, with a shared `directory`.

    Returns:
        A `Run`: the trained `model`, its checkpoints and the `history` of the log.

    Raises:
        FloatingPointError: If the loss or a parameter stops being finite. Checkpoints stay.

    Example:
        >>> import optax, rjax
        >>> from flax import nnx
        >>> build = lambda rngs: nnx.Dict(w=nnx.Param(0.0))
        >>> sample, loss = lambda key: 4.0, lambda model, target: (model.w - target) ** 2
        >>> run = rjax.models.train(
        ...     build, sample, loss, optimizer=optax.sgd(0.25), steps=3, log_every=1
        ... )
        >>> print(run.history["loss"], run.model.w[...])
        [[16.  4.  1.]] 3.5
    """
    steps, log_every = require_count("steps", steps), require_count("log_every", log_every)
    if (
        checkpoint_every is not None
        and require_count("checkpoint_every", checkpoint_every) % log_every
    ):
        raise ValueError(f"checkpoint_every must be a multiple of log_every, {log_every}")
    record = _new_record(seeds, settings, optimum)
    mesh = replicas.checked_mesh(mesh, on_disk=directory is not None)
    store = InMemory() if directory is None else OnDisk(directory)
    is_new, done = not store.steps(), max(store.steps(), default=0)
    if mesh is not None and directory is not None:
        replicas.require_same_step(done, mesh, directory)

    with contextlib.nullcontext() if mesh is None else jax.set_mesh(None):
        graph, state = states.initial(build, record["seeds"])
        state = state._replace(optimizer=jax.jit(jax.vmap(optimizer.init))(state.params))
        if isinstance(store, OnDisk) and not is_new:
            record = _resumed_record(store, record, steps)
            state = states.from_arrays(store.arrays(done), state)

    advance = _compile(graph, sample, loss, optimizer, evaluate, mesh)

    def last_log() -> Log:
        values = {name: np.array(log[-1]) for name, log in record["history"].items()}
        return Log(done, steps, values, record["optimum"])

    def is_over() -> bool:
        return done == steps or bool(done and until is not None and until(last_log()))

    over = is_over()
    while not over:
        count = min(steps, (done // log_every + 1) * log_every) - done
        before = state
        state, metrics, finite = advance(state, np.array(record["seeds"], np.uint32), done, count)
        if not (finite := np.asarray(finite)).all():
            raise FloatingPointError(
                f"seed {record['seeds'][np.argmin(finite)]} stopped being finite between steps "
                f"{done} and {done + count}; check the data, or lower the learning rate"
            )
        if is_new and done == 0:  # only now, so that a run that cannot start leaves nothing
            store.save(0, states.to_arrays(before), record)
        done += count
        record["steps"].append(done)
        for name in dict.fromkeys(["loss", *metrics]):
            record["history"].setdefault(name, []).append(np.asarray(metrics[name]).tolist())
        if (over := is_over()) or (checkpoint_every and done % checkpoint_every == 0):
            store.save(done, states.to_arrays(state), record)
        if progress is not None:
            progress(last_log())
    return Run(graph, state, store, record)


def _new_record(seeds: Any, settings: Mapping | None, optimum: float | None) -> dict[str, Any]:
    numbers = [require_count("seeds", seed, 0) for seed in seeds] if np.ndim(seeds) == 1 else []
    if not numbers or len(set(numbers)) < len(numbers) or max(numbers) >= 2**31:
        raise ValueError(f"seeds must list different integers below 2³¹, such as [0, 1]: {seeds!r}")
    return {
        "seeds": numbers,
        "settings": json.loads(json.dumps(dict(settings or {}))),
        "optimum": None if optimum is None else float(optimum),
        "steps": [],
        "history": {},
    }


def _resumed_record(store: OnDisk, new: dict[str, Any], steps: int) -> dict[str, Any]:
    saved = store.record()
    before, now = ({"seeds": r["seeds"]} | r["settings"] for r in (saved, new))
    for name in before | now:
        if not _alike(before.get(name), now.get(name)):
            raise ValueError(
                f"{store.directory} holds a run with {name} {before.get(name)!r}, not "
                f"{now.get(name)!r}; choose another directory"
            )
    if store.steps()[-1] > steps:
        raise ValueError(f"{store.directory} is at step {store.steps()[-1]}, beyond steps={steps}")
    return saved


def _alike(first: Any, second: Any) -> bool:
    """Compare two settings, letting floats differ in their last digits as machines do."""
    floats = isinstance(first, float) and isinstance(second, float)
    return math.isclose(first, second, rel_tol=1e-6) if floats else first == second


def _compile(
    graph: Any,
    sample: Callable[[Array], Any],
    loss: Loss,
    optimizer: optax.GradientTransformation,
    evaluate: Callable[[Any], Metrics] | None,
    mesh: Mesh | None,
) -> Callable[..., tuple[State, Metrics, Array]]:
    """Return a compiled function that takes `count` steps for every seed."""
    if mesh is not None:
        sample = replicas.split_batches(sample, mesh)

    def objective(params: Any, other: Any, batch: Any) -> tuple[Array, tuple[Any, Metrics]]:
        model = states.merge(graph, State(params, other))
        result = loss(model, batch)
        value, metrics = result if isinstance(result, tuple) else (result, {})
        return value, (states.updated(other, model), {**metrics, "loss": value})

    def step(state: State, key: Array) -> tuple[State, Metrics]:
        differentiate = jax.grad(objective, has_aux=True)
        gradient, (other, metrics) = differentiate(state.params, state.other, sample(key))
        updates, memory = optimizer.update(gradient, state.optimizer, state.params)
        return State(optax.apply_updates(state.params, updates), other, memory), metrics

    def one_seed(state: State, seed: Array, numbers: Array) -> tuple[State, Metrics, Array]:
        stream = jax.random.fold_in(jax.random.key(seed), _DATA_STREAM)
        keys = jax.vmap(functools.partial(jax.random.fold_in, stream))(numbers)
        state, logged = lax.scan(step, state, keys)
        metrics = {name: values.mean() for name, values in logged.items()}
        if evaluate is not None:
            model = states.merge(graph, state)
            model.eval()
            metrics = {name: jnp.mean(value) for name, value in evaluate(model).items()} | metrics
        numbers_to_check = (metrics["loss"], *jax.tree.leaves(state.params))
        return state, metrics, jnp.array([jnp.isfinite(a).all() for a in numbers_to_check]).all()

    def advance(state: State, seeds: Array, first: Array, count: int) -> Any:
        numbers = first + jnp.arange(count)
        if len(seeds) > 1 and (mesh is not None or jax.default_backend() != "cpu"):
            return jax.vmap(one_seed, (0, 0, None))(state, seeds, numbers)
        # XLA's batched products are slower on a CPU than as many plain ones.
        return lax.map(lambda one: one_seed(one[0], one[1], numbers), (state, seeds))

    if mesh is None:
        return jax.jit(advance, static_argnums=3)
    return replicas.replicated(advance, mesh, static_argnums=3)
