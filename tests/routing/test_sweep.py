import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import rjax
from rjax.numerics import grids
from rjax.routing import grid
from rjax.routing.options import checked_options
from tests import reference, systems
from tests.compare import assert_matches_reference, assert_same_routing

X, H, Y = systems.network(300)
LAYERS = [H, H[:, :5] ** 2, H**3]
SCALES = [0.5, 1.0, 2.0]
LINEAR = rjax.Linear()


def with_modes(layers, scales, ridge, *, k=3, kernel=None, method=None, weights=None, **given):
    options = checked_options(kernel or rjax.RBF(), ridge, method, None)
    named = [(f"layer {place}", h, options.kernels["h"]) for place, h in enumerate(layers)]
    rows, kernels = grid.read_layers(options, X, named, Y, weights=weights, **given)
    return grid.route_layers(rows, kernels, options, (k, k), list(map(grid.Choice, scales)))


def test_each_exact_cell_is_the_dense_answer():
    s = rjax.sweep(X, LAYERS, Y, scales=SCALES, ridges=rjax.Relative(np.array([1e-2, 1e-3])), k=3)
    assert s.sigma.shape == s.coverage.shape == (3, 3, 2, 3)
    for layer, scale, ridge in np.ndindex(3, 3, 2):
        h = LAYERS[layer]

        def kernel(view, *rest, h=h, scale=scale):
            wide = SCALES[scale] if view.shape == h.shape else 1
            return reference.rbf(view, wide * reference.median(view))

        expected = reference.route(X, h, Y, k=3, kernel=kernel, rho=(1e-2, 1e-3)[ridge])
        assert_matches_reference(s.cell(layer, scale, ridge), expected)
    assert max(leaf.size for leaf in jax.tree.leaves(s)) == s.R.size
    assert "shape=(3, 3, 2)" in repr(s)
    with pytest.raises(IndexError, match="no cell"):
        s.cell(3)


@pytest.mark.parametrize(
    ("method", "chunk"),
    [(None, 4), (rjax.Nystrom(32), 2), (rjax.Fourier(32), 1)],
    ids=repr,
)
def test_each_cell_is_the_single_call_with_its_modes(method, chunk, monkeypatch):
    monkeypatch.setattr("rjax.numerics.batches.BATCH_ROWS", 128)
    rng = np.random.default_rng(0)
    options = {"k": 3, "method": method, "weights": rng.integers(0, 3, len(X))}
    options["covariates"] = X[:, 0] ** 2

    def kernels(scale):
        return rjax.RBF(), rjax.Standardized(rjax.RBF(scale=scale) + LINEAR), rjax.RBF()

    layers, ridges = [h + np.float64(1e6) for h in (H, H**3)], [1e-2, 1e-3]
    swept = rjax.sweep(
        X, layers, Y, scales=SCALES, ridges=ridges, chunk=chunk, kernel=kernels(1.0), **options
    )
    whole = [with_modes(layers, SCALES, ridge, kernel=kernels(1.0), **options) for ridge in ridges]
    for index in np.ndindex(2, 3, 2):
        h, found = layers[index[0]], whole[index[2]][index[0]][index[1]]
        ridge = ridges[index[2]]
        single = rjax.route(X, h, Y, kernel=kernels(SCALES[index[1]]), ridge=ridge, **options)
        assert_same_routing(swept.cell(*index), single)
        assert jax.tree.structure(found) == jax.tree.structure(single)
        for ours, theirs in zip(
            *map(jax.tree.leaves, ((found.h, found.provenance), (single.h, single.provenance))),
            strict=True,
        ):
            assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
        scores = (jax.tree.leaves(r.scores(x=X, h=h, y=Y)) for r in (found, single))
        assert_allclose(*scores, atol=1e-2)


