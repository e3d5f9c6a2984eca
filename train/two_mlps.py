"""A wide and a narrow MLP learn y = sin x₁ + ½ cos 2x₂ + 0.3 sin 3x₃.

This is example B.2 of Renshaw-Whitman (2026), which does not say how x is drawn or the networks
trained: here x is standard normal. The runs go to DIR/wide and DIR/narrow.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from rjax import models
from train.command import command, settings_of, stored_config

NETWORKS = ("wide", "narrow")


@dataclasses.dataclass(frozen=True)
class Config:
    wide: int = 32
    narrow: int = 8
    depth: int = 1
    batch: int = 256
    learning_rate: float = 1e-2
    steps: int = 20_000
    seeds: tuple[int, ...] = (0, 1, 2)
    log_every: int = 1000
    checkpoint_every: int = 5000

    def build(self, network: str, rngs: nnx.Rngs) -> models.MLP:
        return models.MLP(3, 1, widths=(getattr(self, network),) * self.depth, rngs=rngs)


QUICK = Config(batch=64, steps=400, seeds=(0,), log_every=200)


def sample(key: Array, count: int) -> tuple[Array, Array]:
    """x of shape (count, 3), and y of shape (count, 1)."""
    x = jax.random.normal(key, (count, 3))
    return x, jnp.sin(x[:, :1]) + jnp.cos(2 * x[:, 1:2]) / 2 + 0.3 * jnp.sin(3 * x[:, 2:])


def squared_error(model: models.MLP, batch: tuple[Array, Array]) -> Array:
    return jnp.mean((model(batch[0]) - batch[1]) ** 2)


def run(
    config: Config, out: Path | str, *, progress: Callable | None = None, mesh: Mesh | None = None
) -> dict[str, models.Run]:
    return {
        network: run_one(config, network, Path(out) / network, progress=progress, mesh=mesh)
        for network in NETWORKS
    }


def run_one(config: Config, network: str, out: Path | str, **options: Any) -> models.Run:
    return models.train(
        functools.partial(config.build, network),
        functools.partial(sample, count=config.batch),
        squared_error,
        optimizer=optax.adam(optax.cosine_decay_schedule(config.learning_rate, config.steps)),
        steps=config.steps,
        seeds=config.seeds,
        log_every=config.log_every,
        checkpoint_every=config.checkpoint_every,
        directory=out,
        settings=settings_of(config),
        **options,
    )


def load(directory: Path | str) -> tuple[Config, dict[str, models.Run]]:
    config = stored_config(Config, Path(directory) / NETWORKS[0])
    return config, {
        network: models.load_run(
            Path(directory) / network, functools.partial(config.build, network)
        )
        for network in NETWORKS
    }


app = command({"full": Config(), "quick": QUICK}, run, __doc__)

if __name__ == "__main__":
    app()
