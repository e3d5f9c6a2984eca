import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hmmlearn.hmm import CategoricalHMM
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rjax import processes
from rjax.processes import GHMM, HMM
from tests.processes import brute
from tests.processes.brute import disguised

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 20_000)


CASES = {
    "mess3": processes.mess3,
    "rrxor": lambda: processes.rrxor(0.3, 0.6),
    "rrmod": lambda: processes.rrmod(5, synchronized=False),
    "bloch": lambda: processes.bloch_walk(1, 2),
    "disguised": lambda: disguised(processes.z1r()),
}


@pytest.mark.parametrize("name", CASES)
def test_everything_agrees_with_plain_matrix_products(name):
    p = CASES[name]()
    words = brute.table(p.transitions, p.start, p.final, 4)
    assert_allclose(p.word_probabilities(4), words, atol=1e-6)
    drawn = np.asarray(jax.vmap(lambda key: p.sample(key, 4))(KEYS))
    brute.assert_drawn_from(drawn, words)

    tokens = np.asarray(drawn[0])
    vectors = np.array([brute.vector(p.transitions, p.start, tokens[:t]) for t in range(5)])
    beliefs = vectors / (vectors @ p.final)[:, None]
    trace = p.filter(tokens)
    assert_allclose(trace.vectors, beliefs, atol=1e-5)
    assert_allclose(trace.next_token, beliefs @ (p.transitions @ p.final).T, atol=1e-5)
    assert_allclose(np.sum(np.asarray(trace.log_probs)), np.log(words[*tokens]), atol=1e-5)


@given(st.integers(0, 2**31), st.lists(st.integers(0, 2), min_size=6, max_size=6))
def test_any_word_of_any_sparse_hmm(seed, word):
    rng = np.random.default_rng(seed)
    matrices = rng.random((3, 4, 4)) * (rng.random((3, 4, 4)) < 0.35)
    matrices[0, range(4), rng.integers(4, size=4)] += 0.1
    p = HMM(matrices / matrices.sum((0, 2), keepdims=True), rng.dirichlet(np.ones(4)))
    chance = brute.vector(p.transitions, p.start, word).sum()
    trace = jax.device_get(p.filter(word))
    assert_allclose(trace.log_probs.sum(), np.log(chance) if chance else -np.inf, atol=1e-5)
    assert_allclose(trace.vectors[-1].sum(), chance > 0, atol=1e-6)
    assert_allclose(p.stationary @ p.transitions.sum(0), p.stationary, atol=1e-12)


def test_a_long_mess3_sequence_agrees_with_hmmlearn():
    p, same = processes.mess3(0.05, 0.85), np.eye(3)
    peer = CategoricalHMM(3, n_features=3)
    peer.startprob_, peer.transmat_ = np.full(3, 1 / 3), 0.85 * same + 0.05
    peer.emissionprob_ = 0.775 * same + 0.075
    tokens = np.random.default_rng(0).integers(3, size=20_000).repeat(5)
    log_prob, posteriors = peer.score_samples(tokens[:, None])
    assert_allclose(p.log_prob(tokens), log_prob, rtol=1e-6)
    assert_allclose(np.asarray(p.beliefs(tokens))[-1], posteriors[-1], atol=1e-6)


@pytest.mark.parametrize("disguise", [lambda p: p, disguised])
def test_a_long_sequence_with_zeros_does_not_drift(disguise):
    p = disguise(processes.z1r().starting_from([1, 0, 0]))
    tokens = np.asarray(p.sample(KEY, 99_999))
    assert (tokens[::3] == 0).all()
    assert (tokens[1::3] == 1).all()
    assert_allclose(p.log_prob(tokens), -33_333 * np.log(2), rtol=1e-5)


def test_a_state_that_becomes_very_unlikely_is_not_lost():
    two_coins = HMM([np.diag([0.9, 0.1]), np.diag([0.1, 0.8]), np.diag([0, 0.1])], [0.5, 0.5])
    tokens = np.append(np.zeros(100_000, int), 2)
    trace = jax.device_get(two_coins.filter(tokens))
    assert_allclose(
        trace.log_probs.sum(dtype=float), np.log(0.5) + 100_001 * np.log(0.1), rtol=1e-6
    )
    assert_allclose(trace.vectors[-2:], [[1, 0], [0, 1]], atol=1e-6)
    gradient = jax.jit(jax.grad(HMM.log_prob))(two_coins, np.append(tokens[-500:], [0, 2, 1]))
    assert np.isfinite(gradient.transitions).all()


@pytest.mark.parametrize("p", [processes.golden_mean(), disguised(processes.golden_mean())])
def test_an_impossible_word(p):
    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def read(p, word):
        trace = p.filter(word)
        return trace.log_prob + trace.vectors[-1, 0], (trace, trace.log_prob)

    for word in ([0, 1, 0, 0], [0, 1, 1, 0]):
        gradient, (trace, log_prob) = jax.device_get(read(p, np.array(word)))
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert log_prob == -np.inf
    assert not trace.vectors[3:].any()
    assert not trace.next_token[3:].any()


def test_the_extremes_of_the_uniform_draw_never_give_an_impossible_symbol():
    from rjax.processes.draws import draw, thresholds

    @jax.jit
    def extremes(probabilities):
        limits = thresholds(probabilities)
        uniforms = jnp.array([0, limits[1], np.nextafter(np.float32(1), 0)])
        return jax.vmap(draw, (None, 0))(limits, uniforms)

    assert extremes(np.array([0, 0.1, 0, 0.2, 0.6999, 0])).tolist() == [1, 3, 4]


