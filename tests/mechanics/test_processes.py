"""Exact answers, from processes."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from rjax import processes
from rjax.mechanics import causal_states, decay, past_future, two_slice
from tests.processes import brute


def two_state_sigma(flip, error, length, gap):
    a, r, places = (1 - 2 * error) ** 2, 1 - 2 * flip, np.arange(length)
    covariance = a * r ** np.abs(places - places[:, None]) + (1 - a) * np.eye(length)
    return a * r ** (gap + 1) * r**places @ np.linalg.solve(covariance, r**places)


@pytest.mark.parametrize(("length", "at_no_gap"), [(1, 0.512), (2, 0.5696), (8, 0.5805)])
def test_the_two_state_hmm(length, at_no_gap):
    gaps, options = [0, 1, 20], {"past": length, "future": length, "kernel": rjax.Linear()}
    found = decay(processes.two_state(0.1, 0.1), gaps, k=2, **options)
    assert_allclose(found.sigma[0, 0], at_no_gap, atol=1e-4)
    assert_allclose(
        found.sigma, [[two_state_sigma(0.1, 0.1, length, g), 0] for g in gaps], atol=1e-5
    )
    assert_allclose(found.rates, [0.8, np.nan], atol=1e-4)


def test_the_golden_mean():
    p = processes.golden_mean()
    assert_allclose(decay(p, range(4)).sigma[:, 0], [0.5, 0.25, 0.125, 0.0625], atol=1e-5)
    spectrum = past_future(p)
    assert spectrum.complexity() == 1
    assert_allclose(spectrum.mutual_information, np.log2(3) - 4 / 3)
    assert_allclose(spectrum.kernel_information, -np.log2(0.75) / 2, atol=1e-5)
    states = causal_states(spectrum)
    assert states.labels.tolist() == [0, 1, 0, -1, 0, 1, -1, -1]
    assert_allclose(states.entropy, np.log2(3) - 2 / 3)
    assert_allclose(spectrum.states([[0, 0, 1]]), states.centers[1:], atol=1e-5)


@pytest.mark.parametrize("length", [2, 6])
def test_the_even_process(length):
    spectrum = past_future(processes.even(), past=length, future=length)
    assert_allclose(spectrum.sigma, [1 - 2 ** (-length / 2)] + [0] * 7, atol=1e-5)
    assert len(causal_states(spectrum).probabilities) == 3  # a past of all 1s is undecided


@pytest.mark.parametrize(
    "p",
    [
        processes.bloch_walk(1, 2),
        processes.srrmod(4, (1,), additive=True).local_distribution(phases=3),
    ],
)
def test_any_process_against_the_svd_of_its_table(p):
    joint = np.asarray(p.word_probabilities(5), float).reshape(16, 4, 16).sum(1)
    product = np.outer(joint.sum(1), joint.sum(0))
    wanted = np.linalg.svd((joint - product) / np.sqrt(product), compute_uv=False)
    assert_allclose(past_future(p, past=2, future=2, gap=1).sigma, wanted[:8], atol=1e-5)


def test_the_gradient_reaches_the_parameters_of_a_process():
    def top(flip):
        p = processes.two_state(flip, 0.1)
        return past_future(p, past=2, future=2, k=1, kernel=rjax.Linear()).sigma[0]

    wanted = (two_state_sigma(0.201, 0.1, 2, 0) - two_state_sigma(0.199, 0.1, 2, 0)) / 0.002
    assert_allclose(jax.jit(jax.grad(top))(0.2), wanted, rtol=1e-3)


def test_two_slices_carry_the_transition_matrix_and_compose_to_the_spectrum():
    p = processes.random_hmm(jax.random.key(0), 3, 2, concentration=1)
    two = two_slice(p, lag=2)
    step = np.linalg.matrix_power(np.asarray(p.transitions, float).sum(0), 2)
    assert_allclose(two.transition, step, atol=1e-6)
    root = np.sqrt(p.start)
    normalised = np.linalg.svd(root[:, None] * step / root, compute_uv=False)
    assert_allclose(np.linalg.svd(two.R, compute_uv=False)[:2], normalised[1:], atol=1e-4)

    joint = brute.table(p.transitions, p.start, p.final, 8).reshape(8, 4, 8).sum(1)
    product = np.outer(joint.sum(1), joint.sum(0))
    direct = np.linalg.svd((joint - product) / np.sqrt(product), compute_uv=False)
    through = np.linalg.svd(two.sigma[:, None] * two.R * two.tau, compute_uv=False)
    assert_allclose(through, direct, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: past_future(processes.rrmod()), "pairs of words"),
        (lambda: past_future(processes.srrmod()), "local or its global"),
        (lambda: past_future(processes.even(), past=0), "past must be"),
        (lambda: two_slice(processes.bloch_walk()), "must be an HMM"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
