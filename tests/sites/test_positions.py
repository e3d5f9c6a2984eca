"""`at` and `y_at`, held against plain hooks."""

import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax.sites.positions import Grid
from tests.causal.test_trace import figures

torch = pytest.importorskip("torch")
from tests.sites.by_hand import shares, texts, tiny  # noqa: E402

BLOCK, COUNT, LENGTH = "model.layers.0", 12, 9
COLUMNS, RIGHT = np.arange(LENGTH), texts(padding="right")
ENDS = RIGHT[0]["attention_mask"].sum(1, keepdims=True) - 1
OWN = 1 + np.arange(COUNT) % 3


@pytest.fixture(scope="module")
def llama():
    return tiny("llama")


def difference(output):
    return output.logits[..., 5:6] - output.logits[..., 6:7]


def by_hand(model, where, read):
    return shares(
        model, *RIGHT, lambda out: difference(out)[torch.tensor(read)], BLOCK, where=where
    )


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize(
    ("at", "y_at", "where", "read"),
    [
        (1, None, np.tile(COLUMNS == 1, (COUNT, 1)), COLUMNS == ENDS),
        (-2, None, COLUMNS == ENDS - 1, COLUMNS == ENDS),
        (OWN, None, OWN[:, None] == COLUMNS, COLUMNS == ENDS),
        ("last", None, COLUMNS == ENDS, COLUMNS == ENDS),
        ("all", "last", COLUMNS <= ENDS, COLUMNS == ENDS),
        (3, "all", np.tile(COLUMNS == 3, (COUNT, 1)), COLUMNS <= ENDS),
        (2, 4, np.tile(COLUMNS == 2, (COUNT, 1)), np.tile(COLUMNS == 4, (COUNT, 1))),
    ],
)
def test_positions_count_among_the_real_tokens(llama, padding, at, y_at, where, read):
    options = {"layers": BLOCK, "y": difference, "at": at, "y_at": y_at, "steps": 0}
    found = rjax.contrast(llama, *texts(padding=padding), **options)
    assert_allclose(found[BLOCK], by_hand(llama, where, read), rtol=2e-3, atol=1e-5)


def test_spans_by_name_in_the_users_own_padding(llama):
    span = (COLUMNS >= 1) & (OWN[:, None] >= COLUMNS)
    moved = np.stack([np.roll(row, LENGTH - 1 - end) for row, end in zip(span, ENDS, strict=True)])
    at = {"subject": moved, "end": "last"}
    found = rjax.contrast(llama, *texts(padding="left"), layers=BLOCK, y=difference, at=at, steps=0)
    for name, where in {"subject": span, "end": COLUMNS == ENDS}.items():
        right = by_hand(llama, where, COLUMNS == ENDS)
        assert_allclose(found[f"{BLOCK}@{name}"], right, rtol=2e-3)
    assert f"{BLOCK}.self_attn.heads.2@subject" in found


def test_the_estimates_at_each_position_add_up_to_that_of_all(llama):
    options = {"layers": BLOCK, "y_at": "last", "checked": 0}
    each, whole = (rjax.contrast(llama, *texts(), at=at, **options) for at in ("each", "all"))
    parts = [each[f"{BLOCK}@{position}"].estimate for position in range(LENGTH)]
    assert parts[0] == 0  # it comes before the token that differs
    assert sum(parts) == pytest.approx(whole[BLOCK].estimate, abs=1e-4)


def test_a_trace_follows_a_variable_from_its_word_to_the_end(llama):
    ids = np.tile(texts()[0]["input_ids"][:1, :5], (200, 1))
    ids[:, 2] = word = np.random.default_rng(0).integers(3, 5, 200)
    ids[:, 0] = np.random.default_rng(1).integers(5, 50, 200)
    options = {"layers": ["embed_tokens", "layers.2"], "variables": {"word": word}, "k": 2}
    found = rjax.trace(llama, ids, at="each", **options).layers
    early, late = (
        np.array([found[f"model.{layer}@{place}"].used for place in range(5)])
        for layer in options["layers"]
    )
    assert_allclose(early[[1, 3, 4]], 0, atol=1e-6)
    assert early[2] > 0.05
    assert_allclose(late, [0, 0, 0, 0, 1], atol=1e-4)
    assert found["model.embed_tokens@2"].effects.present["word"] > 0.99
    alone = rjax.trace(llama, ids, at=2, **options).layers["model.embed_tokens"]
    assert_allclose(alone.causal.tau, found["model.embed_tokens@2"].causal.tau, atol=1e-4)


