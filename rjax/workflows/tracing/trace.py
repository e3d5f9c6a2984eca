"""`trace`: what every layer of a model holds, beside what the model uses."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rjax.causal.algorithms import Algorithm, checked_algorithms
from rjax.causal.changes import STEPS, Changes
from rjax.causal.counterfactuals import Counterfactual
from rjax.causal.estimates import checked_level
from rjax.causal.experiment import Experiment, fitted_metric
from rjax.causal.rankings import Checks, Ranking, ranked
from rjax.causal.swaps import EffectSwaps
from rjax.causal.traces import Findings
from rjax.causal.trials import TrialSwaps
from rjax.causal.verdicts import checked_steps, judged
from rjax.inputs.arguments import checked_ranks, require_count
from rjax.io.journal import Kept
from rjax.io.schema import stored_as
from rjax.kernels.dot import Linear
from rjax.kernels.gradients import Gradients
from rjax.numerics import devices, memory
from rjax.report.content import TraceReport
from rjax.routing.metric import checked_request, whole_rounds
from rjax.routing.options import KernelOption, Method, RidgeOption, checked_options
from rjax.sites.adapter import Module, adapter_for
from rjax.sites.inputs import Inputs
from rjax.sites.model import Model
from rjax.sites.names import HEADS
from rjax.sites.opening import Choice, default_y_at, opened
from rjax.sites.positions import At, SeveralAt
from rjax.workflows.files.output import reserved, write_report
from rjax.workflows.tracing import trace_maps
from rjax.workflows.tracing.circuit import ROUTED, TOLERANCE, Prepared, Settings
from rjax.workflows.tracing.contrast import CHECKED, counterfactuals
from rjax.workflows.tracing.fit import SOLVER_SQUARES, Fit, FitOptions
from rjax.workflows.tracing.held_out import HeldOut
from rjax.workflows.tracing.input_view import input_views
from rjax.workflows.tracing.loud_start import loud_sites
from rjax.workflows.tracing.resuming import Notes, digest, job_identity
from rjax.workflows.tracing.trace_maps import Counterfactuals

Progress = Callable[[str], None]

# Swaps run on as many positions as take a model this many multiplications, within these limits.
_SWAP_WORK, _FEWEST_SWAPPED, _MOST_SWAPPED = 2**37, 1024, 16384
_FEWEST_PAIRS = 128
_WIDEST_EXACT = 4  # a Y that gets a backward pass for each column


@stored_as("trace", "layers interchange contrasts similarity control settings maps circuit")
class Trace(Findings):
    """What `trace` finds.

    Attributes:
        layers: By name, each with `present` and `used`, its `observed` and `causal` routing, and
            the `effects` of the variables.
        interchange: The test of the algorithms, if there are any. `verdict` is its verdict.
        contrasts: With `against`, each layer and head's `estimate`, the largest first, and for the
            top ones the effect when `swapped`.
        similarity: The linear CKA of each two layers.
        control: The same findings for the `untrained` model.
        settings: What was traced, and on how many rows.
        maps: Layers by positions, for each variable, and under None for whole states.
        circuit: If it was asked for, what `rjax.circuit` finds.
    """

    def write(self, folder: str | os.PathLike[str], *, tokens: Any = None) -> None:
        """Write the page `report.html` and its figures, `trace.json`.

        Args:
            folder: Where to. It is made if it is not there.
            tokens: For each sequence, the text of each position, to show for the modes.

        Returns:
            Nothing.
        """
        with reserved(folder) as out:
            write_report(TraceReport(self, tokens), out, _quiet)


def trace(
    model: Module,
    inputs: Any,
    *,
    layers: str | Sequence[str] | None = None,
    y: str | Callable[..., Any] | None = None,
    x: Any = None,
    at: SeveralAt = "all",
    y_at: At | None = None,
    variables: Mapping[str, Any] | None = None,
    algorithms: Any = None,
    against: Any = None,
    in_against: Mapping[str, Any] | None = None,
    circuit: bool = False,
    maps: bool | None = None,
    untrained: Module | None = None,
    refine: int = 0,
    metric: Any = None,
    cotangents: int | None = None,
    mask: Any = None,
    groups: Any = None,
    held_out: float = 0.5,
    swapped: int | None = None,
    level: float = 0.9,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption | None = None,
    ridge: RidgeOption = None,
    method: Method | None = None,
    batch_size: int | None = None,
    options: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | Kept | None = None,
    progress: Progress | None = None,
    key: Array | None = None,
) -> Trace:
    """Find what each layer of a model holds, and what the model uses.

    On half of the sequences, each backward pass gives all layers' gradients, for an observed and
    a causal routing of each. On the other half, it swaps each layer and variable.
    Rows stay on the model's device, and memory does not grow with their number. The model runs in
    evaluation mode, unchanged.

    Args:
        model: A PyTorch module, an NNX module, or a Linen module that is bound to its variables.
        inputs: An array whose first axis is the sequences; or a tuple or a dict of such, for the
            model's positional or keyword arguments.
        layers: Names or patterns, as for `models.capture`. None is the model's numbered blocks.
        y: A layer's name, or a function of the model's output. If it has an argument `rows`, that
            gets the numbers of the batch's sequences. None is the output, or its `logits`.
        x: An array or a function of the inputs. None is the first input, or for tokens the codes
            of each one and its context. A layer whose rows have neither gets no σ and no R.
        at: The positions of a layer that are its rows: "all", "first" or "last"; a number, or one
            for each sequence, among its real tokens and from the end if negative; or booleans by
            position. A dict of those, or "each", gives layers such as "h.5@subject" or "h.5@3".
        y_at: Where Y is read, in the same way. None is `at` if that is "all" or "first", and else
            "last".
        variables: As for `causal.effects`; a value may be a function of the inputs.
        algorithms, refine: As for `causal.interchange`.
        against: Counterfactual inputs, which line up with `inputs`. Layers and attention heads are
            ranked by how much of the change in Y they carry, as by `contrast`. Or a dict from the
            names of variables to inputs in which only that one differs: their `used` is then
            measured, and not estimated. Its key None holds any inputs to rank by.
        in_against: For some variables, their values in those inputs to rank by.
        circuit: Whether to find the `rjax.circuit` for them, which says what each edge carries of
            the variables `in_against`.
        maps: Whether to map layers by positions, for a model of tokens. None does so if there are
            variables or counterfactuals, or each sequence has one Y.
        untrained: The same architecture with random weights, which is traced as a control.
        metric: As for `causal.route`. None is "logits" if the output has those of one softmax.
        cotangents: The backward passes for each batch. None is one; or, if each sequence has one
            Y of at most four columns, one for each, which is exact.
        mask: True at real positions: an array, or a function of the inputs. None is the inputs'
            `attention_mask`, if they have one.
        groups, held_out, level: As for `causal.effects`.
        swapped: The most held-out positions to run swaps on, in at least 8 sequences. None is
            16,384 for a small model, and down to 1,024 for a large one; and with variables and one
            Y for each sequence, at least 128 sequences.
        k, kernel, ridge, method: As for `route_stream`, but None is a linear kernel, which is
            standardised if a few columns hold most of a layer's variance.
        batch_size: The most sequences in a pass. None goes by the device's free memory.
        options: Static keyword arguments for the model.
        checkpoint: A folder for progress, from which the same call goes on after a kill, if the
            weights, inputs and Y are still the same. Algorithms are tried again.
        progress: Is called with a line of text at each step.
        key: Chooses all that is random. None is a fixed key.

    Returns:
        A `Trace`, with `layers`, a `verdict`, `table()` and `write(folder)`.

    Raises:
        MemoryError: At the start, if the layers are too wide or too many.

    Example:
        >>> import numpy as np, rjax
        >>> from flax import nnx
        >>> model = rjax.models.MLP(3, 1, widths=[16, 16], rngs=nnx.Rngs(0))
        >>> x = np.random.default_rng(0).normal(size=(2000, 3))
        >>> t = rjax.trace(model, x, layers=["hidden.*"], variables={"a": x[:, 0]})
        >>> print({name: round(layer.used, 2) for name, layer in t.layers.items()})
        {'hidden.0': 1.0, 'hidden.1': 1.0}
    """
    adapter, given = adapter_for(model, options or {}), Inputs.of(inputs, mask)
    request, progress = checked_request(metric, cotangents), progress or _quiet
    logits = None if metric is None else request.metric == "logits"
    variables = {} if variables is None else variables
    changed = _by_variable(against, given, variables)
    against = changed.pop(None, None)
    choice = Choice(
        layers,
        y,
        at,
        y_at,
        logits,
        batch_size,
        against is not None,
        maps is not False or against is not None,
    )
    with_heads = opened(adapter, given, choice)
    others = None if against is None else counterfactuals(with_heads, against, mask)
    subject = with_heads.only(name for name in with_heads.sites if name not in with_heads.heads)
    _require_memory(subject)

    experiment = Experiment(subject, variables, groups, held_out, key)
    experiment.loud = loud_sites(subject)
    fitting = checked_options(Linear() if kernel is None else kernel, ridge, method, key)
    views, ranks = input_views(subject, x), checked_ranks(k)
    job = _Job(
        FitOptions(views, fitting, kernel is None, ranks, _cotangents(subject, request)),
        request,
        [] if algorithms is None else checked_algorithms(algorithms, experiment.names),
        checked_steps(refine, untrained),
        _swapped(experiment, swapped),
        {name: counterfactuals(subject, each, mask) for name, each in changed.items()},
        checked_level(level),
    )
    settings = _settings(type(model).__name__, choice, with_heads, experiment, job)

    pairs = Counterfactuals(others, _with_both(variables, in_against, others), job.changed)
    if circuit and others is None:
        raise ValueError("a circuit needs against=, the counterfactual inputs")
    named = at if isinstance(at, Mapping) else None
    asked = Settings(named, ROUTED, STEPS, TOLERANCE, held_out, level, key)
    plan = Prepared.of(model, subject, others, pairs.values, asked) if circuit and others else None
    if maps is None:
        maps = bool(variables) or others is not None or subject.y_rows.is_single

    @functools.cache
    def identity(traced: Experiment) -> str:
        but_functions = job._replace(fit=job.fit._replace(x={}), algorithms=[])
        return job_identity(traced, views, (but_functions, settings, options))

    with checkpoint if isinstance(checkpoint, Kept) else Kept(checkpoint) as kept:
        notes = Notes(kept, "trace", lambda: identity(experiment), progress)
        found, trials = _traced(experiment, job, settings, notes)
        ranking, control, control_trials, stages = Ranking(), None, None, [notes]

        def changes(stage: str, model: Model, against: Inputs, groups: np.ndarray) -> Changes:
            stages[-1].finish()
            given = stage, against, in_against
            notes = Notes(
                kept,
                f"pairs-{len(stages)}",
                lambda: digest([identity(experiment), given]),
                progress,
            )
            stages.append(notes)
            return Changes(model, against, groups, request, notes, notes.state)

        if others is not None:
            checks = Checks(STEPS, CHECKED, job.level)
            ranking = ranked(changes("ranking", with_heads, others, experiment.units), checks, {})
        mapped = trace_maps.of_swaps(found.layers)
        if maps and not mapped:
            mapped = trace_maps.of_gradients(
                experiment, variables, pairs, job.swapped, changes, level
            )
        edges = None
        if plan is not None and others is not None:
            edges = plan.found(changes("circuit", plan.model, others, experiment.units))
        stages[-1].finish()
        if untrained is not None:
            choice = choice._replace(logits=subject.logits, heads=False, entries=False)
            other = experiment.on(opened(adapter_for(untrained, options or {}), given, choice))
            notes = Notes(
                kept, "control", lambda: identity(other), lambda line: progress(f"Control. {line}")
            )
            control, control_trials = _traced(other, job, settings, notes)
            notes.finish()
    interchange = judged(trials, control_trials, job.level) if job.algorithms else None
    return Trace(
        found.layers,
        interchange,
        ranking,
        found.similarity,
        control,
        settings,
        mapped,
        edges,
    )


class _Job(NamedTuple):
    """What is asked of a model and of its control alike. `swapped` are the sequences to swap."""

    fit: FitOptions
    request: Gradients
    algorithms: Sequence[Algorithm]
    refine: int
    swapped: np.ndarray
    changed: Mapping[str, Inputs]
    level: float


def _traced(
    experiment: Experiment, job: _Job, settings: dict, note: Notes
) -> tuple[Trace, TrialSwaps]:
    """Fit each site's routings and probes on one half, and score and swap them on the other."""
    changed = {name: Counterfactual(experiment.model, each) for name, each in job.changed.items()}
    changed, state = experiment.weighed(changed), note.state
    state.setdefault("fit", {})
    # Nothing shows that an algorithm is still the same, so its swaps are never taken over.
    if job.algorithms or "held out" not in state:
        state["held out"] = {}

    metric = fitted_metric(experiment.model, job.request, experiment.fitted)
    fit = Fit(experiment, job.fit, metric, state["fit"])
    for part in fit.steps():
        note(f"Taking gradients: {part.number} of {part.batches}")
    note("Solving the routings")
    fits, probes = fit.solved(refined=job.refine > 0)

    tested = HeldOut(experiment, fit, fits, job.fit.x, state["held out"])
    pairing = experiment.pairing(job.swapped, experiment.generator(1))
    effects = EffectSwaps(experiment, probes, pairing, changed)
    trials = TrialSwaps(experiment, probes, metric, job.algorithms, job.refine, tested.sums)
    tested.run(pairing, metric, effects, trials, note)
    layers = {site: tested.layer(site, effects, job.level) for site in fits}
    return Trace(layers, None, Ranking(), tested.similarity(), None, settings), trials


