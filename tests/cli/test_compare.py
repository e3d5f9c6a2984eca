import json

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rjax
from rjax.cli.main import app
from tests import systems
from tests.browser import opened

X, H, Y = systems.network(240)
FIRST, SECOND = {"x": X, "h": H, "y": Y}, {"x": X, "h": H[:, :4] ** 3, "y": Y[:, ::-1].copy()}
OPTIONS = ["--x", "x", "--h", "h", "--y", "y", "--kernel", "linear", "--k", "2", "--out", "out"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", **FIRST)


def run(*arguments, second="b.npz"):
    command = ["compare", "a.npz", second, *OPTIONS, *arguments]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def test_the_page_and_the_json_hold_the_librarys_comparison(tmp_path):
    layer = "<img src=x onerror=alert(1)>"
    saved = {"x": X.astype(np.float16), layer: SECOND["h"], "y": SECOND["y"]}
    safetensors.numpy.save_file(
        {k: v.reshape(24, 10, -1) for k, v in saved.items()}, "b.safetensors"
    )
    result = run("--h", layer, second="b.safetensors")
    assert result.exit_code == 0, result.output
    found = json.loads((tmp_path / "out/comparison.json").read_text())
    expected = rjax.compare(X, (H, Y), (SECOND["h"], SECOND["y"]), k=2, kernel=rjax.Linear())
    for name in ("distance", "sigma", "output_overlap", "aligned_R"):
        assert_allclose(found[name], getattr(expected, name), atol=1e-6)
    assert f"{expected.distance:.3f}" in result.stdout

    with opened(tmp_path / "out/report.html") as page:
        assert (
            page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth > 0)")
            == [True] * 3
        )
        assert layer in page.locator("header").inner_text()
        assert f"{expected.relative_distance:.2f}" in page.locator(".headline").inner_text()
        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_map_has_the_layers_that_are_named_alike(tmp_path):
    np.savez("a.npz", **FIRST, block2=H, block10=X, other=Y)
    np.savez("b.npz", **FIRST, block2=2 * X)
    arguments = ["compare", "a.npz", "b.npz", *(["block2" if a == "h" else a for a in OPTIONS])]
    for more, first in (
        ([], ["block2", "block10"]),
        (["--layers", "[ob]*"], ["block2", "block10", "other"]),
    ):
        assert CliRunner().invoke(app, [*arguments, *more]).exit_code == 0
        found = json.loads((tmp_path / "out/comparison.json").read_text())["layers"]
        assert (found["first"], found["second"]) == (first, ["block2"])
        wanted = rjax.calculus.similarity(H, X, kernel=rjax.Linear()).cka
        assert_allclose(found["cka"][:2], [[wanted], [1]], atol=1e-5)
    with opened(tmp_path / "out/report.html") as page:
        assert page.inner_text(".kind").startswith("Observed routing.")
        assert page.locator("img.similarity").count() == 1


def test_an_outlier_does_not_hide_that_the_inputs_differ():
    for name, x in (("a.npz", X), ("b.npz", X[::-1])):
        np.savez(name, **FIRST | {"x": np.vstack([np.full((1, 3), 1e6), x[1:]])})
    assert "first in row 1" in run().output


def test_one_word_is_one_output_in_both_files(tmp_path):
    for name, low in (("a.npz", "no"), ("b.npz", "zero")):
        np.savez(name, **FIRST | {"y": np.where(Y[:, 0] > 0, "yes", low)})
    assert run("--kernel", "linear,linear,delta").exit_code == 0
    found = json.loads((tmp_path / "out/comparison.json").read_text())
    assert 0.5 < found["relative_distance"] < 1.2  # numbered apart, they would be opposite


@pytest.mark.parametrize(
    ("changes", "arguments", "phrases"),
    [
        ({k: v[:200] for k, v in SECOND.items()}, [], ["a.npz has 240 rows and b.npz has 200"]),
        ({"x": X[np.r_[:9, 239:8:-1]]}, [], ["x differs", "first in row 9", "same order"]),
        ({"x": H}, [], ["x has 3 columns in a.npz and 6 in b.npz", "such as the tokens"]),
        ({"y": H}, [], ["y has 2 columns", "different output spaces"]),
        ({"h": H * np.nan}, [], ["in b.npz, h has NaN"]),
        ({}, ["--h", "other"], ["b.npz has no array 'other'"]),
        ({}, ["--h", "h", "--h", "h"], ["once for each file"]),
        ({}, ["--memory", "0.00001"], ["GB of memory"]),
    ],
)
def test_views_that_cannot_be_compared_get_one_line(tmp_path, changes, arguments, phrases):
    np.savez("b.npz", **SECOND | changes)
    result = run(*arguments)
    (line,) = result.output.splitlines()
    assert result.exit_code == 1
    assert all(phrase in line for phrase in phrases), line
    assert not (tmp_path / "out").exists()


def test_the_memory_limit_of_a_container_counts(monkeypatch):
    monkeypatch.setattr("rjax.numerics.memory.host_bytes", lambda: 10_000)
    assert "GB of memory" in run(second="a.npz").output
