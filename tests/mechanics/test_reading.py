"""How a series is read: counts or symbols, and padding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import rjax
from rjax.mechanics import decay, past_future, two_slice
from rjax.mechanics.series import as_series

STEPS = 2000
SMALL = {"past": 1, "future": 1, "k": 1}


def drift(rng, shape=STEPS):
    return lfilter([0.19**0.5], [1, -0.9], rng.normal(size=shape), axis=0)


def chain(rng, kinds, ids=None):
    """Each symbol is mostly followed by one other."""
    tokens, following = rng.integers(kinds, size=STEPS), rng.permutation(kinds)
    for step in np.flatnonzero(rng.random(STEPS) < 0.7):
        tokens[step] = following[tokens[step - 1]]
    return tokens if ids is None else rng.choice(ids, kinds, replace=False)[tokens]


def sums(rng, modulus):
    a, b = rng.integers(modulus, size=(2, STEPS))
    return np.column_stack([a, b, (a + b) % modulus]).ravel()


def logistic(rng):
    series = [rng.random()]
    for _ in range(STEPS):
        series.append(3.99 * series[-1] * (1 - series[-1]))
    return (1000 * np.array(series)).astype(int)


def by_frequency(rng):
    odds = 1 / np.arange(1, 1001)
    return rng.choice(1000, STEPS, p=odds / odds.sum())


COUNTS = {
    "independent": lambda rng: rng.poisson(3, STEPS),
    "small": lambda rng: rng.poisson(np.exp(drift(rng) / 2)).astype(np.uint8),
    "large": lambda rng: rng.poisson(1e6 * np.exp(drift(rng))),
    "in tens": lambda rng: 10 * rng.poisson(8 * np.exp(drift(rng) / 3)),
    "often zero": lambda rng: rng.poisson(20, STEPS) * (drift(rng) > 0),
    "signed": lambda rng: rng.choice([-1, 1], STEPS).cumsum(),
    "chaotic": logistic,
    "columns": lambda rng: rng.poisson([0.01, 2, 30] * np.exp(drift(rng, (STEPS, 3)) / 2)),
}
SYMBOLS = {
    "few": lambda rng: chain(rng, 6),
    "few and sparse": lambda rng: chain(rng, 6, 50_000),
    "many": lambda rng: chain(rng, 500),
    "many and sparse": lambda rng: chain(rng, 500, 2**40),
    "sticky": lambda rng: rng.integers(30, size=STEPS // 10).repeat(10),
    "by frequency": by_frequency,
    "modular sums": lambda rng: sums(rng, 113),
    "a cycle": lambda rng: np.arange(STEPS) % 20,
    "bytes": lambda rng: np.frombuffer(np.linalg.svd.__doc__.encode(), np.uint8),
}


@pytest.mark.parametrize("name", COUNTS | SYMBOLS)
def test_integers_are_read_as_what_they_are(name):
    for seed in range(10):
        values = (COUNTS | SYMBOLS)[name](np.random.default_rng(seed))
        series = as_series(values, None, None, has_kernel=False)
        assert (series.alphabet is None) == (name in COUNTS)


def test_counts_give_the_modes_of_their_floats_in_every_function():
    rng = np.random.default_rng(0)
    counts = rng.poisson(500 * np.exp(drift(rng, 150)))
    for measure in (
        lambda series: past_future(series, **SMALL).held_out,
        lambda series: decay(series, [0], **SMALL).held_out,
        lambda series: two_slice(series, states=series, **SMALL).sigma,
    ):
        assert_array_equal(measure(counts), measure(counts.astype(float)))
    assert past_future(counts, **SMALL).held_out[0] > 0.6


def test_unclear_integers_are_refused_until_the_user_says_which_they_are():
    values = np.random.default_rng(0).integers(50_000, size=150)
    for function in (past_future, two_slice, lambda source: decay(source, [0])):
        with pytest.raises(ValueError, match=r"integers among 150.*categorical=True"):
            function(values)
    for categorical, alike in ((False, values.astype(float)), (True, values.astype(str))):
        found = past_future(values, categorical=categorical, **SMALL)
        assert_allclose(found.sigma, past_future(alike, **SMALL).sigma, rtol=1e-5)


@pytest.mark.parametrize("pad", [-100, np.nan])
def test_padding_is_left_out(pad):
    rng = np.random.default_rng(0)
    tokens, mask = rng.integers(2, size=(12, 20)), rng.random((12, 20)) < 0.7
    mask[0] = False
    padded = np.where(mask, tokens, pad)
    real = [row[kept] for row, kept in zip(padded[1:], mask[1:], strict=True)]
    options = SMALL | ({"kernel": rjax.Linear()} if np.isnan(pad) else {})
    wanted = past_future(real, **options)
    for source, masks in ((padded, mask), (padded[..., None], 1 * mask), (list(padded), mask)):
        found = past_future(source, mask=masks, **options)
        assert_array_equal([found.sigma, found.held_out], [wanted.sigma, wanted.held_out])
    assert_array_equal(decay(padded, [0], mask=mask, **options).sigma[0], wanted.sigma)

    one_more = np.pad(padded, ((0, 0), (0, 1)))
    found = two_slice(padded, states=one_more, mask=mask, **options)
    assert_array_equal(found.transition, two_slice(real, states=real, **options).transition)


@pytest.mark.parametrize("side", [1, -1])
def test_padding_without_a_mask_is_refused(side):
    rng = np.random.default_rng(0)
    real = (np.arange(20) < rng.integers(8, 21, (12, 1)))[:, ::side, None]
    for padded in (rng.normal(size=(12, 20, 3)) * real, rng.integers(1, 4, (12, 20, 1)) * real):
        with pytest.raises(ValueError, match=f"on {(~real).sum()} steps.*give mask"):
            past_future(padded)
        assert len(as_series(padded, np.ones((12, 20)), None, has_kernel=False).values) == 240


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (np.zeros((9, 20)), {"mask": np.ones((9, 19))}, "mask must have shape"),
        (np.zeros((9, 20)), {"mask": np.zeros((9, 20))}, "mask leaves no step"),
        (np.zeros(50), {"mask": np.full(50, 2)}, r"mask\[0\] is 2"),
        ("abab" * 20, {"categorical": False}, "is text"),
        (rjax.processes.even(), {"mask": [1]}, "is a process"),
    ],
)
def test_bad_options(source, options, message):
    with pytest.raises(ValueError, match=message):
        past_future(source, **options)
