"""Each case reaches the dual solver, the primal on linear features, and Nyström."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from tests import reference, systems
from tests.compare import assert_matches_reference, assert_same_routing

X, H, Y = systems.network(120)
PATHS = {
    "dual": ({}, reference.rbf),
    "linear": ({"kernel": rjax.Linear()}, reference.linear),
    "ridge 0": ({"kernel": rjax.Linear(), "ridge": 0}, reference.linear),
    "standardized": (
        {"kernel": rjax.Standardized(rjax.RBF())},
        lambda v: reference.rbf(v / np.where(np.ptp(v, 0) > 0, np.std(v, 0), 1)),
    ),
}
paths = pytest.mark.parametrize("path", PATHS)


def check(path, *views):
    options, kernel = PATHS[path]
    ridge = {"ridge": 0} if "ridge" in options else {}
    expected = reference.route(*map(reference.table, views), k=4, kernel=kernel, **ridge)
    assert_matches_reference(rjax.route(*views, k=4, **options), expected)


def with_columns(columns):
    return np.column_stack([H[:, : 6 - len(columns)], *columns]).astype(np.float32)


@paths
@pytest.mark.parametrize(
    "h",
    [
        pytest.param(with_columns([np.full(120, 0.1), np.full(120, 3e7)]), id="constant columns"),
        pytest.param(with_columns([H[:, 0], H[:, 0], 2 * H[:, 1]]), id="duplicated columns"),
        pytest.param(with_columns([np.zeros(120)] * 2), id="dead columns"),
        pytest.param(H * np.float32(1e10), id="1e10"),
        pytest.param(H * np.float32(1e-10), id="1e-10"),
        pytest.param(H + np.float32(1e5), id="float32 offset"),
    ],
)
def test_ugly_hidden_states(path, h):
    check(path, X, h, Y)


@paths
def test_layer_norm_rows(path):
    exact = np.float64(H) - np.float64(H).mean(1, keepdims=True)
    exact /= exact.std(1, keepdims=True)
    check(path, X, exact, Y)
    if path == "ridge 0":
        assert rjax.route(X, exact, Y, k=4, **PATHS[path][0]).h.rank == 5


@paths
def test_mostly_duplicate_rows(path):
    index = np.where(np.arange(120) % 12 == 0, np.arange(120), 1)
    check(path, X[index], H[index], Y[index])


@pytest.mark.parametrize("path", ["dual", "linear"])
def test_offsets_that_float32_cannot_hold(path):
    check(path, X, np.float64(H) + 1e9, Y)
    check(path, X, np.round(H * 50).astype(np.int64) + 1_700_000_000, Y)
    options = PATHS[path][0]
    near, far = (rjax.route(X, np.float64(H) + shift, Y, k=4, **options) for shift in (0, 1e9))
    assert_allclose(far.scores(h=np.float64(H[:9]) + 1e9).w, near.scores(h=H[:9]).w, atol=1e-3)


@pytest.mark.parametrize("path", ["dual", "linear"])
def test_more_columns_than_rows(path):
    check(path, *systems.network(30, (3, 200, 50), noise=0.3))


def test_more_columns_than_rows_at_ridge_zero():
    r = rjax.route(*systems.network(30, (3, 200, 50), noise=0.3), k=4, **PATHS["ridge 0"][0])
    assert_allclose(r.sigma, [1, 1, 1, 0], atol=1e-4)
    assert r.h.rank == 29
    assert r.encoder.blocks.tolist() == [0, 0, 0, 3]


@pytest.mark.parametrize("path", ["dual", "linear"])
def test_fewer_rows_than_modes(path):
    check(path, X[:3], H[:3, :2], Y[:3])
    r = rjax.route(X[:3], H[:3, :2], Y[:3], k=4, **PATHS[path][0])
    assert not r.R[2:].any()
    assert not r.R[:, 2:].any()


@pytest.mark.parametrize(
    "options",
    [
        *(options for options, _ in PATHS.values()),
        {"kernel": rjax.Polynomial(2), "ridge": 0},
        {"kernel": rjax.Kernel(lambda a, b: (1 + a @ b) ** 2)},
        {"method": rjax.Nystrom(16)},
        {"method": rjax.Fourier(16)},
    ],
    ids=[*PATHS, "polynomial", "own", "nystrom", "fourier"],
)
def test_a_constant_view_has_no_modes(options):
    r = rjax.route(X, H, np.full_like(Y, 0.3), k=4, **options)
    assert r.converged
    assert r.sigma[0] > 0.5
    assert not r.tau.any()
    assert not r.R.any()
    assert r.y.effective_dimension == 0
    r = rjax.route(np.full_like(X, 0.3), np.full_like(H, 0.7), Y, k=4, **options)
    assert r.converged
    assert not r.sigma.any()
    assert not r.scores(h=H).w.any()


@pytest.mark.parametrize(
    "options",
    [
        {"method": rjax.Nystrom(16)},
        {"method": rjax.Fourier(16)},
        {"kernel": rjax.Polynomial(2), "ridge": 0},
    ],
    ids=repr,
)
def test_extreme_scales_under_the_other_features(options):
    scaled = rjax.route(X * np.float32(1e10), H * np.float32(1e-10), Y, k=4, **options)
    assert_same_routing(scaled, rjax.route(X, H, Y, k=4, **options))


def test_nystrom_does_not_waste_landmarks_on_duplicates():
    index = np.where(np.arange(120) % 12 == 0, np.arange(120), 1)
    views = X[index], H[index], Y[index]
    r = rjax.route(*views, k=4, method=rjax.Nystrom(16))
    assert r.approximation_error < 1e-4
    assert_matches_reference(r, reference.route(*views, k=4))


@pytest.mark.parametrize("path", ["dual", "linear"])
def test_narrow_dtypes_are_computed_in_float32(path):
    for views in (
        (X.astype(np.float16) * 3000, H.astype(jnp.bfloat16), (Y * 100).astype(np.int8)),
        (X > 0, jnp.asarray(H, jnp.bfloat16), (Y * 60 + 128).astype(np.uint8)),
    ):
        check(path, *views)
        assert rjax.route(*views, k=4, **PATHS[path][0]).R.dtype == jnp.float32


def test_dtype_follows_the_input_when_float64_is_enabled(x64):
    def dtype(*views):
        return rjax.cca(*views, k=1, kernel=rjax.Linear(), ridge=1e-3).correlations.dtype

    assert dtype(X, H) == np.float32
    assert dtype(X, (H * 9).astype(np.int64)) == np.float32
    assert dtype(X, np.float64(H)) == np.float64


@pytest.mark.parametrize(
    "h",
    [
        np.asfortranarray(H),
        np.repeat(H, 2, 1)[:, ::2],
        H[::-1].copy()[::-1],
        H.astype(">f4"),
        H.tolist(),
    ],
    ids=["fortran", "strided", "reversed", "big-endian", "lists"],
)
def test_any_memory_order(h):
    assert_array_equal(rjax.route(X, h, Y, k=4).R, rjax.route(X, H, Y, k=4).R)


def test_labels_are_not_rounded_to_floats():
    labels = np.arange(120) % 3
    large = (labels + 2**30).astype(np.int32)
    for kernel in (rjax.Delta(), rjax.Hamming()):
        small, big = (rjax.cca(a, labels, k=3, kernel=kernel).correlations for a in (labels, large))
        assert small[1] > 0.9
        assert_allclose(big, small, atol=1e-6)


def test_one_huge_outlier_does_not_round_the_other_rows():
    check("dual", X, np.where(np.arange(120)[:, None] == 0, np.float32(1e9), H), Y)


def test_a_polynomial_at_ridge_zero_survives_an_offset():
    near, far = (
        rjax.route(x, H, Y, k=4, kernel=rjax.Polynomial(2), ridge=0)
        for x in (X, X + np.float32(500))
    )
    assert far.x.rank == 9
    assert_same_routing(near, far)


@pytest.mark.parametrize("classes", [3, 4, 7, 30])
@pytest.mark.parametrize("rows", [399, 700, 4000, 9000])
def test_rounding_of_repeated_rows_makes_no_extra_mode(classes, rows):
    labels = np.arange(rows) % classes
    pair = rjax.cca(labels, (labels + 1) % classes, k=classes, kernel=rjax.Delta(classes))
    assert np.count_nonzero(pair.correlations) == classes - 1


def test_nor_does_it_when_compiled():
    @jax.jit
    def strengths(labels):
        return rjax.cca(labels, (labels + 1) % 3, k=3, kernel=rjax.Delta(3)).correlations

    for labels in (np.arange(4000) % 3, np.arange(4000) // 1400):
        assert np.count_nonzero(strengths(labels)) == 2
