"""`cca` has the evidence, intervals and directions that `route` has."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import eigh

import rjax
from tests import systems

X, H, Y = systems.network(300)
LINEAR = {"k": 2, "kernel": rjax.Linear(), "ridge": 0}


def test_the_evidence_is_that_of_a_routings_encoder():
    pair, whole = rjax.validate(X[::-1], H, k=2), rjax.validate(X[::-1], H, Y, k=2)
    assert_allclose(pair.correlations, whole.encoder, atol=1e-5)
    assert_allclose(pair.p_values, whole.p_encoder)
    rows = np.asarray(pair.held_out_rows)
    scores = pair.cca.scores(a=X[::-1][rows], b=H[rows])
    found = rjax.evaluate(pair.cca, X[::-1][rows], H[rows])
    assert_allclose(
        found.correlations[0], np.corrcoef(scores.a[:, 0], scores.b[:, 0])[0, 1], atol=1e-5
    )
    assert found.table()[1]["p_value"] == found.p_values[1]
    assert rjax.validate(X, H, k=2).significant().all()
    with pytest.raises(ValueError, match="one of cca with two"):
        rjax.evaluate(pair.cca, X, H, Y)


def test_the_intervals_are_those_of_a_routings_encoder():
    found = rjax.stats.intervals(rjax.cca(X, H, **LINEAR), X, H, resamples=4)
    wanted = rjax.stats.intervals(rjax.route(X, H, Y, **LINEAR), X, H, Y, resamples=4)
    assert_allclose(found.correlations, wanted.sigma, atol=1e-5)


def test_directions_and_loadings_are_the_classical_ones():
    a, b = np.float64(X) * [1, 1e3, 1e-2] + 50, np.float64(H)
    found = rjax.calculus.directions(rjax.cca(a, b, **LINEAR), a, b)
    assert found.exact
    for own, other, vectors, loadings in (
        (a, b, found.a, found.a_loadings),
        (b, a, found.b, found.b_loadings),
    ):
        whole, d = np.cov(own.T, other.T), own.shape[1]
        explained = whole[:d, d:] @ np.linalg.solve(whole[d:, d:], whole[d:, :d])
        weights = eigh(explained, whole[:d, :d])[1][:, :-3:-1]
        weights *= np.sign(np.sum(weights * np.asarray(vectors), 0)) / np.linalg.norm(
            weights, axis=0
        )
        assert_allclose(vectors, weights, rtol=2e-3, atol=1e-4)
        assert_allclose(loadings, np.corrcoef(own.T, (own @ weights).T)[:d, d:], atol=1e-3)
