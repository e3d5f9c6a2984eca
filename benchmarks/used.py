"""Can `used` be believed? python -m benchmarks.used [NETWORKS] [FAMILY ...]

It draws small random networks, and holds each estimate, its interval and its word against the
effect of really changing the variable, on 50,000 other rows.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import rjax

NETWORKS, ROWS, MANY = 100, (400, 2000), 50_000
UNUSED, IN_USE = 1e-3, 0.02  # true effects below and above which a word can be wrong

Causes = dict[str, np.ndarray]


class Network(NamedTuple):
    """From independent rows of causes, of which some are `named`, to a layer and to the output."""

    draw: Callable[[int], Causes]
    named: list[str]
    layer: Callable[[Causes], np.ndarray]
    rest: Callable[[np.ndarray], np.ndarray]


def _dense(rng: np.random.Generator, inputs: int, outputs: int, gain: float = 1) -> Callable:
    weights, bias = (
        gain * rng.normal(size=(inputs, outputs)) / inputs**0.5,
        rng.normal(size=outputs),
    )
    return lambda rows: rows @ weights + bias / 2


def _mlp(rng: np.random.Generator, inputs: int, outputs: int) -> Callable:
    """Tanh or ReLU units, at random."""
    first, second = _dense(rng, inputs, 16, 1.5), _dense(rng, 16, outputs)
    unit = (np.tanh, lambda rows: rows.clip(0))[rng.integers(2)]
    return lambda rows: second(unit(first(rows)))


def _network(
    rng: np.random.Generator, draw: Callable[[int], Causes], named: list[str], *, deep: bool
) -> Network:
    """The layer holds the cause "idle" too, which nothing reads. A `deep` one mixes the others."""
    tables = {
        name: rng.normal(size=(values.max() + 1, 2))
        for name, values in draw(1000).items()
        if values.dtype.kind == "i"
    }

    def codes(causes: Causes, names: list[str]) -> np.ndarray:
        return np.column_stack([tables[n][causes[n]] if n in tables else causes[n] for n in names])

    read = [name for name in draw(2) if name != "idle"]
    inputs = codes(draw(2), read).shape[1]
    before, after = (
        (_mlp if deep else _dense)(rng, inputs, 8),
        _mlp(rng, 8, int(rng.integers(1, 4))),
    )
    width = 8 + codes(draw(2), ["idle"]).shape[1]
    turn = np.linalg.qr(rng.normal(size=(width, width)))[0]

    def layer(causes: Causes) -> np.ndarray:
        return np.hstack([before(codes(causes, read)), codes(causes, ["idle"])]) @ turn

    return Network(draw, named, layer, lambda h: after(h @ turn[:8].T))


def _quantities(rng: np.random.Generator, hidden: int) -> Callable[[int], Causes]:
    def draw(rows: int) -> Causes:
        a, b, noise, *others = rng.normal(size=(3 + hidden, rows))
        unnamed = {f"other {number}": other for number, other in enumerate(others)}
        return {"a": a, "b": b, "idle": 0.7 * a + 0.71 * noise} | unnamed

    return draw


def _classes(rng: np.random.Generator, count: int, chance: float) -> Callable[[int], Causes]:
    return lambda rows: {
        "a": rng.integers(count, size=rows),
        "b": (rng.random(rows) < chance) * 1,
        "idle": rng.integers(count, size=rows),
        "other": rng.normal(size=rows),
    }


def _at_one_position(rng: np.random.Generator) -> Network:
    """The layer is at one of eight positions. The others hold noise."""
    inner = _network(rng, _quantities(rng, 1), ["a", "b", "idle"], deep=False)
    place = rng.integers(8)

    def layer(causes: Causes) -> np.ndarray:
        h = rng.normal(size=(len(causes["a"]), 8, 9))
        h[:, place] = inner.layer(causes)
        return h

    return inner._replace(layer=layer, rest=lambda h: inner.rest(h[:, place]))


def _random_label(rng: np.random.Generator) -> Network:
    inner = _network(rng, _quantities(rng, 1), ["label"], deep=True)
    return inner._replace(draw=lambda rows: inner.draw(rows) | {"label": rng.random(rows) < 0.5})


_ALL = ["a", "b", "idle"]
FAMILIES: dict[str, Callable[[np.random.Generator], Network]] = {
    "linear layer, all named": lambda rng: _network(rng, _quantities(rng, 0), _ALL, deep=False),
    "linear layer, two unnamed": lambda rng: _network(rng, _quantities(rng, 2), _ALL, deep=False),
    "one position of eight": _at_one_position,
    "6 classes, and a rare one": lambda rng: _network(rng, _classes(rng, 6, 0.1), _ALL, deep=False),
    "40 classes": lambda rng: _network(rng, _classes(rng, 40, 0.5), _ALL, deep=False),
    "deep layer, all named": lambda rng: _network(rng, _quantities(rng, 0), _ALL, deep=True),
    "deep layer, one unnamed": lambda rng: _network(rng, _quantities(rng, 1), _ALL, deep=True),
    "a random label": _random_label,
}


def true_effects(network: Network, rows: int) -> dict[str, float]:
    bases, donors = network.draw(rows), network.draw(rows)
    y = network.rest(network.layer(bases))

    def effect(causes: Causes) -> float:
        return float(np.sum((network.rest(network.layer(causes)) - y) ** 2))

    whole = effect(donors)
    return {name: effect(bases | {name: donors[name]}) / whole for name in network.named}


def trials(
    family: str, seed: int, sizes: tuple[int, ...] = ROWS, many: int = MANY
) -> list[list[tuple]]:
    """Return for each number of rows each variable's true effect, estimate, interval and word."""
    network = FAMILIES[family](np.random.default_rng([seed, list(FAMILIES).index(family)]))
    truth, found = true_effects(network, many), []
    for causes in map(network.draw, sizes):
        variables, h = {name: causes[name] for name in network.named}, network.layer(causes)
        e = rjax.causal.effects(variables, h, network.rest, metric="identity")
        found.append([(truth[n], u, u.low, u.high, e.verdict[n]) for n, u in e.used.items()])
    return found


def summary(records: list[tuple]) -> dict[str, float]:
    """Errors and coverage are of the variables that have an effect."""
    truth, used, low, high, words = map(np.array, zip(*records, strict=True))
    has_effect, is_idle = truth > IN_USE, truth < UNUSED

    def mean(values: np.ndarray, where: np.ndarray) -> float:
        return float(values[where].mean()) if where.any() else np.nan

    return {
        "Bias": mean(used - truth, has_effect),
        "Error": mean(np.abs(used - truth), has_effect),
        "Covered": mean((low <= truth) & (truth <= high), has_effect),
        "Called used": mean(words == "used", has_effect),
        "Called not used": mean(words == "not used", has_effect),
        "Idle, called used": mean(words == "used", is_idle),
        "Idle, called not used": mean(words == "not used", is_idle),
    }


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else NETWORKS
    for number, family in enumerate(sys.argv[2:] or FAMILIES):
        by_size = zip(*(trials(family, seed) for seed in range(count)), strict=True)
        for rows, records in zip(ROWS, by_size, strict=True):
            figures = summary([record for network in records for record in network])
            if (number, rows) == (0, ROWS[0]):
                print("| Networks | Rows |", " | ".join(figures), "|\n|" + "---|" * 9)
            cells = ("" if np.isnan(value) else f"{value:z.2f}" for value in figures.values())
            print(f"| {family} | {rows:,} |", " | ".join(cells), "|", flush=True)
