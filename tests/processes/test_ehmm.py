import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rjax import processes
from rjax.processes import EHMM, HMM
from tests.processes import brute

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 20_000)


@pytest.fixture(scope="module")
def ehmm():
    return processes.random_ehmm(KEY, 4, 3, scale=0.8)


def test_logits_and_vectors(ehmm):
    word, logits = [2, 0, 1], brute.table(ehmm.matrices, ehmm.start, ehmm.final, 4)
    assert_allclose(ehmm.word_logits(4), logits, atol=1e-5)
    assert_allclose(np.asarray(ehmm.next_logits(word))[-1], logits[*word], atol=1e-5)
    assert_allclose(
        ehmm.logit(word), brute.table(ehmm.matrices, ehmm.start, ehmm.final, 3)[*word], atol=1e-5
    )
    vector = brute.vector(ehmm.matrices, ehmm.start, word)
    assert_allclose(np.asarray(ehmm.predictive_vectors(word))[-1], vector, atol=1e-5)


@pytest.mark.parametrize(("kind", "length"), [("local", 4), ("global", 4), ("global", 3)])
def test_both_distributions(ehmm, kind, length):
    if kind == "local":
        p, words = ehmm.local_distribution(), brute.local_table(ehmm, length)
    else:
        words = np.exp(brute.table(ehmm.matrices, ehmm.start, ehmm.final, length))
        p, words = ehmm.global_distribution(length), words / words.sum()
    assert_allclose(p.word_probabilities(length), words, rtol=1e-5)
    assert_allclose(p.word_probabilities(1), words.reshape(3, -1).sum(1), rtol=1e-5)
    brute.assert_drawn_from(jax.vmap(lambda key: p.sample(key, length))(KEYS), words)
    word = [1, 2, 0, 1][: length - 1]
    trace = jax.device_get(p.filter(word))
    assert_allclose(trace.log_probs.sum(), np.log(words[*word].sum()), rtol=1e-5)
    assert_allclose(trace.next_token[-1], words[*word] / words[*word].sum(), rtol=1e-5)
    assert_allclose(
        np.asarray(p.optimal_loss(length).value).sum(), brute.block_entropy(words), rtol=1e-5
    )


def test_gradients_reach_the_matrices_through_both_distributions(x64):
    def log_probs(h):
        e = EHMM([[[1.0]], [[h]]], [1.0], final=[1.0])
        both = e.local_distribution(), e.global_distribution(2)
        return jax.numpy.stack([p.log_prob([1, 0]) for p in both])

    def plain(h):
        e = EHMM([[[1.0]], [[h]]], [1.0], final=[1.0])
        odds = np.exp(brute.table(e.matrices, e.start, e.final, 2))
        return np.log([brute.local_table(e, 2)[1, 0], odds[1, 0] / odds.sum()])

    wanted = (plain(2 + 1e-6) - plain(2 - 1e-6)) / 2e-6
    assert_allclose(jax.jit(jax.jacrev(log_probs))(2.0), wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "chance"),
    [
        ({"scale": 1 / 113}, 0.0088530),
        ({}, 0.3145),
        ({"amplitudes": 2}, 0.8632),
        ({"amplitudes": 5, "additive": True}, 0.9998),
    ],
)
def test_how_often_srrmod_is_right(options, chance):
    logits = np.asarray(processes.srrmod(113, **options).next_logits([100, 20])[-1], float)
    assert_allclose(np.exp(logits[7]) / np.exp(logits).sum(), chance, rtol=2e-4)


def test_block_logits_multiply_or_add():
    def block(a, b, c):
        return 0.25 * np.dot([2, 3], np.cos(2 * np.pi * np.array([1, 3]) * (a + b - c) / 7))

    blocks, options = [(1, 5, 2), (6, 6, 5)], {"amplitudes": [2, 3], "scale": 0.5}
    for additive, join in ((False, np.prod), (True, np.sum)):
        logit = processes.srrmod(7, (1, 3), additive=additive, **options).logit(np.ravel(blocks))
        assert_allclose(logit, join([block(*each) for each in blocks]), rtol=1e-5)


def test_the_two_distributions_of_additive_srrmod_agree():
    e = processes.srrmod(3, (1,), additive=True)
    tables = [p.word_probabilities(6) for p in (e.local_distribution(), e.global_distribution(6))]
    assert_allclose(*tables, rtol=1e-5)


