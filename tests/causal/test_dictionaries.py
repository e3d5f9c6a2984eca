"""Ranking the features of a dictionary, against closed forms and plain hooks."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import rjax

RNG = np.random.default_rng(0)
X, OTHERS = RNG.normal(size=(2, 64, 3)).astype(np.float32)
MODEL = rjax.models.MLP(3, 1, widths=[8], rngs=nnx.Rngs(0))


def autoencoder(width, features, wrap=np.asarray):
    into, out = (
        wrap(RNG.normal(size=shape).astype(np.float32) / features**0.5)
        for shape in ((width, features), (features, width))
    )
    return lambda h: (h @ into).clip(0), lambda f: f @ out + 1


def test_features_neurons_and_the_error_have_their_exact_shares_before_a_linear_output():
    (encode, decode), options = autoencoder(8, 12), {"layers": "hidden.0"}
    found = rjax.contrast(MODEL, X, OTHERS, dictionary=(encode, decode), **options)
    neurons = rjax.contrast(MODEL, X, OTHERS, dictionary="neurons", **options)
    old, new = (
        np.asarray(rjax.models.capture(MODEL, x, layers=["hidden.0"])["hidden.0"])
        for x in (X, OTHERS)
    )
    change = np.ravel(MODEL(OTHERS) - MODEL(X))

    def share(state):
        moved = rjax.models.patch(MODEL, X, replace={"hidden.0": state}) - MODEL(X)
        return np.sign(change) @ np.ravel(moved) / np.abs(change).sum()

    def with_feature(number):
        return (
            old
            + decode(np.where(np.arange(12) == number, encode(new), encode(old)))
            - decode(encode(old))
        )

    wanted = {f"hidden.0.features.{n}": share(with_feature(n)) for n in range(12)}
    wanted |= {"hidden.0.error": 1 - sum(wanted.values()), "hidden.0": 1}
    assert found.keys() == wanted.keys()
    wanted |= {
        f"hidden.0.neurons.{n}": share(np.where(np.arange(8) == n, new, old)) for n in range(8)
    }
    for name, (estimate, swapped) in (found | neurons).items():
        assert_allclose(
            [estimate, estimate if swapped is None else swapped], wanted[name], atol=1e-4
        )
        assert estimate.low <= estimate <= estimate.high
    assert found["hidden.0.error"].swapped is not None


def test_a_pytorch_autoencoder_at_all_positions_against_plain_hooks():
    torch, by_hand = pytest.importorskip("torch"), pytest.importorskip("tests.sites.by_hand")
    model, pairs = by_hand.tiny("gpt2"), by_hand.texts()
    encode, decode = (
        torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.ReLU()),
        torch.nn.Linear(40, 24),
    )

    def y(output):
        return output.logits[:, -1, 3]

    found = rjax.contrast(model, *pairs, y=y, layers="h.1", steps=0, dictionary=(encode, decode))
    name = next(name for name in found if ".features." in name)
    # With the dictionary spliced in, its feature is a column of what `decode` takes.
    model.decode = decode

    def spliced(module, arguments, h):
        features = encode(h).detach()
        return decode(features) + h - (features @ decode.weight.T + decode.bias)

    model.transformer.h[1].register_forward_hook(spliced)
    number = int(name.rpartition(".")[2])
    assert_allclose(
        found[name],
        by_hand.shares(model, *pairs, y, "decode", slice(number, number + 1)),
        atol=1e-4,
    )


def test_32768_features_are_ranked_and_profiled_in_little_memory():
    encode, decode = autoencoder(8, 32768)
    h = np.asarray(rjax.models.capture(MODEL, X, layers=["hidden.0"])["hidden.0"])
    tracemalloc.start()
    found = rjax.contrast(
        MODEL, X, OTHERS, layers="hidden.0", dictionary=(encode, decode), checked=1
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8  # their square would take 4e9
    assert_allclose(sum(each.estimate for each in found.values()), 2, atol=1e-3)
    routing = rjax.route(X, h, MODEL(X), k=1, kernel=rjax.Linear())
    assert rjax.calculus.feature_profiles(routing, h, activations=encode(h)).to_output.shape == (
        32768,
    )


@pytest.mark.parametrize(
    ("dictionary", "message"),
    [
        ("features", "must be .encode, decode."),
        ({"hidden.7": "neurons"}, "names 'hidden.7'"),
        ((lambda h: (h, h), jnp.asarray), "one row of features"),
        ((lambda h: h * np.nan, jnp.asarray), "NaN"),
        ((jnp.asarray, lambda f: f[:, :2]), "decode must give rows like"),
    ],
)
def test_bad_dictionaries_are_named(dictionary, message):
    with pytest.raises(ValueError, match=message):
        rjax.contrast(MODEL, X, OTHERS, layers="hidden.0", dictionary=dictionary)
