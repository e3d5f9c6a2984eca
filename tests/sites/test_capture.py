"""`capture` and `patch` on models that know nothing of rjax."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

from rjax.models import capture, patch

rng = np.random.default_rng(0)
X, FIRST, LAST = (rng.normal(size=shape).astype("f4") / 2 for shape in ((5, 3), (3, 3), (3, 2)))


class Inherited(nnx.Linear):
    pass


def dense(kernel, kind=nnx.Linear):
    """A layer with the given weights; drawing them would compile a program for each shape."""
    rngs = SimpleNamespace(params=lambda: None)
    return kind(*kernel.shape, use_bias=False, kernel_init=lambda *_: kernel, rngs=rngs)


class Own(nnx.Module):
    def __init__(self, wrap):
        self.first, self.last = dense(FIRST, Inherited), dense(LAST)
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
        hidden = jnp.tanh(self.dense(3, use_bias=False, name="first")(x))
        self.sow("intermediates", "squashed", hidden)
        return gain * linen.Dense(2, use_bias=False, name="last")(hidden)


def call(layer, x):
    return layer(x)


def subject(kind):
    """A model, its keyword arguments, and its two kernels."""
    library, _, wrap = kind.partition(" ")
    if library == "nnx":
        model = Own(getattr(nnx, wrap)(call) if wrap else call)
        return model, {}, FIRST, LAST
    model = OwnLinen(getattr(linen, wrap)(Derived) if wrap else Derived)
    variables = {"params": {"first": {"kernel": FIRST}, "last": {"kernel": LAST}}}
    return model, {"variables": variables}, FIRST, LAST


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
    "wrap",
    [
        jax.checkpoint(call),
        lambda layer, x: jax.checkpoint(lambda x: layer(x))(x),
        lambda layer, x: nnx.remat(layer)(x),
        lambda layer, x: nnx.vmap(call, in_axes=(None, 0))(layer, x),
        lambda layer, x: nnx.cond(True, call, lambda layer, x: x, layer, x),
    ],
)
def test_a_layer_inside_a_transformation(wrap):
    assert_allclose(capture(Own(wrap), X, layers=["first"])["first"], X @ FIRST, atol=1e-6)


def test_a_layer_that_is_called_twice_gives_both_outputs():
    model = Own(lambda layer, x: layer(layer(x)))
    once, twice = capture(model, X, layers=["first"])["first"]
    assert_allclose(twice, X @ FIRST @ FIRST, atol=1e-6)
    for replace in ({"first": (once, 2 * twice)}, {"first[0]": 2 * once}):
        assert_allclose(patch(model, X, replace=replace), np.tanh(2 * twice) @ LAST, atol=1e-6)
    for count in (1, 3):
        with pytest.raises(ValueError, match=f"first has 2 calls, but {count} replacements"):
            patch(model, X, replace={"first": (once,) * count})


@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_a_shared_module_answers_to_each_of_its_names(library):
    if library == "nnx":
        shared, given = nnx.Sequential(dense(FIRST)), {}
        model, first, second = (
            nnx.Sequential(shared, shared),
            *(f"layers.{i}.layers.0" for i in "01"),
        )
    else:
        shared = linen.Sequential([linen.Dense(3, use_bias=False)])
        given = {"variables": {"params": {"layers_0": {"layers_0": {"kernel": FIRST}}}}}
        model, first, second = (
            linen.Sequential([shared] * 2),
            *(f"layers_{i}.layers_0" for i in "01"),
        )
    for calls in capture(model, X, layers=[first, second], **given).values():
        assert_allclose(calls, [X @ FIRST, X @ FIRST @ FIRST], atol=1e-6)
    assert_allclose(patch(model, X, replace={f"{second}[0]": X}, **given), X @ FIRST, atol=1e-6)
    with pytest.raises(ValueError, match=f"the same submodule as '{first}'"):
        patch(model, X, replace={second: X}, **given)


class Head(nnx.Module):
    def __init__(self):
        self.output = dense(FIRST)

    def __call__(self, x):
        return jnp.tanh(self.output(x))


class LinenHead(linen.Module):
    @linen.compact
    def __call__(self, x):
        return jnp.tanh(linen.Dense(3, use_bias=False, name="output")(x))


HEAD = {"params": {"output": {"kernel": FIRST}}}


@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_a_submodule_named_output_does_not_hide_the_models(library):
    model, given = (Head(), {}) if library == "nnx" else (LinenHead(), {"variables": HEAD})
    for layers in (None, ["output", ".output"]):
        found = capture(model, X, layers=layers, **given)
        assert list(found) == ["output", ".output"]
        assert_allclose(list(found.values()), [np.tanh(X @ FIRST), X @ FIRST], atol=1e-6)
    assert_allclose(patch(model, X, replace={".output": X}, **given), np.tanh(X), atol=1e-6)
    with pytest.raises(ValueError, match=r"a submodule of that name is '\.output'"):
        patch(model, X, replace={"output": X}, **given)


def test_a_replacement_may_apply_a_linen_model_with_the_same_names():
    replace = {".output": lambda h: LinenHead().apply(HEAD, h)}
    found = capture(LinenHead(), X, variables=HEAD, replace=replace)
    assert_allclose(found[".output"], np.tanh(X @ FIRST @ FIRST), atol=1e-6)


def test_sown_values_are_reduced_as_the_model_asks_and_may_not_hide_a_submodule():
    class Sower(Head):
        def __call__(self, x):
            for value in (x, x):
                self.sow(nnx.Intermediate, "each", value)
                self.sow(nnx.Intermediate, "total", value, np.add, init_fn=float)
            self.sow(nnx.Intermediate, "output", x)
            return self.perturb("gradient", self.output(x))

    found = capture(Sower(), X, layers=["each", "total"])
    assert_allclose([*found["each"], found["total"]], [X, X, 2 * X])
    with pytest.raises(ValueError, match="a submodule and a sown value"):
        capture(Sower(), X, layers=[".output"])
