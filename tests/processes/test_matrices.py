"""HMMs from the matrices that users have: in hmmlearn's layout, and rounded."""

import jax
import numpy as np
import pytest
from hmmlearn.hmm import CategoricalHMM
from numpy.testing import assert_allclose

from rjax import processes
from rjax.processes import GHMM, HMM
from tests.processes import brute


def random_parts(states, symbols, concentration=1.0):
    rng = np.random.default_rng(0)
    shapes = (states, states), (symbols, states), (states, None)
    return [rng.dirichlet(np.full(size, concentration), rows) for size, rows in shapes]


def test_from_emissions_agrees_with_hmmlearn():
    parts, peer, word = random_parts(4, 3), CategoricalHMM(4, n_features=3), [2, 0, 0, 1, 2, 1]
    peer.transmat_, peer.emissionprob_, peer.startprob_ = parts
    log_prob, posteriors = peer.score_samples(np.array(word)[:, None])
    p = HMM.from_emissions(*parts)
    assert_allclose(p.log_prob(word), log_prob, rtol=1e-6)
    assert_allclose(np.asarray(p.beliefs(word))[-1], posteriors[-1] @ peer.transmat_, atol=1e-6)
    assert_allclose(HMM.from_emissions(*parts[:2]).start, peer.get_stationary_distribution())


@pytest.mark.parametrize(
    "parts",
    [
        random_parts(3, 4),
        random_parts(200, 3, 0.05),
        random_parts(2, 2000),
        [np.full((300, 300), 1 / 300), np.ones((300, 1)), np.full(300, 1 / 300)],  # sums of 0.9
    ],
)
@pytest.mark.parametrize(
    "rounded",
    [
        lambda array: array.round(3),
        lambda array: array.round(4).astype(np.float32),
        lambda array: np.char.mod("%.3g", array).astype(float),
    ],
)
def test_rounded_matrices_are_scaled_to_sum_to_one(parts, rounded):
    given = [rounded(part) for part in parts]
    moves, emissions, start = (part / part.sum(-1, keepdims=True) for part in given)
    p = HMM.from_emissions(*given)
    assert_allclose(p.transitions, np.einsum("ix,ij->xij", emissions, moves), rtol=3e-5)
    assert_allclose(p.start, start, rtol=2e-5)


def test_a_rounded_hmm_and_ghmm_are_distributions_near_the_true_one():
    true = HMM.from_emissions(*random_parts(3, 2))
    other = brute.disguised(true)
    for p in (
        HMM(true.transitions.round(3)).starting_from(true.start.round(3)),
        GHMM(other.transitions.round(3), other.start.round(3), final=other.final.round(3)),
    ):
        words = brute.table(p.transitions, p.start, p.final, 4)
        assert_allclose(words.sum(), 1)
        assert_allclose(words, brute.table(true.transitions, true.start, true.final, 4), atol=2e-3)


def test_traced_matrices_are_mended_or_give_nan():
    def chance(emissions):
        return HMM.from_emissions([[1.0]], emissions, [1.0]).word_probabilities(1)[0]

    rows = np.array([[[0.333, 0.333, 0.333]], [[0.3, 0.3, 0.3]]])
    values, slopes = jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(chance)))(rows))
    assert_allclose(values, [1 / 3, np.nan], rtol=1e-6)
    assert_allclose(slopes[0, 0], np.array([2, -1, -1]) / 3 / 0.999, rtol=1e-5)


ONE = [[1.0]]
LARGE = random_parts(500, 1)[0]


@pytest.mark.parametrize(
    ("transitions", "emissions", "message"),
    [
        (ONE, [[0.5, 0.497]], r"emissions, indexed \[state, symbol\], .* sum to 0.997"),
        (ONE, [[0.5, 0.4] + [0] * 1000], "sum to 0.9"),
        (ONE, 0.98 * LARGE[:1], "sum to 0.98"),
        (LARGE.round(3).T, np.ones((500, 1)), r"transitions, indexed \[from, to\]"),
        (ONE, [[1.5, -0.5]], r"emissions\[0, 1\] is negative"),
        (ONE, [[0.5], [0.5]], r"emissions must have shape \(states, symbols\) with 1"),
        (processes.even().transitions, ONE, r"shape \(states, states\)"),
    ],
)
def test_wrong_matrices_are_refused(transitions, emissions, message):
    with pytest.raises(ValueError, match=message):
        HMM.from_emissions(transitions, emissions)
