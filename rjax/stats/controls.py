"""`probe`: linear probes of a network's layers, scored beside their controls."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rjax.inputs.arguments import (
    Valid,
    checked_key,
    checked_symbols,
    namespace,
    require_concrete,
    require_count,
)
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, show, static
from rjax.stats import regression
from rjax.stats.prefixes import (
    Folds,
    checked_sequences,
    last_rows,
    make_folds,
    real_positions,
    shared_positions,
)
from rjax.stats.regression import explained, residuals

Layers = Mapping[str, ArrayLike]

_SCORES = ("r2", "untrained", "shuffled", "decoy", "ngram", "next_token")
_BEYOND = ("beyond", "untrained_beyond")
_REGRESSED_OUT = ("ngram", "next_token", "both")
_MOST_WORDS, _MOST_NGRAM_FEATURES = 256, 4096
_NOTHING_LEFT = 1e-4


@pytree
class Probes:
    """Held-out R², with an entry for each of `layers`, after an axis of checkpoints if any.

    Attributes:
        r2: The activations predict the targets.
        untrained: The untrained network's activations do.
        shuffled: The activations predict shuffled targets. It should be 0 or just below.
        decoy: They predict the vectors of another process, on the same tokens.
        ngram, next_token: The last tokens predict the targets; or the next token's probabilities
            and their logarithms do.
        beyond: For "ngram", "next_token" and "both": the share of what that control leaves
            unexplained that the activations explain. NaN if it leaves nothing.
        untrained_beyond: The same for the untrained network.
        prefixes: How many different prefixes there were.
    """

    r2: Float[Array, "*checkpoints layers"]
    untrained: Float[Array, " layers"]
    shuffled: Float[Array, "*checkpoints layers"]
    decoy: Float[Array, "*checkpoints layers"]
    ngram: Float[Array, ""]
    next_token: Float[Array, ""]
    beyond: dict[str, Float[Array, "*checkpoints layers"]]
    untrained_beyond: dict[str, Float[Array, " layers"]]
    prefixes: Int[Array, ""]
    layers: tuple[str, ...] = static()

    def __repr__(self) -> str:
        names = ("layers", *_SCORES)
        beyond = {
            f"{field}[{name!r}]": getattr(self, field)[name]
            for name in _REGRESSED_OUT
            for field in _BEYOND
        }
        return show("Probes", **{name: getattr(self, name) for name in names}, **beyond)

    def table(self) -> list[dict[str, Any]]:
        """Return the scores as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `layer`, and for each `checkpoint`, counted from 0, if there is that
            axis. The other keys are the fields, with `beyond["ngram"]` as `beyond_ngram`, and so
            on. A field that lacks an axis repeats along it.

        Raises:
            ValueError: If the result is traced, or is a batch of results.
        """
        require_concrete("table", self)
        if self.ngram.ndim:
            raise ValueError("table needs one result, not a batch of them")
        shape = self.r2.shape
        columns: dict[str, Any] = {}
        if len(shape) == 2:
            columns["checkpoint"] = np.arange(shape[0])[:, None]
        columns["layer"] = np.array(self.layers, object)
        columns |= {name: getattr(self, name) for name in _SCORES}
        for field in _BEYOND:
            columns |= {f"{field}_{name}": getattr(self, field)[name] for name in _REGRESSED_OUT}
        columns["prefixes"] = self.prefixes
        flat = (np.broadcast_to(column, shape).ravel().tolist() for column in columns.values())
        return [dict(zip(columns, row, strict=True)) for row in zip(*flat, strict=True)]


class _Setup(NamedTuple):
    """The inputs that all layers share. Each row of `masks` picks some columns of `controls`."""

    targets: Array
    shuffled: Array
    decoy: Array
    controls: Array
    masks: Array
    folds: Folds
    ridge: ArrayLike | None


def probe(
    activations: Layers | Iterable[Layers],
    targets: ArrayLike,
    tokens: ArrayLike,
    *,
    untrained: Layers,
    decoy: ArrayLike,
    next_token: ArrayLike,
    mask: ArrayLike | None = None,
    ngram: int = 3,
    ridge: ArrayLike | None = None,
    key: Array | None = None,
) -> Probes:
    """Score linear probes from each layer to `targets`, beside every control.

    Arrays have shape (sequences, positions, width), and their last position has read all of
    `tokens`; (sequences, width) is that position alone. Only the positions that all have are used.
    Scores are by five-fold cross-validation over sequences. Equal prefixes share a fold, and count
    once. Sequences that are like their neighbours, as windows of a series are, go in stretches.

    Args:
        activations: {layer: array}, as from `capture`; or one such for each checkpoint.
        targets: What to look for, such as a process's predictive vectors.
        tokens: (sequences, length).
        untrained: The same layers of the untrained network.
        decoy: The predictive vectors of another process, on these tokens.
        next_token: The true distribution of the next symbol.
        mask: Shaped like `tokens`: True for a real token, and False for padding.
        ngram: The n-gram control sees each of this many last tokens, and the longest word of them
            that has at most 256 values.
        ridge: Relative to the variance of each unit. None is chosen for each target, from 1e-4 up,
            on the fitted folds alone.
        key: Chooses the folds and the shuffle. None is a fixed key.

    Returns:
        `Probes`: the held-out `r2` of each layer, its controls, and a `table` of them.

    Example:
        >>> import numpy as np, rjax
        >>> rng = np.random.default_rng(0)
        >>> tokens, (layer, noise) = rng.integers(2, size=(200, 12)), rng.normal(size=(2, 200, 1))
        >>> controls = {"untrained": {"h": noise}, "decoy": noise, "next_token": [[0.5] * 2] * 200}
        >>> (row,) = rjax.stats.probe({"h": layer}, 3 * layer, tokens, **controls).table()
        >>> print(row["layer"], f"{row['r2']:.2f}", row["untrained"] < 0.1, row["ngram"] < 0.1)
        h 1.00 True True
    """
    sequences = checked_sequences(tokens)
    if not isinstance(untrained, Mapping) or not untrained:
        raise ValueError("untrained must map the names of layers to their activations")
    given = {"targets": targets, "decoy": decoy, "next_token": next_token}
    named = {f"untrained[{name!r}]": array for name, array in untrained.items()}
    positions = shared_positions(given | named, sequences)
    real, is_mask = real_positions(sequences, mask)
    rows = [last_rows(name, array, positions, real) for name, array in given.items()]
    symbols = rows[2].shape[1]
    if require_count("ngram", ngram) * symbols > _MOST_NGRAM_FEATURES:
        raise ValueError(f"ngram × symbols must be at most {_MOST_NGRAM_FEATURES:,}")
    sequences = sequences if real is None else namespace(sequences, real).where(real, sequences, 0)
    sequences, valid = checked_symbols(sequences, symbols)
    fold_key, shuffle_key = jax.random.split(checked_key(key))
    example = last_rows(*next(iter(named.items())), positions, real)
    folds, enough = make_folds(sequences, real, example, rows[0], fold_key)
    sequences = sequences if real is None else jnp.where(real, sequences, -1)
    valid &= is_mask & enough & regression.checked_ridge(ridge)
    setup, left = _prepare(*rows, sequences, folds, ridge, shuffle_key, ngram=ngram)

    def score(owner: str, layers: Layers) -> Array:
        if not isinstance(layers, Mapping) or layers.keys() != untrained.keys():
            raise ValueError(f"{owner} must map the same layers as untrained: {list(untrained)}")
        scores = []
        for name in untrained:
            label = f"{owner}[{name!r}]"
            if shared_positions({label: layers[name]}, sequences) < positions:
                raise ValueError(f"{label} has fewer positions than untrained[{name!r}]")
            scores.append(
                _score_layer(last_rows(label, layers[name], positions, real), setup, left)
            )
        return jnp.stack(scores, -1)

    if isinstance(activations, Mapping):
        trained = score("activations", activations)  # pyright: ignore[reportArgumentType]
    else:
        trained = jnp.stack([score("activations", layers) for layers in activations], 1)
    return _collect(trained, score("untrained", untrained), setup, left, valid, tuple(untrained))


@jax.jit(static_argnames="ngram")
def _prepare(
    targets: Array,
    decoy: Array,
    next_token: Array,
    tokens: Array,
    folds: Folds,
    ridge: ArrayLike | None,
    key: Array,
    *,
    ngram: int,
) -> tuple[_Setup, Array]:
    """Return the shared `_Setup`, and the error that each set of controls leaves in the targets."""
    recent = _ngram_features(tokens, len(targets) // len(tokens), next_token.shape[1], ngram)
    # Any trained network holds the logits linearly, and they are part of an EHMM's vector.
    logits = jnp.log(jnp.maximum(next_token, jnp.finfo(next_token.dtype).tiny))
    controls = regression.standardize(jnp.hstack([recent, next_token, logits]), folds.weights)
    is_recent = np.arange(controls.shape[1]) < recent.shape[1]
    masks = jnp.array([is_recent, ~is_recent, is_recent | ~is_recent])

    def error(mask: Array) -> Array:
        left = regression.held_out_residuals(controls * mask, targets, folds, ridge)
        return matmul(folds.weights, left**2).sum()

    shuffled = jax.random.permutation(key, targets)
    return _Setup(targets, shuffled, decoy, controls, masks, folds, ridge), lax.map(error, masks)


def _ngram_features(tokens: Array, positions: int, symbols: int, ngram: int) -> Array:
    """One-hot recent tokens. Where a prefix is too short, the features are all 0."""
    padded = jnp.pad(tokens, ((0, 0), (ngram, 0)), constant_values=-1)
    end = padded.shape[1] + 1
    lagged = [padded[:, end - positions - lag : end - lag].ravel() for lag in range(1, ngram + 1)]
    features = [jax.nn.one_hot(column, symbols, dtype=jnp.float32) for column in lagged]
    joint = max(n for n in range(ngram + 1) if symbols**n <= _MOST_WORDS)
    if joint > 1:
        word = sum(column * symbols**place for place, column in enumerate(lagged[:joint]))
        word = jnp.where(lagged[joint - 1] < 0, -1, word)
        features.append(jax.nn.one_hot(word, symbols**joint, dtype=jnp.float32))
    return jnp.hstack(features)


@jax.jit
def _score_layer(features: Array, setup: _Setup, left: Array) -> Array:
    """R² of the targets, the shuffled ones and the decoy, and then beyond each set of controls."""
    folds, groups = setup.folds, (setup.targets, setup.shuffled, setup.decoy)
    features, columns = regression.standardize(features, folds.weights), jnp.hstack(groups)

    def errors(mask: Array) -> Array:
        def fit(seen: Array) -> Array:
            both = jnp.hstack([features, columns])
            rest = residuals(setup.controls * mask, both, seen, setup.ridge)
            own, wanted = jnp.split(rest, [features.shape[1]], 1)
            return residuals(own, wanted, seen, setup.ridge)

        return matmul(folds.weights, regression.across_folds(fit, folds) ** 2)

    by_mask = lax.map(errors, jnp.pad(setup.masks, ((1, 0), (0, 0))))
    parts = jnp.split(by_mask, np.cumsum([group.shape[1] for group in groups])[:-1], 1)
    spreads = jnp.stack([regression.variances(group, folds.weights).sum() for group in groups])
    plain = explained(jnp.stack([part[0].sum() for part in parts]), spreads)
    left = jnp.where(left < _NOTHING_LEFT * spreads[0], 0, left)
    return jnp.concatenate([plain, explained(parts[0][1:].sum(1), left)])


@jax.jit(static_argnums=5)
def _collect(
    trained: Array, untrained: Array, setup: _Setup, left: Array, valid: Valid, layers: tuple
) -> Probes:
    alone = explained(left, regression.variances(setup.targets, setup.folds.weights).sum())
    result = Probes(
        r2=trained[0],
        untrained=untrained[0],
        shuffled=trained[1],
        decoy=trained[2],
        ngram=alone[0],
        next_token=alone[1],
        beyond=dict(zip(_REGRESSED_OUT, trained[3:], strict=True)),
        untrained_beyond=dict(zip(_REGRESSED_OUT, untrained[3:], strict=True)),
        prefixes=setup.folds.prefixes,
        layers=layers,
    )
    return nan_unless(valid, result)