def test_skipping_the_positions_before_an_edit_changes_nothing(llama, monkeypatch):
    inputs, lengths = texts(60, padding="left")[0], []
    options = {"at": {"a": 3, "b": -1}, "layers": BLOCK, "k": 2}
    hook = llama.model.layers[2].register_forward_pre_hook
    with hook(lambda module, args: lengths.append(args[0].shape[:2])):
        quick = rjax.trace(llama, inputs, **options)
    # From position 3 on; and from position 5, where the shortest text ends.
    assert {length for count, length in lengths if count > 3} == {LENGTH, LENGTH - 3, LENGTH - 5}
    monkeypatch.setattr("rjax.sites.pytorch.shortcuts.Shortcuts._holds", lambda *_: False)
    assert_allclose(figures(quick), figures(rjax.trace(llama, inputs, **options)), atol=1e-4)


def test_logits_are_computed_only_where_y_is_read(llama):
    shapes = []
    with llama.lm_head.register_forward_hook(lambda _, args, logits: shapes.append(logits.shape)):
        rjax.trace(llama, texts(60)[0], y_at="last", k=2)
    assert {shape[1] for shape in shapes if shape[0] > 3} == {1}


def test_a_decoder_has_its_own_positions_and_mask():
    sizes = {"d_kv": 8, "d_ff": 40, "decoder_start_token_id": 0}
    model, given = tiny("t5", "ForSeq2SeqLM", **sizes), texts(24, 5, "right")[0]
    decoder = texts(24, 8, "right")[0]
    given |= {f"decoder_{name}": array for name, array in decoder.items()}
    found = rjax.trace(model, given, at="last", k=2).layers
    for side, mask in {"encoder": "attention_mask", "decoder": "decoder_attention_mask"}.items():
        for sequence, position, _ in found[f"{side}.block.1"].highest[0]:
            assert position == given[mask][sequence].sum() - 1
    assert found[list(found)[-1]].used == pytest.approx(1, abs=1e-4)


def test_flax_models_take_positions_too():
    model = rjax.models.Transformer(3, 6, width=8, depth=2, rngs=nnx.Rngs(0))
    a, b = np.random.default_rng(0).integers(3, size=(2, 20, 6))
    name, y = "blocks.0.resid_post", lambda logits: logits[..., :1]
    found = rjax.contrast(model, a, b, layers=name, y=y, at=2)[name]
    donor = rjax.models.capture(model, b, layers=[name])[name]
    swapped = rjax.models.patch(model, a, replace={name: lambda h: h.at[:, 2].set(donor[:, 2])})
    old, new, swapped = (np.asarray(each[:, -1, 0]) for each in (model(a), model(b), swapped))
    right = np.sum(np.sign(new - old) * (swapped - old)) / np.abs(new - old).sum()
    assert found.swapped == pytest.approx(right, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": 7}, "at picks none of the 7 real positions of sequence 2"),
        ({"at": "each"}, "line up, but they have 6 to 9"),
        ({"at": [1, 2]}, "a number for each of 12 sequences"),
        ({"at": np.ones((12, 4), bool)}, r"the shape of the layer's positions, \(12, 9\)"),
        ({"at": 0.5}, "at must be 'all', 'first'"),
        ({"at": {}}, "empty dict"),
        ({"y_at": "each"}, "y_at must be"),
    ],
)
def test_bad_positions_are_named(llama, options, message):
    with pytest.raises(ValueError, match=message):
        rjax.trace(llama, RIGHT[0], **options)


@given(st.integers(0, 999))
def test_spans_pair_by_their_ends_and_an_edit_touches_nothing_else(seed):
    rng = np.random.default_rng(seed)
    chosen, partners = rng.random((6, 7)) < 0.4, rng.permutation(6)
    chosen[np.arange(6), rng.integers(7, size=6)] = True
    window = Grid(np.ones((6, 7), bool)).at(chosen).window(np.arange(6), trimmed=True)
    rows = np.arange(42.0).reshape(6, 7, 1)
    donors = window.picked(rows).reshape(-1, 1)[window.sources(partners)]
    swapped = window.put(donors, rows)
    assert_array_equal(swapped[~chosen], rows[~chosen])
    for base, donor in enumerate(partners):
        got, theirs = swapped[base, chosen[base]], rows[donor, chosen[donor]]
        assert got[-1] == theirs[-1]
        assert len(got) == 1 or got[0] == theirs[0]
