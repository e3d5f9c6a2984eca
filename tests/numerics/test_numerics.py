import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

from rjax.numerics import backend, batches, factorize
from rjax.numerics.backend import run_if
from rjax.numerics.whitening import whitening


@pytest.mark.parametrize("rows", [1, 4096, 4097, 10_007])
def test_batches_see_each_row_once(rows):
    data = jnp.arange(rows, dtype=jnp.float32)

    def visits(batch):
        return jnp.zeros(rows).at[batch.positions].add(batch.weights * batch.rows)

    assert_allclose(
        batches.fold_batches(visits, None, data, None, jnp.float32), data / rows, rtol=1e-6
    )
    assert_array_equal(batches.map_batches(lambda part: 2 * part, data), 2 * data)
    gradient = jax.grad(lambda d: batches.map_batches(lambda part: 2 * part, d).sum())(data)
    assert_array_equal(gradient, 2)


def test_run_if_skips_the_work_under_vmap_unless_it_is_needed():
    calls = []

    def work(value):
        jax.debug.callback(lambda: calls.append(1))
        return value + 1

    run = jax.jit(jax.vmap(lambda flag, value: run_if(flag, work, value, otherwise=-value)))
    assert run(jnp.array([False, False]), jnp.arange(2)).tolist() == [0, -1]
    jax.effects_barrier()
    assert not calls
    assert run(jnp.array([True, False]), jnp.arange(2)).tolist() == [1, -1]


def test_inverting_a_triangle_by_halves():
    factor = np.tril(np.random.default_rng(0).normal(size=(1101, 1101))) / 99 + np.eye(1101)
    assert_allclose(factorize.invert_lower(jnp.asarray(factor)), np.linalg.inv(factor), atol=1e-5)


def test_whitening_keeps_the_rank_whatever_the_units():
    rows = np.random.default_rng(0).normal(size=(50, 3)) @ np.random.default_rng(1).normal(
        size=(3, 5)
    )
    covariance = np.cov((rows * [1e-8, 1, 1e8, 0, 1]).T)
    matrix, kept, _ = whitening(jnp.asarray(covariance))
    assert kept.sum() == 3
    assert_allclose(
        np.float64(matrix).T @ covariance @ np.float64(matrix), np.diag(kept), atol=1e-4
    )


def test_factorisations_have_right_first_and_second_derivatives(x64):
    rows = np.random.default_rng(0).normal(size=(9, 4))

    def solve(rows):
        return factorize.apply_inverse(factorize.inverse_factor(rows.T @ rows - np.eye(4)), rows.T)

    assert_allclose(jax.vmap(solve)(np.stack([rows, 2 * rows]))[1], np.linalg.pinv(2 * rows))
    check_grads(jax.jit(solve), (rows,), order=2)


@pytest.mark.parametrize("rank", [199, 200])
def test_a_wide_covariance_keeps_its_rank(rank):
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(200, rank)))[0]
    covariance = np.float32(axes * rng.uniform(0.01, 1, rank) @ axes.T)
    with backend.host():
        matrix, kept, _ = whitening(covariance)
    assert kept.sum() == rank
    assert_allclose(matrix.T @ covariance @ matrix, np.diag(kept), atol=1e-3)
