"""`capture` and `patch` on models that know nothing of rjax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

from rjax.models import capture, patch

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


class Inherited(nnx.Linear):
    pass


class Own(nnx.Module):
    def __init__(self, wrap):
        self.first, self.last = (
            Inherited(3, 3, rngs=nnx.Rngs(0)),
            nnx.Linear(3, 2, rngs=nnx.Rngs(1)),
        )
        self.wrap = wrap

    def __call__(self, x, gain=1.0):
        hidden = jnp.tanh(self.wrap(self.first, x))
        self.sow(nnx.Intermediate, "squashed", hidden)
        return gain * self.last(hidden)


class Derived(linen.Dense):
    @linen.compact
    def __call__(self, x):
        return super().__call__(x)


class OwnLinen(linen.Module):
    dense: type = linen.Dense

    @linen.compact
    def __call__(self, x, gain=1.0):
        hidden = jnp.tanh(self.dense(3, name="first")(x))
        self.sow("intermediates", "squashed", hidden)
        return gain * linen.Dense(2, name="last")(hidden)


def call(layer, x):
    return layer(x)


def subject(kind):
    """A model, its keyword arguments, and its two kernels. Biases start at 0."""
    library, _, wrap = kind.partition(" ")
    if library == "nnx":
        model = Own(getattr(nnx, wrap)(call) if wrap else call)
        return model, {}, model.first.kernel[...], model.last.kernel[...]
    model = OwnLinen(getattr(linen, wrap)(Derived) if wrap else Derived)
    variables = model.init(jax.random.key(0), X)
    kernels = (variables["params"][name]["kernel"] for name in ("first", "last"))
    return model, {"variables": variables}, *kernels


@pytest.mark.parametrize(
    "kind", ["nnx", "nnx jit", "nnx remat", "linen", "linen jit", "linen remat"]
)
def test_capture_and_patch(kind):
    model, given, first, last = subject(kind)
    plain = np.tanh(X @ first) @ last
    assert_allclose(capture(model, X, layers=["output"], **given)["output"], plain, atol=1e-6)
    found = capture(model, X, layers=["squashed", "first", "output"], gain=2.0, **given)
    assert list(found) == ["squashed", "first", "output"]
    for value, wanted in zip(
        found.values(), (np.tanh(X @ first), X @ first, 2 * plain), strict=True
    ):
        assert_allclose(value, wanted, atol=1e-6)

    for factor in (2, 3):
        scaled = patch(model, X, replace={"first": lambda h, f=factor: f * h}, **given)
        assert_allclose(scaled, np.tanh(factor * X @ first) @ last, atol=1e-6)
    slope = jax.jit(jax.grad(lambda h: patch(model, X, replace={"first": h}, **given).sum()))
    assert_allclose(slope(jnp.zeros(3)), 5 * last.sum(1), atol=1e-5)
    assert_allclose(capture(model, X, **given)["output"], plain, atol=1e-6)


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_gradients_and_errors(kind):
    model, given, _, _ = subject(kind)
    if given:
        total = jax.grad(lambda v: capture(model, X, variables=v)["first"].sum())
        gradient = jax.jit(total)(given["variables"])["params"]["first"]["kernel"]
    else:
        total = jax.grad(lambda m: capture(m, X)["first"].sum())
        gradient = jax.jit(total)(model).first.kernel[...]
        assert type(model.first) is Inherited
    assert_allclose(gradient, np.tile(X.sum(0), (3, 1)).T, atol=1e-5)

    known = "no activation 'frist'; it has first, last, squashed, output"
    with pytest.raises(ValueError, match=known):
        capture(model, X, layers=["frist"], **given)
    with pytest.raises(ValueError, match=known):
        patch(model, X, replace={"frist": 0}, **given)
    with pytest.raises(ValueError, match="read but not replaced"):
        patch(model, X, replace={"squashed": 0}, **given)
    with pytest.raises(ValueError, match=r"first has shape \(5, 3\)"):
        patch(model, X, replace={"first": np.zeros(4)}, **given)


@pytest.mark.parametrize(
    "wrap", [jax.checkpoint(call), lambda layer, x: jax.checkpoint(lambda x: layer(x))(x)]
)
def test_a_layer_that_a_raw_transformation_hides_is_an_error(wrap):
    with pytest.raises(ValueError, match="'first' was not reached"):
        capture(Own(wrap), X, layers=["first"])
    assert capture(Own(wrap), X, layers=["last"])["last"].shape == (5, 2)


def test_layers_under_a_linen_scan():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.Dense(3)(x), None

    class Stack(linen.Module):
        axes: tuple

        @linen.compact
        def __call__(self, x):
            options = {"variable_axes": dict.fromkeys(self.axes, 0), "split_rngs": {"params": True}}
            return linen.scan(Layer, length=4, **options)(name="stack")(x, None)[0]

    variables = Stack(("params",)).init(jax.random.key(0), X)
    with pytest.raises(ValueError, match="not reached"):
        capture(Stack(("params",)), X, layers=["stack.Dense_0"], variables=variables)
    found = capture(Stack(("params", "intermediates")), X, variables=variables)
    assert_allclose(found["stack.Dense_0"][-1], found["output"])


def test_a_layer_that_is_called_twice_gives_both_outputs():
    model = Own(lambda layer, x: layer(layer(x)))
    once, twice = capture(model, X, layers=["first"])["first"]
    assert_allclose(twice, once @ model.first.kernel[...], atol=1e-6)
    replace = {"first": (once, 2 * twice)}
    assert_allclose(
        patch(model, X, replace=replace), np.tanh(2 * twice) @ model.last.kernel[...], atol=1e-6
    )


def test_the_cell_of_an_rnn_is_out_of_reach_but_the_rnn_is_not():
    model = nnx.Sequential(nnx.RNN(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0))))
    assert capture(model, X[None])["layers.0"].shape == (1, 5, 4)
    with pytest.raises(ValueError, match="not reached"):
        capture(model, X[None], layers=["layers.0.cell"])


def test_a_linen_model_that_updates_its_statistics():
    model = linen.Sequential([linen.BatchNorm(use_running_average=False)])
    found = capture(model, X, variables=model.init(jax.random.key(0), X))
    assert_allclose(found["layers_0"].mean(0), 0, atol=1e-6)
