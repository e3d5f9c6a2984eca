"""Estimates, from series."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import rjax
from rjax import processes
from rjax.mechanics import causal_states, decay, past_future, two_slice

KEY, STEPS = jax.random.key(0), 20_000
NOISE = 4 * (STEPS / 2) ** -0.5  # four standard errors of a correlation on half of the steps


def test_a_symbolic_series_as_numbers_or_as_text():
    tokens = np.asarray(processes.golden_mean().sample(KEY, STEPS))
    spectrum = past_future(tokens, k=3)
    assert_allclose(spectrum.held_out[0], 0.5, atol=NOISE)
    assert spectrum.complexity(least_strength=NOISE) == 1
    states = causal_states(spectrum)
    assert (states.labels == spectrum.pasts[:, -1]).all()

    text = past_future("".join("aé"[token] for token in tokens), k=3)
    assert_allclose(text.sigma, spectrum.sigma)
    assert_allclose(text.states(["aaé"]), spectrum.states([[0, 0, 1]]))
    assert_allclose(past_future(10 * tokens - 5, k=3).sigma, spectrum.sigma)
    with pytest.raises(ValueError, match="'b' is not a symbol"):
        text.states(["aab"])


def test_noise_has_no_modes_and_windows_do_not_cross_sequences():
    rng = np.random.default_rng(0)
    noise = past_future(rng.integers(2, size=STEPS), k=3)
    assert noise.sigma[0] > 0
    assert (noise.complexity(), noise.kernel_information) == (0, 0)
    assert causal_states(noise).entropy == 0

    constant_runs = [np.full(rng.integers(3, 9), rng.integers(2)) for _ in range(60)]
    assert_allclose(past_future(constant_runs, past=1, future=1, k=1).held_out, 1, atol=1e-5)


def test_a_continuous_series():
    series = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=STEPS))
    options = {"past": 2, "future": 2, "k": 2, "kernel": rjax.Linear()}
    found = decay(series, range(4), **options)
    assert_allclose(found.held_out[:, 0], 0.8 ** np.arange(1, 5), atol=NOISE)
    assert_allclose(found.rates[0], 0.8, atol=NOISE)
    assert_allclose(two_slice(series, lag=2, **options).transition[0, 0], 0.64, atol=NOISE)


def test_the_default_kernel_sees_chaos_that_has_no_linear_correlation():
    series = [0.3]
    for _ in range(600):
        series.append(4 * series[-1] * (1 - series[-1]))
    assert abs(np.corrcoef(series[1:], series[:-1])[0, 1]) < 0.15
    assert past_future(series, past=1, future=1, k=1).held_out[0] > 0.99


def test_two_slices_of_known_states():
    p = processes.two_state(0.1, 0.1)
    paths = jax.vmap(lambda key: p.sample_with_states(key, 100))(jax.random.split(KEY, 400))
    tokens, states = (list(np.asarray(part)) for part in paths)
    two = two_slice(tokens, states=states, lag=2, past=1, future=1, k=1)
    assert_allclose(two.transition, [[0.82, 0.18], [0.18, 0.82]], atol=NOISE)
    assert_allclose([two.sigma[0], two.R[0, 0], two.tau[0]], [0.8, 0.64, 0.64], atol=NOISE)
    with pytest.raises(ValueError, match="an entry for each step"):
        two_slice(tokens, states=states[1:])


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (np.zeros((30, 30), int), "ambiguous"),
        (np.append(np.zeros(50), np.nan), r"nan at \[step, column\] \[50, 0\]"),
        ([0, 1] * 5, "has 5 windows"),
        ([np.zeros((50, 2)), np.zeros(50)], "differ in width"),
        (["0101", "0011"], "list of strings"),
        ([], "must be a process"),
    ],
)
def test_bad_series(series, message):
    with pytest.raises(ValueError, match=message):
        past_future(series)
