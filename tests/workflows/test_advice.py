import numpy as np
import pytest

import rjax
from rjax.workflows.files import advice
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
    return "\n".join(
        advice.about_view("v", view, rjax.Standardized(kernel) if standardized else kernel)
    )


def test_clean_data_gets_no_warning():
    assert warnings_for() == ""
    assert about(NOISE) == about(NOISE > 0) == about(np.int8(NOISE * 20)) == ""


def test_dominant_coordinates():
    view = NOISE * np.r_[40, 30, 30, np.ones(61)]
    assert "3 of 64 hold 98%" in about(view)
    assert "--standardize" in about(view)
    assert about(view, standardized=True) == ""


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_token_ids(dtype):
    ids = np.random.default_rng(0).integers(0, 50_000, (200, 1)).astype(dtype)
    assert "token ids" in about(ids)
    assert "--kernel delta" in about(ids)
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
