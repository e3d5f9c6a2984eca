"""Processes by plain float64 matrix products."""

import functools

import numpy as np

from rjax.processes import GHMM


def vector(matrices, start, word):
    return functools.reduce(
        lambda v, x: v @ np.asarray(matrices[x], float), word, np.asarray(start)
    )


def table(matrices, start, final, length):
    vectors = np.asarray(start, float)
    for _ in range(length):
        vectors = np.einsum("...i,xij->...xj", vectors, np.asarray(matrices, float))
    return vectors @ np.asarray(final, float)


def disguised(hmm):
    """The same process in another basis, where its zeros come from cancellation."""
    basis = np.random.default_rng(0).normal(size=(hmm.dimension,) * 2) / 4 + np.eye(hmm.dimension)
    inverse = np.linalg.inv(basis)
    return GHMM(inverse @ hmm.transitions @ basis, hmm.start @ basis, final=inverse.sum(1))


def local_table(ehmm, length):
    result = np.ones(())
    for size in range(1, length + 1):
        odds = np.exp(table(ehmm.matrices, ehmm.start, ehmm.final, size))
        result = result[..., None] * odds / odds.sum(-1, keepdims=True)
    return result


def block_entropy(probabilities):
    present = probabilities[probabilities > 0]
    return -(present * np.log(present)).sum()


def assert_drawn_from(tokens, probabilities):
    """No impossible word, and a χ² that a true sampler exceeds once in 100,000 times."""
    from scipy.stats import chi2

    probabilities, counts = np.asarray(probabilities), np.zeros(np.shape(probabilities))
    np.add.at(counts, tuple(np.asarray(tokens).T), 1)
    possible = probabilities > 1e-12
    assert counts[~possible].sum() == 0
    expected = probabilities[possible] * len(tokens)
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    assert statistic < chi2.isf(1e-5, possible.sum() - 1)
