"""The command gives the model the tokens that were meant, and reads the answers that were."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import rjax
from rjax.cli.main import app
from rjax.sites.inputs import alignment

torch = pytest.importorskip("torch")
import transformers  # noqa: E402
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors  # noqa: E402

from tests.sites.by_hand import tiny  # noqa: E402

# Each character is a token, so that every blank counts.
SIGNS = ["<pad>", "<s>", "</s>", "<unk>", *" \n:?abcdefghijklmnopqrstuvwxyz"]
WORDS = ["".join(word) for word in np.random.default_rng(0).choice(SIGNS[8:], (72, 3)).tolist()]
TEXTS, OTHERS = ([f"a {word} is" for word in part] for part in (WORDS[:24], WORDS[24:48]))
CHAT = "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ '\n' }}{% endfor %}"
CHAT += "{% if add_generation_prompt %}a:{{ '\n' }}{% endif %}"


def ids(text):
    return [1, *map(SIGNS.index, text)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("rjax.report.trace_page.image", lambda *_, **__: "")
    signs = Tokenizer(models.WordLevel({sign: i for i, sign in enumerate(SIGNS)}, "<unk>"))
    signs.pre_tokenizer, signs.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    signs.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A </s>:1 $B:1", [("<s>", 1), ("</s>", 2)]
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": CHAT}
    special |= {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=signs, truncation_side="left", **special
    )

    def run(columns, *options, model=None, fails=False):
        folder = model if isinstance(model, str) else tmp_path / "model"
        for part in () if isinstance(model, str) else (tokenizer, model or tiny("llama")):
            part.save_pretrained(folder)
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        (file := tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
        given = ["trace", str(folder), str(file), "--out", str(tmp_path / "out"), "--k", "2"]
        result = CliRunner().invoke(app, [*given, *options])
        assert result.exit_code == fails, (result.output, result.exception)
        return result.output if fails else json.loads((tmp_path / "out/trace.json").read_bytes())

    return run


def example(found):
    return "".join(found["settings"]["example"])


def test_blanks_stay_and_a_start_token_is_not_doubled(run, tmp_path):
    assert example(run({"text": [f"<s> {text}\n" for text in TEXTS]})) == f"<s> {TEXTS[0]}\n"
    assert "as the model got it" in (tmp_path / "out/report.html").read_text("utf-8")


def test_a_list_of_words_is_a_text_and_a_text_that_looks_like_one_stays(run):
    assert example(run({"text": [text.split() for text in TEXTS]})) == f"<s>{TEXTS[0]}"
    assert (
        run({"text": [json.dumps([word]) for word in WORDS]})["settings"]["example"][3]
        == WORDS[0][0]
    )


def test_a_cut_keeps_the_end_that_the_page_says(run):
    first, last = (run({"text": TEXTS}, "--length", "7", *more) for more in ((), ("--y", "b-c")))
    assert (example(first), example(last)) == (f"<s>{TEXTS[0][:6]}", f"<s>{TEXTS[0][-6:]}")
    assert "their first 7" in first["warnings"][0]
    assert "their last 7" in " ".join(last["warnings"])


def test_chats_get_the_models_template(run):
    messages = [[{"role": "user", "content": text}] for text in TEXTS]
    asked, implied = run({"text": TEXTS}, "--chat"), run({"text": messages})
    assert example(asked) == example(implied) == f"<s>u:{TEXTS[0]}\na:\n"
    assert asked["layers"] == implied["layers"]


def test_pairs_get_their_token_types(run):
    model = tiny("bert", "ForSequenceClassification")
    found = run(
        {"p": TEXTS, "q": OTHERS}, "--text", "p", "--text", "q", "--at", "first", model=model
    )
    assert example(found) == f"<s>{TEXTS[0]}</s>{OTHERS[0]}"
    seen = np.array([[*ids(p), 2, *ids(q)[1:]] for p, q in zip(TEXTS, OTHERS, strict=True)])
    inputs = {"input_ids": seen, "token_type_ids": np.tile(np.arange(18) > 8, (24, 1)) * 1}
    right = rjax.trace(model, inputs, at="first", k=2, groups=np.arange(24)).layers.values()
    assert found["layers"][0]["tau"] == pytest.approx(
        next(iter(right)).causal.tau.tolist(), rel=1e-3
    )


def test_a_pad_token_that_is_picked_is_in_no_text(run):
    model = tiny("gpt2", "ForSequenceClassification", pad_token_id=None)
    found = run(
        {"text": [f"{text[n % 2 :]}</s>" for n, text in enumerate(TEXTS)]},
        "--at",
        "last",
        model=model,
    )
    assert found["layers"][-1]["used"] == pytest.approx(1, abs=1e-4)


def chance(model, prompt, answer, donor=None):
    """Return an answer's log-probability by a plain hook, with an MLP's rows from a `donor`."""
    tokens, seen = ids(prompt + answer), []

    def hook(module, args, value):
        seen.append(value[:, : len(ids(prompt))].clone())
        return value if donor is None else torch.cat([donor, value[:, donor.shape[1] :]], 1)

    with torch.no_grad(), model.model.layers[0].mlp.register_forward_hook(hook):
        chances = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return sum(
        chances[at - 1, tokens[at]].item() for at in range(len(ids(prompt)), len(tokens))
    ), seen[0]


@pytest.mark.parametrize("has_rival", [False, True])
@pytest.mark.parametrize("longer", ["", "xy"])
def test_answers_and_counterfactuals_of_any_length_against_plain_hooks(run, has_rival, longer):
    model, others = tiny("llama"), [text.replace(" is", f"{longer} is") for text in OTHERS]
    answers = [word[: 1 + n % 3] for n, word in enumerate(WORDS[48:])]
    options = ("--y", "answer-zz") if has_rival else ("--answer", "answer")
    columns = {"text": TEXTS, "other": others, "answer": answers}
    found = run(columns, *options, "--against", "other", "--layers", "0.mlp")
    moved = whole = 0
    for text, other, answer in zip(TEXTS, others, answers, strict=True):
        spellings = [
            [space + word for word in (answer, "zz")[: 1 + has_rival]] for space in (" ", "")
        ]
        words = max(spellings, key=lambda ws: sum(np.exp(chance(model, text, w)[0]) for w in ws))

        def y(prompt, donor=None, words=words):
            return np.dot(
                [chance(model, prompt, w, donor)[0] for w in words], (1, -1)[: len(words)]
            )

        places = alignment(np.array(ids(text)), np.array(ids(other))) if longer else slice(None)
        change, donor = y(other) - y(text), chance(model, other, "")[1][:, places]
        moved, whole = moved + np.sign(change) * (y(text, donor) - y(text)), whole + abs(change)
    (swapped,) = (row["swapped"] for row in found["against"] if row["name"].endswith("mlp"))
    assert swapped == pytest.approx(moved / whole, abs=1e-3)
    assert found["settings"]["texts"]["aligned"] == 24 * bool(longer)
    assert found["settings"]["answers"]["given"] < 0.2


def test_alignment_keeps_the_shared_ends():
    def places(first, second):
        found = alignment(np.array(list(first)), np.array(list(second)))
        return None if found is None else found.tolist()

    assert places("abXcd", "abYZWcd") == [0, 1, 4, 5, 6]
    assert places("abXYZcd", "abWcd") == [0, 1, 2, 2, 2, 3, 4]
    assert places("abXcd", "abcd") == [0, 1, 1, 2, 3]
    assert places("abc", "xy") is None


def test_the_answers_that_the_model_gives_are_counted(run):
    model = tiny("llama")
    model.lm_head.weight.data[[0, 1, 2, 3, 4, 5, *range(len(SIGNS), 50)]] = 0
    top = model(torch.tensor(list(map(ids, TEXTS)))).logits[:, -1].argmax(1).tolist()
    answers = [SIGNS[token] if n % 4 else "?:" for n, token in enumerate(top)]
    found = run({"text": TEXTS, "a": answers}, "--answer", "a", model=model)
    assert found["settings"]["answers"]["given"] == 0.75
    assert "does not know '7'" in run({"text": TEXTS}, "--y", "7-b", fails=True)
    assert "is it 'answer'" in run({"text": TEXTS, "answer": answers}, "--y", "answr-b", fails=True)


def test_two_answers_are_split_where_they_can_be(run):
    columns = {"text": TEXTS, "right-one": WORDS[:24], "b": WORDS[24:48]}
    assert (
        run(columns, "--y", "right-one-b")["layers"] == run(columns, "--y", "right-one,b")["layers"]
    )


def test_t5_answers_with_several_tokens(run):
    model = tiny("t5", "ForSeq2SeqLM", d_kv=8, d_ff=40, decoder_start_token_id=0)
    found = run(
        {"text": TEXTS, "other": OTHERS}, "--y", "yes-no", "--against", "other", model=model
    )
    ranked = {row["name"]: row["swapped"] for row in found["against"]}
    assert ranked["encoder.block.2"] == pytest.approx(1, abs=1e-3)


def test_a_list_is_a_variable_for_each_word_or_token(run):
    texts = [f"{WORDS[n]} {WORDS[n + 1][:2]}" for n in range(60)]
    by_word = [[n % 2, "NA" if n % 3 else 1] for n in range(60)]
    by_token = [[None, *[a] * 3, None, *[b] * 2] for a, b in by_word]
    words, tokens = (
        run({"text": texts, "v": each}, "--variable", "v") for each in (by_word, by_token)
    )
    assert words["layers"] == tokens["layers"]
    assert words["settings"]["columns"]["v"].startswith(
        "for each word, 2 categories (0, 1); 40 missing"
    )
    wrong = {"text": texts, "v": [[0, 1, 1], *by_word[1:]]}
    assert "line 1, v has 3 entries, but the text has 2 words" in run(
        wrong, "--variable", "v", fails=True
    )


def test_a_kill_while_drawing_loses_no_pass(run, monkeypatch):
    columns, lines = {"text": TEXTS, "other": OTHERS}, []
    with monkeypatch.context() as patch:
        patch.setattr("rjax.report.page.to_html", lambda _: 1 / 0)
        run(columns, "--against", "other", fails=True)
    monkeypatch.setattr("rjax.cli.terminal._printable", lambda line: lines.append(line) or line)
    assert run(columns, "--against", "other")["against"]
    assert lines[1:3] == ["Solving the routings", "Drawing the report"]


def test_an_adapter_is_merged_into_its_base(run, tmp_path):
    peft = pytest.importorskip("peft")
    plain = run({"text": TEXTS})
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    adapted = peft.get_peft_model(
        base, peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    )
    adapted.save_pretrained(tmp_path / "adapter")
    found = run({"text": TEXTS}, model=str(tmp_path / "adapter"))
    right = run({"text": TEXTS}, model=adapted.merge_and_unload())
    assert found["layers"][0]["tau"] == pytest.approx(right["layers"][0]["tau"], rel=1e-3)
    assert found["layers"][0]["tau"] != pytest.approx(plain["layers"][0]["tau"], rel=1e-3)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"model_type": "of_tomorrow"}, "newer than Transformers"),
        ({"vocab_size": 70}, "weights of other sizes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantised"),
        ({}, "cut short or damaged"),
    ],
)
def test_a_model_that_does_not_load_gets_one_line(run, tmp_path, edit, message):
    run({"text": TEXTS[:2]}, fails=True)
    config, weights = (tmp_path / "model" / name for name in ("config.json", "model.safetensors"))
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    weights.write_bytes(weights.read_bytes()[: None if edit else -99])
    assert (
        message in run({"text": TEXTS}, model=str(tmp_path / "model"), fails=True).splitlines()[-1]
    )
