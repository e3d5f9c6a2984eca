"""The command on published models, against what is known of them."""

import csv
import itertools
import json

import pytest
from typer.testing import CliRunner

from rjax.cli.main import app

pytestmark = pytest.mark.slow
pytest.importorskip("torch")


@pytest.fixture
def traced(tmp_path):
    def traced(model, rows, *arguments):
        with (file := tmp_path / "texts.csv").open("w", newline="") as table:
            csv.writer(table).writerows(rows)
        given = ["trace", model, str(file), "--out", str(tmp_path), *arguments]
        result = CliRunner().invoke(app, given)
        assert result.exit_code == 0, (result.output, result.exception)
        return json.loads((tmp_path / "trace.json").read_bytes())

    return traced


def test_distilberts_first_token_holds_the_sentiment_long_before_it_is_used(traced):
    moods = {"good": ["wonderful", "brilliant", "moving", "superb", "charming"]}
    moods["bad"] = ["terrible", "boring", "awful", "dull", "clumsy"]
    nouns = "film", "plot", "cast", "script", "story", "ending"
    rows = [(f"A {word} {noun}.", mood) for mood in moods for word in moods[mood] for noun in nouns]
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    layers = traced(model, [("text", "mood"), *rows], "--at", "first", "--variable", "mood")[
        "layers"
    ]
    assert min(layer["present"] for layer in layers) > 0.7
    assert max(layer["used"] for layer in layers[:4]) < 0.01
    assert min(layers[5]["used"], layers[5]["variables"]["mood"]["used"]) > 0.9


def test_gpt2s_heads_for_indirect_objects(traced):
    form = "When {} and {} went to the store, {} gave a drink to"
    pairs = itertools.permutations(["Mary", "John", "Tom", "Kate"], 2)
    rows = [(form.format(a, b, a), form.format(a, b, b), b, a) for a, b in pairs]
    options = "--y", "answer-repeated", "--at", "last", "--against", "flipped", "--layers", "h.9"
    found = traced(
        "openai-community/gpt2", [("text", "flipped", "answer", "repeated"), *rows], *options
    )
    heads = [own for own in found["against"] if ".heads." in own["name"]]
    top = {".".join(own["name"].split(".")[2::3]) for own in heads[:6]}
    assert {"9.9", "10.7", "8.6"} <= top
    assert all(abs(own["estimate"] - own["swapped"]) < 0.15 for own in heads[:5])


def test_agreement_in_distilgpt2_is_estimated_near_its_real_counterfactuals(traced):
    """It reads low where the number has been combined with the noun, which is not named."""
    nouns = "key author pilot farmer doctor teacher senator officer".split()  # noqa: SIM905
    places = "cabinet table garden window bridge station".split()  # noqa: SIM905
    rows = [
        (*(f"The {noun}{'s' * n} {word} the {place}" for n in (plural, 1 - plural)), plural)
        for noun, place, word, plural in itertools.product(nouns, places, ("near", "by"), (0, 1))
    ]
    rows = [("text", "flipped", "number"), *rows]
    options = "--y", "are-is", "--at", "1", "--at", "last", "--variable", "number"
    estimated, real = (
        [
            layer["variables"]["number"]
            for layer in traced("distilbert/distilgpt2", rows, *more)["layers"]
        ]
        for more in (options, (*options, "--against", "number=flipped"))
    )
    assert max(each["used"] for each in real) > 0.5
    for guess, truth in zip(estimated, real, strict=True):
        assert guess["used"] == pytest.approx(truth["used"], abs=0.15)
        assert {guess["verdict"], truth["verdict"]} != {"used", "not used"}
