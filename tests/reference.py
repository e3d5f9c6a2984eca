"""Routing from its definition, by dense float64 eigendecompositions. Shares no code with rjax."""

from types import SimpleNamespace

import numpy as np
from scipy.spatial.distance import cdist, pdist


def table(view):
    view = np.asarray(view, np.float64)
    return view.reshape(len(view), -1)


def median(view):
    """The mean of the quantile function of the non-zero distances, from 49% to 51%."""
    distances = np.sort(pdist(table(view)))
    distances = distances[distances > 0]
    levels = np.clip(np.linspace(0, 1, len(distances) + 1), 0.49, 0.51)
    return np.diff(levels) @ distances / 0.02 if distances.any() else 1.0


def rbf(view, bandwidth=None, others=None):
    bandwidth = median(view) if bandwidth is None else float(bandwidth)
    others = view if others is None else others
    return np.exp(-cdist(table(view), table(others), "sqeuclidean") / (2 * bandwidth**2))


def linear(view):
    centred = table(view) - table(view).mean(0)
    return centred @ centred.T


def delta(view):
    return (cdist(table(view), table(view), "hamming") == 0).astype(float)


def whitened(gram, *, rho=None, ridge=None):
    """Z, with Z Zᵀ = G (G + NλI)⁻¹ for the centred G."""
    n = len(gram)
    centred = gram - gram.mean(0) - gram.mean(1)[:, None] + gram.mean()
    values, vectors = np.linalg.eigh(centred / n)
    if ridge is None:
        ridge = (0.1 / np.sqrt(n) if rho is None else rho) * values.sum()
    keep = values > 1e-13 * max(values[-1], 1e-300)
    return vectors[:, keep] * np.sqrt(values[keep] / (values[keep] + ridge))


def sign_reference(view):
    view = table(view)
    deviation = view.std(0)
    z = (view - view.mean(0)) / np.where(deviation > 0, deviation, np.inf)
    total = z @ (np.arange(1, view.shape[1] + 1) + 0.3) ** -0.5
    return np.exp(np.clip(total / (total.std() or 1), -3, 3) / 2)


def route(x, h, y, *, k, kernel=rbf, **ridge):
    kernels = kernel if isinstance(kernel, tuple) else (kernel,) * 3
    zx, zh, zy = (whitened(f(v), **ridge) for f, v in zip(kernels, (x, h, y), strict=True))

    def modes(outer, view):
        left, values, right = np.linalg.svd(outer.T @ zh, full_matrices=False)
        sign = np.sign(sign_reference(view) @ outer @ left) * (values > 1e-9)
        pad = (0, k + 1)
        padded = [np.pad(m * sign, ((0, 0), pad))[:, :k] for m in (outer @ left, right.T)]
        return np.pad(values, pad)[: k + 1], *padded

    (sigma, u, w), (tau, v, w_tilde) = modes(zx, x), modes(zy, y)
    root = np.sqrt(len(zh))
    return SimpleNamespace(
        sigma=sigma[:k],
        tau=tau[:k],
        R=w.T @ w_tilde,
        separated=np.outer(_separated(sigma), _separated(tau)),
        scores=(root * u, root * zh @ w, root * zh @ w_tilde, root * v),
        dimensions=[np.sum(z**2) for z in (zx, zh, zy)],
    )


def _separated(spectrum):
    """Modes whose μ = σ²/(1 − σ²) is at least 2% from both neighbours."""
    mu = spectrum**2 / np.maximum(1 - spectrum**2, 1e-9)
    apart = mu[:-1] - mu[1:] > 0.02 * mu[:-1] + 1e-12
    return apart & np.append(True, apart[:-1])


def distance(inputs, difference):
    """d_IO from Z_X and the difference of the whitened outputs, less what noise adds to it."""
    smoother = inputs @ inputs.T
    leaves = np.eye(len(inputs)) - 1 / len(inputs) - smoother
    noise = np.sum((leaves @ difference) ** 2, 1) / np.diag(leaves @ leaves)
    return np.sqrt(np.sum((inputs.T @ difference) ** 2) - np.diag(smoother) @ noise)


def cka(first, second):
    """From two Gram matrices, by the U-centring of Székely and Rizzo (2014)."""

    def centred(gram):
        n, gram = len(gram), gram - np.diag(np.diag(gram))
        gram = (
            gram - (gram.sum(0) + gram.sum(1)[:, None]) / (n - 2) + gram.sum() / (n - 1) / (n - 2)
        )
        return gram - np.diag(np.diag(gram))

    first, second = centred(first), centred(second)
    return np.sum(first * second) / np.linalg.norm(first) / np.linalg.norm(second)
