import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rjax import processes
from tests.processes import brute

L3 = np.log2(3)


@pytest.mark.parametrize(
    ("name", "answers", "beliefs"),
    [
        ("golden_mean", (2 / 3, L3 - 2 / 3, L3 - 4 / 3), 3),
        ("even", (2 / 3, L3 - 2 / 3, L3 - 2 / 3), 4),
        ("z1r", (1 / 3, L3, L3), 7),
        ("rrxor", (2 / 3, L3 + 2 / 3, L3 + 2 / 3), 36),
        ("sns", (0.677867, 2.711469, 0.147232), None),
    ],
)
def test_known_answers(name, answers, beliefs):
    p = getattr(processes, name)()
    found = p.entropy_rate(), p.statistical_complexity(), p.excess_entropy()
    assert_allclose([float(estimate) for estimate in found], answers, atol=1e-6)
    assert max(estimate.error for estimate in found) < 1e-6
    if beliefs is None:
        with pytest.raises(ValueError, match="do not end"):
            p.mixed_states()
    else:
        assert len(p.mixed_states().beliefs) == beliefs
        narrow = processes.HMM(p.transitions.astype(np.float32))
        assert len(narrow.mixed_states().beliefs) == beliefs


@pytest.mark.parametrize("p", [3, 7, 12])
def test_unsynchronised_rrmod(p):
    process = processes.rrmod(p, synchronized=False)
    states = process.mixed_states()
    assert len(states.beliefs) == (p + 1) * (5 * p + 2)
    assert len(np.unique(states.next_token.round(10), axis=0)) == 6 * p + 1
    assert_allclose(process.entropy_rate().value, 2 / 3 * np.log2(p))
    assert_allclose(processes.rrmod(p).stationary, process.start)


def test_mixed_states_are_the_beliefs_that_words_lead_to():
    p, word, row = processes.mess3(), [2, 0, 0, 1], 0
    states = p.mixed_states(depth=4)
    assert (len(states.beliefs), states.complete) == (1 + 3 + 9 + 27 + 81, False)
    for symbol in word:
        row = states.successors[row, symbol]
    belief = brute.vector(p.transitions, p.start, word)
    assert_allclose(states.beliefs[row], belief / belief.sum())
    with pytest.raises(ValueError, match="limit is 50"):
        p.mixed_states(depth=4, limit=50)
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda p: p.mixed_states())(p)


def test_states_that_predict_alike_are_one_causal_state():
    last_symbol_of_a_coin = processes.HMM([[[0.5, 0], [0.5, 0]], [[0, 0.5], [0, 0.5]]])
    assert len(last_symbol_of_a_coin.mixed_states().beliefs) == 3
    assert last_symbol_of_a_coin.statistical_complexity().value == 0


def test_a_fractal_that_closes_by_rounding_has_no_finite_complexity():
    p = processes.two_state(flip=0.48)
    assert p.mixed_states().complete
    assert p.statistical_complexity().value == np.inf


@pytest.mark.parametrize(("name", "nats"), [("mess3", 0.803518), ("rrxor", 0.586501)])
def test_the_optimal_loss_of_a_ten_token_window(name, nats):
    p = getattr(processes, name)()
    for loss in (p.optimal_loss(10), jax.jit(lambda p: p.optimal_loss(10))(p)):
        assert_allclose(loss.value[1:].mean(), nats, atol=1e-6)
        assert not loss.error.any()


def test_beyond_the_listed_words_the_optimal_loss_is_sampled_with_an_honest_error():
    p = processes.even(0.3)
    exact, sampled = p.optimal_loss(24).value, jax.jit(lambda p: p.optimal_loss(24))(p)
    assert (sampled.error[17:] > 0).all()
    assert (np.abs(sampled.value - exact) < 4 * sampled.error + 1e-6).all()


def test_traced_entropies_and_their_gradient():
    def rate(stay):
        return processes.golden_mean(stay).entropy_rate().value

    def closed_form(stay):
        return -(stay * jax.numpy.log2(stay) + (1 - stay) * jax.numpy.log2(1 - stay)) / (2 - stay)

    assert_allclose(
        jax.jit(jax.value_and_grad(rate))(0.3), jax.value_and_grad(closed_form)(0.3), rtol=1e-5
    )


def test_the_error_of_an_entropy_rate_covers_a_long_sample():
    for p in (processes.random_hmm(jax.random.key(1), 5, 30), processes.bloch_walk()):
        rate = p.entropy_rate()
        bits = -np.asarray(p.filter(p.sample(jax.random.key(0), 100_000)).log_probs) / np.log(2)
        noise = bits.reshape(100, -1).mean(1).std() / 10
        assert abs(bits.mean() - rate.value) < rate.error + 4 * noise


def test_the_complexity_of_processes_that_forget_slowly():
    assert_allclose(processes.even(1e-5).statistical_complexity().value, 1, atol=1e-6)
    assert_allclose(processes.two_state(flip=0).statistical_complexity().value, 1, atol=1e-3)
    assert processes.sns(0.999, 0.999).statistical_complexity().error == np.inf


def test_a_traced_excess_entropy_admits_what_it_has_not_seen():
    def excess(stay):
        estimate = processes.even(stay).excess_entropy()
        return estimate.value, estimate

    stays = np.array([0.001, 0.01, 0.3, 0.5, 0.9])
    slopes, found = jax.jit(jax.vmap(jax.grad(excess, has_aux=True)))(stays)
    exact = [brute.block_entropy(np.array([1, 1 - s]) / (2 - s)) / np.log(2) for s in stays]
    assert (np.abs(found.value - np.array(exact)) <= found.error + 1e-5).all()
    assert np.isnan(slopes[:-1]).all()
    assert_allclose(slopes[-1], np.log2(0.1) / 1.1**2, rtol=1e-2)
