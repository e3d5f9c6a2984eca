import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import rjax
from rjax import calculus, causal
from tests.causal import planted
from tests.pictures import assert_drawn


def correlated(rows=4000, seed=0, correlation=0.9):
    a, noise, c = np.random.default_rng(seed).normal(size=(3, rows))
    b = correlation * a + (1 - correlation**2) ** 0.5 * noise
    return {"a": a, "b": b, "c": c}, np.stack([a, b, c], 1)


def first(h):
    return h[:, 0]


def test_a_variable_that_only_correlates_is_present_and_not_used():
    variables, h = correlated()
    found = causal.effects(variables, h, first)
    assert_allclose(list(found.present.values()), 1, atol=1e-4)
    assert_allclose(
        [*found.used.values(), found.layer, found.unexplained], [1, 0, 0, 1, 0], atol=1e-3
    )
    assert list(found.verdict.values()) == ["used", "not used", "not used"]
    assert found.advice() == []
    assert pd.DataFrame(found.table()).set_index("variable").loc["a", "used"] == found.used["a"]
    assert_drawn(found, list(found.used.values()))


def test_what_no_variable_explains_and_what_is_too_alike_is_said():
    variables, h = correlated()
    alone = causal.effects({"b": variables["b"]}, h, first)
    assert_allclose([alone.used["b"], alone.unexplained], [0.81, 0.19], atol=0.03)
    assert "stands in for a variable that is not named" in alone.reason["b"]
    twins = causal.effects({"a": h[:, 0], "twice": 2 * h[:, 0], "c": h[:, 2]}, h, first)
    assert twins.alike == (("a", "twice"),)
    assert_allclose(twins.used["a"], twins.used["twice"], rtol=1e-6)
    assert "too alike" in twins.advice()[0]
    assert list(twins.verdict.values()) == ["cannot tell", "cannot tell", "not used"]
    sums = causal.effects({"a": h[:, 0], "c": h[:, 2], "sum": h[:, 0] + h[:, 2]}, h, first)
    assert sums.alike == (("a", "c", "sum"),)


def test_a_swap_sees_what_saturates_and_puts_each_mode_beside_its_tau():
    _, h = correlated(correlation=0)

    def downstream(h):
        return h[:, :2] * jnp.array([2.0, 1.0])

    routing = causal.route(h, h, downstream, metric="identity", k=3, kernel=rjax.Linear(), ridge=0)
    found = causal.effects(routing, h, downstream, metric="identity")
    assert_allclose([[r["tau"], r["used"]] for r in found.table()], [[2, 0.8], [1, 0.2]], atol=0.05)
    steps = causal.effects({"a": h[:, 0]}, h, lambda h: np.sign(h[:, 0]))
    assert_allclose(steps.used["a"], 1, atol=0.03)


def test_the_intervals_cover_the_population_effect_in_groups_too():
    covered = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        groups = np.arange(600) // (1 + 9 * (seed % 2))
        h = rng.normal(size=(600, 2))[groups] + 0.3 * rng.normal(size=(600, 2))
        found = causal.effects(
            {"a": h[:, 0], "b": h[:, 1]}, h, lambda h: h @ np.array([2, 1]), groups=groups
        )
        covered.append(found.used["a"].low < 0.8 < found.used["a"].high)
    assert min(np.mean(covered[::2]), np.mean(covered[1::2])) > 0.8


def test_categories_vectors_and_logits_in_padded_sequences():
    rng = np.random.default_rng(0)
    color, point = rng.integers(3, size=(400, 6)), rng.normal(size=(400, 6, 2))
    real = np.arange(6) < rng.integers(2, 7, (400, 1))
    h = np.where(real[..., None], np.concatenate([np.eye(3)[color], point], 2), np.nan)
    variables = {"color": np.array(["red", "green", "blue"])[color], "point": point}
    found = causal.effects(variables, h, lambda h: 5 * h[..., :3], metric="logits", mask=real)
    assert_allclose([*found.present.values(), *found.used.values()], [1, 1, 1, 0], atol=1e-3)
    flipped = {name: own[:, ::-1] for name, own in variables.items()}
    left = causal.effects(flipped, h[:, ::-1], lambda h: 5 * h[..., :3], metric="logits")
    assert_allclose(left.used["color"], 1, atol=1e-3)

    label = rng.integers(2, size=400)
    h = np.where(real[..., None], point + 0, 0) * [0.01, 1] + label[:, None, None] * np.array(
        [1, 0]
    )
    pooled = causal.effects({"label": label}, h, lambda h: h[:, 0, 0], mask=real)
    assert_allclose(pooled.used["label"], 1, atol=0.02)
    places = np.broadcast_to(np.arange(6.0), (400, 6))
    same = causal.effects({"position": places}, point + places[..., None], lambda h: h)
    assert np.isnan(same.used["position"])
    assert "never changes it" in same.advice()[0]


