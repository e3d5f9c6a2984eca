"""The exact solver that only multiplies by its Gram matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from rjax.numerics import large_matrices
from rjax.routing import options
from rjax.solvers import growing, products
from tests import reference, systems
from tests.compare import assert_gradient_matches, assert_matches_reference, assert_same_routing

ROWS = 517  # no other test's, since compiled programs do not see the patches below
NETWORK = systems.network(ROWS, (8, 64, 8))
RNG = np.random.default_rng(0)
UNRELATED = [np.float32(RNG.normal(size=(ROWS, width))) for width in (8, 64, 8)]
LABELS = np.digitize(NETWORK[0][:, 0], [-1, 0, 0.5, 1])


@pytest.fixture(autouse=True)
def on_fewer_rows(monkeypatch):
    monkeypatch.setattr(options, "_FACTORISED", ROWS - 1)


@pytest.fixture
def no_factors(monkeypatch):
    """Nothing is held, and there is no room to fall back on factors."""
    monkeypatch.setattr(large_matrices, "_HELD_ON_CPU", 0)
    monkeypatch.setattr(products, "has_room_for", lambda *_: False)
    monkeypatch.delattr(products, "_by_factors")


@pytest.mark.parametrize("rho", [1e-1, 3e-3, 3e-4])
@pytest.mark.parametrize("views", [NETWORK, UNRELATED], ids=["network", "flat"])
def test_products_alone_give_the_float64_answer(views, rho, no_factors):
    r = rjax.route(*views, k=6, ridge=rjax.Relative(rho))
    wanted = reference.route(*views, k=6, rho=rho)
    assert_matches_reference(r, wanted, strengths=1e-5, entries=1e-3)
    dimensions = [view.effective_dimension for view in (r.x, r.h, r.y)]
    assert_allclose(dimensions, wanted.dimensions, rtol=0.03)
    scores = r.scores(x=views[0], h=views[1], y=views[2])
    for found, expected in zip((scores.u, scores.v), wanted.scores[::3], strict=True):
        assert_allclose(found[:, 0], expected[:, 0], atol=2e-3)


@pytest.mark.parametrize("rho", [1.0, 1e-2, 1e-3, 1e-4])
@pytest.mark.parametrize("widths", [(1, 3, 1), (3, 6, 2)])
def test_a_smooth_kernel_soon_has_only_rounding_left_to_add(widths, rho):
    views = systems.network(ROWS, widths, noise=0.3)
    r = rjax.route(*views, k=12, ridge=rjax.Relative(rho))
    assert_matches_reference(r, reference.route(*views, k=12, rho=rho))


def test_labels_of_low_rank_leave_zeros(no_factors):
    views, kernels = (*NETWORK[:2], LABELS), (reference.rbf, reference.rbf, reference.delta)
    r = rjax.route(*views, k=6, kernel=(rjax.RBF(), rjax.RBF(), rjax.Delta()))
    assert_matches_reference(r, reference.route(*views, k=6, kernel=kernels), 1e-5, 1e-3)
    assert not np.any(r.tau[4:])


def test_ties_converge(no_factors):
    angles = 2 * np.pi * np.arange(ROWS) / ROWS
    circle = np.float32(np.c_[np.cos(angles), np.sin(angles)])
    r = rjax.route(circle, circle, circle, k=4)
    assert_matches_reference(r, reference.route(circle, circle, circle, k=4), 1e-5)
    assert_allclose(r.R @ r.R.T, np.eye(4), atol=1e-3)


@pytest.mark.parametrize(
    "given",
    [
        {"weights": RNG.integers(0, 4, ROWS)},
        {"covariates": NETWORK[0][:, :2]},
        {"covariates": LABELS, "weights": RNG.uniform(size=ROWS), "kernel": rjax.Matern()},
        {"ridge": rjax.Relative(1.5e-5)},
    ],
    ids=lambda given: "+".join(given),
)
def test_it_agrees_with_the_solver_that_factorises(given, monkeypatch):
    grown = rjax.route(*NETWORK, k=4, **given)
    monkeypatch.undo()
    assert_same_routing(grown, rjax.route(*NETWORK, k=4, **given), 1e-5, 1e-3)


def test_too_few_rounds_are_never_called_converged(no_factors, monkeypatch):
    monkeypatch.setattr(products, "_MOST_ROUNDS", 1)
    with pytest.warns(rjax.ConvergenceWarning, match="the iteration stalled"):
        assert not rjax.route(*UNRELATED, k=5, ridge=rjax.Relative(1e-4)).converged


def test_a_kernel_that_is_not_definite_is_refused():
    kernel = rjax.Kernel(lambda a, b: jax.numpy.tanh(a @ b))
    with pytest.raises(ValueError, match="not positive semi-definite"):
        rjax.cca(NETWORK[0], NETWORK[2], k=2, kernel=kernel)


def test_a_sweep_shares_the_first_basis_and_gives_what_route_does():
    x, h, y = NETWORK
    s = rjax.sweep(x, [h], y, ridges=[1e-2, 1e-3], scales=[1.0, 2.0], k=3)
    kernels = rjax.RBF(), rjax.RBF(scale=2.0), rjax.RBF()
    r = rjax.route(x, h, y, k=3, ridge=1e-3, kernel=kernels)
    assert_allclose(s.sigma[0, 1, 1], r.sigma, atol=1e-5)
    assert_allclose(s.R[0, 1, 1], r.R, atol=1e-3)


def test_rounds_past_convergence_do_no_harm(no_factors, monkeypatch):
    """A wide kernel leaves faint residuals, which must not cost a basis its orthogonality."""
    monkeypatch.setattr(growing, "_error", lambda sigma, *_: 1 + 0 * sigma)
    monkeypatch.setattr(products, "_MOST_ROUNDS", 40)
    x, h, y = systems.network(ROWS, (8, 256, 8))
    with pytest.warns(rjax.ConvergenceWarning):
        r = rjax.route(x, h, y, k=16, ridge=1e-3, kernel=rjax.RBF(scale=4.0))

    def wide(view):
        return reference.rbf(view, 4 * reference.median(view))

    wanted = reference.route(x, h, y, k=16, ridge=1e-3, kernel=wide)
    assert_allclose(r.sigma, wanted.sigma, atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "xla"])
def test_the_ridges_of_a_sweep_start_from_one_span(wrap):
    x, h, y = systems.network(ROWS, (8, 256, 8))
    ridges, kernels = [1e-3, 3e-3, 1e-2, 3e-2], (rjax.RBF(4.0), rjax.RBF(64.0), rjax.RBF(3.0))
    s = wrap(lambda h: rjax.sweep(x, [h], y, ridges=ridges, kernel=kernels, k=16))(h)
    assert s.converged.all()
    for place, ridge in enumerate(ridges):
        r = rjax.route(x, h, y, k=16, ridge=ridge, kernel=kernels)
        assert_allclose(s.sigma[0, 0, place], r.sigma, atol=1e-5)
        assert_allclose(s.R[0, 0, place, :8, :8], r.R[:8, :8], atol=1e-3)


def test_values_and_gradients_under_jit_and_vmap():
    x, h, y = NETWORK

    def loss(scale):
        pair = rjax.cca(x, h, k=3, kernel=rjax.RBF(scale=scale))
        return pair.correlations.sum() + pair.b.effective_dimension / 100, pair.converged

    def exact(scale):
        r = reference.route(x, h, y, k=3, kernel=lambda v: reference.rbf(v, scale * median(v)))
        return r.sigma.sum() + r.dimensions[1] / 100

    median, scales = reference.median, np.float32([1, 2])
    values, converged = jax.jit(jax.vmap(loss))(scales)
    assert converged.all()
    assert_allclose(values, [loss(scale)[0] for scale in scales], atol=1e-4)
    slope, _ = jax.jit(jax.grad(loss, has_aux=True))(1.0)
    assert_allclose(slope, (exact(1.001) - exact(0.999)) / 0.002, rtol=2e-3)


@pytest.mark.parametrize("rank", [70, 200])
def test_more_modes_than_the_first_bases_hold(rank, no_factors, monkeypatch):
    monkeypatch.setattr(products, "_ROWS_FOR_A_MODE", 1)
    labels = np.arange(ROWS) * rank // ROWS
    views, kernels = (labels, NETWORK[1], labels), (reference.delta, reference.rbf, reference.delta)
    r = rjax.route(*views, k=80, kernel=(rjax.Delta(), rjax.RBF(), rjax.Delta()))
    assert_matches_reference(r, reference.route(*views, k=80, kernel=kernels), 1e-5, 1e-3)


def losses(point, **given):
    x, h, y, weights, rho = point
    kernels = [rjax.RBF(bandwidth) for bandwidth in (4.0, 8.0, 3.0)]
    r = rjax.route(x, h, y, k=3, kernel=kernels, ridge=rjax.Relative(rho), weights=weights, **given)
    scores = r.scores(x=NETWORK[0][:3] + 1, h=NETWORK[1][:3] / 2)
    mixes = np.arange(1.0, 10).reshape(3, 3)
    entries = [jnp.sum(each * mixes) for each in (r.R, scores.u, scores.w)]
    return jnp.stack([r.sigma @ mixes[0] + r.tau.sum(), *entries])


def test_gradients_by_products_match_finite_differences(x64, no_factors):
    point = *map(np.float64, NETWORK), RNG.uniform(0.5, 2, ROWS), np.float64(3e-3)
    assert_gradient_matches(functools.partial(losses, covariates=LABELS), point, step=1e-5)


def test_float32_gradients_are_those_of_the_solver_that_factorises(monkeypatch):
    smooth = systems.network(ROWS, (8, 64, 8), noise=0.003, seed=1)
    points = [
        (*views, np.ones(ROWS, np.float32), rho)
        for views in (NETWORK, UNRELATED, smooth)
        for rho in np.float32([3e-3, 1e-4])
    ]

    def gradients():
        jax.clear_caches()
        jacobian = jax.jit(jax.jacrev(losses))
        return [jacobian(point)[:3] for point in points]

    grown = gradients()
    monkeypatch.undo()
    for found, wanted in zip(*map(jax.tree.leaves, (grown, gradients())), strict=True):
        errors, sizes = (np.linalg.norm(a, axis=(1, 2)) for a in (found - wanted, wanted))
        assert np.all(errors <= 5e-3 * sizes)


def test_gradients_at_ties_and_on_degenerate_views():
    x, h, y = (np.float32(np.tile(view, 3)[:, :6]) for view in systems.circle(ROWS))

    def loss(views, k):
        r = rjax.route(*views, k=k, kernel=rjax.RBF(2.0))
        return r.sigma.sum() + r.tau.sum() + (r.R**2).sum()

    gradient, few = jax.jit(jax.grad(functools.partial(loss, k=4))), np.arange(ROWS) % 2
    for views in (x, np.ones_like(h), y), (0 * x, h, y), (x[few], h[few], y[few]), (x, x, x):
        assert np.isfinite(gradient(views)).all()

    found = np.array(gradient((x, h, y)))
    step = 0.01 * found / np.abs(found).max()
    up, down = (loss(np.array([x, h, y]) + sign * step, 4) for sign in (1, -1))
    assert_allclose(2 * np.sum(found * step), up - down, rtol=0.01)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.eval_shape(jax.grad(jax.grad(lambda scale: loss((x, scale * h, y), 4))), 1.0)


def test_a_sweep_may_ask_for_more_modes_than_rows():
    x, h, y = NETWORK
    s = rjax.sweep(x, [h], y, ridges=[1e-2, 1e-1], k=(ROWS + 1, 2))
    assert_allclose(s.sigma[0, 0, 0, :4], rjax.cca(x, h, k=4, ridge=1e-2).correlations, atol=1e-5)
