import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from tests import systems
from tests.compare import assert_gradient_matches

X, H, Y = systems.network(240)
LINEAR = rjax.Linear()
NEW = X[120:], H[120:], Y[120:]


@pytest.fixture(scope="module")
def routing():
    return rjax.route(X[:120], H[:120], Y[:120], k=3, kernel=LINEAR)


def pearson(a, b):
    return [np.corrcoef(a[:, j], b[:, j])[0, 1] for j in range(a.shape[1])]


def test_correlations_are_pearson_and_absent_modes_are_zero(routing):
    e, s = rjax.evaluate(routing, *NEW), routing.scores(x=NEW[0], h=NEW[1], y=NEW[2])
    assert_allclose(e.encoder, pearson(s.u, s.w), atol=1e-5)
    assert_allclose(e.decoder, [*pearson(s.w_tilde[:, :2], s.v[:, :2]), 0], atol=1e-5)
    assert_allclose(e.p_decoder, [0.001, 0.001, 1])
    assert e.testable_decoder.tolist() == [True, True, False]
    assert e.significant()[1].tolist() == [True, True, False]


def test_weights_weight_the_correlations(routing):
    counts = np.arange(120) % 3
    repeated = rjax.evaluate(routing, *(np.repeat(view, counts, 0) for view in NEW))
    assert_allclose(
        rjax.evaluate(routing, *NEW, weights=counts).encoder, repeated.encoder, atol=1e-5
    )


def test_p_values_approach_those_of_every_permutation(routing):
    x, h, y = X[120:126], H[130:136], Y[120:126]
    s = routing.scores(x=x, h=h)
    u, w = np.asarray(s.u), np.asarray(s.w)
    null = np.array([(u * w[list(order)]).sum(0) for order in itertools.permutations(range(6))])
    exact = np.maximum.accumulate((null >= null[0] - 1e-6).mean(0))
    assert_allclose(rjax.evaluate(routing, x, h, y, permutations=9999).p_encoder, exact, atol=0.02)


def test_groups_may_be_text_interleaved_or_traced(routing):
    x, h, y = NEW[0], NEW[1][::-1], NEW[2]
    groups = np.sort(np.arange(120) % 23)
    expected = rjax.evaluate(routing, x, h, y, groups=groups).p_encoder
    assert expected[0] > 0.001
    named = np.array([f"doc {group:02}" for group in groups])
    assert_array_equal(rjax.evaluate(routing, x, h, y, groups=named).p_encoder, expected)
    mixed = np.argsort(np.arange(120) - np.searchsorted(groups, groups), kind="stable")
    interleaved = rjax.evaluate(routing, x[mixed], h[mixed], y[mixed], groups=groups[mixed])
    assert_array_equal(interleaved.p_encoder, expected)
    traced = jax.jit(rjax.evaluate)(routing, x, h, y, groups=groups)
    assert_allclose(traced.p_encoder, expected, atol=0.07)


def test_a_delta_kernel_on_unseen_inputs_is_not_testable():
    v = rjax.validate(np.arange(240), H, Y, k=2, kernel=(rjax.Delta(), LINEAR, LINEAR))
    assert v.routing.sigma.min() > 0.5
    assert not v.testable_encoder.any()
    assert np.isnan(v.encoder).all()
    assert np.isnan(v.p_encoder).all()
    assert not v.significant()[0].any()
    assert v.significant()[1].all()


def test_in_sample_strength_is_not_evidence():
    v = rjax.validate(*np.random.default_rng(0).normal(size=(3, 400, 50)), k=2, kernel=LINEAR)
    assert v.routing.sigma[0] > 0.5
    assert abs(v.encoder[0]) < 0.25


def test_validate_is_route_then_evaluate_on_whole_groups():
    groups = np.sort(np.random.default_rng(0).integers(0, 20, 240))
    v = rjax.validate(X, H, Y, groups=groups, k=2, kernel=LINEAR, held_out=0.3)
    fitted, tested = np.asarray(v.fitted_rows), np.asarray(v.held_out_rows)
    assert sorted([*fitted, *tested]) == list(range(240))
    assert not set(groups[fitted]) & set(groups[tested])
    assert len(set(groups[tested])) == 6
    r = rjax.route(X[fitted], H[fitted], Y[fitted], k=2, kernel=LINEAR)
    assert_array_equal(v.routing.R, r.R)
    assert_allclose(v.encoder, rjax.evaluate(r, X[tested], H[tested], Y[tested]).encoder, atol=1e-6)
    assert "p_encoder" in repr(v)


def test_a_series_is_cut_in_two():
    v = rjax.validate(X, H, Y, shifts=True, k=3, kernel=LINEAR)
    assert v.held_out_rows.tolist() == list(range(120, 240))


def test_held_out_correlations_are_differentiable(x64):
    def losses(h):
        return rjax.validate(X, h, Y, k=2, kernel=LINEAR, permutations=1).decoder

    assert_gradient_matches(losses, np.float64(H))


def test_a_traced_nan_gives_nan(routing):
    e = jax.jit(rjax.evaluate)(routing, NEW[0], NEW[1] * np.nan, NEW[2])
    assert np.isnan([e.encoder, e.decoder, e.p_encoder, e.p_decoder]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.zeros(240)}, "240 rows in 1 groups cannot be split"),
        ({"groups": np.zeros(5)}, "groups must have shape"),
        ({"groups": np.r_[np.zeros(7), np.nan, np.ones(232)]}, "groups has NaN in row 7"),
        ({"held_out": 1.5}, "held_out must be"),
        ({"permutations": 0}, "permutations must be"),
        ({"h": np.where(np.arange(240)[:, None] == 200, np.nan, H)}, "h has NaN.* row 200"),
    ],
)
def test_bad_input_names_the_callers_row(options, message):
    with pytest.raises(ValueError, match=message):
        rjax.validate(**{"x": X, "h": H, "y": Y} | options)
