"""Circuits and maps of a Flax transformer whose paths are planted."""

import json

import numpy as np
import pytest
from flax import nnx
from matplotlib import pyplot
from numpy.testing import assert_allclose

import rjax
from tests.browser import opened
from tests.causal import planted_circuit
from tests.causal.planted_circuit import A_PATH, B_PATH, COUNT, HEAD, sample, y

model = pytest.fixture(planted_circuit.model, scope="module")
(TOKENS, OLD), (OTHERS, NEW) = sample(0), sample(1)


def paired(*names):
    return {name: (OLD[name], NEW[name]) for name in names}


@pytest.fixture(scope="module")
def found(model):
    return rjax.circuit(
        model, TOKENS, OTHERS, y=y, variables=paired("a", "b", "random"), tolerance=0.05, routed=2
    )


def test_it_recovers_the_planted_circuit(found):
    assert {(edge.source, edge.target) for edge in found.kept} == {*A_PATH, *B_PATH}
    assert len(found.edges) == 6 + 3 + 6 * 4 + 6 + 7
    scores = [abs(edge.score) for edge in found.edges]
    assert scores == sorted(scores, reverse=True)
    assert_allclose([found.faithfulness[5], found.input_share, found.misfit], [1, 1, 0], atol=0.03)
    assert abs(found.random[5]) < 0.05
    assert [edge.routing is not None for edge in found.kept] == [True] * 2 + [False] * 3
    first, last = found.edges[A_PATH[0]], found.edges[A_PATH[2]]
    assert_allclose(
        [first.positions["0"], last.positions["2"]], [first.score, last.score], rtol=1e-2
    )
    assert {example.position for example in first.examples} == {0}


def test_an_edge_carries_its_variable_and_neither_a_random_one_nor_one_held_nonlinearly(found):
    for names in A_PATH:
        edge = found.edges[names]
        assert_allclose([*edge.carries.values(), edge.rest], [1, 0, 0, 0], atol=0.02)
    for names in B_PATH:
        edge = found.edges[names]
        assert edge.rest > 0.85
        assert all(abs(share) < 0.15 for share in edge.carries.values())
    assert not found.alike


def test_shares_agree_with_counterfactuals_that_change_one_variable(model):
    """Here head 1.0 reads both variables."""
    model = nnx.clone(model)
    value = model.blocks[1].attention.value.kernel
    value[...] = value[...].at[0, 0].set(1.5)
    found = rjax.circuit(model, TOKENS, OTHERS, y=y, variables=paired("a", "square"), routed=0)
    sign = np.sign(y(model(OTHERS)) - y(model(TOKENS)))

    def moved(tokens):
        states = (
            rjax.models.capture(model, each, layers=[HEAD.format(1, 0)])
            for each in (tokens, TOKENS)
        )
        return sign @ np.subtract(*(state[HEAD.format(1, 0)][:, -1, 0] for state in states))

    share = found.edges[B_PATH[1]].carries["a"]
    assert 0.2 < share < 0.8
    assert (
        share.low
        < moved(np.where([True, False, False], OTHERS, TOKENS)) / moved(OTHERS)
        < share.high
    )


def test_variables_that_change_together_or_never_are_named(model):
    twin = tuple(np.array(["x", "y"])[each] for each in paired("a")["a"])
    variables = paired("a", "square") | {"twin": twin, "still": (OLD["b"], OLD["b"])}
    found = rjax.circuit(model, TOKENS, OTHERS, y=y, variables=variables, routed=0)
    assert found.alike == (("a", "twin"),)
    assert_allclose(list(found.edges[A_PATH[0]].carries.values()), [0.5, 0, 0.5, 0], atol=0.01)
    assert "'a', 'twin' change together" in " ".join(found.advice())
    assert "'still' changes in no pair" in " ".join(found.advice())


