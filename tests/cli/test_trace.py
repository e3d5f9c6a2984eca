import csv
import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rjax
from rjax.cli.main import app
from rjax.io.pretrained import load_pretrained
from rjax.io.texts import example_at
from tests.causal.test_trace import figures

torch = pytest.importorskip("torch")
tiny_models = pytest.importorskip("tests.tiny_models")

ROWS = list(tiny_models.texts(60))


@pytest.fixture
def run(tmp_path, monkeypatch):
    for drawing in ("image", "inline"):
        monkeypatch.setattr(f"rjax.report.trace_page.{drawing}", lambda *_, **__: "")

    def run(kind, *arguments, rows=ROWS, header=(), fails=False):
        with (file := tmp_path / "texts.csv").open("w", newline="") as table:
            csv.writer(table).writerows([("text", "mood", "other", *header), *rows])
        is_tiny = kind in tiny_models.KINDS | tiny_models.OTHERS
        model = tiny_models.saved(kind, tmp_path / kind) if is_tiny else kind
        out = tmp_path / "out"
        result = CliRunner().invoke(app, ["trace", model, str(file), "--out", str(out), *arguments])
        assert result.exit_code == fails, (result.output, result.exception)
        assert not fails or isinstance(result.exception, SystemExit), result.exception
        return result.output if fails else json.loads((out / "trace.json").read_bytes())

    return run


def test_the_example_files_are_found_by_name(tmp_path):
    model = tiny_models.saved("GPT2LMHeadModel", tmp_path / "model")
    command = ["trace", model, "--out", str(tmp_path / "out"), "--layers", "h.0"]
    result = CliRunner().invoke(app, [*command, "example:review"])
    assert result.exit_code == 1
    assert "agreement, indirect, reviews" in " ".join(result.output.split())
    assert example_at("reviews").read_text().startswith("text,mood\n")


@pytest.mark.parametrize("kind", tiny_models.KINDS)
def test_each_architecture_by_default_and_its_heads_against_real_swaps(kind, run):
    found = run(kind, "--variable", "MOOD", "--against", "other", "--control")
    assert [layer["name"][-2:] for layer in found["layers"]] == [".0", ".1"]
    assert len(found["control"]["layers"]) == 2
    assert found["control"]["layers"][0]["tau"] != found["layers"][0]["tau"]
    for layer in found["layers"]:
        assert layer["tau"][0] > 0
        mood = layer["variables"]["MOOD"]
        assert mood["used"] < min(mood["intervals"]["used"][1], 2 * layer["used"])
    ranked = {own["name"]: own["swapped"] for own in found["against"]}
    assert sum(".heads." in name for name in ranked) == 4
    # All of the change passes through each block.
    assert_allclose([ranked[layer["name"]] for layer in found["layers"]], 1, atol=1e-3)


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "BertForSequenceClassification"])
def test_padding_on_either_side_changes_nothing(kind):
    model, rng = tiny_models.tiny(kind), np.random.default_rng(0)
    ids, real = rng.integers(2, 40, (40, 8)), np.arange(8) < rng.integers(3, 9, (40, 1))
    right = {"input_ids": np.where(real, ids, 0), "attention_mask": real}
    wider = {name: np.pad(own, ((0, 0), (0, 3))) for name, own in right.items()}
    left = {
        n: np.array(
            [np.roll(row, (~m).sum()) for row, m in zip(own, wider["attention_mask"], strict=True)]
        )
        for n, own in wider.items()
    }
    left["input_ids"] = np.where(left["attention_mask"], left["input_ids"], 7)
    for at in ("all", "last"):
        found = [rjax.trace(model, inputs, at=at, layers="0") for inputs in (right, left)]
        assert_allclose(*map(figures, found), atol=1e-4)
        assert_allclose(*(next(iter(t.layers.values())).causal.tau for t in found), atol=1e-4)


