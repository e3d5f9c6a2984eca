"""With no `groups`, rows that depend on each other give no false evidence, and others lose none."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import rjax
from rjax import stats

ROWS, TRIALS = 1024, 120
LINEAR = {"k": 1, "kernel": rjax.Linear()}


def noise(rng, rows=ROWS):
    return rng.normal(size=(2, rows, 8)).astype(np.float32)


def with_padding(rng):
    return np.where(rng.random((ROWS, 1)) < 0.3, 3 * noise(rng, 1), noise(rng))


UNRELATED = {
    "sequences": lambda rng: noise(rng) + noise(rng, ROWS // 16).repeat(16, 1),
    "series": lambda rng: np.float32(lfilter([1], [1, -0.9], noise(rng), axis=1)),
    "every row twice": lambda rng: noise(rng, ROWS // 2)[:, rng.permutation(ROWS) // 2],
    "flattened padding": with_padding,
}


@pytest.mark.parametrize("name", UNRELATED)
def test_the_level_holds(name):
    rng = np.random.default_rng(0)
    found = [rjax.validate(*UNRELATED[name](rng), permutations=99, **LINEAR) for _ in range(TRIALS)]
    # 5%, and 3.3 standard errors. Split and permuted row by row, most of them are rejected.
    assert np.mean([v.p_values[0] <= 0.05 + 1e-6 for v in found]) < 0.116
    assert abs(np.mean([v.correlations[0] for v in found])) < 0.03
    assert all(v.serial or v.repeats for v in found)
    assert "groups=" in " ".join(found[0].advice())


def split_as_independent(found):
    rows = len(found.fitted_rows) + len(found.held_out_rows)
    return not found.serial and not found.repeats and rows


def test_independent_rows_are_all_used():
    rng = np.random.default_rng(0)
    draws = [noise(rng, 200), np.exp(2 * noise(rng, 200)), noise(rng, 60)[..., :1]] + [
        noise(rng, 99) for _ in range(20)
    ]
    for views in draws:
        found = rjax.validate(views[0], views[0] + views[1], permutations=1, **LINEAR)
        assert split_as_independent(found) == len(views[0])


@pytest.mark.parametrize("classes", [2, 10, 50])
def test_a_table_sorted_by_class_keeps_its_power(classes):
    rng = np.random.default_rng(0)
    labels = np.arange(400) * classes // 400
    a, b = noise(rng, classes)[:, labels] + noise(rng, 400)
    for view, kernel in ((labels, rjax.Delta()), (np.eye(classes)[labels], rjax.Linear())):
        found = rjax.validate(view, b, k=1, kernel=(kernel, rjax.Linear()))
        assert split_as_independent(found) == 400
        assert found.p_values[0] <= 0.001 + 1e-6
    if classes <= 10:  # with no labels to go by, many classes are as many sequences
        assert rjax.validate(a, b, k=1).p_values[0] < 0.05


@pytest.mark.parametrize("rows", [40, 1000])
def test_equal_rows_of_a_small_table_are_draws(rows):
    rng = np.random.default_rng(0)
    a = rng.integers(4, size=rows)
    b = np.where(rng.random(rows) < 0.8, a, rng.integers(4, size=rows))
    embed = rng.normal(size=(4, 3))
    for views, kernel in (((a, b), rjax.Delta()), ((embed[a], embed[b]), rjax.RBF())):
        found = rjax.validate(*views, k=1, kernel=kernel)
        assert split_as_independent(found) == rows
        assert found.p_values[0] < 0.01


def test_the_embeddings_of_many_ids_are_draws_too():
    rng = np.random.default_rng(0)
    ids = rng.integers(100, size=400)
    found = rjax.validate(ids, noise(rng, 100)[0, ids], k=1, kernel=(rjax.Delta(), rjax.Linear()))
    assert split_as_independent(found) == 400


def test_a_real_mode_of_a_series_is_found_and_a_group_for_each_row_overrules_the_search():
    a, b = UNRELATED["series"](np.random.default_rng(0))
    found = rjax.validate(a, a + b, **LINEAR)
    assert found.serial
    assert found.p_values[0] < 0.01
    assert (
        np.abs(np.subtract.outer(*map(np.asarray, (found.fitted_rows, found.held_out_rows)))).min()
        > 19
    )
    assert split_as_independent(rjax.validate(a, b, groups=np.arange(ROWS), **LINEAR)) == ROWS


def test_repeated_sequences_stay_on_one_side():
    rng = np.random.default_rng(0)
    prompts = rng.permutation(128) // 2
    found = rjax.validate(*noise(rng, 512).reshape(2, 64, 8, 8)[:, prompts], **LINEAR)
    fitted, tested = (
        prompts[np.asarray(rows) // 8] for rows in (found.fitted_rows, found.held_out_rows)
    )
    assert not set(fitted) & set(tested)
    assert found.repeats == 512


def test_under_jit_the_same_rows_count():
    compiled = jax.jit(lambda a, b: rjax.validate(a, b, permutations=99, **LINEAR))
    for draw in (*UNRELATED.values(), noise):
        views = draw(np.random.default_rng(1))
        found, wanted = compiled(*views), rjax.validate(*views, permutations=99, **LINEAR)
        assert (found.serial, found.repeats) == (wanted.serial, wanted.repeats)
        assert_allclose(found.correlations, wanted.correlations, atol=1e-4)


@pytest.mark.parametrize("name", ["series", "every row twice"])
def test_new_rows_are_tested_alike_in_memory_and_in_a_stream(name):
    rng = np.random.default_rng(0)
    x, h = UNRELATED[name](rng)
    r = rjax.route(*noise(rng), x, **LINEAR)
    found = rjax.evaluate(r, x, h, x)
    streamed = rjax.stream.evaluate(
        r, [(x[rows], h[rows], x[rows]) for rows in (slice(99), slice(99, None))]
    )
    assert (streamed.serial, streamed.repeats) == (found.serial, found.repeats)
    assert_array_equal(streamed.p_encoder, found.p_encoder)
    once = np.sort(np.unique(x, True, axis=0)[1])
    wanted = rjax.evaluate(r, x[once], h[once], x[once], shifts=name == "series")
    assert_allclose(found.p_encoder, wanted.p_encoder, atol=0.05)


@pytest.mark.parametrize("name", ["sequences", "series", "every row eight times"])
def test_cross_validation_and_probes_find_nothing(name):
    rng = np.random.default_rng(0)
    copies = rng.permutation(ROWS) // 8
    draw = UNRELATED.get(name, lambda rng: noise(rng)[:, copies])
    x, h = np.concatenate([draw(rng) for _ in range(8)], 2)
    options = {"kernels": [rjax.Linear()], "ridges": [None], "k": 8}
    assert abs(stats.cross_validate(x, h, x, **options).scores[0, 0]) < 0.1
    assert stats.cross_validate(x, h, x, groups=np.arange(ROWS), **options).scores[0, 0] > 0.15
    assert (
        stats.linear_probe(np.hstack([x, np.abs(x)]), h[:, :8], np.arange(ROWS)[:, None]).r2 < 0.01
    )


def test_shifts_hold_their_level_though_they_pull_sequences_apart():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(500):
        a, b = rng.normal(size=(2, 64, 1)).repeat(8, 1) + 0.1 * rng.normal(size=(2, 512, 1))
        found = rjax.validate(a, b, k=1, kernel=rjax.Linear(), permutations=199)
        alarms += found.p_values[0] <= 0.05
    assert alarms / 500 < 0.073  # 0.05, and 2.4 standard errors


def test_a_likely_sequence_that_is_drawn_again_is_no_copy():
    flips = np.random.default_rng(0).random((2000, 12)) < 0.1
    bits = flips.cumsum(1) % 2
    past, future = bits[:, :-1], bits[:, 1:]
    kernel = rjax.Linear(), rjax.Delta()
    found = rjax.validate(np.float32(past[..., None]), future, k=1, kernel=kernel)
    assert not found.repeats
    assert abs(found.correlations[0] - np.corrcoef(past.ravel(), future.ravel())[0, 1]) < 0.02


def test_sequences_of_the_same_labels_in_another_order_are_other_draws():
    tokens = np.random.default_rng(0).integers(2, size=(2000, 7))
    state = np.float32((tokens * 2 ** np.arange(7)).cumsum(1)[..., None])
    options = {"k": 1, "kernel": (rjax.Delta(), rjax.Linear()), "mask": np.ones_like(tokens)}
    assert not rjax.validate(tokens, state, **options).repeats