def soft_sum_hmm(p, frequencies):
    """Additive SRRMod as the HMM that it equals."""
    x = np.arange(p)
    odds = np.exp(np.cos(2 * np.pi * np.outer(x, frequencies) / p).sum(1))
    matrices = np.array(processes.rrmod(p).transitions)
    matrices[:, 1 + p :, 0] = (odds / odds.sum())[(x - x[:, None]) % p]
    return HMM(matrices)


def test_a_large_running_logit_costs_no_accuracy():
    synchronised = processes.srrmod(3, (1,) * 4, additive=True).local_distribution()
    a, b = np.random.default_rng(0).integers(3, size=(2, 25_000))
    tokens = np.column_stack([a, b, (a + b) % 3]).ravel()
    trace, hmm = jax.device_get(synchronised.filter(tokens)), soft_sum_hmm(3, [1] * 4)
    assert trace.vectors[-1, -1] > 9e4
    last = [brute.vector(hmm.transitions, np.eye(7)[0], tokens[-99:][:t]).sum() for t in range(100)]
    assert_allclose(trace.log_probs[-99:], np.diff(np.log(last)), atol=1e-5)


def test_srrmod_at_113_from_both_starts():
    e, hmm = processes.srrmod(113, additive=True), soft_sum_hmm(113, [38, 30, 41, 18, 36])
    tokens, emission = [100, 20, 7, 3, 112, 2, 50, 60, 9, 1, 1, 2], hmm.transitions.sum(2).T
    for phases, start, word in ((1, np.eye(227)[0], tokens), (3, hmm.start, tokens[1:])):
        vectors = [brute.vector(hmm.transitions, start, word[:t]) for t in range(len(word) + 1)]
        wanted = vectors @ emission / np.sum(vectors, 1, keepdims=True)
        found = e.local_distribution(phases=phases).next_token(word)
        assert_allclose(found, wanted, atol=1e-5)


def test_an_unsynchronised_start_is_sampled_exactly():
    p = processes.srrmod(3, (1,), additive=True).local_distribution(phases=3)
    hmm = soft_sum_hmm(3, [1])
    words = brute.table(hmm.transitions, hmm.start, hmm.final, 4)
    brute.assert_drawn_from(jax.vmap(lambda key: p.sample(key, 4))(KEYS), words)


MARKOV = np.array([[[0.2, 0], [0.7, 0]], [[0, 0.8], [0, 0.3]]])


def test_the_ehmm_of_a_unifilar_hmm():
    e, words = EHMM.from_hmm(HMM(MARKOV, [0, 1])), brute.table(MARKOV, [0, 1], np.ones(2), 5)
    assert_allclose(e.word_logits(5), np.log(words), rtol=1e-5)
    for p in (e.local_distribution(), e.global_distribution(5)):
        assert_allclose(p.word_probabilities(5), words, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EHMM.from_hmm(processes.mess3()), "not unifilar"),
        (lambda: EHMM.from_hmm(processes.golden_mean()), r"\[1, 1\] is impossible"),
        (lambda: EHMM.from_hmm(HMM(MARKOV)), "start in one state"),
        (lambda: EHMM(MARKOV, [1, np.inf], final=[1, 1]), r"start\[1\] is inf"),
        (lambda: processes.srrmod(7), "frequencies must be integers from 1 to 3"),
        (lambda: processes.srrmod().global_distribution(5), "the most is 4"),
        (lambda: processes.srrmod().global_distribution(3).sample(KEY, 4), "length 3, not 4"),
        (lambda: processes.srrmod(amplitudes=5).local_distribution().sample(KEY, 300), "overflow"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_ehmm_makes_its_user_choose_a_distribution(ehmm):
    with pytest.raises(AttributeError, match="choose local_distribution"):
        ehmm.sample(KEY, 3)


def test_the_running_total_is_no_part_of_the_predictive_basis():
    e = processes.srrmod(7, (1, 2), additive=True)
    for p in (e.local_distribution(), e.global_distribution(6)):
        basis = p.predictive_basis()
        assert_allclose(basis @ basis.T, np.diag(np.arange(12) < 11), atol=1e-9)
