"""Learning a + b mod p from some of the pairs: the task on which networks grok."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

from rjax import models
from rjax.causal.one_layer import effects
from rjax.causal.variable_effects import Effects
from rjax.inputs.arguments import require_count, require_scalar
from rjax.numerics.words import all_words


class ModularAddition:
    """The task a + b mod p, with all pairs (a, b) split at random into training and test rows.

    Args:
        p: The modulus.
        train_share: The share of the pairs to train on.
        seed: Chooses the split.

    Attributes:
        pairs, sums: (p², 2) and (p²,), in the order a·p + b.
        train_rows, test_rows: Indices into `pairs` and `sums`.

    Example:
        >>> import rjax
        >>> task = rjax.ModularAddition(5, train_share=0.4)
        >>> print(task.pairs[14], task.sums[14], len(task.train_rows), len(task.test_rows))
        [2 4] 1 10 15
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
        """Capture a model's activations on every pair, as tables for `rjax.stats`.

        Args:
            model: An NNX module that reads pairs of tokens.
            layers: Names for `models.capture`.

        Returns:
            A dict with (p², width) for each layer, at the last position if it has positions.
        """
        found = models.capture(model, self.pairs, layers=layers, **_options(model))
        return {name: _last(value) for name, value in found.items()}

    def frequency_effects(
        self, model: Any, layer: str, *, frequencies: Sequence[int] | None = None, **options: Any
    ) -> Effects:
        """Measure how present each frequency of a + b is in a layer, and how much it is used.

        Args:
            model: An NNX module that reads pairs of tokens and gives p logits.
            layer: A name for `models.capture`, whose last position is swapped.
            frequencies: None is all of them, from 1 to ⌊p/2⌋.
            options: Passed to `causal.effects`.

        Returns:
            The `Effects` on the logits, less their mean, of variables such as "7": the cosine and
            the sine of that frequency.
        """
        chosen = range(1, self.p // 2 + 1) if frequencies is None else frequencies
        angles = {str(each): 2 * np.pi * each * self.sums / self.p for each in chosen}
        waves = {name: np.c_[np.cos(own), np.sin(own)] for name, own in angles.items()}
        graph, state = nnx.split(model)

        def downstream(h: Array, rows: np.ndarray) -> Array:
            return _patched_logits(graph, state, layer, self.pairs[rows], h)

        given = {"metric": "identity", "groups": np.arange(len(self.pairs))} | options
        return effects(waves, self.capture(model, [layer])[layer], downstream, **given)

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
        """Train on the training pairs by full-batch AdamW, with β₂ = 0.98 and ten warm-up steps.

        Args:
            build: From `nnx.Rngs` to a model that reads pairs of tokens and gives p logits.
            steps: The number of updates.
            learning_rate, weight_decay: AdamW's.
            penalty: From the model to a term that is added to the loss.
            options: Passed to `models.train`.

        Returns:
            A `models.Run`, whose log also has "train_accuracy", "test_accuracy" and "test_loss".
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


@jax.jit(static_argnums=(0, 2))
def _patched_logits(graph: Any, state: Any, layer: str, pairs: Array, h: Array) -> Array:
    model = nnx.merge(graph, state)
    replace = {layer: lambda old: old.at[:, -1].set(h) if old.ndim == 3 else h}
    logits = _last(models.patch(model, pairs, replace=replace, **_options(model)))
    return logits - logits.mean(1, keepdims=True)


def _options(model: Any) -> dict[str, Any]:
    return {"last_only": True} if isinstance(model, models.Transformer) else {}


def _last(values: Array) -> Array:
    return values[:, -1] if values.ndim == 3 else values
