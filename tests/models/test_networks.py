import jax
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from rjax.models import GRU, MLP, Transformer, capture, cross_entropy, next_token_loss
from tests.models.weights import built

TOKENS = np.random.default_rng(0).integers(3, size=(4, 6))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Transformer, {"context": 6, "heads": 2}),
        (Transformer, {"context": 6, "depth": 1, "bos": False, "layer_norm": False, "bias": False}),
        (GRU, {"depth": 2}),
    ],
)
def test_a_position_sees_exactly_the_tokens_before_it(kind, options):
    model, changed = built(kind, 3, width=8, **options), TOKENS.copy()
    changed[:, 3] = (changed[:, 3] + 1) % 3
    bos = options.get("bos", True)

    @jax.jit
    def run(model, tokens):
        logits, targets = model(tokens), tokens[:, 1 - bos :]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], targets)
        return logits, model(tokens[0]), next_token_loss(model, tokens), losses.mean()

    logits, alone, loss, wanted = map(np.asarray, run(model, TOKENS))
    moved = np.abs(logits - np.asarray(run(model, changed)[0])).max((0, 2))
    assert (moved > 0).tolist() == [False] * (3 + bos) + [True] * 3
    assert_allclose(alone, logits[0], atol=1e-5)
    assert_allclose(loss, wanted, rtol=1e-5)


def test_the_transformer_names_its_parts_and_attends_as_jax_does():
    model = built(Transformer, 3, 6, width=8, heads=2)
    found = jax.tree.map(np.asarray, jax.jit(capture)(model, TOKENS))
    block = {name.removeprefix("blocks.1."): value for name, value in found.items()}
    assert_allclose(block["resid_pre"], found["blocks.0.resid_post"])
    assert_allclose(block["resid_mid"], block["resid_pre"] + block["attention"], atol=1e-6)
    assert_allclose(block["resid_post"], block["resid_mid"] + block["mlp"], atol=1e-6)
    assert block["mlp.hidden"].shape == (4, 7, 32)
    assert block["mlp.hidden"].min() == 0
    assert set(model.hidden_layers) <= set(found)

    parts = (block[f"attention.{name}"].reshape(4, 7, 2, 4) for name in ("query", "key", "value"))

    @jax.jit
    def otherwise(model, *parts):
        mixed = jax.nn.dot_product_attention(*parts, is_causal=True).reshape(4, 7, 8)
        return model.blocks[1].attention.out(mixed), model(TOKENS, last_only=True)

    attended, last = otherwise(model, *parts)
    assert_allclose(block["attention"], attended, atol=1e-5)
    assert_allclose(last, found["logits"][:, -1:], atol=1e-5)


def test_one_head_gives_the_last_position_by_its_shorter_way():
    model = built(Transformer, 3, 6, depth=1, width=8)
    layers = ["blocks.0.attention.pattern", "logits"]
    whole, last = (
        jax.jit(lambda m, only=only: capture(m, TOKENS, layers=layers, last_only=only))(model)
        for only in (False, True)
    )
    for name in layers:
        assert_allclose(last[name], np.asarray(whole[name])[..., -1:, :], atol=1e-5)


def test_the_gru_is_that_of_flax():
    model, cell = built(GRU, 3, width=5), built(nnx.GRUCell, 5, 5)
    cell.dense_i, cell.dense_h.kernel = model.hidden[0].from_input, model.hidden[0].from_state
    found = jax.tree.map(np.asarray, jax.jit(capture)(model, TOKENS))
    state, advance = np.zeros((4, 5), np.float32), jax.jit(lambda *given: cell(*given))
    for position in range(7):
        state, _ = advance(state, found["embed"][:, position])
    assert_allclose(found["hidden.0"][:, -1], state, atol=1e-6)


def test_the_mlp_on_numbers_and_on_tokens():
    model = built(MLP, 6, 2, widths=(5,), bias=False)
    hidden = np.maximum(TOKENS @ np.asarray(model.hidden[0].linear.kernel[...]), 0)
    wanted = hidden @ np.asarray(model.logits.kernel[...])
    assert_allclose(jax.jit(MLP.__call__)(model, TOKENS), wanted, atol=1e-5)
    assert jax.eval_shape(MLP.__call__, built(MLP, 6, 2, symbols=3), TOKENS).shape == (4, 2)


def test_a_tiny_cross_entropy_keeps_its_digits():
    losses = jax.jit(cross_entropy)(np.float32([[30, 0, 0], [0, 0, 0]]), np.array([0, 3]))
    assert_allclose(losses, [2 * np.exp(-30), np.nan], rtol=1e-5)


def test_bad_tokens_and_sizes():
    model = built(Transformer, 3, 4, width=8, depth=1)
    with pytest.raises(ValueError, match=r"tokens\[1\] is 3"):
        model([0, 3])
    assert np.isnan(jax.jit(lambda tokens: model(tokens))(np.array([0, 3])))[-1].all()
    with pytest.raises(ValueError, match="context is 4"):
        jax.eval_shape(lambda: model(TOKENS))
    with pytest.raises(ValueError, match="multiple of heads"):
        Transformer(3, 4, width=8, heads=3, rngs=nnx.Rngs(0))
