"""Tests that need eight devices. `test_clusters.py` runs them in a process that has those."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax.inputs.views import SHIFTABLE, checked_view
from rjax.kernels.sample import Sample
from rjax.numerics import sharding
from tests import reference, systems
from tests.clusters import jobs
from tests.compare import assert_matches_reference, assert_same_routing

COLLECTIVE = re.compile(r"= (.*) (?:all-\w+|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\(")


def mesh_of(kind, **sizes):
    devices = jax.devices()[: math.prod(sizes.values())]
    return Mesh(np.reshape(devices, [*sizes.values()]), tuple(sizes), (kind,) * len(sizes))


def traffic(program):
    """The bytes in a compiled program's collectives, none of which may be in a loop."""
    lines = [line for line in program.as_text().splitlines() if COLLECTIVE.search(line)]
    assert not [line for line in lines if "while/body" in line]
    results = " ".join(COLLECTIVE.search(line)[1] for line in lines)
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", results)
    )


def test_an_eager_routing_under_automatic_axes_is_that_of_one_device():
    mesh, wanted = mesh_of(AxisType.Auto, spare=2, rows=4), jobs.expected()
    _, h, *_ = arrays = jobs.spread(jobs.data(), mesh, "rows")
    r = jobs.route(*arrays)
    jobs.assert_same_routing(jobs.described(r), wanted["route"])
    scores = r.scores(h=h).w
    assert scores.sharding.is_equivalent_to(h.sharding, 2)
    assert_allclose(scores, wanted["scores"]["w"], atol=1e-3)


def test_the_gradient_is_that_of_one_device_and_neither_traffic_nor_memory_grows_with_rows():
    mesh = mesh_of(AxisType.Explicit, spare=2, rows=4)
    x, h, _, weights, _ = jobs.spread(jobs.data(), mesh, "rows")
    with jax.set_mesh(mesh):
        small = jobs.gradient.lower(x, h, weights).compile()
        jobs.assert_same_gradient(small(x, h, weights), jobs.expected()["gradient"])

    # Under the other kind of axis, so that one more program speaks for both.
    by_rows = NamedSharding(mesh_of(AxisType.Auto, rows=4), PartitionSpec("rows"))
    more = [
        jax.ShapeDtypeStruct((2**22, *a.shape[1:]), a.dtype, sharding=by_rows)
        for a in (x, h, weights)
    ]
    large = jobs.gradient.lower(*more).compile()
    assert traffic(large) == traffic(small) > 0
    small, large = small.memory_analysis(), large.memory_analysis()
    growth = large.temp_size_in_bytes - small.temp_size_in_bytes
    assert growth < (large.argument_size_in_bytes - small.argument_size_in_bytes) / 4


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_causal_routing_of_sharded_rows_is_that_of_one_device(kind):
    x, h, _ = systems.network(800)
    weights = np.float32(np.random.default_rng(0).normal(size=(6, 5)))

    def fit(x, h):
        options = {"k": 2, "kernel": rjax.Linear(), "cotangents": 2}
        return rjax.causal.route(x, h, lambda h: jnp.tanh(h @ weights), **options).summary

    found = jax.jit(fit)(*jobs.spread((x, h), mesh_of(kind, rows=8), "rows"))
    assert_same_routing(found, wanted := fit(x, h))
    assert_allclose(found.noise, wanted.noise, rtol=1e-3)


def test_the_exact_solver_gathers_its_rows():
    views = systems.network(152)
    split = jobs.spread(views, mesh_of(AxisType.Explicit, rows=8), "rows")
    r = rjax.route(*split, k=3)
    assert r.method == rjax.Exact()
    assert_matches_reference(r, wanted := reference.route(*views, k=3))
    correlations = np.diag(np.corrcoef(*wanted.scores[:2], rowvar=False), 3)
    assert_allclose(rjax.evaluate(r, *split).encoder, correlations, atol=1e-4)
    with pytest.raises(ValueError, match="route on one and evaluate on the other"):
        rjax.validate(*split)


def test_many_exact_rows_split_each_gram_matrix():
    views = systems.network(1040)[:2]
    split = jobs.spread(views, mesh_of(AxisType.Explicit, rows=8), "rows")

    def loss(a, b):
        pair = rjax.cca(a, b, k=3, kernel=rjax.RBF(2.0))
        return pair.correlations.sum(), pair

    program = jax.jit(jax.grad(loss, has_aux=True)).lower(*split).compile()
    assert "f32[130,1040]" in program.as_text()
    assert "f32[1040,1040]" not in program.as_text()
    gradient, found = program(*split)
    assert found.converged
    assert_allclose(found.correlations, loss(*views)[1].correlations, atol=1e-5)
    step = np.float32(0.01 * gradient / np.abs(gradient).max())
    change = loss(views[0] + step, views[1])[0] - loss(views[0] - step, views[1])[0]
    assert_allclose(2 * np.sum(np.asarray(gradient) * step), change, rtol=0.01)


