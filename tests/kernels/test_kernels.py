import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist, pdist
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise
from sklearn.preprocessing import StandardScaler

import rjax
from tests import reference

A, B = np.random.default_rng(0).normal(1, [1, 2, 3], size=(2, 40, 3))
WORDS = np.random.default_rng(0).integers(0, 3, size=(40, 3))
FLOAT32 = np.dtype("float32")


def mahalanobis_rbf(a, b):
    squared = cdist(a, b, "mahalanobis", VI=np.linalg.inv(np.cov(a.T, bias=True))) ** 2
    return np.exp(-squared / 8)


def standardized_linear(a, b):
    scaler = StandardScaler().fit(a)
    return scaler.transform(a) @ scaler.transform(b).T


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (rjax.Linear(), pairwise.linear_kernel),
        (rjax.RBF(2.0, scale=1.5), lambda a, b: pairwise.rbf_kernel(a, b, gamma=1 / 18)),
        (rjax.RBF(), lambda a, b: reference.rbf(a, others=b)),
        *((rjax.Matern(nu, 3.0), Matern(3.0, nu=nu)) for nu in (0.5, 1.5, 2.5, 3.5, 4.5)),
        (
            rjax.Polynomial(3, 0.5, 4.0),
            lambda a, b: pairwise.polynomial_kernel(a, b, 3, 1 / 16, 0.5),
        ),
        (rjax.Polynomial(), lambda a, b: (a @ b.T / (a**2).sum(1).mean() + 1) ** 2),
        (rjax.Linear() + rjax.RBF(1.0), lambda a, b: a @ b.T + pairwise.rbf_kernel(a, b, 0.5)),
        (rjax.Standardized(rjax.Linear()), standardized_linear),
        (rjax.Whitened(rjax.RBF(2.0)), mahalanobis_rbf),
        (rjax.Kernel(lambda a, b, p: p * a @ b, 2.0), lambda a, b: 2 * a @ b.T),
    ],
    ids=lambda value: repr(value)[:30] if hasattr(value, "fit") else "",
)
def test_values_and_their_reduced_form(kernel, expected):
    fitted = rjax.fit_kernel(A, kernel=kernel)
    assert_allclose(fitted(A, B), expected(A, B), rtol=2e-5, atol=2e-5)
    rows = jnp.asarray(A, FLOAT32)
    reduced = fitted.gram(rows, rows, FLOAT32, reduced=True)
    assert_allclose(rjax.center(reduced), rjax.center(expected(A, A)), atol=3e-5)
    assert_allclose(fitted.kernel.diagonal(rows, FLOAT32), np.diag(reduced), rtol=1e-5, atol=1e-5)


def test_label_kernels():
    differing = cdist(WORDS, WORDS, "hamming") * 3
    assert_allclose(rjax.gram(WORDS, kernel=rjax.Delta()), differing == 0)
    median = np.median(differing[differing > 0])
    assert_allclose(
        rjax.gram(WORDS, kernel=rjax.Hamming(scale=2.0)),
        np.exp(-differing / (2 * median)),
        rtol=1e-6,
    )


@pytest.mark.parametrize(
    ("kernel", "rows"),
    [
        (rjax.Polynomial(3, 0.5), A),
        (rjax.Polynomial(2, 0.0) + rjax.Linear(), A),
        (rjax.Delta(3), WORDS),
    ],
    ids=["polynomial", "sum", "delta"],
)
def test_finite_features_give_the_gram_matrix(kernel, rows):
    fitted = rjax.fit_kernel(rows, kernel=kernel)
    features = fitted.kernel.features(jnp.asarray(rows), FLOAT32)
    assert features.shape[1] == kernel.feature_count(3)
    assert_allclose(rjax.center(features @ features.T), rjax.center(fitted(rows)), atol=1e-4)


@pytest.mark.parametrize("kernel", [rjax.RBF(), rjax.Matern(0.5), rjax.Matern(2.5)], ids=repr)
def test_fourier_features_approach_the_kernel(kernel):
    fitted = rjax.fit_kernel(A, kernel=kernel)
    drawn = fitted.kernel.with_fourier_features(np.zeros(2, np.uint32), 3, 100_000, FLOAT32)
    features = drawn.features(jnp.asarray(A), FLOAT32)
    assert_allclose(rjax.center(features @ features.T), rjax.center(fitted(A)), atol=0.015)


def test_matern_keeps_its_digits_at_a_wide_bandwidth():
    rows = jnp.asarray(A, FLOAT32)
    reduced = rjax.fit_kernel(A, kernel=rjax.Matern(1.5, 1e3)).gram(
        rows, rows, FLOAT32, reduced=True
    )
    expected = Matern(1e3, nu=1.5)(A) - 1
    assert_allclose(reduced, expected, atol=1e-5 * np.abs(expected).max())


@given(st.integers(0, 10_000), st.integers(1, 60), st.booleans())
def test_the_bandwidth_is_the_median_of_the_nonzero_distances(seed, distinct, on_a_grid):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(distinct, 3))[rng.integers(0, distinct, 60)]
    rows = np.round(rows) if on_a_grid else rows
    assert_allclose(rjax.fit_kernel(rows).bandwidth, reference.median(rows), rtol=1e-5)
    counts = rng.integers(0, 4, 60)
    weighted = rjax.fit_kernel(rows, weights=counts).bandwidth
    assert_allclose(weighted, reference.median(np.repeat(rows, counts, 0)), rtol=1e-5)


@pytest.mark.parametrize("rows", [3000, 50_000])
def test_the_median_of_many_rows_is_close(rows):
    data = np.sort(np.random.default_rng(0).normal(size=(rows, 4)), 0) + np.random.default_rng(
        1
    ).normal(size=(rows, 4))
    expected = np.median(pdist(data[:: rows // 3000]))
    assert_allclose(rjax.fit_kernel(data).bandwidth, expected, rtol=0.02)


def test_the_median_survives_one_row_with_nearly_all_the_weight():
    data = np.random.default_rng(0).normal(size=(3000, 4))
    weights = np.r_[3e6, np.ones(2999)]
    expected = np.median(cdist(data[:1], data[1:]))
    assert_allclose(rjax.fit_kernel(data, weights=weights).bandwidth, expected, rtol=0.03)
