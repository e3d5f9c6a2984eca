"""The whole pipeline, twice: a network is trained on the spot, probed and routed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rjax import models, processes, stats
from rjax.kernels.dot import Linear
from rjax.kernels.labels import Delta
from rjax.models.run import Log
from rjax.report.content import BeliefGeometry, Circuit, Curves, Grokking, Layer, Report
from rjax.routing.advice import spelled
from rjax.routing.definition import route
from rjax.routing.diagnostics import unannounced
from rjax.routing.results import Routing
from rjax.stats.evidence import Validation
from rjax.workflows.files.output import Progress
from rjax.workflows.files.top_rows import TopRows
from rjax.workflows.networks.modular_addition import ModularAddition
from rjax.workflows.networks.next_token import train_on_process
from rjax.workflows.networks.probe_model import probe_model
from rjax.workflows.networks.route_model import model_views, route_views
from rjax.workflows.networks.sequences import activations_by_position, filter_batch, sample_batch
from rjax.workflows.tracing.trace import trace

_MODULUS, _TRAIN_SHARE, _RELUS = 31, 0.6, 128
_LENGTH, _WIDTH, _PAST, _FUTURE, _SEQUENCES = 10, 64, 4, 2, 2048


def grokking(seed: int, progress: Progress) -> Report:
    task = ModularAddition(_MODULUS, train_share=_TRAIN_SHARE, seed=seed)
    # A narrow embedding leaves fewer frequencies, which are routed more cleanly.
    run = task.train(
        lambda rngs: models.MLP(
            2, task.p, widths=(_RELUS,), symbols=task.p, embedding=16, rngs=rngs
        ),
        steps=4000,
        learning_rate=3e-2,
        weight_decay=0.5,
        seeds=[seed],
        log_every=10,
        progress=_every(500, progress),
    )
    tables = {
        name: task.capture(run.at(step), ["hidden.0", "logits"])
        for name, step in (("trained", None), ("untrained", 0))
    }
    cosines = stats.cosine_fit(tables["trained"]["logits"])
    # The top few encoder modes miss the circuit, so all of them are kept.
    ranks = _RELUS, 2 * max(1, len(cosines.key_frequencies()))

    layers, circuits = [], []
    for name, table in tables.items():
        progress(f"Probing and routing the {name} network")
        hidden, logits = table["hidden.0"], table["logits"]
        logits = logits - logits.mean(1, keepdims=True)
        with unannounced():
            routing = route(
                task.pairs, hidden, logits, k=ranks, kernel=(Delta(), Linear(), Linear())
            )
        blocks = np.asarray(stats.frequency_blocks(routing, task.pairs, logits))
        circuits.append(Circuit(name, stats.polygon_probe(hidden), blocks))
        notes = [f"The {name} network's routing did not converge: {p}" for p in routing.problems()]
        layers.append(Layer(name, _untested(routing, len(hidden)), notes, [], []))

    progress("Swapping each frequency")
    effects = task.frequency_effects(run.model, "hidden.0")
    if (accuracy := run.history["test_accuracy"][0, -1]) < 0.99:
        layers[0].warnings.append(f"The network has not grokked: test accuracy is {accuracy:.0%}.")
    settings = {
        "source": f"embeddings of a and b, {_RELUS} ReLUs, logits",
        "x": "pair",
        "h": list(tables),
        "y": "logits",
        "k": list(ranks),
        "kernels": {"x": "delta", "h": "linear", "y": "linear"},
        "train_share": _TRAIN_SHARE,
        "seed": seed,
    }
    return Report(settings, layers, Grokking(task.p, _curves(run), cosines, circuits, effects))


def mess3(seed: int, progress: Progress) -> Report:
    process = processes.mess3(x=0.05, alpha=0.85)
    run = train_on_process(
        lambda rngs: models.Transformer(3, _LENGTH - 1, width=_WIDTH, mlp_width=_WIDTH, rngs=rngs),
        process,
        length=_LENGTH,
        steps=2000,
        seeds=[seed],
        progress=_every(200, progress),
    )
    probe_key, view_key, route_key = jax.random.split(jax.random.key(seed), 3)
    progress("Probing every layer, with controls")
    probes = probe_model(run, process, sequences=_SEQUENCES, key=probe_key)
    layer = probes.layers[-1]

    tokens = sample_batch(process, view_key, _SEQUENCES, _LENGTH - 1)
    beliefs, probed = filter_batch(process, tokens).vectors, {}
    for name, step in (("trained", None), ("untrained", 0)):
        hidden = activations_by_position(run.at(step), tokens, probes.layers, None)
        fit = stats.linear_probe(hidden[layer], beliefs, tokens)
        probed[f"probed, {name} network"] = np.asarray(fit.predictions).reshape(-1, 3)

    progress("Swapping the belief in every layer")
    given = {"variables": {"belief": beliefs}, "untrained": run.at(0), "metric": "logits"}
    given["maps"] = False
    traced = trace(run.model, tokens, layers=probes.layers, swapped=4096, key=probe_key, **given)

    progress(f"Routing past -> {layer} -> future")
    views = model_views(
        run.model, process, layer, past=_PAST, future=_FUTURE, sequences=_SEQUENCES, key=view_key
    )
    validation = route_views(views, process.symbols, k=(8, 4), key=route_key)
    words = np.array(["".join("ABC"[token] for token in row) for row in np.asarray(views.past)])
    top = TopRows(validation.routing)
    top.add(np.asarray(views.hidden))
    notes = spelled(validation.sentences(("past", layer, "future")), command=True)
    routed = Layer(layer, validation, notes, *top.extremes(words.shape, words.take))
    settings = {
        "source": f"a transformer of two layers, width {_WIDTH}",
        "process": "Mess3, x = 0.05, α = 0.85",
        "x": "past",
        "h": [layer],
        "y": "future",
        "past": _PAST,
        "future": _FUTURE,
        "seed": seed,
    }
    found = BeliefGeometry(
        _curves(run), probes, layer, np.asarray(beliefs).reshape(-1, 3), probed, traced
    )
    return Report(settings, [routed], found)


DEMOS = {"grokking": grokking, "mess3": mess3}


def _every(steps: int, progress: Progress) -> Callable[[Log], None]:
    progress("Training")
    return lambda log: None if log.step % steps else progress(f"Training: {log}")


def _curves(run: models.Run) -> Curves:
    return Curves(run.steps, {name: log[0] for name, log in run.history.items()}, run.optimum)


def _untested(routing: Routing, rows: int) -> Validation:
    """A routing of every row that exists, which leaves none to test it on."""
    encoder, decoder = (jnp.full(count, np.nan) for count in routing.R.shape)
    evidence = encoder, decoder, encoder, decoder, jnp.isfinite(encoder), jnp.isfinite(decoder)
    return Validation(
        *evidence, jnp.array(False), jnp.array(0), routing, jnp.arange(rows), jnp.arange(0)
    )
