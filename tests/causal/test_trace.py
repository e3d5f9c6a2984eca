import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

import rjax
from rjax import causal
from rjax.calculus.cka import cka_map
from tests.browser import opened
from tests.causal import planted
from tests.compare import compilations

X = planted.inputs(1200, 5)
VARIABLES = planted.variables(X)


class Block(linen.Module):
    width: int

    @linen.compact
    def __call__(self, h):
        h = linen.Dense(self.width, name="dense")(h)
        return jax.nn.gelu(h) if self.width > 2 else h


class Stack(linen.Module):
    @linen.compact
    def __call__(self, h):
        for width in planted.WIDTHS[1:]:
            h = linen.Dropout(0.5, deterministic=False)(Block(width)(h))
        return h


def collections(weights):
    dense = ({"dense": {"kernel": matrix, "bias": bias}} for matrix, bias in weights)
    return {"params": {f"Block_{i}": own for i, own in enumerate(dense)}}


def figures(found):
    return pd.DataFrame(found.table()).select_dtypes(float).to_numpy()


@pytest.fixture(scope="module")
def traced():
    weights = planted.trained()[1][1], planted.untrained(0)
    model, fresh = (Stack().bind(collections(each)) for each in weights)
    return rjax.trace(model, X, variables=VARIABLES, algorithms=planted.ALGORITHMS, untrained=fresh)


def test_a_linen_model_gives_what_the_functions_on_its_arrays_do(traced):
    hs, rests = planted.layers(planted.trained()[1][1], X)
    assert list(traced.layers) == [f"Block_{i}" for i in range(5)]
    assert traced.verdict == "multiply first"
    assert traced.interchange.untrained["ab"] < 0.3
    layer, h, rest = traced.layers["Block_1"], hs["before"], rests["before"]
    alone = causal.effects(VARIABLES, h, rest)
    assert_allclose(list(layer.effects.used.values()), list(alone.used.values()), atol=1e-3)
    assert_allclose([layer.present, layer.used, layer.effects.used["s"]], [1, 1, 0], atol=0.03)
    options = {"k": 8, "kernel": rjax.Linear(), "ridge": rjax.Relative(0.1 / 600**0.5)}
    assert_allclose(layer.causal.tau, causal.route(X, h, rest, **options).tau, atol=0.06)
    assert_allclose(layer.observed.tau, rjax.route(X, h, hs["output"], **options).tau, atol=0.01)
    assert not layer.causal.noise.any()
    scores = layer.causal.scores(h=h).w_tilde[:, 0]
    assert_allclose(
        [e.score for e in layer.highest[0]],
        scores[np.array([e.sequence for e in layer.highest[0]])],
        atol=1e-3,
    )
    assert len(traced.table()) == 25
    assert len(rjax.plot(traced).axes) == 5


def test_the_page_says_its_kind_and_keeps_text_as_text(traced, tmp_path):
    traced.write(tmp_path, tokens=[["<script>alert(1)</script>"]] * len(X))
    stored = json.loads((tmp_path / "trace.json").read_bytes())
    layer = stored["layers"][2]
    assert (stored["format"], stored["kind"], layer["name"]) == (1, "causal", "Block_2")
    assert layer["variables"]["ab"]["used"] == traced.layers["Block_2"].effects.used["ab"]
    assert_allclose(layer["tau"], traced.layers["Block_2"].causal.tau)
    with opened(tmp_path / "report.html") as page:
        assert page.inner_text(".kind").startswith("Causal routing.")
        assert "multiply first" in page.inner_text(".headline")
        assert page.locator("img.variable").count() == 4
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert "<script>alert(1)</script>" in page.inner_text(".layer[open] .example")
        assert all(event.startswith(("file:", "data:", "blob:")) for event in page.events)


