import dataclasses
import json
import os
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rjax
from rjax.cli.main import app
from rjax.io.arrays import open_arrays
from rjax.stats.evaluate_stream import HeldOut
from rjax.workflows import route_stream
from rjax.workflows.files.file_rows import FileRows
from rjax.workflows.files.route_file import CHECKPOINTS, Streaming, report_on
from rjax.workflows.files.settings import Settings, named_options
from tests import systems

X, H, Y = systems.network(20_000)
TOKENS = np.char.add(" t", np.arange(20_000).astype(str))
ARRAYS = {
    name: a.reshape(2000, 10, -1) for name, a in {"x": X, "h": H, "y": Y, "t": TOKENS}.items()
}
SETTINGS = Settings("x", ("h",), "y", named_options(("linear",) * 3), k=(2, 2), labels="t")
JOB = ["--x", "x", "--h", "h", "--y", "y", "--kernel", "linear", "--k", "2", "--out", "out"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", **ARRAYS)


def run(*arguments):
    return CliRunner().invoke(app, ["route", "a.npz", *JOB, *arguments], catch_exceptions=False)


def halves(settings):
    rows = FileRows(open_arrays(Path("a.npz")), settings)
    sides = [(b.places[b.fitted], b.places[b.tested]) for b in rows.batches(["h"])]
    return tuple(map(np.hstack, zip(*sides, strict=True)))


def test_a_file_that_does_not_fit_is_streamed_and_gives_what_its_halves_give():
    np.savez("a.npz", **ARRAYS, wide=np.zeros((2000, 10, 1), "U300"))
    result = run("--labels", "wide", "--memory", "0.02")
    found = json.loads(Path("out/routing.json").read_text())
    assert found["settings"]["streamed"]["left_out"] == ["intervals"]
    for text in (result.stdout, Path("out/report.html").read_text()):
        assert "The file was streamed. That leaves out the intervals" in text
    assert sorted(os.listdir("out")) == ["report.html", "routing.json"]

    fitted, held_out = halves(SETTINGS)
    assert not set(fitted // 10) & set(held_out // 10)
    (layer,) = found["layers"]
    assert layer["rows"] == {"fitted": 10_000, "held_out": 10_000}

    def whitened(view):
        covariance = np.cov(view[fitted].T, bias=True)
        covariance += 0.1 / np.sqrt(10_000) * np.trace(covariance) * np.eye(len(covariance))
        return (view - view[fitted].mean(0)) @ np.linalg.inv(np.linalg.cholesky(covariance)).T

    x, h, y = map(whitened, (X, H, Y))
    (_, sigma, w), (v, tau, w_tilde) = (
        np.linalg.svd(a[fitted].T @ h[fitted] / 1e4) for a in (x, y)
    )
    assert_allclose([layer["sigma"], layer["tau"]], [sigma[:2], tau], atol=1e-5)
    assert_allclose(np.abs(layer["R"]), np.abs(w[:2] @ w_tilde[:2].T), atol=1e-4)
    decoder = [np.corrcoef(h[held_out] @ w_tilde[j], y[held_out] @ v[:, j])[0, 1] for j in range(2)]
    assert_allclose(layer["held_out"]["decoder"], decoder, atol=1e-5)
    assert_allclose(layer["held_out"]["p_decoder"], 1e-3)


@pytest.mark.parametrize("layout", [(2000, 10), (20_000,)], ids=["sequences", "rows"])
def test_streaming_changes_neither_the_held_out_rows_nor_a_linear_result(layout, monkeypatch):
    monkeypatch.setattr("rjax.report.page.to_html", lambda report: "")
    arrays = {"x": X, "h": H, "deeper": H**3, "y": Y}
    np.savez("a.npz", **{name: array.reshape(*layout, -1) for name, array in arrays.items()})
    groups = np.arange(20_000) // 10 if len(layout) > 1 else None
    options = {"groups": groups, "kernel": rjax.Linear(), "key": jax.random.key(5)}
    by_layer = {name: rjax.validate(X, arrays[name], Y, k=2, **options) for name in ("h", "deeper")}
    for streamed in ([], ["--stream"], ["--stream", "--memory", "0.008"]):
        result = run("--h", "deeper", "--seed", "5", "--resamples", "0", *streamed)
        assert ("Routing h, deeper" in result.stderr) == ("--memory" not in streamed)
        for layer in json.loads(Path("out/routing.json").read_text())["layers"]:
            wanted = by_layer[layer["name"]]
            assert_allclose(layer["R"], wanted.routing.R, atol=1e-4)
            assert_allclose(layer["held_out"]["decoder"], wanted.decoder, atol=1e-5)
            assert_allclose(layer["held_out"]["p_decoder"], wanted.p_decoder)


def test_a_long_file_is_split_as_validate_splits_its_rows():
    view = np.random.default_rng(0).normal(size=150_001)
    np.savez("a.npz", x=view, h=view, y=view)
    wanted = rjax.validate(view, view, view, k=1, kernel=rjax.Linear(), permutations=1)
    held_out = halves(Settings("x", ("h",), "y"))[1]
    assert held_out.tolist() == wanted.held_out_rows.tolist()
    assert len(held_out) == 75_000
    assert len(np.intersect1d(held_out, held_out - 2**16)) < 0.55 * (75_000 - 2**15)


@pytest.mark.parametrize("streaming", [None, Streaming(1, Path())], ids=["loaded", "streamed"])
def test_top_rows_are_the_most_extreme_rows_with_their_context(streaming):
    settings = dataclasses.replace(SETTINGS, resamples=0)
    (layer,) = report_on(FileRows(open_arrays(Path("a.npz")), settings), print, streaming).layers
    scores = np.asarray(layer.validation.routing.scores(h=H).w_tilde[:, 1])
    rows, examples = np.argsort(scores)[:6], layer.decoder_rows[1].lowest
    assert [example.label for example in examples] == list(TOKENS[rows])
    for example, row in zip(examples, rows, strict=True):
        assert example.place == f"row {row // 10}, {row % 10}"
        assert example.context.endswith(TOKENS[row - 1]) == (row % 10 > 0)


def test_an_interrupted_command_goes_on_where_it_was_unless_the_file_has_changed(monkeypatch):
    add, starts = route_stream.add_batch, []

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(route_stream, "add_batch", lambda *job: starts.append(job[2]) or add(*job))
    with monkeypatch.context() as patch:
        patch.setattr(HeldOut, "add", interrupt)
        assert run("--stream").exit_code == 130
        assert os.listdir("out") == [CHECKPOINTS]
        assert "Resuming h" in run("--stream").stderr
        assert starts == [0, 4096, 8192]
        np.savez("a.npz", **ARRAYS | {"h": -ARRAYS["h"]})
        assert "Resuming h" not in run("--stream").stderr
        assert starts == [0, 4096, 8192] * 2


def test_groups_text_and_covariates_are_read_as_they_are_in_memory():
    rng = np.random.default_rng(0)
    words, length = rng.choice(["a", "bb", "c"], 20_000), rng.normal(size=2000)
    documents = rng.integers(0, 30, 2000).repeat(10).astype(str)
    shaped = {"words": words.reshape(2000, 10), "document": documents.reshape(2000, 10)}
    np.savez("a.npz", **ARRAYS, **shaped, length=length)
    options = {"groups": "document", "covariates": ("position", "length", "words")}
    settings = Settings("words", ("h",), "y", named_options(("delta", "rbf", "rbf")), **options)
    rows = FileRows(open_arrays(Path("a.npz")), settings)
    assert list(rows.covariate_kinds.values()) == ["10 categories", "linear", "3 categories"]
    codes = np.unique(words, return_inverse=True)[1]
    table = np.column_stack(
        [np.eye(10)[np.arange(20_000) % 10], length.repeat(10), np.eye(3)[codes]]
    )
    batches = [block.rows for block in rows.batches(["h"])]
    assert_allclose(np.vstack([batch["x"] for batch in batches])[:, 0], codes)
    assert_allclose(np.vstack([batch["covariates"] for batch in batches]), table)
    fitted, held_out = (set(documents[half]) for half in halves(settings))
    assert (len(fitted), len(held_out), len(fitted | held_out)) == (15, 15, 30)


def test_a_series_is_cut_in_two():
    np.savez("a.npz", x=X, h=H, y=Y)
    fitted, held_out = halves(Settings("x", ("h",), "y", shifts=True))
    assert (fitted.max(), held_out.min(), len(held_out)) == (9999, 10_000, 10_000)


def test_reading_holds_a_few_blocks_however_long_the_file():
    np.savez_compressed(
        "a.npz", x=np.zeros(600_000), h=np.zeros((600_000, 16)), y=np.zeros(600_000)
    )
    tracemalloc.start()
    rows = FileRows(open_arrays(Path("a.npz")), Settings("x", ("h",), "y"))
    count = sum(block.tested.sum() for block in rows.batches(["h"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 300_000
    assert peak < 600_000 * 16 * 8 / 10


LATE_NAN = np.where(np.arange(20_000)[:, None] == 17_001, np.nan, H).reshape(2000, 10, 6)


@pytest.mark.parametrize(
    ("changes", "arguments", "phrase"),
    [
        ({"h2": LATE_NAN}, ["--h", "h2"], "h2 has NaN or infinity in row 17001"),
        ({"x": ARRAYS["t"]}, [], "x holds text"),
        ({}, ["--kernel", "rbf", "--method", "exact"], "Exact needs all rows at once"),
        ({}, ["--covariates", "t"], "t has more than 2,048 categories"),
        ({}, ["--memory", "0.0001"], "GB of memory"),
    ],
)
def test_bad_jobs_get_one_line_and_leave_nothing(changes, arguments, phrase):
    np.savez("a.npz", **ARRAYS | changes)
    result = run("--stream", *arguments)
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1].startswith("error: ")
    assert phrase in result.stderr
    assert os.listdir() == ["a.npz"]
