"""The default method is within 0.02 of exact, or does not converge.

The limit of the exact solver is lowered here, so that one more row is cheap.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from rjax.routing import options
from tests import systems

ROWS = 401
RNG = np.random.default_rng(0)
X, H = RNG.normal(size=(2, ROWS, 150)).astype(np.float32)
H[:, :4] = X[:, :4] + 0.3 * H[:, :4]
CLASSES = RNG.integers(300, size=ROWS)
HARD = {
    "wide": (X, H, rjax.RBF()),
    "lognormal": (np.exp(1.5 * X[:, :6]), np.exp(1.5 * H[:, :6]), rjax.RBF()),
    "classes": (CLASSES, X[CLASSES, :2] + H[:, 9:11], (rjax.Delta(), rjax.RBF())),
}


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    for limit in ("QUICK_ROWS", "QUICK_SIZE"):
        monkeypatch.setattr(options, limit, ROWS - 1)
    for kind in (rjax.RBF, rjax.Delta):
        monkeypatch.setattr(kind, "default_landmarks", lambda kernel, width: 32)


@pytest.mark.parametrize("name", HARD)
def test_one_more_row_changes_little(name):
    a, b, kernel = HARD[name]
    exact, coarse, found = (
        rjax.cca(a, b, k=4, kernel=kernel, method=method)
        for method in (rjax.Exact(), rjax.Nystrom(32), None)
    )
    assert np.max(exact.correlations - coarse.correlations) > 0.02
    assert coarse.converged
    assert coarse.pair.shortfall.sum() > 0.02
    assert found.converged
    assert_allclose(found.correlations, exact.correlations, atol=0.02)


def test_easy_rows_keep_their_first_landmarks():
    assert rjax.route(*systems.network(ROWS, (2, 4, 2)), k=2).method == rjax.Nystrom(32)


def test_every_entry_point_adds_landmarks():
    exact, easy = rjax.cca(X, H, k=1, method=rjax.Exact()).correlations[0], H[:, :2]
    found = [
        rjax.sweep(X, [H], easy, k=1).sigma[0, 0, 0, 0],
        rjax.observe(rjax.route(easy, H, easy, k=1), H, X).tau[0],
        rjax.compare(X, (H, easy), (easy, easy), k=1).sigma[0, 0],
    ]
    assert_allclose(found, exact, atol=0.02)


def test_where_none_can_be_added_it_has_not_converged(monkeypatch):
    with pytest.warns(rjax.ConvergenceWarning, match="more landmarks would add about"):
        assert not rjax.route_stream([(X, H, H[:, 0])], k=1).converged
    monkeypatch.setattr(options, "_TRIFLING_BYTES", 0)
    monkeypatch.setattr(options, "device_bytes", lambda devices: 1e6)
    with pytest.warns(rjax.ConvergenceWarning, match="limits of memory"):
        assert not rjax.cca(X, H, k=1).converged


def test_only_fits_that_multiply_are_exact_on_more_rows(monkeypatch):
    x, h, y = systems.network(ROWS, (2, 4, 2))
    before = rjax.route(x, h, y, k=2)
    monkeypatch.setattr(options, "QUICK_ROWS", ROWS)
    assert rjax.route(x, h, y, k=2).method == rjax.Exact()
    assert rjax.whiten(h).diagnostics.form == "nystrom"
    assert rjax.causal.route(x, h, gradients=h, k=2).method == rjax.Nystrom(32)
    assert_allclose(rjax.observe(before, h, y).tau, before.tau, atol=1e-6)
