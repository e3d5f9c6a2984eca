import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from tests import reference, systems
from tests.compare import assert_matches_reference

VIEWS = systems.network(500)
RBF, LINEAR = rjax.RBF(), rjax.Linear()


@pytest.mark.parametrize(
    ("rows", "options", "forms", "method"),
    [
        (8192, {}, ["gram"] * 3, rjax.Exact()),
        (8193, {}, ["nystrom"] * 3, rjax.Nystrom(128)),
        (
            8193,
            {"kernel": (RBF, rjax.Delta(), RBF)},
            ["nystrom"] * 3,
            rjax.Nystrom((128, 1024, 128)),
        ),
        (9000, {"kernel": LINEAR}, ["features"] * 3, rjax.Exact()),
        (5, {"kernel": LINEAR}, ["gram"] * 3, rjax.Exact()),
        (99, {"kernel": (LINEAR, RBF, RBF)}, ["gram"] * 3, rjax.Exact()),
        (
            9000,
            {"kernel": (LINEAR, RBF, LINEAR)},
            ["features", "nystrom", "features"],
            rjax.Nystrom(128),
        ),
        (
            99,
            {"kernel": LINEAR, "method": rjax.Nystrom((6, 5, 7))},
            ["features", "nystrom", "features"],
            rjax.Nystrom((6, 5, 7)),
        ),
        (99, {"method": rjax.Nystrom(99)}, ["gram"] * 3, rjax.Exact()),
        (
            99,
            {"kernel": (LINEAR, RBF, RBF + LINEAR), "method": rjax.Fourier(9)},
            ["features", "fourier", "fourier"],
            rjax.Fourier(9),
        ),
    ],
)
def test_shapes_and_static_options_choose_the_solver(rows, options, forms, method):
    view = jax.ShapeDtypeStruct((rows, 6), jnp.float32)
    r = jax.eval_shape(lambda v: rjax.route(v, v, v, **options), view)
    assert [r.x.form, r.h.form, r.y.form] == forms
    assert r.method == method


def test_the_default_gives_wider_views_more_landmarks_and_observe_agrees():
    def methods(x, h, y):
        return rjax.route(x, h, y).method, rjax.observe(rjax.route(x, h, x), h, y).method

    views = (jax.ShapeDtypeStruct((9000, width), jnp.float32) for width in (8, 256, 4096))
    assert jax.eval_shape(methods, *views) == (rjax.Nystrom((192, 512, 1024)),) * 2


def test_moving_landmarks_to_their_neighbours_mean_lowers_the_error():
    rows = systems.network(500, (3, 24, 2))[1]
    bandwidth = reference.median(rows)

    def own(a, b):  # the same kernel, whose landmarks stay on the rows that were drawn
        return jnp.exp(-jnp.sum((a - b) ** 2) / (2 * bandwidth**2))

    moved, drawn = (
        rjax.whiten(rows, kernel=kernel, method=rjax.Nystrom(32)).diagnostics.approximation_error
        for kernel in (rjax.RBF(bandwidth), rjax.Kernel(own))
    )
    assert moved < drawn


@pytest.mark.parametrize(
    ("method", "sizes"), [(rjax.Nystrom, (12, 200)), (rjax.Fourier, (32, 512))]
)
def test_more_features_come_closer_and_the_reported_error_bounds_the_true_one(method, sizes):
    expected = reference.route(*VIEWS, k=4)
    mean_errors = []
    for size in sizes:
        fits = [
            rjax.route(*VIEWS, k=4, method=method(size), key=jax.random.key(s)) for s in range(4)
        ]
        errors = [np.abs(np.r_[r.sigma - expected.sigma, r.tau - expected.tau]).max() for r in fits]
        assert all(error < r.approximation_error for error, r in zip(errors, fits, strict=True))
        mean_errors.append(np.mean(errors))
    assert mean_errors[1] < mean_errors[0] / 2


def test_a_fine_nystrom_is_the_exact_answer():
    r = rjax.route(*VIEWS, k=4, method=rjax.Nystrom(200))
    assert r.approximation_error < 0.005
    assert_matches_reference(r, reference.route(*VIEWS, k=4), strengths=8e-4)


def test_a_mix_of_kernels_agrees_between_exact_and_nystrom():
    x, h, y = VIEWS
    words = np.digitize(x, [0]).astype(np.int32)
    kernels = (rjax.Hamming(), rjax.Matern(2.5) + LINEAR, rjax.Delta())
    views = (words, h, np.digitize(y[:, 0], [-0.5, 0, 0.5]))
    exact, near = (
        rjax.route(*views, k=3, kernel=kernels, method=m) for m in (None, rjax.Nystrom(250))
    )
    assert near.x.approximation_error < 1e-4
    assert_allclose(near.sigma, exact.sigma, atol=1e-3)
    assert_allclose(near.tau, exact.tau, atol=1e-3)


def test_landmarks_cover_rows_that_are_sorted_or_periodic():
    rows = np.arange(20_480)
    topic, position = rows // 2048, rows % 64
    pair = rjax.cca(topic, position, k=1, kernel=rjax.Delta(), method=rjax.Nystrom(320))
    assert max(pair.a.approximation_error, pair.b.approximation_error) < 1e-3
