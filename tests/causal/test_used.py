"""`used`, held against the effect of really changing a variable."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import rjax
from benchmarks import used as calibration
from rjax import causal, models

A, B, C, NOISE = np.random.default_rng(0).normal(size=(4, 3000))
P, Q = np.random.default_rng(1).integers(7, size=(2, 3000))
SQUARE = A * A + 0.3 * NOISE


def first(h):
    return h[:, 0]


def product(h):
    return h[:, 0] * h[:, 1]


@pytest.mark.parametrize(
    ("variables", "h", "downstream", "right"),
    [
        ({"a": A, "b": B, "c": C}, np.c_[A * B, A, B, C], first, [1, 1, 0]),
        ({"a": A}, np.c_[A, B], product, [1]),
        ({"t": A}, np.c_[np.cos(2 * A), np.sin(2 * A)], first, [1]),
        ({"v": A * B > 0}, np.sign(np.c_[A, B]) + NOISE[:, None] / 50, product, [1]),
        ({"a": A, "b": SQUARE}, np.c_[A * A, A, SQUARE], first, [1, 0]),
        ({"p": P, "q": Q}, np.c_[np.eye(7)[(P + Q) % 7], NOISE], lambda h: h[:, :7], [1, 1]),
        ({"rare": A > 2}, np.c_[A > 2, B], first, [1]),
        ({"a": A, "b": B}, np.c_[A + B, C], lambda h: h.sum(1), [1 / 3, 1 / 3]),
    ],
    ids=["product", "partner", "circle", "xor", "bystander", "modulo", "rare", "shares"],
)
def test_planted_networks(variables, h, downstream, right):
    found = [causal.effects(variables, h, downstream, key=jax.random.key(n)) for n in range(3)]
    assert_allclose(np.mean([list(each.used.values()) for each in found], 0), right, atol=0.12)
    for each in found:
        assert list(each.verdict.values()) == ["used" if truth else "not used" for truth in right]


def test_what_is_combined_with_something_unnamed_is_never_called_unused():
    h, changed = np.c_[A * B, A], np.c_[C * B, C]
    found = causal.effects({"a": A}, h, first)
    assert (found.verdict["a"], found.basis["a"]) == ("cannot tell", "named variables")
    assert found.unexplained > 0.9
    real = causal.effects({"a": A}, h, first, against={"a": changed})
    assert real.used["a"].low < 1 < real.used["a"].high
    assert (real.verdict["a"], real.basis["a"]) == ("used", "counterfactuals")


def test_flipping_a_variable_and_drawing_it_anew_give_the_same():
    v, other = A > 0.5, B > 0.5
    for changed in (~v, other):
        found = causal.effects({"v": v}, np.c_[v, C], first, against={"v": np.c_[changed, C]})
        assert found.used["v"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("ragged", [False, True])
def test_a_variable_at_one_position_of_many(ragged):
    rng = np.random.default_rng(0)
    h, v, ends = rng.normal(size=(400, 40, 4)), A[:400], rng.integers(39 - 30 * ragged, 40, 400)
    h[np.arange(400), ends, 0] = v
    given = h, lambda h, rows: h[np.arange(len(rows)), ends[rows], 0]
    mask = np.arange(40) <= ends[:, None]
    assert causal.effects({"v": v}, *given, mask=mask).used["v"] == pytest.approx(1, abs=0.02)
    assert causal.interchange({"v": v}, lambda v: v, *given, mask=mask).verdict == "algorithm"


def test_wide_layers_wide_outputs_and_many_classes():
    rng = np.random.default_rng(0)
    h, read = rng.normal(size=(160, 600)), rng.normal(size=(2, 300))
    wide = causal.effects({"v": h[:, 0]}, h, lambda h: h[:, :1] @ read[:1], metric="identity")
    assert wide.used["v"] == pytest.approx(1, abs=0.01)
    classes, table = rng.integers(200, size=1000), rng.normal(size=(200, 8))
    h = np.c_[A[:1000], table[classes]]
    idle, held = (causal.effects({"c": classes}, h, lambda h, i=i: h[:, i]) for i in (0, 1))
    assert idle.used["c"].low == 0
    assert idle.verdict["c"] == "cannot tell"
    assert held.used["c"] == pytest.approx(1, abs=0.1)


def trained(model, loss):
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 1500))
    return models.train(model, lambda key: key, loss, optimizer=optimizer, steps=1500).model


def by_patching(model, inputs, changed, layer, points):
    """Return the effect of the layer of changed inputs, over that of unrelated ones."""
    y, h = points(model(inputs)), models.capture(model, changed, layers=[layer])[layer]
    moved = points(models.patch(model, inputs, replace={layer: h}))
    return float(jnp.sum((moved - y) ** 2) / jnp.sum((jnp.roll(y, 1, 0) - y) ** 2))


def test_a_trained_product_against_real_counterfactuals():
    def loss(model, key):
        x = jax.random.uniform(key, (64, 3), minval=-1)
        return jnp.mean((model(x)[:, 0] - product(x)) ** 2)

    model = trained(lambda rngs: models.MLP(3, 1, widths=[24, 24], rngs=rngs), loss)
    x, other = np.random.default_rng(0).uniform(-1, 1, (2, 4000, 3)).astype(np.float32)
    variables, changed = dict(zip("abc", x.T, strict=True)), np.c_[other[:, :1], x[:, 1:]]
    traced = functools.partial(rjax.trace, model, x, layers="hidden.*", variables=variables, k=2)
    estimated, real = traced().layers, traced(against={"a": changed}).layers
    for name in real:
        right = by_patching(model, x, changed, name, lambda y: y)
        assert_allclose([e[name].effects.used["a"] for e in (estimated, real)], right, atol=0.12)
        assert list(estimated[name].effects.verdict.values()) == ["used", "used", "not used"]
        assert list(real[name].effects.basis.values())[:2] == ["counterfactuals", "named variables"]


@pytest.mark.parametrize("symbols", [2, 4])
def test_trained_modular_addition_against_real_counterfactuals(symbols):
    """Two symbols hold their own counterfactuals. With two more, unread, it is estimated."""

    def loss(model, key):
        pairs = jax.random.randint(key, (128, symbols), 0, 7)
        labels = pairs[:, :2].sum(1) % 7
        return optax.softmax_cross_entropy_with_integer_labels(model(pairs), labels).mean()

    model = trained(
        lambda rngs: models.MLP(symbols, 7, widths=[48, 24], symbols=7, rngs=rngs), loss
    )
    x, other = np.random.default_rng(0).integers(7, size=(2, 2000, symbols))
    options = {"variables": {"p": x[:, 0], "q": x[:, 1]}, "metric": "logits", "k": 2}
    for name, layer in rjax.trace(model, x, layers="hidden.*", **options).layers.items():
        roots = lambda y: jnp.sqrt(jax.nn.softmax(y))  # noqa: E731
        right = by_patching(model, x, np.c_[other[:, :1], x[:, 1:]], name, roots)
        assert right > 0.9
        assert layer.effects.used["p"] == pytest.approx(right, abs=0.1)
        assert ("among the inputs" in layer.effects.basis["p"]) == (symbols == 2)


def test_intervals_cover_and_random_labels_are_not_called_used():
    def over(family, count):
        records = (calibration.trials(family, seed, (400,), 5000)[0] for seed in range(count))
        return calibration.summary([record for network in records for record in network])

    assert 0.8 < over("linear layer, two unnamed", 40)["Covered"] < 0.98
    assert over("a random label", 40)["Idle, called used"] <= 0.05


def test_the_passes_for_each_layer():
    passes = []

    def downstream(h, rows):
        passes.append(len(rows))
        return h[:, 0]

    causal.effects({"a": A, "b": B, "c": C}, np.c_[A, B, C], downstream, metric="identity")
    # Intact, whole, and all variables twice; then two for each, and one for its interval.
    assert sum(passes) // 1500 == 4 + 3 * 3


@settings(max_examples=5)
@given(st.integers(0, 999))
def test_units_and_the_order_of_the_variables_change_nothing(seed):
    a, b, c = np.random.default_rng(seed).normal(size=(3, 300))
    h, rest = np.c_[a + c, b], lambda h: np.tanh(h[:, 0]) + h[:, 1]
    plain = causal.effects({"a": a, "b": b}, h, rest)
    other = causal.effects({"b": 1e5 + b, "a": a * 1e-4}, h, rest)
    assert_allclose([other.used[name] for name in "ab"], list(plain.used.values()), atol=0.02)


def test_repeats_counts_and_curved_codes_are_probed_rightly():
    rng = np.random.default_rng(0)
    h, v = rng.normal(size=(500, 400)), A[:500] + 2 * B[:500] > 0
    h[:, :20] += A[:500, None]
    h[:8], v[:8] = h[100:500:50], v[100:500:50]
    for seed in range(4):
        assert causal.effects({"v": v}, h, first, key=jax.random.key(seed)).present["v"] > -0.1
    count = rng.integers(50, size=3000)
    counted = causal.effects({"count": count}, np.c_[count, A], first)
    assert counted.present["count"] > 0.99
    assert "as a count" in counted.advice()[0]
    curved = causal.effects({"ab": A * B, "a": A, "noise": NOISE}, np.c_[A, B, C], first)
    assert list(curved.present_nonlinear) == ["ab"]
    assert curved.present["ab"] < 0.02 < 0.95 < curved.present_nonlinear["ab"]


def test_every_result_says_what_was_guessed():
    rng = np.random.default_rng(0)
    real = np.arange(6) < rng.integers(3, 7, (100, 1))
    h = np.tile(rng.normal(size=(100, 6, 3)) * real[..., None], (2, 1, 1))
    given = {"v": h[..., 0]}, h, lambda h: h[..., 0]
    for found in (causal.effects(*given), causal.interchange(given[0], lambda v: v, *given[1:])):
        padding, repeats = found.advice()
        assert f"{2 * (~real).sum()} rows were left out as padding" in padding
        assert "100 rows repeat" in repeats
    model, x = models.MLP(3, 1, widths=[4], rngs=nnx.Rngs(0)), h[:, 0]
    assert "100 pairs repeat" in rjax.contrast(model, x, -x, layers="hidden.0").advice()[0]
    assert "100 rows repeat" in rjax.trace(model, x, layers="hidden.0", k=2).advice()[0]


@pytest.mark.parametrize(
    ("against", "message"),
    [
        ({"b": np.c_[B, A]}, "against names 'b', but the variables are 'a'"),
        ({"a": np.c_[A, B]}, "are the same as the inputs"),
        ({"a": A}, r"against\['a'\] has shape"),
        (np.c_[B, A], "must be a dict"),
    ],
)
def test_bad_counterfactuals_are_named(against, message):
    with pytest.raises(ValueError, match=message):
        causal.effects({"a": A}, np.c_[A, B], first, against=against)


@pytest.mark.parametrize("a", [A, A > 0], ids=["quantity", "classes"])
def test_missing_values_leave_rows_out_for_that_variable_alone(a):
    h, holed = np.c_[a / a.std(), B, C], np.ma.masked_where(NOISE > 0.3, a)
    found = causal.effects({"a": holed, "b": B}, h, lambda h: h[:, 0] + h[:, 1])
    assert_allclose(list(found.present.values()), 1, atol=1e-3)
    assert_allclose(list(found.used.values()), 0.5, atol=0.08)


def test_too_many_classes_are_refused_at_once():
    labels = np.random.default_rng(0).integers(600, size=(2, 3000))
    with pytest.raises(ValueError, match="in all, and may have 1,024"):
        causal.effects(dict(zip("ab", labels, strict=True)), np.c_[A, B], first)


def test_a_variable_that_no_pair_changes_is_never_called_unused():
    p, rare = np.tile([0, 1], 30), np.arange(60) < 2
    words = set()
    for seed in range(12):
        with contextlib.suppress(ValueError):  # it may be constant on the fitted rows
            found = causal.effects(
                {"p": p, "v": rare}, np.c_[p, rare], lambda h: h, key=jax.random.key(seed)
            )
            words.add(found.verdict["v"])
    assert words == {"cannot tell"}
