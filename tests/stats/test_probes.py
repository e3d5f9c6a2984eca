import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import rjax
from rjax import processes
from rjax.stats import cosine_fit, frequency_blocks, linear_probe, pca, polygon_probe, probe
from rjax.stats.prefixes import make_folds

RNG = np.random.default_rng(0)


def test_a_probe_is_cross_validated_least_squares():
    tokens, features = np.arange(200)[:, None], RNG.normal(size=(200, 6))
    targets = features[:, :2] * [1, 3] + RNG.normal(size=(200, 2))
    split = PredefinedSplit(make_folds(tokens, None, features, targets, None)[0].numbers)
    wanted = cross_val_predict(LinearRegression(), features, targets, cv=split)
    fit = linear_probe(features * [1e-3, 1e3, 1, 1, 1, 1] + 5, targets, tokens, ridge=1e-4)
    assert_allclose(fit.predictions[:, 0], wanted, atol=5e-3)
    errors = ((wanted - targets) ** 2).mean(0)
    assert_allclose(fit.r2_by_target, 1 - errors / targets.var(0), atol=1e-4)
    assert_allclose(fit.r2, 1 - errors.sum() / targets.var(0).sum(), atol=1e-4)


def test_a_wide_layer_of_noise_scores_zero_and_not_far_below():
    tokens, noise = np.arange(300)[:, None], RNG.normal(size=(300, 154))
    assert linear_probe(noise[:, 4:], noise[:, :4], tokens, ridge=1e-4).r2 < -1
    assert_allclose(linear_probe(noise[:, 4:], noise[:, :4], tokens).r2, 0, atol=0.05)


def test_the_gradient_of_a_probe(x64):
    tokens, (features, change) = np.arange(50)[:, None], RNG.normal(size=(2, 50, 3))
    targets = features[:, :1] + RNG.normal(size=(50, 1))

    def r2(step):
        return linear_probe(features + step * change, targets, tokens).r2

    assert_allclose(jax.grad(r2)(0.0), (r2(1e-6) - r2(-1e-6)) / 2e-6, rtol=1e-5)


def test_memorising_prefixes_scores_nothing():
    tokens = RNG.integers(2, size=(400, 4))
    prefixes = np.pad(np.cumsum((tokens + 1) * 2 ** np.arange(4), 1), ((0, 0), (1, 0)))
    folds = make_folds(tokens, None, *np.zeros((2, 2000, 1), "f4"), None)[0]
    assert folds.prefixes == len(np.unique(prefixes)) == 31
    assert_allclose(np.bincount(prefixes.ravel(), folds.weights), 1 / 31, rtol=1e-4)
    assert linear_probe(np.eye(31)[prefixes], RNG.normal(size=(31, 3))[prefixes], tokens).r2 < 0


def test_memorising_sequences_scores_nothing():
    tokens, marks = RNG.integers(50, size=(32, 40)), RNG.normal(size=(32, 1, 72)).repeat(40, 1)
    assert linear_probe(marks[..., 8:], marks[..., :8], tokens).r2 < 0


@pytest.fixture(scope="module")
def planted():
    """Independent parts of unit variance: in the last token, in the forecast, and in neither."""
    rng = np.random.default_rng(1)
    tokens = rng.integers(4, size=(3000, 12))
    recent = 2.0 * (tokens[:, -4:] % 2) - 1
    forecast, deep, other, noise = rng.normal(size=(4, 3000, 4))
    return {
        "activations": {
            "all": np.stack([recent, forecast, deep], 2),
            "deep": np.stack([deep, other, noise], 2),
        },
        "targets": (recent + forecast + deep)[..., None],
        "tokens": tokens,
        "untrained": {"all": np.stack([recent, noise, noise], 2), "deep": np.stack([noise] * 3, 2)},
        "decoy": other[..., None],
        "next_token": 0.25 + 0.01 * forecast[..., None] * [1, -1, 0, 0],
    }


@pytest.fixture(scope="module")
def found(planted):
    return probe(**planted)


@pytest.fixture(scope="module")
def over_time(planted):
    checkpoints = iter([planted["untrained"], planted["activations"]])
    return probe(**planted | {"activations": checkpoints})


def test_every_control_on_a_planted_case(found, over_time):
    wanted = {
        "r2": [1, 1 / 3],
        "untrained": [1 / 3, 0],
        "shuffled": [0, 0],
        "decoy": [0, 1],
        "ngram": 1 / 3,
        "next_token": 1 / 3,
    }
    for name, value in wanted.items():
        assert_allclose(getattr(found, name), value, atol=0.03, err_msg=name)
    for name, deep, untrained in [("ngram", 0.5, 0), ("next_token", 0.5, 0.5), ("both", 1, 0)]:
        assert_allclose(found.beyond[name], [1, deep], atol=0.03, err_msg=name)
        assert_allclose(found.untrained_beyond[name], [untrained, 0], atol=0.03, err_msg=name)
    assert found.layers == ("all", "deep")
    assert_allclose(over_time.r2, [found.untrained, found.r2], atol=1e-6)


def test_the_table_has_a_row_for_each_layer(found):
    first, last = found.table()
    wanted = {"layer": "deep", "ngram": found.ngram, "next_token": found.next_token}
    wanted |= {name: getattr(found, name)[1] for name in ("r2", "untrained", "shuffled", "decoy")}
    for field in ("beyond", "untrained_beyond"):
        wanted |= {f"{field}_{name}": scores[1] for name, scores in getattr(found, field).items()}
    assert last == wanted | {"prefixes": found.prefixes}
    assert first["layer"] == "all"
    assert {type(value) for value in first.values()} == {str, float, int}


