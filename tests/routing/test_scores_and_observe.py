import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax.solvers import dual
from tests import reference, systems
from tests.compare import assert_gradient_matches, assert_same_routing

X, H, Y = systems.network()
OTHER = np.sin(2 * H[:, 1:4])
WEIGHTS = np.random.default_rng(0).integers(0, 3, len(X))


def test_scores_equal_the_reference_on_fitted_and_new_rows():
    r, expected = rjax.route(X, H, Y, k=3), reference.route(X, H, Y, k=3)
    s = r.scores(x=X, h=H, y=Y)
    for found, wanted in zip((s.u, s.w, s.w_tilde, s.v), expected.scores, strict=True):
        assert_allclose(found, wanted, atol=2e-3)

    new = np.random.default_rng(1).normal(size=(5000, 3))
    gram, cross = reference.rbf(X), reference.rbf(new, reference.median(X), X)
    centring = np.eye(len(X)) - 1 / len(X)
    regularized = centring @ gram @ centring + len(X) * float(r.x.ridge) * np.eye(len(X))
    weights = np.linalg.solve(regularized, expected.scores[1] / expected.sigma)
    only_x = r.scores(x=new)
    assert_allclose(only_x.u, (cross - gram.mean(0)) @ centring @ weights, atol=2e-3)
    assert (only_x.w, only_x.w_tilde, only_x.v) == (None, None, None)


@pytest.mark.parametrize(
    "method",
    [None, rjax.Nystrom(30), rjax.Fourier(30)],
    ids=repr,
)
class TestEachMethod:
    def fit(self, y, method, **options):
        return rjax.route(X, H, y, method=method, weights=WEIGHTS, **{"k": 3} | options)

    def test_covariances_of_scores_are_the_strengths(self, method):
        r = self.fit(Y, method)
        s, p = r.scores(x=X, h=H, y=Y), WEIGHTS / WEIGHTS.sum()
        assert_allclose(p @ np.hstack([s.u, s.w, s.w_tilde, s.v]), 0, atol=1e-4)
        assert_allclose((s.u.T * p) @ s.w, np.diag(r.sigma), atol=1e-4)
        assert_allclose((s.w_tilde.T * p) @ s.v, np.diag(r.tau), atol=1e-4)

    def test_observe_equals_route(self, method):
        r = self.fit(Y, method)
        observed, routed = rjax.observe(r, H, OTHER), self.fit(OTHER, method)
        assert_same_routing(observed, routed)
        assert_array_equal(observed.sigma, r.sigma)
        assert observed.method == routed.method
        assert_allclose(observed.scores(y=OTHER).v, routed.scores(y=OTHER).v, atol=2e-3)


def test_observe_with_other_options_and_another_solver():
    linear = rjax.Linear()
    r = rjax.route(X, H, Y, k=3, kernel=linear)
    observed = rjax.observe(r, H, OTHER, k=2, kernel=rjax.RBF(), ridge=1e-2)
    routed = rjax.route(
        X, H, OTHER, k=(3, 2), kernel=(linear, linear, rjax.RBF()), ridge=(None, None, 1e-2)
    )
    assert_same_routing(observed, routed)
    assert_same_routing(rjax.observe(observed, H, Y, k=3, kernel=linear, ridge=None), r)


def test_observe_solves_only_the_decoder(monkeypatch):
    r, calls, solve = rjax.route(X, H, Y, k=3), [], dual.krylov.top_modes
    monkeypatch.setattr(dual.krylov, "top_modes", lambda pair, k: calls.append(k) or solve(pair, k))
    jax.eval_shape(lambda y: rjax.observe(r, H, y, k=5), OTHER)
    assert calls == [5]


def test_observe_checks_that_h_is_the_fitted_rows():
    r = rjax.route(X, H, Y, k=3)
    swapped = H[np.r_[1, 0, 2 : len(H)]]
    for wrong in (swapped, H[::-1], 1.01 * H, H + 0.1, H[:, ::-1], H[:-1]):
        with pytest.raises(ValueError, match=r"h (is not|must be) the"):
            rjax.observe(r, wrong, Y[: len(wrong)])
    rounded_otherwise = np.nextafter(H, np.float32(9))
    traced = jax.jit(rjax.observe)
    assert_same_routing(traced(r, rounded_otherwise, Y), r)
    assert not traced(r, swapped, Y).converged
    assert np.isnan(traced(r, swapped, Y).R).all()


def test_gradient_passes_through_route_and_observe(x64):
    x, h, y = systems.network(50, dtype=np.float64)

    def losses(point):
        h, other = point
        return rjax.observe(rjax.route(x, h, y, k=2), h, other).R.ravel()

    assert_gradient_matches(losses, (h, np.sin(h[:, :2])))


def test_scores_check_their_rows():
    r = rjax.route(X, H, Y, k=3)
    with pytest.raises(ValueError, match="h has 3 columns, but was fitted with 6"):
        r.scores(h=X)
    broken = np.where(np.arange(len(X))[:, None] == 4, np.nan, X)
    with pytest.raises(ValueError, match="x has NaN or infinity in row 4"):
        r.scores(x=broken)
    assert np.isnan(jax.jit(lambda x: r.scores(x=x).u)(broken)).all()
    assert r.scores(x=X[:1]).u.shape == (1, 3)


def test_results_are_immutable_and_readable():
    r = rjax.route(X, H, Y, k=3)
    with pytest.raises(AttributeError):
        r.sigma = None
    assert "converged=True" in repr(r)
    assert len(repr(r)) < 500
