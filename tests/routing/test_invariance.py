import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import ortho_group

import rjax
from tests import systems
from tests.compare import assert_same_routing

X, H, Y = systems.network()
seeds = st.integers(0, 10_000)


def affine(rng):
    left, right = ortho_group.rvs(6, size=2, random_state=rng)
    return H @ (left * np.geomspace(1, 10, 6)) @ right + rng.normal(size=6)


@given(seeds)
def test_rigid_motions_and_scale_of_h(seed):
    rng = np.random.default_rng(seed)
    moved = 10 ** rng.uniform(-3, 3) * (
        H @ ortho_group.rvs(6, random_state=rng) + rng.normal(size=6)
    )
    assert_same_routing(rjax.route(X, H, Y, k=4), rjax.route(X, moved, Y, k=4))


@pytest.mark.parametrize(
    "options",
    [{"kernel": rjax.Linear(), "ridge": 0}, {"kernel": rjax.Whitened(rjax.RBF())}],
    ids=repr,
)
@given(seeds)
def test_any_affine_map_of_h(options, seed):
    moved = affine(np.random.default_rng(seed))
    assert_same_routing(*(rjax.route(X, h, Y, k=2, **options) for h in (H, moved)))


def test_a_plain_rbf_is_not_affine_invariant():
    moved = rjax.route(X, affine(np.random.default_rng(0)), Y, k=4)
    assert np.abs(moved.sigma - rjax.route(X, H, Y, k=4).sigma).max() > 5e-3


@given(seeds)
def test_standardized_ignores_the_unit_of_each_column(seed):
    units = 10 ** np.random.default_rng(seed).uniform(-25, 10, 6)
    units[0] = 1
    kernel = rjax.Standardized(rjax.RBF())
    assert_same_routing(*(rjax.route(X, h, Y, k=3, kernel=kernel) for h in (H, H * units)))


def test_the_order_of_rows_beyond_the_medians_subsample():
    views = systems.network(1300)
    order = np.random.default_rng(0).permutation(1300)
    assert_same_routing(rjax.route(*views, k=3), rjax.route(*(v[order] for v in views), k=3))


@given(seeds)
def test_bounds_hold(seed):
    r = rjax.route(*systems.network(seed=seed), k=4)
    for strengths in (r.sigma, r.tau):
        assert 1 >= strengths[0] >= strengths[-1] >= 0
        assert np.all(np.diff(strengths) <= 0)
    assert np.linalg.norm(r.R, 2) <= 1 + 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel": rjax.Standardized(rjax.Polynomial(2))},
        {"method": rjax.Nystrom(40)},
    ],
    ids=repr,
)
def test_integer_weights_are_repeated_rows_and_zero_removes(options):
    counts = np.random.default_rng(0).integers(0, 4, len(X))
    counts[0] = 0
    junk = [np.where(counts[:, None] == 0, np.float32(1e6), view) for view in (X, H, Y)]
    weighted = rjax.route(*junk, k=3, weights=counts, **options)
    repeated = rjax.route(*(np.repeat(view, counts, 0) for view in (X, H, Y)), k=3, **options)
    assert_same_routing(weighted, repeated)
    assert_allclose(weighted.h.ridge, repeated.h.ridge, rtol=1e-4)
    assert_allclose(weighted.scores(y=Y).v, repeated.scores(y=Y).v, atol=5e-3)


def test_weights_that_sum_to_one_keep_the_default_ridge():
    weighted = rjax.route(X, H, Y, k=3, weights=np.full(len(X), 1 / len(X)))
    assert_same_routing(weighted, rjax.route(X, H, Y, k=3), 1e-5)


def test_a_call_repeats_exactly_and_a_key_changes_it():
    def sigma(key):
        return rjax.route(X, H, Y, k=3, method=rjax.Nystrom(12), key=key).sigma

    assert_array_equal(sigma(None), sigma(None))
    assert_array_equal(sigma(jax.random.key(7)), sigma(jax.random.PRNGKey(7)))
    assert not np.array_equal(sigma(None), sigma(jax.random.key(7)))
    assert np.isfinite(sigma(jax.random.key(7, impl="rbg"))).all()