class Carrier(nnx.Module):
    """Every position holds the first token. Only a quarter of it reaches Y by `early`'s last."""

    def __init__(self):
        self.early, self.late = rjax.models.Tap(), rjax.models.Tap()

    def __call__(self, tokens):
        codes = jax.nn.one_hot(tokens, 4)
        early = self.early(jnp.broadcast_to(codes[:, :1], codes.shape))
        return self.late(early + 3 * early[:, :1])[:, -1]


def test_a_position_that_holds_a_token_need_not_be_the_one_that_passes_it_on():
    tokens = np.random.default_rng(0).integers(4, size=(600, 5))
    options = {"layers": ["late", "early"], "metric": "identity", "at": "last"}
    found = rjax.trace(Carrier(), tokens, variables={"first": lambda t: t[:, 0]}, **options)
    early, late = (layer.effects for layer in found.layers.values())
    assert min(early.present["first"], late.present["first"]) > 0.99
    assert_allclose([early.used["first"], late.used["first"]], [1 / 16, 1], atol=1e-3)
    changed = np.c_[(tokens[:, 0] + 1) % 4, tokens[:, 1:]]
    ranked = rjax.trace(Carrier(), tokens, against=changed, **options).contrasts
    assert_allclose([*ranked["late"], *ranked["early"]], [1, 1, 0.25, 0.25], atol=1e-4)


def test_batches_padding_and_a_kill_change_nothing(tmp_path, monkeypatch):
    model = rjax.models.Transformer(3, 6, width=8, depth=1, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)
    tokens, real = rng.integers(3, size=(120, 6)), np.arange(6) < rng.integers(3, 7, (120, 1))
    options = {
        "layers": "resid_post",
        "metric": "logits",
        "mask": real,
        "batch_size": 16,
        "cotangents": 3,
    }
    options["variables"] = {"start": tokens[:, 0]}
    with compilations() as programs:
        rjax.trace(model, tokens, maps=False, **options)
    assert sum("forward" in name for name in programs) <= 4
    whole = rjax.trace(model, tokens, **options)
    monkeypatch.setattr("rjax.io.journal.SECONDS", 0)
    lines = []

    def dies(line):
        lines.append(line)
        if line.startswith("Swapping: 3") and lines.count(line) == 1:
            raise KeyboardInterrupt

    options |= {"checkpoint": tmp_path, "progress": dies}
    with pytest.raises(KeyboardInterrupt):
        rjax.trace(model, np.where(real, tokens, 2), **options)
    count = len(lines)
    resumed = rjax.trace(model, np.where(real, tokens, 2), **options)
    assert [line[:11] for line in lines[count : count + 2]] == ["Solving the", "Swapping: 3"]
    assert_allclose(figures(resumed), figures(whole), atol=1e-4)
    assert_allclose(
        *(t.layers["blocks.0.resid_post"].causal.tau for t in (resumed, whole)), atol=1e-5
    )
    assert not list(tmp_path.iterdir())


def test_memory_does_not_grow_with_the_rows():
    model = rjax.models.MLP(2, 1, widths=[128], rngs=nnx.Rngs(0))

    def peak(rows):
        x = np.random.default_rng(0).normal(size=(rows, 2)).astype(np.float32)
        tracemalloc.start()
        rjax.trace(model, x, layers="hidden.0", swapped=4096)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2000)  # imports and compiling
    # All activations would take 512 bytes a row. The split takes a few numbers.
    assert peak(100_000) - peak(20_000) < 80_000 * 100