def test_the_table_has_a_row_for_each_checkpoint_and_layer(over_time):
    rows = over_time.table()
    places = [(row["checkpoint"], row["layer"]) for row in rows]
    assert places == [(0, "all"), (0, "deep"), (1, "all"), (1, "deep")]
    assert [row["r2"] for row in rows] == np.ravel(over_time.r2).tolist()
    assert [row["untrained"] for row in rows] == 2 * over_time.untrained.tolist()


def test_the_table_needs_one_concrete_result(found):
    with pytest.raises(ValueError, match="table needs values"):
        jax.jit(lambda probes: probes.table())(found)
    with pytest.raises(ValueError, match="not a batch"):
        jax.tree.map(lambda leaf: np.stack([leaf, leaf]), found).table()


def test_nothing_is_scored_beyond_a_control_that_explains_everything(planted):
    found = probe(**planted | {"targets": planted["next_token"][..., :1]})
    assert_allclose(found.next_token, 1, atol=1e-5)
    assert np.isnan([found.beyond["next_token"], found.beyond["both"]]).all()
    assert np.isfinite(found.beyond["ngram"]).all()


def test_bad_input(planted):
    spoiled = planted["decoy"].copy()
    spoiled[7, 1] = np.nan
    for change, message in [
        ({"decoy": spoiled}, r"decoy\[7, 1, 0\] is nan"),
        ({"targets": planted["targets"][1:]}, "targets must have shape"),
        ({"tokens": 0 * planted["tokens"]}, "1 different sequences"),
        ({"tokens": planted["tokens"] + 1}, "symbols are 0 to 3"),
        ({"activations": {"all": planted["activations"]["all"]}}, "same layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            probe(**planted | change)
    assert np.isnan(jax.jit(linear_probe)(spoiled, planted["targets"], planted["tokens"]).r2)


def test_pca_against_scikit_learn():
    rows, counts = RNG.normal(size=(60, 4)) @ RNG.normal(size=(4, 4)) + 9, RNG.integers(3, size=60)
    found, peer = pca(rows, k=3, weights=counts), PCA(3).fit(np.repeat(rows, counts, 0))
    assert_allclose(found.shares, peer.explained_variance_ratio_, atol=1e-5)
    assert_allclose(found.scores(rows), peer.transform(rows), atol=1e-3)
    uneven = rows[:, :3] * [3000, 1, 1]
    assert_allclose(
        pca(uneven, k=3).variances, np.linalg.eigvalsh(np.cov(uneven.T, ddof=0))[::-1], rtol=1e-3
    )
    gradient = jax.grad(lambda rows: pca(rows, k=4).variances.sum())(rows)
    assert_allclose(gradient, 2 * (rows - rows.mean(0)) / 60, atol=1e-5)


def waves(values, frequencies, p):
    angles = 2 * np.pi * np.outer(values, frequencies) / p
    return np.hstack([np.cos(angles), np.sin(angles)])


@pytest.mark.parametrize(("p", "frequencies"), [(13, (2, 5)), (12, (2, 6))])
def test_the_cosine_fit(p, frequencies):
    clean = np.asarray(processes.srrmod(p, frequencies, amplitudes=[1, 3]).word_logits(3))
    fit = cosine_fit(clean + RNG.normal(size=(p, p, 1)))
    assert fit.key_frequencies().tolist() == list(frequencies[::-1])
    assert_allclose(fit.amplitudes[np.array(frequencies) - 1], [1, 3], atol=1e-5)
    assert_allclose(fit.shares.sum(), 1, atol=1e-5)
    assert not cosine_fit(RNG.normal(size=(p * p, p))).key_frequencies().size


@pytest.mark.parametrize("p", [31, 30])
def test_polygons_against_the_simplex(p):
    pairs = np.indices((p, p)).reshape(2, -1).T
    held = waves(pairs.sum(1), [3, 7], p) @ RNG.normal(size=(4, 6))
    found = polygon_probe(held)
    assert_allclose(found.polygons, np.isin(np.arange(1, 16), [3, 7]), atol=0.03)
    assert_allclose(found.simplex, 4 / (p - 1), atol=0.015)
    one_hot = linear_probe(held, np.eye(p)[pairs.sum(1) % p], pairs, ridge=0.1)
    assert_allclose(polygon_probe(held, ridge=0.1).simplex, one_hot.r2, atol=1e-5)


def test_frequency_blocks_of_a_planted_circuit():
    a, b = np.indices((11, 11)).reshape(2, -1)
    x = np.hstack([waves(a, [1], 11), waves(a + b, [4], 11)])
    y = np.hstack([waves(a, [1], 11), waves(a + b, [4], 11) + waves(a - b, [2], 11)])
    blocks = frequency_blocks(rjax.route(x, x, y, k=4, kernel=rjax.Linear(), ridge=0), x, y)
    wanted = np.zeros((5, 5))
    wanted[0, 0], wanted[3, 3], wanted[3, 1] = 2 / 3, 1 / 6, 1 / 6
    assert_allclose(blocks, wanted, atol=1e-5)


def test_holding_the_logits_is_nothing_beyond_the_next_token(planted):
    logits = 3 * np.random.default_rng(2).normal(size=(3000, 4, 4))
    logits -= logits.mean(2, keepdims=True)
    held = dict.fromkeys(planted["activations"], logits[..., :3])
    given = {"activations": held, "targets": logits[..., :1] + planted["decoy"]}
    found = probe(**planted | given | {"next_token": jax.nn.softmax(logits)})
    assert found.r2.min() > 0.8
    assert_allclose(found.beyond["next_token"], 0, atol=0.01)
