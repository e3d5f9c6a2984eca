"""Padding on either side or in the middle changes nothing about the real tokens."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rjax import processes
from rjax.processes import EHMM, Hankel
from tests.processes import brute

WORD = [1, 0, 1]
TOKENS, MASK = np.array([-100, 1, 0, 7, 1, 1]), np.array([0, 1, 1, 0, 1, 0])
READ = np.append(0, MASK.cumsum())  # the real tokens before each row
# Reading the symbol 0 in place of padding would overflow.
GROWING = EHMM([[[1e15, 0], [0, 0.5]], [[0, 0], [1e-15, 1]]], [0, 1], final=[1, 0.3])


def plain(p):
    return p, brute.table(p.transitions, p.start, p.final, 3)


def whole_words(e):
    odds = np.exp(brute.table(e.matrices, e.start, e.final, 3))
    return e.global_distribution(3), odds / odds.sum()


def unsynchronised(e):
    return e.local_distribution(phases=2), (
        brute.local_table(e, 3) + brute.local_table(e, 4).sum(0)
    ) / 2


SMALL = EHMM([[[0.5, 0.2], [0, 1]], [[0.1, -1], [0.7, 0.3]]], [1, 0.5], final=[1, -1])
CASES = {
    "mixing": lambda: plain(processes.two_state()),
    "with zeros": lambda: plain(processes.golden_mean()),
    "generalised": lambda: plain(brute.disguised(processes.golden_mean())),
    "local": lambda: (SMALL.local_distribution(), brute.local_table(SMALL, 3)),
    "unsynchronised": lambda: unsynchronised(SMALL),
    "global": lambda: whole_words(SMALL),
}


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_process(name):
    p, words = CASES[name]()
    trace = jax.device_get(p.filter(TOKENS, mask=MASK))
    after = np.array([words[*WORD[:t]].reshape(2, -1).sum(1) for t in range(3)])
    after /= after.sum(1, keepdims=True)
    assert_allclose(trace.next_token[:5], after[READ[:5]], atol=1e-6)
    assert_allclose(trace.log_probs[MASK == 1], np.log(after[range(3), WORD]), atol=1e-6)
    assert not trace.log_probs[MASK == 0].any()
    assert (trace.vectors[1:] == trace.vectors[:-1])[MASK == 0].all()


def test_a_padded_batch_under_jit_and_grad():
    def log_prob(stay, tokens, mask):
        p = processes.golden_mean(stay)
        return p.log_prob(tokens, mask=mask), p.beliefs(tokens, mask=mask)[-1]

    tokens, masks = np.tile(TOKENS, (4, 1)), np.array([MASK, 0 * MASK, 2 * MASK, 0 * MASK + 1])
    run = jax.jit(jax.vmap(jax.value_and_grad(log_prob, has_aux=True), (None, 0, 0)))
    (values, beliefs), slopes = jax.device_get(run(0.3, tokens, masks))
    assert_allclose(values, [np.log(0.7**2 / 1.7), 0, np.nan, np.nan], rtol=1e-6)
    assert_allclose(slopes[:2], [1 / 1.7 - 2 / 0.7, 0], rtol=1e-5)
    assert_allclose(beliefs[:2], [[0, 1], [1 / 1.7, 0.7 / 1.7]], rtol=1e-6)


def test_the_logits_of_an_ehmm_and_their_gradient():
    def logit(e):
        return e.logit(TOKENS, mask=MASK), e.next_logits(TOKENS, mask=MASK)

    (value, following), gradient = jax.jit(jax.value_and_grad(logit, has_aux=True))(GROWING)
    vectors = np.array([brute.vector(GROWING.matrices, GROWING.start, WORD[:t]) for t in READ])
    assert_allclose(value, vectors[-1] @ GROWING.final, rtol=1e-5)
    assert_allclose(following, vectors @ (GROWING.matrices @ GROWING.final).T, rtol=1e-5)
    assert_allclose(gradient.final, vectors[-1], rtol=1e-5)
    assert np.isfinite(gradient.matrices).all()


def test_words_are_counted_without_the_padding():
    tokens, masks = [TOKENS, [0, 0, 0, 1, 9, 9], [0] * 6], [MASK, [1] * 4 + [0] * 2, [1] + [0] * 5]

    def table(masks, **options):
        return Hankel.from_tokens(tokens, 1, symbols=2, mask=masks, **options).probabilities.ravel()

    assert_allclose(table(masks), np.array([1, 1, 0, 0, 0, 1, 0, 0]) / 3)
    assert_allclose(jax.jit(table)(np.array(masks)), table(masks))
    assert_allclose(table(masks, stationary=False), np.array([1, 0, 0, 0, 0, 1, 0, 0]) / 2)
    with pytest.raises(ValueError, match="mask leaves no sequence of at least 3"):
        table(np.zeros((3, 6)))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (MASK[1:], "mask must have the shape of tokens"),
        (np.where(MASK, 0, -np.inf), r"mask\[0\] is -inf"),
        ([0, 1, 1, 1, 0, 0], r"tokens\[3\] is 7"),
        ([0, 1, 1, 0, 1, 1], "length 3, not 4"),
    ],
)
def test_a_bad_mask(mask, message):
    with pytest.raises(ValueError, match=message):
        SMALL.global_distribution(3).log_prob(TOKENS, mask=mask)