def test_layers_that_need_different_solvers_share_a_grid_and_a_file(tmp_path):
    wide = np.tanh(H @ np.random.default_rng(0).normal(size=(6, 320))).astype(np.float32)
    s = rjax.sweep(X, [wide, H], Y, ridges=[0.1, None], k=2, kernel=LINEAR)
    rjax.save(tmp_path / "sweep.safetensors", s)
    s = rjax.load(tmp_path / "sweep.safetensors")
    assert (s.h.form, s.cell(0).h.form, s.cell(1).h.form) == ("mixed", "gram", "features")
    for layer, h in enumerate([wide, H]):
        expected = reference.route(X, h, Y, k=2, kernel=reference.linear, rho=0.1 / 300**0.5)
        assert_matches_reference(s.cell(layer, 0, 1), expected)


def test_a_ridge_of_zero_gives_the_planted_routing_whatever_the_pieces(monkeypatch):
    planted = [0.9, 0.5], [[0.6, 0.0], [0.3, 0.7]], [0.8, 0.4]
    x, h, y = systems.chain(*planted)
    layers, options = [h, 2 * h, h[::-1]], {"ridges": [1e-1, 0, 1e-2, 1], "k": 2, "kernel": LINEAR}
    whole = rjax.sweep(x, layers, y, **options)
    assert_allclose(whole.sigma[:2, 0, 1], [planted[0]] * 2, atol=1e-5)
    assert_allclose(np.abs(whole.R[1, 0, 1]), planted[1], atol=1e-4)

    cut, pieces = [], grid._pieces
    monkeypatch.setattr(grid, "_pieces", lambda *job: cut.extend(pieces(*job[:-1], 1100)) or cut)
    assert_same_routing(rjax.sweep(x, np.stack(layers), y, **options), whole)
    assert len(cut) > 2


@pytest.mark.parametrize("method", [None, rjax.Nystrom(16)], ids=repr)
def test_the_gradient_matches_finite_differences(method, x64):
    x, h, y = systems.network(40, dtype=np.float64)

    def loss(x, layers, scales, ridges):
        options = {"kernel": (rjax.Linear(), rjax.RBF(), rjax.Linear()), "method": method}
        s = rjax.sweep(x, layers, y, scales=scales, ridges=ridges, k=2, **options)
        return (s.sigma * jnp.arange(1, 17).reshape(2, 2, 2, 2)).sum() + (s.R**2).sum()

    point = x, [h, h**3], np.array([0.7, 2.0]), np.array([1e-2, 1e-3])
    both = jax.jit(jax.value_and_grad(lambda point: loss(*point)))
    leaves, structure = jax.tree.flatten(point)
    for place, gradient in enumerate(jax.tree.leaves(both(point)[1])):
        step = 1e-6 * leaves[place] * np.random.default_rng(0).normal(size=gradient.shape)
        up, down = (
            both(structure.unflatten([*leaves[:place], leaves[place] + d, *leaves[place + 1 :]]))[0]
            for d in (step, -step)
        )
        assert_allclose(np.sum(gradient * step), (up - down) / 2, rtol=1e-5)


