import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from tests import systems
from tests.compare import assert_same_routing

X, H, Y = systems.network(300)
methods = pytest.mark.parametrize("method", [None, rjax.Nystrom(32)], ids=repr)


@methods
def test_nested_vmap_over_layers_and_options_equals_single_calls(method):
    def fit(h, kernel, ridge):
        return rjax.route(X, h, Y, k=3, kernel=kernel, ridge=ridge, method=method).summary

    layers, scales, rhos = np.stack([H, H**3]), np.float32([0.5, 2]), np.float32([1e-3, 1e-1])
    over_options = jax.vmap(fit, (None, 0, 0))
    grid = jax.jit(jax.vmap(over_options, (0, None, None)))(
        layers, rjax.RBF(scale=scales), rjax.Relative(rhos)
    )
    for i, j in np.ndindex(2, 2):
        single = fit(layers[i], rjax.RBF(scale=scales[j]), rjax.Relative(rhos[j]))
        cell = jax.tree.map(lambda leaf, i=i, j=j: leaf[i, j], grid)
        assert_same_routing(cell, single)
        assert_allclose(grid.principal_angles[i, j], single.principal_angles, atol=2e-3)
    assert grid.coverage.shape == (2, 2, 3)
    assert max(leaf.size for leaf in jax.tree.leaves(grid)) == 2 * 2 * 9
    assert "Summary(" in repr(grid)


@methods
def test_vmap_and_grad_commute(method):
    kernels = rjax.Linear(), rjax.RBF(2.0), rjax.Linear()

    def loss(ridge):
        return (rjax.route(X, H, Y, k=2, kernel=kernels, ridge=ridge, method=method).R ** 2).sum()

    ridges = jnp.array([1e-3, 1e-2])
    inner = jax.jit(jax.vmap(jax.grad(loss)))(ridges)
    assert_allclose(jax.jit(jax.grad(lambda r: jax.vmap(loss)(r).sum()))(ridges), inner, rtol=2e-3)


def test_a_traced_ridge_may_be_zero_for_finite_features():
    h = np.column_stack([H, H[:, 0]])

    def sigma(ridge):
        return rjax.cca(X, h, k=3, kernel=rjax.Linear(), ridge=ridge).correlations

    assert_allclose(jax.vmap(sigma)(jnp.array([0, 1e-12]))[:], [sigma(0)] * 2, atol=1e-5)


def test_new_values_of_leaves_do_not_retrace():
    @jax.jit
    @chex.assert_max_traces(1)
    def fit(kernel, ridge, method):
        return rjax.cca(X[:40], H[:40], k=1, kernel=kernel, ridge=ridge, method=method).correlations

    first, second = (fit(rjax.RBF(s), rjax.Relative(s / 99), rjax.Exact()) for s in (1.0, 2.0))
    assert first != second


def test_a_routing_passes_through_jit_and_vmap():
    batch = jax.vmap(lambda h: rjax.route(X, h, Y, k=2, kernel=rjax.Linear()))(np.stack([H, H**3]))
    scores = jax.jit(jax.vmap(lambda r: r.scores(x=X).u))(batch)
    assert_allclose(
        scores[0], rjax.route(X, H, Y, k=2, kernel=rjax.Linear()).scores(x=X).u, atol=1e-4
    )
    with pytest.raises(ValueError, match="batch of results"):
        batch.scores(x=X)


@pytest.mark.parametrize(
    ("method", "enabled"),
    [(None, True), (rjax.Nystrom(16), True), (rjax.Fourier(16), True), (None, False)],
    ids=repr,
)
def test_float32_stays_float32_under_strict_promotion(method, enabled):
    labels = rjax.Delta(2) if isinstance(method, rjax.Fourier) else rjax.Delta() + rjax.Hamming()
    kernels = (
        labels,
        rjax.Standardized(rjax.Matern() + rjax.Polynomial()),
        rjax.Whitened(rjax.RBF()),
    )
    x, h, y = systems.network(2100)

    def loss(h, weights):
        v = rjax.validate(
            np.int32(x > 0),
            h,
            y,
            k=2,
            kernel=kernels,
            method=method,
            weights=weights,
            groups=None if method else np.arange(len(x)) // 7,
        )
        return v.routing.R.sum() + v.encoder.sum(), (v.routing.summary, v.p_decoder)

    with jax.enable_x64(enabled), jax.numpy_dtype_promotion("strict"):
        shapes = jax.eval_shape(jax.grad(loss, has_aux=True), h, np.ones(len(x), np.float32))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(shapes)} == {"float32", "int32", "bool"}


def test_primal_memory_does_not_grow_with_the_rows():
    options = {"kernel": (rjax.Linear(), rjax.Standardized(rjax.RBF())), "method": rjax.Nystrom(64)}

    def working_bytes(rows):
        view = jax.ShapeDtypeStruct((rows, 32), jnp.float16)
        fit = jax.jit(lambda *views: rjax.cca(*views, **options))
        analysis = fit.lower(view, view).compile().memory_analysis()
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes

    assert working_bytes(4_000_001) <= 1.1 * working_bytes(40_001)


def test_the_dual_solver_has_no_large_eigendecomposition():
    view = jax.ShapeDtypeStruct((2000, 4), jnp.float32)
    text = jax.jit(lambda v: rjax.route(v, v, v, k=16)).lower(view).as_text()
    calls = [line for line in text.splitlines() if "syev" in line or "gesdd" in line]
    assert calls
    assert not [line for line in calls if "2000x" in line]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators batch these calls")
@methods
def test_no_lapack_call_is_batched(method):
    """Batched calls can deadlock jaxlib's thread pool; see `rjax.numerics.factorize`."""

    def loss(h):
        r = rjax.route(X, h, Y, k=2, method=method)
        return r.R.sum() + r.h.effective_dimension + r.principal_angles.sum()

    text = jax.jit(jax.vmap(jax.vmap(jax.grad(loss)))).lower(np.zeros((7, 11, *H.shape))).as_text()
    calls = [line for line in text.splitlines() if "@lapack_" in line]
    assert calls
    assert not [line for line in calls if "tensor<7x" in line or "tensor<11x" in line]
