import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import KernelCenterer

import rjax
from tests import reference, systems
from tests.compare import assert_gradient_matches, assert_same_routing

X, H, Y = systems.network(80)
KERNELS = [(rjax.RBF(), reference.rbf), (rjax.Linear(), reference.linear)]


def test_center_agrees_with_scikit_learn_and_takes_weights():
    gram = reference.rbf(H)
    assert_allclose(rjax.center(gram), KernelCenterer().fit_transform(gram), atol=1e-6)
    weights = np.arange(80.0)
    assert_allclose(weights @ rjax.center(gram, weights=weights) / weights.sum(), 0, atol=1e-6)


@pytest.mark.parametrize(("kernel", "dense"), KERNELS, ids=["dual", "primal"])
def test_a_whitened_view_is_the_ridge_smoother(kernel, dense):
    view = rjax.whiten(H, kernel=kernel, ridge=1e-2)
    z = reference.whitened(dense(H), ridge=1e-2)
    assert_allclose(view.leverages, (z**2).sum(1), atol=1e-5)
    assert_allclose(view.effective_dimension, (z**2).sum(), rtol=1e-5)
    assert_allclose(view.z @ view.z.T, z @ z.T, atol=1e-4)
    centred = KernelCenterer().fit_transform(dense(H))
    regression = KernelRidge(alpha=80 * 1e-2, kernel="precomputed").fit(centred, Y)
    assert_allclose(view.smooth(Y), regression.predict(centred), atol=1e-4)
    assert view.smooth(Y[:, 0]).shape == (80,)


def test_weighted_smoothing_equals_repeated_rows():
    counts = np.arange(80) % 3 + 1
    weighted = rjax.whiten(H, weights=counts).smooth(Y)
    repeated = rjax.whiten(np.repeat(H, counts, 0)).smooth(np.repeat(Y, counts, 0))
    assert_allclose(np.repeat(weighted, counts, 0), repeated, atol=1e-4)


@pytest.mark.parametrize(("kernel", "dense"), KERNELS, ids=["dual", "primal"])
def test_cross_covariances(kernel, dense):
    a, b = rjax.whiten(X, kernel=kernel), rjax.whiten(H, kernel=kernel)
    values = np.linalg.svd(rjax.cross_covariance(a, b))[1]
    assert_allclose(values[:3], reference.route(X, H, Y, k=3, kernel=dense).sigma, atol=1e-4)
    hsic = np.trace(KernelCenterer().fit_transform(dense(X)) @ dense(H)) / 80**2
    assert_allclose(np.sum(rjax.cross_covariance(a, b, whitened=False) ** 2), hsic, rtol=1e-4)


def test_views_with_other_rows_or_weights_are_refused():
    a = rjax.whiten(H)
    with pytest.raises(ValueError, match="other weights"):
        rjax.cross_covariance(a, rjax.whiten(H, weights=np.arange(80) % 3 + 1))
    with pytest.raises(ValueError, match="targets has 5 rows"):
        a.smooth(Y[:5])


def test_route_grams_equals_route():
    grams = [rjax.gram(view) for view in (X, H, Y)]
    found, routed = rjax.route_grams(*grams, k=3), rjax.route(X, H, Y, k=3)
    assert_allclose(found.sigma, routed.sigma, atol=1e-5)
    assert_allclose(np.abs(found.R), np.abs(routed.R), atol=1e-3)
    assert_allclose(rjax.route_grams(*map(rjax.center, grams), k=3).tau, routed.tau, atol=1e-5)
    with pytest.raises(ValueError, match="h must be a symmetric"):
        rjax.route_grams(grams[0], np.triu(grams[1]), grams[2])
    with pytest.raises(ValueError, match="x must be a square"):
        rjax.route_grams(X, H, Y)
    with pytest.raises(ValueError, match="ridge on x must be positive"):
        rjax.route_grams(*grams, ridge=0)


def test_a_fitted_kernel_stays_frozen_in_route():
    frozen = rjax.fit_kernel(3 * H)
    kernels = [(rjax.RBF(), kernel, rjax.RBF()) for kernel in (frozen, rjax.RBF(scale=3.0))]
    assert_same_routing(*(rjax.route(X, H, Y, k=3, kernel=kernel) for kernel in kernels))


def test_blocks_are_differentiable(x64):
    def losses(h):
        view = rjax.whiten(h)
        cross = rjax.cross_covariance(view, rjax.whiten(np.float64(X)))
        return view.smooth(Y)[:2, 0] + view.leverages[:2] + (cross**2).sum()

    assert_gradient_matches(losses, np.float64(H))


def test_many_equal_rows_still_have_whitened_features():
    labels = np.random.default_rng(0).integers(3, size=(600, 2))
    z = np.asarray(rjax.whiten(labels, kernel=rjax.Delta(), ridge=rjax.Relative(3e-3)).z)
    expected = reference.whitened(reference.delta(labels), rho=3e-3)
    assert_allclose(z @ z.T, expected @ expected.T, atol=1e-5)
