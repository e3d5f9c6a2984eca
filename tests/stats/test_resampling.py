import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from rjax.inputs.rows import checked_rows
from rjax.inputs.views import NUMBERS
from rjax.stats import cross_validate, intervals
from rjax.stats.dependence import Dependence
from rjax.stats.splits import fold_parts
from tests import systems
from tests.pictures import assert_drawn

LINEAR = {"kernel": rjax.Linear(), "ridge": 0}
SIGMA, TAU = np.array([0.8, 0.5]), np.array([0.7, 0.4])
R = np.array([[0.6, 0.3], [-0.3, 0.2]])


UNEVEN = np.repeat(np.arange(55), [30] * 5 + [3] * 50)


def uneven(seed):
    """Five large groups among fifty small ones, whose rows are correlated at 0.9."""
    shared, own = (systems.sampled_chain(SIGMA, R, TAU, n, (seed, n)) for n in (55, 300))
    return [0.9**0.5 * a[UNEVEN] + 0.1**0.5 * b for a, b in zip(shared, own, strict=True)]


def repeated(seed):
    return [view[np.arange(1200) % 300] for view in systems.sampled_chain(SIGMA, R, TAU, 300, seed)]


@pytest.mark.parametrize(("draw", "groups", "most"), [(repeated, None, 0.964), (uneven, UNEVEN, 1)])
def test_intervals_cover_the_truth_on_dependent_rows(draw, groups, most):
    truth, covered = (SIGMA, TAU, np.arccos(np.linalg.svd(R)[1]), R), []
    for seed in range(100):
        views = draw(seed)
        given = {"groups": groups, "key": jax.random.key(seed), "resamples": 6}
        found = intervals(rjax.route(*views, k=2, **LINEAR), *views, **given)
        ends = map(np.asarray, (found.sigma, found.tau, found.principal_angles, found.R))
        covered.append(
            [np.mean((e[0] <= t) & (t <= e[1])) for e, t in zip(ends, truth, strict=True)]
        )
    # 200 or more intervals each, so three standard errors are 0.064.
    assert (np.mean(covered, 0) > 0.9 - 0.064).all()
    assert (np.mean(covered, 0) <= most).all()
    needed = found.rows_needed(float(found.sigma[1, 0] - found.sigma[0, 0]) / 4)
    assert_allclose(needed.sigma[0], 4 * len(views[0]), atol=1)
    assert_drawn(found, (found.R[1] - found.R[0]) / 2)


def test_a_few_groups_that_hold_most_rows_are_refused():
    views, groups = uneven(0), np.maximum(np.arange(300) - 200, np.arange(300) // 100)
    with pytest.raises(ValueError, match=r"count as only 4\.\d"):
        intervals(rjax.route(*views, k=2, **LINEAR), *views, groups=groups)


@pytest.mark.parametrize("method", [None, rjax.Nystrom(40)], ids=repr)
def test_an_interval_for_noise_reaches_zero_and_one_for_signal_does_not(method):
    x, h, _ = systems.network(300)
    noise = np.random.default_rng(1).normal(size=(300, 20)).astype(np.float32)
    routing = rjax.route(x, h, noise, k=2, method=method)
    found = intervals(routing, x, h, noise)
    assert routing.tau[0] > 0.3
    assert found.tau[0, 0] < 0.05
    assert 0.9 < found.sigma[0, 0] < routing.sigma[0] < found.sigma[1, 0] < 1


def test_cross_validation_prefers_the_kernel_and_ridge_that_generalise():
    x, noise = np.random.default_rng(0).normal(size=(2, 120, 30)).astype(np.float32)
    ridges = [rjax.Relative(1e-4), rjax.Relative(0.3)]
    options = {"kernels": [rjax.Linear(), rjax.RBF()], "ridges": ridges, "k": 1, "folds": 3}
    loud = np.float32([6] + [1] * 29)
    h = x * loud + noise
    found = cross_validate(x * loud, h, h + x[::-1] * 3, **options)
    assert found.best["ridge"] is ridges[1]
    assert_drawn(found, found.scores)
    squared = cross_validate(
        x * (loud > 1), x**2 * (loud > 1), np.sin(x**2) * (loud > 1), **options
    )
    assert squared.best["kernel"] == rjax.RBF()
    unrelated = cross_validate(x, noise, x[::-1], **options)
    assert np.abs(unrelated.scores).max() < 0.2


@pytest.mark.parametrize("shifts", [False, True])
def test_folds_keep_groups_whole_and_test_each_row_once(shifts):
    units = np.repeat(np.arange(7), [5, 1, 3, 3, 8, 2, 3])
    tested = []
    rows = checked_rows({"h": units}, {"h": NUMBERS}, groups=None if shifts else units)
    units = np.arange(25) // 5 if shifts else units
    for parts in fold_parts(np.uint32([0, 1]), rows, 3, shifts, Dependence()):
        fitted, own = (np.asarray(part.rows)[np.asarray(part.weights) > 0] for part in parts)
        assert len(fitted) + len(own) == 25
        assert not set(units[fitted]) & set(units[own])
        tested += own.tolist()
    assert (tested if shifts else sorted(tested)) == list(range(25))