def test_noise_is_not_present_though_rows_repeat_or_drift():
    rng = np.random.default_rng(0)
    h, value = rng.normal(size=(100, 80)), rng.normal(size=100)
    order = rng.permutation(1000) % 100
    assert causal.effects({"v": value[order]}, h[order], first).present["v"] < 0.1
    drifting = h.repeat(10, 0) + 0.1 * rng.normal(size=(1000, 80))
    found = causal.effects({"v": value.repeat(10)}, drifting, first)
    assert found.serial
    assert found.present["v"] < 0.1
    a, b = np.divmod(np.arange(900), 30)
    table = np.hstack([np.eye(30)[a], np.eye(30)[b]]) @ rng.normal(size=(60, 70))
    assert causal.effects({"a": a}, table, first).present["a"] > 0.99


def test_planted_algorithms_get_their_verdict_and_untrained_networks_none():
    right, x = 0, planted.inputs(600, 1)
    given = planted.variables(x), planted.ALGORITHMS
    for seed, (name, weights) in enumerate(planted.trained()):
        found = causal.interchange(*given, *planted.layers(weights, x), key=jax.random.key(seed))
        right += found.verdict == name
        fresh = causal.interchange(*given, *planted.layers(planted.untrained(seed), x))
        assert fresh.verdict == "neither"
    assert right >= 19


@pytest.mark.parametrize("network", [0, 1])
def test_the_scores_of_both_hypotheses_by_layer(network):
    (name, weights), x = planted.trained()[network], planted.inputs(4000, 2)
    given = planted.variables(x), planted.ALGORITHMS
    found = causal.interchange(*given, *planted.layers(weights, x))
    for (algorithm, layer), trial in found.trials.items():
        if layer in ("before", "bottleneck"):
            assert_allclose(trial.weakest, algorithm == name, atol=0.06)
        elif layer == "output":
            assert_allclose(list(trial.score.values()), 0.5 * (algorithm != "add first"), atol=0.06)
    assert len(found.table()) == 20
    assert rjax.plot(found).axes[0].get_title() == f"Verdict: {name}"
    assert (
        causal.interchange(*given, *planted.layers(weights, x, ["output"])).verdict == "cannot tell"
    )


@pytest.mark.parametrize("network", [0, 1, 2, 3])
def test_the_distance_between_algorithms_needs_no_x_as_a_first_step(network):
    (name, weights), x = planted.trained()[network], planted.inputs(300, 3)
    *steps, _, y = planted.layers(weights, x)[0].values()
    own = planted.variables(x)
    held = {"add first": np.c_[own["a"], own["s"]], "multiply first": np.c_[own["ab"], own["ac"]]}
    found = {
        n: calculus.compare_algorithms(x, (steps, y), ([h], y)).distance for n, h in held.items()
    }
    assert 1.5 * found[name] < max(found.values())
    with_x = calculus.compare_algorithms(x, ([x, *steps], y), ([x, held[name]], y))
    assert_allclose(with_x.distance, found[name], rtol=1e-3)


def test_it_cannot_tell_equal_algorithms_apart_or_judge_by_few_rows():
    variables, h = correlated(correlation=0)
    rivals = {"one": lambda a, c: a + c, "other": lambda **all: all["a"] + all["c"]}
    found = causal.interchange(variables, rivals, h, lambda h: h[:, 0] + h[:, 2])
    assert found.verdict == "cannot tell"
    assert np.isnan(found.trials["other", "h"].score["b"])
    few = causal.interchange({"a": h[:10, 0]}, lambda a: a, h[:10], first)
    assert (few.verdict, "too few" in few.reason) == ("cannot tell", True)


def test_classes_get_an_accuracy_and_making_a_model_unsure_is_no_score():
    rng = np.random.default_rng(0)
    a, b = rng.integers(4, size=(2, 2000))
    h = np.hstack([np.eye(4)[a], np.eye(4)[b]])
    sums = np.eye(4)[np.add.outer(range(4), range(4)) % 4]

    def adds(h):
        return 20 * jnp.einsum("ni,nj,ijk->nk", h[:, :4], h[:, 4:], sums)

    found = causal.interchange({"a": a, "b": b}, lambda a, b: (a + b) % 4, h, adds)
    assert found.verdict == "algorithm"
    assert found.accuracy == {"a": 1, "b": 1}

    def checks_a_copy(h):
        return 20 * h[:, :4] * np.eye(4)[a]

    unsure = causal.interchange({"a": a}, lambda a: a, h, checks_a_copy)
    assert unsure.score["a"] < 0.55
    assert unsure.verdict == "neither"


