"""Periodic and reducible processes, in several presentations, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.stats import entropy

from rjax import processes
from rjax.processes import HMM
from tests.processes import brute


def bits(*weights):
    return entropy(weights, base=2)


def coins(*ones):
    return np.mean([bits(one, 1 - one) for one in ones])


def in_turn(*ones):
    moves = np.roll(np.eye(len(ones)), 1, 1)
    return HMM.from_emissions(moves, [[1 - one, one] for one in ones], moves[-1])


def one_of(weights, *parts):
    matrices = [block_diag(*(part.transitions[x] for part in parts)) for x in (0, 1)]
    return HMM(matrices, np.concatenate([w * p.start for w, p in zip(weights, parts, strict=True)]))


def split(p):
    """Each state becomes two, entered at random, so the presentation is not minimal or unifilar."""
    shares = np.random.default_rng(0).dirichlet([1, 1], (2, 2 * p.dimension, p.dimension))
    matrices = np.repeat(p.transitions, 2, 1)[..., None] * shares
    return HMM(matrices.reshape(2, 2 * p.dimension, -1), np.repeat(p.start, 2) / 2)


def narrow(p):
    return HMM(p.transitions.astype(np.float32), p.start)


MANY = np.linspace(0.3, 0.7, 24)
LEAKY = [[0.9, 0.025, 0.075], [0, 1, 0], [0, 0, 1]]
GOLDEN = bits(2, 1)

# The process, then its entropy rate, statistical complexity and excess entropy.
CASES = {
    "two in turn": (in_turn(0.6, 0.4), coins(0.6), 1, 1),
    "nearly alike": (in_turn(0.501, 0.499), coins(0.501), 1, 1),
    "period 24": (in_turn(*MANY), coins(*MANY), np.log2(24), np.log2(24)),
    "period 2 in 4 states": (in_turn(0.6, 0.3, 0.6, 0.3), coins(0.6, 0.3), 1, 1),
    "period 1 in 3 states": (in_turn(0.3, 0.3, 0.3), coins(0.3), 0, 0),
    "picked once": (one_of([0.5, 0.5], in_turn(0.5), in_turn(0.9)), coins(0.5, 0.9), 1, 1),
    "a class twice, and one never": (
        one_of([0.2, 0.3, 0.5, 0], *(in_turn(*c) for c in ([0.6, 0.4], [0.4, 0.6], [0.5], [0.1]))),
        coins(0.6, 0.5),
        1.5,
        1.5,
    ),
    "transient": (
        HMM.from_emissions(LEAKY, [[0.5, 0.5], [0.3, 0.7], [0.35, 0.65]], [1, 0, 0]),
        coins(0.3, 0.35, 0.35, 0.35),
        bits(1, 3),
        bits(1, 3),
    ),
    "classes with memory": (
        one_of([0.5, 0.5], processes.golden_mean(), processes.even()),
        2 / 3,
        1 + GOLDEN,
        1 + GOLDEN - 1 / 3,
    ),
    # The state is the parity of the 1s so far: aperiodic, yet no finite word gives it away.
    "parity": (
        HMM([np.diag([0.48, 0.52]), [[0, 0.52], [0.48, 0]]]),
        coins(0.52),
        bits(48, 52),
        bits(48, 52),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_presentation_gives_the_closed_forms(name):
    p, *wanted = CASES[name]
    for q, atol in ((p, 1e-9), (split(p), 1e-9), (brute.disguised(p), 1e-9), (narrow(p), 1e-6)):
        found = q.entropy_rate(), q.statistical_complexity(), q.excess_entropy()
        assert_allclose([estimate.value for estimate in found], wanted, atol=atol)
        assert not any(estimate.error for estimate in found)


@pytest.mark.parametrize("name", CASES)
def test_the_stationary_state_and_the_beliefs(name):
    for p in (CASES[name][0], brute.disguised(CASES[name][0])):
        step = p.transitions.sum(0)
        late = p.start @ np.linalg.matrix_power(step, 500)
        mean = np.mean([late @ np.linalg.matrix_power(step, n) for n in range(24)], 0)
        assert_allclose(p.stationary, mean, atol=1e-9)

        states, row, word = p.mixed_states(depth=6), 0, [0, 0, 1, 1, 0, 0]
        for symbol in word:
            row = states.successors[row, symbol]
        vector = brute.vector(p.transitions, p.start, word)
        assert_allclose(states.beliefs[row], vector / (vector @ p.final), atol=1e-9)


def test_phases_that_each_have_endless_causal_states():
    sns, coin = processes.sns(0.3, 0.7), np.eye(2) / 2
    spaced = HMM([np.block([[0 * coin, step], [coin, 0 * coin]]) for step in sns.transitions])
    found = spaced.entropy_rate(), spaced.statistical_complexity(), spaced.excess_entropy()
    alone = sns.entropy_rate(), sns.statistical_complexity(), sns.excess_entropy()
    wanted = (alone[0].value + 1) / 2, alone[1].value + 1, alone[2].value + 1
    assert_allclose([estimate.value for estimate in found], wanted, atol=1e-8)


def test_states_that_only_very_rare_words_tell_apart():
    matrices = np.zeros((2, 60, 60))  # at most 59 zeros in a row
    matrices[0], matrices[1, :, 0], matrices[1, -1, 0] = np.eye(60, k=1) / 2, 0.5, 1
    assert_allclose(HMM(matrices).statistical_complexity().value, bits(*0.5 ** np.arange(60)))
