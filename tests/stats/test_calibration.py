"""On independent views, a test at the 5% level must reject about 5% of the time."""

import jax
import numpy as np
import pytest
from scipy.signal import lfilter

import rjax
from rjax.stats import nulls

TRIALS = 1000
# 3.3 standard errors of a binomial share either side of 5%.
LOW, HIGH = 0.027, 0.073


def rejections(views, **options):
    def p_value(a, b, key):
        options.update(k=1, kernel=rjax.Linear(), permutations=99)
        return rjax.validate(a, b, key=key, **options).p_values[0]

    def all_of(views):
        keys = jax.random.split(jax.random.key(0), len(views[0]))
        return jax.lax.map(lambda args: p_value(*args), (*views, keys))

    return np.mean(np.asarray(jax.jit(all_of)(np.float32(views))) <= 0.05 + 1e-6)


def noise(rows, trials=TRIALS):
    return np.random.default_rng(0).normal(size=(2, trials, rows, 2))


def grouped(lengths):
    """Rows that share a random level within each group, and a trend along it in every view."""
    groups = np.repeat(np.arange(len(lengths)), lengths)
    position = np.concatenate([np.arange(length) for length in lengths])
    levels = np.random.default_rng(1).normal(size=(2, TRIALS, len(lengths), 2))
    return 0.5 * noise(len(groups)) + levels[:, :, groups] + 0.2 * position[:, None], groups


@pytest.mark.parametrize("rows", [60, 202], ids=["permutations", "shifts of one shuffle"])
def test_independent_rows(rows, monkeypatch):
    monkeypatch.setattr(nulls, "_SHUFFLE_ROWS", 100)
    assert LOW < rejections(noise(rows)) < HIGH


def test_a_series_by_shifts():
    views = lfilter([1], [1, -0.9], noise(400), axis=2)
    assert LOW < rejections(views, shifts=True) < HIGH


@pytest.mark.parametrize(
    "lengths",
    [[8] * 24, list(range(2, 34)), [1, 1, 2, 90] + [3, 5, 8, 13, 21] * 6],
    ids=["equal", "all different", "skewed"],
)
def test_groups(lengths):
    views, groups = grouped(lengths)
    assert LOW < rejections(views, groups=groups) < HIGH


def test_unequal_groups_keep_their_power():
    (a, b), groups = grouped(list(range(2, 34)))
    options = {"k": 1, "kernel": rjax.Linear(), "permutations": 99, "groups": groups}
    found = [rjax.validate(a[i], a[i] + 0.5 * b[i], **options).p_values[0] for i in range(40)]
    assert np.mean(np.array(found) <= 0.05) > 0.95


def test_padding_of_weight_zero_takes_no_part():
    views, groups = grouped([8] * 32)
    weights = np.concatenate([np.arange(8) < 3 + g % 6 for g in range(32)])
    views[:, :, ~weights] = 1e3
    assert LOW < rejections(views, groups=groups, weights=weights) < HIGH