def test_a_heads_part_is_what_enters_the_projection():
    model, tokens = tiny_models.tiny("GPT2LMHeadModel"), np.arange(12).reshape(2, 6)
    names = [f"transformer.h.1.attn.heads.{head}" for head in (0, 1)]
    *heads, (whole, _) = rjax.models.capture(model, tokens, layers=[*names, names[0][:-8]]).values()
    assert torch.allclose(model.transformer.h[1].attn.c_proj(torch.cat(heads, -1)), whole)
    cut = rjax.models.patch(model, tokens, replace={names[1]: 0}).logits
    model.transformer.h[1].attn.c_proj.weight.data[8:] = 0
    assert torch.allclose(cut, model.eval()(torch.tensor(tokens)).logits, atol=1e-6)


def test_a_loud_first_token_is_left_out():
    model, tokens = (
        tiny_models.tiny("GPT2LMHeadModel"),
        np.random.default_rng(0).integers(40, size=(40, 8)),
    )
    assert not rjax.trace(model, tokens).settings["loud_start"]
    model.transformer.wpe.weight.data[0, 3] = 3000
    found = rjax.trace(model, tokens)
    assert found.settings["rows"]["fitted"] == 20 * 7
    assert "first token" in found.advice()[0]
    assert found.layers["transformer.h.0"].observed.h.effective_dimension > 10
    opens_with_words = np.arange(8) < np.r_[1, 1, [8] * 38][:, None]
    found = rjax.trace(model, {"input_ids": tokens, "attention_mask": opens_with_words})
    assert found.settings["loud_start"]
    assert found.layers["transformer.h.0"].observed.h.effective_dimension > 10


@pytest.mark.parametrize(
    ("kind", "arguments", "names", "modes"),
    [
        ("BertForSequenceClassification", ["--y", "yes-NO", "--at", "first"], 2, 1),
        ("GPT2LMHeadModel", ["--y", "good-bad", "--layers", "*.mlp"], 2, 1),
        ("GPT2LMHeadModel", ["--y", "mood,w3", "--at", "last", "--layers", "heads.*"], 4, 1),
        ("LlamaForCausalLM", ["--y", "entropy", "--layers", "layers.1"], 1, 1),
        ("LlamaForCausalLM", ["--y", "model.norm", "--layers", "layers.0"], 1, 8),
    ],
)
def test_other_outputs_and_layers(kind, arguments, names, modes, run):
    found = run(kind, *arguments)["layers"]
    assert len(found) == names
    assert np.count_nonzero(found[-1]["observed"]["tau"]) == modes


def test_cut_and_repeated_texts_are_counted_and_a_budget_is_kept(run, tmp_path):
    plain = run("GPT2LMHeadModel")
    assert run("GPT2LMHeadModel", rows=ROWS * 3)["layers"] == plain["layers"]
    found = run("GPT2LMHeadModel", rows=[*ROWS, ROWS[0], ("w1 " * 30, "bad", "")])
    assert found["settings"]["texts"] == {"cut": 1, "repeated": 1, "blank": 0, "beyond_tokens": 0}
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "first 16 tokens, which --length sets: 1." in page
    assert 190 < run("GPT2LMHeadModel", "--tokens", "200")["settings"]["tokens"] <= 200


@pytest.mark.parametrize(
    ("arguments", "rows", "message"),
    [
        (["--variable", "tone"], ROWS, "no column 'tone'; its columns are 'text', 'mood', 'other'"),
        (
            ["--against", "other"],
            [(*r[:2], "w1") for r in ROWS if "w1 " not in r[0] + " "],
            "share no start or end",
        ),
        (["--y", "good-"], ROWS, "must be A-B"),
        (["--layers", "blocks.*"], ROWS, "transformer.h.*.mlp"),
        (["--at", "each"], ROWS, "--at each needs texts that line up, but lines 2 and"),
        (["--at", "9"], ROWS, "--at 9 is beyond the 4 tokens of the text in line"),
        (["--at", "other"], ROWS, "which is not in the text"),
        (["--y-at", "middle"], ROWS, "--y-at takes all, first, last, a number, or a column"),
        (["--device", "cuda:99"], ROWS, "--device cuda:99 cannot be used"),
        (["--revision", "v2"], ROWS, "is a folder"),
        (["--tokens", "9"], ROWS, "--length cuts each"),
        (["--length", "99"], ROWS, "takes 16 tokens"),
        ([], ROWS[:3] * 9, "takes 8 different texts"),
    ],
)
def test_bad_input_is_named(arguments, rows, message, run):
    assert message in run("GPT2LMHeadModel", *arguments, rows=rows, fails=True)


