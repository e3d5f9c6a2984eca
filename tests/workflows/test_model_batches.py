import jax
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax.inputs.batches import Reader

INPUTS = np.random.default_rng(0).normal(size=(3, 4, 5, 2)).astype(np.float32)
ROWS = INPUTS.reshape(60, 2)


def test_rows_weights_and_groups_of_an_nnx_model_from_any_row_on():
    first, second = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 3, rngs=nnx.Rngs(1))
    batches = rjax.model_batches(
        nnx.Sequential(first, second),
        INPUTS,
        x=lambda x: x,
        h="layers.0",
        y="output",
        weights=lambda x: x[..., 0] > 0,
    )
    h = ROWS @ np.asarray(first.kernel[...])
    expected = {"x": ROWS, "h": h, "y": h @ np.asarray(second.kernel[...])}
    expected |= {"weights": ROWS[:, 0] > 0, "groups": np.arange(60) // 5}
    for start in (0, 20, 33):
        found = Reader(batches.from_row(start) if start else batches).take(60)
        jax.tree.map(lambda a, b, n=start: assert_allclose(a, b[n:], atol=1e-5), found, expected)


def test_a_linen_model_takes_several_arguments_and_its_rows_must_match():
    class Scaled(linen.Module):
        @linen.compact
        def __call__(self, x, scale, *, power):
            return (linen.Dense(2, use_bias=False, name="dense")(x) * scale) ** power

    options = {"variables": {"params": {"dense": {"kernel": np.eye(2)}}}, "power": 2}
    options |= {"h": "dense", "y": "output"}
    (batch,) = rjax.model_batches(Scaled(), [(ROWS, 2.0)], x=lambda x, _: x, **options)
    assert_array_equal(batch["y"], 4 * ROWS**2)
    assert "groups" not in batch
    with pytest.raises(ValueError, match=r"x has shape \(59, 2\), but h has \(60, 2\)"):
        list(rjax.model_batches(Scaled(), [(ROWS, 2.0)], x=lambda x, _: x[1:], **options))


def test_several_layers_and_observables_come_from_one_run_of_the_model():
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(3)))
    outputs = {"all": "output", "input": lambda x: x[..., 0]}
    batches = rjax.model_batches(
        model, INPUTS, x=lambda x: x, h=["layers.1", "layers.0"], y=outputs
    )
    found = rjax.route_stream(batches, k=1, kernel=rjax.Linear())
    assert list(found) == [(h, y) for h in ("layers.1", "layers.0") for y in outputs]
    alone = rjax.route(ROWS, model.layers[0](ROWS), ROWS[:, 0], k=1, kernel=rjax.Linear())
    assert_allclose(found["layers.0", "input"].tau, alone.tau, atol=1e-5)