def test_hidden_states_go_with_their_tokens():
    p = processes.rrmod(16)  # so many outcomes that the symbol and the state are drawn apart
    tokens, states = map(np.asarray, p.sample_with_states(KEY, 300))
    assert (tokens == np.asarray(p.sample(KEY, 300))).all()
    assert ((tokens[::3] + tokens[1::3]) % 16 == tokens[2::3]).all()
    assert (np.asarray(p.beliefs(tokens)) == np.eye(33)[states]).all()


def test_gradients_match_differences_at_structural_zeros_too(x64):
    p, word = processes.even(0.3), [0, 1, 1, 0, 1]

    def plain(process):
        return np.log(brute.vector(process.transitions, process.start, word).sum())

    def log_probs(p, stay):
        return p.log_prob(word) + processes.even(stay).log_prob(word)

    gradient, slope = jax.jit(jax.grad(log_probs, (0, 1)))(p, 0.3)
    gradient = np.asarray(gradient.transitions)
    for index in np.ndindex(2, 2, 2):
        moved = np.array(p.transitions)
        moved[index] += 1e-7
        ratio = brute.vector(moved, p.start, word).sum() / np.exp(plain(p))
        assert_allclose(gradient[index], np.log(ratio) / 1e-7, atol=1e-5)

    # The stationary start moves with the parameter too.
    wanted = (plain(processes.even(0.3 + 1e-6)) - plain(processes.even(0.3 - 1e-6))) / 2e-6
    assert_allclose(slope, wanted, rtol=1e-6)


def test_the_gradient_at_a_zero_that_leads_out_of_a_likely_state():
    word = [0] * 16 + [1] * 3

    def exact(x):
        p = processes.mess3(x)
        return np.log(brute.vector(p.transitions, p.start, word).sum())

    slope = jax.jit(jax.grad(lambda x: processes.mess3(x).log_prob(word)))(0.0)
    assert_allclose(slope, (exact(1e-9) - exact(0)) / 1e-9, rtol=1e-4)


def test_a_batch_of_processes_and_bad_traced_values():
    word, alphas = np.array([0, 2, 2]), np.array([0.4, 0.9, 1.5])
    batch = jax.jit(jax.vmap(lambda alpha: processes.mess3(0.1, alpha)))(alphas)
    scores = jax.jit(jax.vmap(lambda p: p.log_prob(word)))(batch)
    each = [processes.mess3(0.1, alpha) for alpha in (0.4, 0.9)]
    wanted = [np.log(brute.vector(p.transitions, p.start, word).sum()) for p in each]
    assert_allclose(scores, [*wanted, np.nan], rtol=1e-6)
    for method in (lambda: batch.sample(KEY, 3), lambda: batch.beliefs([0]), batch.entropy_rate):
        with pytest.raises(ValueError, match="a batch of processes"):
            method()
    assert repr(batch) == "HMM(symbols=3, dimension=3, batch=[3])"
    assert (np.asarray(jax.jit(jax.vmap(lambda p: p.sample(KEY, 3)))(batch))[2] == -1).all()
    assert np.isnan(jax.jit(processes.mess3().log_prob)(word + 1))
    assert np.isnan(jax.jit(lambda m: HMM(m).log_prob(word))(2 * each[0].transitions))


def test_an_empty_sequence_and_narrow_tokens():
    p = processes.golden_mean()
    assert p.log_prob([]) == 0
    assert_allclose(p.beliefs([]), [[2 / 3, 1 / 3]])
    assert p.log_prob(np.array([True, False])) == p.log_prob(np.array([1, 0], np.uint8))


def test_random_hmms_are_valid_and_differ():
    first, second = (processes.random_hmm(key, 4, 3) for key in KEYS[:2])
    assert_allclose(first.transitions.sum((0, 2)), 1, rtol=1e-6)
    assert np.abs(first.transitions - second.transitions).max() > 0.1


GOLDEN = processes.golden_mean()
HALVES = np.array([np.eye(2), np.eye(2)]) / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HMM(np.eye(2)), r"shape \(symbols, from, to\)"),
        (lambda: HMM(GOLDEN.transitions.transpose(0, 2, 1)), r"from state \[0\] they sum to 1.5"),
        (lambda: HMM([[[1.5]], [[-0.5]]]), r"transitions\[1, 0, 0\] is negative"),
        (lambda: HMM([[[np.nan]]]), r"transitions\[0, 0, 0\] is nan"),
        (lambda: HMM(HALVES), "no single stationary distribution; give start"),
        (lambda: HMM(HALVES, [0.5, 0.6]), "start must sum to 1"),
        (lambda: GOLDEN.starting_from([1.5, -0.5]), r"start\[1\] is negative"),
        (lambda: GOLDEN.starting_from([1]), r"start must have shape \(2,\)"),
        (lambda: GHMM([[[1.5]], [[-0.5]]], [1], final=[1]), "negative probability"),
        (lambda: GHMM([[[0.5]], [[0.7]]], [1], final=[1]), "must map final to itself"),
        (lambda: GOLDEN.log_prob([0, 2]), r"tokens\[1\] is 2, but the symbols are 0 to 1"),
        (lambda: GOLDEN.beliefs([-1]), r"tokens\[0\] is -1"),
        (lambda: GOLDEN.beliefs(np.array([2**32])), r"tokens\[0\] is 4.29"),
        (lambda: GOLDEN.beliefs([0.0]), "must be integers"),
        (lambda: GOLDEN.beliefs([[0]]), "one sequence"),
        (lambda: GOLDEN.sample(0, 5), "key must be"),
        (lambda: GOLDEN.word_probabilities(10**9), "the most is 24"),
        (lambda: processes.mess3(x=0.6), "x must be finite, from 0 to 0.5"),
        (lambda: processes.rrmod(10**6), "at most 512"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
