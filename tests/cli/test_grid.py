import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rjax
from rjax.cli.main import app
from tests import systems

X, H, Y = systems.network(240)
LAYERS = {"y": H, "<b>late": H**3}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", first=X, last=Y, **LAYERS)


def run(*arguments):
    names = ["--x", "first", "--y", "last", "--h", "y", "--k", "2", "--resamples", "0"]
    return CliRunner().invoke(
        app, ["route", "a.npz", "--out", "out", *names, *arguments], catch_exceptions=False
    )


def test_each_cell_of_the_grid_is_what_validate_gives():
    grid = ["--scales", "2,0.5", "--ridges", "1e-2", "--relative-ridges", "1e-8"]
    result = run("--h", "<b>late", "--ridge", "1e-3", *grid)
    assert result.exit_code == 0, result.output
    found = json.loads(Path("out/routing.json").read_text())
    grid = found["grid"]
    assert (grid["scales"], grid["shown"]) == ([0.5, 1, 2], [1, 0])
    assert grid["ridges"] == ["λ = 0.001", "λ = 0.01", "1e-08 relative"]
    assert (np.array(grid["converged"]) == [True, True, False]).all()
    for layer, scale, ridge in np.ndindex(2, 3, 2):
        kernels = rjax.RBF(), rjax.RBF(scale=grid["scales"][scale]), rjax.RBF()
        h = list(LAYERS.values())[layer]
        v = rjax.validate(X, h, Y, k=2, kernel=kernels, ridge=(1e-3, 1e-2)[ridge])
        assert_allclose(grid["sigma"][layer][scale][ridge], v.routing.sigma, atol=1e-5)
        assert_allclose(grid["held_out"]["decoder"][layer][scale][ridge], v.decoder, atol=1e-4)
        if [scale, ridge] == grid["shown"]:
            assert_allclose(found["layers"][layer]["R"], v.routing.R, atol=1e-3)
            assert_allclose(found["layers"][layer]["held_out"]["p_encoder"], v.p_encoder)

    page = Path("out/report.html").read_text()
    assert page.count('class="shown"') == 2 * 2
    assert f">{np.mean(grid['held_out']['encoder'][1][2][1]):.3f}</td>" in page
    assert page.count('in sample">–</td>') == 2 * 2 * 3
    assert "<b>late" not in page
    assert "Best held-out cells" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scales", "1;2"], "--scales takes numbers between commas"),
        (["--scales", "1,0"], "each of --scales must be finite and positive"),
        (["--ridges", "nan"], "each of --ridges must be finite"),
        (["--ridges", "1," * 64 + "1"], "at most 64"),
        (["--ridges", "0"], "ridge 0 on x needs finite features"),
        (["--scales", "2", "--kernel", "linear"], "has none"),
        (["--scales", "2", "--stream"], "--stream does not go with a grid"),
        (["--scales", "2", "--memory", "1e-5"], "without a grid, the file is streamed"),
    ],
)
def test_a_bad_grid_is_refused_in_one_line(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 1
    assert message in " ".join(result.output.split())
    assert not Path("out").exists()
