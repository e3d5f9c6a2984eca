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
    def p_values(x, h, y, key):
        v = rjax.validate(x, h, y, k=1, kernel=rjax.Linear(), permutations=99, key=key, **options)
        return v.p_encoder[0], v.p_decoder[0]

    keys = jax.random.split(jax.random.key(0), len(views[0]))
    p = jax.lax.map(lambda args: p_values(*args), (*np.float32(views), keys), batch_size=50)
    return np.mean(np.asarray(p) <= 0.05 + 1e-6, 1)


def noise(rows, trials=TRIALS):
    return np.random.default_rng(0).normal(size=(3, trials, rows, 2))


def grouped(lengths):
    """Rows that share a random level within each group, and a trend along it in every view."""
    groups = np.repeat(np.arange(len(lengths)), lengths)
    position = np.concatenate([np.arange(length) for length in lengths])
    levels = np.random.default_rng(1).normal(size=(3, TRIALS, len(lengths), 2))
    return 0.5 * noise(len(groups)) + levels[:, :, groups] + 0.2 * position[:, None], groups


@pytest.mark.parametrize("rows", [60, 202], ids=["permutations", "shifts of one shuffle"])
def test_independent_rows(rows, monkeypatch):
    monkeypatch.setattr(nulls, "_SHUFFLE_ROWS", 100)
    assert all(LOW < share < HIGH for share in rejections(noise(rows)))


def test_a_series_by_shifts():
    views = lfilter([1], [1, -0.9], noise(400), axis=2)
    assert all(LOW < share < HIGH for share in rejections(views, shifts=True))


@pytest.mark.parametrize(
    "lengths",
    [[8] * 24, list(range(2, 34)), [1, 1, 2, 90] + [3, 5, 8, 13, 21] * 6],
    ids=["equal", "all different", "skewed"],
)
def test_groups(lengths):
    views, groups = grouped(lengths)
    assert all(LOW < share < HIGH for share in rejections(views, groups=groups))


def test_unequal_groups_keep_their_power():
    (x, h, y), groups = grouped(list(range(2, 34)))
    encoder, decoder = rejections(np.stack([x, x + 0.5 * h, y])[:, :100], groups=groups)
    assert encoder > 0.95
    assert decoder < 0.15


def test_padding_of_weight_zero_takes_no_part():
    views, groups = grouped([8] * 32)
    weights = np.concatenate([np.arange(8) < 3 + g % 6 for g in range(32)])
    views[:, :, ~weights] = 1e3
    assert all(LOW < share < HIGH for share in rejections(views, groups=groups, weights=weights))
