"""Float32 against the float64 dense reference, and the traps of float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from rjax.solvers import krylov
from tests import reference, systems
from tests.compare import assert_matches_reference, assert_same_routing


@pytest.mark.parametrize("rho", [1.0, 1e-2, 1e-3, 1e-4])
@pytest.mark.parametrize("noise", [0.0, 0.3])
@pytest.mark.parametrize(
    ("n", "widths"), [(200, (3, 6, 2)), (500, (1, 3, 1)), (500, (8, 64, 8)), (300, (400,) * 3)]
)
def test_dual_solver(n, widths, noise, rho):
    views = systems.network(n, widths, noise=noise)
    r = rjax.route(*views, k=12, ridge=rjax.Relative(rho))
    expected = reference.route(*views, k=12, rho=rho)
    assert r.h.form == "gram"
    assert_matches_reference(r, expected)
    dimensions = [view.effective_dimension for view in (r.x, r.h, r.y)]
    assert_allclose(dimensions, expected.dimensions, rtol=2e-3)


@pytest.mark.parametrize("rho", [1.0, 1e-2, 1e-4])
@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_primal_solver(noise, rho):
    views = systems.network(400, (8, 300, 8), noise=noise)
    r = rjax.route(*views, k=12, kernel=rjax.Linear(), ridge=rjax.Relative(rho))
    expected = reference.route(*views, k=12, kernel=reference.linear, rho=rho)
    assert r.h.form == "features"
    assert_matches_reference(r, expected)
    assert_allclose(r.h.effective_dimension, expected.dimensions[1], rtol=2e-3)


@pytest.mark.parametrize("rho", [1e-2, 1e-4])
def test_ridge_zero_beside_infinite_kernels(rho):
    x, h, y = systems.network(300)
    ridges = (0, rjax.Relative(rho), rjax.Relative(rho))
    r = rjax.route(x, h, y, k=3, kernel=(rjax.Linear(), rjax.RBF(), rjax.RBF()), ridge=ridges)
    zx = reference.whitened(reference.linear(x), ridge=0)
    zh, zy = (reference.whitened(reference.rbf(view), rho=rho) for view in (h, y))
    assert r.method == rjax.Exact()
    assert_allclose(r.sigma, np.linalg.svd(zx.T @ zh)[1], atol=1e-4)
    assert_allclose(r.tau, np.linalg.svd(zy.T @ zh)[1][:3], atol=1e-4)


def test_float64_converges_to_its_own_precision(x64):
    views = systems.network(400, (8, 16, 8), noise=0.3, dtype=np.float64)
    r = rjax.route(*views, k=(10, 4), ridge=rjax.Relative(1e-7))
    expected = reference.route(*views, k=10, rho=1e-7)
    assert r.converged
    assert_allclose(r.sigma, expected.sigma, atol=1e-9)
    assert_allclose(r.R, expected.R[:, :4], atol=1e-5)


def test_a_flat_spectrum_of_pure_noise():
    views = np.random.default_rng(0).normal(size=(3, 300, 400)).astype(np.float32)
    r = rjax.route(*views, k=12, ridge=rjax.Relative(1e-2))
    assert_matches_reference(r, reference.route(*views, k=12, rho=1e-2))


@pytest.mark.parametrize("seed", range(0, 44, 11))
def test_a_narrow_kernel_does_not_make_a_mode_of_the_constant(seed):
    """Its Gram matrix is nearly I, so rounding in the centring can outrank every real mode."""
    rng = np.random.default_rng(seed)
    views = systems.network(int(rng.integers(280, 520)), (8, 64, 8), seed=seed)
    scale = rng.uniform(0.08, 0.25)
    kernels = [rjax.RBF(float(scale * reference.median(view))) for view in views]

    def narrow(view):
        return reference.rbf(view, scale * reference.median(view))

    for rho in (1e-3, 1.2e-5):
        r = rjax.route(*views, k=12, ridge=rjax.Relative(rho), kernel=kernels)
        assert_matches_reference(r, reference.route(*views, k=12, rho=rho, kernel=narrow))


def test_ties_converge_and_are_reported():
    views = systems.circle(300)
    r = rjax.route(*views, k=(4, 3))
    assert_allclose(r.sigma, reference.route(*views, k=4).sigma, atol=1e-5)
    assert r.converged
    assert r.encoder.blocks.tolist() == [0, 0, 2, 2]
    assert r.decoder.blocks.tolist() == [0, 0, 2]
    assert (bool(r.encoder.splits_tie), bool(r.decoder.splits_tie)) == (False, True)
    assert r.decoder.gaps.max() < 1e-5


def test_an_unfinished_iteration_is_not_converged(monkeypatch):
    monkeypatch.setattr(krylov, "_DEPTH", 1)
    monkeypatch.setattr(krylov, "_MOST_RESTARTS", 1)
    views = np.random.default_rng(0).normal(size=(3, 299, 40))
    with pytest.warns(rjax.ConvergenceWarning, match="iteration stalled"):
        r = rjax.route(*views, k=5)
    assert not r.converged


class TestTraps:
    views = systems.network(200)

    def test_offset_of_500(self):
        moved = [view + np.float32(500) for view in self.views]
        for kernel, dense in ((rjax.RBF(), reference.rbf), (rjax.Linear(), reference.linear)):
            r = rjax.route(*moved, k=12, kernel=kernel, ridge=rjax.Relative(1e-3))
            assert_matches_reference(r, reference.route(*moved, k=12, kernel=dense, rho=1e-3))

    def test_the_smallest_trusted_ridge(self):
        r = rjax.route(*self.views, k=12, ridge=rjax.Relative(1e-5))
        assert_matches_reference(r, reference.route(*self.views, k=12, rho=1e-5), strengths=3e-4)

    def test_a_smaller_ridge_points_to_float64(self):
        with pytest.warns(rjax.ConvergenceWarning, match="ridge on h.*float64"):
            assert not rjax.route(*self.views, k=12, ridge=rjax.Relative(2e-6)).converged
        with pytest.raises(ValueError, match=r"ridge on x.*float64"):
            rjax.route(*self.views, k=12, ridge=rjax.Relative(1e-12))

    @pytest.mark.parametrize("method", [None, rjax.Nystrom(64)])
    def test_a_bandwidth_of_100_medians(self, method):
        r = rjax.route(*self.views, k=12, kernel=rjax.RBF(scale=100.0), method=method)

        def wide(view):
            return reference.rbf(view, 100 * reference.median(view))

        assert_matches_reference(r, reference.route(*self.views, k=12, kernel=wide))

    def test_clusters_1000_bandwidths_apart(self):
        x, h, y = self.views
        h = h + np.float32(1000) * (np.arange(len(h)) % 5 == 0)[:, None]
        r = rjax.route(x, h, y, k=12, ridge=rjax.Relative(1e-3))
        assert_allclose(r.kernels["h"].bandwidth, reference.median(h), rtol=1e-4)
        assert_matches_reference(r, reference.route(x, h, y, k=12, rho=1e-3), entries=1e-3)

    @pytest.mark.parametrize(
        "options",
        [{}, {"method": rjax.Nystrom(16)}, {"method": rjax.Fourier(16)}, {"ridge": 0}],
        ids=repr,
    )
    def test_every_product_asks_for_full_precision(self, options):
        kernel = rjax.Whitened(rjax.Linear() if "ridge" in options else rjax.RBF())

        def loss(*views):
            v = rjax.validate(*views, k=2, kernel=(rjax.Linear(), kernel, rjax.Linear()), **options)
            return v.routing.R.sum() + v.encoder.sum() + v.routing.h.effective_dimension

        text = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*systems.network(600)).as_text()
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert len(products) > 20
        assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []

    def test_more_than_46340_rows_can_be_traced_exactly(self):
        view = jax.ShapeDtypeStruct((50_000, 2), jnp.float32)
        lowered = jax.jit(lambda v: rjax.route(v, v, v, method=rjax.Exact()).summary).lower(view)
        assert lowered.out_info.sigma.shape == (8,)

    def test_moments_do_not_drift_over_many_batches(self):
        views = systems.network(200_003)
        trend = np.linspace(0, 3, 200_003, dtype=np.float32)[:, None]
        x, h, y = (view + trend + np.float32(300) for view in views)
        r = rjax.route(x, h, y, k=2, kernel=rjax.Linear(), ridge=0)
        qx, qh = (np.linalg.qr(np.float64(v) - np.float64(v).mean(0))[0] for v in (x, h))
        assert_allclose(r.sigma, np.linalg.svd(qx.T @ qh)[1][:2], atol=3e-6)

    def test_null_directions_of_one_hot_features_stay_null(self):
        rng = np.random.default_rng(0)
        for shares in ([0.5, 0.3, 0.2], [1 / 3] * 3, [0.98, 0.01, 0.01]):
            a, b = rng.choice(3, (2, 100_000), p=shares)
            pair = rjax.cca(np.sort(a), b, k=3, kernel=rjax.Delta(3), ridge=0)
            assert (pair.a.rank, pair.b.rank) == (2, 2)
            assert pair.correlations[0] < 0.02

    @pytest.mark.parametrize("share", [1e-1, 3e-2, 1e-2, 8e-3, 3e-3, 1e-3])
    @pytest.mark.filterwarnings("ignore::rjax.ConvergenceWarning")
    def test_a_signal_between_nearly_collinear_columns_is_found_or_flagged(self, share):
        signal, other = np.random.default_rng(0).normal(size=(2, 200))
        a = np.column_stack([other, other + share * signal])
        pair = rjax.cca(a, signal, k=1, kernel=rjax.Linear(), ridge=0)
        if pair.converged or share > 1e-2:
            assert pair.correlations[0] == pytest.approx(1, abs=3e-3)
            assert pair.converged
        else:
            assert "collinear" in pair.problems()[0]


def test_both_solvers_agree_on_signs_and_scores():
    views, new = systems.network(200), systems.network(230)[1][:30]
    primal = rjax.route(*views, k=2, kernel=rjax.Linear())
    dual = rjax.route(*views, k=2, kernel=rjax.Kernel(jnp.dot))
    assert (primal.h.form, dual.h.form) == ("features", "gram")
    assert_same_routing(primal, dual, 1e-5, 1e-4)
    assert_allclose(primal.scores(h=new).w, dual.scores(h=new).w, atol=2e-3)


@pytest.mark.parametrize("seed", range(5))
def test_few_rows_hold_the_documented_limits_at_a_small_ridge(seed):
    """Rounding averages out over rows. With few, modes near the floor are good to 3e-4 only."""
    views = systems.network(60, (1, 3, 1), seed, noise=0.3)
    r = rjax.route(*views, k=12, ridge=rjax.Relative(1e-4))
    expected = reference.route(*views, k=12, rho=1e-4)
    assert_matches_reference(r, expected, strengths=3e-4)
    found, wanted = np.r_[r.sigma, r.tau], np.r_[expected.sigma, expected.tau]
    clear = wanted > 2 * float(r.encoder.floor)
    assert_allclose(found[clear], wanted[clear], atol=1e-4)
