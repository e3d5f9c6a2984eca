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
    k1, k2 = routing.shape
    noise = np.random.default_rng(seed).normal(size=(n, 2 * (k1 + k2)))
    white = np.linalg.qr(noise - noise.mean(0))[0] * np.sqrt(n)
    x, e1, e2, e3 = np.split(white, [k1, 2 * k1, 2 * k1 + k2], axis=1)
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