def products(jaxpr, turns=1):
    """The shapes of the two sides of each product, and how often a loop runs it."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield tuple(side.aval.shape for side in equation.invars), turns
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from products(inner, turns * equation.params.get("length", 1))


@pytest.mark.parametrize("method", [None, rjax.Nystrom((24, 32, 24))], ids=repr)
def test_what_is_shared_is_computed_once_and_compiled_once(method):
    x, h, y = systems.network(300, (5, 7, 2))

    def work(layers, scales, ridges):
        options = {"scales": [1.0] * scales, "ridges": [0.1] * ridges, "method": method, "chunk": 1}
        traced = jax.make_jaxpr(lambda hs: rjax.sweep(x, hs, y, **options))([h] * layers)
        found = list(products(traced.jaxpr))
        wanted = [((300, 5), (5,)), ((300, 7), (7,)), ((10, 32, 32), (10, 32, 32))]
        return len(found), *(
            sum(n for (a, b), n in found if (a, b[: len(second)]) == (first, second))
            for first, second in wanted
        )

    size, x_distances, h_distances, h_moments = work(2, 2, 2)
    assert min(x_distances, h_distances) > 0
    assert h_moments == (0 if method is None else 2 * 2)
    assert work(6, 4, 8) == (size, x_distances, 3 * h_distances, 6 * h_moments)


def test_an_absurd_scale_leaves_the_other_cells_as_they_were():
    options = {"ridges": rjax.Relative(np.array([1e-2, 1e-3])), "k": 3}
    with pytest.warns(rjax.ConvergenceWarning):
        s = rjax.sweep(X, LAYERS, Y, scales=[1e-25, *SCALES[1:]], **options)
    usual = rjax.sweep(X, LAYERS, Y, scales=SCALES, **options)
    assert_same_routing(s.cell(0, 1, 1), usual.cell(0, 1, 1))


@pytest.mark.parametrize("method", [None, rjax.Nystrom(32)], ids=repr)
def test_a_grid_keeps_its_axes_of_length_one(method):
    def routing():
        return with_modes([H], [1.0], 0.1, method=method)[0][0]

    single = jax.eval_shape(lambda: rjax.route(X, H, Y, k=3, ridge=0.1, method=method))
    found, wanted = (
        [a.shape for a in jax.tree.leaves(r)] for r in (jax.eval_shape(routing), single)
    )
    assert found == wanted


def test_a_bad_traced_value_spoils_only_its_own_cells():
    def fit(h, ridges):
        return rjax.sweep(X, [H, h], Y, ridges=ridges, k=2, kernel=LINEAR)

    s = jax.jit(fit)(np.where(H > 1, np.nan, H), np.float32([-1e-3, 1e-2]))
    assert s.converged.tolist() == [[[False, True]], [[False, False]]]
    assert (np.isfinite(s.R).all((-2, -1)) == s.converged).all()
    assert (np.isnan(s.sigma).all(-1) != s.converged).all()


def test_a_cell_that_fails_is_named_and_the_others_stand():
    ridges = rjax.Relative(np.array([1e-2, 1e-7]))
    with pytest.warns(rjax.ConvergenceWarning, match=r"9 of 18 .* cell \(0, 0, 1\), the ridge"):
        s = rjax.sweep(X, LAYERS, Y, scales=SCALES, ridges=ridges, k=3)
    assert s.converged[..., 0].all()

    figure = rjax.plot(s)
    drawn = figure.axes[0].images[0].get_array()
    assert_allclose(drawn[:, ::2], s.sigma[:, :, 0].mean(-1), rtol=1e-6)
    assert drawn.mask[:, 1::2].all()
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        (H, {}, "hs must be a list"),
        ([], {}, "hs must be a list"),
        ([H, H[:9]], {}, r"hs\[1\] has 9 rows"),
        ([H, np.where(H > 1, np.inf, H)], {}, r"hs\[1\] has NaN or infinity in row"),
        ([H], {"scales": 2.0}, "scales must be a list"),
        ([H], {"scales": [1, -1]}, r"scales\[1\] must be finite and positive"),
        ([H], {"scales": [5], "kernel": LINEAR}, "has none"),
        ([H], {"ridges": [(1, 2, 3)]}, "one ridge for all views"),
        ([H], {"ridges": [1e-3, -1]}, r"ridges\[1\]"),
        ([H], {"ridges": [0]}, "ridge 0 on x needs finite features"),
        ([H], {"chunk": 0}, "chunk"),
        ([H], {"mesh": 8}, "mesh"),
    ],
)
def test_bad_input_is_named(layers, options, message):
    with pytest.raises(ValueError, match=message):
        rjax.sweep(X, layers, Y, **options)


def test_a_sweep_too_large_for_memory_is_refused():
    rows = np.arange(300_000, dtype=np.float32)
    with pytest.raises(MemoryError, match="Nystrom"):
        rjax.sweep(rows, [rows], rows, method=rjax.Exact())


@pytest.mark.parametrize(
    ("shape", "cut"),
    [(([12], 4, 1), (4, 2, 1)), (([1], 1, 16), (1, 1, 8)), (([8], 8, 8), (8, 1, 1))],
)
def test_cells_are_divided_evenly_among_devices(shape, cut):
    assert grids.factors(8, *shape) == cut
