import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from tests import systems
from tests.reports import report_of

X, H, Y = systems.network(240)
NOISE = np.random.default_rng(0).normal(size=(200, 64))
LINEAR = ("linear",) * 3


def warnings_for(x=X, h=H, y=Y, **options):
    options = {"k": (3, 2), "kernel": LINEAR} | options
    report = report_of({"x": x, "h": h, "y": y}, ("h",), **options)
    return "\n".join(report.layers[0].warnings)


def about(view, kernel=rjax.RBF(), standardized=False):  # noqa: B008
    kernels = rjax.Linear(), rjax.Standardized(kernel) if standardized else kernel
    return "\n".join(rjax.cca(NOISE[:, 0], view, k=1, kernel=kernels).advice())


def test_clean_data_gets_no_warning():
    assert warnings_for() == ""
    assert about(NOISE) == about(NOISE > 0) == about(np.int8(NOISE * 20)) == ""


def test_dominant_coordinates():
    view = NOISE * np.r_[40, 30, 30, np.ones(61)]
    assert "3 of 64 hold 98%" in about(view)
    assert "Standardized(kernel)" in about(view)
    assert about(view, standardized=True) == ""


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_token_ids(dtype):
    ids = np.random.default_rng(0).integers(0, 50_000, (200, 1)).astype(dtype)
    assert "token ids" in about(ids)
    assert "kernel=(Delta()" in about(ids)
    assert about(ids, rjax.Delta()) == ""


def test_a_constant_view():
    assert "y is the same in every row" in warnings_for(y=np.ones_like(Y))


def test_low_coverage_says_whether_raising_k_can_help():
    views = systems.chain([0.95, 0.8, 0.6], [[0, 0], [0, 0], [0.9, 0]], [0.9, 0.1], n=2000)
    assert "Raise k for the encoder, as in --k 8,1" in warnings_for(*views, k=(2, 1))
    assert "span little" not in warnings_for(*views, k=(3, 1))
    assert "will not help" in warnings_for(views[0][:, :1], *views[1:], k=(2, 1))


def test_ties():
    text = warnings_for(h=np.hstack([X, H[:, :3]]), k=(2, 2), ridge=0.0)
    assert "Ties in the encoder: modes 1 and 2" in text
    assert "last encoder mode is tied with the next" in text


def test_a_coarse_approximation():
    assert "Raise --landmarks" in warnings_for(kernel=("rbf",) * 3, method=rjax.Nystrom(6))


def test_no_convergence():
    text = warnings_for(kernel=("rbf",) * 3, ridge=rjax.Relative(3e-6))
    assert "No convergence" in text
    assert "too small for float32" in text


def test_nothing_significant():
    assert "No decoder mode holds up" in warnings_for(y=Y[::-1])


@pytest.mark.parametrize("count", [1, 4])
def test_few_sequences_are_tested_by_shifts(count):
    text = warnings_for(*(view.reshape(count, 240 // count, -1) for view in (X, H, Y)))
    assert f"only {count} group" in text
    assert "holds up" not in text


def test_python_says_what_the_command_does_from_every_entry_point():
    loud = np.hstack([100 * H[:, :1], np.tile(H, 2)])
    options = {"k": 2, "kernel": rjax.Linear()}
    assert "variance of h: 1 of 13 holds 100%" in warnings_for(h=loud)
    assert "Use --standardize" in warnings_for(h=loud)
    for result in (
        rjax.route(X, loud, Y, **options),
        rjax.validate(X, loud, Y, **options),
        rjax.route_stream([(X, loud, Y)], **options),
        rjax.sweep(X, [H, loud], Y, **options),
        rjax.compare(X, (H, Y), (loud, Y), **options),
    ):
        assert any("1 of 13 holds 100%" in sentence for sentence in result.advice())
        assert "Standardized" in repr(result)


@pytest.mark.parametrize("masked", [-1e4, -1e9, np.finfo("f4").min, -np.inf])
def test_masked_logits_do_not_drown_out_the_rest(masked):
    logits = np.tile(Y, 4) + np.float32(0.1 * np.random.default_rng(1).normal(size=(240, 8)))
    allowed = np.random.default_rng(2).random((240, 8)) < [1, 1, 1, 1, 0.5, 0.5, 0.5, 0]
    given = np.where(allowed, logits, np.float32(masked))
    r = rjax.route(X, H, given, k=2)
    by_hand = np.where(allowed, logits, logits[allowed].min())
    assert_allclose(r.tau, rjax.route(X, H, by_hand, k=2).tau, atol=1e-6)
    assert r.tau[0] > 0.9
    assert "y holds masked logits" in r.advice()[0]
    assert_allclose(r.scores(y=given[:2]).v, r.scores(y=by_hand).v[:2], atol=1e-4)
    assert "y holds masked logits" in warnings_for(y=given)


def test_traced_masked_logits_cannot_be_mended_and_do_not_converge():
    given = np.where(NOISE[:, :4] > 1, -1e9, NOISE[:, 4:8])
    given[:, 0] = NOISE[:, 9]
    pair = jax.jit(lambda b: rjax.cca(NOISE[:, 9], b, k=1, kernel=rjax.Linear()))(given)
    assert not pair.converged
    assert "masked logits" in pair.problems()[0]