def test_refinement_raises_a_score_and_counts_only_if_it_fails_untrained():
    """Half of v goes round H, so the closed form moves Y half of the way."""
    rng = np.random.default_rng(0)
    v, other = rng.normal(size=(2, 2000))
    h = np.c_[v, other, rng.normal(size=(2000, 6))]
    skipped = 0.5 * v

    def downstream(h, rows):
        return 0.5 * h[:, 0] + skipped[rows] + (h[:, 1] - other[rows])

    def unrelated(h, rows):
        return jnp.tanh(h[:, 2] + h[:, 1])

    given = {"v": v}, lambda v: v, h, downstream
    found = causal.interchange(*given, refine=15, untrained=(h, unrelated))
    assert_allclose(found.closed_form["v"], 0.75, atol=0.03)
    assert found.score["v"] > 0.98
    assert found.untrained["v"] < 0.6
    assert found.verdict == "algorithm"
    assert causal.interchange(*given, refine=15, untrained=(h, downstream)).verdict == "cannot tell"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variables": {"a": np.ones(50)}}, "'a' is constant"),
        ({"variables": {"a": np.arange(49.0)}}, r"'a' has shape \(49,\).* 50 rows"),
        ({"variables": {"a": np.r_[np.arange(49), np.nan]}}, "NaN or infinity in row 49"),
        ({"variables": {"a": np.arange(50)}}, "50 categories"),
        ({"variables": [1, 2]}, "must be a dict"),
        ({"downstream": lambda h: h[1:]}, "must give 50 rows"),
        ({"downstream": lambda h: h * np.nan}, "output has NaN"),
        ({"downstream": 3}, "must be a function"),
        ({"algorithm": lambda z: z}, "takes 'z', but the variables are 'a'"),
        ({"algorithm": lambda a: a[1:]}, "must give 1 numbers"),
        ({"refine": 3}, "refine needs untrained="),
        ({"h": {"one": np.ones((50, 2))}}, "dicts with the same keys"),
        ({"groups": np.arange(50) // 25}, "two independent"),
        ({"level": 90}, "level must be"),
    ],
)
def test_bad_input_is_named(change, message):
    variables, h = correlated(50)
    given = {
        "variables": {"a": variables["a"]},
        "algorithm": lambda a: a,
        "h": h,
        "downstream": first,
    }
    with pytest.raises(ValueError, match=message):
        causal.interchange(**given | change)


def test_a_swap_says_that_it_cannot_be_traced():
    variables, h = correlated(50)
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda h: causal.effects(variables, h, first))(h)


def test_a_right_algorithm_never_gets_neither():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 2000))
    cases = [
        ({"t": a}, lambda t: np.cos(3 * t), np.c_[np.cos(3 * a), np.sin(3 * a)], first),
        ({"a": a, "b": b}, lambda a, b: a * b, np.c_[a * b, a, b], first),
        ({"v": a > 1.6}, lambda v: v * 1, np.c_[a - 1.6, b], lambda h: h[:, :1] * np.r_[-9, 9]),
        ({"a": a}, lambda a: a, np.c_[a, b], lambda h, rows: a[rows] + 0.1 * h[:, 0]),
    ]
    for case in cases:
        assert causal.interchange(*case).verdict == "cannot tell"
    weak = {"a": a, "b": b}, lambda a, b: a + b / 10, np.c_[a, b, c]
    found = causal.interchange(*weak, lambda h: h @ np.r_[1, 0.1, 0.13])
    assert (found.verdict, round(found.score["b"], 1)) == ("algorithm", 1)


def test_a_wrong_algorithm_that_gives_nearly_the_same_output_gets_neither():
    variables, h = correlated(correlation=0.97)
    assert causal.interchange(variables, lambda a, b: b + 0 * a, h, first).verdict == "neither"


def test_a_refined_swap_gives_no_verdict_by_a_dormant_pathway():
    """Y takes v by a skip. The layer has a dead copy, and a quiet column that Y would obey."""
    h = np.random.default_rng(0).normal(size=(3000, 6)) * np.r_[1, 0.01, 1, 1, 1, 1]
    v, untrained = h[:, 0].copy(), (h, lambda h: h[:, 3])
    found = causal.interchange(
        {"v": v},
        lambda v: v,
        h,
        lambda h, rows: v[rows] + 30 * h[:, 1],
        refine=8,
        untrained=untrained,
    )
    assert found.closed_form["v"] < 0.1 < 0.75 < found.score["v"]
    assert found.verdict == "cannot tell"
