"""Small computations X → H → Y to route."""

import numpy as np


def network(n=150, widths=(3, 6, 2), seed=0, noise=0.1, dtype=np.float32):
    """A random two-layer tanh network with noisy units."""
    rng = np.random.default_rng(seed)
    dx, dh, dy = widths
    x = rng.normal(size=(n, dx))
    h = np.tanh(x @ rng.normal(size=(dx, dh)) * 1.5 / np.sqrt(dx)) + noise * rng.normal(
        size=(n, dh)
    )
    y = np.tanh(h @ rng.normal(size=(dh, dy)) * 1.5 / np.sqrt(dh)) + noise * rng.normal(
        size=(n, dy)
    )
    return tuple(view.astype(dtype) for view in (x, h, y))


def chain(sigma, routing, tau, n=50, seed=0):
    """Views whose sample routing under linear kernels at ridge 0 is exactly the one given."""
    sigma, routing, tau = map(np.asarray, (sigma, routing, tau))
    return _chain(sigma, routing, tau, white(n, 2 * sum(routing.shape), seed))


def _chain(sigma, routing, tau, noise):
    k1, k2 = routing.shape
    x, e1, e2, e3 = np.split(noise, [k1, 2 * k1, 2 * k1 + k2], axis=1)
    rest = np.linalg.cholesky(np.eye(k2) - routing.T @ routing).T
    h = np.hstack([sigma * x + np.sqrt(1 - sigma**2) * e1, e2])
    return x, h, tau * (h @ np.vstack([routing, rest])) + np.sqrt(1 - tau**2) * e3


def circle(n=60):
    """Points around a circle. By symmetry every mode comes in an exactly tied pair."""
    angle = 2 * np.pi * np.arange(n) / n

    def wave(frequency):
        return np.stack([np.cos(frequency * angle), np.sin(frequency * angle)], 1)

    return (
        wave(1),
        np.hstack([wave(1), 0.7 * wave(2), 0.4 * wave(3)]),
        np.hstack([wave(2), 0.3 * wave(1)]),
    )


def white(n, d, seed=0):
    """Columns with mean 0 and covariance I on the sample itself."""
    noise = np.random.default_rng(seed).normal(size=(n, d))
    return np.linalg.qr(noise - noise.mean(0))[0] * np.sqrt(n)


def skip(worth, n, seed=0):
    """H sees two of three inputs. The third reaches Y directly, as this share of its variance."""
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(2, n, 3))
    h = np.column_stack([np.tanh(x[:, 0]), x[:, 1], x[:, 0] + x[:, 1]])
    through_h = (x[:, 0] * x[:, 1] + np.sqrt(2) * x[:, 1] + 0.5 * noise[:, 0]) / np.sqrt(3.25)
    direct = np.sin(x[:, 2]) / np.sqrt((1 - np.exp(-2)) / 2)
    return tuple(map(np.float32, (x, h, np.sqrt(1 - worth) * through_h + np.sqrt(worth) * direct)))


def transducers(n=6):
    """All n-bit inputs, their increments, and each step of two machines that compute them.

    The first turns 1s to 0 on its way up, and halts at the first 0. The second marks that 0 on its
    way to the top, and rewrites on its way down. A step is the one-hot state, head and tape.
    """
    inputs = np.arange(2**n)[:, None] >> np.arange(n) & 1

    def carry(state, head, tape):
        if state == 0:
            state, tape[head] = int(tape[head] == 0 or head == n - 1), 1 - tape[head]
            head += state == 0
        return state, head

    def two_pass(state, head, tape):
        if state in (0, 1):  # looking for a 0, or past it
            if state == 0 and tape[head] == 0:
                state, tape[head] = 1, 2
            return (state, head + 1) if head < n - 1 else (3 - state, head)
        if state == 3 or tape[head] == 2:  # below the mark, or on it
            state, tape[head] = 3, int(tape[head] == 2)
        return (state, head - 1) if head else (4, head)

    def run(machine, steps):
        configurations, tapes = [], inputs.copy()
        places = [(0, 0)] * len(tapes)
        for _ in range(steps + 1):
            states, heads = np.array(places).T
            parts = np.eye(5)[states], np.eye(n)[heads], np.eye(3)[tapes].reshape(len(tapes), -1)
            configurations.append(np.hstack(parts).astype(np.float32))
            places = [machine(*place, tape) for place, tape in zip(places, tapes, strict=True)]
        assert (tapes == np.roll(inputs, -1, 0)).all()
        return configurations

    return inputs, np.roll(inputs, -1, 0), run(carry, n), run(two_pass, 2 * n)


def sampled_chain(sigma, routing, tau, n, seed):
    """Independent rows from the population whose routing is the one given."""
    k1, k2 = routing.shape
    noise = np.random.default_rng(seed).normal(size=(n, 2 * (k1 + k2)))
    return tuple(view.astype(np.float32) for view in _chain(sigma, routing, tau, noise))
