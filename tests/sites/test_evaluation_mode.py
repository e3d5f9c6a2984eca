"""Models are analysed in evaluation mode, and left as they were."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

from rjax.models import Tap, capture, patch

X = np.random.default_rng(0).normal(3, size=(8, 2)).astype(np.float32)
MEAN, VARIANCE = np.float32([1, 2]), np.float32([4, 9])
STATISTICS = {"batch_stats": {"norm": {"mean": MEAN, "var": VARIANCE}}}
PLAIN = {"use_bias": False, "use_scale": False, "epsilon": 0}
EVALUATED, TRAINED = (X - MEAN) / np.sqrt(VARIANCE), (X - X.mean(0)) / X.std(0)
KEY = jax.random.key(0)


class Noisy(nnx.Module):
    def __init__(self, rngs=None):
        self.norm, self.drop = nnx.BatchNorm(2, **PLAIN, rngs=None), nnx.Dropout(0.5, rngs=rngs)
        self.norm.mean.set_value(jnp.asarray(MEAN))
        self.norm.var.set_value(jnp.asarray(VARIANCE))

    def __call__(self, x, rngs=None):
        return self.drop(self.norm(x), rngs=rngs)


class Flagged(Noisy):
    def __call__(self, x, train=True):
        x = self.drop(self.norm(x, use_running_average=not train), deterministic=not train)
        return x + train


class Insistent(Noisy):
    def __call__(self, x):
        return self.drop(self.norm(x, False), deterministic=False)


class Switched(Noisy):
    training, offset = True, 1

    def __init__(self, rngs):
        super().__init__(rngs)
        self.training = True

    def set_view(self, deterministic=None):
        self.offset = 1 - deterministic

    def __call__(self, x):
        return super().__call__(x) + self.training + self.offset


def layers(x, train):
    x = linen.BatchNorm(not train, **PLAIN, name="norm")(x)
    return linen.Dropout(0.5, name="drop")(x, deterministic=not train)


class Required(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return layers(x, train) + train


class Deterministic(linen.Module):
    @linen.compact
    def __call__(self, x, *, deterministic=False):
        return layers(x, not deterministic) + (not deterministic)


class Field(linen.Module):
    is_training: bool = True

    @linen.compact
    def __call__(self, x):
        return layers(x, self.is_training) + self.is_training


class Fixed(linen.Module):
    @linen.compact
    def __call__(self, x):
        return layers(x, True)


def bridged(module):
    model = nnx.bridge.ToNNX(module)
    model.norm = nnx.data({"mean": nnx.BatchStat(MEAN), "var": nnx.BatchStat(VARIANCE)})
    return model


def snapshot(model):
    graph, state = nnx.split(model)
    return graph, [
        np.array(jax.random.key_data(leaf) if leaf.dtype == KEY.dtype else leaf).tolist()
        for leaf in jax.tree.leaves(state)
    ]


def assert_trained(output):
    """Each value is dropped, or is twice the value normalised by its batch."""
    output = np.asarray(output)
    assert 0 < (output == 0).sum() < X.size
    assert_allclose(output, np.where(output == 0, 0, 2 * TRAINED), atol=1e-4)


@pytest.mark.parametrize("kind", [Noisy, Flagged, Insistent, Switched])
def test_an_nnx_model(kind):
    model = kind(nnx.Rngs(KEY))
    before = snapshot(model)
    assert_allclose(capture(model, X)["output"], EVALUATED, atol=1e-6)
    assert_allclose(patch(model, X, replace={"norm": lambda h: -h}), -EVALUATED, atol=1e-6)
    assert snapshot(model) == before


@pytest.mark.parametrize("kind", [Required, Deterministic, Field, Fixed, linen.remat(Required)])
def test_a_linen_model_alone_and_inside_nnx(kind):
    model = kind()
    assert_allclose(capture(model, X, variables=STATISTICS)["drop"], EVALUATED, atol=1e-6)
    found = capture(nnx.Sequential(bridged(model)), X, replace={"layers.0.norm": lambda h: -h})
    assert list(found) == ["output", "layers.0.norm", "layers.0.drop", "layers.0"]
    assert_allclose(found["output"], -EVALUATED, atol=1e-6)
    assert getattr(model, "is_training", True)


def test_an_nnx_model_inside_linen():
    model = nnx.bridge.ToLinen(Noisy)
    found = capture(model, X, variables=STATISTICS, rngs={"dropout": KEY})
    for name in ("norm", "drop", "output"):
        assert_allclose(found[name], EVALUATED, atol=1e-6)


def test_training_mode_when_asked_for_changes_nothing_either():
    model, flagged = Noisy(nnx.Rngs(KEY)), Flagged(nnx.Rngs(KEY))
    given = {"variables": STATISTICS, "rngs": {"dropout": KEY}}

    @jax.jit
    def run(x):
        return [
            capture(model, x, eval_mode=False)["output"],
            capture(flagged, x, train=True)["drop"],
            capture(Required(), x, True, **given)["drop"],
            capture(Fixed(), x, eval_mode=False, **given)["drop"],
        ]

    for output in run(X):
        assert_trained(output)
    assert STATISTICS["batch_stats"]["norm"]["mean"] is MEAN


def test_an_error_leaves_the_model_and_its_class_as_they_were():
    model = Noisy(nnx.Rngs(KEY))
    before = snapshot(model)
    with pytest.raises(ValueError, match="replacement has"):
        patch(model, X, replace={"drop": np.zeros(5)}, eval_mode=False)
    assert snapshot(model) == before

    with pytest.raises(ValueError, match="replacement has"):
        patch(Fixed(), X, replace={"drop": np.zeros(5)}, variables=STATISTICS)
    assert_trained(Fixed().apply(STATISTICS, X, rngs={"dropout": KEY}, mutable=True)[0])


def test_a_jitted_linen_layer_keeps_no_trace_of_the_analysis():
    class Shifted(linen.Module):
        @linen.compact
        def __call__(self, x, train=True):
            return x + train

    model = linen.Sequential([linen.jit(Shifted)()])
    for _ in range(2):
        assert_array_equal(capture(model, X, variables={})["layers_0"], X)
        assert_array_equal(capture(nnx.bridge.ToNNX(model), X)["layers_0"], X)
        assert_array_equal(model.apply({}, X), X + 1)


def test_rngs_that_the_user_passes_advance_as_in_a_plain_call():
    class Sampler(nnx.Module):
        def __init__(self):
            self.noise = Tap()

        def __call__(self, rngs):
            return nnx.remat(lambda tap, key: tap(key))(self.noise, jax.random.key_data(rngs()))

    model, rngs, plain = Sampler(), nnx.Rngs(KEY), nnx.Rngs(KEY)
    for _ in range(2):
        assert_array_equal(capture(model, rngs)["noise"], jax.random.key_data(plain()))
