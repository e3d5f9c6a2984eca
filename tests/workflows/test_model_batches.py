import jax
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax.inputs.batches import Reader
from tests.models.weights import built

INPUTS = np.random.default_rng(0).normal(size=(3, 4, 5, 2)).astype(np.float32)
ROWS = INPUTS.reshape(60, 2)


def test_rows_weights_and_groups_of_an_nnx_model_from_any_row_on():
    first, second = (built(nnx.Linear, width, 3, use_bias=False) for width in (2, 3))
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
    model = nnx.Sequential(*(built(nnx.Linear, *sizes) for sizes in ((2, 4), (4, 3), (3, 2))))
    outputs = {"all": "output", "input": lambda x: x[..., 0]}
    batches = rjax.model_batches(
        model, INPUTS, x=lambda x: x, h=["layers.1", "layers.0"], y=outputs
    )
    found = rjax.route_stream(batches, k=1, kernel=rjax.Linear())
    assert list(found) == [(h, y) for h in ("layers.1", "layers.0") for y in outputs]
    alone = rjax.route(ROWS, model.layers[0](ROWS), ROWS[:, 0], k=1, kernel=rjax.Linear())
    assert_allclose(found["layers.0", "input"].tau, alone.tau, atol=1e-5)


class Dropped(linen.Module):
    @linen.compact
    def __call__(self, x, train=True):
        return linen.Dropout(0.5, deterministic=not train)(x)


@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_dropout_is_off_unless_asked_for_and_then_differs_between_batches(library):
    views = {"x": lambda x, *_: x, "h": "output", "y": "output"}
    if library == "nnx":
        model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        training = rjax.model_batches(model, INPUTS, eval_mode=False, **views)
    else:
        model, views = Dropped(), views | {"variables": {}, "rngs": {"dropout": np.uint32([0, 0])}}
        training = rjax.model_batches(model, [(x, True) for x in INPUTS], **views)
    assert_array_equal(Reader(rjax.model_batches(model, INPUTS, **views)).take(60)["h"], ROWS)

    h = Reader(training).take(60)["h"]
    assert_array_equal(h, np.where(h == 0, 0, 2 * ROWS))
    assert len(np.unique((h == 0).reshape(3, -1), axis=0)) == 3
    assert_array_equal(Reader(training.from_row(25)).take(60)["h"], h[25:])


REAL = np.arange(5) < np.array([[5, 1, 0, 3], [0, 0, 0, 0], [2, 5, 4, 1]])[..., None]
PADDED = np.where(REAL[..., None], INPUTS, np.nan)


def masked(inputs, mask=lambda x: x[..., 0] == x[..., 0]):
    views = {"x": lambda x: x, "h": "output", "y": "output", "weights": lambda x: x[..., 1] ** 2}
    return rjax.model_batches(nnx.Sequential(abs), inputs, mask=mask, **views)


def test_padded_rows_are_left_out_from_any_row_on():
    rows = INPUTS[REAL]
    expected = {"x": rows, "h": abs(rows), "y": abs(rows), "weights": rows[:, 1] ** 2}
    expected["groups"] = np.nonzero(REAL.reshape(12, 5))[0]
    batches = masked(PADDED)
    for start in (0, 4, 9, 13):
        found = Reader(batches.from_row(start)).take(60)
        jax.tree.map(lambda a, b, n=start: assert_allclose(a, b[n:], rtol=1e-6), found, expected)


def test_under_jit_padded_rows_are_finite_and_weigh_nothing():
    first = jax.jit(lambda x: next(iter(masked([x]))))
    for inputs, padded, real in zip(INPUTS, PADDED, REAL, strict=True):
        batch = jax.tree.map(np.asarray, first(padded))
        assert_allclose(batch["weights"], (real * inputs[..., 1] ** 2).ravel(), rtol=1e-6)
        assert_array_equal(batch["x"][real.ravel()], inputs[real])
        assert np.isfinite(batch["h"]).all()


def test_a_mask_has_a_zero_or_one_for_each_row():
    with pytest.raises(ValueError, match=r"mask has shape \(4, 5, 2\)"):
        list(masked(INPUTS, lambda x: x > 0))
    with pytest.raises(ValueError, match=r"mask\[0, 0\] is -inf, but it must be 1 at real"):
        list(masked(INPUTS, lambda x: np.full((4, 5), -np.inf)))
