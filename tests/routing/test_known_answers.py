import numpy as np
import pytest
from cca_zoo.nonparametric import KCCA
from deeptime.decomposition import KernelCCA
from deeptime.kernels import GaussianKernel
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.datasets import load_linnerud

import rjax
from tests import systems

SIGMA, TAU = np.array([0.9, 0.6, 0.3]), np.array([0.8, 0.5])
ROUTING = np.array([[0.1, -0.7], [0.8, 0.2], [-0.3, 0.4]])


@pytest.mark.parametrize("ridge", [0, 0.25])
def test_chain_returns_the_planted_routing(x64, ridge):
    r = rjax.route(*systems.chain(SIGMA, ROUTING, TAU), k=(3, 2), kernel=rjax.Linear(), ridge=ridge)
    assert_allclose(r.sigma, SIGMA / (1 + ridge), atol=1e-13)
    assert_allclose(r.tau, TAU / (1 + ridge), atol=1e-13)
    assert_allclose(np.abs(r.R), np.abs(ROUTING), atol=1e-13)
    assert_allclose(r.coverage, (ROUTING**2).sum(0), atol=1e-13)
    assert_allclose(np.cos(r.principal_angles), np.linalg.svd(ROUTING)[1], atol=1e-13)
    assert_allclose(r.encoder.gaps * (1 + ridge), [0.3, 0.3, 0.3], atol=1e-13)
    assert_allclose(r.h.effective_dimension, 5 / (1 + ridge), atol=1e-12)


def test_chain_through_the_dual_solver(x64):
    grams = [view @ view.T for view in systems.chain(SIGMA, ROUTING, TAU)]
    r = rjax.route_grams(*grams, k=(3, 2), ridge=0.25)
    assert_allclose(r.sigma, SIGMA / 1.25, atol=1e-12)
    assert_allclose(r.tau, TAU / 1.25, atol=1e-12)
    assert_allclose(np.abs(r.R), np.abs(ROUTING), atol=1e-12)


@given(st.integers(0, 10_000))
def test_any_chain_in_float32(seed):
    rng = np.random.default_rng(seed)
    sigma, tau = SIGMA + rng.uniform(-0.09, 0.09, 3), TAU + rng.uniform(-0.1, 0.1, 2)
    routing = rng.normal(size=(3, 2))
    routing *= rng.uniform(0.1, 0.99) / np.linalg.norm(routing, 2)
    views = systems.chain(sigma, routing, tau, seed=seed)
    r = rjax.route(*views, k=(3, 2), kernel=rjax.Linear(), ridge=0)
    assert_allclose(r.sigma, sigma, atol=1e-5)
    assert_allclose(r.tau, tau, atol=1e-5)
    assert_allclose(np.abs(r.R), np.abs(routing), atol=1e-4)


def test_gaussian_pair_has_hermite_modes():
    """The means over 8 samples, within 3 standard errors of 500 + 500 rows and a small bias."""
    found = []
    for seed in range(8):
        a, noise = np.random.default_rng(seed).normal(size=(2, 1000))
        b = 0.8 * a + 0.6 * noise
        scores = rjax.cca(a[:500], b[:500], k=2).scores(a=a[500:], b=b[500:])
        pairs = [(scores.a[:, j], scores.b[:, j]) for j in range(2)]
        pairs += [(scores.a[:, 0], a[500:]), (scores.a[:, 1], a[500:] ** 2 - 1)]
        found.append([abs(np.corrcoef(*pair)[0, 1]) for pair in pairs])
    first, second, linear, quadratic = np.mean(found, 0)
    assert first == pytest.approx(0.8, abs=0.025)
    assert second == pytest.approx(0.64, abs=0.075)
    assert linear > 0.97
    assert quadratic > 0.85


def test_finite_table():
    table = np.array([[0.2, 0.05, 0.05], [0.05, 0.25, 0.05], [0.02, 0.08, 0.25]])
    independent = np.outer(table.sum(1), table.sum(0))
    expected = np.linalg.svd((table - independent) / np.sqrt(independent))[1]
    a, b = np.indices((3, 3)).reshape(2, -1)
    pair = rjax.cca(a, b, k=3, kernel=rjax.Delta(3), ridge=0, weights=table.ravel())
    assert_allclose(pair.correlations, expected, atol=1e-6)
    assert_allclose(pair.correlations, [0.6021, 0.5063, 0], atol=5e-5)
    assert pair.a.rank == 2


def test_linnerud():
    pair = rjax.cca(*load_linnerud(return_X_y=True), k=3, kernel=rjax.Linear(), ridge=0)
    assert_allclose(pair.correlations, [0.7956082, 0.2005560, 0.0725703], atol=2e-6)


@pytest.fixture
def oracle_case(x64):
    a, b, _ = systems.network(300, dtype=np.float64)
    return a, b, np.asarray(rjax.cca(a, b, k=4, kernel=rjax.RBF(2.0), ridge=1e-3).correlations)


def test_agrees_with_deeptime(oracle_case):
    a, b, found = oracle_case
    model = KernelCCA(GaussianKernel(2.0), 4, epsilon=len(a) * 1e-3).fit((a, b)).fetch_model()
    assert_allclose(found, np.sqrt(model.eigenvalues.real), atol=1e-11)


def test_agrees_with_cca_zoo(oracle_case):
    a, b, found = oracle_case
    n = len(a)
    shrinkage = 1 - 1 / (1 + 1e-3 * n / (n - 1))
    model = KCCA(4, kernel="rbf", gamma=1 / 8, shrinkage=shrinkage).fit([a, b])
    u, v = model.transform([a, b])
    assert_allclose(found, (1 - shrinkage) * (u * v).sum(0) / (n - 1), atol=1e-11)
