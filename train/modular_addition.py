"""A transformer of one layer and one head groks a + b mod p from [BOS, a, b].

The defaults are those of Nanda et al. (2023), but for the single head. --small groks p = 31 in a
minute or two on a CPU, and --quick only shows that the recipe runs.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flax import nnx
from jax import Array
from jax.sharding import Mesh

import rjax
from rjax import models
from train.command import command, settings_of, stored_config


@dataclasses.dataclass(frozen=True)
class Config:
    """Training ends before `steps` once every seed's test loss is below `until_loss`."""

    p: int = 113
    train_share: float = 0.3
    split_seed: int = 0
    width: int = 128
    mlp_width: int = 512
    heads: int = 1
    learning_rate: float = 1e-3
    weight_decay: float = 1.0
    steps: int = 10_000
    until_loss: float = 0.0
    seeds: tuple[int, ...] = (0,)
    log_every: int = 100
    checkpoint_every: int = 500

    def task(self) -> rjax.ModularAddition:
        return rjax.ModularAddition(self.p, train_share=self.train_share, seed=self.split_seed)

    def build(self, rngs: nnx.Rngs) -> models.Transformer:
        sizes: dict[str, Any] = {
            "heads": self.heads,
            "width": self.width,
            "mlp_width": self.mlp_width,
        }
        return models.Transformer(
            self.p, 2, depth=1, layer_norm=False, bias=False, rngs=rngs, **sizes
        )

    def penalty(self) -> Callable[[Any], Array] | None:
        """A term to add to the loss."""
        return None


SMALL = Config(p=31, train_share=0.6, width=64, mlp_width=128, learning_rate=3e-3, steps=4000)
QUICK = Config(p=7, train_share=0.8, width=16, mlp_width=32, learning_rate=1e-2, steps=200)


def run(
    config: Config, out: Path | str, *, progress: Callable | None = None, mesh: Mesh | None = None
) -> models.Run:
    """A finished run goes on if it is given more `steps`."""
    return config.task().train(
        config.build,
        steps=config.steps,
        learning_rate=config.learning_rate,
        weight_decay=config.weight_decay,
        penalty=config.penalty(),
        until=lambda log: log.metrics["test_loss"].max() < config.until_loss,
        seeds=config.seeds,
        log_every=config.log_every,
        checkpoint_every=config.checkpoint_every,
        directory=out,
        settings=settings_of(config, "steps", "until_loss"),
        progress=progress,
        mesh=mesh,
    )


def load(directory: Path | str, kind: Any = Config) -> tuple[Any, models.Run]:
    config = stored_config(kind, directory)
    stored = models.load_run(directory, config.build)
    return dataclasses.replace(config, steps=stored.checkpoints[-1]), stored


app = command({"full": Config(), "small": SMALL, "quick": QUICK}, run, __doc__)

if __name__ == "__main__":
    app()
