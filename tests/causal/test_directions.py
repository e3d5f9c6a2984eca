"""Erasing and setting a variable, in arrays and in models that generate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

import rjax

RNG = np.random.default_rng(0)
KIND, NOISE = RNG.integers(3, size=3000), RNG.normal(size=(3000, 8))
SIZE = KIND + RNG.normal(size=3000)
WRITES = RNG.normal(size=(4, 8))
H = np.hstack([np.eye(3)[KIND], SIZE[:, None]]) @ WRITES + 0.2 * NOISE @ RNG.normal(size=(8, 8)) + 5
NAMES = np.array(["cat", "dog", "owl"])


@pytest.fixture(scope="module")
def directions():
    return rjax.causal.effects({"kind": NAMES[KIND], "size": SIZE}, H, lambda h: h[:, 0]).directions


@pytest.mark.parametrize(("name", "columns"), [("kind", np.eye(3)[KIND]), ("size", SIZE[:, None])])
def test_erasing_is_leace(directions, name, columns):
    erased = directions[name].erase(H)
    assert_allclose((columns - columns.mean(0)).T @ erased / len(H), 0, atol=1e-5)
    torch, peer = pytest.importorskip("torch"), pytest.importorskip("concept_erasure")
    plain = {"shrinkage": False, "constrain_cov_trace": False}
    eraser = peer.LeaceEraser.fit(torch.tensor(H), torch.tensor(columns), **plain)
    assert np.linalg.norm(erased - eraser(torch.tensor(H)).numpy()) < 0.01 * np.linalg.norm(
        erased - H
    )
    assert directions[name].erase(torch.tensor(H).bfloat16()).dtype == torch.bfloat16


def test_setting_a_variable_is_its_real_change_and_leaves_the_other(directions):
    as_owls = directions["kind"].set("owl")(H)
    for kind in range(3):
        assert_allclose((as_owls - H)[kind == KIND].mean(0), WRITES[2] - WRITES[kind], atol=0.15)
    size = directions["size"]
    changed = jax.jit(size.set(4))(jnp.asarray(H))
    assert_allclose(size.mean + (changed - size.centre) @ size.read, 4, atol=1e-3)
    assert_allclose(size.write, WRITES[3:], atol=0.05)
    assert_allclose(size.set(4)(changed), changed, atol=1e-3)


def test_bad_values_are_named_and_a_direction_is_saved(directions, tmp_path):
    for name, value, message in [
        ("kind", "emu", "none of"),
        ("size", "cat", "a number"),
        ("size", [1, 2], "1 entries"),
    ]:
        with pytest.raises(ValueError, match=message):
            directions[name].set(value)
    with pytest.raises(ValueError, match="has 8 features"):
        directions["kind"].erase(H[:, :4])
    rjax.save(tmp_path / "kind", directions["kind"])
    assert_allclose(
        rjax.load(tmp_path / "kind").set("dog")(H), directions["kind"].set("dog")(H), atol=1e-4
    )


class Decoder(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.attention(self.first(x), mask=nnx.make_causal_mask(x[..., 0]))

    def generate(self, x):
        self.attention.init_cache(x.shape)
        return jnp.concatenate(
            [self.attention(self.first(x[:, [n]]), decode=True) for n in range(x.shape[1])], 1
        )


class LinenDecoder(linen.Module):
    decode: bool = False

    @linen.compact
    def __call__(self, x):
        mask = None if self.decode else linen.make_causal_mask(x[..., 0])
        return linen.MultiHeadAttention(2, decode=self.decode)(
            linen.Dense(4, name="first")(x), mask=mask
        )


X = jnp.asarray(NOISE[:3].reshape(2, 3, 4), jnp.float32)


def test_an_nnx_model_keeps_its_edits_with_a_cache_under_jit_and_in_capture():
    model = Decoder()
    wanted, intact = rjax.models.patch(model, X, replace={"first": jnp.sin}), model(X)
    with rjax.models.edited(model, {"first": jnp.sin}) as steered:
        call = nnx.jit(lambda model: model(X))
        assert_allclose([call(model), call(steered)], [intact, wanted], atol=1e-5)
        assert_allclose(rjax.models.patch(steered, X, replace={}), wanted, atol=1e-5)
        assert_allclose(steered.generate(X), wanted, atol=1e-5)
    with pytest.raises(ValueError, match="no layer matches 'second'"):
        rjax.models.edited(model, {"second": jnp.sin})


def test_a_linen_model_keeps_its_edits_with_a_cache():
    variables = LinenDecoder(True).init(jax.random.key(0), X)
    bound = LinenDecoder().bind({"params": variables["params"]})
    wanted = rjax.models.patch(bound, X, replace={"first": jnp.sin})
    with rjax.models.edited(bound, {"first": jnp.sin}) as steered:
        assert_allclose(steered(X), wanted, atol=1e-5)
    with rjax.models.edited(LinenDecoder(True), {"first": jnp.sin}) as steered:
        for step in range(3):
            found, state = steered.apply(variables, X[:, [step]], mutable=["cache"])
            assert state.keys() == {"cache"}
            variables |= state
    assert_allclose(found[:, 0], wanted[:, 2], atol=1e-5)


@pytest.mark.parametrize("layer", ["h.1", "transformer.h.0.attn.heads.1"])
def test_generate_with_its_cache_is_patching_each_whole_text(layer):
    torch, by_hand = pytest.importorskip("torch"), pytest.importorskip("tests.sites.by_hand")
    model, prompts = by_hand.tiny("gpt2"), by_hand.texts(40, 4)[0]["input_ids"]
    found = rjax.trace(
        model, prompts, layers=layer, variables={"high": prompts[:, 0] * 1.0}, k=1, maps=False
    )
    edits = {layer: next(iter(found.layers.values())).effects.directions["high"].set(200)}
    tokens, options = (
        torch.tensor(prompts[:3]),
        {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None},
    )
    intact = model.generate(tokens, **options)
    with rjax.models.edited(model, edits) as steered:
        written = steered.generate(tokens, **options)
    for _ in range(5):
        logits = rjax.models.patch(model, tokens, replace=edits).logits
        tokens = torch.cat([tokens, logits[:, -1:].argmax(2)], 1)
    assert written.tolist() == tokens.tolist() != intact.tolist()
    assert model.generate(tokens[:, :4], **options).tolist() == intact.tolist()
