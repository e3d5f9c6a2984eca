"""`trace`: what every layer of a model holds, beside what the model uses."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from rjax.causal.algorithms import checked_algorithms
from rjax.causal.estimates import checked_level
from rjax.causal.experiment import Experiment
from rjax.causal.traces import Findings
from rjax.causal.variables import checked_variables
from rjax.causal.verdicts import checked_steps, judged
from rjax.inputs.arguments import checked_ranks, require_count
from rjax.io.journal import Journal, journals_in
from rjax.kernels.dot import Linear
from rjax.numerics.memory import free_bytes, too_large
from rjax.report.content import TraceReport
from rjax.routing.gradients import checked_request, whole_rounds
from rjax.routing.options import KernelOption, Method, RidgeOption, checked_options
from rjax.workflows.files.output import reserved, write_report
from rjax.workflows.networks.contexts import input_view
from rjax.workflows.networks.contrasts import CHECKED, aligned_with, contrasts
from rjax.workflows.networks.trace_passes import Job, Passes
from rjax.workflows.networks.traced_model import At, Data, TracedModel

# Swaps run on as many positions as take a model this many multiplications, within these limits.
_SWAP_WORK, _FEWEST_SWAPPED, _MOST_SWAPPED = 2**37, 1024, 16384
_WIDEST_EXACT = 4  # a Y that gets a backward pass for each column
_JOURNALS = ".rjax-trace", ".rjax-control"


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
    model: Any,
    inputs: Any,
    *,
    layers: str | Sequence[str] | None = None,
    y: str | Callable[..., Any] | None = None,
    x: Any = None,
    at: At = "all",
    variables: Mapping[str, Any] | None = None,
    algorithms: Any = None,
    against: Any = None,
    untrained: Any = None,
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
    checkpoint: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
    key: Array | None = None,
) -> Trace:
    """Find what each layer of a model holds, and what the model uses.

    On half of the sequences, each backward pass gives all layers' gradients, for an observed and
    a causal routing of each. On the other half, it swaps each layer and variable.
    Memory does not grow with the number of rows. The model runs in evaluation mode, unchanged.

    Args:
        model: A Flax NNX module, a Linen module or a PyTorch module.
        inputs: An array whose first axis is the sequences; or a tuple or a dict of such, for the
            model's positional or keyword arguments.
        layers: Names as for `models.capture`, or their endings, where `*` is any text without a
            dot. All axes of a layer but the last are rows. None is the model's numbered blocks.
        y: A layer's name, or a function of the model's output. If it has an argument `rows`, that
            gets the numbers of the batch's sequences. None is the output, or its `logits`.
        x: An array or a function of the inputs. None is the first input, or for tokens the codes
            of each one and its context.
        at: "all" positions, or only the "first" or the "last" of each sequence, for Y too.
        variables: As for `causal.effects`; a value may be a function of the inputs. The variables
            of a Linen module go here too, as `model.init` gives them, unless it is bound to them.
        algorithms, refine: As for `causal.interchange`.
        against: Counterfactual inputs, which line up with `inputs`. Layers and attention heads are
            ranked by how much of the change in Y they carry, as by `contrast`.
        untrained: The same architecture with random weights, which is traced as a control.
        metric: As for `causal.route`. None is "logits" for an output that has `logits`.
        cotangents: The backward passes for each batch. None is one; or, if each sequence has one
            Y of at most four columns, one for each, which is exact.
        mask: True at real positions: an array, or a function of the inputs. None is the inputs'
            `attention_mask`, if they have one.
        groups, held_out, level: As for `causal.effects`.
        swapped: The most held-out positions to run swaps on, in at least 8 sequences. None is
            16,384 for a small model, and down to 1,024 for a large one.
        k, kernel, ridge, method: As for `route_stream`, but None is a linear kernel, which is
            standardised if a few columns of a layer are loud.
        batch_size: The most sequences in a pass. None goes by the model's size.
        options: Static keyword arguments for the model.
        checkpoint: A folder for progress, from which the same call goes on after a kill.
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
    request, progress = checked_request(metric, cotangents), progress or _quiet
    fitting = checked_options(Linear() if kernel is None else kernel, ridge, method, key)
    ranks, level, steps = checked_ranks(k), checked_level(level), checked_steps(refine, untrained)
    given = dict((variables or {}).items())
    collections = {name: own for name, own in given.items() if isinstance(own, Mapping)}
    data = Data.of(inputs, mask)
    against = None if against is None else aligned_with(data, against, mask)

    def traced(model: Any, collections: Any, layers: Any, logits: bool | None) -> TracedModel:
        chosen = {"layers": layers, "y": y, "at": at, "logits": logits, "batch_size": batch_size}
        return TracedModel(model, collections, data, options or {}, **chosen)

    logits = None if metric is None else request.metric == "logits"
    subject = traced(model, collections or None, layers, logits)
    request = request.but(metric="logits") if subject.logits else request
    values = {n: subject.by_row(n, own) for n, own in given.items() if n not in collections}
    named = checked_variables(values, subject.real)
    rivals = [] if algorithms is None else checked_algorithms(algorithms, named)
    is_narrow = subject.has_one_output and subject.y_width <= _WIDEST_EXACT
    pulls = request.cotangents or (subject.y_width if is_narrow else 1)
    pulls = whole_rounds(pulls, subject.y_width)
    _require_memory(subject, pulls)
    experiment = Experiment(subject.network, named, groups, held_out, key)
    if swapped is None:
        swapped = int(
            np.clip(_SWAP_WORK // (subject.instrument.size + 1), _FEWEST_SWAPPED, _MOST_SWAPPED)
        )
    swapped, view = require_count("swapped", swapped), input_view(subject, x)
    counts = {"fitted": experiment.fitted, "held_out": experiment.tested}
    settings = {
        "source": type(model).__name__,
        "y": y if isinstance(y, str) else "logits" if subject.logits else "the output",
        "at": at,
        "metric": request.metric,
        "cotangents": pulls,
        "k": list(ranks),
        "level": level,
        "sequences": len(data),
        "rows": {
            name: int(experiment.real[index].sum())
            for name, index in (counts | {"swapped": experiment.first(swapped)}).items()
        },
        "loud_start": subject.loud_start,
        "heads": list(subject.instrument.heads) if against is not None else [],
    }

    def findings(own: TracedModel, path: Any, note: Callable[[str], None]) -> tuple[Findings, Any]:
        placed = experiment.on(own.network)
        distance = placed.metric(request)
        job = Job(
            view,
            fitting,
            kernel is None,
            ranks,
            distance,
            pulls,
            rivals,
            steps,
            swapped,
            level,
        )
        journal = Journal(path, _identity(own, placed, job, settings) if path else "")
        layers, trials = (passes := Passes(own, placed, job, journal, note)).run()
        ranking = (
            {}
            if against is None or own is not subject
            else contrasts(own, against, placed.units, request, level, CHECKED, note)
        )
        return Findings(layers, None, ranking, passes.similarity(), None, settings), trials

    with journals_in(checkpoint, _JOURNALS) as paths:
        found, trials = findings(subject, paths[0], progress)
        control = tried = None
        if untrained is not None:
            other = traced(untrained, None, subject.layers, subject.logits)
            other.real = subject.real
            control, tried = findings(other, paths[1], lambda line: progress(f"Control. {line}"))
    interchange = judged(trials, tried, level) if rivals else None
    return Trace(**vars(found) | {"interchange": interchange, "control": control})


def _identity(model: TracedModel, experiment: Experiment, job: Job, settings: Mapping) -> str:
    """A digest of the job, in which the outputs of one batch stand for the model and for y."""
    index = experiment.network.parts(experiment.fitted)[0]
    run = model.run(index)
    values = [own.values for own in experiment.variables.values()]
    arrays = (
        model.data.inputs,
        values,
        experiment.fitted,
        model.real,
        run.y,
        job.x(index, run.positions),
    )
    rest = (
        model.layers,
        model.batch,
        list(experiment.variables),
        [own.name for own in job.algorithms],
    )
    digest = hashlib.sha256(repr((settings, rest, job.options, job.refine)).encode())
    for array in jax.tree.leaves((arrays, job.metric.root)):
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()


def _require_memory(model: TracedModel, cotangents: int) -> None:
    """For each layer, a few squares of its width; and for a batch, its rows and their outputs."""
    rows = max(model.batch, 2 * int(model.lengths.max()))
    squares = [width**2 for width in model.widths.values()]
    needed = (
        80 * sum(squares)
        + 60 * max(squares)
        + rows * (24 * model.y_width + (12 + 12 * cotangents) * sum(model.widths.values()))
    )
    if needed > (free := free_bytes()):
        job = f"tracing {len(squares)} layers, up to {max(model.widths.values()):,} wide,"
        remedy = "trace fewer layers at a time, or shorter sequences"
        raise too_large(job, needed, free, remedy + ", or take fewer cotangents" * (cotangents > 1))


def _quiet(line: str) -> None:
    pass
