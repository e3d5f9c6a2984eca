"""Learning a + b mod p from some of the pairs: the task on which networks grok."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optax
from flax import nnx
from jax import Array

from rjax import models
from rjax.inputs.arguments import require_count, require_scalar
from rjax.numerics.words import all_words


class ModularAddition:
    """Every pair (a, b), in the order a·p + b, split at random into training and test rows.

    Attributes:
        pairs, sums: (p², 2) and (p²,).
        train_rows, test_rows: Positions in those.
    """

    def __init__(self, p: int = 113, *, train_share: float = 0.3, seed: int = 0) -> None:
        self.p = require_count("p", p, 2)
        count = int(train_share * p * p) if 0 < train_share < 1 else 0
        if not count:
            raise ValueError(f"train_share must leave pairs on both sides, not be {train_share}")
        self.pairs = all_words(p, 2)
        self.sums = self.pairs.sum(1, dtype=np.int32) % p
        # The legacy generator is the one whose stream NumPy promises never to change.
        order = np.random.RandomState(require_count("seed", seed, 0)).permutation(p * p)
        self._split = {"p": self.p, "train_share": float(train_share), "split_seed": int(seed)}
        self.train_rows, self.test_rows = np.sort(order[:count]), np.sort(order[count:])

    def capture(self, model: Any, layers: Sequence[str]) -> dict[str, Array]:
        """(p², width) for each layer, at the position that answers: tables for `rjax.stats`."""
        found = models.capture(model, self.pairs, layers=layers, **_options(model))
        return {name: _last(value) for name, value in found.items()}

    def train(
        self,
        build: Callable[[nnx.Rngs], Any],
        *,
        steps: int,
        learning_rate: float = 1e-3,
        weight_decay: float = 1.0,
        penalty: Callable[[Any], Array] | None = None,
        **options: Any,
    ) -> models.Run:
        """Full-batch AdamW, with β₂ = 0.98 and ten steps of warm-up.

        The log has "train_accuracy", "test_accuracy" and "test_loss". `penalty` maps the model to
        a term to add to the loss, and other `options` are those of `models.train`.
        """

        training, testing = (
            (self.pairs[r], self.sums[r]) for r in (self.train_rows, self.test_rows)
        )

        def score(model: Any, batch: tuple[Any, Any]) -> tuple[Array, Array]:
            logits, sums = _last(model(batch[0], **_options(model))), batch[1]
            return models.cross_entropy(logits, sums).mean(), (logits.argmax(-1) == sums).mean()

        def loss(model: Any, batch: tuple[Any, Any]) -> Array:
            return score(model, batch)[0] + (0 if penalty is None else penalty(model))

        def evaluate(model: Any) -> dict[str, Array]:
            test = dict(zip(("test_loss", "test_accuracy"), score(model, testing), strict=True))
            return {"train_accuracy": score(model, training)[1], **test}

        require_scalar("learning_rate", learning_rate)
        require_scalar("weight_decay", weight_decay, zero_ok=True)
        rate = optax.linear_schedule(0, learning_rate, 10)
        optimizer = optax.adamw(rate, b2=0.98, weight_decay=weight_decay)
        settings = self._split | {"penalized": penalty is not None}
        settings |= {"learning_rate": float(learning_rate), "weight_decay": float(weight_decay)}
        return models.train(
            build,
            lambda _: training,
            loss,
            optimizer=optimizer,
            steps=steps,
            evaluate=evaluate,
            settings=settings | dict(options.pop("settings", None) or {}),
            **options,
        )


def _options(model: Any) -> dict[str, Any]:
    return {"last_only": True} if isinstance(model, models.Transformer) else {}


def _last(values: Array) -> Array:
    return values[:, -1] if values.ndim == 3 else values