def _cotangents(model: Model, request: Gradients) -> int:
    is_narrow = model.y_rows.is_single and model.y_width <= _WIDEST_EXACT
    return whole_rounds(request.cotangents or (model.y_width if is_narrow else 1), model.y_width)


def _by_variable(against: Any, inputs: Inputs, variables: Any) -> dict[Any, Any]:
    """Tell a dict of variables' counterfactuals from one of a model's keyword arguments."""
    arguments = {"input_ids", *inputs.arguments.kwargs}
    is_named = isinstance(against, Mapping) and not against.keys() & arguments
    return dict(against) if is_named and (None in against or len(variables)) else {None: against}


def _with_both(
    variables: Mapping[str, Any], given: Any, against: Inputs | None
) -> dict[str, tuple]:
    """Return the values in the inputs and in the counterfactuals, of variables that have both."""
    if given is None:
        return {}
    if against is None or not isinstance(given, Mapping) or given.keys() - variables.keys():
        raise ValueError("in_against must be a dict for some of the variables, and needs against=")
    return {name: (variables[name], values) for name, values in given.items()}


def _swapped(experiment: Experiment, given: int | None) -> np.ndarray:
    """Return the sequences to swap. A variable needs more pairs, where each gives one row of Y."""
    if given is not None:
        return experiment.first(require_count("swapped", given))
    affordable = _SWAP_WORK // (experiment.model.adapter.size + 1)
    positions = min(max(affordable, _FEWEST_SWAPPED), _MOST_SWAPPED)
    if experiment.names and experiment.model.y_rows.is_single:
        return experiment.first(positions, _FEWEST_PAIRS)
    return experiment.first(positions)


