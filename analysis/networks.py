"""What the studies of transformers on processes share: training, the loss, and probes."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.scipy.special import rel_entr
from jax.typing import ArrayLike
from matplotlib.axes import Axes

import rjax
from analysis.drawing import CONTROL, band
from analysis.study import Progress, Results
from rjax.models import Run
from rjax.processes import Process

QUICK_FIELDS: dict[str, Any] = {"depth": 1, "heads": 1, "width": 16, "length": 6, "batch": 16}
QUICK_FIELDS |= {"learning_rate": 1e-2, "steps": 100, "sequences": 128, "seeds": (0,)}


@dataclasses.dataclass(frozen=True)
class NetworkConfig:
    """`sequences` are drawn for the probes. The other fields are those of the recipes."""

    depth: int = 2
    heads: int = 2
    width: int = 64
    length: int = 10
    batch: int = 64
    learning_rate: float = 3e-3
    steps: int = 4000
    seeds: tuple[int, ...] = (0, 1, 2)
    sequences: int = 2048

    def train(
        self,
        recipe: ModuleType,
        folder: Path,
        progress: Progress,
        process: str,
        parameters: dict[str, Any] | None = None,
        **changes: Any,
    ) -> tuple[Process, Run]:
        names = [f.name for f in dataclasses.fields(NetworkConfig) if f.name != "sequences"]
        fields = {name: getattr(self, name) for name in names} | changes
        config = recipe.Config(process=process, parameters=json.dumps(parameters or {}), **fields)
        run = recipe.run(config, folder, progress=lambda log: progress(f"{folder.name}: {log}"))
        return config.distribution(), run

    def sample(self, process: Process, seed: int) -> Array:
        """As many tokens as the network reads."""
        keys = jax.random.split(jax.random.key(seed), self.sequences)
        return jax.vmap(lambda key: process.sample(key, self.length - 1))(keys)


@nnx.jit
def activations(model: Any, tokens: ArrayLike) -> dict[str, Array]:
    return rjax.models.capture(model, tokens, layers=[*model.hidden_layers, "logits"])


def rest_of(model: Any, tokens: ArrayLike, layer: str, places: slice, at: int) -> Callable:
    """A `downstream` from some positions of a layer to the logits at one position."""
    graph, state = nnx.split(model)

    def downstream(h: Array, rows: np.ndarray) -> Array:
        return _patched(graph, state, np.asarray(tokens)[rows], h, layer, places.start)[:, at]

    return downstream


@jax.jit(static_argnums=(0, 4, 5))
def _patched(graph: Any, state: Any, tokens: Array, h: Array, layer: str, start: int) -> Array:
    replace = {layer: lambda old: old.at[:, start : start + h.shape[1]].set(h)}
    return rjax.models.patch(nnx.merge(graph, state), tokens, replace=replace)


def hidden(model: Any, tokens: ArrayLike) -> dict[str, Array]:
    found = activations(model, tokens)
    return {name: found[name] for name in model.hidden_layers}


def vectors(process: Process, tokens: Array) -> Array:
    """The part of the predictive vectors that can affect a prediction."""
    return jax.vmap(process.predictive_vectors)(tokens) @ process.predictive_basis()


def excess_loss(model: Any, process: Process, tokens: ArrayLike) -> Array:
    """Nats per token above the optimum, with no noise from drawing the next token."""
    predicted = jax.nn.softmax(activations(model, tokens)["logits"])
    return jnp.mean(rel_entr(jax.vmap(process.next_token)(tokens), predicted).sum(-1))


def probe(
    run: Run,
    seed: int,
    process: Process,
    tokens: Array,
    decoy: ArrayLike,
    *targets: ArrayLike,
    read: Callable[[Any, Array], dict[str, Array]] = hidden,
) -> list[Results]:
    """For each target, R² by layer with every control. The decoy is probed beyond those too."""
    trained, untrained = (read(run.at(step, seed=seed), tokens) for step in (None, 0))
    known = {"untrained": untrained, "next_token": jax.vmap(process.next_token)(tokens)}
    known |= {"decoy": _widened(decoy), "key": jax.random.key(seed)}
    for_decoy, *found = (
        rjax.stats.probe(trained, _widened(each), tokens, **known) for each in (decoy, *targets)
    )
    names = "r2", "untrained", "shuffled", "decoy", "ngram", "next_token"
    names += "beyond", "untrained_beyond"
    return [{n: getattr(f, n) for n in names} | {"decoy_beyond": for_decoy.beyond} for f in found]


def _widened(targets: ArrayLike) -> np.ndarray:
    """Columns of zeros change no R², and let one compiled probe serve all targets."""
    return np.pad(targets, ((0, 0), (0, 0), (0, -np.shape(targets)[-1] % 12)))


def decoy_vectors(tokens: Array, symbols: int, dimension: int, seed: int) -> Array:
    """Those of a random EHMM, which no network here is trained on."""
    key = jax.random.fold_in(jax.random.key(seed), 1)
    decoy = rjax.processes.random_ehmm(key, dimension, symbols)
    return vectors(decoy.local_distribution(), tokens)


def best_layer(scores: np.ndarray) -> np.ndarray:
    """Each seed's score at the layer where the mean is highest."""
    return scores[:, scores.mean(0).argmax()]


def at_best_layer(probes: Results, control: str = "both") -> Results:
    """Each control has the choice of a layer too."""
    plain = {name: best_layer(probes[name]) for name in ("r2", "untrained", "decoy")}
    names = "beyond", "untrained_beyond", "decoy_beyond"
    return plain | {name: best_layer(probes[name][control]) for name in names}


def draw_probes(axes: Axes, probes: Results, title: str) -> None:
    layers = layer_axis(axes, probes["r2"].shape[1])
    band(axes, layers, probes["r2"], "trained")
    for name in ("untrained", "decoy", "shuffled"):
        band(axes, layers, probes[name], name, **CONTROL)
    for name, label in (("ngram", "last three tokens"), ("next_token", "next-token distribution")):
        band(
            axes,
            layers,
            np.outer(probes[name], np.ones_like(layers)),
            label,
            linestyle=":",
            marker="",
        )
    axes.set(title=title, ylabel="held-out R²", ylim=(-0.05, 1.03))


def draw_beyond(axes: Axes, probes: Results, title: str, control: str = "both") -> None:
    layers = layer_axis(axes, probes["r2"].shape[1])
    band(axes, layers, probes["beyond"][control], "trained")
    for name in ("untrained", "decoy"):
        band(axes, layers, probes[f"{name}_beyond"][control], name, **CONTROL)
    axes.set(title=title, ylabel="share of the rest explained", ylim=(-0.05, 1.03))


def layer_axis(axes: Axes, count: int) -> np.ndarray:
    names = [f"{part} {block + 1}" for block in range(count // 2) for part in ("att", "MLP")]
    axes.set_xticks(range(count), ["input", *names], rotation=45 * (count > 5))
    return np.arange(count)
