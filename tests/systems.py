"""Small computations X → H → Y to route."""

import numpy as np

from analysis.systems import planted_chain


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
    return planted_chain(sigma, routing, tau, white(n, 2 * sum(routing.shape), seed))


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


def sampled_chain(sigma, routing, tau, n, seed):
    """Independent rows from the population whose routing is the one given."""
    k1, k2 = routing.shape
    noise = np.random.default_rng(seed).normal(size=(n, 2 * (k1 + k2)))
    return tuple(view.astype(np.float32) for view in planted_chain(sigma, routing, tau, noise))
