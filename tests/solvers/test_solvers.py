import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rjax.numerics.backend import compiled, xp
from rjax.solvers import chebyshev, moments
from rjax.solvers.dual import Gram
from rjax.solvers.interface import penalty


@given(st.integers(0, 10_000))
def test_merged_moments_are_those_of_all_rows(seed):
    rng = np.random.default_rng(seed)
    rows, weights = rng.normal(50, size=(3, 20, 300)), rng.uniform(size=(3, 20))
    weights[rng.integers(3)] = 0
    parts = [
        moments.gather({"a": moments.center(a, p)}, p, [("a", "a")])
        for a, p in zip(jnp.asarray(rows), jnp.asarray(weights), strict=True)
    ]
    expected = np.cov(rows.reshape(60, 300).T, aweights=weights.ravel(), bias=True)
    assert_allclose(
        functools.reduce(moments.merge, parts).covariance("a", "a"), expected, atol=2e-5
    )


def test_chebyshev_solves_and_transposes_an_unsymmetric_system(x64):
    rng = np.random.default_rng(0)
    basis, right = np.eye(30) + rng.normal(size=(30, 30)) / 20, rng.normal(size=(30, 2))
    matrix = basis * np.linspace(0.01, 1, 30) @ np.linalg.inv(basis)

    def solve(right):
        return chebyshev.solve(lambda x: matrix @ x, right, jnp.full(2, 0.01), jnp.ones(2), 1e-10)

    assert_allclose(solve(right), np.linalg.solve(matrix, right), atol=1e-7)
    assert_allclose(jax.vjp(solve, right)[1](right)[0], np.linalg.solve(matrix.T, right), atol=1e-7)


@compiled()
def top_six(*grams):
    shares, ridge = xp.full(320, 1 / 320, np.float32), penalty(1e-3, 320, np.float32)
    outer, inner = (Gram.of(gram.astype(np.float32), shares).whiten(ridge) for gram in grams)
    return outer.modes(inner, 6)


@pytest.mark.parametrize("solve", [top_six, jax.jit(top_six)], ids=["host", "xla"])
@given(st.integers(0, 10_000))
def test_krylov_finds_a_planted_spectrum(solve, seed):
    """Gram matrices with shared eigenvectors have σ² = p₁p₂, for the eigenvalues p of P."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(320, 200))
    vectors = np.linalg.qr(noise - noise.mean(0))[0]
    variances = rng.uniform(size=(2, 200)) ** rng.uniform(1, 30, (2, 1))
    variances /= variances.sum(1, keepdims=True)
    modes = solve(*(320 * vectors * v @ vectors.T for v in variances))
    expected = np.sort(np.sqrt(np.prod(variances / (variances + 1e-3), 0)))[::-1][:6]
    assert modes.diagnostics.converged
    assert_allclose(modes.correlations, expected, atol=1e-4)
