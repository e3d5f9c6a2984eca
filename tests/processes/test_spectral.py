import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

from rjax import processes
from rjax.processes import Hankel
from tests.processes import brute

KEY = jax.random.key(0)


def words(p, length):
    return brute.table(p.transitions, p.start, p.final, length)


@pytest.mark.parametrize(("name", "length"), [("rrxor", 4), ("bloch_walk", 1)])
def test_an_exact_matrix_gives_the_process_back(name, length):
    p = getattr(processes, name)()
    hankel = Hankel.from_process(p, length)
    assert_allclose(hankel.matrix()[2, 1], words(p, 2)[1, 0])
    longer = 2 * length + 3
    assert_allclose(words(hankel.learn_ghmm(p.dimension), longer), words(p, longer), atol=1e-10)
    with pytest.raises(ValueError, match=f"exceeds the rank, {p.dimension}"):
        hankel.learn_ghmm(p.dimension + 1)


def test_an_exact_matrix_gives_an_ehmm_back():
    rng = np.random.default_rng(0)
    e = processes.EHMM(rng.normal(size=(2, 3, 3)) / 2, rng.normal(size=3), final=rng.normal(size=3))
    hankel = Hankel.from_process(e.local_distribution(), 3)
    rank = int((hankel.singular_values(logits=True) > 1e-4).sum())
    assert rank <= 4  # centring the logits may cost a dimension
    assert_allclose(
        brute.local_table(hankel.learn_ehmm(rank), 9), brute.local_table(e, 9), rtol=1e-3
    )


@threadpool_limits.wrap(1)  # on a busy machine, BLAS's threads mostly wait for each other
def test_small_ehmms_for_mess3():
    p = processes.mess3()
    hankel, true = Hankel.from_process(p, 5), words(p, 10)
    for dimension, divergence in [(3, 0.265), (4, 2.4e-3), (7, 1.8e-4), (9, 3.8e-5), (16, 3.1e-7)]:
        learned = brute.local_table(hankel.learn_ehmm(dimension), 10)
        assert_allclose((true * np.log(true / learned)).sum() / 10, divergence, rtol=0.03)
    with pytest.warns(RuntimeWarning, match="splits tied singular values"):
        hankel.learn_ehmm(2)


def test_learning_from_counts():
    p = processes.mess3()
    tokens = np.asarray(p.sample(KEY, 200_000)).reshape(400, 500)
    hankel = Hankel.from_tokens(tokens, 2, symbols=3, smoothing=0.5)
    learned = hankel.learn_ghmm(3)
    assert np.abs(np.asarray(learned.word_probabilities(6)) - words(p, 6)).sum() < 0.03
    assert_allclose(words(learned, 6).sum(), 1)
    counted, exact = (h.learn_ehmm(4) for h in (hankel, Hankel.from_process(p, 2)))
    assert np.abs(brute.local_table(counted, 4) - brute.local_table(exact, 4)).sum() < 0.03

    traced = jax.jit(lambda t: Hankel.from_tokens(t, 2, symbols=3, smoothing=0.5).learn_ghmm(3))
    assert_allclose(words(traced(tokens), 3), words(learned, 3), atol=1e-5)


def test_counting():
    tokens = [[0, 1, 1, 0], [0, 1, 1, 1]]
    every, first = (Hankel.from_tokens(tokens, 1, symbols=2, stationary=s) for s in (True, False))
    assert every.probabilities.ravel().tolist() == [0, 0, 0, 0.5, 0, 0, 0.25, 0.25]
    assert first.probabilities[0, 1, 1] == 1
    with pytest.raises(ValueError, match="give smoothing"):
        every.learn_ehmm(2)
    with pytest.raises(ValueError, match=r"tokens\[0, 1\] is 1"):
        Hankel.from_tokens(tokens, 1, symbols=1)
    with pytest.raises(ValueError, match="at least 5 tokens"):
        Hankel.from_tokens(tokens, 2, symbols=2)
