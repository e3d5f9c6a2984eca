"""Modular addition with a routing term in the loss, which sees only the training pairs.

X is the one-hot a and b, H the MLP's hidden units, and Y the sum. "decoder" rewards the mean τ²
from H to Y. "paths" penalises the mean (σRτ)², since only memorising joins a or b alone to the sum.
"shuffled" is the control: "decoder" with the sums permuted among the pairs.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

import rjax
from rjax import models
from train import modular_addition
from train.command import command

HIDDEN = "blocks.0.mlp.hidden"


@dataclasses.dataclass(frozen=True)
class Config(modular_addition.Config):
    term: Literal["decoder", "paths", "shuffled"] = "decoder"
    weight: float = 1.0
    modes: int = 8
    ridge: float = 1e-2

    def penalty(self) -> Callable[[Any], Array]:
        task = self.task()
        pairs, sums = task.pairs[task.train_rows], task.sums[task.train_rows]
        if self.term == "shuffled":
            sums = np.random.RandomState(self.split_seed).permutation(sums)
        x, y = (np.eye(self.p, dtype=np.float32)[v].reshape(len(v), -1) for v in (pairs, sums))
        options: dict[str, Any] = {"kernel": rjax.Linear(), "ridge": rjax.Relative(self.ridge)}

        def term(model: Any) -> Array:
            h = models.capture(model, pairs, layers=[HIDDEN], last_only=True)[HIDDEN][:, -1]
            if self.term == "paths":
                routing = rjax.route(x, h, y, k=(2 * self.p, self.p), **options)
                mass = jnp.sum(rjax.calculus.attribution(routing).paths ** 2)
                return self.weight * mass / self.p
            tau = rjax.cca(h, y, k=self.modes, **options).correlations
            return -self.weight * jnp.mean(tau**2)

        return term


SMALL = Config(**dataclasses.asdict(modular_addition.SMALL))
QUICK = Config(**dataclasses.asdict(modular_addition.QUICK), modes=2)
run = modular_addition.run


def load(directory: Path | str) -> tuple[Config, models.Run]:
    return modular_addition.load(directory, Config)


app = command({"full": SMALL, "quick": QUICK}, run, __doc__)

if __name__ == "__main__":
    app()