def test_it_is_printed_plotted_saved_and_a_table(found, tmp_path):
    rjax.save(tmp_path / "circuit", found)
    assert rjax.load(tmp_path / "circuit").kept.table() == found.kept.table()
    assert sum(row["kept"] for row in found.table()) == 5
    assert "blocks.1.mlp → output" in repr(found)
    figure = rjax.plot(found)
    assert len(figure.axes[0].patches) == 5
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variables": {"a": OLD["a"]}}, "must be a pair"),
        ({"variables": {"a": (OLD["a"], NEW["a"][:5])}}, "and in against int64 of shape"),
        ({"routed": [("output", "input")]}, "is no edge"),
        ({"tolerance": 1.5}, "tolerance must be a share"),
        ({"against": TOKENS}, "y is the same"),
        ({"groups": np.zeros(COUNT, int)}, "groups"),
        ({"y": "blocks.0"}, "y cannot be a layer"),
        ({"model": rjax.models.GRU(8, rngs=nnx.Rngs(0))}, "there is no circuit for GRU"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        rjax.circuit(**{"model": model, "inputs": TOKENS, "against": OTHERS, "y": y} | options)


LAYERS = {"layers": ["blocks.0.resid_pre", "blocks.1.resid_post"], "y": y, "k": 1}
MARKUP = "</text><script>alert(1)</script>$"


@pytest.fixture(scope="module")
def traced(model):
    variables = {MARKUP: OLD["a"], "square": OLD["square"], "random": OLD["random"]}
    options = {"variables": variables, "in_against": {MARKUP: NEW["a"], "square": NEW["square"]}}
    return rjax.trace(model, TOKENS, against=OTHERS, circuit=True, **options, **LAYERS)


def test_a_map_shows_each_variable_move_from_its_token_to_the_last(traced):
    whole, a, square, random = traced.maps.values()
    assert (a.basis, random.basis) == ("the counterfactuals", "unrelated inputs")
    assert_allclose(whole.shares.sum(1), 1, atol=0.03)
    assert_allclose(a.shares + square.shares, whole.shares, atol=0.02)
    assert (a.shares.argmax(1).tolist(), square.shares.argmax(1).tolist()) == ([0, 2], [1, 2])
    assert np.abs(random.shares).max() < 0.06
    checked = ~np.isnan(a.swapped)
    assert_allclose(a.swapped[checked], a.shares[checked], atol=0.03)
    assert checked.sum() == 2


def test_maps_from_a_variables_own_counterfactuals_and_from_swaps(model):
    options = {"variables": {"a": OLD["a"]}, "against": {"a": TOKENS ^ [1, 0, 0]}} | LAYERS
    assert_allclose(
        rjax.trace(model, TOKENS, **options).maps["a"].shares, [[1, 0, 0], [0, 0, 1]], atol=0.05
    )
    swapped = rjax.trace(model, TOKENS, at="each", **options)
    assert swapped.maps["a"].basis == "swaps"
    assert (
        swapped.maps["a"].shares[1, 2] == swapped.layers["blocks.1.resid_post@2"].effects.used["a"]
    )


def test_the_page_answers_first_and_lets_edges_cells_and_examples_be_chosen(traced, tmp_path):
    words = [[f" w{token}" for token in row] for row in TOKENS]
    traced.write(tmp_path, tokens=[[MARKUP, *row[1:], *[" more"] * 40] for row in words])
    stored = json.loads((tmp_path / "trace.json").read_bytes())
    top = traced.circuit.edges[0]
    assert stored["circuit"]["edges"][0]["carries"] == top.carries
    assert stored["maps"][1]["shares"] == traced.maps[MARKUP].shares.tolist()
    with opened(tmp_path / "report.html") as page:
        first, _, third, last = page.locator(".headline p").all_inner_texts()
        used = max(layer.effects.used[MARKUP] for layer in traced.layers.values())
        assert first.startswith(f"{MARKUP}: used")
        assert f"{used:.3f} ({used.low:.3f} to {used.high:.3f})" in first
        assert "moves from position 0" in first
        assert third.startswith("random: not used")
        assert f"{len(traced.circuit.kept)} of 46 edges" in last
        assert page.locator("h2").all_inner_texts()[:2] == ["Where it passes", "The circuit"]

        page.locator("#map-1 > path").nth(5).click()
        assert (
            f"{traced.maps['square'].shares[1, 2]:.3f}"
            in page.locator("#maps aside").nth(1).inner_text()
        )
        for number, edge in enumerate(traced.circuit.kept):
            (mark := page.locator(f"#edge-{number} > path")).press("Enter")
            assert f"{edge.source} → {edge.target}" in page.inner_text("#circuit aside")
            color = (
                "rgb(0, 114, 178)" if (edge.source, edge.target) in A_PATH else "rgb(213, 94, 0)"
            )
            assert mark.evaluate("path => getComputedStyle(path).stroke") == color
        page.locator("#circuit aside summary").first.click()
        assert page.inner_text("#circuit aside .whole").count(" more") == 40

        with page.expect_download() as saving:
            page.locator(".graph .save").click()
        assert "edge-0" in saving.value.path().read_text()
        assert page.locator(".save").count() == page.locator("figure").count()
        assert page.locator("a[href='trace.json']").count() == 1
        page.locator(".layer:not([open]) > summary").click()
        assert page.locator(".layer[open]").count() == 2

        page.set_viewport_size({"width": 390, "height": 800})
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 20, 20)"
        widths = "all => all.map(each => each.scrollWidth - each.clientWidth)"
        assert max(page.eval_on_selector_all("html, .scroll", widths)) <= 1
        assert all(event.startswith(("file:", "data:", "blob:")) for event in page.events)
