import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from rjax.numerics import batches
from tests import systems
from tests.compare import assert_gradient_matches, jacobians_of

LINEAR = rjax.Linear()


def tie_safe(r):
    return jnp.stack([r.sigma.sum(), r.tau.sum(), (r.R**2).sum()])


@pytest.mark.parametrize(
    ("n", "kernel", "method"),
    [
        (300, (LINEAR, rjax.RBF(scale=0.8), rjax.RBF(2.0)), None),
        (70, (rjax.RBF(), rjax.Standardized(rjax.Matern(0.5, 2.0)) + LINEAR, LINEAR), None),
        (110, (rjax.Polynomial(2), rjax.RBF(scale=0.8), LINEAR), rjax.Nystrom(20)),
        (70, (rjax.Whitened(rjax.Matern(1.5)), rjax.Polynomial(2), LINEAR), rjax.Fourier(20)),
    ],
    ids=["krylov", "dense", "nystrom", "fourier"],
)
def test_separated_modes_match_finite_differences(x64, monkeypatch, n, kernel, method):
    """With respect to every view, the weights, the kernel's parameters and the ridges."""
    if n == 110:
        monkeypatch.setattr(batches, "BATCH_ROWS", 48)
    views = systems.network(n, dtype=np.float64)
    new = systems.network(12, seed=1, dtype=np.float64)
    mix = np.random.default_rng(0).normal(size=(3, 3))

    def losses(point):
        views, kernel, ridges, weights = point
        r = rjax.route(*views, k=3, kernel=kernel, ridge=ridges, method=method, weights=weights)
        s = r.scores(x=new[0], h=new[1])
        dimensions = r.x.effective_dimension + r.h.effective_dimension
        scored = jnp.sin(s.u + 2 * s.w + 3 * s.w_tilde).mean()
        return jnp.stack([r.sigma @ mix[0], r.tau @ mix[1], (r.R * mix).sum(), scored, dimensions])

    weights = np.random.default_rng(1).uniform(1, 2, n)
    assert_gradient_matches(
        losses, (views, kernel, (1e-2, rjax.Relative(1e-2), None), weights), 1e-7
    )


def tied_chain():
    routing = np.array([[0.5, 0.2], [-0.1, 0.6], [0.3, 0.3]])
    return systems.chain([0.7, 0.7, 0.4], routing, [0.6, 0.6])


@pytest.mark.parametrize(
    ("views", "options"),
    [
        (systems.circle(300), {"kernel": rjax.RBF(1.3), "k": 4}),
        (
            tied_chain(),
            {"kernel": rjax.Kernel(jnp.dot), "k": 5, "ridge": 0.1},
        ),
        (tied_chain(), {"kernel": LINEAR, "k": 5, "ridge": 0}),
        (
            systems.network(300, dtype=np.float64),
            {"kernel": rjax.Kernel(jnp.dot), "k": 5},
        ),
    ],
    ids=["krylov ties", "dual ties and rank", "primal ties and rank", "krylov rank"],
)
def test_sums_at_ties_and_above_the_rank(views, options):
    def losses(views):
        return tie_safe(rjax.route(*views, **options))

    with jax.enable_x64():
        expected = [np.asarray(jacobian) for jacobian in assert_gradient_matches(losses, views)]
    found = jacobians_of(losses, tuple(map(np.float32, views)))
    for single, double in zip(found, expected, strict=True):
        assert_allclose(single, double, atol=2e-3 * max(np.abs(double).max(), 0.01))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": (rjax.RBF(), rjax.Standardized(rjax.Matern(0.5)), LINEAR)},
        {
            "kernel": (rjax.Whitened(LINEAR), rjax.RBF(), LINEAR),
            "ridge": (0, None, None),
            "method": rjax.Nystrom(16),
        },
    ],
    ids=["dual", "primal"],
)
def test_gradients_are_finite_on_degenerate_data(options):
    """All views have one width, so that each kernel meets each kind of view."""
    x, h, y = (np.float32(np.tile(view, 3)[:, :6]) for view in systems.circle(60))

    @jax.jit
    @jax.grad
    def gradient(views):
        r = rjax.route(*views, k=3, weights=np.arange(60) % 30 > 0, **options)
        floats = [a for a in jax.tree.leaves(r.summary) if jnp.issubdtype(a.dtype, jnp.floating)]
        return r.R[0, 1] + r.principal_angles.sum() + r.encoder.gaps.sum() + floats[0].sum()

    few = np.arange(60) % 2
    for views in (
        (x, h, y),
        (x, np.ones_like(h), y),
        (0 * x, h, y),
        (x[few], h[few], y[few]),
        (x, np.float32(x * [1, 1, 1, 1, 0, 0]), x),
        (x * 1e10, h * 1e-10, y),
    ):
        for turn in range(3):
            assert np.isfinite(gradient(views[turn:] + views[:turn])).all()

    plain = systems.network(60, (6, 6, 6))
    scaled = gradient((plain[0] * 1e10, plain[1] * 1e-10, plain[2]))
    for found, unit, expected in zip(scaled, (1e10, 1e-10, 1), gradient(plain), strict=True):
        assert_allclose(found * unit, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize(
    "options", [{"kernel": rjax.RBF(2.0)}, {"kernel": LINEAR, "ridge": 0}], ids=repr
)
def test_second_derivatives_raise(options):
    x, h, y = systems.network(40)

    def loss(scale):
        return rjax.route(x, jnp.tanh(scale * h), y, k=2, **options).sigma.sum()

    for second in (
        jax.grad(jax.grad(loss)),
        jax.hessian(loss),
        jax.jacfwd(jax.jacfwd(loss)),
        jax.grad(lambda scale: jax.lax.map(jax.grad(loss), scale[None]).sum()),
        jax.grad(jax.jit(jax.grad(jax.jit(loss)))),
    ):
        with pytest.raises(NotImplementedError, match="second derivatives"):
            jax.eval_shape(second, 1.0)


def test_forward_mode_agrees_with_reverse():
    x, h, y = systems.network(300)

    def loss(scale):
        return rjax.route(x, h, y, k=2, kernel=(LINEAR, rjax.RBF(2.0, scale), LINEAR)).R[0, 1]

    forward = jax.jit(lambda scale: jax.jvp(loss, (scale,), (1.0,))[1])
    assert_allclose(forward(1.0), jax.jit(jax.grad(loss))(1.0), rtol=1e-3)


def test_gradient_reaches_the_params_of_a_users_kernel(x64):
    def anisotropic(a, b, params):
        return jnp.exp(-jnp.sum(((a - b) / params["lengths"]) ** 2))

    x, h, _ = systems.network(50, (3, 3, 1), dtype=np.float64)

    def losses(params):
        return rjax.cca(x, h, k=2, kernel=rjax.Kernel(anisotropic, params)).correlations

    assert_gradient_matches(losses, {"lengths": np.array([1.0, 2.0, 3.0])})


def test_the_gradient_of_the_default_bandwidth_is_steady():
    """A plain median's passes through one pair of rows, and changes by its own size here."""
    x, w, step = (
        np.random.default_rng(0).normal(size=shape).astype("f4")
        for shape in ((450, 3), (3, 7), (7, 3))
    )
    slope = jax.jit(jax.grad(lambda t: rjax.fit_kernel(jnp.tanh(x @ (w + t * step.T))).bandwidth))
    slopes = [float(slope(t)) for t in np.arange(6) * 1e-4]
    assert np.ptp(slopes) < 0.02 * np.abs(slopes).mean()
