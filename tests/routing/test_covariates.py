import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from tests import reference, systems
from tests.compare import assert_matches_reference, assert_same_routing

N = 300
POSITION = np.arange(N) % 10
X, H, Y = systems.network(N)
H = np.float32(H + np.sin(POSITION)[:, None])
LINEAR = {"kernel": rjax.Linear(), "ridge": 0, "k": 2}


@pytest.mark.parametrize("method", [None, rjax.Nystrom(200)], ids=repr)
def test_it_is_the_routing_of_projected_gram_matrices(method, tmp_path):
    indicators = np.eye(10)[POSITION]
    rest = np.eye(N) - indicators @ np.linalg.pinv(indicators)
    found = rjax.route(X, H, Y, k=3, covariates=POSITION.astype(str), ridge=0.01, method=method)
    expected = reference.route(
        X, H, Y, k=3, kernel=lambda v: rest @ reference.rbf(v) @ rest, ridge=0.01
    )
    assert_matches_reference(found, expected)
    rjax.save(tmp_path / "r", found)
    assert_same_routing(rjax.observe(rjax.load(tmp_path / "r"), H, Y), found)


def test_floats_give_partial_correlations_whatever_their_offset():
    trend = np.random.default_rng(1).normal(size=(N, 2)) + X[:, :2]
    design = np.column_stack([np.ones(N), trend])
    left = [np.float32(v - design @ np.linalg.lstsq(design, v, rcond=None)[0]) for v in (X, H, Y)]
    assert_same_routing(
        rjax.route(X, H, Y, covariates=trend + 1e9, **LINEAR), rjax.route(*left, **LINEAR), 1e-4
    )


def test_views_that_share_only_position_have_nothing_left():
    rng = np.random.default_rng(2)
    waves = np.sin(POSITION[:, None] * np.arange(1, 4))
    views = [np.float32(waves + 0.3 * rng.normal(size=(N, 3))) for _ in "xhy"]
    assert rjax.validate(*views, **LINEAR).encoder[0] > 0.7
    found = rjax.validate(*views, covariates=POSITION, **LINEAR)
    assert not np.any(found.significant())
    assert np.abs(found.encoder).max() < 0.25
    only = np.float32(np.cos(POSITION[:, None] * np.arange(3)))
    assert not rjax.validate(only, *views[1:], covariates=POSITION, **LINEAR).routing.sigma.any()
    with pytest.raises(ValueError, match="pass those of the new rows"):
        rjax.evaluate(found.routing, *views)


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (POSITION[1:], r"covariates must have shape \(300,\)"),
        (np.arange(N), "300 categories"),
        (np.where(np.arange(N) == 211, np.nan, 1.0), "covariates has NaN or infinity in row 211"),
    ],
)
def test_bad_covariates(covariates, message):
    with pytest.raises(ValueError, match=message):
        rjax.validate(X, H, Y, covariates=covariates)


def test_traced_categories_are_refused():
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.eval_shape(lambda c: rjax.route(X, H, Y, covariates=c), POSITION)


def test_rounding_along_the_covariates_does_not_reach_the_scores():
    x, h, y = systems.network(300)
    kernel = rjax.RBF(), rjax.Standardized(rjax.RBF(scale=2.0) + rjax.Linear()), rjax.RBF()

    def scores(dtype):
        views = {"x": x.astype(dtype), "h": h.astype(dtype) ** 3, "y": y.astype(dtype)}
        options = {"kernel": kernel, "ridge": 1e-3, "covariates": views["x"][:, 0] ** 2}
        return np.hstack(jax.tree.leaves(rjax.route(**views, k=3, **options).scores(**views)))

    with jax.enable_x64():
        assert_allclose(scores(np.float32), scores(np.float64), atol=5e-3)