def test_the_map_of_layers_is_the_debiased_cka():
    a, b = np.tanh(X[:60] @ X[:3]), X[60:120] + X[:60]
    wanted = rjax.calculus.similarity(a, b, kernel=rjax.Linear()).cka
    assert_allclose(cka_map([a, b], [b]), [[wanted], [1]], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": "nothing.*"}, ValueError, r"no layer matches .* has .*hidden\.\*"),
        ({"at": "middle"}, ValueError, "at must be"),
        ({"y": lambda output: output[:1]}, ValueError, "must give 2 rows"),
        ({"y": lambda output: jnp.log(output - 9)}, ValueError, "output has NaN"),
        ({"variables": {"v": X[1:, 0]}}, ValueError, "'v' has shape"),
        ({"variables": {"params": {}}}, ValueError, r"pass model.bind\(variables\)"),
        ({"against": X[1:]}, ValueError, "against has shape"),
        ({"mask": np.ones(3)}, ValueError, "mask must have shape"),
        (
            {"model": rjax.models.MLP(3, 1, widths=[200_000], rngs=nnx.Rngs(0))},
            MemoryError,
            "fewer",
        ),
    ],
)
def test_bad_input_is_named(options, error, message):
    given = {"model": rjax.models.MLP(3, 1, widths=[4], rngs=nnx.Rngs(0)), "layers": "hidden.0"}
    with pytest.raises(error, match=message):
        rjax.trace(inputs=X, **given | options)


@pytest.mark.parametrize(("width", "cotangents"), [(2, None), (4, None), (2, 3), (6, 6), (6, 8)])
def test_the_gradients_of_a_narrow_y_are_exact(width, cotangents):
    model = rjax.models.MLP(3, width, widths=[8], rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(400, 3))
    options = {"layers": "hidden.0", "metric": "identity", "k": 2}
    options |= {} if cotangents is None else {"cotangents": cotangents}
    found = rjax.trace(model, x, **options).layers["hidden.0"].causal
    exact = rjax.trace(model, x, **options | {"cotangents": width}).layers["hidden.0"].causal
    assert_allclose(found.tau, exact.tau, rtol=1e-4)
    assert not found.noise.any()


@pytest.mark.parametrize("changed", ["nothing", "weights", "y", "x", "algorithm"])
def test_only_the_same_job_is_resumed(changed, tmp_path, monkeypatch):
    """Each change is to a late row, or a weight that the first rows do not reach."""
    monkeypatch.setattr("rjax.io.journal.SECONDS", 0)
    tokens = np.sort(np.random.default_rng(0).integers(9, size=(90, 2)), 0)
    tokens[:, 1] = np.random.default_rng(1).integers(5, size=90)

    def traced(is_new, **more):
        model = rjax.models.MLP(2, 1, widths=[4], symbols=9, rngs=nnx.Rngs(0))
        late = {name: (np.arange(90) > 70) * 1.0 * is_new * (name == changed) for name in "xy"}
        table = next(v for _, v in nnx.iter_graph(model) if getattr(v, "shape", ())[-2:-1] == (9,))
        table[...] = table[...].at[..., 8, :].add(1.0 * is_new * (changed == "weights"))
        sign = -1 if is_new and changed == "algorithm" else 1
        options = {
            "y": lambda y, rows: y + jnp.asarray(late["y"])[rows, None] * y,
            "x": tokens + late["x"][:, None],
        }
        options |= {"variables": {"v": tokens[:, 0] * 1.0}, "algorithms": lambda v: sign * v}
        options |= {"against": tokens[::-1], "batch_size": 16, "groups": np.arange(90)}
        return rjax.trace(model, tokens, layers="hidden.0", k=1, **options | more)

    def dies(line):
        if line.startswith("Ranking by gradients: 4"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        traced(False, checkpoint=tmp_path, progress=dies)
    lines = []
    resumed, fresh = traced(True, checkpoint=tmp_path, progress=lines.append), traced(True)
    is_same = changed in ("nothing", "algorithm")
    assert any("Taking gradients" in line for line in lines) != is_same
    assert any("Ranking by gradients: 1" in line for line in lines) != is_same
    assert_allclose(figures(resumed), figures(fresh), atol=1e-5)
    assert_allclose(*(list(t.contrasts["hidden.0"]) for t in (resumed, fresh)), atol=1e-5)
    assert resumed.interchange.score == pytest.approx(fresh.interchange.score, abs=1e-5)
