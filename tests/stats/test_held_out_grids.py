"""Choosing among layers, scales and ridges on held-out rows, with X and Y fitted once."""

import csv
import io

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax.routing import statistics
from tests import systems
from tests.compare import assert_same_routing

X, H, Y = systems.network(240)
LAYERS = {"whole": H, "part": H[:, :2], "cubed": H**3}
GRID = {"scales": [0.5, 1.0], "ridges": [None, 0.01], "k": (3, 2), "held_out": 0.5}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": np.arange(240) // 6, "covariates": np.arange(240) % 6, "key": jax.random.key(2)},
        {"shifts": True, "weights": np.arange(240) % 3, "method": rjax.Nystrom(24)},
    ],
    ids=["rows", "groups", "series"],
)
def test_each_cell_is_what_validate_gives(options):
    s = rjax.sweep(X, LAYERS, Y, permutations=99, **GRID, **options)
    assert s.held_out.encoder.shape == (3, 2, 2, 3)
    for index in np.ndindex(3, 2, 2):
        h, ridge = list(LAYERS.values())[index[0]], GRID["ridges"][index[2]]
        kernel = rjax.RBF(), rjax.RBF(scale=GRID["scales"][index[1]]), rjax.RBF()
        v = rjax.validate(X, h, Y, k=(3, 2), kernel=kernel, ridge=ridge, permutations=99, **options)
        assert_same_routing(s.cell(*index), v.routing)
        for name in ("encoder", "decoder", "p_encoder", "p_decoder"):
            assert_allclose(getattr(s.held_out, name)[index], getattr(v, name), atol=1e-3)


def test_held_out_rows_overrule_a_ridge_that_only_looks_strong_also_under_jit(tmp_path):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(200, 60)) * np.r_[3, np.ones(59)])
    h = np.float32(x[:, :1] + 2 * rng.normal(size=(200, 1)))

    def sweep(x, ridges):
        return rjax.sweep(x, [h], h, ridges=ridges, k=1, kernel=rjax.Linear(), held_out=0.5)

    s = sweep(x, np.float32([1e-3, 10]))
    assert (s.sigma.argmax(), s.held_out.encoder.argmax()) == (0, 1)
    compiled = jax.jit(sweep)(x, np.float32([1e-3, 10]))
    assert_allclose(compiled.held_out.encoder, s.held_out.encoder, atol=1e-4)
    rjax.save(tmp_path / "s", s)
    assert rjax.load(tmp_path / "s").table() == s.table()


def test_tables_have_a_row_for_each_cell_and_mode():
    s = rjax.sweep(X, LAYERS, Y, **GRID)
    table = s.table()
    assert len(table) == 3 * 2 * 2 * 3
    (row,) = (
        r
        for r in table
        if (r["layer"], r["scale"], r["ridge"], r["mode"]) == ("part", 0.5, 0.01, 1)
    )
    assert row["cell"] == (1, 0, 1)
    for name, holder in {"sigma": s, "tau": s, "coverage": s, "p_decoder": s.held_out}.items():
        assert row[name] == getattr(holder, name)[1, 0, 1, 1]
    assert all(np.isnan(r["tau"]) == (r["mode"] == 2) for r in table)
    csv.DictWriter(io.StringIO(), row).writerows(table)
    assert "encoder" not in rjax.sweep(X, [H], Y).table()[0]

    v = rjax.validate(X, H, Y, k=2)
    assert_array_equal(
        [[r["sigma"], r["encoder"]] for r in v.table()], np.c_[v.routing.sigma, v.encoder]
    )
    with pytest.raises(ValueError, match="not a batch"):
        s.held_out.table()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.arange(240)}, "they need held_out"),
        ({"held_out": 1.0}, "between 0 and 1"),
        ({"held_out": 0.5, "shifts": True, "weights": np.arange(240) < 9}, "zero on the held-out"),
    ],
)
def test_a_bad_split_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        rjax.sweep(X, [H], Y, **options)


@pytest.mark.parametrize("method", [None, rjax.Nystrom(24)], ids=repr)
def test_depth_persistence_and_cross_validation_fit_x_and_y_once(method, monkeypatch):
    fits, fit = [], statistics.fit_view
    monkeypatch.setattr(statistics, "fit_view", lambda *job: fits.append(job[1]) or fit(*job))

    def counts():
        found = [fits.count(name) for name in "xhy"]
        fits.clear()
        return found

    rjax.calculus.persistence(X, H, Y, k=2, method=method)
    assert counts() == [1, 1, 1]
    kernels = [(rjax.RBF(), on_h, rjax.RBF()) for on_h in (rjax.RBF(), rjax.Matern())]
    rjax.stats.cross_validate(X, H, Y, k=2, kernels=kernels, folds=3, method=method)
    assert counts() == [3, 6, 3]
    rjax.calculus.depth(X, [H, H**3, -H, H / 2], Y, k=2, method=method)
    assert counts()[::2] == [2, 2]  # once for the routings, and once for the unwhitened spectra
