"""The command leaves out what `validate` does: padding, gaps and repeats."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from typer.testing import CliRunner

import rjax
from rjax.cli.main import app

RNG = np.random.default_rng(0)
REAL = np.arange(32) < RNG.integers(8, 33, (160, 1))
VIEWS = dict(zip("xhy", RNG.normal(size=(3, 160, 32, 3)).astype(np.float32), strict=True))
JOB = ["--x", "x", "--h", "h", "--y", "y", "--k", "1", "--kernel", "linear", "--out", "out"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rjax.report.page.to_html", lambda report: "")


def route(arrays, *more):
    np.savez("a.npz", **arrays)
    result = CliRunner().invoke(
        app, ["route", "a.npz", *JOB, "--resamples", "0", *more], catch_exceptions=False
    )
    return (
        json.loads(Path("out/routing.json").read_text()) if not result.exit_code else result.stderr
    )


def assert_as_validate(found, *views, **options):
    wanted, (layer,) = rjax.validate(*views, k=1, kernel=rjax.Linear(), **options), found["layers"]
    assert layer["rows"] == {
        "fitted": len(wanted.fitted_rows),
        "held_out": len(wanted.held_out_rows),
    }
    assert_allclose(layer["held_out"]["encoder"], wanted.encoder, atol=1e-4)
    assert_allclose(layer["held_out"]["p_encoder"], wanted.p_encoder, atol=2e-3)
    return " ".join(layer["warnings"])


def filled(value):
    return {name: np.where(REAL[..., None], view, value(view)) for name, view in VIEWS.items()}


@pytest.mark.parametrize("how", [[], ["--stream"]], ids=["loaded", "streamed"])
def test_padding_is_left_out_by_a_mask_or_by_its_look(how):
    garbage = filled(lambda view: VIEWS["x"] + 5)
    for arrays, more in (
        (garbage | {"attention_mask": REAL * 1}, []),
        (garbage | {"real": REAL, "attention_mask": REAL | True}, ["--mask", "real"]),
        (filled(lambda view: view[0, 0] + 1), []),
        (filled(lambda view: np.nan), []),
    ):
        found = route(arrays, *more, *how)
        warnings = assert_as_validate(found, *VIEWS.values(), mask=REAL)
        assert found["settings"]["padding"] == np.sum(~REAL)
        assert (f"{np.sum(~REAL):,} rows were left out" in warnings) == (len(arrays) == 3)


def test_a_mask_that_does_not_fit_is_refused_and_can_be_turned_off():
    arrays = VIEWS | {"attention_mask": REAL[:, 1:]}
    assert "attention_mask has shape (160, 31)" in route(arrays)
    assert route(arrays, "--mask", "none")["settings"]["padding"] == 0
    assert "has no array 'absent'" in route(VIEWS, "--mask", "absent")


@pytest.mark.parametrize("how", [[], ["--stream"]], ids=["loaded", "streamed"])
def test_a_series_and_repeats_are_found_in_flat_rows(how):
    flat, twice = [view.reshape(-1, 3) for view in VIEWS.values()], RNG.permutation(5120) // 2
    for views, phrase in (
        ([lfilter([1], [1, -0.9], view, axis=0) for view in flat], "Neighbouring rows are alike"),
        ([view[twice] for view in flat], "2,560 rows repeat earlier ones"),
    ):
        assert phrase in assert_as_validate(
            route(dict(zip("xhy", views, strict=True)), *how), *views
        )


def test_compare_leaves_padding_out():
    for name, sign in (("a", 1), ("b", -1)):
        arrays = filled(lambda view: np.nan) | {"attention_mask": REAL}
        np.savez(name, **arrays | {"y": sign * arrays["x"]})
    CliRunner().invoke(app, ["compare", "a.npz", "b.npz", *JOB], catch_exceptions=False)
    found = json.loads(Path("out/comparison.json").read_text())
    assert found["settings"]["rows"] == REAL.sum()
    assert_allclose(found["relative_distance"], 2**0.5, atol=1e-3)