def _settings(
    source: str, choice: Choice, model: Model, experiment: Experiment, job: _Job
) -> dict[str, Any]:
    first, site = next(iter(experiment.model.sites.items()))
    positions, starts = site.positions, site.positions.grid.whole.places[:, :1]
    is_scored = (positions.places != starts) | (first not in experiment.loud)
    scored = np.sum(positions.real & is_scored, 1)
    return {
        "source": source,
        "y": choice.y if isinstance(choice.y, str) else "logits" if model.logits else "the output",
        "at": _described(choice.at),
        "y_at": "all"
        if model.y_read is model.y_read.grid.whole
        else _described(choice.y_at if choice.y_at is not None else default_y_at(choice.at)),
        "metric": "logits" if model.logits else job.request.metric,
        "cotangents": job.fit.cotangents,
        "k": list(job.fit.k),
        "level": job.level,
        "sequences": len(model.inputs),
        "rows": {
            "fitted": int(scored[experiment.fitted].sum()),
            "held_out": int(scored[experiment.tested].sum()),
            "swapped": int(positions.counts[job.swapped].sum()),
        },
        "loud_start": bool(experiment.loud),
        "heads": [name for name in model.sites if HEADS in name] if choice.heads else [],
    }


def _described(at: SeveralAt) -> str:
    if isinstance(at, Mapping):
        return ", ".join(map(str, at))
    return str(at) if np.ndim(at) == 0 else "chosen for each sequence"


def _require_memory(model: Model) -> None:
    """Each site has two totals of its width squared on its device; the host solves the widest."""
    sites, needs = model.sites.values(), {}
    widest = max(site.width for site in sites)
    for site in sites:
        place = model.adapter.place_of(site.layer)
        free, needed = needs.get(str(place.device), (devices.free_bytes_beside(place), 0))
        needs[str(place.device)] = free, needed + 8 * site.width**2
    free, needed = needs.get("cpu", (memory.free_bytes(), 0))
    needs["cpu"] = free, needed + 4 * SOLVER_SQUARES * widest**2
    for free, needed in needs.values():
        if needed > free:
            job = f"tracing {len(sites)} layers, up to {widest:,} wide,"
            raise memory.too_large(job, needed, free, "trace fewer layers at a time")


def _quiet(line: str) -> None:
    pass
