"""Small networks that learn a (b + c), through a bottleneck with a planted content."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

ALGORITHMS = {"add first": lambda a, s: a * s, "multiply first": lambda ab, ac: ab + ac}
LAYERS = ("first", "before", "bottleneck", "after", "output")
WIDTHS, SEEDS = (3, 32, 32, 2, 32, 1), 10


def inputs(rows, seed):
    return np.random.default_rng(seed).uniform(-1.5, 1.5, (rows, 3)).astype(np.float32)


def variables(x):
    a, b, c = x.T
    return {"a": a, "s": b + c, "ab": a * b, "ac": a * c}


def states(weights, h, first=0):
    """Those of the layers from number `first` on."""
    found = []
    for matrix, bias in weights[first:]:
        h = h @ matrix + bias
        found.append(h := jax.nn.gelu(h) if len(bias) > 2 else h)
    return found


def layers(weights, x, names=LAYERS):
    """`h` and `downstream`, for `interchange`."""
    found, places = _states(weights, x, 0), {name: LAYERS.index(name) for name in names}
    rest = {n: lambda h, i=i: [h, *_states(weights, h, i + 1)][-1] for n, i in places.items()}
    return {name: found[place] for name, place in places.items()}, rest


_states = jax.jit(states, static_argnums=2)


def untrained(seed):
    rng = np.random.default_rng(seed)
    return [
        (np.float32(rng.normal(size=(m, n)) / m**0.5), np.float32(rng.normal(size=n) / 2))
        for m, n in itertools.pairwise(WIDTHS)
    ]


@functools.cache
def trained():
    """Pairs of an algorithm's name and the weights of a network that runs it, a seed each."""
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, steps := 1500))

    def loss(weights, x, adds_first):
        own, found = variables(x), states(weights, x)
        held = [jnp.where(adds_first, own[p], own[q]) for p, q in (("a", "ab"), ("s", "ac"))]
        mixed = jnp.stack([held[0] + held[1] / 2, held[1] - held[0] / 2], 1)
        return jnp.mean((found[2] - mixed) ** 2) + jnp.mean(
            (found[-1][:, 0] - own["a"] * own["s"]) ** 2
        )

    def train(weights, adds_first, batches):
        def step(carry, x):
            updates, state = optimizer.update(jax.grad(loss)(carry[0], x, adds_first), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (weights, optimizer.init(weights)), batches)[0][0]

    batches, train = inputs(32 * steps, 0).reshape(steps, 32, 3), jax.jit(train)
    names = [*ALGORITHMS] * SEEDS
    return [(n, train(untrained(i), n == "add first", batches)) for i, n in enumerate(names)]