def test_vmap_and_observe_on_six_devices_with_split_columns_and_a_view_on_the_host():
    mesh = mesh_of(AxisType.Auto, rows=3, columns=2)
    x, h, y = systems.network(6 * 37)
    (split,) = jobs.spread([h], mesh, "rows", "columns")

    def fit(h, rho):
        r = rjax.route(x, h, x, k=2, kernel=rjax.Linear(), ridge=rjax.Relative(rho))
        return rjax.observe(r, h, y).summary

    found = jax.jit(jax.vmap(fit, (None, 0)))(split, np.float32([1e-3, 0.1, -1]))
    found = jax.tree.map(np.asarray, found)
    for place, rho in enumerate([1e-3, 0.1]):
        wanted = reference.route(x, h, y, k=2, kernel=reference.linear, rho=rho)
        assert_matches_reference(jax.tree.map(lambda a, i=place: a[i], found), wanted)
    assert not found.converged[2]
    assert np.isnan(found.R[2]).all()


def test_a_sweep_divides_its_cells_along_the_axis_that_does_not_split_the_rows():
    mesh = mesh_of(AxisType.Explicit, rows=2, cells=4)
    x, h, y = systems.network(222)
    layers, rhos = [h, h**3], np.float32([1e-3, 1e-2, 1e-1])

    def strength(rhos, x, layers, y):
        options = {"ridges": rjax.Relative(rhos), "kernel": rjax.Linear(), "mesh": mesh}
        s = rjax.sweep(x, layers, y, k=2, **options)
        return s.sigma.sum(), s

    def dense(h, rho):
        return reference.route(x, h, y, k=2, kernel=reference.linear, rho=float(rho))

    first, *split, last = jobs.spread([x, *layers, y], mesh, "rows")
    with jax.set_mesh(mesh):
        slopes, s = jax.jit(jax.grad(strength, has_aux=True))(rhos, first, split, last)
    for place, rho in enumerate(rhos):
        for layer, view in enumerate(layers):
            assert_matches_reference(s.cell(layer, 0, place), dense(view, rho))
        up, down = (sum(dense(v, rho * m).sigma.sum() for v in layers) for m in (1.01, 0.99))
        assert_allclose(np.asarray(slopes)[place], (up - down) / (0.02 * rho), rtol=1e-3)


def test_an_exact_sweep_can_give_each_device_one_cell():
    x, h, y = systems.network(152)
    options = {"scales": [1, 2], "k": 3, "mesh": mesh_of(AxisType.Auto, cells=8)}
    assert jax.eval_shape(lambda: rjax.sweep(x, [h] * 3, y, **options)).R.shape == (3, 2, 1, 3, 3)


def test_sharded_integers_keep_the_digits_under_an_offset():
    steps = np.random.default_rng(0).integers(-9, 9, (16, 1), np.int32)
    (view,) = jobs.spread([steps + 10**9], mesh_of(AxisType.Explicit, rows=8), "rows")
    rows, origin, _ = checked_view("x", view, SHIFTABLE, np.dtype("float32"))
    assert_array_equal(np.asarray(rows, float) + np.asarray(origin, float), steps + 10**9)


def test_weighted_landmarks_do_not_depend_on_the_split():
    rng = np.random.default_rng(0)
    rows, weights = np.arange(6 * 50_021)[:, None], np.float32(rng.exponential(size=6 * 50_021))
    weights[rows[:, 0] % 3 == 0] = 0

    def choose(axes, part):
        sample = Sample(*part, np.dtype("float32"), axes=axes)
        merged = sharding.merge_across(part[0][0], jnp.append, axes)
        return sample.at_random([2000], np.zeros(2, np.uint32))[0][0], merged

    on = jax.jit(lambda *part: sharding.on_shards(choose, sharding.find_split(part), part))
    chosen, firsts = on(*jobs.spread([rows, weights], mesh_of(AxisType.Auto, rows=6), "rows"))
    assert_array_equal(chosen, on(rows, weights)[0])
    assert_array_equal(firsts, rows[::50_021, 0])
    chosen = np.asarray(chosen)
    assert weights[chosen].all()
    assert_allclose(
        np.cumsum(weights, dtype=float)[chosen] / weights.sum(), np.linspace(0, 1, 2000), atol=1e-3
    )


def test_training_is_that_of_one_device_with_the_batch_split():
    mesh = mesh_of(AxisType.Explicit, rows=4, more=2)
    with jax.set_mesh(mesh):
        jobs.assert_same_training(jobs.train(mesh=mesh), jobs.expected()["train"])

    seen = []

    def loss(model, batch):
        jax.debug.inspect_array_sharding(batch, callback=seen.append)
        return (model(batch) ** 2).mean()

    def train(sample):
        build = lambda rngs: rjax.models.MLP(2, 1, widths=(), rngs=rngs)  # noqa: E731
        rjax.models.train(build, sample, loss, optimizer=optax.sgd(0.1), steps=1, mesh=mesh)

    train(lambda key: jax.random.normal(key, (16, 2)))
    assert [each.shard_shape((16, 2)) for each in seen] == [(2, 2)]
    with pytest.raises(ValueError, match="it gives none"):
        train(lambda key: None)
