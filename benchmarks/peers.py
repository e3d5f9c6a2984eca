"""The two canonical spectra of a routing, as the peers compute them."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.linalg
from cca_zoo.linear import RidgeCCA
from deeptime.decomposition import KernelCCA
from deeptime.kernels import GaussianKernel
from sklearn.kernel_approximation import Nystroem

Views = Sequence[np.ndarray]
# A peer's fit returns this, so that reading off σ and τ is not counted against it.
Spectra = Callable[[], np.ndarray]


def deeptime_exact(views: Views, bandwidths: Sequence[float], k: int, ridge: float) -> Spectra:
    # deeptime has one kernel for both views of a pair, so each is put in its own bandwidths.
    x, h, y = (view / np.float32(s) for view, s in zip(views, bandwidths, strict=True))
    models = [
        KernelCCA(GaussianKernel(1.0), k, epsilon=len(h) * ridge).fit((outer, h)).fetch_model()
        for outer in (x, y)
    ]
    return lambda: np.sqrt([np.real(model.eigenvalues) for model in models])  # pyright: ignore


def sklearn_nystrom(
    views: Views, bandwidths: Sequence[float], k: int, ridge: float, landmarks: int, seed: int = 0
) -> Spectra:
    x, h, y = (
        Nystroem(gamma=0.5 / s**2, n_components=landmarks, random_state=seed).fit_transform(view)
        for view, s in zip(views, bandwidths, strict=True)
    )
    assert h.dtype == np.float32
    shrinkage = ridge / (1 + ridge)
    models = [RidgeCCA(k, shrinkage=shrinkage).fit([outer, h]) for outer in (x, y)]

    def spectra() -> np.ndarray:
        scores = [m.transform([outer, h]) for m, outer in zip(models, (x, y), strict=True)]
        return (1 - shrinkage) * np.array([np.mean(u * v, 0, dtype=float) for u, v in scores])

    return spectra


def numpy_linear(views: Views, k: int, ridge: float) -> Spectra:
    """Ridge CCA by hand: centre, multiply, whiten by Cholesky, and take two SVDs."""
    x, h, y = (view - view.mean(0) for view in views)

    def factor(view: np.ndarray) -> np.ndarray:
        covariance = view.T @ view / len(view)  # NumPy takes this as a symmetric product
        return np.linalg.cholesky(covariance + ridge * np.eye(len(covariance), dtype=view.dtype))

    inner, found = factor(h), []
    for outer in (x, y):
        half = scipy.linalg.solve_triangular(factor(outer), outer.T @ h / len(h), lower=True)
        whitened = scipy.linalg.solve_triangular(inner, half.T, lower=True)
        found.append(scipy.linalg.svd(whitened)[1][:k])
    assert found[0].dtype == np.float32
    return lambda: np.array(found)