def test_a_model_that_cannot_be_loaded_says_what_to_do(run, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "check the spelling" in run("no-such/model", fails=True)
    (folder := tmp_path / "own").mkdir()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert "needs code of its own" in run(str(folder), fails=True)
    assert not (tmp_path / "ran").exists()
    tiny_models.saved("GPT2LMHeadModel", folder)
    tiny_models.tiny("GPT2LMHeadModel").transformer.save_pretrained(folder)
    assert "not a causal, masked or classifier" in run(str(folder), fails=True)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[hf]"' in run(str(folder), fails=True)


@pytest.mark.parametrize("at", ["all", "last"])
def test_with_a_y_for_each_text_the_last_block_still_has_the_whole_effect(at):
    model, rng = tiny_models.tiny("GPT2LMHeadModel"), np.random.default_rng(0)
    ids, real = rng.integers(2, 40, (60, 8)), np.arange(8) < rng.integers(3, 9, (60, 1))
    own = rng.integers(2, 40, 60)

    def y(output, rows):
        return output.logits[np.arange(len(rows)), :, own[rows]] + torch.tensor(own[rows, None])

    found = rjax.trace(model, {"input_ids": ids, "attention_mask": real}, y=y, at=at, layers="h.1")
    assert_allclose([layer.used for layer in found.layers.values()], 1, atol=1e-3)


def test_no_kernels_are_taken_from_the_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    folder = tiny_models.saved("GPT2LMHeadModel", tmp_path)
    assert not load_pretrained(folder).model.use_kernels


def test_a_classifiers_gradients_are_exact_unless_fewer_are_asked_for(run):
    kind = "BertForSequenceClassification"
    exact = run(kind, "--at", "first")["layers"][-1]
    assert not any(exact["noise"])
    rough = run(kind, "--at", "first", "--cotangents", "1")["layers"][-1]
    assert 0 < abs(rough["tau"][0] - exact["tau"][0]) < 3 * rough["noise"][0]
    assert any("Raise --cotangents" in warning for warning in rough["warnings"])


def ids_of(texts):
    ids = [[tiny_models.WORDS.index(word) for word in text.split()] for text in texts]
    real = np.arange(max(map(len, ids))) < np.array(list(map(len, ids)))[:, None]
    table = np.zeros(real.shape, int)
    table[real] = np.concatenate(ids)
    return {"input_ids": table, "attention_mask": real * 1}


def test_positions_by_a_column_a_number_and_a_word_read_the_answer_at_the_end(run):
    rows = [(f"w1 w2 {text}", mood, f"w1 w2 {other}") for text, mood, other in dict.fromkeys(ROWS)]
    options = "--y", "w3-w4", "--against", "other", "--layers", "h.0"
    found = run("GPT2LMHeadModel", *options, "--at", "mood", "--at", "-2", "--at", "all", rows=rows)
    texts, _, others = zip(*rows, strict=True)
    right = rjax.contrast(
        tiny_models.tiny("GPT2LMHeadModel"),
        ids_of(texts),
        ids_of(others),
        layers="h.0",
        y=lambda output: output.logits[..., 7] - output.logits[..., 8],
        at={"mood": 2, "-2": -2, "all": "all"},
        y_at="last",
    )
    ranked = {row["name"]: row["estimate"] for row in found["against"]}
    assert ranked == pytest.approx({name: each.estimate for name, each in right.items()}, abs=1e-4)


def test_a_masked_model_answers_at_its_mask(run):
    plain = [row for row in ROWS if "w35" not in row[0]]
    rows = [(f"w1 w35 {text}", mood, f"w1 w35 {other}") for text, mood, other in plain]
    found = run("RobertaForMaskedLM", "--y", "good-bad", "--at", "mask", "--at", "mood", rows=rows)
    used = {layer["name"].split(".")[-1]: layer["used"] for layer in found["layers"]}
    assert_allclose([used["1@mask"], used["1@mood"]], [1, 0], atol=1e-4)
    assert found["settings"]["y_at"] == "w35"


def test_each_position_of_texts_that_line_up(run):
    rows = [(" ".join(text.split()[:3]), mood, "") for text, mood, _ in ROWS]
    found = run("GPT2LMHeadModel", "--at", "each", "--layers", "h.1", rows=rows)["layers"]
    assert [layer["name"] for layer in found] == [f"transformer.h.1@{i}" for i in range(3)]
    assert_allclose([layer["used"] for layer in found], [0, 0, 1], atol=1e-4)


def test_an_embedder_is_pooled_as_its_files_say(run, tmp_path):
    mean = run("BertModel", "--at", "first")
    assert mean["settings"]["y"] == "the embedding (mean)"
    assert mean["layers"][-1]["used"] < 0.5
    steps = [{"type": f"sentence_transformers.models.{n}", "path": n} for n in ("Pooling",)]
    (tmp_path / "BertModel/modules.json").write_text(json.dumps(steps))
    (tmp_path / "BertModel/Pooling").mkdir()
    (tmp_path / "BertModel/Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    assert run("BertModel", "--at", "first")["layers"][-1]["used"] == pytest.approx(1, abs=1e-4)


def test_t5_is_read_at_the_first_word_of_its_answer(run):
    found = run("T5ForConditionalGeneration", "--y", "good-bad", "--against", "other")
    ranked = {row["name"]: row["swapped"] for row in found["against"]}
    assert len(found["layers"]) == 4
    assert_allclose([ranked["encoder.block.1"], ranked["decoder.block.1"]], 1, atol=1e-3)


def test_half_precision_gives_nearly_the_same(run):
    options = "LlamaForCausalLM", "--device", "cpu", "--variable", "mood", "--dtype"
    full, half = run(*options, "float32"), run(*options, "bfloat16")
    assert half["settings"]["dtype"] == "bfloat16"
    assert_allclose(*([layer["tau"] for layer in each["layers"]] for each in (half, full)), 0.05)


def test_a_variable_with_a_column_of_counterfactuals_is_measured(run, tmp_path):
    found = run(
        "GPT2LMHeadModel", "--against", "Mood = other", "--against", "other", "--at", "last"
    )
    assert found["against"]
    for layer in found["layers"]:
        assert layer["variables"]["Mood"]["basis"] == "counterfactuals"
        assert layer["variables"]["Mood"]["verdict"] == "used"
    assert "measured, with counterfactuals" in (tmp_path / "out/report.html").read_text("utf-8")
    twice = "--against", "mood=other", "--against", "mood=text"
    assert "given twice for mood" in run("GPT2LMHeadModel", *twice, fails=True)


def test_a_circuit_reads_each_variables_values_in_the_counterfactuals(run, tmp_path):
    rows = [(*row, "BAD" if row[1] == "good" else "GOOD") for row in ROWS]
    rows[0] = (*rows[0][:2], f"{rows[0][2]} w1 {rows[0][2]}", rows[0][3])
    options = "--against", "other", "--variable", "mood", "--circuit", "--y", "good w3,bad"
    message = run("LlamaForCausalLM", *options, fails=True)
    assert "has no column 'other_mood'" in message
    assert "--circuit needs --against" in run("LlamaForCausalLM", "--circuit", fails=True)
    found = run("LlamaForCausalLM", *options, rows=rows, header=["Other_Mood"])
    circuit, (whole, mood) = found["circuit"], found["maps"]
    assert (circuit["all_edges"], sum(circuit["pairs"])) == (46, len(ROWS) - 1)
    assert "1 pairs differ in length" in " ".join(found["warnings"])
    assert_allclose(circuit["input_share"], 1, atol=0.15)
    from_input = [edge for edge in circuit["edges"] if edge["source"] == "input"]
    assert_allclose([edge["carries"]["mood"] for edge in from_input[:3]], 1, atol=1e-3)
    assert (mood["variable"], mood["basis"]) == ("mood", "the counterfactuals")
    # The rest passes through the answer's own first token, which is no part of the text.
    swapped = {each["name"]: each["swapped"] for each in found["against"]}
    assert_allclose(sum(whole["shares"][-1]), swapped["model.layers.1"], atol=0.2)
