"""Routing through GPT-2: token → layer → logits, entropy, or one token's logit.

Each layer is taken twice: the residual stream after a block, and what that block adds. The text is
cut into folds, and each is streamed once. A seed holds one fold out, and draws the random weights.
--model is a name on the Hugging Face hub, or a folder. --text is a UTF-8 file; the default is the
reference manual that comes with Python.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tokenizers import Tokenizer

import rjax
from analysis.gpt2 import results
from analysis.gpt2.model import GPT2, locate
from analysis.gpt2.views import OBSERVABLES, Observer, Views, ablate, read_views
from analysis.study import Progress, Results, Study, stacked

Z_SCORED = rjax.Standardized(rjax.Linear())
States = dict[tuple[str, str], rjax.stream.State]


@dataclasses.dataclass(frozen=True)
class Config:
    """`fold`, `batch` and `ablated` count sequences, each with `length` rows."""

    model: str = "openai-community/gpt2"
    text: str = ""
    token: str = " the"
    length: int = 64
    folds: int = 4
    fold: int = 264
    batch: int = 64
    blocks: tuple[int, ...] = tuple(range(12))
    encoder_modes: int = 32
    decoder_modes: int = 8
    ablated_blocks: tuple[int, ...] = (2, 6, 10)
    ablated: int = 8
    draws: int = 2
    seeds: tuple[int, ...] = (0, 1, 2)

    @property
    def layers(self) -> list[str]:
        inner = [f"h.{block}{part}" for part in ("", ".added") for block in self.blocks]
        return ["wte", *inner]


QUICK = Config(
    length=32, fold=32, batch=32, blocks=(1,), ablated_blocks=(1,), ablated=4, draws=1, seeds=(0,)
)


def measure(config: Config, _: Path, progress: Progress) -> Results:
    if not set(config.ablated_blocks) <= set(config.blocks):
        raise ValueError(f"ablated_blocks must be among blocks, {config.blocks}")
    if config.folds < 2 or len({seed % config.folds for seed in config.seeds}) < len(config.seeds):
        raise ValueError("there must be two or more folds, and the seeds must differ modulo folds")
    tokenizer = Tokenizer.from_buffer(locate(config.model, "tokenizer.json").read_bytes())
    if len(token := tokenizer.encode(config.token).ids) != 1:
        raise ValueError(f"token {config.token!r} must be one token, not {len(token)}")
    folds = cut_text(config, tokenizer)

    def route_seeds(name: str, model: GPT2, seeds: tuple[int, ...]) -> list[Results]:
        def say(news: str) -> None:
            progress(f"{name}: {news}")

        observer = Observer(model, token[0])
        return _route_seeds(config, observer, folds, seeds, say)

    trained = route_seeds("trained", GPT2.pretrained(config.model), config.seeds)
    random = [
        route_seeds(f"random {seed}", GPT2(config.model, rngs=nnx.Rngs(seed)), (seed,))[0]
        for seed in config.seeds
    ]
    return {
        "blocks": config.blocks,
        "ablated_blocks": config.ablated_blocks,
        "fitted_tokens": (config.folds - 1) * config.fold * config.length,
        "trained": stacked(trained),
        "random": stacked(random),
    }


def cut_text(config: Config, tokenizer: Tokenizer) -> np.ndarray:
    """(folds, sequences, length + 1) tokens, with no paragraph twice."""
    whole = "\n\n".join(topics.values())
    text = Path(config.text).read_text(encoding="utf-8-sig") if config.text else whole
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
    tokens, size = np.array(tokenizer.encode("\n".join(paragraphs)).ids), config.length + 1
    if len(tokens) < (needed := config.folds * config.fold * size):
        raise ValueError(f"the text has {len(tokens):,} tokens, but these folds need {needed:,}")
    sequences = np.random.default_rng(0).permutation(tokens[:needed].reshape(-1, size))
    return sequences.reshape(config.folds, config.fold, size)


def _route_seeds(
    config: Config, observer: Observer, folds: np.ndarray, seeds: tuple[int, ...], say: Progress
) -> list[Results]:
    def read(tokens: np.ndarray) -> Views:
        return read_views(observer, jnp.asarray(tokens), tuple(config.layers))

    # Seeds are tested on the first batch of a fold, so the scalings come from a last one.
    sample = read(folds[-1, -config.batch :])
    empty = {
        (layer, name): rjax.stream.init(
            sample.x,
            sample.hs[layer],
            sample.ys[name],
            kernel=(Z_SCORED, Z_SCORED, rjax.Linear()),
            covariates=sample.positions,
        )
        for layer in config.layers
        for name in OBSERVABLES
    }

    @functools.cache
    def stream(fold: int) -> States:
        states = dict(empty)
        for start in range(0, config.fold, config.batch):
            say(f"fold {fold}, sequence {start} of {config.fold}")
            x, hs, ys, positions, _ = read(folds[fold, start : start + config.batch])
            for (layer, name), state in states.items():
                states[layer, name] = rjax.stream.update(
                    state, x, hs[layer], ys[name], covariates=positions
                )
        return states

    def one_seed(seed: int) -> Results:
        held = seed % config.folds
        parts = [stream(fold) for fold in range(config.folds) if fold != held]
        say(f"solving, testing and ablating for seed {seed}")
        ranks = config.encoder_modes, config.decoder_modes
        routings = {
            key: rjax.stream.finalize(
                functools.reduce(rjax.stream.merge, (part[key] for part in parts)), k=ranks
            )
            for key in empty
        }
        tests = folds[held, : config.batch]
        views, few, key = read(tests), jnp.asarray(tests[: config.ablated]), jax.random.key(seed)

        def tested(layer: str, name: str) -> Results:
            return _test(routings[layer, name], views, layer, name, key)

        def ablated(block: int, name: str) -> Results:
            routing = routings[f"h.{block}", name]
            return ablate(observer, routing, few, key, block, name, config.draws)

        return {
            "embedding": {name: tested("wte", name) for name in OBSERVABLES},
            "stream": _table(tested, [f"h.{block}" for block in config.blocks]),
            "added": _table(tested, [f"h.{block}.added" for block in config.blocks]),
            "ablation": _table(ablated, config.ablated_blocks),
        }

    return [one_seed(seed) for seed in seeds]


def _table(cell: Callable[[Any, str], Results], places: Any) -> Results:
    return {name: stacked(cell(place, name) for place in places) for name in OBSERVABLES}


def _test(routing: rjax.Routing, views: Views, layer: str, name: str, key: jax.Array) -> Results:
    """Means over the modes that exist: a single number has only one."""
    x, hs, ys, positions, sequences = views
    found = rjax.evaluate(
        routing,
        x,
        hs[layer],
        ys[name],
        groups=sequences,
        covariates=positions,
        permutations=199,
        key=key,
    )
    modes = np.asarray(routing.tau) > 0
    return {
        "encoder": found.encoder.mean(),
        "decoder": np.asarray(found.decoder)[modes].mean(),
        "p_decoder": np.asarray(found.p_decoder)[modes].max(),
        "coverage": np.asarray(routing.coverage)[modes].mean(),
        "path": np.linalg.norm(rjax.calculus.attribution(routing).paths, 2),
        "converged": routing.converged,
    }


STUDY = Study("gpt2", __doc__, Config(), QUICK, measure, results.claims, results.draw)
